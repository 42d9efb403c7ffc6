// Counter-based random numbers: draw i of a key is a pure function, the same on every device.
#ifndef LLMC_BASE_RANDOM_H
#define LLMC_BASE_RANDOM_H

#include "llmc/base/common.h"

// What a seed's keys are for: key = llmc_random(seed, purpose).
enum { LLMC_KEY_WEIGHTS = 1, LLMC_KEY_DATA_ORDER, LLMC_KEY_ROUNDING, LLMC_KEY_SAMPLING };

// A bijection in which every input bit reaches every output bit (SplitMix64's constants).
LLMC_INLINE uint64_t llmc_scramble(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ULL;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebULL;
    return bits ^ bits >> 31;
}

LLMC_INLINE uint64_t llmc_random(uint64_t key, uint64_t counter) {
    return llmc_scramble(llmc_scramble(key) + (counter + 1) * 0x9e3779b97f4a7c15ULL);
}

// In [0, 1).
LLMC_INLINE double llmc_random_uniform(uint64_t key, uint64_t counter) {
    return (double)(llmc_random(key, counter) >> 11) * 0x1p-53;
}

// Mean 0 and variance 1, as the sum of twelve uniforms. Integers alone are involved, so no
// device's logarithm or cosine can change a bit.
LLMC_INLINE float llmc_random_normal(uint64_t key, uint64_t counter) {
    int32_t sum = -6 * 0xffff;
    for (uint64_t word = 0; word < 3; word++) {
        uint64_t bits = llmc_random(key, 3 * counter + word);
        for (int shift = 0; shift < 64; shift += 16) sum += (int32_t)(bits >> shift & 0xffff);
    }
    return (float)sum * 0x1p-16f;
}

#endif
