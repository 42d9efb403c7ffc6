// The kernels for 64-bit Arm: a GEMM tile of 4 x 16 takes 16 of the 32 registers. With 6 rows,
// compilers spill.
#include "llmc/cpu/kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define SIMD_NAME "neon"
#define SIMD_TARGET
#define SIMD_MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#define SIMD_LOW_HALVES 0, 4, 1, 5
#define SIMD_HIGH_HALVES 2, 6, 3, 7
enum { LANES = 4, TILE_ROWS = 4, TILE_VECTORS = 4 };
#include "llmc/cpu/simd/table.h"

const llmc_cpu_kernels *llmc_neon_kernels(void) { return &table; }
#else
const llmc_cpu_kernels *llmc_neon_kernels(void) { return NULL; }
#endif
