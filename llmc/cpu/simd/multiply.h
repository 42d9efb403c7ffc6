// The GEMM's micro-kernel. A tile of c stays in registers while each element of a is broadcast
// against a row of b's panel, so every element of c is summed in the order of k, in any tile.
#ifndef LLMC_CPU_SIMD_MULTIPLY_H
#define LLMC_CPU_SIMD_MULTIPLY_H

#include "llmc/cpu/simd/vector.h"

SIMD_INLINE void store_result(const llmc_block_product *product, int64_t row, int64_t column,
                              int64_t count, vector sums) {
    if (product->addend) {
        sums += load_some(product->addend + row * product->addend_stride + column, count, 0);
    }
    store_some(product->c + row * product->c_stride + column, count, sums);
}

SIMD_RARE void store_edge(const llmc_block_product *product, int64_t row, int64_t column,
                          vector sums) {
    store_result(product, row, column, product->columns - column, sums);
}

// `rows` and `vectors` are constants at every call, so that the loops over them unroll.
SIMD_INLINE void multiply_tile(const llmc_block_product *product, int64_t row, int64_t column,
                               int rows, int vectors) {
    const llmc_block_product block = *product;
    vector sums[TILE_ROWS][TILE_VECTORS];
    SIMD_UNROLL for (int i = 0; i < rows; i++) {
        SIMD_UNROLL for (int j = 0; j < vectors; j++) {
            sums[i][j] = splat(0);
            __builtin_prefetch(block.c + (row + i) * block.c_stride + column + j * LANES, 1);
        }
    }
    const float *a = block.a + row * block.a_row_stride;
    const float *b = block.packed_b + column / PANEL_COLUMNS * PANEL_COLUMNS * block.depth +
                     column % PANEL_COLUMNS;
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < block.depth; k++) {
        SIMD_UNROLL for (int i = 0; i < rows; i++) {
            vector factor = splat(a[i * block.a_row_stride]);
            SIMD_UNROLL for (int j = 0; j < vectors; j++) {
                sums[i][j] = multiply_add(factor, load(b + j * LANES), sums[i][j]);
            }
        }
        a += block.a_depth_stride;
        b += PANEL_COLUMNS;
    }
    SIMD_UNROLL for (int i = 0; i < rows; i++) {
        if (vectors == 1) {
            store_edge(product, row + i, column, sums[i][0]);
            continue;
        }
        SIMD_UNROLL for (int j = 0; j < vectors; j++) {
            store_result(&block, row + i, column + j * LANES, LANES, sums[i][j]);
        }
    }
}

SIMD_INLINE void multiply_strip(const llmc_block_product *product, int64_t row, int rows) {
    int64_t column = 0;
    for (; column + PANEL_COLUMNS <= product->columns; column += PANEL_COLUMNS) {
        multiply_tile(product, row, column, rows, TILE_VECTORS);
    }
    if (TILE_VECTORS > 2 && column + 2 * LANES <= product->columns) {
        multiply_tile(product, row, column, rows, 2);
        column += 2 * LANES;
    }
    for (; column < product->columns; column += LANES) multiply_tile(product, row, column, rows, 1);
}

SIMD_KERNEL void multiply(const llmc_block_product *product) {
    int64_t row = 0;
    for (; row + TILE_ROWS <= product->rows; row += TILE_ROWS) {
        multiply_strip(product, row, TILE_ROWS);
    }
    for (; row + 2 <= product->rows; row += 2) multiply_strip(product, row, 2);
    if (row < product->rows) multiply_strip(product, row, 1);
}

#endif
