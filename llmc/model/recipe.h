// The `fast` recipe for pretraining: what it chooses for a run, and for each tensor.
#ifndef LLMC_MODEL_RECIPE_H
#define LLMC_MODEL_RECIPE_H

#include "llmc/llmc.h"
#include "llmc/optim/schedule.h"

// Each of these has a flag, which wins over it.
typedef struct llmc_recipe_settings {
    llmc_schedule schedule; // its rate is that of the blocks' matrices
    int64_t length_warmup;  // in tokens
    double weight_decay, beta1, beta2, muon_momentum, gradient_clip;
} llmc_recipe_settings;

llmc_recipe_settings llmc_fast_settings(const llmc_config *config, int64_t steps,
                                        int64_t step_tokens);

typedef double llmc_weight_formula(const llmc_config *config, int64_t row, int64_t column);

typedef struct llmc_tensor_recipe {
    float mean, deviation;        // of the initial weights
    float rate, decay;            // multiples of the update's learning rate and weight decay
    llmc_weight_formula *formula; // optional: gives the initial weights, in place of random ones
} llmc_tensor_recipe;

// With no recipe, this is the family's usual initialization, and one rate for all.
llmc_tensor_recipe llmc_recipe_of(const llmc_config *config, const llmc_model_options *options,
                                  const llmc_tensor_info *info);

#endif
