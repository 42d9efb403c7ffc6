// The persistent kernel that runs an attention pipeline, and its launch.
//
// A block takes tiles from a counter, heaviest first. Which block takes which changes no bit.
#pragma once

#include "llmc/cuda/sm90/attention.cuh"
#include "llmc/cuda/sm90/attention_pipeline.cuh"
#include "llmc/cuda/tile_counters.cuh"

namespace llmc::sm90 {

constexpr int SECTION_TILES_PER_PROCESSOR = 3; // see llmc_tile_order

// A Kernel is a Pipeline with Work describe(llmc_tile_id), stream(Work, after_each_block) and
// consume(Work).
template <typename Kernel>
__device__ void produce(Kernel &kernel) {
    const AttentionParameters &in = kernel.in;
    // The launch's last draw sets the counter back to 0.
    uint32_t tiles = in.order.heads * in.order.tiles;
    auto draw = [&](uint32_t draws) { return atomicInc(in.tiles_taken, draws - 1); };
    auto send = [&](uint32_t tile) {
        Work work = {};
        work.batch = -1;
        if (tile < tiles) work = kernel.describe(llmc_tile_at(in.order, tile));
        kernel.send_work(work);
        return work;
    };
    if constexpr (Kernel::PREFETCHES_TILE) {
        // Once a tile's blocks have gone round the ring, every warpgroup has begun it. A slot is
        // then free, and the next tile's rows can come in long before they are needed.
        for (Work work = send(blockIdx.x), next; work.batch >= 0; work = next) {
            uint32_t taken = draw(tiles);
            int blocks = 0;
            kernel.stream(work, [&] {
                if (blocks++ == Kernel::STAGES) next = send(gridDim.x + taken);
            });
            if (blocks <= Kernel::STAGES) next = send(gridDim.x + taken);
        }
    } else {
        // A tile is taken only when the last is all but done, so tiles start in their order.
        for (;;) {
            Work work = send(draw(tiles + gridDim.x));
            if (work.batch < 0) break;
            kernel.stream(work, [] {});
        }
    }
}

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::THREADS, 1)
    attention_kernel(const __grid_constant__ AttentionParameters in) {
    extern __shared__ __align__(1024) char memory[];
    Kernel kernel = {{{in, memory}}};
    if (threadIdx.x == 0) kernel.init_barriers();
    __syncthreads();
    grid_dependency_sync();

    if (kernel.warp >= Kernel::WARPS) {
        shrink_registers<Kernel::PRODUCER_REGISTERS>();
        if (kernel.warp > Kernel::WARPS) {
            kernel.run_spare_warp(kernel.warp - Kernel::WARPS - 1);
        } else if (elect_one()) {
            produce(kernel);
        }
    } else {
        grow_registers<Kernel::CONSUMER_REGISTERS>();
        kernel.start();
        for (;;) {
            kernel.slots.wait_until_full();
            Work work = kernel.work_slot();
            for (int *field : {&work.batch, &work.first_row, &work.begin, &work.end})
                *field = uniform(*field);
            if (work.batch < 0) break;
            kernel.consume(work);
        }
        kernel.finish();
    }
}

// One of the call's tensors, and whether its rows are keys or queries.
struct Tensor {
    llmc_heads heads;
    bool of_keys;

    int64_t length(const llmc_attention *op) const {
        return of_keys ? op->key_length : op->query_length;
    }
    int64_t head_count(const llmc_attention *op) const {
        return of_keys ? op->kv_heads : op->heads;
    }
};

inline Tensor by_query(const llmc_heads &heads) { return {heads, false}; }
inline Tensor by_key(const llmc_heads &heads) { return {heads, true}; }

// The first resident tensor's rows make the tiles.
template <typename Kernel>
llmc_status
launch_attention(const llmc_context *context, const llmc_attention *op, const llmc_rope *rope,
                 const char *name, std::initializer_list<Tensor> resident,
                 std::initializer_list<Tensor> streamed, std::initializer_list<Tensor> results,
                 llmc_error *error, const llmc_tile_order *own_order = nullptr) {
    auto map_all = [&](CUtensorMap *maps, std::initializer_list<Tensor> tensors, int box_rows) {
        for (const Tensor &tensor : tensors) {
            const llmc_heads &heads = tensor.heads;
            LLMC_TRY(make_tensor_map(context, maps++, op->dtype, heads.data, op->head_size,
                                     {{tensor.length(op), heads.token_stride, box_rows},
                                      {tensor.head_count(op), heads.head_stride, 1},
                                      {op->batch, heads.batch_stride, 1}},
                                     error));
        }
        return LLMC_OK;
    };
    AttentionParameters in = {};
    LLMC_TRY(map_all(in.resident, resident, GROUP_ROWS));
    LLMC_TRY(map_all(in.streamed, streamed, Kernel::BLOCK_N));
    LLMC_TRY(map_all(in.results, results, StoreBuffer::ROWS));

    const Tensor &tiled = *resident.begin();
    llmc_carver carver = {static_cast<char *>(context->workspace), 0};
    in.op = *op;
    in.space = llmc_attention_space_in(&carver, &context->device->info, op);
    in.order = llmc_order_tiles(op->batch * tiled.head_count(op),
                                llmc_ceil_div(tiled.length(op), Kernel::BLOCK_M),
                                SECTION_TILES_PER_PROCESSOR * processors_of(context));
    if (own_order) in.order = *own_order;
    in.tiles_taken = tile_counter(context);
    if (!in.tiles_taken) {
        in.tiles_taken = in.space.tiles_taken;
        LLMC_TRY(check(cudaMemsetAsync(in.tiles_taken, 0, sizeof(uint32_t), stream_of(context)),
                       name, error));
    }
    if (rope) {
        in.rotations = reinterpret_cast<const float4 *>(rope->rotations);
        in.positions = rope->positions;
    }
    in.window = llmc_window_of(op);
    in.scale_log2 = op->scale * LOG2_E;
    int64_t blocks = llmc_min(processors_of(context), int64_t(in.order.heads) * in.order.tiles);
    Grid grid = {unsigned(blocks), Kernel::THREADS, Kernel::SHARED_BYTES};
    grid.dependent_launch = true;
    return launch(context, error, name, attention_kernel<Kernel>, grid, in);
}

// Calls body(T{}, Tiles{}) with the call's element type, and the first tiling that holds its heads.
template <typename Tiles, typename... Wider, typename Body>
llmc_status with_tiling(const llmc_attention *op, Body body) {
    if constexpr (sizeof...(Wider) > 0) {
        if (op->head_size > Tiles::HEAD_DIM) return with_tiling<Wider...>(op, body);
    }
    return op->dtype == LLMC_BF16 ? body(bf16{}, Tiles{}) : body(f16{}, Tiles{});
}

} // namespace llmc::sm90
