// Attention for every supported GPU. Arguments arrive checked, with their defaults filled in.
// The backward passes keep rowsum(dout * out) in the workspace's first
// batch * heads * query_length floats, and use nothing else of it.
#pragma once

#include "llmc/cuda/runtime.cuh"

namespace llmc {

// On tensor cores: bf16 and fp16, head sizes up to 256, rows in whole aligned chunks of 16 bytes.
bool mma_attention_serves(const llmc_attention *attention, bool backward);
llmc_status mma_attention_forward(const llmc_context *context, const llmc_attention *attention,
                                  llmc_error *error);
llmc_status mma_attention_backward(const llmc_context *context, const llmc_attention *attention,
                                   llmc_error *error);

// In fp32 arithmetic: any type, head size and alignment.
llmc_status plain_attention_forward(const llmc_context *context, const llmc_attention *attention,
                                    llmc_error *error);
llmc_status plain_attention_backward(const llmc_context *context, const llmc_attention *attention,
                                     llmc_error *error);

} // namespace llmc
