// The kernels for any processor, in whatever instructions the compiler assumes by default.
#include "llmc/cpu/kernels.h"

#define SIMD_NAME "plain"
#define SIMD_TARGET
#define SIMD_MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#define SIMD_LOW_HALVES 0, 4, 1, 5
#define SIMD_HIGH_HALVES 2, 6, 3, 7
enum { LANES = 4, TILE_ROWS = 6, TILE_VECTORS = 2 };
#include "llmc/cpu/simd/table.h"

const llmc_cpu_kernels *llmc_plain_kernels(void) { return &table; }
