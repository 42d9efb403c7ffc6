// Causal attention on Hopper: bf16 and fp16, and head sizes that are multiples of 8, up to 256.
#pragma once

#include "llmc/cuda/runtime.cuh"

namespace llmc::sm90 {

bool attention_serves(const llmc_attention *attention, bool backward);
llmc_status attention_forward(const llmc_context *context, const llmc_attention *attention,
                              llmc_error *error);
// An optional `rope`, which must suit an epilogue, turns dq and dk back.
llmc_status attention_backward(const llmc_context *context, const llmc_attention *attention,
                               const llmc_rope *rope, llmc_error *error);

// The kernels, once the workspace is prepared. The backward pass is dq and then dkdv, or fused.
llmc_status attention_out(const llmc_context *context, const llmc_attention *attention,
                          llmc_error *error);
llmc_status attention_dq(const llmc_context *context, const llmc_attention *attention,
                         const llmc_rope *rope, llmc_error *error);
llmc_status attention_dkdv(const llmc_context *context, const llmc_attention *attention,
                           const llmc_rope *rope, llmc_error *error);
llmc_status attention_fused(const llmc_context *context, const llmc_attention *attention,
                            const llmc_rope *rope, llmc_error *error);

} // namespace llmc::sm90
