// The optimizer. It is given tensors, and knows nothing of the model or of the other ranks.
#ifndef LLMC_OPTIM_OPTIMIZER_H
#define LLMC_OPTIM_OPTIMIZER_H

#include "llmc/llmc.h"

enum { LLMC_MAX_MUON_PARTS = 3 };

static inline const char *llmc_optimizer_name(llmc_optimizer optimizer) {
    return optimizer == LLMC_OPTIMIZER_MUON ? "muon" : "adamw";
}

static inline const char *llmc_recipe_name(llmc_recipe recipe) {
    return recipe == LLMC_RECIPE_FAST ? "fast" : "none";
}

// Such a tensor has no second moment.
static inline bool llmc_uses_muon(llmc_optimizer optimizer, const llmc_tensor_info *info) {
    return optimizer == LLMC_OPTIMIZER_MUON && info->is_matrix && info->layer >= 0;
}

// What one rank updates of a tensor. A block's matrix is whole or has no rows, with ZeRO too; only
// the embeddings and the LM head come as some of their rows.
typedef struct llmc_optimizer_tensor {
    const llmc_tensor_info *info;
    int64_t rows;
    int64_t elements;    // rows * columns, and any zeros up to the next tensor
    int64_t first_index; // among all weights: it keys the stochastic rounding
    void *weight;
    float *gradient;
    float *master; // optional: the weights in fp32, for mixed precision
    float *first_moment, *second_moment;
    float rate, decay; // AdamW's multiples of the update's learning rate and weight decay
    // The rows of the matrices that Muon takes apart, such as q, k and v. All 0: AdamW.
    int64_t muon_rows[LLMC_MAX_MUON_PARTS];
} llmc_optimizer_tensor;

// Fills in the defaults, and refuses values that are out of range.
llmc_status llmc_complete_update(llmc_update *update, llmc_error *error);

// The workspace in which Muon updates `count` matrices of one shape at once.
size_t llmc_muon_workspace(llmc_dtype dtype, int64_t count, int64_t rows, int64_t columns);

// Clips the gradients, whose norm over the whole model is given, and updates weights of `dtype`.
// The context's workspace holds any one of Muon's matrices; a larger one takes fewer launches.
llmc_status llmc_optimizer_step(const llmc_context *context, const llmc_update *update,
                                double gradient_norm, llmc_dtype dtype,
                                const llmc_optimizer_tensor *tensors, int64_t count,
                                llmc_error *error);

#endif
