// The products of Muon's iteration on Hopper.
#pragma once

#include "llmc/cuda/runtime.cuh"
#include "llmc/newton_schulz.h"

namespace llmc::sm90 {

// The TMA needs rows of a multiple of 16 bytes.
inline bool muon_serves(const llmc_newton_schulz &plan) {
    return plan.dtype == LLMC_F16 && (plan.n | plan.m) % 8 == 0;
}

llmc_status muon_product(const llmc_context *context, const llmc_newton_schulz &plan,
                         const llmc_muon_product &product, llmc_error *error);

} // namespace llmc::sm90
