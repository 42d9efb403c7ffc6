#include "llmc/generate/generate.h"

#include <stdlib.h>

#include "llmc/base/error.h"
#include "llmc/base/random.h"

static llmc_status continue_prompt(llmc_model *model, const llmc_generation *generation,
                                   float *logits, llmc_candidate *candidates, llmc_error *error) {
    uint64_t key = llmc_random(generation->seed, LLMC_KEY_SAMPLING);
    LLMC_TRY(
        llmc_model_decode(model, generation->prompt, generation->prompt_length, 0, logits, error));
    for (int64_t made = 0;; made++) {
        int32_t token =
            llmc_sample(&generation->sampling, logits, llmc_model_config(model)->vocabulary,
                        llmc_random_uniform(key, (uint64_t)made), candidates);
        if (token < 0) return LLMC_FAIL(error, LLMC_ERROR_NUMERIC, "the logits are not finite");
        if (!generation->emit(generation->user, token)) return LLMC_OK;
        if (made + 1 == generation->most_tokens) return LLMC_OK;
        LLMC_TRY(
            llmc_model_decode(model, &token, 1, generation->prompt_length + made, logits, error));
    }
}

llmc_status llmc_generate(llmc_model *model, const llmc_generation *generation, llmc_error *error) {
    LLMC_REQUIRE(generation->prompt_length > 0, error, "the prompt has no tokens");
    if (generation->most_tokens <= 0) return LLMC_OK;
    size_t vocabulary = (size_t)llmc_model_config(model)->vocabulary;
    float *logits = malloc(vocabulary * sizeof *logits);
    llmc_candidate *candidates = malloc(vocabulary * sizeof *candidates);
    llmc_status status = logits && candidates
                             ? continue_prompt(model, generation, logits, candidates, error)
                             : LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of memory");
    free(logits);
    free(candidates);
    return status;
}
