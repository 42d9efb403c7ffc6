// Decoding one sequence with a cache of its keys and values.
#include "llmc/model/model.h"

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

    model->cached_tokens = position;
    for (int64_t done = 0; done < count; done += model->pass.rows) {
        int64_t rows = llmc_min(model->options.length, count - done);
        LLMC_TRY(llmc_model_upload_tokens(model, tokens + done, rows, error));
        model->pass =
            (llmc_pass){1, rows, rows, .decoding = true, .first_position = position + done};
        LLMC_TRY(llmc_transformer_forward(model, error));
        model->cached_tokens += rows;
    }
    return llmc_head_logits(model, model->pass.rows - 1, 1, model->logits, logits, error);
}
