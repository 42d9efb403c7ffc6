// One call of the linear cross-entropy, and the steps that its loop is made of.
#pragma once

#include "llmc/base/dtype.h"
#include "llmc/cuda/loss/rows.cuh"
#include "llmc/cuda/matmul.cuh"

namespace llmc {

struct Head {
    llmc_context context; // its workspace is the plan's scratch
    llmc_linear_logits in;
    llmc_head_plan plan;
    Rows rows;

    Operand x() const { return {plan.x, plan.x_pitch}; }
    Operand weight(Columns columns) const {
        return {llmc_element(in.weight, in.dtype, columns.first * in.weight_stride),
                in.weight_stride};
    }
    // The gradient of the logits, once it has taken their place in the tile.
    Operand gradient() const {
        size_t row_bytes = plan.tile_columns * llmc_dtype_bytes(plan.logits_dtype);
        return {plan.tile, int64_t(row_bytes / llmc_dtype_bytes(in.dtype))};
    }
};

// Where a tile's gradients go; null where one is not wanted.
struct GradientTargets {
    bool dx, add_to_dx; // to plan.dx if there is one, else straight to the caller's rows
    float *dweight;     // the tile's first row
    int64_t dweight_stride;
    bool add_to_dweight;
};

// copies.cu: between the caller's rows and the chunk's, and out of the fp32 sums.
llmc_status gather_x(const Head &head, Chunk chunk, llmc_error *error);
llmc_status scatter_dx(const Head &head, Chunk chunk, llmc_error *error);
llmc_status zero_uncounted_dx(const Head &head, llmc_error *error);
llmc_status round_dweight(const Head &head, Columns columns, llmc_error *error);

// cublas.cu
llmc_status cublas_logits(const Head &head, Chunk chunk, Columns columns, llmc_error *error);
llmc_status cublas_gradients(const Head &head, Chunk chunk, Columns columns,
                             const GradientTargets &targets, llmc_error *error);

// exponent.cu: the exponent path's steps.
// The statistics of all of this rank's columns. If the plan keeps the tile, it holds the exponents.
llmc_status exponent_statistics(const Head &head, Chunk chunk, llmc_error *error);
// Makes the kept tile a gradient: sets each label's entry, and moves each row's scale onto x.
llmc_status rescale_exponents(const Head &head, Chunk chunk, llmc_error *error);

namespace sm90 {

// head_logits.cu: as cublas_logits, on the counted rows alone.
llmc_status head_logits(const Head &head, Chunk chunk, Columns columns, llmc_error *error);
// head_exponent.cu. Block sums of exp(u - offset) without the label, redone from safe offsets if
// one overflows; and, from finished rows, a tile of the logits' gradient.
llmc_status sum_exponents(const Head &head, Chunk chunk, Columns columns, llmc_error *error);
llmc_status recompute_gradient(const Head &head, Chunk chunk, Columns columns, llmc_error *error);
// head_gradients.cu: both products in one launch.
llmc_status head_gradients(const Head &head, Chunk chunk, Columns columns,
                           const GradientTargets &targets, llmc_error *error);

} // namespace sm90
} // namespace llmc
