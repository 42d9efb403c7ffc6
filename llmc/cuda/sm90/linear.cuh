// Linear layers in bf16 on Hopper, with the activation or its gradient in the product's epilogue.
#pragma once

#include "llmc/cuda/runtime.cuh"

namespace llmc::sm90 {

// An adapter's `hidden`, and for the second its `dhidden`, must be made first.

// A RoPE must suit an epilogue.
bool linear_serves(const llmc_context *context, const llmc_linear_forward *op);
llmc_status linear_forward(const llmc_context *context, const llmc_linear_forward *op,
                           llmc_error *error);

// Writes din, dbias, the input if it is to be recomputed, and dweight if the first says so.
bool makes_weight_gradient(const llmc_linear_backward *op);
bool input_gradient_serves(const llmc_context *context, const llmc_linear_backward *op);
llmc_status input_gradient(const llmc_context *context, const llmc_linear_backward *op,
                           llmc_error *error);

} // namespace llmc::sm90
