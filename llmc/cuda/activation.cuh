// GELU and SiLU with their slopes. Kernels of their own and matmul epilogues both use these, with
// every rounding spelled out, so that a recomputed activation has the forward pass's bits.
#pragma once

#include "llmc/backend.h"
#include "llmc/cuda/vector.cuh"

namespace llmc {

struct Activated {
    float value, slope;
};

// sigmoid(2 * x). For bf16 it is the hardware's tanh, whose 11 bits are finer than the result's 8.
template <typename T>
__device__ inline float sigmoid_of_twice(float x) {
    if constexpr (std::is_same_v<T, float>) {
        return 1 / __fadd_rn(1, expf(-2 * x));
    } else {
        float tanh;
        asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x));
        return fmaf(0.5f, tanh, 0.5f);
    }
}

template <typename T>
__device__ inline Activated gelu(float x) {
    constexpr float LINEAR = 0.7978845608028654f, CUBIC = 0.044715f * LINEAR;
    float square = __fmul_rn(x, x);
    float gate = sigmoid_of_twice<T>(__fmul_rn(x, fmaf(square, CUBIC, LINEAR)));
    float value = __fmul_rn(x, gate);
    return {value, fmaf(fmaf(-value, gate, value), fmaf(square, 6 * CUBIC, 2 * LINEAR), gate)};
}

template <typename T>
__device__ inline Activated silu(float x) {
    float gate = sigmoid_of_twice<T>(0.5f * x), value = __fmul_rn(x, gate);
    return {value, __fadd_rn(fmaf(-value, gate, value), gate)};
}

// The function that an activation applies to its input or, if it has them, to its gates.
template <llmc_activation ACTIVATION, typename T>
__device__ inline Activated nonlinearity(float x) {
    return ACTIVATION == LLMC_ACTIVATION_SWIGLU ? silu<T>(x) : gelu<T>(x);
}

} // namespace llmc
