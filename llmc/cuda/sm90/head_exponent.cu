// The head's first matmul on Hopper, with loss/exponent.cuh as its epilogue, so that the logits
// never reach memory.
//
//     tensor cores:  | tile i                 |        | tile i + 1              |
//     the epilogue:                           | half 1 | half 2, in four pieces |
//
// The store buffer has room for the first half of a tile. The second waits in registers, and its
// exponents are taken beside the next tile's first steps.
#include "llmc/cuda/loss/exponent.cuh"
#include "llmc/cuda/sm90/head.cuh"

namespace llmc::sm90 {
namespace {

constexpr int COLUMNS = LLMC_HEAD_BLOCK;

enum class Output { SUMS, SUMS_AND_TILE, GRADIENT };

template <Output OUTPUT, Terms TERMS>
struct Kind {
    static constexpr bool GRADIENT = OUTPUT == Output::GRADIENT, STORES = OUTPUT != Output::SUMS;
    static constexpr bool ENTROPY = TERMS != Terms::PLAIN;
    static constexpr bool CAPPED = TERMS == Terms::ENTROPY_AND_SOFTCAP;
    static constexpr int RUN = 2;
};

template <typename K>
struct ExponentEpilogue : Epilogue {
    static constexpr int PIECES = 4, HALF = COLUMNS / 2, PIECE_COLUMNS = HALF / PIECES;
    static constexpr bool STAGGERED = true;
    CUtensorMap map;
    Exponents<K> exponents;
    LiveBlocks live;
    float filter_eps;

    struct Held {
        float scaled[HALF / 2];
        LaneRows rows;
    };

    __device__ LoadedRows prepare(WarpTile tile, StoreBuffer &) const {
        return exponents.load_rows({tile.row, tile.column});
    }

    __device__ void keep_block(WarpTile tile, int column) const {
        int run = column / TILE_DEPTH, row_run = tile.row / TILE_DEPTH;
        atomicOr(&live.dx[tile.row / TILE_ROWS * live.dx_words + run / 32], 1u << run % 32);
        atomicOr(&live.dweight[column / TILE_ROWS * live.dweight_words + row_run / 32],
                 1u << row_run % 32);
    }

    // A gradient's box gets its labels' entries on the way out.
    __device__ void send_box(const LaneRows &rows, WarpTile tile, int box,
                             StoreBuffer &store_buffer) const {
        __syncwarp();
#pragma unroll
        for (int half = 0; K::GRADIENT && half < 2; half++) {
            unsigned column = rows.label[half] - 64 * box;
            if (column >= 64 || lane_index() % 4 != 0) continue;
            uint32_t offset = swizzled(lane_index() / 4 + 8 * half, column / 8) + column % 8 * 2;
            asm volatile("st.shared.b16 [%0], %1;" ::"r"(store_buffer.opened() + offset),
                         "h"(__bfloat16_as_ushort(bf16(rows.label_entry[half])))
                         : "memory");
        }
        store_buffer.send([&](uint32_t from) {
            tma_store_evict_first(map, 0,
                                  (tile.column / 64 + box) * exponents.chunk_rows + tile.row, from);
        });
    }

    // Columns [FIRST, FIRST + WIDTH) of the tile.
    template <int FIRST, int WIDTH>
    __device__ void write(const float *scaled, LaneRows &rows, WarpTile tile,
                          StoreBuffer &store_buffer) const {
        float largest = exponents.template exponentiate<FIRST, WIDTH>(
            scaled, rows, {tile.row, tile.column}, [&](int step, const float *terms) {
                if (!K::STORES) return;
                if (FIRST % 64 == 0 && step == 0) store_buffer.open();
                store_matrices(store_buffer.opened() + fragment_offset(FIRST % 64 / 16 + step),
                               fragment_of<bf16>(terms));
            });
        if (K::GRADIENT && K::ENTROPY && live.dx && __any_sync(ALL_LANES, largest >= filter_eps) &&
            lane_index() == 0) {
            keep_block(tile, tile.column + FIRST);
        }
        if (K::STORES && (FIRST + WIDTH) % 64 == 0) send_box(rows, tile, FIRST / 64, store_buffer);
        __syncwarp();
    }

    __device__ void finish(float (&d)[COLUMNS / 2], WarpTile tile, const LoadedRows &own,
                           Held &held, StoreBuffer &store_buffer) const {
        exponents.apply_options(d, {tile.row, tile.column}, own);
        held.rows = exponents.start_rows(own, {tile.row, tile.column});
        auto scaled = [&](int i) { return exponents.scaled(d[i], held.rows.shift[i / 2 % 2]); };
        unroll<0, HALF / 64>([&](auto box) {
            float x[32];
#pragma unroll
            for (int i = 0; i < 32; i++) x[i] = scaled(32 * box() + i);
            write<64 * box(), 64>(x, held.rows, tile, store_buffer);
        });
#pragma unroll
        for (int i = 0; i < HALF / 2; i++) held.scaled[i] = scaled(HALF / 2 + i);
    }

    __device__ void store_sums(float *blocks, const float (&sums)[2], WarpTile tile) const {
        blocks += tile.column / COLUMNS * int64_t(exponents.chunk_rows);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float sum = warp_sum<4>(sums[half]);
            if (lane_index() % 4 == 0) blocks[tile.own_row(half)] = sum;
        }
        __syncwarp();
    }

    template <int PIECE>
    __device__ void piece(Held &held, WarpTile tile, StoreBuffer &store_buffer) const {
        write<HALF + PIECE * PIECE_COLUMNS, PIECE_COLUMNS>(held.scaled + PIECE * PIECE_COLUMNS / 2,
                                                           held.rows, tile, store_buffer);
        if (K::GRADIENT || PIECE < PIECES - 1) return;
        store_sums(exponents.block_sums, held.rows.sum, tile);
        if (K::ENTROPY && exponents.block_moments) {
            store_sums(exponents.block_moments, held.rows.moment, tile);
        }
    }
};

template <typename K>
llmc_status run(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    const llmc_head_sweep &sweep = head.sweep;
    Gemm<Major::K, Major::K, COLUMNS, ExponentEpilogue<K>> product = {};
    LLMC_TRY(product.set_inputs(&head.context, head.x(), head.weight(columns),
                                counted_rows(head, chunk), columns.count, {int(head.in.width)},
                                error));
    product.out.exponents = {exponent_arguments(head, chunk, columns)};
    product.out.live = live_blocks_of(sweep);
    product.out.filter_eps = head.in.filter_eps;
    // The tile streams out through L2, which leaves room there for half the usual band of x.
    if (product.in.band >= 16) product.in.band /= 2;
    if (K::STORES) {
        LLMC_TRY(make_store_map(&head.context, &product.out.map, LLMC_BF16, sweep.tile,
                                sweep.tile_columns / 64 * sweep.chunk_rows, 64, 64, error));
    }
    const char *name = "the head's exponents";
    LLMC_TRY(launch_gemms(&head.context, error, name, nullptr, product));
    if (K::GRADIENT) return LLMC_OK;
    product.out.exponents.second_try = true;
    return launch_gemms(&head.context, error, name, &head.plan.list.totals->overflowed, product);
}

template <Output OUTPUT>
llmc_status run(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    return with_terms(
        head, [&](auto terms) { return run<Kind<OUTPUT, terms()>>(head, chunk, columns, error); });
}

} // namespace

llmc_status head_exponents(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    const llmc_head_sweep &sweep = head.sweep;
    if (head.keeps_exponents()) return run<Output::SUMS_AND_TILE>(head, chunk, columns, error);
    if (sweep.statistics) return run<Output::SUMS>(head, chunk, columns, error);
    if (sweep.live_blocks) {
        int64_t words = llmc_filter_size(sweep.chunk_rows, sweep.tile_columns) +
                        llmc_filter_size(sweep.tile_columns, sweep.chunk_rows);
        LLMC_TRY(check(cudaMemsetAsync(sweep.live_blocks, 0, words * sizeof(uint32_t),
                                       stream_of(&head.context)),
                       "clearing the gradient filter", error));
    }
    return run<Output::GRADIENT>(head, chunk, columns, error);
}

} // namespace llmc::sm90
