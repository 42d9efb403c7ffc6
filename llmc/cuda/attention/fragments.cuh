// Matrices spread over one warp's registers, and their products with tiles in shared memory.
#pragma once

#include "llmc/cuda/attention/tiles.cuh"
#include "llmc/cuda/attention/visibility.h"

namespace llmc::mma {

// fp32 [WARP_ROWS, WIDTH]. A lane holds ROWS x COLUMNS of it; four lanes in a row share its rows.
template <typename S, int WIDTH>
struct Sums {
    static constexpr int ROWS = S::WARP_ROWS / 8, COLUMNS = WIDTH / 4;
    float blocks[S::WARP_ROWS / 16][WIDTH / 8][4] = {};

    __device__ static int row(int r) { return r * 8 + lane_index() / 4; }
    __device__ static int column(int c) { return c / 2 * 8 + lane_index() % 4 * 2 + c % 2; }
    __device__ float &at(int r, int c) { return blocks[r / 2][c / 2][r % 2 * 2 + c % 2]; }

    // Calls visit(element, r, c) for the lane's elements.
    template <typename Visit>
    __device__ void each(Visit visit) {
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
            for (int r = 0; r < ROWS; r++) visit(at(r, c), r, c);
        }
    }

    // Columns c and c + 1, rounded.
    __device__ uint32_t pair(int r, int c) {
        return pack_pair<typename S::T>(at(r, c), at(r, c + 1));
    }
};

template <typename S>
using Scores = Sums<S, S::BLOCK_N>;
template <typename S>
using HeadSums = Sums<S, S::HEAD_DIM>;

// Scores in the element type, as 16 x 16 left operands.
template <typename S>
struct Weights {
    static constexpr int DOWN = S::WARP_ROWS / 16, ACROSS = S::BLOCK_N / 16;
    uint4 blocks[DOWN][ACROSS];

    // Calls visit(block, its index, r, c), where r and c are those of its first element.
    template <typename Visit>
    __device__ void each(Visit visit) {
#pragma unroll
        for (int k = 0; k < ACROSS; k++) {
#pragma unroll
            for (int m = 0; m < DOWN; m++) visit(blocks[m][k], k * DOWN + m, m * 2, k * 4);
        }
    }
};

template <typename S>
__device__ inline Weights<S> round_to_weights(Scores<S> &scores) {
    Weights<S> weights;
    weights.each([&](uint4 &block, int, int r, int c) {
        block = {scores.pair(r, c), scores.pair(r + 1, c), scores.pair(r, c + 2),
                 scores.pair(r + 1, c + 2)};
    });
    return weights;
}

// What a lane names to load the 16 x 16 block (down, across) of a tile, as 8 x 8 matrices that go
// down first or across first.
template <typename S>
__device__ inline uint32_t block_down_first(uint32_t tile, int down, int across) {
    return tile + down * 16 * S::PITCH +
           chunk_offset<S>(lane_index() % 16, lane_index() / 16, across * 2);
}

template <typename S>
__device__ inline uint32_t block_across_first(uint32_t tile, int down, int across) {
    int row = lane_index() / 16 * 8 + lane_index() % 8;
    return tile + down * 16 * S::PITCH + chunk_offset<S>(row, lane_index() / 8 % 2, across * 2);
}

// A warp's resident rows [WARP_ROWS, HEAD_DIM], of which all but IN_REGISTERS columns are read from
// their tile at every use.
template <typename S>
class ResidentRows {
  public:
    __device__ explicit ResidentRows(uint32_t tile) : tile_(tile) {
#pragma unroll
        for (int i = 0; i != DOWN * S::IN_REGISTERS / 16; i++) held_[i] = read(i % DOWN, i / DOWN);
    }

    // rows * tile^T, for a tile [BLOCK_N, HEAD_DIM]
    __device__ Scores<S> dot(uint32_t tile) const {
        Scores<S> scores;
#pragma unroll
        for (int k = 0; k < ACROSS; k++) {
            uint4 a[DOWN];
#pragma unroll
            for (int m = 0; m < DOWN; m++) {
                a[m] = (k + 1) * 16 <= S::IN_REGISTERS ? held_[k * DOWN + m] : read(m, k);
            }
#pragma unroll
            for (int n = 0; n < S::BLOCK_N / 16; n++) {
                uint4 b = load_matrices(block_across_first<S>(tile, n, k));
#pragma unroll
                for (int m = 0; m < DOWN; m++) {
                    multiply_add<typename S::T>(scores.blocks[m][2 * n], a[m], b.x, b.y);
                    multiply_add<typename S::T>(scores.blocks[m][2 * n + 1], a[m], b.z, b.w);
                }
            }
        }
        return scores;
    }

  private:
    static constexpr int DOWN = S::WARP_ROWS / 16, ACROSS = S::HEAD_DIM / 16;

    __device__ uint4 read(int m, int k) const {
        return load_matrices(block_down_first<S>(tile_, m, k));
    }

    uint32_t tile_;
    uint4 held_[DOWN * ACROSS];
};

// sums += weights * tile, for a tile [BLOCK_N, HEAD_DIM]
template <typename S>
__device__ inline void add_product(HeadSums<S> &sums, const Weights<S> &weights, uint32_t tile) {
#pragma unroll
    for (int k = 0; k < S::BLOCK_N / 16; k++) {
#pragma unroll
        for (int n = 0; n < S::HEAD_DIM / 16; n++) {
            uint4 b = load_matrices<true>(block_down_first<S>(tile, k, n));
#pragma unroll
            for (int m = 0; m < S::WARP_ROWS / 16; m++) {
                uint4 a = weights.blocks[m][k];
                multiply_add<typename S::T>(sums.blocks[m][2 * n], a, b.x, b.y);
                multiply_add<typename S::T>(sums.blocks[m][2 * n + 1], a, b.z, b.w);
            }
        }
    }
}

// Goes through `tile`, which no other warp uses any more, so that global stores are 16 bytes wide.
template <typename S>
__device__ inline void write_sums(const Rows<typename S::T> &rows, int head_size, HeadSums<S> &sums,
                                  uint32_t tile) {
    __syncwarp();
    sums.each([&](float &, int r, int c) {
        if (c % 2 != 0) return;
        uint32_t chunk = tile + r * 8 * S::PITCH + chunk_offset<S>(lane_index() / 4, 0, c / 2);
        shared_at<uint32_t>(chunk + lane_index() % 4 * 4) = sums.pair(r, c);
    });
    __syncwarp();
    write_warp_tile<S>(rows, head_size, tile);
}

// Which of a step's scores count. Lane l speaks for row l % WARP_ROWS, with a bit for each column.
template <typename S>
struct Mask {
    static constexpr int WORDS = (S::BLOCK_N + 31) / 32;
    static constexpr uint32_t WHOLE_WORD = S::BLOCK_N < 32 ? (1u << S::BLOCK_N % 32) - 1 : ~0u;
    uint32_t visible[WORDS];

    __device__ Mask(llmc_span row_sees, int first_column) {
#pragma unroll
        for (int w = 0; w < WORDS; w++) {
            visible[w] = llmc_span_bits(row_sees, first_column + w * 32) & WHOLE_WORD;
        }
    }

    __device__ bool hides_all() const {
        uint32_t any = 0;
#pragma unroll
        for (int w = 0; w < WORDS; w++) any |= visible[w];
        return __all_sync(ALL_LANES, any == 0);
    }

    // Sets hidden scores to -inf. Most steps have none, and pay for one vote.
    __device__ void apply(Scores<S> &scores) const {
        uint32_t all = ~0u;
#pragma unroll
        for (int w = 0; w < WORDS; w++) all &= visible[w];
        if (__all_sync(ALL_LANES, all == WHOLE_WORD)) return;
        uint32_t bits[Scores<S>::ROWS];
        scores.each([&](float &score, int r, int c) {
            if (c % 8 == 0) {
                bits[r] = __shfl_sync(ALL_LANES, visible[c / 8], scores.row(r)) >> scores.column(0);
            }
            if (!(bits[r] >> (c % 8 / 2 * 8 + c % 2) & 1)) score = -INFINITY;
        });
    }
};

} // namespace llmc::mma
