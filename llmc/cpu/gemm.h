// Matrix products in fp32, from operands of any dtype.
#ifndef LLMC_CPU_GEMM_H
#define LLMC_CPU_GEMM_H

#include "llmc/cpu/cpu.h"

// c = a * b, plus either c or a bias. An element's bits depend on its row of a and its column of b
// alone, so a part of a product equals that part of the whole.
typedef struct llmc_gemm {
    int64_t rows, columns, depth;
    llmc_matrix a; // [rows, depth]
    llmc_matrix b; // [depth, columns]
    float *c;      // [rows, columns]
    int64_t c_stride;
    bool accumulate;
    const void *bias; // [columns] in b's dtype, optional
} llmc_gemm;

static inline llmc_matrix llmc_rows_of(const void *data, llmc_dtype dtype, int64_t stride) {
    return (llmc_matrix){data, stride, dtype, false};
}

static inline llmc_matrix llmc_transposed(llmc_matrix matrix) {
    matrix.transposed = !matrix.transposed;
    return matrix;
}

// The part that starts at element (row, column).
static inline llmc_matrix llmc_matrix_from(llmc_matrix matrix, int64_t row, int64_t column) {
    int64_t index = matrix.transposed ? column * matrix.stride + row : row * matrix.stride + column;
    matrix.data = llmc_element(matrix.data, matrix.dtype, index);
    return matrix;
}

void llmc_gemm_serial(const llmc_cpu_kernels *kernels, const llmc_gemm *gemm);
void llmc_gemm_parallel(const llmc_cpu_kernels *kernels, const llmc_gemm *gemm);

#endif
