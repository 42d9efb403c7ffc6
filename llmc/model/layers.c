#include "llmc/model/layers.h"

static llmc_activation activation_of(const llmc_model *model) {
    return llmc_is_gpt2(&model->config) ? LLMC_ACTIVATION_GELU : LLMC_ACTIVATION_SWIGLU;
}

// Each weight's bias is the next role.
static llmc_tensor_role bias_role(llmc_tensor_role weight) { return weight + 1; }

static const int32_t *documents_of(const llmc_model *model) {
    return model->pass.has_documents ? model->document_starts : NULL;
}

static llmc_positions positions_of(const llmc_model *model) {
    return (llmc_positions){model->pass.length, model->pass.first_position, documents_of(model)};
}

llmc_embedding llmc_embedding_of(const llmc_model *model) {
    return (llmc_embedding){
        .dtype = model->dtype,
        .rows = model->pass.rows,
        .width = model->config.width,
        .vocabulary = model->config.vocabulary,
        .tokens = model->tokens,
        .positions = positions_of(model),
        .token_table = llmc_weight(model, LLMC_TENSOR_TOKEN_EMBEDDING, 0),
        .position_table = llmc_weight(model, LLMC_TENSOR_POSITION_EMBEDDING, 0),
        .out = model->blocks[0].input,
        .dout = model->dresidual,
        .dtoken_table = llmc_gradient(model, LLMC_TENSOR_TOKEN_EMBEDDING, 0),
        .dposition_table = llmc_gradient(model, LLMC_TENSOR_POSITION_EMBEDDING, 0),
    };
}

static llmc_norm norm_of(const llmc_model *model, llmc_tensor_role role, int64_t layer, void *x,
                         void *out, void *statistics) {
    return (llmc_norm){
        .dtype = model->dtype,
        .layer_norm = llmc_is_gpt2(&model->config),
        .rows = model->pass.rows,
        .width = model->config.width,
        .epsilon = (float)model->config.norm_epsilon,
        .x = x,
        .weight = llmc_weight(model, role, layer),
        .bias = llmc_weight(model, bias_role(role), layer),
        .out = out,
        .statistics = statistics,
        .dweight = llmc_gradient(model, role, layer),
        .dbias = llmc_gradient(model, bias_role(role), layer),
        .accumulate = model->micro_batches > 0,
    };
}

llmc_norm llmc_attention_norm_of(const llmc_model *model, int64_t layer) {
    const llmc_block *block = &model->blocks[layer];
    llmc_tensor_role role = layer == model->config.layers ? LLMC_TENSOR_FINAL_NORM_WEIGHT
                                                          : LLMC_TENSOR_ATTENTION_NORM_WEIGHT;
    return norm_of(model, role, layer, block->input, block->attention_norm,
                   block->attention_statistics);
}

llmc_norm llmc_mlp_norm_of(const llmc_model *model, int64_t layer) {
    const llmc_block *block = &model->blocks[layer];
    return norm_of(model, LLMC_TENSOR_MLP_NORM_WEIGHT, layer, block->mlp_input, block->mlp_norm,
                   block->mlp_statistics);
}

llmc_linear_forward llmc_linear_forward_of(const llmc_model *model, llmc_tensor_role role,
                                           int64_t layer, const void *in, void *out) {
    llmc_linear_forward op = {
        .dtype = model->dtype,
        .rows = model->pass.rows,
        .inputs = model->layout.of[role].columns,
        .outputs = model->layout.of[role].rows,
        .in = in,
        .weight = llmc_weight(model, role, layer),
        .bias = llmc_weight(model, bias_role(role), layer),
        .out = out,
    };
    if (role == LLMC_TENSOR_MLP_UP_WEIGHT) {
        op.activation = activation_of(model);
        op.activated = model->blocks[layer].activated;
    }
    return op;
}

llmc_linear_backward llmc_linear_backward_of(const llmc_model *model, llmc_tensor_role role,
                                             int64_t layer, void *in) {
    llmc_linear_backward op = {
        .dtype = model->dtype,
        .rows = model->pass.rows,
        .inputs = model->layout.of[role].columns,
        .outputs = model->layout.of[role].rows,
        .in = in,
        .weight = llmc_weight(model, role, layer),
        .dweight = llmc_gradient(model, role, layer),
        .dbias = llmc_gradient(model, bias_role(role), layer),
        .accumulate = model->micro_batches > 0,
    };
    if (role == LLMC_TENSOR_MLP_DOWN_WEIGHT) {
        op.activation = activation_of(model);
        op.preactivation = model->blocks[layer].up;
        op.recompute_in = model->options.recompute == 1 || model->options.recompute == 2;
    }
    return op;
}

llmc_fp8_linear llmc_fp8_linear_of(const llmc_model *model, llmc_tensor_role role, int64_t layer,
                                   const void *in, void *out) {
    llmc_fp8_linear op = {
        .rows = model->pass.rows,
        .inputs = model->layout.of[role].columns,
        .outputs = model->layout.of[role].rows,
        .in = in,
        .weight = llmc_weight(model, role, layer),
        .bias = llmc_weight(model, bias_role(role), layer),
        .out = out,
        .dweight = llmc_gradient(model, role, layer),
        .dbias = llmc_gradient(model, bias_role(role), layer),
        .accumulate = model->micro_batches > 0,
    };
    const llmc_block *block = &model->blocks[layer];
    if (role == LLMC_TENSOR_MLP_UP_WEIGHT) {
        op.out = block->up;
        op.after = activation_of(model);
    } else if (role == LLMC_TENSOR_MLP_DOWN_WEIGHT) {
        op.in = block->up;
        op.before = activation_of(model);
        op.kept = model->options.recompute == 0 ? block->activated : NULL;
    }
    return op;
}

llmc_rope llmc_rope_of(const llmc_model *model, int64_t layer) {
    const llmc_config *config = &model->config;
    return (llmc_rope){
        .dtype = model->dtype,
        .rows = model->pass.rows,
        .heads = config->heads,
        .kv_heads = config->kv_heads,
        .head_size = config->head_size,
        .positions = positions_of(model),
        .rotations = model->rotations,
        .q_weight = llmc_weight(model, LLMC_TENSOR_Q_NORM_WEIGHT, layer),
        .k_weight = llmc_weight(model, LLMC_TENSOR_K_NORM_WEIGHT, layer),
        .epsilon = (float)config->norm_epsilon,
        .qkv = model->blocks[layer].qkv,
        .unnormed = model->blocks[layer].unnormed,
        .dq_weight = llmc_gradient(model, LLMC_TENSOR_Q_NORM_WEIGHT, layer),
        .dk_weight = llmc_gradient(model, LLMC_TENSOR_K_NORM_WEIGHT, layer),
        .accumulate = model->micro_batches > 0,
    };
}

llmc_heads llmc_heads_in(const llmc_model *model, void *buffer, int64_t column, int64_t row_width) {
    return (llmc_heads){
        .data = buffer ? llmc_element(buffer, model->dtype, column) : NULL,
        .batch_stride = (model->pass.first_position + model->pass.length) * row_width,
        .token_stride = row_width,
        .head_stride = model->config.head_size,
    };
}

llmc_attention llmc_attention_of(const llmc_model *model, int64_t layer) {
    const llmc_config *config = &model->config;
    const llmc_block *block = &model->blocks[layer];
    int64_t q_width = llmc_q_width(config), qkv_width = llmc_qkv_width(config);
    return (llmc_attention){
        .size = sizeof(llmc_attention),
        .dtype = model->dtype,
        .batch = model->pass.sequences,
        .query_length = model->pass.length,
        .key_length = model->pass.first_position + model->pass.length,
        .heads = config->heads,
        .kv_heads = config->kv_heads,
        .head_size = config->head_size,
        .scale = (float)(1 / sqrt((double)config->head_size)),
        .document_starts = documents_of(model),
        .q = llmc_heads_in(model, block->qkv, 0, qkv_width),
        .k = llmc_heads_in(model, block->qkv, q_width, qkv_width),
        .v = llmc_heads_in(model, block->qkv, q_width + llmc_kv_width(config), qkv_width),
        .out = llmc_heads_in(model, block->attention, 0, q_width),
        .log_sum_exp = block->log_sum_exp,
    };
}
