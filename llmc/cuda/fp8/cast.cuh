// Casts to FP8 (Micikevicius et al., 2022): E4M3 for weights and activations, E5M2 for gradients,
// and one scale for each matrix.
//
// A scale is guessed from a sample, and whichever kernel casts notes the true amax as it goes. In
// the rare case that this overflows, a second launch casts again. So nothing saturates, no pass
// only looks for a maximum, and no history of scales has to be kept or saved.
#pragma once

#include <cuda_fp8.h>

#include "llmc/cuda/vector.cuh"

namespace llmc::fp8 {

__device__ constexpr float largest_value(bool is_gradient) { return is_gradient ? 57344 : 448; }

// A power of two, so that scaling rounds nothing.
__device__ inline float scale_below(float bound) {
    return __uint_as_float(__float_as_uint(fminf(fmaxf(bound, 0x1p-100f), 0x1p100f)) & 0x7f800000);
}

// From a sample's mean magnitude, which it takes to near 0.5. E4M3 then reaches 900 times higher,
// and keeps all its bits down to 30 times lower.
__device__ inline float guess_scale(float mean) { return scale_below(0.5f / mean); }

// Magnitudes as bits order like numbers, with NaN on top.
__device__ inline uint32_t magnitude_bits(float value) {
    return __float_as_uint(value) & 0x7fffffff;
}

__device__ inline uint32_t block_amax(uint32_t bits) {
    return block_reduce(bits, 0u, [](uint32_t own) { return __reduce_max_sync(ALL_LANES, own); });
}

// What the second launch makes of the first one's guess.
struct Verdict {
    bool overflowed;
    float scale, unscale;

    __device__ Verdict(float guess, uint32_t amax_bits, bool is_gradient) {
        float amax = __uint_as_float(amax_bits), largest = largest_value(is_gradient);
        overflowed = amax * guess > largest;
        scale = overflowed ? scale_below(largest / amax) : guess;
        // A cast saturates an infinity, and the step's check for non-finite values must see it.
        unscale = isfinite(amax) ? 1 / scale : NAN;
    }
};

// Two values as the low two bytes.
__device__ inline uint32_t cast_pair(float low, float high, bool is_gradient) {
    return is_gradient ? __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E5M2)
                       : __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

template <typename Value>
__device__ inline uint2 cast_eight(bool is_gradient, Value value) {
    auto pair = [&](int i) { return cast_pair(value(i), value(i + 1), is_gradient); };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

// Four rows of four bytes become four columns.
__device__ inline void transpose_bytes(uint32_t *rows) {
    uint32_t upper[] = {__byte_perm(rows[0], rows[1], 0x5140),
                        __byte_perm(rows[0], rows[1], 0x7362)};
    uint32_t lower[] = {__byte_perm(rows[2], rows[3], 0x5140),
                        __byte_perm(rows[2], rows[3], 0x7362)};
#pragma unroll
    for (int i = 0; i < 4; i++)
        rows[i] = __byte_perm(upper[i / 2], lower[i / 2], i % 2 ? 0x7632 : 0x5410);
}

// The tensor cores take FP8 only with the inner dimension dense, so the backward pass needs
// transposes. One is [columns, rows padded to 16 with zeros].
LLMC_INLINE int64_t transposed_stride(int64_t rows) { return llmc_round_up(rows, 16); }

struct Transposition {
    llmc_fp8_matrix from;
    int rows, columns;
    uint8_t *to; // null: there is nothing to do

    // A warp takes 64 rows by 32 columns at a time, and a lane 16 by 4. It needs few registers and
    // no shared memory, so that a matmul's spare warps can run it.
    __device__ void run(int warp, int warps) const {
        auto *bytes = static_cast<const uint8_t *>(from.values);
        int across = (columns + 31) / 32, tiles = across * ((rows + 63) / 64);
        for (int tile = warp; to && tile < tiles; tile += warps) {
            int later = tile + 2 * warps, later_row = later / across * 64 + lane_index();
            for (int row = later_row; row < min(rows, later_row + 64); row += WARP)
                prefetch_to_l2(bytes + row * from.stride + later % across * 32);

            int row = tile / across * 64 + lane_index() / 8 * 16;
            int column = tile % across * 32 + lane_index() % 8 * 4;
            if (row >= rows || column >= columns) continue;
            const uint8_t *source = bytes + row * from.stride + column;
            uint32_t words[16];
#pragma unroll
            for (int i = 0; i < 16; i++, source += from.stride)
                words[i] = row + i < rows ? __ldcg(reinterpret_cast<const uint32_t *>(source)) : 0;
#pragma unroll
            for (int i = 0; i < 16; i += 4) transpose_bytes(words + i);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                *reinterpret_cast<uint4 *>(to + (column + i) * transposed_stride(rows) + row) = {
                    words[i], words[4 + i], words[8 + i], words[12 + i]};
            }
        }
    }
};

// Calls body(the activation as a constant); there must be one.
template <typename Body>
llmc_status with_activation(llmc_activation activation, Body body) {
    using Kind = llmc_activation;
    if (activation == LLMC_ACTIVATION_GELU)
        return body(std::integral_constant<Kind, LLMC_ACTIVATION_GELU>{});
    if (activation == LLMC_ACTIVATION_SWIGLU)
        return body(std::integral_constant<Kind, LLMC_ACTIVATION_SWIGLU>{});
    return body(std::integral_constant<Kind, LLMC_ACTIVATION_GEGLU>{});
}

// Casts x, or activation(x), or with `d` the gradient of x from that of activation(x).
struct Cast {
    bool is_gradient;
    int64_t rows, columns;    // of the result; `columns` is a multiple of 16
    const void *x;            // bf16
    llmc_fp8_matrix out = {}; // `values` is optional
    uint8_t *transposed = nullptr;
    llmc_activation activation = LLMC_ACTIVATION_NONE;
    const void *d = nullptr;
    float *column_sums = nullptr; // optional: [rows / LLMC_CAST_TILE, columns], before scaling
};

// What a first try leaves for the second.
struct Notes {
    float *guess;
    uint32_t *amaxes; // as bits; the largest of `count` is the matrix's
    int count;
};

// `memory` has LLMC_CAST_NOTES words.
inline Notes notes_in(void *memory, int count = 1) {
    return {static_cast<float *>(memory), static_cast<uint32_t *>(memory) + 1, count};
}

llmc_status cast(const llmc_context *context, const Cast &op, void *notes, llmc_error *error);
// The second try, after a first that another kernel has made on its way. It sets `unscale`.
llmc_status confirm(const llmc_context *context, const Cast &op, Notes notes, llmc_error *error);
// With the scale that out.unscale already holds.
llmc_status cast_again(const llmc_context *context, const Cast &op, llmc_error *error);
llmc_status transpose(const llmc_context *context, const Transposition &op, llmc_error *error);

} // namespace llmc::fp8
