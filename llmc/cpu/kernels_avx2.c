// The kernels for AVX2: a GEMM tile of 6 x 16 takes 12 of the 16 registers.
#include "llmc/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define SIMD_NAME "avx2"
#define SIMD_TARGET __attribute__((target("avx2,fma")))
#define SIMD_MULTIPLY_ADD _mm256_fmadd_ps
#define SIMD_LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define SIMD_HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
enum { LANES = 8, TILE_ROWS = 6, TILE_VECTORS = 2 };
#include "llmc/cpu/simd/table.h"

const llmc_cpu_kernels *llmc_avx2_kernels(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &table : NULL;
}
#else
const llmc_cpu_kernels *llmc_avx2_kernels(void) { return NULL; }
#endif
