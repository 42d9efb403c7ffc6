// How the linear cross-entropy is cut into tiles, which kernels run them, and where its buffers
// lie in the workspace. Plain C: the memory planner and the tests call it with no GPU.
#ifndef LLMC_CUDA_LOSS_PLAN_H
#define LLMC_CUDA_LOSS_PLAN_H

#include "llmc/loss_row.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    LLMC_HEAD_BLOCK = 256,  // tiles are multiples of this, both ways
    LLMC_FILTER_BLOCK = 64, // gradient filtering keeps or skips runs of this many rows or columns
};

// What the first kernel learns from the labels.
typedef struct llmc_row_totals {
    int32_t counted;
    int32_t invalid;    // a label is out of range
    int32_t overflowed; // the exponent path must redo the tile
    llmc_row_shares shares;
    float gradient_scale;     // keeps fp16 gradients of logits in range; otherwise 1
    float unscale, zero, one; // cuBLASLt's alpha and betas
} llmc_row_totals;

// The rows are listed with the counted ones first, and these arrays follow the list's order.
typedef struct llmc_row_space {
    llmc_row_totals *totals;
    int32_t *source; // the row's index in the caller's tensors
    int32_t *label;
    float *loss, *correct;
    llmc_row_gradient *gradient;
    llmc_row_statistics *statistics; // [chunk rows]
    llmc_row_statistics *gathered;   // [ranks, chunk rows], with shards
} llmc_row_space;

llmc_row_space llmc_row_space_in(llmc_carver *carver, const llmc_loss *loss, int64_t chunk_rows,
                                 llmc_class_range range);

// In the exponent path, a row of the tile holds scale * exp(u - offset).
typedef struct __attribute__((aligned(16))) llmc_exponent_row {
    float offset;
    float safe_offset; // raised from `offset` by a tile that overflows
    float scale;
    float label; // the label's entry; once a kept tile has it, what its rounding there lost
} llmc_exponent_row;

typedef enum llmc_head_path {
    LLMC_PATH_CUBLAS,   // cuBLASLt matmuls around the row kernel
    LLMC_PATH_HOPPER,   // our matmuls, which skip ignored rows unaided, around the row kernel
    LLMC_PATH_EXPONENT, // our matmuls, with the exponent in the first one's epilogue
} llmc_head_path;

// For a 16-bit dweight, which is summed in fp32 elsewhere and then rounded.
typedef enum llmc_dweight_sum {
    LLMC_DWEIGHT_DIRECT,  // it is fp32, or not wanted
    LLMC_DWEIGHT_WHOLE,   // all of it in the workspace
    LLMC_DWEIGHT_BY_TILE, // a tile at a time: with several chunks, in a second sweep
} llmc_dweight_sum;

typedef struct llmc_head_plan {
    llmc_head_path path;
    llmc_dweight_sum dweight_sum;
    llmc_class_range range;
    bool gradients, filtered, second_sweep;
    int64_t rows; // of the list that can be counted
    int64_t chunk_rows, tile_columns;
    bool keeps_tile;         // the tile spans the vocabulary, and passes from loss to gradient
    llmc_dtype logits_dtype; // in the tile; the gradient replaces them in the inputs' type
    int64_t x_pitch;
    int64_t summed_columns; // that one exponent launch covers

    llmc_row_space list;
    llmc_exponent_row *exponents; // [rows]
    void *x;                      // [chunk_rows, x_pitch]: the chunk's rows, gathered
    void *tile;                   // [chunk_rows, tile_columns]; exponents in panels of 64 columns
    float *block_sums;            // [summed_columns / LLMC_HEAD_BLOCK, chunk_rows]
    float *dx;                    // [chunk_rows, x_pitch], unless the matmul writes dx itself
    float *dweight;               // [tile_columns or vocabulary, x_pitch]
    uint32_t *live_blocks;        // see llmc_filter_words
    void *scratch;                // for cuBLASLt and the bias gradient
    size_t scratch_bytes, bytes;
} llmc_head_plan;

// With a NULL workspace, only the sizes are set.
llmc_head_plan llmc_head_plan_of(const llmc_device_info *info, const llmc_linear_logits *logits,
                                 const llmc_loss *loss, void *workspace);

// Filtering keeps a bit for each run of a matmul's inner dimension, for each block of its rows:
// first the words for dx, then those for dweight.
LLMC_INLINE int64_t llmc_filter_words(int64_t inner) {
    return llmc_ceil_div(inner, 32 * LLMC_FILTER_BLOCK);
}
LLMC_INLINE int64_t llmc_filter_size(int64_t rows, int64_t inner) {
    return llmc_ceil_div(rows, LLMC_HEAD_BLOCK) * llmc_filter_words(inner);
}

#ifdef __cplusplus
}
#endif
#endif
