// How the linear cross-entropy is cut into tiles, which kernels run them, and where its buffers
// lie in the workspace. Plain C: the memory planner and the tests call it with no GPU.
#ifndef LLMC_CUDA_LOSS_PLAN_H
#define LLMC_CUDA_LOSS_PLAN_H

#include "llmc/loss_row.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    LLMC_HEAD_BLOCK = 256,     // tiles are multiples of this, both ways
    LLMC_PORTABLE_BLOCK = 128, // the side of a thread block's part, in the portable matmul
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
    float *loss, *correct; // the second only for the accuracy
    llmc_row_gradient *gradient;
    llmc_row_statistics *statistics; // [chunk rows]
    llmc_row_statistics *gathered;   // [ranks, chunk rows], with shards
} llmc_row_space;

llmc_row_space llmc_row_space_in(llmc_carver *carver, const llmc_loss *loss, int64_t chunk_rows,
                                 llmc_class_range range);

// In the exponent path, a row's terms are exp(u - offset). Once the row is finished, the offset is
// its log-sum-exp, and the gradient of its logits is scale times those terms.
typedef struct __attribute__((aligned(16))) llmc_exponent_row {
    float offset;
    union {
        float safe_offset; // raised from `offset` by a tile that overflows
        float kept_scale;  // in the end: what makes the first sweep's terms a gradient
    };
    float scale;
    float label; // the label's entry; once a kept tile has it, what its rounding there lost
} llmc_exponent_row;

// Label smoothing adds row_weights[i] to the gradient of every logit of row i. That matrix has
// rank one, so these sums carry it through the matmuls. Element [width] of each is the bias's.
typedef struct llmc_smoothing_space {
    float *row_weights; // [the caller's rows]; NULL with no smoothing on the exponent path
    float *weight_sum;  // [width + 1], over this rank's classes
    float *x_sum;       // [width + 1], over the rows, times their weights
} llmc_smoothing_space;

// One pass over all the logits, a tile of chunk_rows x tile_columns at a time. Its first matmul
// makes the tile, and each gradient that it gives takes one more. A short tile comes first.
//
// dweight needs finished rows, so a sweep for the statistics gives it for its last tile alone.
typedef struct llmc_head_sweep {
    bool statistics;  // it finds the rows' losses; otherwise it starts from them
    bool dx, dweight; // the bias's gradient goes with the weight's
    int64_t chunk_rows, tile_columns;
    int64_t columns_done; // the first sweep's last tile, where that has given its dweight

    void *x;    // [chunk_rows, x_pitch]: the chunk's rows, gathered
    void *tile; // [chunk_rows, tile_columns]; Hopper's exponents are in panels of 64 columns
    float *block_sums, *block_moments; // [tile_columns / summed_columns, chunk_rows]
    uint64_t *best;                    // [chunk_rows]: the largest logit and its class, as one key
    float *dx_sums;                    // [chunk_rows, x_pitch], unless the matmul writes dx itself
    float *dweight_sums;               // [dweight_classes, x_pitch], for a 16-bit dweight
    int64_t dweight_classes;           // a tile's, or all where chunks are the outer loop
    uint32_t *live_blocks;             // see llmc_filter_words
    void *scratch;                     // for cuBLASLt and column sums
    size_t scratch_bytes;
} llmc_head_sweep;

enum { LLMC_MAX_SWEEPS = 3 };

typedef struct llmc_head_plan {
    // The first matmul is ours, and takes the exponents. Otherwise cuBLASLt makes logits for the
    // row kernel.
    bool exponent;
    bool hopper; // all the matmuls are ours, from sm90/
    bool filtered;
    llmc_class_range range;
    int64_t rows;            // of the list that can be counted
    llmc_dtype logits_dtype; // in the tile; the gradient replaces them in the inputs' type
    int64_t x_pitch;
    int64_t summed_columns; // in each of block_sums

    llmc_row_space list;
    llmc_exponent_row *exponents; // [rows]
    int32_t *largest_bias;        // its column
    llmc_smoothing_space smoothing;
    llmc_head_sweep sweeps[LLMC_MAX_SWEEPS]; // their buffers share bytes
    int sweep_count;
    size_t sweeps_start, bytes;
} llmc_head_plan;

static inline bool llmc_spans_vocabulary(const llmc_head_plan *plan, const llmc_head_sweep *sweep) {
    return sweep->tile_columns >= plan->range.widest;
}

// Of a rank's `columns`, how many come before a last tile of this width.
static inline int64_t llmc_columns_before(int64_t columns, int64_t last_tile) {
    return llmc_min(columns, llmc_max(0, llmc_round_up(columns, LLMC_HEAD_BLOCK) - last_tile));
}

// A sweep for dweight alone finishes a tile of it before it starts the next.
static inline bool llmc_columns_are_outer(const llmc_head_sweep *sweep) {
    return !sweep->statistics && !sweep->dx;
}

// With a NULL workspace, only the sizes are set. The first sweep's buffers may also lie in rows of
// dweight that only the second one writes.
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
