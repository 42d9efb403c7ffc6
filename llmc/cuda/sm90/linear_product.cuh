// What the linear layers' products share: rounding a tile, the plain epilogue, and the choice
// between our kernel and cuBLASLt's.
#pragma once

#include "llmc/cuda/sm90/gemm_kernel.cuh"
#include "llmc/cuda/sm90/linear.cuh"

namespace llmc::sm90 {

// Whether the TMA can take these matrices; `widths` is the bitwise or of their widths.
template <typename... Pointers>
bool suits_tma(llmc_dtype dtype, int64_t widths, Pointers... pointers) {
    return dtype == LLMC_BF16 && widths % 8 == 0 && (is_aligned(pointers, 16) && ...);
}

inline bool suits_tma(const llmc_lora &lora) {
    bool suits = suits_tma(LLMC_BF16, lora.rank, lora.a, lora.hidden, lora.dhidden);
    for (int i = 0; i < lora.parts; i++) suits &= is_aligned(lora.part[i].b, 16);
    return suits;
}

constexpr int COLUMNS = 256;
// An activation is spread over this many steps, which leaves a width of 768 one for `prepare`.
constexpr int ACTIVATION_PIECES = 11;

inline bool fills_tiles(int64_t m, int64_t k) {
    return m >= TILE_ROWS && k > (ACTIVATION_PIECES - 1) * TILE_DEPTH;
}

// The share of the processors' time that goes to padding and to an ill-filled last round. With no
// activation to fold in, cuBLASLt's many tile shapes win unless this is small.
inline double wasted_share(const llmc_context *context, int64_t m, int64_t n) {
    int64_t tiles = llmc_ceil_div(m, TILE_ROWS) * llmc_ceil_div(n, COLUMNS);
    double mean_columns = double(llmc_round_up(n, COLUMNS / 2)) / llmc_ceil_div(n, COLUMNS);
    return 1 - double(m) / TILE_ROWS * n /
                   (llmc_round_up(tiles, processors_of(context) / 2) * mean_columns);
}

// The second is for a product that also saves the bias's gradient a pass over memory.
constexpr double TOLERATED_WASTE = 0.08, TOLERATED_WASTE_WITH_SUMS = 0.2;

// A warp's rows of a tile in bf16: pair 2 * j + half is at column 8 * j + 2 * (lane % 4).
struct Rounded {
    Fragment at[COLUMNS / 16];

    __device__ uint32_t &pair(int index) { return at[index / 4].at[index % 4]; }
    __device__ const Fragment *box(int index) const { return at + 4 * index; }

    template <int COUNT>
    __device__ void set(const float (&d)[COUNT]) {
#pragma unroll
        for (int step = 0; step < COUNT / 8; step++) at[step] = fragment_of<bf16>(d + 8 * step);
    }
};

// Adds the bias, rounds, and stores a box in each piece.
struct StoreRounded : Epilogue {
    static constexpr int PIECES = COLUMNS / 64;
    static constexpr bool HALVES_EDGE = true;
    using Held = Rounded;
    CUtensorMap map;
    const uint32_t *bias; // optional
    int columns;

    llmc_status set(const llmc_context *context, void *matrix, int64_t m, int64_t n,
                    const void *added, llmc_error *error) {
        bias = static_cast<const uint32_t *>(added);
        columns = int(n);
        return make_store_map(context, &map, LLMC_BF16, matrix, m, n, n, error);
    }

    // The tile's bias, spread over the warp: lane l has columns 64 * box + 2 * l and the next.
    __device__ Fragment prepare(WarpTile tile, StoreBuffer &) const {
        Fragment spread;
#pragma unroll
        for (int box = 0; box < 4; box++) {
            int column = tile.column + 64 * box + 2 * lane_index();
            spread.at[box] = bias && column < columns ? bias[column / 2] : 0;
        }
        return spread;
    }

    template <int COUNT>
    __device__ void finish(float (&d)[COUNT], WarpTile, const Fragment &spread, Held &held,
                           StoreBuffer &) const {
        if (!bias) return held.set(d);
#pragma unroll
        for (int j = 0; j < COUNT / 4; j++) {
            float2 added = unpack_pair<bf16>(
                __shfl_sync(ALL_LANES, spread.at[j / 8], j % 8 * 4 + lane_index() % 4));
            held.pair(2 * j) = pack_pair<bf16>(d[4 * j] + added.x, d[4 * j + 1] + added.y);
            held.pair(2 * j + 1) = pack_pair<bf16>(d[4 * j + 2] + added.x, d[4 * j + 3] + added.y);
        }
    }

    template <int BOX>
    __device__ void piece(Held &held, WarpTile tile, StoreBuffer &store_buffer) const {
        if (tile.column + 64 * BOX < columns)
            store_buffer.store(map, tile.column + 64 * BOX, tile.row, held.box(BOX));
    }
};

} // namespace llmc::sm90
