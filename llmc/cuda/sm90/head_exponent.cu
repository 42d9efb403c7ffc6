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

template <Output OUTPUT, bool CAPPED>
struct Exponent : Epilogue {
    static constexpr int BOXES = COLUMNS / 64, PIECES = OUTPUT == Output::SUMS ? 0 : BOXES;
    CUtensorMap map;
    llmc_row_space list;
    llmc_exponent_row *exponents;
    Chunk chunk;
    int first_class, columns;
    float per_temperature, cap, per_cap;
    bool second_try;
    float *block_sums; // [blocks, sums_stride]
    int64_t sums_stride;
    LiveBlocks live;
    float filter_eps;

    struct OwnRows {
        llmc_exponent_row at[2];
        int label[2], counted;
    };

    struct Held {
        Fragment boxes[BOXES][4];
        int label[2]; // within the tile
        float label_entry[2];
    };

    // Nothing here waits for a load, which would hold up the products.
    __device__ OwnRows prepare(WarpTile tile, Outbox &) const {
        OwnRows own;
        own.counted = list.totals->counted;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int listed = chunk.first + min(tile.own_row(half), chunk.rows - 1);
            own.at[half] = exponents[listed];
            own.label[half] = list.label[listed];
        }
        return own;
    }

    // u = u_scale() * squashed(z)
    __device__ float u_scale() const { return CAPPED ? cap * per_temperature : per_temperature; }
    __device__ float squashed(float z) const { return CAPPED ? quick_tanh(z * per_cap) : z; }

    // Takes the labels, and the columns past the end, out of 64 columns. Few have either.
    // Says whether this lane's rows had a label there.
    __device__ bool hide(float (&z)[32], WarpTile tile, const int (&label)[2], int first) const {
        bool has_label = unsigned(label[0] - first) < 64 || unsigned(label[1] - first) < 64;
        if (!__any_sync(ALL_LANES, has_label) && tile.column + first + 64 <= columns) return false;
        int own = tile.own_column() - tile.column + first, end = columns - tile.column - own;
#pragma unroll
        for (int i = 0; i < 32; i++) {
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

    // `d` is 64 columns of a row whose sum has overflowed.
    __device__ void raise_offset(const float *d, WarpTile tile, int first, int half) const {
        float largest = -INFINITY;
#pragma unroll
        for (int i = 0; i < 16; i++) {
            bool inside = tile.own_column() + first + i / 2 * 8 + i % 2 < columns;
            if (inside) largest = fmaxf(largest, d[i / 2 * 4 + 2 * half + i % 2]);
        }
        raise_to(&exponents[chunk.first + tile.own_row(half)].safe_offset,
                 squashed(largest) * u_scale());
        list.totals->overflowed = 1;
    }

    __device__ void finish(float (&d)[COLUMNS / 2], WarpTile tile, const OwnRows &own, Held &held,
                           Outbox &) const {
        float factor = u_scale() * LOG2_E, shift[2], scale[2], sums[2] = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            // Rows that are not counted become zeros.
            bool counted = tile.own_row(half) < min(chunk.rows, own.counted - chunk.first);
            float offset = second_try ? own.at[half].safe_offset : own.at[half].offset;
            shift[half] = counted ? -LOG2_E * offset : -INFINITY;
            scale[half] = counted ? own.at[half].scale : 0;
            held.label[half] = counted ? own.label[half] - first_class - tile.column : -1;
            held.label_entry[half] = own.at[half].label;
        }
#pragma unroll
        for (int first = 0; first < COLUMNS; first += 64) {
            float terms[32], largest = 0;
#pragma unroll
            for (int i = 0; i < 32; i++) terms[i] = squashed(d[first / 2 + i]);
            bool has_label = hide(terms, tile, held.label, first);
#pragma unroll
            for (int i = 0; i < 32; i++) {
                float z = terms[i];
                terms[i] = fast_exp2(fmaf(z, factor, shift[i / 2 % 2]));
                sums[i / 2 % 2] += terms[i];
                largest = fmaxf(largest, terms[i]);
                if (CAPPED) terms[i] *= cap_slope(z, 1);
                if (OUTPUT == Output::GRADIENT) terms[i] *= scale[i / 2 % 2];
            }
#pragma unroll
            for (int step = 0; step < 4; step++)
                held.boxes[first / 64][step] = fragment_of<bf16>(terms + 8 * step);

            if (OUTPUT == Output::GRADIENT) {
                if (live.dx && __any_sync(ALL_LANES, has_label || largest >= filter_eps) &&
                    lane_index() == 0) {
                    keep_block(tile, tile.column + first);
                }
            } else if (fmaxf(sums[0], sums[1]) > OVERFLOWING_SUM && !second_try) {
                if (sums[0] > OVERFLOWING_SUM) raise_offset(d + first / 2, tile, first, 0);
                if (sums[1] > OVERFLOWING_SUM) raise_offset(d + first / 2, tile, first, 1);
            }
            __syncwarp();
        }
#pragma unroll
        for (int half = 0; OUTPUT != Output::GRADIENT && half < 2; half++) {
            float sum = warp_sum<4>(sums[half]);
            if (lane_index() % 4 == 0)
                block_sums[tile.column / COLUMNS * sums_stride + tile.own_row(half)] = sum;
        }
    }

    template <int BOX>
    __device__ void piece(Held &held, WarpTile tile, Outbox &outbox) const {
        uint32_t box = outbox.fill(held.boxes[BOX]);
        __syncwarp();
#pragma unroll
        for (int half = 0; OUTPUT == Output::GRADIENT && half < 2; half++) {
            unsigned column = held.label[half] - 64 * BOX;
            if (column >= 64 || lane_index() % 4 != 0) continue;
            uint32_t address =
                box + swizzled(lane_index() / 4 + 8 * half, column / 8) + column % 8 * 2;
            asm volatile("st.shared.b16 [%0], %1;" ::"r"(address),
                         "h"(__bfloat16_as_ushort(bf16(held.label_entry[half])))
                         : "memory");
        }
        outbox.send([&](uint32_t from) { tma_store(map, tile.column + 64 * BOX, tile.row, from); });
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
                   plan.chunk_rows,
                   live_blocks_of(plan),
                   head.in.filter_eps};
    if (OUTPUT != Output::SUMS) {
        LLMC_TRY(make_outbox_map(&head.context, &product.out.map, LLMC_BF16, plan.tile, chunk.rows,
                                 columns.count, plan.tile_columns, error));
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
