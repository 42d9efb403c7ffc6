// Sums down the columns of a matrix in a fixed order, for the gradients of biases and norm weights.
#pragma once

#include "llmc/cuda/runtime.cuh"

namespace llmc {

struct ColumnSums {
    llmc_dtype dtype;
    const void *values; // [rows, columns]
    int64_t rows, columns, stride;
    float *out = nullptr; // [columns]
    bool accumulate = false;
    const float *scale = nullptr; // optional, on the device
    float *next_out = nullptr; // optional, short sums only: for as many columns again, which follow
    const float *row_weights = nullptr; // optional, [rows]; a row of weight 0 may hold anything
};

// Tall matrices keep partial sums in the workspace, if there is one.
llmc_status column_sums(const llmc_context *context, const ColumnSums &op, llmc_error *error);

// In one launch and with no workspace: for a kernel's partial sums, which lie there.
llmc_status short_column_sums(const llmc_context *context, const ColumnSums &op, llmc_error *error);

} // namespace llmc
