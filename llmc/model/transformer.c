// The transformer, forward and then backward. Each block computes
//
//     x = x + attention(norm(x))
//     x = x + mlp(norm(x))
//
// and each addition is fused into the matmul before it or the norm after it. With sandwich norms,
// each branch is normed again before it is added. Shapes are named in internal.h.
#include "llmc/model/internal.h"

// ---------------------------------------------------------------------------------------------
// The layers: each describes an operation of backend.h, for both directions

// The tensors around a linear layer. The MLP's activation has no kernel of its own: it is fused
// into the matmul before it or the one after it.
typedef struct linear {
    void *in, *out;
    llmc_activation before; // in = before(preactivation)
    void *preactivation;
    llmc_activation after; // activated = after(out)
    void *activated;
    const void *residual;  // added to out; not in FP8
    const llmc_rope *rope; // turns out in place
    const void *dout;
    void *din;
} linear;

static llmc_status linear_forward(llmc_model *model, const llmc_parameter *weight, linear tensors,
                                  llmc_error *error) {
    if (model->pass.fp8) {
        LLMC_TRY(llmc_fp8_forward(model, weight, tensors.out, error));
        if (!tensors.rope) return LLMC_OK;
        return model->backend->rope_forward(&model->context, tensors.rope, error);
    }
    LLMC_TRY(llmc_dequantize(model, weight, error));
    llmc_linear_forward op = {
        .dtype = model->dtype,
        .rows = model->pass.rows,
        .inputs = weight->info.columns,
        .outputs = weight->info.rows,
        .in = tensors.in,
        .weight = llmc_values_of(model, weight),
        .bias = weight->bias->weight,
        .out = tensors.out,
        .activation = tensors.after,
        .activated = tensors.activated,
        .lora = llmc_lora_of(model, weight),
        .residual = tensors.residual,
        .rope = tensors.rope,
    };
    return model->backend->linear_forward(&model->context, &op, error);
}

static llmc_status linear_backward(llmc_model *model, const llmc_parameter *weight, linear tensors,
                                   llmc_error *error) {
    if (model->pass.fp8) return llmc_fp8_backward(model, weight, tensors.dout, tensors.din, error);
    int32_t level = model->options.recompute; // a recomputed block has made `in` again already
    bool lacks_in = level == LLMC_RECOMPUTE_ACTIVATION || level == LLMC_RECOMPUTE_NORMS;
    llmc_lora lora = llmc_lora_of(model, weight);
    LLMC_TRY(llmc_dequantize(model, weight, error));
    llmc_linear_backward op = {
        .dtype = model->dtype,
        .rows = model->pass.rows,
        .inputs = weight->info.columns,
        .outputs = weight->info.rows,
        .dout = tensors.dout,
        .in = tensors.in,
        .weight = llmc_values_of(model, weight),
        .activation = tensors.before,
        .preactivation = tensors.preactivation,
        .recompute_in = tensors.before && lacks_in && (weight->gradient || lora.da), // its readers
        .din = tensors.din,
        .dweight = weight->gradient,
        .dbias = weight->bias->gradient,
        .accumulate = model->micro_batches > 0,
        .lora = lora,
    };
    return model->backend->linear_backward(&model->context, &op, error);
}

static llmc_norm norm_of(const llmc_model *model, const llmc_parameter *weight,
                         const llmc_norm_buffers *buffers) {
    llmc_norm op = {
        .dtype = model->dtype,
        .layer_norm = llmc_family_of(&model->config)->layer_norm,
        .rows = model->pass.rows,
        .width = model->config.width,
        .epsilon = (float)model->config.norm_epsilon,
        .x = buffers->input,
        .weight = weight->weight,
        .weight_offset = llmc_family_of(&model->config)->norm_offset,
        .bias = weight->bias->weight,
        .out = buffers->out,
        .statistics = buffers->statistics,
        .dweight = weight->gradient,
        .dbias = weight->bias->gradient,
        .accumulate = model->micro_batches > 0,
    };
    if (model->pass.fp8) llmc_fp8_join_norm(model, weight, &op);
    return op;
}

// buffers->out = norm(buffers->input)
static llmc_status norm_forward(llmc_model *model, const llmc_parameter *weight,
                                const llmc_norm_buffers *buffers, llmc_error *error) {
    llmc_norm op = norm_of(model, weight, buffers);
    return model->backend->norm_forward(&model->context, &op, error);
}

// The same, after buffers->input = residual + branch.
static llmc_status add_and_norm(llmc_model *model, const llmc_parameter *weight,
                                const void *residual, const void *branch,
                                const llmc_norm_buffers *buffers, llmc_error *error) {
    llmc_norm op = norm_of(model, weight, buffers);
    op.x = residual;
    op.branch = branch;
    op.sum = branch ? buffers->input : NULL;
    return model->backend->norm_forward(&model->context, &op, error);
}

// Adds to dresidual the gradient that comes through the norm from `dout`.
static llmc_status norm_backward(llmc_model *model, const llmc_parameter *weight,
                                 const llmc_norm_buffers *buffers, const void *dout,
                                 llmc_error *error) {
    llmc_norm op = norm_of(model, weight, buffers);
    op.dout = dout;
    op.dresidual = op.dx = model->dresidual;
    return model->backend->norm_backward(&model->context, &op, error);
}

// Where a branch joins the residual stream: norm->input = residual + branch, which is then normed.
typedef struct junction {
    const void *residual;
    const llmc_parameter *norm_weight;
    const llmc_norm_buffers *norm;
} junction;

// A branch ends in a linear layer, and then in its sandwich norm if it has one.
static llmc_status end_branch(llmc_model *model, const llmc_parameter *weight, linear tensors,
                              const llmc_parameter *norm_weight, const llmc_branch_buffers *kept,
                              junction next, llmc_error *error) {
    if (!kept->unnormed && !model->pass.fp8) { // the matmul can do the addition
        tensors.residual = next.residual;
        tensors.out = next.norm->input;
        LLMC_TRY(linear_forward(model, weight, tensors, error));
        return norm_forward(model, next.norm_weight, next.norm, error);
    }
    // Only the next norm reads the branch, so it borrows that norm's output buffer.
    void *branch = next.norm->out;
    tensors.out = kept->unnormed ? kept->unnormed : branch;
    LLMC_TRY(linear_forward(model, weight, tensors, error));
    llmc_norm_buffers sandwich = {kept->unnormed, branch, kept->statistics};
    if (kept->unnormed) LLMC_TRY(norm_forward(model, norm_weight, &sandwich, error));
    return add_and_norm(model, next.norm_weight, next.residual, branch, next.norm, error);
}

// The gradient between the two goes through `dunnormed`, (B, T, C).
static llmc_status end_branch_backward(llmc_model *model, const llmc_parameter *weight,
                                       linear tensors, const llmc_parameter *norm_weight,
                                       const llmc_branch_buffers *kept, void *dunnormed,
                                       llmc_error *error) {
    if (kept->unnormed) {
        llmc_norm_buffers buffers = {.input = kept->unnormed, .statistics = kept->statistics};
        llmc_norm norm = norm_of(model, norm_weight, &buffers);
        norm.dout = tensors.dout;
        tensors.dout = norm.dx = dunnormed;
        LLMC_TRY(model->backend->norm_backward(&model->context, &norm, error));
    }
    return linear_backward(model, weight, tensors, error);
}

// In place, on qkv or on its gradient.
static llmc_rope rope_of(const llmc_model *model, int64_t layer, void *qkv) {
    const llmc_config *config = &model->config;
    const llmc_parameter *q_norm = llmc_parameters_of(model, layer)[LLMC_TENSOR_Q_NORM_WEIGHT];
    const llmc_parameter *k_norm = llmc_parameters_of(model, layer)[LLMC_TENSOR_K_NORM_WEIGHT];
    return (llmc_rope){
        .dtype = model->dtype,
        .rows = model->pass.rows,
        .heads = config->heads,
        .kv_heads = config->kv_heads,
        .head_size = config->head_size,
        .positions = llmc_positions_of(model),
        .rotations = llmc_rotations_of(model, layer),
        .q_weight = q_norm->weight,
        .k_weight = k_norm->weight,
        .weight_offset = llmc_family_of(config)->norm_offset,
        .epsilon = (float)config->norm_epsilon,
        .qkv = qkv,
        .unnormed = model->blocks[layer].unnormed_qk,
        .dq_weight = q_norm->gradient,
        .dk_weight = k_norm->gradient,
        .accumulate = model->micro_batches > 0,
    };
}

// The heads that start at `column` of a buffer with `row_width` elements for each token.
static llmc_heads heads_in(const llmc_model *model, void *buffer, int64_t column,
                           int64_t row_width) {
    return (llmc_heads){
        .data = buffer ? llmc_element(buffer, model->dtype, column) : NULL,
        .batch_stride = (model->pass.first_position + model->pass.length) * row_width,
        .token_stride = row_width,
        .head_stride = model->config.head_size,
    };
}

static llmc_attention attention_of(const llmc_model *model, int64_t layer) {
    const llmc_config *config = &model->config;
    const llmc_block *block = &model->blocks[layer];
    int64_t Q = llmc_q_width(config), KV = llmc_kv_width(config), QKV = llmc_qkv_width(config);
    return (llmc_attention){
        .size = sizeof(llmc_attention),
        .dtype = model->dtype,
        .batch = model->pass.sequences,
        .query_length = model->pass.length,
        .key_length = model->pass.first_position + model->pass.length,
        .heads = config->heads,
        .kv_heads = config->kv_heads,
        .head_size = config->head_size,
        .scale = (float)(1 / sqrt((double)llmc_query_scalar(config))),
        .window = llmc_window_of(config, layer),
        .document_starts = llmc_positions_of(model).document_starts,
        .q = heads_in(model, block->qkv, 0, QKV),
        .k = heads_in(model, block->qkv, Q, QKV),
        .v = heads_in(model, block->qkv, Q + KV, QKV),
        .out = heads_in(model, block->attention, 0, Q),
        .log_sum_exp = block->log_sum_exp,
        .forward_only = model->options.inference_only,
    };
}

// Appends the pass's keys and values to the layer's KV cache, and points the attention at it.
static llmc_status use_kv_cache(llmc_model *model, int64_t layer, llmc_attention *attention,
                                llmc_error *error) {
    int64_t KV = llmc_kv_width(&model->config), capacity = model->options.decode_length;
    size_t bytes = llmc_dtype_bytes(model->dtype);
    void *cache = llmc_element(model->kv_cache, model->dtype, layer * capacity * 2 * KV);
    llmc_copy_rows append = {
        .rows = model->pass.rows,
        .row_bytes = (size_t)(2 * KV) * bytes,
        .from_pitch = (size_t)attention->k.token_stride * bytes,
        .to_pitch = (size_t)(2 * KV) * bytes,
        .from = attention->k.data,
        .to = llmc_element(cache, model->dtype, model->pass.first_position * 2 * KV),
    };
    attention->k = heads_in(model, cache, 0, 2 * KV);
    attention->v = heads_in(model, cache, KV, 2 * KV);
    return model->backend->copy_rows(&model->context, &append, error);
}

size_t llmc_transformer_workspace(const llmc_model *model, const llmc_device_info *target) {
    const llmc_sizing *sizing = llmc_sizing_for(target);
    llmc_layer_shape shape = {.dtype = model->dtype,
                              .rows = model->pass.rows,
                              .width = llmc_max(model->config.width, model->config.lora_rank),
                              .head_size = model->config.head_size};
    int64_t bytes = (int64_t)sizing->layers(target, &shape);
    for (int64_t layer = 0; layer < model->config.layers; layer++) { // their windows may differ
        llmc_attention attention = attention_of(model, layer);
        attention.key_length = llmc_max(attention.key_length, model->options.decode_length);
        bytes = llmc_max(bytes, (int64_t)sizing->attention(target, &attention));
    }
    if (model->options.precision == LLMC_PRECISION_FP8)
        bytes = llmc_max(bytes, (int64_t)llmc_fp8_workspace(model, target));
    return (size_t)bytes;
}

// ---------------------------------------------------------------------------------------------
// Forward

static const llmc_parameter *attention_norm_weight(const llmc_model *model, int64_t layer) {
    return llmc_parameters_of(model, layer)[LLMC_TENSOR_ATTENTION_NORM_WEIGHT];
}

static const llmc_parameter *final_norm_weight(const llmc_model *model) {
    return llmc_parameters_of(model, -1)[LLMC_TENSOR_FINAL_NORM_WEIGHT];
}

// A block is followed by the next one's first norm, or by the final norm.
static junction after_block(const llmc_model *model, int64_t layer) {
    const void *residual = model->blocks[layer].mlp_norm.input;
    if (layer == model->config.layers - 1)
        return (junction){residual, final_norm_weight(model), &model->final_norm};
    return (junction){residual, attention_norm_weight(model, layer + 1),
                      &model->blocks[layer + 1].attention_norm};
}

// From the output of the block's first norm to that of the norm after the block. A block that is
// `recomputed` stops once it has made what its backward pass needs.
static llmc_status block_forward(llmc_model *model, int64_t layer, bool recomputed,
                                 llmc_error *error) {
    const llmc_family_traits *family = llmc_family_of(&model->config);
    const llmc_parameter **w = llmc_parameters_of(model, layer);
    const llmc_block *block = &model->blocks[layer];

    // (B, T, C) -> (B, T, NH + 2 NKV, HS). RoPE then turns q and k, after their norm if any.
    llmc_rope rope = rope_of(model, layer, block->qkv);
    linear qkv = {.in = block->attention_norm.out,
                  .out = block->qkv,
                  .rope = llmc_has_rope(&model->config, layer) ? &rope : NULL};
    LLMC_TRY(linear_forward(model, w[LLMC_TENSOR_QKV_WEIGHT], qkv, error));

    // (B, T, NH + 2 NKV, HS) -> (B, T, NH, HS). The causal masked softmax is inside this kernel,
    // and the (B, NH, T, T) scores are never stored.
    llmc_attention attention = attention_of(model, layer);
    if (model->pass.decoding) LLMC_TRY(use_kv_cache(model, layer, &attention, error));
    LLMC_TRY(model->backend->attention_forward(&model->context, &attention, error));

    // (B, T, NH, HS) -> (B, T, C), added to the residual stream, and normed
    linear projection = {.in = block->attention};
    junction middle = {block->attention_norm.input, w[LLMC_TENSOR_MLP_NORM_WEIGHT],
                       &block->mlp_norm};
    LLMC_TRY(end_branch(model, w[LLMC_TENSOR_ATTENTION_OUT_WEIGHT], projection,
                        w[LLMC_TENSOR_ATTENTION_OUT_NORM_WEIGHT], &block->attention_out, middle,
                        error));

    // (B, T, C) -> (B, T, F), or 2F with a gate; then the activation -> (B, T, F)
    linear up = {.in = block->mlp_norm.out,
                 .out = block->up,
                 .after = family->activation,
                 .activated = block->activated};
    LLMC_TRY(linear_forward(model, w[LLMC_TENSOR_MLP_UP_WEIGHT], up, error));

    // (B, T, F) -> (B, T, C), likewise
    linear down = {
        .in = block->activated, .before = family->activation, .preactivation = block->up};
    if (!recomputed) {
        return end_branch(model, w[LLMC_TENSOR_MLP_DOWN_WEIGHT], down,
                          w[LLMC_TENSOR_MLP_OUT_NORM_WEIGHT], &block->mlp_out,
                          after_block(model, layer), error);
    }
    // Only a sandwich norm's gradient needs the MLP's output.
    down.out = block->mlp_out.unnormed;
    if (!down.out) return LLMC_OK;
    LLMC_TRY(linear_forward(model, w[LLMC_TENSOR_MLP_DOWN_WEIGHT], down, error));
    llmc_norm_buffers sandwich = {down.out, model->dhidden, block->mlp_out.statistics};
    return norm_forward(model, w[LLMC_TENSOR_MLP_OUT_NORM_WEIGHT], &sandwich, error);
}

llmc_status llmc_transformer_forward(llmc_model *model, llmc_error *error) {
    // (B, T) -> (B, T, C)
    const llmc_norm_buffers *first = &model->blocks[0].attention_norm;
    LLMC_TRY(llmc_embed_forward(model, first->input, error));
    void *adapted = model->config.lora_targets & LLMC_LORA_EMBEDDING ? first->out : NULL;
    if (adapted) LLMC_TRY(llmc_embedding_lora_forward(model, adapted, error));
    LLMC_TRY(
        add_and_norm(model, attention_norm_weight(model, 0), first->input, adapted, first, error));

    for (int64_t layer = 0; layer < model->config.layers; layer++)
        LLMC_TRY(block_forward(model, layer, false, error));
    return LLMC_OK;
}

// ---------------------------------------------------------------------------------------------
// Backward. `dresidual` carries the residual stream's gradient down through the blocks, and each
// layer also makes its own weight's gradient, unless that is frozen, and its adapter's.

static llmc_status mlp_backward(llmc_model *model, int64_t layer, llmc_error *error) {
    llmc_activation activation = llmc_family_of(&model->config)->activation;
    const llmc_parameter **w = llmc_parameters_of(model, layer);
    const llmc_block *block = &model->blocks[layer];
    void *dup = model->dprojected, *dnormed = model->dhidden;

    // (B, T, C) -> (B, T, F); then through the activation -> (B, T, F), or 2F with a gate
    linear down = {.in = block->activated,
                   .before = activation,
                   .preactivation = block->up,
                   .dout = model->dresidual,
                   .din = dup};
    LLMC_TRY(end_branch_backward(model, w[LLMC_TENSOR_MLP_DOWN_WEIGHT], down,
                                 w[LLMC_TENSOR_MLP_OUT_NORM_WEIGHT], &block->mlp_out,
                                 model->dhidden, error));

    // (B, T, F), or 2F -> (B, T, C)
    if (model->options.recompute == LLMC_RECOMPUTE_NORMS) {
        LLMC_TRY(norm_forward(model, w[LLMC_TENSOR_MLP_NORM_WEIGHT], &block->mlp_norm, error));
    }
    linear up = {.in = block->mlp_norm.out,
                 .out = block->up,
                 .after = activation,
                 .dout = dup,
                 .din = dnormed};
    LLMC_TRY(linear_backward(model, w[LLMC_TENSOR_MLP_UP_WEIGHT], up, error));

    // (B, T, C), added to dresidual
    return norm_backward(model, w[LLMC_TENSOR_MLP_NORM_WEIGHT], &block->mlp_norm, dnormed, error);
}

static llmc_status attention_backward(llmc_model *model, int64_t layer, llmc_error *error) {
    const llmc_config *config = &model->config;
    int64_t Q = llmc_q_width(config), KV = llmc_kv_width(config), QKV = llmc_qkv_width(config);
    const llmc_parameter **w = llmc_parameters_of(model, layer);
    const llmc_block *block = &model->blocks[layer];
    void *dattention = model->dhidden, *dqkv = model->dprojected, *dnormed = model->dhidden;

    // (B, T, C) -> (B, T, NH, HS)
    linear projection = {.in = block->attention, .dout = model->dresidual, .din = dattention};
    LLMC_TRY(end_branch_backward(model, w[LLMC_TENSOR_ATTENTION_OUT_WEIGHT], projection,
                                 w[LLMC_TENSOR_ATTENTION_OUT_NORM_WEIGHT], &block->attention_out,
                                 model->dprojected, error));

    // (B, T, NH, HS) -> (B, T, NH + 2 NKV, HS). The softmax is made again from log_sum_exp.
    llmc_attention attention = attention_of(model, layer);
    attention.dout = heads_in(model, dattention, 0, Q);
    attention.dq = heads_in(model, dqkv, 0, QKV);
    attention.dk = heads_in(model, dqkv, Q, QKV);
    attention.dv = heads_in(model, dqkv, Q + KV, QKV);

    // RoPE then turns dq and dk back, in place
    const llmc_backend *backend = model->backend;
    llmc_rope rope = rope_of(model, layer, dqkv);
    bool has_rope = llmc_has_rope(config, layer);
    if (has_rope && backend->attention_rope_backward) {
        LLMC_TRY(backend->attention_rope_backward(&model->context, &attention, &rope, error));
    } else {
        LLMC_TRY(backend->attention_backward(&model->context, &attention, error));
        if (has_rope) LLMC_TRY(backend->rope_backward(&model->context, &rope, error));
    }

    // (B, T, NH + 2 NKV, HS) -> (B, T, C)
    const llmc_parameter *norm_weight = w[LLMC_TENSOR_ATTENTION_NORM_WEIGHT];
    if (model->options.recompute >= LLMC_RECOMPUTE_NORMS) { // the MLP's norm has overwritten it
        LLMC_TRY(norm_forward(model, norm_weight, &block->attention_norm, error));
    }
    linear qkv = {.in = block->attention_norm.out, .dout = dqkv, .din = dnormed};
    LLMC_TRY(linear_backward(model, w[LLMC_TENSOR_QKV_WEIGHT], qkv, error));

    // (B, T, C), added to dresidual
    return norm_backward(model, norm_weight, &block->attention_norm, dnormed, error);
}

// On many ranks, each gradient is reduced as soon as it is made, beside the rest of the pass.
llmc_status llmc_transformer_backward(llmc_model *model, llmc_error *error) {
    LLMC_TRY(llmc_start_reducing(model, LLMC_STAGE_HEAD, error));

    // (B, T, C), in place: the LM head left its input's gradient in dresidual
    llmc_norm final_norm = norm_of(model, final_norm_weight(model), &model->final_norm);
    final_norm.dout = final_norm.dx = model->dresidual;
    LLMC_TRY(model->backend->norm_backward(&model->context, &final_norm, error));

    for (int64_t layer = model->config.layers - 1; layer >= model->frozen_blocks; layer--) {
        if (model->options.recompute == LLMC_RECOMPUTE_BLOCKS) { // only its input was kept
            const llmc_norm_buffers *norm = &model->blocks[layer].attention_norm;
            LLMC_TRY(norm_forward(model, attention_norm_weight(model, layer), norm, error));
            LLMC_TRY(block_forward(model, layer, true, error));
        }
        LLMC_TRY(mlp_backward(model, layer, error));
        LLMC_TRY(attention_backward(model, layer, error));
        LLMC_TRY(llmc_start_reducing(model, layer, error));
    }
    LLMC_TRY(llmc_start_reducing(model, LLMC_STAGE_VECTORS, error));

    // (B, T, C) -> the tokens' and the positions' rows
    LLMC_TRY(llmc_embed_backward(model, model->dresidual, error));
    if (model->config.lora_targets & LLMC_LORA_EMBEDDING) {
        LLMC_TRY(llmc_embedding_lora_backward(model, model->dresidual, error));
    }
    LLMC_TRY(llmc_start_reducing(model, LLMC_STAGE_EMBEDDINGS, error));
    return llmc_finish_reducing(model, error);
}
