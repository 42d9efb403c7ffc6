// The backward pass. `dresidual` carries the residual stream's gradient down through the blocks.
#include "llmc/model/layers.h"

static llmc_status linear(llmc_model *model, llmc_tensor_role role, int64_t layer, const void *dout,
                          void *in, void *din, llmc_error *error) {
    if (model->pass.fp8) {
        llmc_fp8_linear op = llmc_fp8_linear_of(model, role, layer, in, NULL);
        op.dout = dout;
        op.din = din;
        return model->backend->fp8_backward(&model->layers, &op, error);
    }
    llmc_linear_backward op = llmc_linear_backward_of(model, role, layer, in);
    op.dout = dout;
    op.din = din;
    return model->backend->linear_backward(&model->layers, &op, error);
}

// From `dwide` back through a branch's first matmul and its norm, into the residual stream.
static llmc_status branch_entry_backward(llmc_model *model, llmc_tensor_role role, int64_t layer,
                                         llmc_norm norm, llmc_error *error) {
    const llmc_backend *backend = model->backend;
    if (model->options.recompute == 2)
        LLMC_TRY(backend->norm_forward(&model->layers, &norm, error));
    LLMC_TRY(linear(model, role, layer, model->dwide, norm.out, model->dnarrow, error));
    norm.dout = model->dnarrow;
    norm.dresidual = norm.dx = model->dresidual;
    return backend->norm_backward(&model->layers, &norm, error);
}

static llmc_status mlp_backward(llmc_model *model, int64_t layer, llmc_error *error) {
    LLMC_TRY(linear(model, LLMC_TENSOR_MLP_DOWN_WEIGHT, layer, model->dresidual,
                    model->blocks[layer].activated, model->dwide, error));
    return branch_entry_backward(model, LLMC_TENSOR_MLP_UP_WEIGHT, layer,
                                 llmc_mlp_norm_of(model, layer), error);
}

static llmc_status attention_backward(llmc_model *model, int64_t layer, llmc_error *error) {
    const llmc_config *config = &model->config;
    LLMC_TRY(linear(model, LLMC_TENSOR_ATTENTION_OUT_WEIGHT, layer, model->dresidual,
                    model->blocks[layer].attention, model->dnarrow, error));

    int64_t q_width = llmc_q_width(config), qkv_width = llmc_qkv_width(config);
    llmc_attention attention = llmc_attention_of(model, layer);
    attention.dout = llmc_heads_in(model, model->dnarrow, 0, q_width);
    attention.dq = llmc_heads_in(model, model->dwide, 0, qkv_width);
    attention.dk = llmc_heads_in(model, model->dwide, q_width, qkv_width);
    attention.dv = llmc_heads_in(model, model->dwide, q_width + llmc_kv_width(config), qkv_width);
    LLMC_TRY(model->backend->attention_backward(&model->layers, &attention, error));

    if (!llmc_is_gpt2(config)) {
        llmc_rope rope = llmc_rope_of(model, layer);
        rope.qkv = model->dwide;
        LLMC_TRY(model->backend->rope_backward(&model->layers, &rope, error));
    }
    return branch_entry_backward(model, LLMC_TENSOR_QKV_WEIGHT, layer,
                                 llmc_attention_norm_of(model, layer), error);
}

static llmc_status zero_gradient(llmc_model *model, llmc_tensor_role role, llmc_error *error) {
    const llmc_tensor_place *place = &model->layout.of[role];
    if (!place->columns) return LLMC_OK;
    return model->backend->set_bytes(&model->layers, llmc_gradient(model, role, 0), 0,
                                     (size_t)(place->rows * place->columns) * sizeof(float), error);
}

static llmc_status embedding_backward(llmc_model *model, llmc_error *error) {
    if (model->micro_batches == 0) { // a tied table already holds the head's gradient
        LLMC_TRY(zero_gradient(model, LLMC_TENSOR_POSITION_EMBEDDING, error));
        if (model->config.untied_head) {
            LLMC_TRY(zero_gradient(model, LLMC_TENSOR_TOKEN_EMBEDDING, error));
        }
    }
    if (llmc_is_split(model, LLMC_TENSOR_TOKEN_EMBEDDING)) {
        return llmc_split_embedding_backward(model, error);
    }
    llmc_embedding embedding = llmc_embedding_of(model);
    return model->backend->embedding_backward(&model->layers, &embedding, error);
}

// This rank's gradient of a segment is complete.
static llmc_status hand_over(llmc_model *model, int64_t segment, llmc_error *error) {
    return model->pass.ends_step ? llmc_start_reducing(model, segment, segment + 1, error)
                                 : LLMC_OK;
}

llmc_status llmc_transformer_backward(llmc_model *model, llmc_error *error) {
    LLMC_TRY(hand_over(model, LLMC_TENSOR_HEAD, error));
    llmc_norm final_norm = llmc_attention_norm_of(model, model->config.layers);
    final_norm.dout = final_norm.dx = model->dresidual;
    LLMC_TRY(model->backend->norm_backward(&model->layers, &final_norm, error));

    for (int64_t layer = model->config.layers - 1; layer >= 0; layer--) {
        if (model->options.recompute == 3) LLMC_TRY(llmc_block_recompute(model, layer, error));
        LLMC_TRY(mlp_backward(model, layer, error));
        LLMC_TRY(attention_backward(model, layer, error));
        LLMC_TRY(hand_over(model, LLMC_FIRST_BLOCK_SEGMENT + layer, error));
    }
    LLMC_TRY(hand_over(model, model->segment_count - 1, error));
    LLMC_TRY(embedding_backward(model, error));
    LLMC_TRY(hand_over(model, LLMC_TENSOR_POSITION_EMBEDDING, error));
    LLMC_TRY(hand_over(model, LLMC_TENSOR_TOKEN_EMBEDDING, error));
    return model->pass.ends_step ? llmc_finish_reducing(model, error) : LLMC_OK;
}
