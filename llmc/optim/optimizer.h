// The optimizer. It is given tensors, and knows nothing of the model or of the other ranks.
#ifndef LLMC_OPTIM_OPTIMIZER_H
#define LLMC_OPTIM_OPTIMIZER_H

#include "llmc/llmc.h"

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
} llmc_optimizer_tensor;

// Fills in the defaults, and refuses values that are out of range.
llmc_status llmc_complete_update(llmc_update *update, llmc_error *error);

// Clips the gradients, whose norm over the whole model is given, and updates weights of `dtype`.
llmc_status llmc_optimizer_step(const llmc_context *context, const llmc_update *update,
                                double gradient_norm, llmc_dtype dtype,
                                const llmc_optimizer_tensor *tensors, int64_t count,
                                llmc_error *error);

#endif
