// QLoRA's 4-bit NormalFloat (Dettmers et al., 2023), with the values that bitsandbytes gives it,
// for every back end.
//
// A block of 64 weights is divided by its largest magnitude, its absmax, and each weight becomes
// the nearest of 16 quantiles of the normal distribution. Double quantization then takes the mean
// from the absmax values and codes them the same way, in 8 bits and groups of 256. That comes to
// 4.127 bits a weight.
#ifndef LLMC_NF4_H
#define LLMC_NF4_H

#include <math.h>

#include "llmc/base/common.h"

enum { LLMC_NF4_BLOCK = 64, LLMC_NF4_GROUP = 256, LLMC_NF4_CODES = 16 };

// A packed matrix is these three, end to end: the codes, two in a byte with the first in the high
// half; a byte for each block; and llmc_nf4_scales.
typedef struct llmc_nf4_scales {
    float mean;       // of the blocks' absmax values
    float table[256]; // what a block's byte stands for, from -1 to 1
    float of_group[]; // absmax = table[byte] * of_group[block / 256] + mean
} llmc_nf4_scales;

typedef struct llmc_nf4_layout {
    int64_t blocks, groups;
    int64_t block_bytes_at, scales_at, bytes;
} llmc_nf4_layout;

LLMC_INLINE llmc_nf4_layout llmc_nf4_layout_of(int64_t count) {
    llmc_nf4_layout layout;
    layout.blocks = llmc_ceil_div(count, LLMC_NF4_BLOCK);
    layout.groups = llmc_ceil_div(layout.blocks, LLMC_NF4_GROUP);
    layout.block_bytes_at = layout.blocks * LLMC_NF4_BLOCK / 2;
    layout.scales_at = llmc_round_up(layout.block_bytes_at + layout.blocks, sizeof(float));
    int64_t scales = (int64_t)sizeof(llmc_nf4_scales) + layout.groups * (int64_t)sizeof(float);
    layout.bytes = llmc_round_up(layout.scales_at + scales, LLMC_ALIGNMENT);
    return layout;
}

LLMC_INLINE float llmc_nf4_value(int code) {
    const float values[LLMC_NF4_CODES] = {
        -1.0f,          -0.696192801f, -0.525073051f, -0.394917488f, -0.284441382f, -0.184773430f,
        -0.0910500363f, 0.0f,          0.0795802996f, 0.160930201f,  0.246112302f,  0.337915242f,
        0.440709829f,   0.562617004f,  0.722956836f,  1.0f};
    return values[code];
}

// The byte of two neighbours in a block.
LLMC_INLINE uint8_t llmc_nf4_pack(float first, float second, float absmax) {
    float inverse = 1 / fmaxf(absmax, 1e-38f);
    int byte = 0;
    for (int code = 1; code < LLMC_NF4_CODES; code++) {
        float midpoint = (llmc_nf4_value(code - 1) + llmc_nf4_value(code)) / 2;
        byte += 16 * (first * inverse > midpoint) + (second * inverse > midpoint);
    }
    return (uint8_t)byte;
}

LLMC_INLINE float llmc_nf4_absmax(const uint8_t *packed, llmc_nf4_layout layout, int64_t block) {
    const llmc_nf4_scales *scales =
        (const llmc_nf4_scales *)(const void *)(packed + layout.scales_at);
    return fmaf(scales->table[packed[layout.block_bytes_at + block]],
                scales->of_group[block / LLMC_NF4_GROUP], scales->mean);
}

#endif
