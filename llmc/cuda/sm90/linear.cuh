// Linear layers in bf16 on Hopper, with the activation or its gradient in the product's epilogue.
#pragma once

#include "llmc/cuda/runtime.cuh"

namespace llmc::sm90 {

bool linear_serves(const llmc_context *context, const llmc_linear_forward *op);
llmc_status linear_forward(const llmc_context *context, const llmc_linear_forward *op,
                           llmc_error *error);

// Writes din and, if it is to be recomputed, the input.
bool input_gradient_serves(const llmc_context *context, const llmc_linear_backward *op);
llmc_status input_gradient(const llmc_context *context, const llmc_linear_backward *op,
                           llmc_error *error);

// Whether the TMA can take these bf16 matrices; `widths` is the bitwise or of their widths.
template <typename... Pointers>
bool suits_tma(const llmc_context *context, llmc_dtype dtype, int64_t widths,
               Pointers... pointers) {
    return context->device->info.hopper_kernels && dtype == LLMC_BF16 && widths % 8 == 0 &&
           (is_aligned(pointers, 16) && ...);
}

} // namespace llmc::sm90
