// Vectors of LANES floats, in the vector extension that GCC and Clang share.
#ifndef LLMC_CPU_SIMD_VECTOR_H
#define LLMC_CPU_SIMD_VECTOR_H

#include "llmc/cpu/kernels.h"

#define SIMD_KERNEL static SIMD_TARGET
#define SIMD_INLINE static inline __attribute__((always_inline)) SIMD_TARGET
#define SIMD_RARE static __attribute__((noinline)) SIMD_TARGET

#ifdef __clang__
#define SIMD_UNROLL _Pragma("clang loop unroll(full)")
#define SIMD_SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SIMD_UNROLL _Pragma("GCC unroll 16")
#define SIMD_SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (integers){lanes})
#endif

enum { PANEL_COLUMNS = LANES * TILE_VECTORS };

typedef float vector __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES))); // a comparison gives 0 or -1
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t half_words __attribute__((vector_size(2 * LANES)));

// Subtracting 0 changes no float, so compilers drop it; adding 0 would change -0.
SIMD_INLINE vector splat(float value) { return value - (vector){0}; }

SIMD_INLINE vector multiply_add(vector a, vector b, vector c) { return SIMD_MULTIPLY_ADD(a, b, c); }

SIMD_INLINE vector choose(integers condition, vector yes, vector no) {
    return (vector)((condition & (integers)yes) | (~condition & (integers)no));
}

SIMD_INLINE vector load(const float *from) {
    vector values;
    memcpy(&values, from, sizeof values);
    return values;
}

SIMD_INLINE void store(float *to, vector values) { memcpy(to, &values, sizeof values); }

// These two touch only the first `count` lanes' memory, where that is fewer than all.
SIMD_INLINE vector load_some(const float *from, int64_t count, float filler) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float lanes[LANES];
    store(lanes, splat(filler));
    for (int i = 0; i < LANES; i++) {
        if (i < count) lanes[i] = from[i];
    }
    return load(lanes);
}

SIMD_INLINE void store_some(float *to, int64_t count, vector values) {
    if (__builtin_expect(count >= LANES, 1)) {
        store(to, values);
        return;
    }
    float lanes[LANES];
    store(lanes, values);
    for (int i = 0; i < LANES; i++) {
        if (i < count) to[i] = lanes[i];
    }
}

SIMD_INLINE vector low_halves(vector a, vector b) { return SIMD_SHUFFLE(a, b, SIMD_LOW_HALVES); }
SIMD_INLINE vector high_halves(vector a, vector b) { return SIMD_SHUFFLE(a, b, SIMD_HIGH_HALVES); }

// Each round pairs every lane with the one LANES / 2 away.
SIMD_INLINE float add_lanes(vector values) {
    SIMD_UNROLL for (int n = LANES; n > 1; n /= 2) {
        values = low_halves(values, values) + high_halves(values, values);
    }
    return values[0];
}

#endif
