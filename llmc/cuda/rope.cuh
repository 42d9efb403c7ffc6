// RoPE's rotation, for its own kernels and for the epilogues that it is fused into.
#pragma once

#include "llmc/cuda/operations.cuh"

namespace llmc {

// Whether Hopper's kernels can do it on their accumulators.
inline bool suits_epilogue(const llmc_rope *rope) {
    return !rope->q_weight && (rope->head_size == 64 || rope->head_size == 128) &&
           is_aligned(rope->rotations, 16);
}

// Each rounding is spelled out, so that all kernels give the same bits.
__device__ inline float2 rotate_pair(float a, float b, float cosine, float sine) {
    return {fmaf(a, cosine, -__fmul_rn(b, sine)), fmaf(b, cosine, __fmul_rn(a, sine))};
}

// Two neighbouring pairs of a 16-bit type; `rotation` is the cosine and sine of each.
template <typename T>
__device__ inline void rotate_pairs(uint32_t &low, uint32_t &high, float4 rotation) {
    float2 a = unpack_pair<T>(low), b = unpack_pair<T>(high);
    float2 first = rotate_pair(a.x, b.x, rotation.x, rotation.y);
    float2 second = rotate_pair(a.y, b.y, rotation.z, rotation.w);
    low = pack_pair<T>(first.x, second.x);
    high = pack_pair<T>(first.y, second.y);
}

} // namespace llmc
