// The exponential, and the kernels built on it. Arguments are never positive, so none overflows.
#ifndef LLMC_CPU_SIMD_EXPONENTIAL_H
#define LLMC_CPU_SIMD_EXPONENTIAL_H

#include <float.h>

#include "llmc/cpu/simd/vector.h"

// Below this, exp is taken as 0: subnormal numbers are slow on many processors.
#define LOWEST_EXPONENT (-87.0f)

// exp(x) = power * (1 + excess), where power is the nearest power of two.
typedef struct exponential {
    vector power, excess;
} exponential;

SIMD_INLINE exponential split_exp(vector x) {
    integers vanishes = x < LOWEST_EXPONENT;
    x = choose(vanishes, splat(0), x);
    // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits.
    const float rounder = 0x1.8p23f, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    vector shifted = multiply_add(x, splat((float)M_LOG2E), splat(rounder));
    vector n = shifted - rounder;
    vector r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));
    // For |r| <= ln(2) / 2, Taylor's series to r^7 is off by 5e-9.
    vector series = multiply_add(splat(1.0f / 5040), r, splat(1.0f / 720));
    series = multiply_add(series, r, splat(1.0f / 120));
    series = multiply_add(series, r, splat(1.0f / 24));
    series = multiply_add(series, r, splat(1.0f / 6));
    series = multiply_add(series, r, splat(0.5f));
    series = multiply_add(series, r, splat(1));
    vector power = (vector)(((words)shifted + 127) << 23);
    return (exponential){choose(vanishes, splat(0), power), series * r};
}

SIMD_INLINE vector join_exp(exponential e) { return multiply_add(e.power, e.excess, e.power); }
SIMD_INLINE vector magnitude(vector x) { return (vector)((words)x & 0x7fffffff); }

SIMD_KERNEL float exponentiate(float *values, int64_t count, float reference, float *moment) {
    if (reference == -INFINITY) reference = 0;
    vector total = splat(0), weighted = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vector x = load_some(values + i, count - i, -INFINITY) - reference;
        vector e = join_exp(split_exp(x));
        store_some(values + i, count - i, e);
        total += e;
        if (moment) weighted = multiply_add(e, choose(e == 0, splat(0), x), weighted);
    }
    if (moment) *moment = add_lanes(weighted);
    return add_lanes(total);
}

SIMD_KERNEL void softmax_gradient(float *values, int64_t count, const llmc_row_gradient *gradient) {
    llmc_row_gradient row = *gradient;
    for (int64_t i = 0; i < count; i += LANES) {
        vector log_p = (load_some(values + i, count - i, -INFINITY) - row.peak) - row.log_sum;
        vector p = join_exp(split_exp(log_p));
        vector result = p * (row.softmax - row.entropy * choose(p == 0, splat(0), log_p));
        store_some(values + i, count - i, choose(magnitude(result) < FLT_MIN, splat(0), result));
    }
}

// With e = exp(-2|x|), tanh|x| = (1 - e) / (1 + e), and 1 - e is formed without cancelling.
SIMD_KERNEL void softcap(float *values, int64_t count, float cap, float *slopes) {
    for (int64_t i = 0; i < count; i += LANES) {
        vector z = load_some(values + i, count - i, 0);
        exponential parts = split_exp(-2 * (magnitude(z) / cap));
        vector e = join_exp(parts), complement = (1 - parts.power) - parts.power * parts.excess;
        vector capped = cap * (complement / (1 + e));
        store_some(values + i, count - i, choose(z < 0, -capped, capped));
        if (slopes) store_some(slopes + i, count - i, 4 * e / ((1 + e) * (1 + e)));
    }
}

// A function's value and its derivative.
typedef struct curve {
    vector value, slope;
} curve;

SIMD_INLINE curve sigmoid(vector x) {
    vector e = join_exp(split_exp(-magnitude(x)));
    vector upper = 1 / (1 + e), lower = e * upper;
    return (curve){choose(x < 0, lower, upper), lower * upper};
}

SIMD_INLINE curve silu_at(vector x) {
    curve gate = sigmoid(x);
    return (curve){x * gate.value, gate.value + x * gate.slope};
}

// (1 + tanh(y)) / 2 = sigmoid(2 y), so gelu(x) = x * sigmoid(LINEAR * x + CUBIC * x^3).
#define GELU_LINEAR ((float)(M_2_SQRTPI * M_SQRT2))
#define GELU_CUBIC ((float)(M_2_SQRTPI * M_SQRT2 * 0.044715))

SIMD_INLINE curve gelu_at(vector x) {
    curve gate = sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x));
    vector bend = gate.slope * x * (GELU_LINEAR + 3 * GELU_CUBIC * x * x);
    return (curve){x * gate.value, gate.value + choose(gate.slope == 0, splat(0), bend)};
}

SIMD_KERNEL void gelu(const float *in, float *out, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        store_some(out + i, count - i, gelu_at(load_some(in + i, count - i, 0)).value);
    }
}

SIMD_KERNEL void gelu_backward(const float *in, float *gradient, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        vector slope = gelu_at(load_some(in + i, count - i, 0)).slope;
        store_some(gradient + i, count - i, slope * load_some(gradient + i, count - i, 0));
    }
}

SIMD_KERNEL void glu(const float *in, float *out, int64_t count, bool with_gelu) {
    for (int64_t i = 0; i < count; i += LANES) {
        vector x = load_some(in + i, count - i, 0), value = load_some(in + count + i, count - i, 0);
        store_some(out + i, count - i, (with_gelu ? gelu_at(x) : silu_at(x)).value * value);
    }
}

SIMD_KERNEL void glu_backward(const float *in, float *gradient, int64_t count, bool with_gelu) {
    for (int64_t i = 0; i < count; i += LANES) {
        vector upstream = load_some(gradient + i, count - i, 0);
        vector x = load_some(in + i, count - i, 0), value = load_some(in + count + i, count - i, 0);
        curve gate = with_gelu ? gelu_at(x) : silu_at(x);
        store_some(gradient + i, count - i, upstream * value * gate.slope);
        store_some(gradient + count + i, count - i, upstream * gate.value);
    }
}

#endif
