// The arguments that a layer's forward and backward operations have in common, for the pass.
#ifndef LLMC_MODEL_LAYERS_H
#define LLMC_MODEL_LAYERS_H

#include "llmc/model/model.h"

llmc_embedding llmc_embedding_of(const llmc_model *model);
// Both normalize the residual stream as it is kept. Layer `layers` gives the final norm.
llmc_norm llmc_attention_norm_of(const llmc_model *model, int64_t layer);
llmc_norm llmc_mlp_norm_of(const llmc_model *model, int64_t layer);
llmc_rope llmc_rope_of(const llmc_model *model, int64_t layer);
llmc_attention llmc_attention_of(const llmc_model *model, int64_t layer);

// With the MLP's activation between its two matmuls.
llmc_fp8_linear llmc_fp8_linear_of(const llmc_model *model, llmc_tensor_role role, int64_t layer,
                                   const void *in, void *out);

// The heads that start at `column` of a buffer with `row_width` elements for each token.
llmc_heads llmc_heads_in(const llmc_model *model, void *buffer, int64_t column, int64_t row_width);

static inline llmc_activation llmc_activation_of(const llmc_model *model) {
    return llmc_is_gpt2(&model->config) ? LLMC_ACTIVATION_GELU : LLMC_ACTIVATION_SWIGLU;
}

// Each weight's bias is the next role.
static inline llmc_tensor_role llmc_bias_role(llmc_tensor_role weight) { return weight + 1; }

#endif
