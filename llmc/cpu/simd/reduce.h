// Sums and maxima of a row.
#ifndef LLMC_CPU_SIMD_REDUCE_H
#define LLMC_CPU_SIMD_REDUCE_H

#include "llmc/cpu/simd/vector.h"

SIMD_KERNEL float sum(const float *values, int64_t count) {
    vector total = splat(0);
    for (int64_t i = 0; i < count; i += LANES) total += load_some(values + i, count - i, 0);
    return add_lanes(total);
}

// Four sums in flight hide the latency of each multiply-add.
SIMD_KERNEL float dot(const float *a, const float *b, int64_t count) {
    vector totals[4] = {{0}};
    int64_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        SIMD_UNROLL for (int j = 0; j < 4; j++) {
            totals[j] = multiply_add(load(a + i + j * LANES), load(b + i + j * LANES), totals[j]);
        }
    }
    vector total = (totals[0] + totals[1]) + (totals[2] + totals[3]);
    for (; i < count; i += LANES) {
        total = multiply_add(load_some(a + i, count - i, 0), load_some(b + i, count - i, 0), total);
    }
    return add_lanes(total);
}

SIMD_KERNEL float weighted_sum(const float *weights, const float *values, int64_t count) {
    vector total = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vector weight = load_some(weights + i, count - i, 0);
        vector value = choose(weight != 0, load_some(values + i, count - i, 0), splat(0));
        total = multiply_add(weight, value, total);
    }
    return add_lanes(total);
}

SIMD_INLINE vector larger(vector a, vector b) { return choose(b > a, b, a); }

SIMD_KERNEL float maximum(const float *values, int64_t count) {
    vector peak = splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES) {
        peak = larger(peak, load_some(values + i, count - i, -INFINITY));
    }
    SIMD_UNROLL for (int n = LANES; n > 1; n /= 2) {
        peak = larger(low_halves(peak, peak), high_halves(peak, peak));
    }
    return peak[0];
}

#endif
