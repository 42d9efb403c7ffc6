// One sweep of the linear cross-entropy, and the steps that its loops are made of.
#pragma once

#include "llmc/base/dtype.h"
#include "llmc/cuda/loss/rows.cuh"
#include "llmc/cuda/matmul.cuh"
#include "llmc/cuda/operations.cuh"

namespace llmc {

inline Grid warp_each(int64_t rows) { return thread_each(rows * WARP); }

// Where the entries of a tile of exponents lie. Its columns come in runs of 64.
struct ExponentTile {
    bf16 *data;
    int64_t row_stride, run_stride;

    __device__ bf16 *at(int row, int column) const {
        return data + row * row_stride + column / 64 * run_stride + column % 64;
    }
};

struct Head {
    llmc_context context; // its workspace is the sweep's scratch
    const llmc_linear_logits &in;
    const llmc_head_plan &plan;
    const llmc_head_sweep &sweep;
    Rows rows;

    Operand x() const { return {sweep.x, plan.x_pitch}; }
    Operand weight(Columns columns) const {
        return {llmc_element(in.weight, in.dtype, columns.first * in.weight_stride),
                in.weight_stride};
    }
    // The gradient of the logits, once it has taken their place in the tile.
    Operand gradient() const {
        size_t row_bytes = sweep.tile_columns * llmc_dtype_bytes(plan.logits_dtype);
        return {sweep.tile, int64_t(row_bytes / llmc_dtype_bytes(in.dtype))};
    }
    ExponentTile exponents() const {
        bf16 *data = static_cast<bf16 *>(sweep.tile);
        return plan.hopper ? ExponentTile{data, 64, 64 * sweep.chunk_rows}
                           : ExponentTile{data, sweep.tile_columns, 64};
    }
    // The tile holds exponents, which each row's scale turns into its gradient.
    bool keeps_exponents() const { return plan.exponent && sweep.statistics && sweep.tile; }
    bool is_last(Columns columns) const { return columns.first + columns.count == rows.columns; }
    bool gives_dweight(Columns columns) const {
        return sweep.dweight && (!sweep.statistics || is_last(columns));
    }
};

// Where a tile's part of dweight goes.
struct WeightTarget {
    void *data; // the tile's first row; null if dweight is not wanted
    llmc_dtype dtype;
    int64_t stride;
    bool add;
    const float *smoothing; // optional, [width]: added to every row
};

inline WeightTarget weight_target(const Head &head, Chunk chunk, Columns columns) {
    const llmc_linear_logits &in = head.in;
    const llmc_head_sweep &sweep = head.sweep;
    if (!head.gives_dweight(columns) || !in.dweight) return {};
    WeightTarget target = {};
    target.add = in.accumulate || chunk.first > 0;
    target.smoothing = chunk.first == 0 ? head.plan.smoothing.x_sum : nullptr;
    target.dtype = sweep.dweight_sums ? LLMC_F32 : in.dweight_dtype;
    target.stride = sweep.dweight_sums ? head.plan.x_pitch : in.dweight_stride;
    bool holds_one_tile = sweep.dweight_sums && sweep.dweight_classes <= sweep.tile_columns;
    target.data = llmc_element(sweep.dweight_sums ? sweep.dweight_sums : in.dweight, target.dtype,
                               holds_one_tile ? 0 : columns.first * target.stride);
    return target;
}

// On the exponent path, a row of dx is
//     scale * (tile * weight)  +  label * weight[y]  +  smoothing * weight_sum.
// The label's entry is by far a row's largest, so its rounding to bf16 would scale all of the row
// by one error. The second term is what the tile does not hold of it.
struct DxTerms {
    struct Row {
        float scale, label, smoothing;
        const bf16 *label_weight;
    };
    llmc_row_space list;
    const llmc_exponent_row *exponents;
    llmc_smoothing_space smoothing;
    const bf16 *weight;
    int64_t weight_stride;
    int first_class, columns;
    bool kept_exponents; // otherwise the tile holds the gradient itself

    explicit DxTerms(const Head &head)
        : list(head.plan.list), exponents(head.plan.exponents), smoothing(head.plan.smoothing),
          weight(static_cast<const bf16 *>(head.in.weight)), weight_stride(head.in.weight_stride),
          first_class(int(head.plan.range.first)), columns(head.rows.columns),
          kept_exponents(head.keeps_exponents()) {}
    DxTerms() = default;

    __device__ Row of(int listed) const {
        llmc_exponent_row row = exponents[listed];
        int label = list.label[listed] - first_class;
        bool has_label = label >= 0 && label < columns;
        float missing = kept_exponents ? row.label : row.label - float(bf16(row.label));
        return {kept_exponents ? row.kept_scale : 1, has_label ? missing : 0,
                smoothing.row_weights ? smoothing.row_weights[list.source[listed]] : 0,
                weight + (has_label ? label : 0) * weight_stride};
    }
};

// copies.cu: between the caller's rows and the chunk's, and out of the fp32 sums.
llmc_status gather_x(const Head &head, Chunk chunk, llmc_error *error);
llmc_status scatter_dx(const Head &head, Chunk chunk, llmc_error *error);
llmc_status zero_uncounted_dx(const Head &head, llmc_error *error);
llmc_status round_dweight(const Head &head, Columns columns, llmc_error *error);

// cublas.cu
llmc_status cublas_logits(const Head &head, Chunk chunk, Columns columns, llmc_error *error);
llmc_status cublas_gradients(const Head &head, Chunk chunk, Columns columns, llmc_error *error);

// exponent.cu: the exponent path's work on rows, in the order of a sweep.
llmc_status find_largest_bias(const Head &head, llmc_error *error);
llmc_status choose_offsets(const Head &head, Chunk chunk, llmc_error *error);
// Adds a tile's block sums to the chunk's statistics.
llmc_status collect_sums(const Head &head, Chunk chunk, Columns columns, llmc_error *error);
// Once the rows are finished: the scales that make kept exponents a gradient. For dweight, it
// also sets the labels' entries in the last tile, and moves each row's scale onto x.
llmc_status scale_exponents(const Head &head, Chunk chunk, Columns last, llmc_error *error);
llmc_status sum_dbias(const Head &head, Chunk chunk, Columns columns, llmc_error *error);

// smoothing.cu
llmc_status prepare_smoothing(const Head &head, llmc_error *error);
llmc_status add_smoothing(const Head &head, const WeightTarget &target, Columns columns,
                          llmc_error *error);

// The first matmul of the exponent path; see exponent.cuh. In a sweep for the statistics it gives
// block sums and exponents, and otherwise the logits' gradient.
llmc_status mma_exponents(const Head &head, Chunk chunk, Columns columns, llmc_error *error);

namespace sm90 {

llmc_status head_exponents(const Head &head, Chunk chunk, Columns columns, llmc_error *error);
// The sweep's dx and dweight, in one launch.
llmc_status head_gradients(const Head &head, Chunk chunk, Columns columns, llmc_error *error);

} // namespace sm90
} // namespace llmc
