// The inner loops of the CPU back end. They are written once, in simd/, and each kernels_*.c
// compiles them for one instruction set. No result depends on the alignment of a buffer.
#ifndef LLMC_CPU_KERNELS_H
#define LLMC_CPU_KERNELS_H

#include "llmc/base/dtype.h"
#include "llmc/loss_row.h"

// Element (i, j) is data[i * stride + j], or data[j * stride + i] when transposed.
typedef struct llmc_matrix {
    const void *data;
    int64_t stride;
    llmc_dtype dtype;
    bool transposed;
} llmc_matrix;

// c = a * b + addend, for one block of a GEMM.
typedef struct llmc_block_product {
    int64_t rows, columns, depth;
    const float *a; // (i, k) is a[i * a_row_stride + k * a_depth_stride]
    int64_t a_row_stride, a_depth_stride;
    const float *packed_b;
    const float *addend; // optional; may be `c`
    float *c;
    int64_t addend_stride, c_stride;
} llmc_block_product;

typedef struct llmc_cpu_kernels {
    const char *name;

    // Copies `lines` runs of `length` elements, from.stride apart, as fp32.
    void (*widen)(llmc_matrix from, int64_t lines, int64_t length, float *to, int64_t to_stride);
    // Lays out b, [depth, columns], for `multiply`, in depth * (columns rounded up to 64) floats.
    void (*pack)(llmc_matrix b, int64_t depth, int64_t columns, float *packed);
    void (*multiply)(const llmc_block_product *product);

    float (*sum)(const float *values, int64_t count);
    float (*dot)(const float *a, const float *b, int64_t count);
    // Like `dot`, but a weight of 0 cancels any value, even -inf.
    float (*weighted_sum)(const float *weights, const float *values, int64_t count);
    // Passes over NaNs; -inf for no values.
    float (*maximum)(const float *values, int64_t count);

    // Sets each v to exp(v - reference), for a reference no smaller, and returns their sum. A
    // reference of -inf counts as 0. `moment`, optional: the sum of exp(..) * (v - reference).
    float (*exponentiate)(float *values, int64_t count, float reference, float *moment);
    // Sets each u to p * (softmax - entropy * log p), as llmc_row_gradient defines them.
    void (*softmax_gradient)(float *values, int64_t count, const llmc_row_gradient *gradient);
    // Sets each z to cap * tanh(z / cap). `slopes`, optional, takes the derivatives.
    void (*softcap)(float *values, int64_t count, float cap, float *slopes);

    void (*gelu)(const float *in, float *out, int64_t count);
    void (*gelu_backward)(const float *in, float *gradient, int64_t count); // in place
    // SwiGLU, or GeGLU. A row holds `count` gates, then `count` values. The output's gradient
    // arrives in the gates' half of `gradient`.
    void (*glu)(const float *in, float *out, int64_t count, bool with_gelu);
    void (*glu_backward)(const float *in, float *gradient, int64_t count, bool with_gelu);
} llmc_cpu_kernels;

// Each gives NULL where the processor lacks the instructions.
const llmc_cpu_kernels *llmc_avx512_kernels(void);
const llmc_cpu_kernels *llmc_avx2_kernels(void);
const llmc_cpu_kernels *llmc_neon_kernels(void);
const llmc_cpu_kernels *llmc_plain_kernels(void);

#endif
