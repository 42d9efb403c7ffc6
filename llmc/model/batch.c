// Checks a batch on the host, so that no kernel meets an index out of range, and uploads it.
#include "llmc/model/internal.h"

size_t llmc_rank_batch_bytes(const llmc_model *model) {
    const llmc_rank_batch *batch = NULL;
    return sizeof *batch +
           (size_t)(model->options.batch * model->options.length) * sizeof *batch->at;
}

llmc_rank_batch *llmc_batch_of_rank(const llmc_model *model, int32_t rank) {
    size_t index = model->vocab_parallel.bounds ? (size_t)rank : 0;
    return (void *)((char *)model->host_batches + index * llmc_rank_batch_bytes(model));
}

// The GPU is idle meanwhile, so the first loop has no branch, and vectorizes.
static llmc_status check_ids(const llmc_model *model, const int32_t *ids, int64_t count,
                             bool are_targets, llmc_error *error) {
    uint32_t vocabulary = (uint32_t)model->config.vocabulary, any_outside = 0;
    int32_t also_valid = are_targets ? LLMC_IGNORE_INDEX : 0;
    for (int64_t i = 0; i < count; i++)
        any_outside |= ((uint32_t)ids[i] >= vocabulary) & (ids[i] != also_valid);
    if (!any_outside) return LLMC_OK;
    int64_t at = 0;
    while ((uint32_t)ids[at] < vocabulary || ids[at] == also_valid) at++;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s %lld is id %d, outside the vocabulary of %lld",
                     are_targets ? "target" : "token", (long long)at, (int)ids[at],
                     (long long)model->config.vocabulary);
}

llmc_status llmc_take_tokens(llmc_model *model, const int32_t *tokens, int64_t count,
                             llmc_error *error) {
    LLMC_TRY(check_ids(model, tokens, count, false, error));
    llmc_rank_batch *kept = llmc_batch_of_rank(model, model->rank);
    kept->rows = count;
    for (int64_t i = 0; model->vocab_parallel.bounds && i < count; i++)
        kept->at[i].token = tokens[i];
    return model->backend->upload(&model->context, model->tokens, tokens,
                                  (size_t)count * sizeof *tokens, error);
}

static llmc_status keep_targets(const llmc_model *model, const llmc_batch *batch,
                                llmc_rank_batch *kept, llmc_error *error) {
    const int32_t *targets = batch->targets;
    int64_t rows = kept->rows, counted = 0;
    LLMC_TRY(check_ids(model, targets, rows, true, error));
    for (int64_t i = 0; i < rows; i++) {
        kept->at[i].target = targets[i];
        counted += targets[i] != LLMC_IGNORE_INDEX;
    }
    kept->counted = counted;
    kept->is_weighted = batch->token_weights != NULL;
    for (int64_t i = 0; kept->is_weighted && i < rows; i++) {
        kept->at[i].weight = targets[i] == LLMC_IGNORE_INDEX ? 0 : batch->token_weights[i];
        if (!isfinite(kept->at[i].weight)) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA, "token_weights[%lld] is %g; it must be finite",
                             (long long)i, kept->at[i].weight);
        }
    }
    return LLMC_OK;
}

llmc_status llmc_upload_targets(llmc_model *model, const llmc_rank_batch *batch,
                                llmc_error *error) {
    int64_t *labels = model->host_staging;
    for (int64_t i = 0, rows = batch->rows; i < rows; i++) labels[i] = batch->at[i].target;
    LLMC_TRY(model->backend->upload(&model->context, model->labels, labels,
                                    (size_t)batch->rows * sizeof *labels, error));
    if (!batch->is_weighted) return LLMC_OK;
    float *weights = model->host_staging;
    for (int64_t i = 0; i < batch->rows; i++) weights[i] = batch->at[i].weight;
    return model->backend->upload(&model->context, model->token_weights, weights,
                                  (size_t)batch->rows * sizeof *weights, error);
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
    return model->backend->upload(&model->context, model->document_starts, starts,
                                  (size_t)pass->rows * sizeof *starts, error);
}

llmc_status llmc_take_batch(llmc_model *model, const llmc_batch *batch, llmc_error *error) {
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

    llmc_pass pass = {.sequences = own.sequences,
                      .length = own.length,
                      .rows = own.sequences * own.length,
                      .ends_step = own.ends_step && model->group};
    llmc_rank_batch *kept = llmc_batch_of_rank(model, model->rank);
    LLMC_TRY(llmc_take_tokens(model, own.tokens, pass.rows, error));
    LLMC_TRY(keep_targets(model, &own, kept, error));
    pass.counted = kept->counted;
    if (own.document_starts) LLMC_TRY(upload_documents(model, own.document_starts, &pass, error));
    model->pass = pass;
    model->cached_tokens = 0;
    if (!model->vocab_parallel.bounds) return llmc_upload_targets(model, kept, error);
    return llmc_group_all_gather(model->group, model->host_batches, llmc_rank_batch_bytes(model),
                                 error);
}

llmc_status llmc_exchange_rows(llmc_model *model, llmc_collective_kind kind, int32_t root,
                               const void *rows, llmc_dtype dtype, llmc_error *error) {
    llmc_collective op = {.kind = kind,
                          .data = (void *)rows,
                          .count = llmc_batch_of_rank(model, root)->rows * model->config.width,
                          .element_bytes = llmc_dtype_bytes(dtype),
                          .root = root};
    return llmc_group_run(model->group, op, model->context.stream, error);
}
