// The frame that Hopper's three attention kernels share.
//
// A block takes tiles from a counter, heaviest first. For each, a producer warp loads the tile's
// own rows of some tensors once ("resident") and streams two other tensors past them, a block of
// rows at a time. Each consumer warpgroup owns 64 of the tile's rows and runs at its own pace. No
// two tiles write the same output, so the order in which they run changes no bit.
#pragma once

#include "llmc/cuda/attention/visibility.h"
#include "llmc/cuda/sizing.h"
#include "llmc/cuda/sm90/attention.cuh"
#include "llmc/cuda/sm90/outbox.cuh"

namespace llmc::sm90 {

constexpr int GROUP_ROWS = 64;
constexpr int SECTION_TILES_PER_PROCESSOR = 3;              // see llmc_tile_order
constexpr int TERMS_BYTES = 2 * GROUP_ROWS * sizeof(float); // one block of row_terms

struct AttentionParameters {
    CUtensorMap resident[3], streamed[2], results[2];
    llmc_attention op;
    llmc_attention_space space;
    llmc_tile_order order;
    uint32_t *tiles_taken;
    float scale_log2;
    uint32_t zero; // which the compiler cannot know

    __device__ float *row_terms(int batch, int head, int first_query) const {
        int64_t padded = llmc_round_up(op.query_length, GROUP_ROWS);
        return space.row_terms + 2 * ((batch * op.heads + head) * padded + first_query);
    }
    __device__ float *log_sum_exp(int batch, int head) const {
        return op.log_sum_exp + (batch * op.heads + head) * op.query_length;
    }
    // The four words of the 128 keys around `key`; see masks_kernel.
    __device__ const uint32_t *key_words(int batch, int key) const {
        return space.visible_keys + 4 * (batch * llmc_ceil_div(op.key_length, 128) + key / 128);
    }
    template <int KEYS>
    __device__ bool hides_all(int batch, int first_key) const {
        if (!op.key_mask) return false;
        uint4 words = __ldg(reinterpret_cast<const uint4 *>(key_words(batch, first_key)));
        return ((words.x | words.y | words.z | words.w) >> first_key % 128 / 4
                                                               << (32 - KEYS / 4)) == 0;
    }
};

// A tile, as the producer hands it over.
struct alignas(16) Work {
    int batch; // negative: there are no more
    int head, first_row;
    int begin, end; // the streamed rows; `begin` starts a block
};

// With IN_REGISTERS, consumers copy their resident rows to registers, which frees the slot at once
// and halves what the products read from shared memory.
template <typename Element, int HEAD_, int GROUPS_, int BLOCK_, int STAGES_, int SLOTS_,
          bool IN_REGISTERS_>
struct Tiling {
    using T = Element;
    static constexpr int HEAD = HEAD_, GROUPS = GROUPS_, BLOCK = BLOCK_, STAGES = STAGES_,
                         SLOTS = SLOTS_;
    static constexpr bool IN_REGISTERS = IN_REGISTERS_;
    static constexpr int ROWS = GROUPS * GROUP_ROWS, WARPS = 4 * GROUPS,
                         THREADS = (GROUPS + 1) * WARPGROUP;
    static constexpr int CONSUMER_REGISTERS = GROUPS == 3 ? 160 : IN_REGISTERS ? 232 : 240;
    static constexpr int PRODUCER_REGISTERS = GROUPS == 3 ? 32 : IN_REGISTERS ? 40 : 24;
};

template <typename Tiles, int RESIDENTS_>
struct Pipeline : Tiles {
    using T = typename Tiles::T;
    using Tiles::BLOCK, Tiles::GROUPS, Tiles::HEAD, Tiles::SLOTS, Tiles::STAGES, Tiles::WARPS;
    static constexpr int RESIDENTS = RESIDENTS_, BOXES = HEAD / 64;
    static constexpr int RESIDENT_BOX = GROUP_ROWS * BOX_ROW_BYTES,
                         STREAMED_BOX = BLOCK * BOX_ROW_BYTES;
    static constexpr int SLOT_BYTES = RESIDENTS * GROUPS * BOXES * RESIDENT_BOX,
                         STAGE_BYTES = BOXES * STREAMED_BOX;
    static constexpr int STREAMS_AT = SLOTS * SLOT_BYTES,
                         OUTBOXES_AT = STREAMS_AT + 2 * STAGES * STAGE_BYTES;
    static constexpr int WORK_AT = OUTBOXES_AT + WARPS * Outbox::BYTES,
                         BARRIERS_AT = WORK_AT + SLOTS * sizeof(Work);
    static constexpr int TERMS_AT = BARRIERS_AT + Ring<SLOTS>::BYTES + 2 * Ring<STAGES>::BYTES;
    static constexpr int SHARED_BYTES = TERMS_AT + STAGES * TERMS_BYTES;
    static_assert(SHARED_BYTES <= 227 * 1024);

    const AttentionParameters &in;
    char *memory;
    uint32_t shared;
    Ring<SLOTS> slots;
    Ring<STAGES> streams[2];
    int warp;
    Outbox outbox;

    __device__ Pipeline(const AttentionParameters &parameters, char *shared_memory)
        : in(parameters), memory(shared_memory),
          shared(shared_address(shared_memory)), slots{shared + BARRIERS_AT},
          streams{{slots.barriers + Ring<SLOTS>::BYTES},
                  {slots.barriers + Ring<SLOTS>::BYTES + Ring<STAGES>::BYTES}},
          warp(warp_index()), outbox{shared + OUTBOXES_AT + warp * Outbox::BYTES} {}

    __device__ Work &work_slot() const {
        return reinterpret_cast<Work *>(memory + WORK_AT)[slots.stage];
    }
    __device__ uint32_t resident_at(int tensor, int group) const {
        return shared + slots.stage * SLOT_BYTES + (tensor * GROUPS + group) * BOXES * RESIDENT_BOX;
    }
    __device__ uint32_t stage_at(int stream) const {
        return shared + STREAMS_AT + (stream * STAGES + streams[stream].stage) * STAGE_BYTES;
    }
    // They travel with the first stream.
    __device__ int terms_offset() const { return TERMS_AT + streams[0].stage * TERMS_BYTES; }

    // ---- The producer

    __device__ void send_work(const Work &work) {
        slots.wait_until_empty();
        work_slot() = work;
        if (work.batch < 0) return slots.full().arrive();
        slots.full().arrive_expecting(SLOT_BYTES);
#pragma unroll
        for (int i = 0; i < RESIDENTS * GROUPS * BOXES; i++) {
            int box = i % BOXES, group = i / BOXES % GROUPS, tensor = i / BOXES / GROUPS;
            tma_load(resident_at(0, 0) + i * RESIDENT_BOX, in.resident[tensor],
                     {64 * box, work.first_row + group * GROUP_ROWS, work.head, work.batch},
                     slots.full());
        }
        slots.advance();
    }

    __device__ void send_block(int stream, int batch, int head, int first_row,
                               const float *terms = nullptr) {
        Ring<STAGES> &ring = streams[stream];
        ring.wait_until_empty();
        ring.full().arrive_expecting(STAGE_BYTES + (terms ? TERMS_BYTES : 0));
#pragma unroll
        for (int box = 0; box < BOXES; box++) {
            tma_load(stage_at(stream) + box * STREAMED_BOX, in.streamed[stream],
                     {64 * box, first_row, head, batch}, ring.full());
        }
        if (terms) bulk_load(shared + terms_offset(), terms, TERMS_BYTES, ring.full());
        ring.advance();
    }

    // ---- The consumers

    __device__ int group() const { return warp / 4; }
    __device__ int warp_row(const Work &work) const { return work.first_row + 16 * warp; }
    __device__ int own_row(const Work &work, int half) const {
        return warp_row(work) + lane_index() / 4 + 8 * half;
    }

    template <typename AnyRing>
    __device__ static void release(AnyRing &ring) {
        if (lane_index() == 0) ring.empty().arrive();
        ring.advance();
    }

    __device__ void skip_block() {
#pragma unroll
        for (Ring<STAGES> &ring : streams) {
            ring.wait_until_full();
            release(ring);
        }
    }

    // This warp's fragment of a resident tensor: columns [16 * step, 16 * step + 16).
    __device__ Fragment resident_fragment(int tensor, int step) const {
        return load_matrices(resident_at(tensor, group()) + step / 4 * RESIDENT_BOX +
                             warp % 4 * 16 * BOX_ROW_BYTES + fragment_offset(step % 4));
    }

    // The warpgroup's rows of a resident tensor, as the first operand of products.
    struct Resident {
        Fragment fragments[Tiles::IN_REGISTERS ? HEAD / 16 : 1];
        SharedOperand<Major::K> rows;

        __device__ Resident(const Pipeline &pipeline, int tensor)
            : rows(pipeline.resident_at(tensor, pipeline.group()), RESIDENT_BOX) {
#pragma unroll
            for (int step = 0; Tiles::IN_REGISTERS && step < HEAD / 16; step++) {
                fragments[step] = pipeline.resident_fragment(tensor, step);
            }
        }

        // Once in each turn of a loop, after the products. Where these operands never change in a
        // loop, CUDA 13.0's ptxas can give their registers to the loop's other products as well.
        __device__ void renew(uint32_t zero) {
#pragma unroll
            for (int i = 0; Tiles::IN_REGISTERS && i < HEAD / 4; i++)
                fragments[i / 4].at[i % 4] ^= zero;
        }
    };

    // A wait that is already over. Its branch keeps ptxas from hoisting the next wait for products
    // above the arithmetic that is meant to run beside them.
    __device__ void hold_order(int stream) const { streams[stream].wait_until_full(); }

    __device__ void release_slot() {
        fence_shared(); // plain reads of the slot come before the TMA's next writes
        __syncwarp();
        release(slots);
    }
    __device__ void resident_copied() {
        if (Tiles::IN_REGISTERS) release_slot();
    }
    __device__ void resident_used() {
        if (!Tiles::IN_REGISTERS) release_slot();
    }

    // Issues scores[64, BLOCK] = resident * block^T, once the block is in.
    __device__ void issue_scores(float (&scores)[BLOCK / 2], const Resident &resident,
                                 int stream) const {
        streams[stream].wait_until_full();
        SharedOperand<Major::K> block(stage_at(stream), STREAMED_BOX);
        if constexpr (Tiles::IN_REGISTERS) {
            issue_product<T, HEAD / 16>(scores, resident.fragments, block, false);
        } else {
            issue_product<T, HEAD / 16>(scores, resident.rows, block, false);
        }
    }

    // Issues sums[64, HEAD] += weights * block.
    __device__ void issue_sums(float (&sums)[HEAD / 2], Fragment (&weights)[BLOCK / 16],
                               int stream) const {
        pin(weights);
        pin(sums);
        issue_product<T, BLOCK / 16>(
            sums, weights, SharedOperand<Major::MN>(stage_at(stream), STREAMED_BOX), true);
    }

    __device__ static void pack(Fragment (&weights)[BLOCK / 16], const float (&scores)[BLOCK / 2]) {
#pragma unroll
        for (int step = 0; step < BLOCK / 16; step++)
            weights[step] = fragment_of<T>(scores + 8 * step);
    }

    __device__ void write_result(int result, const Work &work, float (&sums)[HEAD / 2],
                                 float first_half_scale, float second_half_scale) {
        if (warp_row(work) < 0) return;
#pragma unroll
        for (int i = 0; i < HEAD / 2; i++)
            sums[i] *= i / 2 % 2 ? second_half_scale : first_half_scale;
#pragma unroll
        for (int box = 0; box < BOXES; box++) {
            const float *d = sums + 32 * box;
            Fragment columns[] = {fragment_of<T>(d), fragment_of<T>(d + 8), fragment_of<T>(d + 16),
                                  fragment_of<T>(d + 24)};
            outbox.fill(columns);
            outbox.send([&](uint32_t from) {
                tma_store(in.results[result], {64 * box, warp_row(work), work.head, work.batch},
                          from);
            });
        }
    }
};

// Bit 2 * j + i says whether this lane's column 8 * j + 2 * (lane % 4) + i lies in [begin, end).
__device__ inline uint32_t own_columns_in(int begin, int end) {
    auto from = [](int column) {
        int own = max(0, column),
            before = 2 * (own / 8) + min(2, max(0, own % 8 - lane_index() % 4 * 2));
        return __funnelshift_lc(0, ~0u, before);
    };
    return from(begin) & ~from(end);
}

// Sets the scores outside each half's span to -inf; `first` is the block's first column, and
// `allowed` has a bit for each of the lane's columns. Most blocks need nothing.
template <int COUNT>
__device__ inline void mask_scores(float (&scores)[COUNT], const llmc_span (&spans)[2], int first,
                                   uint32_t allowed = ~0u) {
    bool whole = max(spans[0].begin, spans[1].begin) <= first &&
                 min(spans[0].end, spans[1].end) >= first + 2 * COUNT && allowed == ~0u;
    if (__all_sync(ALL_LANES, whole)) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t visible =
            allowed & own_columns_in(spans[half].begin - first, spans[half].end - first);
#pragma unroll
        for (int bit = 0; bit < COUNT / 2; bit++) {
            if (!(visible >> bit & 1)) scores[bit / 2 * 4 + 2 * half + bit % 2] = -INFINITY;
        }
    }
}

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
    if (threadIdx.x == 0) {
        kernel.slots.init(Kernel::WARPS);
        kernel.streams[0].init(Kernel::WARPS);
        kernel.streams[1].init(Kernel::WARPS);
    }
    __syncthreads();
    await_earlier_kernels();

    if (kernel.warp >= Kernel::WARPS) {
        shrink_registers<Kernel::PRODUCER_REGISTERS>();
        if (kernel.warp == Kernel::WARPS && elect_one()) {
            produce(kernel);
        }
    } else {
        grow_registers<Kernel::CONSUMER_REGISTERS>();
        for (;;) {
            kernel.slots.wait_until_full();
            Work work = kernel.work_slot();
            for (int *field : {&work.batch, &work.first_row, &work.begin, &work.end}) {
                *field = __shfl_sync(ALL_LANES, *field, 0); // known to be uniform from here on
            }
            if (work.batch < 0) break;
            kernel.consume(work);
        }
        kernel.outbox.drain();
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
    LLMC_TRY(map_all(in.results, results, Outbox::ROWS));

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
