// Causal attention on Hopper: bf16 and fp16, head sizes 64 and 128.
#pragma once

#include "llmc/cuda/runtime.cuh"

namespace llmc::sm90 {

bool attention_serves(const llmc_attention *attention, bool backward);
llmc_status attention_forward(const llmc_context *context, const llmc_attention *attention,
                              llmc_error *error);
llmc_status attention_backward(const llmc_context *context, const llmc_attention *attention,
                               llmc_error *error);

// The three kernels, once the workspace is prepared. The last needs what the one before leaves
// there.
llmc_status attention_out(const llmc_context *context, const llmc_attention *attention,
                          llmc_error *error);
llmc_status attention_dq(const llmc_context *context, const llmc_attention *attention,
                         llmc_error *error);
llmc_status attention_dkdv(const llmc_context *context, const llmc_attention *attention,
                           llmc_error *error);

} // namespace llmc::sm90
