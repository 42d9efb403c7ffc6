// Row-major matrix products through cuBLASLt, summed in fp32 and in a repeatable order.
#pragma once

#include "llmc/cuda/runtime.cuh"

namespace llmc {

// A matrix as it is stored; `transposed` says that the product uses its transpose.
struct Operand {
    const void *data;
    int64_t stride;
    bool transposed = false;
};

inline Operand transposed(Operand operand) { return {operand.data, operand.stride, true}; }

// With these set, a and b are FP8 in place of `dtype`: E4M3, but E5M2 for a gradient.
struct Fp8Operands {
    const float *a_unscale, *b_unscale; // on the device
    bool a_is_gradient;
};

// out[m, n] (+)= a[m, k] * b[k, n] + bias[n]
struct Matmul {
    llmc_dtype dtype;
    int64_t m, n, k;
    Operand a = {}, b = {};
    void *out = nullptr;
    int64_t out_stride = 0;
    llmc_dtype out_dtype = LLMC_F32; // `dtype` or fp32
    bool accumulate = false;
    const void *bias = nullptr;
    const float *scalars = nullptr; // optional, on the device: a factor for the product, 0 and 1
    Fp8Operands fp8 = {};
    float alpha = 1; // a factor for the product, unless there are `scalars`
    int batch = 1;   // of products, whose matrices are dense and lie end to end
    // In place of `accumulate`: adds beta * addend, which is shaped as `out`.
    const void *addend = nullptr;
    float beta = 0;
};

// Uses as much of the context's workspace as helps.
llmc_status matmul(const llmc_context *context, const Matmul &op, llmc_error *error);

} // namespace llmc
