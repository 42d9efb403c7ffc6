// The 16-bit float formats on the host. Conversions round to nearest, ties to even.
#ifndef LLMC_BASE_DTYPE_H
#define LLMC_BASE_DTYPE_H

#include <math.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/ops.h"

LLMC_INLINE size_t llmc_dtype_bytes(llmc_dtype dtype) { return dtype == LLMC_F32 ? 4 : 2; }

static inline const char *llmc_dtype_name(llmc_dtype dtype) {
    return dtype == LLMC_F32 ? "fp32" : dtype == LLMC_BF16 ? "bf16" : "fp16";
}

// The address of base[index]; like strchr, it leaves constness to the caller.
static inline void *llmc_element(const void *base, llmc_dtype dtype, int64_t index) {
    return (char *)base + index * (int64_t)llmc_dtype_bytes(dtype);
}

LLMC_INLINE uint32_t llmc_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

LLMC_INLINE float llmc_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

LLMC_INLINE float llmc_from_bf16(uint16_t bits) { return llmc_bits_float((uint32_t)bits << 16); }

static inline uint16_t llmc_to_bf16(float value) {
    uint32_t bits = llmc_float_bits(value);
    if (isnan(value)) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// To bf16, away from zero with a chance equal to the fraction that is cut off.
LLMC_INLINE uint16_t llmc_round_stochastically(float value, uint64_t random) {
    return (uint16_t)((llmc_float_bits(value) + (uint32_t)(random & 0xffff)) >> 16);
}

static inline float llmc_from_f16(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, magnitude = bits & 0x7fff;
    if (magnitude >= 0x7c00) return llmc_bits_float(sign | 0x7f800000 | magnitude << 13);
    if (magnitude < 0x400) return (sign ? -0x1p-24f : 0x1p-24f) * (float)magnitude;
    return llmc_bits_float(sign | ((magnitude << 13) + ((127 - 15) << 23)));
}

static inline uint16_t llmc_to_f16(float value) {
    uint32_t sign = llmc_float_bits(value) >> 16 & 0x8000;
    float magnitude = fabsf(value);
    if (isnan(value)) return (uint16_t)(sign | 0x7e00);
    if (magnitude >= 65520.0f) return (uint16_t)(sign | 0x7c00);
    if (magnitude < 0x1p-14f) return (uint16_t)(sign | (uint32_t)lrintf(magnitude * 0x1p24f));
    uint32_t bits = llmc_float_bits(magnitude) - ((127 - 15) << 23);
    return (uint16_t)(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

static inline float llmc_load(const void *base, llmc_dtype dtype, int64_t index) {
    if (dtype == LLMC_F32) return ((const float *)base)[index];
    uint16_t bits = ((const uint16_t *)base)[index];
    return dtype == LLMC_BF16 ? llmc_from_bf16(bits) : llmc_from_f16(bits);
}

static inline void llmc_store(void *base, llmc_dtype dtype, int64_t index, float value) {
    if (dtype == LLMC_F32) {
        ((float *)base)[index] = value;
    } else {
        ((uint16_t *)base)[index] = dtype == LLMC_BF16 ? llmc_to_bf16(value) : llmc_to_f16(value);
    }
}

#endif
