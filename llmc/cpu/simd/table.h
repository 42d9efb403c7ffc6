// The table of kernels for one instruction set. The including file first defines:
//   SIMD_NAME          the set's name
//   SIMD_TARGET        the attribute that lets a function use it
//   SIMD_MULTIPLY_ADD  a * b + c on vectors
//   SIMD_LOW_HALVES, SIMD_HIGH_HALVES   the shuffles that interleave halves of two vectors
//   LANES              floats in a vector
//   TILE_ROWS, TILE_VECTORS   the GEMM's tile: its rows, and the vectors in each
#ifndef LLMC_CPU_SIMD_TABLE_H
#define LLMC_CPU_SIMD_TABLE_H

#include "llmc/cpu/simd/exponential.h"
#include "llmc/cpu/simd/multiply.h"
#include "llmc/cpu/simd/pack.h"
#include "llmc/cpu/simd/reduce.h"

static const llmc_cpu_kernels table = {
    .name = SIMD_NAME,
    .widen = widen,
    .pack = pack,
    .multiply = multiply,
    .sum = sum,
    .dot = dot,
    .weighted_sum = weighted_sum,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .softmax_gradient = softmax_gradient,
    .softcap = softcap,
    .gelu = gelu,
    .gelu_backward = gelu_backward,
    .glu = glu,
    .glu_backward = glu_backward,
};

#endif
