// A persistent bf16 matrix product with a pluggable epilogue: the host's side, and what an epilogue
// needs to know. The kernel is in gemm_kernel.cuh.
//
// A cluster of two blocks computes tiles of 256 x COLUMNS. Each of its 16 consumer warps gets 16
// rows.
#pragma once

#include "llmc/cuda/matmul.cuh"
#include "llmc/cuda/sm90/store_buffer.cuh"

namespace llmc::sm90 {

constexpr int TILE_ROWS = 256, TILE_DEPTH = 64;

// A warp's 16 rows of a tile.
struct WarpTile {
    int row, column;

    __device__ int own_row(int half) const { return row + lane_index() / 4 + 8 * half; }
    __device__ int own_column() const { return column + lane_index() % 4 * 2; }
};

struct Nothing {};

template <int VALUE>
struct Constant {
    __device__ constexpr int operator()() const { return VALUE; }
};

// Calls body(Constant<i>) for each i in [FIRST, STOP).
template <int FIRST, int STOP, typename Body>
__device__ __forceinline__ void unroll([[maybe_unused]] Body body) {
    if constexpr (FIRST < STOP) {
        body(Constant<FIRST>{});
        unroll<FIRST + 1, STOP>(body);
    }
}

// Calls body(Constant<i>) for a piece's share of ITEMS.
template <int ITEMS, int PIECE, int PIECES, typename Body>
__device__ __forceinline__ void for_share(Body body) {
    unroll<ITEMS * PIECE / PIECES, ITEMS *(PIECE + 1) / PIECES>(body);
}

// An epilogue derives from this and defines
//     void finish(float (&d)[COLUMNS / 2], WarpTile, prepared, Held &, StoreBuffer &) const;
// The tensor cores idle during `finish`, and a processor's stores drain slowly. So `finish` may
// just round its results into registers, the Held, and leave the rest to pieces, each of which runs
// beside one step of the next tile's product:
//     template <int PIECE> void piece(Held &, WarpTile, StoreBuffer &) const;
struct Epilogue {
    static constexpr int PIECES = 0;
    static constexpr bool HALVES_EDGE = false; // `finish` also takes the first half of a tile alone
    // The second warpgroup runs a step behind the first, so that part of a long `finish` runs
    // beside the other's products. Needs pieces.
    static constexpr bool STAGGERED = false;
    using Held = Nothing;

    template <int PIECE>
    __device__ void piece(Held &, WarpTile, StoreBuffer &) const {}

    // Once the last tile's pieces are done and before this tile's product is: starts loads early.
    __device__ Nothing prepare(WarpTile, StoreBuffer &) const { return {}; }
};

// A size that the device may cut down: to the rows that are counted, from `first` on.
struct Extent {
    int most;
    const int32_t *counted = nullptr;
    int first = 0, least = 0;

    __device__ int get() const { return counted ? min(most, max(least, *counted - first)) : most; }
};

struct GemmInputs {
    CUtensorMap a, b, a_tail, b_tail;
    Extent m, k;
    int tail_steps; // see set_tail
    int n, band;
    // Optional, [tile rows, live_words]: a bit for each TILE_DEPTH of k that is not to be skipped.
    // A tile with none gets no epilogue either. Not for epilogues with pieces.
    const uint32_t *live;
    int live_words;
    // Above 0, B is two matrices, the second from this row on, and a tile takes half from each.
    int second_half;
    // Above 0, A is stored in panels of 64 columns and this many rows; see set_a_panels.
    int panel_rows;
    int split_rows; // see split_k
    // Optional, for a launch's last product, with a K-major A and an MN-major B;
    // [m padded to tiles / 64, k]: each 64 rows' sums.
    float *a_sums;
};

template <Major A_, Major B_, int COLUMNS_, typename Out>
struct Gemm {
    static constexpr Major A = A_, B = B_;
    static constexpr int COLUMNS = COLUMNS_, PIECES = Out::PIECES;
    static constexpr int EDGE_COLUMNS = Out::HALVES_EDGE ? COLUMNS / 2 : COLUMNS;
    static constexpr bool STAGGERED = Out::STAGGERED;
    static constexpr bool MAY_SUM = A == Major::K && B == Major::MN; // see a_sums
    using Element = bf16;
    using Held = typename Out::Held;
    GemmInputs in;
    Out out;

    static llmc_status map_operand(const llmc_context *context, CUtensorMap *made, Major major,
                                   Operand operand, int64_t outer, int64_t k, llmc_error *error) {
        int64_t columns = major == Major::K ? k : outer, rows = major == Major::K ? outer : k;
        return make_tensor_map(context, made, LLMC_BF16, operand.data, columns,
                               {{rows, operand.stride, 64}}, error);
    }

    // a is [m, k] if K-major and [k, m] if not; b is [n, k] if K-major and [k, n] if not.
    llmc_status set_inputs(const llmc_context *context, Operand a, Operand b, Extent m, int64_t n,
                           Extent k, llmc_error *error) {
        // Where B is wide and too large for L2, a band of A stays there instead while B streams by.
        constexpr int64_t CACHED_BYTES = 16 << 20, WIDE = 4096, LEAST_BAND = 8, MAX_BAND = 64;
        int64_t row_bytes = 2 * int64_t(k.most);
        int64_t band =
            llmc_min(MAX_BAND, llmc_max(LEAST_BAND, CACHED_BYTES / (TILE_ROWS * row_bytes)));
        in = {};
        in.m = m, in.k = k, in.n = int(n);
        in.k.most = max(k.most, PIECES * TILE_DEPTH); // each piece needs a step, if only of zeros
        in.band = n > WIDE && n * row_bytes > CACHED_BYTES ? int(band) : 1;

        LLMC_TRY(map_operand(context, &in.a, A, a, m.most, k.most, error));
        return map_operand(context, &in.b, B, b, n, k.most, error);
    }

    // Adds a second product of the same layout to the sum, as further steps along k. LoRA's term
    // thus costs one step, and no pass over the output.
    llmc_status set_tail(const llmc_context *context, Operand a, Operand b, int64_t k,
                         llmc_error *error) {
        in.tail_steps = int(llmc_ceil_div(k, TILE_DEPTH));
        LLMC_TRY(map_operand(context, &in.a_tail, A, a, in.m.most, k, error));
        return map_operand(context, &in.b_tail, B, b, in.n, k, error);
    }

    // Cuts k into `parts`. Their products lie one below the other, each padded to whole tiles.
    void split_k(int parts) {
        in.split_rows = int(llmc_ceil_div(in.m.most, TILE_ROWS));
        in.m.most = parts * in.split_rows * TILE_ROWS;
        in.k.most = int(llmc_ceil_div(in.k.most, parts));
    }

    // A's columns [64 * p, 64 * p + 64) are panel p. Each box is then one run of memory, where the
    // rows of a very wide matrix would each touch another page.
    llmc_status set_a_panels(const llmc_context *context, const void *a, int64_t rows,
                             int64_t columns, llmc_error *error) {
        in.panel_rows = int(rows);
        return make_tensor_map(context, &in.a, LLMC_BF16, a, 64, {{columns / 64 * rows, 64, 64}},
                               error);
    }
};

} // namespace llmc::sm90
