// The forward pass alone: scoring a batch, decoding with a KV cache, and reading the activations.
#include "llmc/model/internal.h"

llmc_status llmc_model_evaluate(llmc_model *model, const llmc_batch *batch, llmc_score *score,
                                float *token_losses, llmc_error *error) {
    LLMC_TRY(LLMC_CHECK_SIZE(score, error));
    LLMC_TRY(llmc_take_batch(model, batch, error));
    LLMC_TRY(llmc_transformer_forward(model, error));
    LLMC_TRY(llmc_head_score(model, error));

    llmc_totals *totals = model->totals;
    llmc_score own = {.size = sizeof own, .counted_tokens = model->pass.counted};
    llmc_sum sum = {
        .count = model->pass.rows, .values = model->losses, .out = &totals->evaluated_loss};
    LLMC_TRY(model->backend->sum(&model->context, &sum, error));
    LLMC_TRY(
        model->backend->download(&model->context, &own.loss_sum, sum.out, sizeof(double), error));
    if (score) *score = own;
    if (!token_losses) return LLMC_OK;
    return llmc_model_download(model, model->losses, LLMC_F32, sum.count, token_losses, error);
}

llmc_status llmc_model_decode(llmc_model *model, const int32_t *tokens, int64_t count,
                              int64_t position, float *logits, llmc_error *error) {
    LLMC_REQUIRE(model && tokens && logits, error, "model, tokens or logits is NULL");
    LLMC_TRY(llmc_check_between_passes(model, error));
    LLMC_REQUIRE(position >= 0 && position <= model->cached_tokens, error,
                 "position is %lld, but the cache holds %lld tokens", (long long)position,
                 (long long)model->cached_tokens);
    LLMC_REQUIRE(count > 0 && count <= model->options.decode_length - position, error,
                 "%lld tokens from position %lld do not fit the decode_length of %lld",
                 (long long)count, (long long)position, (long long)model->options.decode_length);

    // A long prompt is prefilled in chunks that fit the activations.
    model->cached_tokens = position;
    for (int64_t done = 0; done < count; done += model->pass.rows) {
        int64_t rows = llmc_min(model->options.length, count - done);
        LLMC_TRY(llmc_take_tokens(model, tokens + done, rows, error));
        model->pass = (llmc_pass){.sequences = 1,
                                  .length = rows,
                                  .rows = rows,
                                  .decoding = true,
                                  .first_position = position + done};
        LLMC_TRY(llmc_transformer_forward(model, error));
        model->cached_tokens += rows;
    }
    return llmc_head_logits(model, model->pass.rows - 1, 1, model->logits, logits, error);
}

int64_t llmc_probe_width(const llmc_config *config, llmc_probe probe) {
    switch (probe) {
    case LLMC_PROBE_QKV: return llmc_qkv_width(config);
    case LLMC_PROBE_ATTENTION: return llmc_q_width(config);
    case LLMC_PROBE_MLP_UP: return llmc_up_width(config);
    case LLMC_PROBE_MLP_ACTIVATED: return config->mlp_width;
    case LLMC_PROBE_LOGITS: return config->vocabulary;
    default: return config->width;
    }
}

static llmc_status read_logits(llmc_model *model, int64_t first_row, int64_t rows, float *values,
                               llmc_error *error) {
    LLMC_REQUIRE(!model->vocab_parallel.bounds, error,
                 "no rank of a vocabulary-parallel model has a batch's logits");
    void *staging;
    size_t bytes = (size_t)(rows * model->config.vocabulary) * sizeof(float);
    LLMC_TRY(model->backend->allocate(model->context.device, bytes, &staging, error));
    llmc_status status = llmc_head_logits(model, first_row, rows, staging, values, error);
    model->backend->free(model->context.device, staging);
    return status;
}

static const void *buffer_of(const llmc_model *model, llmc_probe probe, int64_t layer) {
    if (probe == LLMC_PROBE_FINAL_NORM) return model->final_norm.out;
    if (probe == LLMC_PROBE_BLOCK_INPUT && layer == model->config.layers) {
        return model->final_norm.input;
    }
    if (layer < 0 || layer >= model->config.layers) return NULL;
    const llmc_block *block = &model->blocks[layer];
    switch (probe) {
    case LLMC_PROBE_BLOCK_INPUT: return block->attention_norm.input;
    case LLMC_PROBE_ATTENTION_NORM: return block->attention_norm.out;
    case LLMC_PROBE_QKV: return block->qkv;
    case LLMC_PROBE_ATTENTION: return block->attention;
    case LLMC_PROBE_MLP_INPUT: return block->mlp_norm.input;
    case LLMC_PROBE_MLP_NORM: return block->mlp_norm.out;
    case LLMC_PROBE_MLP_UP: return block->up;
    default: return block->activated;
    }
}

llmc_status llmc_model_read_activations(llmc_model *model, llmc_probe probe, int64_t layer,
                                        int64_t first_row, int64_t rows, float *values,
                                        llmc_error *error) {
    LLMC_REQUIRE(model && values, error, "model or values is NULL");
    LLMC_REQUIRE((unsigned)probe <= LLMC_PROBE_LOGITS, error, "unknown probe %d", (int)probe);
    LLMC_REQUIRE(first_row >= 0 && rows > 0 && rows <= model->pass.rows - first_row, error,
                 "%lld rows from row %lld on are out of range: the last batch has %lld",
                 (long long)rows, (long long)first_row, (long long)model->pass.rows);
    if (probe == LLMC_PROBE_LOGITS) return read_logits(model, first_row, rows, values, error);

    const llmc_model_options *options = &model->options;
    bool is_kept = probe == LLMC_PROBE_BLOCK_INPUT || options->recompute == LLMC_RECOMPUTE_NOTHING;
    LLMC_REQUIRE(probe == LLMC_PROBE_FINAL_NORM || (is_kept && !options->inference_only), error,
                 "this activation is not kept: make the model with recompute 0, and without "
                 "inference_only");
    const void *buffer = buffer_of(model, probe, layer);
    LLMC_REQUIRE(buffer, error, "there is no layer %lld", (long long)layer);
    if (model->pass.fp8 && llmc_fp8_holds(probe))
        return llmc_fp8_read(model, probe, layer, (llmc_rows){first_row, rows}, values, error);
    int64_t width = llmc_probe_width(&model->config, probe);
    return llmc_model_download(model, llmc_element(buffer, model->dtype, first_row * width),
                               model->dtype, rows * width, values, error);
}
