// A block of b is packed to stay in the second-level cache while strips of a pass over it.
// Threads take separate parts of c and pack for themselves, so they never wait for each other.
#include "llmc/cpu/gemm.h"

enum {
    BLOCK_DEPTH = 256, // fixes the order of the sums: changing it changes results' last bits
    BLOCK_COLUMNS = 128,
    BLOCK_ROWS = 48,
    LARGEST_TASK_ROWS = 16 * BLOCK_ROWS,
    SMALLEST_TASK_ROWS = 24,
    WHOLE_TILES_ROWS = 12, // a multiple of every micro-kernel's rows
    TASKS_PER_THREAD = 3,
    PARALLEL_MULTIPLICATIONS = 1 << 19,
};

// Rows of fp32 are read where they lie; anything else is copied.
static void provide_a(const llmc_cpu_kernels *kernels, llmc_matrix a, llmc_block_product *block,
                      float *copy) {
    block->a = copy;
    if (a.transposed) {
        kernels->widen(a, block->depth, block->rows, copy, BLOCK_ROWS);
        block->a_row_stride = 1, block->a_depth_stride = BLOCK_ROWS;
    } else if (a.dtype != LLMC_F32) {
        kernels->widen(a, block->rows, block->depth, copy, BLOCK_DEPTH);
        block->a_row_stride = BLOCK_DEPTH, block->a_depth_stride = 1;
    } else {
        block->a = a.data;
        block->a_row_stride = a.stride, block->a_depth_stride = 1;
    }
}

// Rows [first_row, end_row) of the block of c's columns that starts at `column`.
static void multiply_part(const llmc_cpu_kernels *kernels, const llmc_gemm *gemm, int64_t first_row,
                          int64_t end_row, int64_t column) {
    _Alignas(64) float packed_b[BLOCK_DEPTH * BLOCK_COLUMNS];
    _Alignas(64) float copy_of_a[BLOCK_ROWS * BLOCK_DEPTH];
    float bias[BLOCK_COLUMNS];
    llmc_block_product block = {.columns = llmc_min(BLOCK_COLUMNS, gemm->columns - column),
                                .packed_b = packed_b,
                                .c_stride = gemm->c_stride};
    if (gemm->bias) {
        llmc_dtype dtype = gemm->b.dtype;
        llmc_widen(kernels, llmc_element(gemm->bias, dtype, column), dtype, block.columns, bias);
    }
    // A depth of 0 still takes one turn, to write c.
    for (int64_t k = 0; k == 0 || k < gemm->depth; k += BLOCK_DEPTH) {
        block.depth = llmc_min(BLOCK_DEPTH, gemm->depth - k);
        kernels->pack(llmc_matrix_from(gemm->b, k, column), block.depth, block.columns, packed_b);
        bool adds_to_c = k > 0 || gemm->accumulate;
        for (int64_t row = first_row; row < end_row; row += BLOCK_ROWS) {
            block.rows = llmc_min(BLOCK_ROWS, end_row - row);
            block.c = gemm->c + row * gemm->c_stride + column;
            block.addend = adds_to_c ? block.c : gemm->bias ? bias : NULL;
            block.addend_stride = adds_to_c ? gemm->c_stride : 0;
            provide_a(kernels, llmc_matrix_from(gemm->a, row, k), &block, copy_of_a);
            kernels->multiply(&block);
        }
    }
}

void llmc_gemm_serial(const llmc_cpu_kernels *kernels, const llmc_gemm *gemm) {
    for (int64_t column = 0; column < gemm->columns; column += BLOCK_COLUMNS) {
        multiply_part(kernels, gemm, 0, gemm->rows, column);
    }
}

// Tall tasks pack b least often, so rows are split only as far as the cache and the threads need.
static int64_t task_rows(const llmc_gemm *gemm, int64_t column_blocks) {
    int64_t threads = llmc_cpu_threads(), parts = llmc_ceil_div(gemm->rows, LARGEST_TASK_ROWS);
    while (parts * column_blocks < TASKS_PER_THREAD * threads &&
           parts * column_blocks % threads != 0) {
        parts++;
    }
    int64_t rows = llmc_round_up(llmc_ceil_div(gemm->rows, parts), WHOLE_TILES_ROWS);
    return llmc_max(rows, SMALLEST_TASK_ROWS);
}

void llmc_gemm_parallel(const llmc_cpu_kernels *kernels, const llmc_gemm *gemm) {
    if (gemm->rows == 0 || gemm->columns == 0) return;
    if (gemm->depth <= PARALLEL_MULTIPLICATIONS / (gemm->rows * gemm->columns)) {
        llmc_gemm_serial(kernels, gemm);
        return;
    }
    int64_t column_blocks = llmc_ceil_div(gemm->columns, BLOCK_COLUMNS);
    int64_t rows = task_rows(gemm, column_blocks);
    int64_t tasks = llmc_ceil_div(gemm->rows, rows) * column_blocks;
#pragma omp parallel for schedule(dynamic)
    for (int64_t task = 0; task < tasks; task++) {
        int64_t row = task / column_blocks * rows, column = task % column_blocks * BLOCK_COLUMNS;
        multiply_part(kernels, gemm, row, llmc_min(row + rows, gemm->rows), column);
    }
}
