// Hopper's FP8 products. fp8_gemm.cuh has what their kernels share.
#pragma once

#include "llmc/cuda/fp8/cast.cuh"
#include "llmc/cuda/loss/head.cuh"

namespace llmc::sm90 {

// [m, n] = a[m, k] * b[n, k]^T
struct Fp8Product {
    int64_t m, n, k;
    llmc_fp8_matrix a, b;
    bool a_is_gradient;
    fp8::Transposition beside = {}; // of `a` or another matrix: a job for the kernel's spare warps
};

// ---- fp8_forward.cu and fp8_backward.cu

// Rounds the product to bf16, with an optional bias.
llmc_status fp8_output(const llmc_context *context, const Fp8Product &product, void *out,
                       const void *bias, llmc_error *error);
// Writes op->out, and makes the first try at op->activated.
llmc_status fp8_activation(const llmc_context *context, const Fp8Product &product,
                           const llmc_fp8_linear *op, fp8::Notes notes, llmc_error *error);
// Writes op->dpreactivation. `sums` is optional: in fp32, its column sums for each 16 rows.
llmc_status fp8_activation_gradient(const llmc_context *context, const Fp8Product &product,
                                    const llmc_fp8_linear *op, fp8::Notes notes, void *sums,
                                    llmc_error *error);

// ---- fp8_sums.cuh

struct Fp8Sums {
    float *data;
    int64_t stride;
    bool add;
};

// Here `a` is stored as [k, m]. Unless it is the gradient, `b` is, and the sums are [n, m].
llmc_status fp8_weight_gradient(const llmc_context *context, const Fp8Product &product,
                                Fp8Sums sums, llmc_error *error);

// ---- fp8_head*.cu; fp8/head.cu has the method

constexpr int FP8_RUN = 128; // classes in a row that share a scale

struct Fp8HeadSpace {
    llmc_fp8_matrix weight, x; // transposed
    int32_t *shifts;           // [chunk_rows]
    __half *factors;           // [tile_columns / FP8_RUN, chunk_rows], each row at factor_place
    void *notes;
};

// A run whose terms sum to `sum` is stored times 2^run_shift(sum), which takes that to [128, 256).
__device__ inline int run_shift(float sum) {
    return 7 - max(int(__float_as_uint(sum) >> 23 & 0xff) - 127, -100);
}

// Within each 32 rows, the eight whose factors a lane of the dweight product needs lie together,
// in the order in which it reads those rows.
__device__ inline int factor_place(int row) {
    int lane = row / 4 % 4;
    return (row & ~31) + 8 * lane + row / 16 % 2 * 4 + (row % 4 ^ (lane & 2));
}

// An E5M2 value is the high byte of an fp16 one, so a pair of those multiplies bytes 1 and 3 of a
// word by powers of two. With DROPS_NEGATIVE, results below 0 become 0.
template <bool DROPS_NEGATIVE = false>
__device__ inline uint32_t scale_odd_bytes(uint32_t word, uint32_t factors) {
    if constexpr (DROPS_NEGATIVE) {
        asm("fma.rn.relu.f16x2 %0, %0, %1, %2;" : "+r"(word) : "r"(factors), "r"(0));
    } else {
        asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(word) : "r"(factors));
    }
    return word;
}

template <bool DROPS_NEGATIVE = false>
__device__ inline uint32_t scale_bytes(uint32_t word, uint32_t factors) {
    return __byte_perm(scale_odd_bytes<DROPS_NEGATIVE>(word << 8, factors),
                       scale_odd_bytes<DROPS_NEGATIVE>(word, factors), 0x7351);
}

// Fills the sweep's tile and its block sums.
llmc_status fp8_head_exponents(const Head &head, Chunk chunk, llmc_error *error);
// Writes the sweep's dx_sums, and adds the chunk's part to dweight.
llmc_status fp8_head_gradients(const Head &head, Chunk chunk, const Fp8HeadSpace &space,
                               llmc_error *error);

} // namespace llmc::sm90
