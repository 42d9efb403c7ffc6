// The kernel that runs an attention pipeline, and its launch.
//
// A block takes tiles from a counter, heaviest first. No two tiles write the same output, so the
// order in which they run changes no bit.
#pragma once

#include "llmc/cuda/sm90/attention.cuh"
#include "llmc/cuda/sm90/attention_pipeline.cuh"

namespace llmc::sm90 {

constexpr int SECTION_TILES_PER_PROCESSOR = 3; // see llmc_tile_order

// A Kernel is a Pipeline with Work describe(llmc_tile_turn), stream(Work, after_each_block) and
// consume(Work).
template <typename Kernel>
__device__ void produce(Kernel &kernel) {
    const AttentionParameters &in = kernel.in;
    auto send = [&](uint32_t tile) {
        Work work = {-1, 0, 0, 0, 0};
        if (tile < in.order.heads * in.order.tiles)
            work = kernel.describe(llmc_tile_at(in.order, tile));
        kernel.send_work(work);
        return work;
    };
    // Once a tile's blocks have gone round the ring, every warpgroup has begun it. A slot is then
    // free, and the next tile's rows can come in long before they are needed.
    constexpr bool SENDS_EARLY = Kernel::IN_REGISTERS || Kernel::SLOTS > 1;
    for (Work work = send(blockIdx.x), next; work.batch >= 0; work = next) {
        uint32_t taken = atomicAdd(in.tiles_taken, 1);
        int blocks = 0;
        kernel.stream(work, [&] {
            if (SENDS_EARLY && blocks++ == Kernel::STAGES) next = send(gridDim.x + taken);
        });
        if (blocks <= Kernel::STAGES) next = send(gridDim.x + taken);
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
        if (kernel.warp == Kernel::WARPS && elect_one()) produce(kernel);
    } else {
        grow_registers<Kernel::CONSUMER_REGISTERS>();
        for (;;) {
            kernel.slots.wait_until_full();
            Work work = kernel.work_slot();
            for (int *field : {&work.batch, &work.first_row, &work.begin, &work.end})
                *field = uniform(*field);
            if (work.batch < 0) break;
            kernel.consume(work);
        }
        kernel.store_buffer.drain();
    }
}

// One of the call's tensors, and whether its rows are keys or queries.
struct Tensor {
    llmc_heads heads;
    bool of_keys;
};

// The first resident tensor's rows make the tiles.
template <typename Kernel>
llmc_status launch_attention(const llmc_context *context, const llmc_attention *op,
                             const char *name, std::initializer_list<Tensor> resident,
                             std::initializer_list<Tensor> streamed,
                             std::initializer_list<Tensor> results, llmc_error *error) {
    auto length_of = [&](const Tensor &tensor) {
        return tensor.of_keys ? op->key_length : op->query_length;
    };
    auto heads_of = [&](const Tensor &tensor) { return tensor.of_keys ? op->kv_heads : op->heads; };
    auto map_all = [&](CUtensorMap *maps, std::initializer_list<Tensor> tensors, int box_rows) {
        for (const Tensor &tensor : tensors) {
            const llmc_heads &heads = tensor.heads;
            LLMC_TRY(make_tensor_map(context, maps++, op->dtype, heads.data, op->head_size,
                                     {{length_of(tensor), heads.token_stride, box_rows},
                                      {heads_of(tensor), heads.head_stride, 1},
                                      {op->batch, heads.batch_stride, 1}},
                                     error));
        }
        return LLMC_OK;
    };
    AttentionParameters in = {};
    LLMC_TRY(map_all(in.resident, resident, GROUP_ROWS));
    LLMC_TRY(map_all(in.streamed, streamed, Kernel::BLOCK));
    LLMC_TRY(map_all(in.results, results, StoreBuffer::ROWS));

    const Tensor &tiled = *resident.begin();
    llmc_carver carver = {static_cast<char *>(context->workspace), 0};
    in.op = *op;
    in.space = llmc_attention_space_in(&carver, op);
    in.order =
        llmc_order_tiles(op->batch * heads_of(tiled), llmc_ceil_div(length_of(tiled), Kernel::ROWS),
                         SECTION_TILES_PER_PROCESSOR * processors_of(context));
    in.tiles_taken = in.space.tiles_taken + tiled.of_keys;
    in.scale_log2 = op->scale * LOG2_E;
    int64_t blocks = llmc_min(processors_of(context), int64_t(in.order.heads) * in.order.tiles);
    return launch(context, error, name, attention_kernel<Kernel>,
                  {unsigned(blocks), Kernel::THREADS, Kernel::SHARED_BYTES, true}, in);
}

} // namespace llmc::sm90
