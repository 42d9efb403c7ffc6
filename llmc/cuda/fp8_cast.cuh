// Casts of bf16 matrices to FP8, each with one scale for the whole matrix, and with an activation,
// a transpose and column sums folded in.
//
// The scale is guessed from a sample, and the cast notes the true largest value as it goes. In the
// rare case that this overflows, a second launch casts again. So nothing saturates, no pass only
// looks for a maximum, and no history of scales has to be kept or saved.
#pragma once

#include <initializer_list>

#include "llmc/cuda/runtime.cuh"
#include "llmc/cuda/sizing.h"

namespace llmc {

// What is cast, from the matrix x and, for the last two, its gradient d.
enum class CastSource { PLAIN, GELU, SWIGLU, GELU_GRADIENT, SWIGLU_GRADIENT };

struct Cast {
    CastSource source;
    bool is_gradient;      // E5M2, for its range; otherwise E4M3
    int64_t rows, columns; // of the result; `columns` is a multiple of 16
    const void *x, *d;
    uint8_t *out;        // optional
    uint8_t *transposed; // optional: [columns, rows padded to 16 with zeros]
    float *unscale;
    float *column_sums; // optional: [tiles of rows, columns], before scaling
};

// At most LLMC_MAX_CASTS, side by side.
llmc_status cast_to_fp8(const llmc_context *context, std::initializer_list<Cast> casts,
                        float *peaks, llmc_error *error);

} // namespace llmc
