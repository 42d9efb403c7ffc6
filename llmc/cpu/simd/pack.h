// Copies of a GEMM's operands as fp32. Packed, b is a run of panels, [depth, PANEL_COLUMNS] each,
// with zeros after its last column up to a whole vector.
#ifndef LLMC_CPU_SIMD_PACK_H
#define LLMC_CPU_SIMD_PACK_H

#include "llmc/cpu/simd/vector.h"

// Hardware prefetchers do not follow short runs that lie far apart.
enum { PREFETCH_LINES_AHEAD = 8 };

SIMD_INLINE vector from_f16(words bits) {
    words size = bits & 0x7fff;
    vector normal = (vector)((size << 13) + ((127 - 15) << 23));
    vector subnormal = __builtin_convertvector((integers)size, vector) * 0x1p-24f;
    vector value = choose(size < 0x400, subnormal, normal);
    value = choose(size >= 0x7c00, (vector)(size << 13 | 0x7f800000), value);
    return (vector)((words)value | (bits & 0x8000) << 16);
}

SIMD_RARE vector load_converting(const void *from, llmc_dtype dtype, int64_t count) {
    if (dtype == LLMC_F32) return load_some(from, count, 0);
    half_words halves = {0};
    if (count >= LANES) {
        memcpy(&halves, from, sizeof halves);
    } else if (count > 0) {
        memcpy(&halves, from, (size_t)count * sizeof(uint16_t));
    }
    words bits = __builtin_convertvector(halves, words);
    return dtype == LLMC_BF16 ? (vector)(bits << 16) : from_f16(bits);
}

// Up to `count` elements from `index` on, then zeros.
SIMD_INLINE vector load_matrix(llmc_matrix matrix, int64_t index, int64_t count) {
    if (__builtin_expect(matrix.dtype == LLMC_F32 && count >= LANES, 1)) {
        return load((const float *)matrix.data + index);
    }
    return load_converting(llmc_element(matrix.data, matrix.dtype, index), matrix.dtype, count);
}

SIMD_INLINE void prefetch_matrix(llmc_matrix matrix, int64_t index) {
    __builtin_prefetch(llmc_element(matrix.data, matrix.dtype, index));
}

SIMD_KERNEL void widen(llmc_matrix from, int64_t lines, int64_t length, float *to,
                       int64_t to_stride) {
    for (int64_t line = 0; line < lines; line++) {
        int64_t ahead = llmc_min(line + PREFETCH_LINES_AHEAD, lines - 1);
        for (int64_t i = 0; i < length; i += LANES) {
            prefetch_matrix(from, ahead * from.stride + i);
            vector values = load_matrix(from, line * from.stride + i, length - i);
            store_some(to + line * to_stride + i, length - i, values);
        }
    }
}

SIMD_INLINE float *packed_at(float *packed, int64_t depth, int64_t k, int64_t column) {
    int64_t within = column & (PANEL_COLUMNS - 1);
    return packed + (column - within) * depth + k * PANEL_COLUMNS + within;
}

// Each round of interleaving rotates the bits of (vector, lane) by one.
SIMD_INLINE void transpose(vector square[LANES]) {
    SIMD_UNROLL for (int n = LANES; n > 1; n /= 2) {
        vector mixed[LANES];
        SIMD_UNROLL for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = low_halves(square[i], square[i + LANES / 2]);
            mixed[2 * i + 1] = high_halves(square[i], square[i + LANES / 2]);
        }
        SIMD_UNROLL for (int i = 0; i < LANES; i++) square[i] = mixed[i];
    }
}

SIMD_INLINE void pack_transposed(llmc_matrix b, int64_t depth, int64_t columns, float *packed) {
    for (int64_t j = 0; j < columns; j += LANES) {
        int64_t ahead = j + 2 * LANES <= columns ? LANES * b.stride : 0;
        for (int64_t k = 0; k < depth; k += LANES) {
            vector square[LANES];
            SIMD_UNROLL for (int i = 0; i < LANES; i++) {
                square[i] = splat(0);
                if (j + i >= columns) continue;
                prefetch_matrix(b, (j + i) * b.stride + k + ahead);
                square[i] = load_matrix(b, (j + i) * b.stride + k, depth - k);
            }
            transpose(square);
            SIMD_UNROLL for (int i = 0; i < LANES; i++) {
                if (k + i < depth) store(packed_at(packed, depth, k + i, j), square[i]);
            }
        }
    }
}

SIMD_KERNEL void pack(llmc_matrix b, int64_t depth, int64_t columns, float *packed) {
    if (b.transposed) {
        pack_transposed(b, depth, columns, packed);
        return;
    }
    for (int64_t k = 0; k < depth; k++) {
        int64_t ahead = llmc_min(k + PREFETCH_LINES_AHEAD, depth - 1);
        for (int64_t j = 0; j < columns; j += LANES) {
            prefetch_matrix(b, ahead * b.stride + j);
            store(packed_at(packed, depth, k, j), load_matrix(b, k * b.stride + j, columns - j));
        }
    }
}

#endif
