// Continuing a prompt a token at a time, on the model's cache of keys and values.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "llmc/base/error.h"
#include "llmc/base/random.h"
#include "llmc/llmc.h"
#include "llmc/text/sampler.h"

// Each array is [vocabulary].
typedef struct scratch {
    float *logits;
    llmc_candidate *candidates;
    bool *is_seen; // in the prompt, or since
} scratch;

static void penalize_repeats(const scratch *s, int64_t vocabulary, float penalty) {
    for (int64_t id = 0; id < vocabulary; id++) {
        float logit = s->logits[id];
        if (s->is_seen[id]) s->logits[id] = logit < 0 ? logit * penalty : logit / penalty;
    }
}

static llmc_status continue_prompt(llmc_model *model, const llmc_generation *generation,
                                   const scratch *s, llmc_error *error) {
    const int64_t vocabulary = llmc_model_config(model)->vocabulary;
    const float penalty = (float)generation->repetition_penalty;
    llmc_sampling sampling = {generation->temperature, generation->top_k,
                              generation->top_p > 0 ? generation->top_p : 1, generation->min_p};
    uint64_t key = llmc_random(generation->seed, LLMC_KEY_SAMPLING);
    int64_t cached = generation->cached_tokens;
    LLMC_TRY(llmc_model_decode(model, generation->prompt + cached,
                               generation->prompt_length - cached, cached, s->logits, error));
    for (int64_t i = 0; i < generation->prompt_length; i++) {
        int32_t token = generation->prompt[i];
        if (token >= 0 && token < vocabulary) s->is_seen[token] = true; // cached ones are unchecked
    }
    for (int64_t made = 0;; made++) {
        if (penalty > 0) penalize_repeats(s, vocabulary, penalty);
        int32_t token = llmc_sample(&sampling, s->logits, vocabulary,
                                    llmc_random_uniform(key, (uint64_t)made), s->candidates);
        if (token < 0) return LLMC_FAIL(error, LLMC_ERROR_NUMERIC, "the logits are not finite");
        if (!generation->emit(generation->user, token)) return LLMC_OK;
        if (made + 1 == generation->most_tokens) return LLMC_OK;
        s->is_seen[token] = true;
        LLMC_TRY(llmc_model_decode(model, &token, 1, generation->prompt_length + made, s->logits,
                                   error));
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
    LLMC_REQUIRE(asked->repetition_penalty >= 0 && isfinite(asked->repetition_penalty), error,
                 "generation->repetition_penalty is %g; it must be finite and at least 0",
                 asked->repetition_penalty);
    LLMC_REQUIRE(asked->top_p >= 0 && asked->top_p <= 1, error,
                 "generation->top_p is %g; it must be in [0, 1]", asked->top_p);
    LLMC_REQUIRE(asked->min_p >= 0 && asked->min_p <= 1, error,
                 "generation->min_p is %g; it must be in [0, 1]", asked->min_p);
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
    scratch s = {.logits = malloc(vocabulary * sizeof *s.logits),
                 .candidates = malloc(vocabulary * sizeof *s.candidates),
                 .is_seen = calloc(vocabulary, sizeof *s.is_seen)};
    llmc_status status = s.logits && s.candidates && s.is_seen
                             ? continue_prompt(model, &own, &s, error)
                             : LLMC_NO_MEMORY(error);
    free(s.logits);
    free(s.candidates);
    free(s.is_seen);
    return status;
}
