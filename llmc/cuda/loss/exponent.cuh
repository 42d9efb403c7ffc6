// The epilogue of the head's first matmul, which turns logits into exponents while they are still
// in the accumulators. Hopper's matmul and the portable one share it.
//
// For the statistics, a row's terms are exp(u - offset), without the label's. They are summed over
// each block of columns, and may be kept, times the softcap's slope. From finished rows, where the
// offset is the log-sum-exp, the terms are the gradient of the logits.
#pragma once

#include "llmc/cuda/loss/head.cuh"

namespace llmc {

// A lane's sum above this, a loss of about 39, sends the tile round again with safe offsets. It
// leaves room in fp32 and bf16 for the sums that follow and for the row's scale.
constexpr float OVERFLOWING_SUM = 0x1p56f;
// In place of -inf, so that a term of 0 times its exponent is 0.
constexpr float HIDDEN = -1e20f, LOWEST_BIAS = -1e30f;

// Orders floats as unsigned integers.
__device__ inline uint32_t ordered_bits(float value) {
    uint32_t bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}
// The greatest key is that of the largest logit's first column, in whatever order they come.
__device__ inline uint64_t best_key(float logit, int column) {
    return uint64_t(ordered_bits(logit)) << 32 | ~uint32_t(column);
}
__device__ inline int column_of_key(uint64_t key) { return int(~uint32_t(key)); }
__device__ inline float logit_of_key(uint64_t key) {
    uint32_t bits = uint32_t(key >> 32);
    return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

struct ExponentArguments {
    llmc_row_space list;
    llmc_exponent_row *exponents;
    Chunk chunk;
    Columns columns;
    int first_class; // of the tile
    float per_temperature, cap, per_cap;
    const bf16 *bias; // optional, from the tile's first column
    // As in llmc_head_sweep.
    float *block_sums, *block_moments;
    uint64_t *best;
    int chunk_rows;
    bool second_try;
};

inline ExponentArguments exponent_arguments(const Head &head, Chunk chunk, Columns columns) {
    const llmc_loss &loss = head.rows.loss;
    ExponentArguments own = {};
    own.list = head.plan.list;
    own.exponents = head.plan.exponents;
    own.chunk = chunk;
    own.columns = columns;
    own.first_class = int(head.plan.range.first) + columns.first;
    own.per_temperature = 1 / loss.temperature;
    own.cap = loss.softcap;
    own.per_cap = loss.softcap > 0 ? 1 / loss.softcap : 0;
    own.bias = head.in.bias ? static_cast<const bf16 *>(head.in.bias) + columns.first : nullptr;
    own.block_sums = head.sweep.block_sums;
    own.block_moments = head.sweep.block_moments;
    own.best = head.sweep.best;
    own.chunk_rows = int(head.sweep.chunk_rows);
    return own;
}

// Each costs a little more than the one before. All but the first can also filter a gradient.
enum class Terms { PLAIN, ENTROPY, ENTROPY_AND_SOFTCAP };

// Calls `body` with the cheapest that the sweep allows, as a constant.
template <typename Body>
llmc_status with_terms(const Head &head, Body body) {
    const llmc_head_sweep &sweep = head.sweep;
    if (head.rows.loss.softcap > 0) {
        return body(std::integral_constant<Terms, Terms::ENTROPY_AND_SOFTCAP>{});
    }
    bool is_plain = sweep.statistics
                        ? !sweep.block_moments
                        : !head.rows.loss.entropy_upstream.values && !sweep.live_blocks;
    return is_plain ? body(std::integral_constant<Terms, Terms::PLAIN>{})
                    : body(std::integral_constant<Terms, Terms::ENTROPY>{});
}

// A warp's 16 rows of the tile, from a column on. Lane l holds rows l / 4 and l / 4 + 8, its two
// halves, and accumulator i belongs to half i / 2 % 2.
struct Strip {
    int row, column;

    __device__ int own_row(int half) const { return row + lane_index() / 4 + 8 * half; }
};

// What a lane reads for its two rows, and what it then carries along a strip.
struct LoadedRows {
    llmc_exponent_row at[2];
    int label[2], counted;
    float entropy[2];
    uint32_t best_so_far[2];
};
struct LaneRows {
    float shift[2], sum[2], moment[2];
    float scale[2], entropy[2], label_entry[2];
    int label[2]; // from the strip's first column
};

// A Kind says whether it makes the GRADIENT, is CAPPED, and carries the ENTROPY's terms, and how
// long a RUN of adjacent columns each of a row's four lanes holds.
template <typename Kind>
struct Exponents : ExponentArguments {
    __device__ static int own_column() { return lane_index() % 4 * Kind::RUN; }
    // Of accumulator i, from the lane's own.
    __device__ static constexpr int column_of(int i) {
        int in_row = i / 4 * 2 + i % 2;
        return in_row / Kind::RUN * 4 * Kind::RUN + in_row % Kind::RUN;
    }

    // Nothing here waits for a load, which would hold up the products.
    __device__ LoadedRows load_rows(Strip strip) const {
        LoadedRows own = {};
        own.counted = list.totals->counted;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int row = min(strip.own_row(half), chunk.rows - 1), listed = chunk.first + row;
            own.at[half] = exponents[listed];
            own.label[half] = list.label[listed];
            if (Kind::GRADIENT && Kind::ENTROPY) own.entropy[half] = list.gradient[listed].entropy;
            if (!Kind::GRADIENT && best) {
                own.best_so_far[half] = __ldcg(reinterpret_cast<const uint32_t *>(best + row) + 1);
            }
        }
        return own;
    }

    __device__ bool is_counted(const LoadedRows &own, int row) const {
        return row < min(chunk.rows, own.counted - chunk.first);
    }

    // Rows that are not counted become zeros.
    __device__ LaneRows start_rows(const LoadedRows &own, Strip strip) const {
        LaneRows rows = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            bool counted = is_counted(own, strip.own_row(half));
            float offset = second_try ? own.at[half].safe_offset : own.at[half].offset;
            rows.shift[half] = counted ? -LOG2_E * offset : HIDDEN;
            rows.scale[half] = counted ? own.at[half].scale : 0;
            rows.entropy[half] = counted ? own.entropy[half] * per_temperature * LN_2 : 0;
            rows.label_entry[half] = own.at[half].label;
            rows.label[half] = counted ? own.label[half] - first_class - strip.column : -1;
        }
        return rows;
    }

    template <int COUNT>
    __device__ void add_bias(float (&z)[COUNT], Strip strip) const {
        int first = strip.column + own_column();
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (i / 2 % 2) continue;
            float value = float(__ldg(bias + min(first + column_of(i), columns.count - 1)));
            if (value < LOWEST_BIAS) value = LOWEST_BIAS;
            z[i] += value;
            z[i + 2] += value;
        }
    }

    // Only a strip that reaches a row's best so far looks for the column.
    template <int COUNT>
    __device__ void track_best(float (&z)[COUNT], Strip strip, const LoadedRows &own) const {
        int first = strip.column + own_column();
        if (strip.column + 2 * COUNT > columns.count) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                if (first + column_of(i) >= columns.count) z[i] = -INFINITY;
            }
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float top = -INFINITY;
#pragma unroll
            for (int i = 2 * half; i < COUNT; i += 4) top = fmaxf(top, fmaxf(z[i], z[i + 1]));
            int row = strip.own_row(half), column = 0;
            if (!is_counted(own, row) || ordered_bits(top) < own.best_so_far[half]) continue;
#pragma unroll
            for (int i = COUNT - 1; i >= 0; i--) {
                if (i / 2 % 2 == half && z[i] == top) column = column_of(i);
            }
            atomicMax(reinterpret_cast<unsigned long long *>(best + row),
                      best_key(top, columns.first + first + column));
        }
        __syncwarp();
    }

    // The options that work on the logits themselves.
    template <int COUNT>
    __device__ void apply_options(float (&z)[COUNT], Strip strip, const LoadedRows &own) const {
        if (bias) add_bias(z, strip);
        if (!Kind::GRADIENT && best) track_best(z, strip, own);
    }

    // A logit becomes a term in three steps: scaled, squashed, and an exponent in base 2. With a
    // softcap the middle value is the tanh; without, the first step does it all.
    __device__ float scaled(float z, float shift) const {
        return Kind::CAPPED ? z * per_cap : fmaf(z, per_temperature * LOG2_E, shift);
    }
    __device__ float squashed(float x) const { return Kind::CAPPED ? quick_tanh(x) : x; }
    __device__ float exponent(float x, float shift) const {
        return Kind::CAPPED ? fmaf(x, cap * per_temperature * LOG2_E, shift) : x;
    }

    // Takes the labels, and the columns past the end, out of the columns from `first` on. Few have
    // either. Says whether this lane's rows had a label there.
    template <int COUNT>
    __device__ bool hide(float (&z)[COUNT], Strip strip, const int (&label)[2], int first) const {
        bool has_label =
            unsigned(label[0] - first) < 2 * COUNT || unsigned(label[1] - first) < 2 * COUNT;
        bool is_inside = strip.column + first + 2 * COUNT <= columns.count;
        if (!__any_sync(ALL_LANES, has_label) && is_inside) return false;
        int own = own_column() + first, end = columns.count - strip.column - own;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (column_of(i) == label[i / 2 % 2] - own || column_of(i) >= end) z[i] = HIDDEN;
        }
        return has_label;
    }

    // For a row whose sum has overflowed.
    template <int COUNT>
    __device__ void raise_offset(const float (&z)[COUNT], Strip strip, int half,
                                 float shift) const {
        float largest = -INFINITY;
#pragma unroll
        for (int i = 2 * half; i < COUNT; i += 4) largest = fmaxf(largest, fmaxf(z[i], z[i + 1]));
        float *target = &exponents[chunk.first + strip.own_row(half)].safe_offset;
        float offset = (exponent(largest, shift) - shift) * LN_2;
        if (offset >= 0) {
            atomicMax(reinterpret_cast<int *>(target), __float_as_int(offset));
        } else {
            atomicMin(reinterpret_cast<unsigned *>(target), __float_as_uint(offset));
        }
        list.totals->overflowed = 1;
    }

    // Columns [FIRST, FIRST + WIDTH) of the strip, from their scaled logits. Calls emit(step,
    // terms) with each 8 accumulators' terms, the label's being 0. Returns the lane's largest
    // probability, or infinity where its rows have a label.
    template <int FIRST, int WIDTH, typename Emit>
    __device__ float exponentiate(const float *x, LaneRows &rows, Strip strip, Emit emit) const {
        float z[WIDTH / 2];
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) z[i] = squashed(x[i]);
        float largest = hide(z, strip, rows.label, FIRST) ? INFINITY : 0;
#pragma unroll
        for (int step = 0; step < WIDTH / 16; step++) {
            float terms[8];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                int half = i / 2 % 2;
                float power = exponent(z[8 * step + i], rows.shift[half]), term = fast_exp2(power);
                if (Kind::GRADIENT) {
                    largest = fmaxf(largest, term);
                    term *= Kind::ENTROPY ? fmaf(-rows.entropy[half], power, rows.scale[half])
                                          : rows.scale[half];
                } else {
                    rows.sum[half] += term;
                    if (Kind::ENTROPY) rows.moment[half] = fmaf(term, power, rows.moment[half]);
                }
                terms[i] = Kind::CAPPED ? term * cap_slope(z[8 * step + i], 1) : term;
            }
            emit(step, terms);
        }
        if (!Kind::GRADIENT && fmaxf(rows.sum[0], rows.sum[1]) > OVERFLOWING_SUM && !second_try) {
            if (rows.sum[0] > OVERFLOWING_SUM) raise_offset(z, strip, 0, rows.shift[0]);
            if (rows.sum[1] > OVERFLOWING_SUM) raise_offset(z, strip, 1, rows.shift[1]);
        }
        __syncwarp();
        return largest;
    }
};

} // namespace llmc
