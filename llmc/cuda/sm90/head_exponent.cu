// The logits' product with the exponent in its epilogue, so that the logits never reach memory.
#include "llmc/cuda/sm90/head.cuh"

namespace llmc::sm90 {
namespace {

constexpr int COLUMNS = LLMC_HEAD_BLOCK;
// A lane's sum above this, a loss of about 39, sends the tile round again with safe offsets. It
// leaves room in fp32 and bf16 for the sums that follow and for the row's scale.
constexpr float OVERFLOWING_SUM = 0x1p56f;

enum class Output {
    SUMS,          // of exp(u - offset) without the label
    SUMS_AND_TILE, // and those terms, times the softcap's slope
    GRADIENT,      // of the logits, from finished rows
};

__device__ void raise_to(float *target, float value) {
    if (value >= 0) {
        atomicMax(reinterpret_cast<int *>(target), __float_as_int(value));
    } else {
        atomicMin(reinterpret_cast<unsigned *>(target), __float_as_uint(value));
    }
}

// `finish` does the first half of a tile, for which the store_buffer has room. The second half
// waits in registers, and its exponents are taken in pieces.
template <Output OUTPUT, bool CAPPED>
struct Exponent : Epilogue {
    static constexpr int PIECES = 4, HALF = COLUMNS / 2, PIECE_COLUMNS = HALF / PIECES;
    static constexpr bool STAGGERED = true;
    CUtensorMap map;
    llmc_row_space list;
    llmc_exponent_row *exponents;
    Chunk chunk;
    int first_class, columns;
    float per_temperature, cap, per_cap;
    bool second_try;
    float *block_sums; // [blocks, chunk_rows]
    int chunk_rows;    // as planned
    LiveBlocks live;
    float filter_eps;

    // For a lane's two rows.
    struct Loaded {
        llmc_exponent_row at[2];
        int label[2], counted;
    };
    struct Held {
        float scaled[HALF / 2];
        float shift[2], sum[2], scale[2], label_entry[2];
        int label[2]; // within the tile
    };

    // Nothing here waits for a load, which would hold up the products.
    __device__ Loaded prepare(WarpTile tile, StoreBuffer &) const {
        Loaded own;
        own.counted = list.totals->counted;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int listed = chunk.first + min(tile.own_row(half), chunk.rows - 1);
            own.at[half] = exponents[listed];
            own.label[half] = list.label[listed];
        }
        return own;
    }

    // A logit becomes a term in three steps: scaled, squashed, and an exponent in base 2. With a
    // softcap the middle value is the tanh; without, the first step does it all.
    __device__ float scaled(float z, float shift) const {
        return CAPPED ? z * per_cap : fmaf(z, per_temperature * LOG2_E, shift);
    }
    __device__ float squashed(float x) const { return CAPPED ? quick_tanh(x) : x; }
    __device__ float exponent(float x, float shift) const {
        return CAPPED ? fmaf(x, cap * per_temperature * LOG2_E, shift) : x;
    }

    // Takes the labels, and the columns past the end, out of the columns from `first` on. Few have
    // either. Says whether this lane's rows had a label there.
    template <int COUNT>
    __device__ bool hide(float (&z)[COUNT], WarpTile tile, const int (&label)[2], int first) const {
        bool has_label =
            unsigned(label[0] - first) < 2 * COUNT || unsigned(label[1] - first) < 2 * COUNT;
        if (!__any_sync(ALL_LANES, has_label) && tile.column + first + 2 * COUNT <= columns)
            return false;
        int own = tile.own_column() - tile.column + first, end = columns - tile.column - own;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int column = i / 4 * 8 + i % 2;
            if (column == label[i / 2 % 2] - own || column >= end) z[i] = -INFINITY;
        }
        return has_label;
    }

    __device__ void keep_block(WarpTile tile, int column) const {
        int run = column / TILE_DEPTH, row_run = tile.row / TILE_DEPTH;
        atomicOr(&live.dx[tile.row / TILE_ROWS * live.dx_words + run / 32], 1u << run % 32);
        atomicOr(&live.dweight[column / TILE_ROWS * live.dweight_words + row_run / 32],
                 1u << row_run % 32);
    }

    // For a row whose sum has overflowed.
    template <int COUNT>
    __device__ void raise_offset(const float (&z)[COUNT], WarpTile tile, int half,
                                 float shift) const {
        float largest = -INFINITY;
#pragma unroll
        for (int i = 2 * half; i < COUNT; i += 4) largest = fmaxf(largest, fmaxf(z[i], z[i + 1]));
        raise_to(&exponents[chunk.first + tile.own_row(half)].safe_offset,
                 (exponent(largest, shift) - shift) * LN_2);
        list.totals->overflowed = 1;
    }

    __device__ void send_box(const Held &held, WarpTile tile, int box,
                             StoreBuffer &store_buffer) const {
        __syncwarp();
#pragma unroll
        for (int half = 0; OUTPUT == Output::GRADIENT && half < 2; half++) {
            unsigned column = held.label[half] - 64 * box;
            if (column >= 64 || lane_index() % 4 != 0) continue;
            uint32_t offset = swizzled(lane_index() / 4 + 8 * half, column / 8) + column % 8 * 2;
            asm volatile("st.shared.b16 [%0], %1;" ::"r"(store_buffer.opened() + offset),
                         "h"(__bfloat16_as_ushort(bf16(held.label_entry[half])))
                         : "memory");
        }
        store_buffer.send([&](uint32_t from) {
            tma_store(map, 0, (tile.column / 64 + box) * chunk_rows + tile.row, from);
        });
    }

    // Columns [FIRST, FIRST + WIDTH) of the tile.
    template <int FIRST, int WIDTH>
    __device__ void exponentiate(const float *x, Held &held, WarpTile tile,
                                 StoreBuffer &store_buffer) const {
        float z[WIDTH / 2], largest = 0;
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) z[i] = squashed(x[i]);
        bool has_label = hide(z, tile, held.label, FIRST);
        if (OUTPUT != Output::SUMS && FIRST % 64 == 0) store_buffer.open();
#pragma unroll
        for (int step = 0; step < WIDTH / 16; step++) {
            float terms[8];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                terms[i] = fast_exp2(exponent(z[8 * step + i], held.shift[i / 2 % 2]));
                if (OUTPUT != Output::GRADIENT) held.sum[i / 2 % 2] += terms[i];
                largest = fmaxf(largest, terms[i]);
                if (CAPPED) terms[i] *= cap_slope(z[8 * step + i], 1);
                if (OUTPUT == Output::GRADIENT) terms[i] *= held.scale[i / 2 % 2];
            }
            if (OUTPUT == Output::SUMS) continue;
            store_matrices(store_buffer.opened() + fragment_offset(FIRST % 64 / 16 + step),
                           fragment_of<bf16>(terms));
        }

        if (OUTPUT == Output::GRADIENT) {
            if (live.dx && __any_sync(ALL_LANES, has_label || largest >= filter_eps) &&
                lane_index() == 0) {
                keep_block(tile, tile.column + FIRST);
            }
        } else if (fmaxf(held.sum[0], held.sum[1]) > OVERFLOWING_SUM && !second_try) {
            if (held.sum[0] > OVERFLOWING_SUM) raise_offset(z, tile, 0, held.shift[0]);
            if (held.sum[1] > OVERFLOWING_SUM) raise_offset(z, tile, 1, held.shift[1]);
        }
        __syncwarp();
        if (OUTPUT != Output::SUMS && (FIRST + WIDTH) % 64 == 0)
            send_box(held, tile, FIRST / 64, store_buffer);
    }

    __device__ void finish(float (&d)[COLUMNS / 2], WarpTile tile, const Loaded &own, Held &held,
                           StoreBuffer &store_buffer) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            // Rows that are not counted become zeros.
            bool counted = tile.own_row(half) < min(chunk.rows, own.counted - chunk.first);
            float offset = second_try ? own.at[half].safe_offset : own.at[half].offset;
            held.shift[half] = counted ? -LOG2_E * offset : -INFINITY;
            held.sum[half] = 0;
            held.scale[half] = counted ? own.at[half].scale : 0;
            held.label_entry[half] = own.at[half].label;
            held.label[half] = counted ? own.label[half] - first_class - tile.column : -1;
        }
        unroll<0, HALF / 64>([&](auto box) {
            float x[32];
#pragma unroll
            for (int i = 0; i < 32; i++) x[i] = scaled(d[32 * box() + i], held.shift[i / 2 % 2]);
            exponentiate<64 * box(), 64>(x, held, tile, store_buffer);
        });
#pragma unroll
        for (int i = 0; i < HALF / 2; i++)
            held.scaled[i] = scaled(d[HALF / 2 + i], held.shift[i / 2 % 2]);
    }

    template <int PIECE>
    __device__ void piece(Held &held, WarpTile tile, StoreBuffer &store_buffer) const {
        exponentiate<HALF + PIECE * PIECE_COLUMNS, PIECE_COLUMNS>(
            held.scaled + PIECE * PIECE_COLUMNS / 2, held, tile, store_buffer);
#pragma unroll
        for (int half = 0; OUTPUT != Output::GRADIENT && PIECE == PIECES - 1 && half < 2; half++) {
            float sum = warp_sum<4>(held.sum[half]);
            if (lane_index() % 4 == 0)
                block_sums[tile.column / COLUMNS * int64_t(chunk_rows) + tile.own_row(half)] = sum;
        }
        __syncwarp();
    }
};

template <Output OUTPUT, bool CAPPED>
llmc_status run(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    const llmc_head_plan &plan = head.plan;
    const llmc_loss &loss = head.rows.loss;
    Gemm<Major::K, Major::K, COLUMNS, Exponent<OUTPUT, CAPPED>> product;
    LLMC_TRY(set_logit_inputs(product, head, chunk, columns, error));
    product.out = {{},
                   {},
                   plan.list,
                   plan.exponents,
                   chunk,
                   int(plan.range.first) + columns.first,
                   columns.count,
                   1 / loss.temperature,
                   loss.softcap,
                   CAPPED ? 1 / loss.softcap : 0,
                   false,
                   plan.block_sums,
                   int(plan.chunk_rows),
                   live_blocks_of(plan),
                   head.in.filter_eps};
    if (OUTPUT != Output::SUMS) {
        LLMC_TRY(make_store_map(&head.context, &product.out.map, LLMC_BF16, plan.tile,
                                plan.tile_columns / 64 * plan.chunk_rows, 64, 64, error));
    }
    const char *name = "the head's exponents";
    LLMC_TRY(launch_gemms(&head.context, error, name, nullptr, product));
    if (OUTPUT == Output::GRADIENT) return LLMC_OK;
    product.out.second_try = true;
    return launch_gemms(&head.context, error, name, &plan.list.totals->overflowed, product);
}

template <Output OUTPUT>
llmc_status run(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    return head.rows.loss.softcap > 0 ? run<OUTPUT, true>(head, chunk, columns, error)
                                      : run<OUTPUT, false>(head, chunk, columns, error);
}

} // namespace

llmc_status sum_exponents(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    return head.plan.keeps_tile ? run<Output::SUMS_AND_TILE>(head, chunk, columns, error)
                                : run<Output::SUMS>(head, chunk, columns, error);
}

llmc_status recompute_gradient(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    const llmc_head_plan &plan = head.plan;
    if (plan.filtered) {
        int64_t words = llmc_filter_size(plan.chunk_rows, plan.tile_columns) +
                        llmc_filter_size(plan.tile_columns, plan.chunk_rows);
        LLMC_TRY(check(cudaMemsetAsync(plan.live_blocks, 0, words * sizeof(uint32_t),
                                       stream_of(&head.context)),
                       "clearing the gradient filter", error));
    }
    return run<Output::GRADIENT>(head, chunk, columns, error);
}

} // namespace llmc::sm90
