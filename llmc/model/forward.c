// The forward pass. A branch's output is left in the next norm's output buffer, and that norm adds
// it to the residual stream.
#include "llmc/model/layers.h"

static llmc_status linear(llmc_model *model, llmc_tensor_role role, int64_t layer, const void *in,
                          void *out, llmc_error *error) {
    if (model->pass.fp8) {
        llmc_fp8_linear op = llmc_fp8_linear_of(model, role, layer, in, out);
        return model->backend->fp8_forward(&model->layers, &op, error);
    }
    llmc_linear_forward op = llmc_linear_forward_of(model, role, layer, in, out);
    return model->backend->linear_forward(&model->layers, &op, error);
}

// With `residual`, the norm's input is first made as residual + branch.
static llmc_status add_and_norm(llmc_model *model, llmc_norm op, const void *residual,
                                llmc_error *error) {
    if (residual) {
        op.sum = (void *)op.x;
        op.x = residual;
        op.branch = op.out;
    }
    return model->backend->norm_forward(&model->layers, &op, error);
}

// Appends the pass's keys and values to the cache, and points the attention at it.
static llmc_status attend_to_cache(llmc_model *model, int64_t layer, llmc_attention *attention,
                                   llmc_error *error) {
    int64_t kv_width = llmc_kv_width(&model->config), row_width = 2 * kv_width;
    size_t bytes = llmc_dtype_bytes(model->dtype);
    void *cache =
        llmc_element(model->cache, model->dtype, layer * model->options.decode_length * row_width);
    llmc_copy_rows copy = {
        .rows = model->pass.rows,
        .row_bytes = (size_t)row_width * bytes,
        .from_pitch = (size_t)attention->k.token_stride * bytes,
        .to_pitch = (size_t)row_width * bytes,
        .from = attention->k.data,
        .to = llmc_element(cache, model->dtype, model->pass.first_position * row_width),
    };
    attention->k = llmc_heads_in(model, cache, 0, row_width);
    attention->v = llmc_heads_in(model, cache, kv_width, row_width);
    return model->backend->copy_rows(&model->layers, &copy, error);
}

// Everything in a block but the MLP's last matmul, which the backward pass never needs again.
static llmc_status block_forward(llmc_model *model, int64_t layer, const void *residual,
                                 llmc_error *error) {
    const llmc_block *block = &model->blocks[layer];
    LLMC_TRY(add_and_norm(model, llmc_attention_norm_of(model, layer), residual, error));
    LLMC_TRY(
        linear(model, LLMC_TENSOR_QKV_WEIGHT, layer, block->attention_norm, block->qkv, error));
    if (!llmc_is_gpt2(&model->config)) {
        llmc_rope rope = llmc_rope_of(model, layer);
        LLMC_TRY(model->backend->rope_forward(&model->layers, &rope, error));
    }
    llmc_attention attention = llmc_attention_of(model, layer);
    if (model->pass.decoding) LLMC_TRY(attend_to_cache(model, layer, &attention, error));
    LLMC_TRY(model->backend->attention_forward(&model->layers, &attention, error));
    LLMC_TRY(linear(model, LLMC_TENSOR_ATTENTION_OUT_WEIGHT, layer, block->attention,
                    block->mlp_norm, error));

    LLMC_TRY(add_and_norm(model, llmc_mlp_norm_of(model, layer), block->input, error));
    return linear(model, LLMC_TENSOR_MLP_UP_WEIGHT, layer, block->mlp_norm, block->up, error);
}

llmc_status llmc_block_recompute(llmc_model *model, int64_t layer, llmc_error *error) {
    return block_forward(model, layer, NULL, error);
}

static llmc_status embed(llmc_model *model, llmc_error *error) {
    if (llmc_is_split(model, LLMC_TENSOR_TOKEN_EMBEDDING)) {
        return llmc_split_embedding_forward(model, error);
    }
    llmc_embedding embedding = llmc_embedding_of(model);
    return model->backend->embedding_forward(&model->layers, &embedding, error);
}

llmc_status llmc_transformer_forward(llmc_model *model, llmc_error *error) {
    LLMC_TRY(embed(model, error));
    const void *residual = NULL;
    for (int64_t layer = 0; layer < model->config.layers; layer++) {
        const llmc_block *block = &model->blocks[layer], *next = block + 1;
        LLMC_TRY(block_forward(model, layer, residual, error));
        LLMC_TRY(linear(model, LLMC_TENSOR_MLP_DOWN_WEIGHT, layer, block->activated,
                        next->attention_norm, error));
        residual = block->mlp_input;
    }
    return add_and_norm(model, llmc_attention_norm_of(model, model->config.layers), residual,
                        error);
}
