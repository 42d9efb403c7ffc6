// The parameter table: which tensors a config has, and where each lies in a flat buffer.
//
// Weights, gradients and moments share one layout: the matrices outside the blocks, each block's
// matrices, then all vectors. Weight decay thus covers one range.
#ifndef LLMC_MODEL_TENSORS_H
#define LLMC_MODEL_TENSORS_H

#include "llmc/llmc.h"

enum { LLMC_TENSOR_ROLES = LLMC_TENSOR_MLP_DOWN_BIAS + 1 };

typedef struct llmc_tensor_place {
    int64_t rows, columns; // no columns: the model lacks it
    int64_t offset, layer_stride;
} llmc_tensor_place;

typedef struct llmc_tensor_layout {
    llmc_tensor_place of[LLMC_TENSOR_ROLES];
    int64_t matrix_elements, elements; // alignment gaps included; they hold zeros
} llmc_tensor_layout;

// The head's table, tied or not, gets `head_rows` rows. Each matrix outside the blocks, each
// block's matrices and the vectors are padded to make `pieces` equal, aligned pieces.
llmc_tensor_layout llmc_tensor_layout_of(const llmc_config *config, int64_t head_rows,
                                         int64_t pieces);

static inline int64_t llmc_tensor_offset(const llmc_tensor_layout *layout, llmc_tensor_role role,
                                         int64_t layer) {
    return layout->of[role].offset + layer * layout->of[role].layer_stride;
}

static inline bool llmc_is_gpt2(const llmc_config *config) {
    return config->family == LLMC_FAMILY_GPT2;
}
static inline int64_t llmc_q_width(const llmc_config *config) {
    return config->heads * config->head_size;
}
static inline int64_t llmc_kv_width(const llmc_config *config) {
    return config->kv_heads * config->head_size;
}
static inline int64_t llmc_qkv_width(const llmc_config *config) {
    return llmc_q_width(config) + 2 * llmc_kv_width(config);
}
static inline int64_t llmc_up_width(const llmc_config *config) {
    return llmc_is_gpt2(config) ? config->mlp_width : 2 * config->mlp_width;
}

#endif
