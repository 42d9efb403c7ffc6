// The scaled masked softmax of ops.h. Arguments arrive checked, with their defaults filled in.
#pragma once

#include "llmc/cuda/runtime.cuh"

namespace llmc {

llmc_status softmax_forward(const llmc_context *context, const llmc_softmax *arguments,
                            llmc_error *error);
llmc_status softmax_backward(const llmc_context *context, const llmc_softmax *arguments,
                             llmc_error *error);

} // namespace llmc
