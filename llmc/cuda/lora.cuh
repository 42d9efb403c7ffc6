// LoRA's part of a linear layer. The formulas are at llmc_lora, in backend.h. With no adapter,
// each of these does nothing.
#pragma once

#include "llmc/cuda/runtime.cuh"

namespace llmc::lora {

// hidden, from the layer's input.
llmc_status project_down(const llmc_context *, const llmc_linear_forward *, llmc_error *);
// out += hidden * b^T
llmc_status add_to_output(const llmc_context *, const llmc_linear_forward *, llmc_error *);

// dhidden and db, from dout.
llmc_status output_side_gradients(const llmc_context *, const llmc_linear_backward *, llmc_error *);
// The same in lora_gradients.cu, which reads dout once: for bf16, and ranks of 8, 16, 24 and 32.
bool one_pass_serves(const llmc_context *, const llmc_linear_backward *);
llmc_status gradients_in_one_pass(const llmc_context *, const llmc_linear_backward *, llmc_error *);
// din += dhidden * a, where din's rows are `stride` apart.
llmc_status add_to_input_gradient(const llmc_context *, const llmc_linear_backward *,
                                  int64_t stride, llmc_error *);
// da, from dhidden and the layer's input.
llmc_status input_side_gradient(const llmc_context *, const llmc_linear_backward *, llmc_error *);

// Writes all parts' B, in bf16, as one block-diagonal matrix: [outputs, parts * rank]. The rank is
// a multiple of 8.
llmc_status spread_b(const llmc_context *, const llmc_linear_forward *, void *to, llmc_error *);

} // namespace llmc::lora
