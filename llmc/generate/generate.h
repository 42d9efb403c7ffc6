// Continuing a prompt a token at a time, on the model's cache of keys and values.
#ifndef LLMC_GENERATE_GENERATE_H
#define LLMC_GENERATE_GENERATE_H

#include "llmc/generate/sampler.h"
#include "llmc/llmc.h"

typedef struct llmc_generation {
    const int32_t *prompt;
    int64_t prompt_length; // at least 1
    int64_t most_tokens;   // the model's decode_length is at least prompt_length + most_tokens - 1
    llmc_sampling sampling;
    uint64_t seed;
    // Takes each token as it is chosen, and returns false to stop, as at an end token.
    bool (*emit)(void *user, int32_t token);
    void *user;
} llmc_generation;

llmc_status llmc_generate(llmc_model *model, const llmc_generation *generation, llmc_error *error);

#endif
