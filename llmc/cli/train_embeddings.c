// Finds the tokens that a base model never learned, such as the chat tokens of Llama 3's. Their
// embedding rows are zeros, so each RMSNorm multiplies their gradient by 1/sqrt(epsilon), and it
// overflows at any learning rate.
#include <math.h>
#include <stdlib.h>

#include "llmc/cli/train_job.h"

// Weight decay leaves a row that was never used near 1e-20; a trained one has values near 1e-2.
#define NEGLIGIBLE 1e-10f

typedef struct row_scan {
    bool *is_trained; // [vocabulary]
    int64_t width;
} row_scan;

static llmc_status mark_trained_rows(void *user, const float *values, int64_t first, int64_t count,
                                     llmc_error *error) {
    (void)error;
    const row_scan *scan = user;
    for (int64_t i = 0; i < count; i++) {
        if (fabsf(values[i]) > NEGLIGIBLE) scan->is_trained[(first + i) / scan->width] = true;
    }
    return LLMC_OK;
}

// Or -1. Padding, which no counted target follows, gets no gradient.
static int32_t find_untrained(const llmc_batch *batch, const bool *is_trained) {
    for (int64_t sequence = 0; sequence < batch->sequences; sequence++) {
        int64_t first = sequence * batch->length, end = first + batch->length;
        while (end > first && batch->targets[end - 1] == LLMC_IGNORE_INDEX) end--;
        for (int64_t at = first; at < end; at++) {
            if (!is_trained[batch->tokens[at]]) return batch->tokens[at];
        }
    }
    return -1;
}

static llmc_status check_batches(llmc_train_job *job, const bool *is_trained, llmc_error *error) {
    for (int64_t micro = 0; micro < job->budget.micro_batches; micro++) {
        llmc_batch batch;
        LLMC_TRY(llmc_job_next_batch(job, micro, &batch, error));
        int32_t token = find_untrained(&batch, is_trained);
        if (token < 0) continue;
        const llmc_tokenizer *tokenizer = job->inputs.bundle.tokenizer;
        char text[64] = "";
        size_t length;
        if (tokenizer) llmc_detokenize(tokenizer, &token, 1, text, sizeof text, &length, NULL);
        return LLMC_FAIL(
            error, LLMC_ERROR_NUMERIC,
            "the gradient of step %lld overflowed, because its data holds token %d%s%s, "
            "whose embedding row is untrained (all zeros). No learning rate helps: "
            "start from a model that knows the token, such as the instruct one; leave "
            "the token out; or set such rows to the mean of the others",
            (long long)job->state.step + 1, (int)token, *text ? " " : "", text);
    }
    return LLMC_OK;
}

llmc_status llmc_job_check_embeddings(llmc_train_job *job, llmc_error *error) {
    const llmc_config *config = &job->budget.config;
    // With position embeddings, a row of zeros does not make the block's input zero.
    if (llmc_tensor_find(config, LLMC_TENSOR_POSITION_EMBEDDING, -1) >= 0) return LLMC_OK;
    row_scan scan = {calloc((size_t)config->vocabulary, sizeof(bool)), config->width};
    if (!scan.is_trained) return LLMC_NO_MEMORY(error);
    llmc_status status =
        llmc_stream_tensor(llmc_model_weights(job->inputs.model),
                           llmc_tensor_find(config, LLMC_TENSOR_TOKEN_EMBEDDING, -1), 0,
                           config->vocabulary * config->width, mark_trained_rows, &scan, error);
    if (status == LLMC_OK) status = check_batches(job, scan.is_trained, error);
    free(scan.is_trained);
    return llmc_job_agree(job, status, error);
}
