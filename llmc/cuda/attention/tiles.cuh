// Tiles of rows in shared memory, and the pipeline that fills them.
#pragma once

#include "llmc/cuda/attention/ptx.cuh"
#include "llmc/cuda/attention/rows.cuh"
#include "llmc/cuda/attention/tilings.cuh"

namespace llmc::mma {

// What follows from a tiling and an element type.
template <typename Element, typename Tiles>
struct Shape : Tiles {
    using T = Element;
    using Tiles::BLOCK_N, Tiles::HEAD_DIM, Tiles::IN_REGISTERS, Tiles::STAGES, Tiles::WARP_ROWS;
    static constexpr int THREADS = Tiles::WARPS * WARP;
    static constexpr int BLOCKS_PER_PROCESSOR = 8 / Tiles::WARPS; // caps the registers

    // The same chunk of eight rows must fall in eight different sets of banks. Rows of whole
    // 128-byte lines have their chunks permuted; others are padded to an odd number of chunks.
    static constexpr int CHUNKS = HEAD_DIM / CHUNK;
    static constexpr bool SWIZZLED = CHUNKS % 8 == 0;
    static constexpr int PITCH = (SWIZZLED ? CHUNKS : CHUNKS + 1) * 16;
    static constexpr int LANES_PER_ROW = CHUNKS <= 8 ? 8 : CHUNKS <= 16 ? 16 : 32; // in copies
    static constexpr int STEP_TILE_BYTES = BLOCK_N * PITCH;

    // Shared memory holds the stages, then any scratch, then the resident rows. Rows that move
    // wholly to registers are not read once the steps begin, so they start on the last stage
    // instead, which the first step fills.
    static constexpr bool OVERLAID = IN_REGISTERS == HEAD_DIM;
    template <int STAGE_BYTES, int SCRATCH_BYTES, int RESIDENT_BYTES>
    struct Layout {
        static constexpr int SCRATCH_AT = STAGES * STAGE_BYTES, END = SCRATCH_AT + SCRATCH_BYTES;
        static constexpr int RESIDENT_AT = OVERLAID ? SCRATCH_AT - STAGE_BYTES : END;
        static constexpr int BYTES =
            RESIDENT_AT + RESIDENT_BYTES > END ? RESIDENT_AT + RESIDENT_BYTES : END;
    };

    static_assert(HEAD_DIM % 16 == 0 && HEAD_DIM <= MAX_HEAD_SIZE && IN_REGISTERS % 16 == 0 &&
                  IN_REGISTERS <= HEAD_DIM);
    static_assert((WARP_ROWS == 16 || WARP_ROWS == 32) && (BLOCK_N == 16 || BLOCK_N % 32 == 0) &&
                  STAGES >= 2);
};

// The offset in a tile of chunk lane_chunk + common_chunk, where the two have no bit in common.
// With the second a constant, most of it folds into the instruction.
template <typename S>
__device__ inline uint32_t chunk_offset(int row, int lane_chunk, int common_chunk = 0) {
    if constexpr (S::SWIZZLED) {
        uint32_t own = row * S::PITCH + (lane_chunk ^ row % 8) * 16;
        return (own ^ common_chunk % 8 * 16) + common_chunk / 8 * 128;
    } else {
        return row * S::PITCH + (lane_chunk + common_chunk) * 16;
    }
}

// One thread's part in copying rows to tiles, which the block's last THREADS threads share.
template <typename S, int THREADS = S::THREADS>
struct Source {
    static constexpr int AT_ONCE = THREADS / S::LANES_PER_ROW;
    Rows<typename S::T> own; // from this thread's first chunk on

    __device__ static int row() { return threadIdx.x % THREADS / S::LANES_PER_ROW; }
    __device__ static int chunk() { return threadIdx.x % S::LANES_PER_ROW; }

    __device__ Source(const Rows<typename S::T> &rows, int head_size) : own(rows.from(row())) {
        own.data += chunk() * CHUNK;
        if (chunk() * CHUNK >= head_size) own.count = 0; // padding
    }

    // Starts to copy ROWS rows, with zeros for those past the end.
    template <int ROWS>
    __device__ void copy_to(uint32_t tile) const {
        static_assert(S::THREADS % THREADS == 0 && ROWS % AT_ONCE == 0);
        if (chunk() >= S::CHUNKS) return;
        const typename S::T *from = own.data;
#pragma unroll
        for (int done = 0; done < ROWS; done += AT_ONCE) {
            uint32_t to = done / 8 * 8 * S::PITCH + chunk_offset<S>(done % 8 + row(), chunk());
            copy_async<16>(tile + to, from, done < own.count);
            from += AT_ONCE * own.stride;
        }
    }
};

template <typename S>
__device__ inline void copy_resident_rows(uint32_t tile, const Rows<typename S::T> &rows,
                                          int head_size) {
    Source<S>(rows, head_size).template copy_to<S::BLOCK_M>(tile);
}

// One warp writes its rows of a tile out.
template <typename S>
__device__ inline void write_warp_tile(const Rows<typename S::T> &rows, int head_size,
                                       uint32_t tile) {
    int chunk = lane_index() % S::LANES_PER_ROW;
#pragma unroll
    for (int done = 0; done < S::WARP_ROWS; done += WARP / S::LANES_PER_ROW) {
        int row = done + lane_index() / S::LANES_PER_ROW;
        if (chunk * CHUNK < head_size && row < rows.count) {
            *reinterpret_cast<uint4 *>(rows[row] + chunk * CHUNK) =
                shared_at<uint4>(tile + chunk_offset<S>(row, chunk));
        }
    }
}

// A ring of stages. The copies of the resident rows start before it is made, and each call of
// `copy_next(stage)` starts those of one more step.
template <typename S, typename CopyNext>
class Pipeline {
  public:
    __device__ Pipeline(uint32_t ring, int steps, CopyNext copy_next)
        : ring_(ring), steps_(steps), copy_next_(copy_next) {
        commit_copies();
#pragma unroll
        for (int step = 0; step < S::STAGES - 1; step++) start(step, step * S::STAGE_BYTES);
    }

    __device__ void await_resident_rows() const {
        await_copies<S::STAGES - 1>();
        __syncthreads();
    }

    // Calls use(step, stage, refill) for each step, after a barrier of the whole block. Threads
    // that copy must call refill() once in it.
    template <typename Use>
    __device__ void run(Use use) {
        uint32_t current = 0, spent = (S::STAGES - 1) * S::STAGE_BYTES;
#pragma unroll 1
        for (int step = 0; step < steps_; step++) {
            await_copies<S::STAGES - 2>();
            __syncthreads();
            use(step, ring_ + current, [&] { start(step + S::STAGES - 1, spent); });
            spent = current;
            current = current == (S::STAGES - 1) * S::STAGE_BYTES ? 0 : current + S::STAGE_BYTES;
        }
        if (S::OVERLAID) __syncthreads(); // results leave through the resident rows' place
    }

  private:
    __device__ void start(int step, uint32_t stage_offset) {
        if (step < steps_) copy_next_(ring_ + stage_offset);
        commit_copies();
    }

    uint32_t ring_;
    int steps_;
    CopyNext copy_next_;
};

template <typename S, typename CopyNext>
__device__ inline Pipeline<S, CopyNext> start_pipeline(uint32_t ring, int steps,
                                                       CopyNext copy_next) {
    return {ring, steps, copy_next};
}

} // namespace llmc::mma
