// Continuing a prompt a token at a time, on the model's cache of keys and values.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "llmc/base/error.h"
#include "llmc/base/random.h"
#include "llmc/llmc.h"
#include "llmc/text/sampler.h"

static llmc_status continue_prompt(llmc_model *model, const llmc_generation *generation,
                                   float *logits, llmc_candidate *candidates, llmc_error *error) {
    llmc_sampling sampling = {generation->temperature, generation->top_k,
                              generation->top_p > 0 ? generation->top_p : 1};
    uint64_t key = llmc_random(generation->seed, LLMC_KEY_SAMPLING);
    int64_t cached = generation->cached_tokens;
    LLMC_TRY(llmc_model_decode(model, generation->prompt + cached,
                               generation->prompt_length - cached, cached, logits, error));
    for (int64_t made = 0;; made++) {
        int32_t token = llmc_sample(&sampling, logits, llmc_model_config(model)->vocabulary,
                                    llmc_random_uniform(key, (uint64_t)made), candidates);
        if (token < 0) return LLMC_FAIL(error, LLMC_ERROR_NUMERIC, "the logits are not finite");
        if (!generation->emit(generation->user, token)) return LLMC_OK;
        if (made + 1 == generation->most_tokens) return LLMC_OK;
        LLMC_TRY(
            llmc_model_decode(model, &token, 1, generation->prompt_length + made, logits, error));
    }
}

static llmc_status check(const llmc_generation *asked, int64_t room, llmc_error *error) {
    LLMC_REQUIRE(asked->prompt && asked->prompt_length > 0, error, "the prompt has no tokens");
    LLMC_REQUIRE(asked->cached_tokens >= 0 && asked->cached_tokens < asked->prompt_length, error,
                 "generation->cached_tokens must be at least 0, and less than prompt_length");
    LLMC_REQUIRE(asked->emit, error, "generation->emit is NULL");
    LLMC_REQUIRE(asked->temperature >= 0 && isfinite(asked->temperature), error,
                 "generation->temperature is %g; it must be finite and at least 0",
                 asked->temperature);
    LLMC_REQUIRE(asked->top_p >= 0 && asked->top_p <= 1, error,
                 "generation->top_p is %g; it must be in [0, 1]", asked->top_p);
    LLMC_REQUIRE(asked->top_k >= 0 && asked->most_tokens >= 0, error,
                 "generation->top_k or most_tokens is negative");
    LLMC_REQUIRE(asked->most_tokens == 0 || asked->most_tokens - 1 <= room - asked->prompt_length,
                 error,
                 "a prompt of %" PRId64 " tokens and %" PRId64
                 " more do not fit the model's decode_length of %" PRId64,
                 asked->prompt_length, asked->most_tokens, room);
    return LLMC_OK;
}

llmc_status llmc_generate(llmc_model *model, const llmc_generation *generation, llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    llmc_generation own;
    LLMC_TRY(LLMC_IMPORT(&own, generation, error));
    LLMC_TRY(check(&own, llmc_model_settings(model)->decode_length, error));
    if (own.most_tokens == 0) return LLMC_OK;
    size_t vocabulary = (size_t)llmc_model_config(model)->vocabulary;
    float *logits = malloc(vocabulary * sizeof *logits);
    llmc_candidate *candidates = malloc(vocabulary * sizeof *candidates);
    llmc_status status = logits && candidates
                             ? continue_prompt(model, &own, logits, candidates, error)
                             : LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of memory");
    free(logits);
    free(candidates);
    return status;
}
