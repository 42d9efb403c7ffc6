// The shared memory of Hopper's three attention kernels, and how tensors pass through it.
//
// For each tile, a producer warp loads the tile's own rows of some tensors once ("resident") and
// streams two other tensors past them, a block of rows at a time. Each consumer warpgroup owns 64
// of the tile's rows and runs at its own pace.
#pragma once

#include "llmc/cuda/sm90/attention_parameters.cuh"
#include "llmc/cuda/sm90/store_buffer.cuh"

namespace llmc::sm90 {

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

// WITH_TERMS, a block of row_terms travels with each block of the first stream.
template <typename Tiles, int RESIDENTS_, bool WITH_TERMS = false>
struct Pipeline : Tiles {
    using T = typename Tiles::T;
    using Tiles::BLOCK, Tiles::GROUPS, Tiles::HEAD, Tiles::SLOTS, Tiles::STAGES, Tiles::WARPS;
    static constexpr int RESIDENTS = RESIDENTS_, BOXES = HEAD / 64;
    static constexpr int RESIDENT_BOX = GROUP_ROWS * BOX_ROW_BYTES,
                         STREAMED_BOX = BLOCK * BOX_ROW_BYTES;
    static constexpr int SLOT_BYTES = RESIDENTS * GROUPS * BOXES * RESIDENT_BOX,
                         STAGE_BYTES = BOXES * STREAMED_BOX;
    static constexpr int STREAMS_AT = SLOTS * SLOT_BYTES,
                         STORE_BUFFERS_AT = STREAMS_AT + 2 * STAGES * STAGE_BYTES;
    static constexpr int WORK_AT = STORE_BUFFERS_AT + WARPS * StoreBuffer::BYTES,
                         BARRIERS_AT = WORK_AT + SLOTS * sizeof(Work);
    static constexpr int TERMS_AT = BARRIERS_AT + Ring<SLOTS>::BYTES + 2 * Ring<STAGES>::BYTES;
    static constexpr int TERMS_BYTES = WITH_TERMS ? 2 * GROUP_ROWS * sizeof(float) : 0;
    static constexpr int SHARED_BYTES = TERMS_AT + STAGES * TERMS_BYTES;
    static_assert(SHARED_BYTES <= 227 * 1024);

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
          warp(warp_index()), store_buffer{shared + STORE_BUFFERS_AT + warp * StoreBuffer::BYTES} {}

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

    // One lane releases for its warp what only wgmma has read. Where each lane makes loads of its
    // own, from a slot or from the terms, each releases too, which is the order that racecheck
    // sees.
    __device__ static constexpr bool read_by_lanes(int stream) { return WITH_TERMS && stream == 0; }

    __device__ void init_barriers() const {
        slots.init(WARPS * WARP);
        for (int stream = 0; stream < 2; stream++)
            streams[stream].init(read_by_lanes(stream) ? WARPS * WARP : WARPS);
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

    __device__ void release_block(int stream) {
        if (read_by_lanes(stream) || lane_index() == 0) streams[stream].empty().arrive();
        streams[stream].advance();
    }

    __device__ void skip_block() {
#pragma unroll
        for (int stream = 0; stream < 2; stream++) {
            streams[stream].wait_until_full();
            release_block(stream);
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
        slots.empty().arrive();
        slots.advance();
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
        fence_operand(weights);
        fence_operand(sums);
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
            store_buffer.fill(columns);
            store_buffer.send([&](uint32_t from) {
                tma_store(in.results[result], {64 * box, warp_row(work), work.head, work.batch},
                          from);
            });
        }
    }
};

} // namespace llmc::sm90
