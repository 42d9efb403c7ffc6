// The kernels for AVX-512: a GEMM tile of 6 x 64 takes 24 of the 32 registers.
#include "llmc/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define SIMD_NAME "avx512"
#define SIMD_TARGET __attribute__((target("avx512f,avx512dq")))
#define SIMD_MULTIPLY_ADD _mm512_fmadd_ps
#define SIMD_LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define SIMD_HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
enum { LANES = 16, TILE_ROWS = 6, TILE_VECTORS = 4 };
#include "llmc/cpu/simd/table.h"

const llmc_cpu_kernels *llmc_avx512_kernels(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? &table : NULL;
}
#else
const llmc_cpu_kernels *llmc_avx512_kernels(void) { return NULL; }
#endif
