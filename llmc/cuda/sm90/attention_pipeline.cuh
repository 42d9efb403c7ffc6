// The shared memory of Hopper's attention kernels, and how tensors pass through it. The kernels
// are warp-specialized, as in FlashAttention-3 (Shah et al., 2024):
//
//     the producer, by TMA             shared memory          the consumer warpgroups, by wgmma
//     a tile's own BLOCK_M rows    ->  a slot             ->  64 rows each, at its own pace
//     of the "resident" tensors
//     BLOCK_N rows at a time       ->  a ring of stages   ->  scores = resident * block^T
//     of two "streamed" tensors        for each stream        result += weights * block
//                                      a buffer per warp  <-  the result, which the TMA stores
//
// The TMA pads a head to HEAD_DIM: it loads zeros past the end, and clips stores.
#pragma once

#include "llmc/cuda/attention/visibility.h"
#include "llmc/cuda/rope.cuh"
#include "llmc/cuda/sizing.h"
#include "llmc/cuda/sm90/store_buffer.cuh"

namespace llmc::sm90 {

constexpr int GROUP_ROWS = 64; // of a consumer warpgroup, and of a block of row_terms

// A kernel's tilings derive from this one, name their HEAD_DIM, and override what differs.
struct Tiling {
    static constexpr int WARPGROUPS = 2;    // of consumers
    static constexpr int BLOCK_M = 128;     // resident rows
    static constexpr int BLOCK_N = 64;      // streamed rows in a stage
    static constexpr int STAGES = 2;        // in each stream's ring
    static constexpr int SECOND_STAGES = 0; // in the second stream's, if it differs
    static constexpr int SLOTS = 1;         // with 2, the next tile's rows load during this one
    static constexpr int RESIDENTS = 1;     // tensors in a slot
    // Consumers copy their resident rows to registers, which frees the slot at once and halves
    // what the matmuls read from shared memory.
    static constexpr bool IN_REGISTERS = false;
    static constexpr bool WITH_TERMS = false; // row_terms travel with the first stream
    // The warpgroups take turns at the tensor cores, one turn for each streamed block. A warp
    // stalls while it issues matmuls, so this puts one's softmax beside another's matmuls.
    static constexpr bool PING_PONG = false;
    // With 0, results leave through the first resident tensor's place.
    static constexpr int WARP_BUFFER_BYTES = StoreBuffer::BYTES;
    static constexpr int SCRATCH_BYTES = 0; // for the kernel's own use
};

struct AttentionParameters {
    CUtensorMap resident[3], streamed[2], results[3];
    llmc_attention op;
    llmc_attention_space space;
    llmc_tile_order order;
    uint32_t *tiles_taken;
    int window; // in [1, key_length]
    float scale_log2;
    const float4 *rotations; // optional, of RoPE: [positions, head_size / 4], two pairs each
    llmc_positions positions;
    uint32_t zero; // a 0 that the compiler cannot fold; see Resident::renew

    __device__ int earlier_keys() const { return int(op.key_length - op.query_length); }
    __device__ int heads_per_kv_head() const { return int(op.heads) / int(op.kv_heads); }

    // The index of the 64 queries around `query`, among those of all heads and sequences.
    __device__ int query_block(int batch, int head, int query) const {
        int blocks = (int(op.query_length) + GROUP_ROWS - 1) / GROUP_ROWS;
        return (batch * int(op.heads) + head) * blocks + unsigned(query) / GROUP_ROWS;
    }
    __device__ float *row_terms(int batch, int head, int query) const {
        return space.row_terms + int64_t(query_block(batch, head, query)) * 2 * GROUP_ROWS;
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
        uint32_t from_first = (words.x | words.y | words.z | words.w) >> first_key % 128 / 4;
        return from_first << (32 - KEYS / 4) == 0;
    }
};

// log_sum_exp in base 2. It is finite for a row that sees no key, so masked scores give zeros.
__device__ inline float log2_sum_of(float log_sum_exp) {
    return fmaxf(log_sum_exp * LOG2_E, -1e30f);
}

// A tile, as the producer hands it over.
struct alignas(16) Work {
    int batch; // negative: there are no more
    int head, first_row;
    int begin, end;   // the streamed rows; `begin` starts a block
    int previous_end; // in the fused backward pass: `end` of the head's tile before this one
};

// Bit 2 * j + i says whether this lane's column 8 * j + 2 * (lane % 4) + i lies in [begin, end).
__device__ inline uint32_t own_columns_in(int begin, int end) {
    auto from = [](int column) {
        int own = max(0, column);
        int before = 2 * (own / 8) + min(2, max(0, own % 8 - lane_index() % 4 * 2));
        return __funnelshift_lc(0, ~0u, before);
    };
    return from(begin) & ~from(end);
}

// Sets the scores outside each of a lane's two rows' spans to -inf; `first` is the block's first
// column, and `allowed` has a bit for each of the lane's columns. Most blocks need nothing.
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

template <typename T, typename Tiles>
struct Pipeline : Tiles {
    using Tiles::BLOCK_M, Tiles::BLOCK_N, Tiles::HEAD_DIM, Tiles::IN_REGISTERS, Tiles::RESIDENTS,
        Tiles::SLOTS, Tiles::STAGES, Tiles::WARP_BUFFER_BYTES, Tiles::WARPGROUPS;
    static constexpr int WARPS = 4 * WARPGROUPS, THREADS = (WARPGROUPS + 1) * WARPGROUP;
    static constexpr int CONSUMER_REGISTERS = WARPGROUPS == 3 ? 160 : IN_REGISTERS ? 232 : 240;
    static constexpr int PRODUCER_REGISTERS = WARPGROUPS == 3 ? 32 : IN_REGISTERS ? 40 : 24;
    // Whether a slot is free for the next tile while this one's blocks still stream.
    static constexpr bool PREFETCHES_TILE = IN_REGISTERS || SLOTS > 1;

    __host__ __device__ static constexpr int stages_of(int stream) {
        return stream == 1 && Tiles::SECOND_STAGES ? Tiles::SECOND_STAGES : STAGES;
    }

    // Shared memory, in this order. Tensors lie in the TMA's boxes of 64 columns.
    static constexpr int GROUPS = BLOCK_M / GROUP_ROWS, BOXES = HEAD_DIM / 64;
    static constexpr int RESIDENT_BOX = GROUP_ROWS * BOX_ROW_BYTES;
    static constexpr int STREAMED_BOX = BLOCK_N * BOX_ROW_BYTES;
    static constexpr int SLOT_BYTES = RESIDENTS * GROUPS * BOXES * RESIDENT_BOX;
    static constexpr int STAGE_BYTES = BOXES * STREAMED_BOX;
    static constexpr int TERMS_BYTES = Tiles::WITH_TERMS ? 2 * GROUP_ROWS * sizeof(float) : 0;
    static constexpr int STREAMS_AT = SLOTS * SLOT_BYTES;
    static constexpr int WARP_BUFFERS_AT = STREAMS_AT + (STAGES + stages_of(1)) * STAGE_BYTES;
    static constexpr int SCRATCH_AT = WARP_BUFFERS_AT + WARPS * WARP_BUFFER_BYTES;
    static constexpr int WORK_AT = SCRATCH_AT + Tiles::SCRATCH_BYTES;
    static constexpr int BARRIERS_AT = WORK_AT + SLOTS * sizeof(Work);
    static constexpr int TERMS_AT = BARRIERS_AT + Ring<SLOTS>::BYTES + 2 * Ring<STAGES>::BYTES;
    static constexpr int SHARED_BYTES = TERMS_AT + STAGES * TERMS_BYTES;
    static_assert(SHARED_BYTES <= 227 * 1024 && stages_of(1) <= STAGES);
    static_assert(WARP_BUFFER_BYTES || (SLOTS == 1 && !IN_REGISTERS && BOXES >= 2));

    const AttentionParameters &in;
    char *memory;
    uint32_t shared;
    Ring<SLOTS> slots;
    Ring<STAGES> streams[2];
    int warp;
    StoreBuffer store_buffer;

    __device__ Pipeline(const AttentionParameters &parameters, char *shared_memory)
        : in(parameters), memory(shared_memory),
          shared(shared_address(shared_memory)), slots{shared + BARRIERS_AT},
          streams{{slots.barriers + Ring<SLOTS>::BYTES},
                  {slots.barriers + Ring<SLOTS>::BYTES + Ring<STAGES>::BYTES}},
          warp(warp_index()), store_buffer{WARP_BUFFER_BYTES
                                               ? shared + WARP_BUFFERS_AT + warp * WARP_BUFFER_BYTES
                                               : resident_at(0, group()) +
                                                     warp % 4 * StoreBuffer::BYTES} {}

    __device__ Work &work_slot() const {
        return reinterpret_cast<Work *>(memory + WORK_AT)[slots.stage];
    }
    __device__ uint32_t resident_at(int tensor, int group) const {
        return shared + slots.stage * SLOT_BYTES + (tensor * GROUPS + group) * BOXES * RESIDENT_BOX;
    }
    __device__ uint32_t stage_at(int stream) const {
        return shared + STREAMS_AT + (stream * STAGES + streams[stream].stage) * STAGE_BYTES;
    }
    __device__ int terms_offset() const { return TERMS_AT + streams[0].stage * TERMS_BYTES; }

    __device__ void advance(int stream) {
        Ring<STAGES> &ring = streams[stream];
        if (++ring.stage == stages_of(stream)) ring.stage = 0, ring.parity ^= 1;
    }

    // One lane releases for its warp what only wgmma has read. Where each lane makes loads of its
    // own, from a slot or from the terms, each releases too, since racecheck sees no other order.
    __device__ static constexpr bool read_by_lanes(int stream) {
        return Tiles::WITH_TERMS && stream == 0;
    }

    __device__ void init_barriers() const {
        slots.init(WARPS * WARP);
        for (int stream = 0; stream < 2; stream++)
            streams[stream].init(read_by_lanes(stream) ? WARPS * WARP : WARPS);
    }

    // A kernel may give the producer warpgroup's warps 1 to 3 a job, and end it in finish().
    __device__ void run_spare_warp(int) {}
    __device__ void start() const {
        if (warp / 4 == WARPGROUPS - 1) pass_turn();
    }
    __device__ void finish() {
        if (warp / 4 == 0) take_turn();
        store_buffer.drain();
    }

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

    __device__ void send_block(int stream, int batch, int head, int first_row) {
        Ring<STAGES> &ring = streams[stream];
        bool with_terms = Tiles::WITH_TERMS && stream == 0;
        ring.wait_until_empty();
        ring.full().arrive_expecting(STAGE_BYTES + (with_terms ? TERMS_BYTES : 0));
#pragma unroll
        for (int box = 0; box < BOXES; box++) {
            tma_load(stage_at(stream) + box * STREAMED_BOX, in.streamed[stream],
                     {64 * box, first_row, head, batch}, ring.full());
        }
        if (with_terms) {
            bulk_load(shared + terms_offset(), in.row_terms(batch, head, first_row), TERMS_BYTES,
                      ring.full());
        }
        advance(stream);
    }

    // ---- The consumers

    // With more warpgroups than groups of 64 rows, they share rows.
    __device__ int row_warp() const { return GROUPS < WARPGROUPS ? warp % (4 * GROUPS) : warp; }
    __device__ int group() const { return row_warp() / 4; }
    __device__ int group_row(const Work &work) const {
        return work.first_row + GROUP_ROWS * group();
    }
    __device__ int warp_row(const Work &work) const { return work.first_row + 16 * row_warp(); }
    __device__ int own_row(const Work &work, int half) const {
        return warp_row(work) + lane_index() / 4 + 8 * half;
    }

    __device__ void take_turn() const {
        if (Tiles::PING_PONG) named_sync(1 + warp / 4, 2 * WARPGROUP);
    }
    __device__ void pass_turn() const {
        if (Tiles::PING_PONG) named_arrive(1 + (warp / 4 + 1) % WARPGROUPS, 2 * WARPGROUP);
    }

    __device__ void release_block(int stream) {
        if (read_by_lanes(stream) || lane_index() == 0) streams[stream].empty().arrive();
        advance(stream);
    }

    // A block that is still in use once its stream has moved on.
    struct KeptBlock {
        uint32_t at;
        Barrier empty;

        __device__ SharedOperand<Major::MN> rows() const { return {at, STREAMED_BOX}; }
    };
    __device__ KeptBlock keep_block(int stream) {
        KeptBlock kept = {stage_at(stream), streams[stream].empty()};
        advance(stream);
        return kept;
    }
    // Unless the lanes meet again here, ptxas takes the rings' state out of its uniform registers.
    __device__ static void release_kept(int stream, KeptBlock kept) {
        if (read_by_lanes(stream) || lane_index() == 0) kept.empty.arrive();
        __syncwarp();
    }

    // For a block that is hidden from this warpgroup's rows.
    __device__ void skip_block() {
        take_turn();
        pass_turn();
#pragma unroll
        for (int stream = 0; stream < 2; stream++) {
            streams[stream].wait_until_full();
            release_block(stream);
        }
        if (Tiles::PING_PONG) __syncwarp();
    }

    // This warp's fragment of a resident tensor: columns [16 * step, 16 * step + 16).
    __device__ Fragment resident_fragment(int tensor, int step) const {
        return load_matrices(resident_at(tensor, group()) + step / 4 * RESIDENT_BOX +
                             warp % 4 * 16 * BOX_ROW_BYTES + fragment_offset(step % 4));
    }

    // The warpgroup's rows of a resident tensor, as wgmma's A operand.
    struct Resident {
        Fragment fragments[IN_REGISTERS ? HEAD_DIM / 16 : 1];
        SharedOperand<Major::K> rows;

        __device__ Resident(const Pipeline &pipeline, int tensor)
            : rows(pipeline.resident_at(tensor, pipeline.group()), RESIDENT_BOX) {
#pragma unroll
            for (int step = 0; IN_REGISTERS && step < HEAD_DIM / 16; step++) {
                fragments[step] = pipeline.resident_fragment(tensor, step);
            }
        }

        // Works round a fault of CUDA 13.0's ptxas, which can give the registers of an operand that
        // never changes in a loop to the loop's other matmuls too. Call it once in each iteration,
        // after the matmuls: to the compiler, the operand then changes.
        __device__ void renew(uint32_t zero) {
#pragma unroll
            for (int i = 0; IN_REGISTERS && i < HEAD_DIM / 4; i++)
                fragments[i / 4].at[i % 4] ^= zero;
        }
    };

    // Keeps ptxas from hoisting the next wgmma_wait above the arithmetic that should overlap the
    // matmul. It moves nothing across a loop, so this polls a stage that is known to be full.
    __device__ void scheduling_fence(int stream) const { streams[stream].wait_until_full(); }

    __device__ void release_slot() {
        fence_shared(); // plain reads of the slot come before the TMA's next writes
        slots.empty().arrive();
        slots.advance();
    }
    __device__ void resident_copied() {
        if (IN_REGISTERS) release_slot();
    }
    __device__ void resident_used() {
        if (!IN_REGISTERS) release_slot();
    }

    // Issues scores[64, BLOCK_N] = resident * block^T, once the block is in.
    __device__ void issue_scores(float (&scores)[BLOCK_N / 2], const Resident &resident,
                                 int stream) const {
        streams[stream].wait_until_full();
        SharedOperand<Major::K> block(stage_at(stream), STREAMED_BOX);
        if constexpr (IN_REGISTERS) {
            issue_product<T, HEAD_DIM / 16>(scores, resident.fragments, block, false);
        } else {
            issue_product<T, HEAD_DIM / 16>(scores, resident.rows, block, false);
        }
    }

    // Issues sums[64, HEAD_DIM] += weights * block.
    __device__ void issue_sums(float (&sums)[HEAD_DIM / 2], Fragment (&weights)[BLOCK_N / 16],
                               int stream) const {
        fence_operand(weights);
        fence_operand(sums);
        issue_product<T, BLOCK_N / 16>(
            sums, weights, SharedOperand<Major::MN>(stage_at(stream), STREAMED_BOX), true);
    }

    // Rounds scores to T, as the next matmul's A operand.
    __device__ static void pack(Fragment (&weights)[BLOCK_N / 16],
                                const float (&scores)[BLOCK_N / 2]) {
#pragma unroll
        for (int step = 0; step < BLOCK_N / 16; step++)
            weights[step] = fragment_of<T>(scores + 8 * step);
    }

    // RoPE's gradient, on this warp's 16 rows of dq or dk. A lane holds both halves of its pairs.
    __device__ void turn_back(int batch, int first_row, float (&sums)[HEAD_DIM / 2]) const {
        if (HEAD_DIM > 128 || !in.rotations || first_row < 0) return;
        int length = int(in.op.query_length);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int row = batch * length + min(first_row + lane_index() / 4 + 8 * half, length - 1);
            const float4 *table = in.rotations + lane_index() % 4 +
                                  int64_t(position_of(in.positions, row)) * (HEAD_DIM / 4);
#pragma unroll
            for (int j = 0; j < HEAD_DIM / 16; j++) {
                float4 rotation = __ldg(table + 4 * j);
                float *low = sums + 4 * j + 2 * half, *high = low + HEAD_DIM / 4;
                float2 first = rotate_pair(low[0], high[0], rotation.x, -rotation.y);
                float2 second = rotate_pair(low[1], high[1], rotation.z, -rotation.w);
                low[0] = first.x, high[0] = first.y, low[1] = second.x, high[1] = second.y;
            }
        }
    }

    // Scales and stores this warp's 16 rows of a result, which start at (batch, head, row).
    __device__ void write_rows(int result, int batch, int head, int row,
                               float (&sums)[HEAD_DIM / 2], float2 scale_by_half) {
        if (row < 0) return;
#pragma unroll
        for (int i = 0; i < HEAD_DIM / 2; i++)
            sums[i] *= i / 2 % 2 ? scale_by_half.y : scale_by_half.x;
#pragma unroll
        for (int box = 0; box < BOXES; box++) {
            const float *d = sums + 32 * box;
            Fragment columns[] = {fragment_of<T>(d), fragment_of<T>(d + 8), fragment_of<T>(d + 16),
                                  fragment_of<T>(d + 24)};
            if (WARP_BUFFER_BYTES == StoreBuffer::BOX_BYTES) { // it has the first box alone
                store_buffer.drain();
                store_buffer.turn = StoreBuffer::BOX_BYTES;
            }
            store_buffer.fill(columns);
            store_buffer.send([&](uint32_t from) {
                tma_store(in.results[result], {64 * box, row, head, batch}, from);
            });
        }
    }

    // The same for its rows of the tile.
    __device__ void write_result(int result, const Work &work, float (&sums)[HEAD_DIM / 2],
                                 float2 scale_by_half) {
        write_rows(result, work.batch, work.head, warp_row(work), sums, scale_by_half);
    }
};

} // namespace llmc::sm90
