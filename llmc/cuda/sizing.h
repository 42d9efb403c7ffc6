// Layouts of the CUDA back end's workspaces, in plain C. The losses' are in loss/plan.h.
#ifndef LLMC_CUDA_SIZING_H
#define LLMC_CUDA_SIZING_H

#include "llmc/backend.h"
#include "llmc/base/common.h"

// What cuBLASLt wants on Hopper. Between matmuls, kernels keep partial sums in the same bytes.
#define LLMC_MATMUL_WORKSPACE (32 * LLMC_MIB)

enum { LLMC_RUN_PIECE = 64 };

// The embedding's backward pass sorts the rows by the table row that they add to.
typedef struct llmc_sort_space {
    int32_t *keys[2], *rows[2];
    void *temporary;
    size_t temporary_bytes;
    float *later_pieces;
} llmc_sort_space;

static inline llmc_sort_space llmc_sort_space_in(llmc_carver *carver, int64_t rows, int64_t width) {
    llmc_sort_space space;
    for (int i = 0; i < 2; i++) {
        space.keys[i] = (int32_t *)llmc_carve(carver, rows, sizeof(int32_t));
        space.rows[i] = (int32_t *)llmc_carve(carver, rows, sizeof(int32_t));
    }
    space.temporary_bytes = 4 * LLMC_MIB + 4 * (size_t)rows;
    space.temporary = llmc_carve(carver, (int64_t)space.temporary_bytes, 1);
    space.later_pieces =
        (float *)llmc_carve(carver, llmc_ceil_div(rows, LLMC_RUN_PIECE) * width, sizeof(float));
    return space;
}

enum { LLMC_CAST_TILE = 128, LLMC_CAST_NOTES = 4096, LLMC_FP8_WARP_ROWS = 16 };

// A cast's workspace, and the start of an FP8 linear layer's.
typedef struct llmc_cast_space {
    void *notes;        // see fp8/cast.cuh
    float *column_sums; // [tiles of rows, columns]
} llmc_cast_space;

static inline llmc_cast_space llmc_cast_space_in(llmc_carver *carver, int64_t rows,
                                                 int64_t columns) {
    llmc_cast_space space;
    space.notes = llmc_carve(carver, LLMC_CAST_NOTES, 4);
    space.column_sums =
        (float *)llmc_carve(carver, llmc_ceil_div(rows, LLMC_CAST_TILE) * columns, sizeof(float));
    return space;
}

// Hopper's epilogues take a bias, or its gradient, together with GELU but not with a gate.
static inline bool llmc_fp8_folds(const llmc_device_info *info, llmc_activation activation,
                                  bool has_bias) {
    return info->hopper_kernels && !(llmc_is_gated(activation) && has_bias);
}

typedef struct llmc_fp8_space {
    void *matmul; // first, so that the context's workspace serves cuBLASLt as it is
    llmc_cast_space cast;
    uint8_t *weight;
    // Hopper makes only the narrower one, and so has them in the same bytes.
    uint8_t *in_transposed, *dout_transposed;
    // With `before`: din in bf16 on its way to a cast, or each warp's column sums from an epilogue.
    void *din;
} llmc_fp8_space;

static inline llmc_fp8_space llmc_fp8_space_in(llmc_carver *carver, const llmc_device_info *info,
                                               const llmc_fp8_linear *op) {
    int64_t rows = llmc_round_up(op->rows, 16), inputs = op->inputs, outputs = op->outputs;
    int64_t dpreactivation = (llmc_is_gated(op->before) ? 2 : 1) * inputs;
    llmc_fp8_space space;
    space.matmul = llmc_carve(carver, LLMC_MATMUL_WORKSPACE, 1);
    space.cast = llmc_cast_space_in(carver, rows, llmc_max(dpreactivation, outputs));
    space.weight = (uint8_t *)llmc_carve(carver, outputs * inputs, 1);
    if (info->hopper_kernels) {
        bool folds = llmc_fp8_folds(info, op->before, op->dpreactivation_sums);
        int64_t din_rows = folds ? llmc_round_up(rows, 256) / LLMC_FP8_WARP_ROWS : rows;
        space.in_transposed = (uint8_t *)llmc_carve(carver, rows * llmc_min(inputs, outputs), 1);
        space.dout_transposed = space.in_transposed;
        space.din = llmc_carve(carver, op->before ? din_rows * inputs : 0, folds ? 4 : 2);
    } else { // din is made once the transposes have served
        space.din = space.in_transposed = (uint8_t *)llmc_carve(carver, rows * inputs, 1);
        space.dout_transposed =
            (uint8_t *)llmc_carve(carver, rows * llmc_max(op->before ? inputs : 0, outputs), 1);
    }
    return space;
}

// The blocks of 64 queries that see the first key, in all the heads that share it.
static inline int64_t llmc_attention_steps(const llmc_attention *attention) {
    return llmc_ceil_div(attention->query_length, 64) * (attention->heads / attention->kv_heads);
}

// Whether Hopper's backward pass may be one kernel, which needs an fp32 dq in the workspace. With
// narrower heads or less work for each tile, it gains nothing or too little for that memory. This
// looks only at what a planner knows, and never turns false as the lengths grow.
static inline bool llmc_attention_may_fuse(const llmc_device_info *info,
                                           const llmc_attention *attention) {
    if (!info->hopper_kernels || attention->dtype == LLMC_F32 || attention->forward_only)
        return false;
    return attention->head_size > 64 && attention->head_size <= 128 &&
           attention->query_length > 1024 && llmc_attention_steps(attention) >= 64;
}

// Hopper's attention. The portable kernels use the start of row_terms alone.
typedef struct llmc_attention_space {
    // [batch, heads, blocks of 64 queries, 2, 64]: log-sum-exp in base 2, and the sum of dout * out
    float *row_terms;
    uint32_t *visible_keys; // [batch, blocks of 128 keys, 4]: the key mask, as each lane needs it
    int32_t *query_ends;    // [batch, keys]: the first query that no longer sees the key
    uint32_t *tiles_taken;  // [2]: a counter for each launch
    // For the fused backward pass, by [batch, heads, blocks of 64 queries]:
    float *dq_sums;     // [64 * 128], in the order of a warpgroup's registers
    uint32_t *dq_turns; // the tile of keys that adds to them next
} llmc_attention_space;

static inline llmc_attention_space llmc_attention_space_in(llmc_carver *carver,
                                                           const llmc_device_info *info,
                                                           const llmc_attention *attention) {
    int64_t batch = attention->batch, keys = attention->key_length;
    int64_t blocks = batch * attention->heads * llmc_ceil_div(attention->query_length, 64);
    int64_t dq_blocks = llmc_attention_may_fuse(info, attention) ? blocks : 0;
    llmc_attention_space space;
    space.row_terms = (float *)llmc_carve(carver, blocks * 2 * 64, sizeof(float));
    space.visible_keys = (uint32_t *)llmc_carve(carver, batch * llmc_ceil_div(keys, 128), 16);
    space.query_ends = (int32_t *)llmc_carve(carver, batch * keys, sizeof(int32_t));
    space.tiles_taken = (uint32_t *)llmc_carve(carver, 2, sizeof(uint32_t));
    space.dq_sums = (float *)llmc_carve(carver, dq_blocks * 64 * 128, sizeof(float));
    space.dq_turns = (uint32_t *)llmc_carve(carver, dq_blocks, sizeof(uint32_t));
    return space;
}

#endif
