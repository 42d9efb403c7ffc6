// The arguments of a layer's operations for the pass, but for the gradients that flow between them.
#ifndef LLMC_MODEL_LAYERS_H
#define LLMC_MODEL_LAYERS_H

#include "llmc/model/model.h"

llmc_embedding llmc_embedding_of(const llmc_model *model);
// Both normalize the residual stream as it is kept. Layer `layers` gives the final norm.
llmc_norm llmc_attention_norm_of(const llmc_model *model, int64_t layer);
llmc_norm llmc_mlp_norm_of(const llmc_model *model, int64_t layer);
llmc_rope llmc_rope_of(const llmc_model *model, int64_t layer);
llmc_attention llmc_attention_of(const llmc_model *model, int64_t layer);

// The MLP's activation goes with its first matmul forward, and with its second backward.
llmc_linear_forward llmc_linear_forward_of(const llmc_model *model, llmc_tensor_role role,
                                           int64_t layer, const void *in, void *out);
llmc_linear_backward llmc_linear_backward_of(const llmc_model *model, llmc_tensor_role role,
                                             int64_t layer, void *in);
// In FP8 it goes the other way round, into the cast before the next product.
llmc_fp8_linear llmc_fp8_linear_of(const llmc_model *model, llmc_tensor_role role, int64_t layer,
                                   const void *in, void *out);

// The heads that start at `column` of a buffer with `row_width` elements for each token.
llmc_heads llmc_heads_in(const llmc_model *model, void *buffer, int64_t column, int64_t row_width);

#endif
