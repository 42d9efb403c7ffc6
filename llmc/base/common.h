// Small things that C and CUDA files share.
#ifndef LLMC_BASE_COMMON_H
#define LLMC_BASE_COMMON_H

#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define LLMC_INLINE static inline __host__ __device__
#else
#define LLMC_INLINE static inline
#endif

#define LLMC_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define LLMC_MIB ((size_t)1 << 20)
#define LLMC_ALIGNMENT 256

LLMC_INLINE int64_t llmc_min(int64_t a, int64_t b) { return a < b ? a : b; }
LLMC_INLINE int64_t llmc_max(int64_t a, int64_t b) { return a > b ? a : b; }
LLMC_INLINE int64_t llmc_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LLMC_INLINE int64_t llmc_round_up(int64_t a, int64_t b) { return llmc_ceil_div(a, b) * b; }

// Hands out aligned pieces of a workspace. With a null base it only measures, so that one
// function can both size a workspace and lay it out.
typedef struct llmc_carver {
    char *base;
    size_t used;
} llmc_carver;

static inline void *llmc_carve(llmc_carver *carver, int64_t count, size_t element_bytes) {
    void *piece = carver->base ? carver->base + carver->used : NULL;
    carver->used += (size_t)llmc_round_up(count * (int64_t)element_bytes, LLMC_ALIGNMENT);
    return piece;
}

#endif
