// Checks a batch on the host, so that no kernel meets an index out of range, and uploads it.
#include "llmc/model/model.h"

static llmc_status check_id(const llmc_model *model, const char *kind, const int32_t *ids,
                            int64_t at, llmc_error *error) {
    if (ids[at] >= 0 && ids[at] < model->config.vocabulary) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s %lld is id %d, outside the vocabulary of %lld",
                     kind, (long long)at, (int)ids[at], (long long)model->config.vocabulary);
}

llmc_status llmc_model_upload_tokens(llmc_model *model, const int32_t *tokens, int64_t count,
                                     llmc_error *error) {
    for (int64_t i = 0; i < count; i++) LLMC_TRY(check_id(model, "token", tokens, i, error));
    if (model->bounds) llmc_keep_tokens(model, tokens, count);
    return model->backend->upload(&model->layers, model->tokens, tokens,
                                  (size_t)count * sizeof *tokens, error);
}

static llmc_status count_targets(const llmc_model *model, const int32_t *targets, llmc_pass *pass,
                                 llmc_error *error) {
    for (int64_t i = 0; i < pass->rows; i++) {
        if (targets[i] == LLMC_IGNORE_INDEX) continue;
        LLMC_TRY(check_id(model, "target", targets, i, error));
        pass->counted++;
    }
    return LLMC_OK;
}

llmc_status llmc_model_upload_labels(llmc_model *model, const int32_t *targets, int64_t count,
                                     llmc_error *error) {
    for (int64_t i = 0; i < count; i++) model->host_labels[i] = targets[i];
    return model->backend->upload(&model->layers, model->labels, model->host_labels,
                                  (size_t)count * sizeof *model->host_labels, error);
}

static llmc_status upload_documents(llmc_model *model, const int32_t *starts, llmc_pass *pass,
                                    llmc_error *error) {
    for (int64_t i = 0; i < pass->rows; i++) {
        int64_t at = i % pass->length;
        LLMC_REQUIRE(starts[i] == at || (at > 0 && starts[i] == starts[i - 1]), error,
                     "document_starts[%lld] is %d: neither the token's own index in its sequence, "
                     "nor the start of the token before",
                     (long long)i, (int)starts[i]);
        pass->has_documents |= starts[i] != 0;
    }
    return model->backend->upload(&model->layers, model->document_starts, starts,
                                  (size_t)pass->rows * sizeof *starts, error);
}

llmc_status llmc_model_take_batch(llmc_model *model, const llmc_batch *batch, llmc_error *error) {
    LLMC_TRY(llmc_check_between_passes(model, error));
    llmc_batch own;
    LLMC_TRY(LLMC_IMPORT(&own, batch, error));
    LLMC_REQUIRE(own.tokens && own.targets, error, "the batch needs tokens and targets");
    const llmc_model_options *options = &model->options;
    LLMC_REQUIRE(own.length > 0 && own.length <= options->length && own.sequences > 0 &&
                     own.sequences <= options->batch * options->length / own.length,
                 error, "a batch of %lld x %lld tokens does not fit a model made for %lld x %lld",
                 (long long)own.sequences, (long long)own.length, (long long)options->batch,
                 (long long)options->length);

    llmc_pass pass = {own.sequences, own.length, .rows = own.sequences * own.length,
                      .ends_step = own.ends_step && model->group};
    LLMC_TRY(llmc_model_upload_tokens(model, own.tokens, pass.rows, error));
    LLMC_TRY(count_targets(model, own.targets, &pass, error));
    if (own.document_starts) LLMC_TRY(upload_documents(model, own.document_starts, &pass, error));
    model->pass = pass;
    model->cached_tokens = 0;
    if (model->bounds) return llmc_exchange_batches(model, own.targets, error);
    return llmc_model_upload_labels(model, own.targets, pass.rows, error);
}
