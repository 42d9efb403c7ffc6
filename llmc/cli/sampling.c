#include "llmc/cli/sampling.h"

#include <float.h>
#include <math.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/file.h"
#include "llmc/checkpoint/trainer_state.h"
#include "llmc/cli/output.h"
#include "llmc/io/json.h"

const llmc_option llmc_sampling_options[] = {
    {NULL, "--temperature", LLMC_NUMBER(llmc_sampling_flags, temperature, 0, DBL_MAX), NULL,
     "divides the logits; 0: always take the likeliest token"},
    {NULL, "--top-k", LLMC_INTEGER(llmc_sampling_flags, top_k, 0, INT32_MAX), NULL,
     "draw from the N likeliest tokens; 0: all"},
    {NULL, "--top-p", LLMC_NUMBER(llmc_sampling_flags, top_p, 0, 1), NULL,
     "draw from the fewest tokens whose probability reaches X"},
    {NULL, "--min-p", LLMC_NUMBER(llmc_sampling_flags, min_p, 0, 1), NULL,
     "draw from the tokens that are at least X times as likely as the likeliest"},
    {NULL, "--repetition-penalty", LLMC_NUMBER(llmc_sampling_flags, repetition_penalty, 0.01, 100),
     NULL, "divides the logits of tokens that the text has had; 1: off"},
    {NULL, "--seed", LLMC_INTEGER(llmc_sampling_flags, seed, 0, LLMC_LARGEST_COUNT - 1), "42",
     "of the draws"},
    {0},
};

// transformers' other settings that change a reply, each with the number that turns it off.
static void note_unapplied(const llmc_json *config, const char *path) {
    static const struct {
        const char *key;
        double off;
    } KEYS[] = {{"num_beams", 1},       {"no_repeat_ngram_size", 0},
                {"min_length", 0},      {"min_new_tokens", 0},
                {"typical_p", 1},       {"epsilon_cutoff", 0},
                {"eta_cutoff", 0},      {"bad_words_ids", 0},
                {"suppress_tokens", 0}, {"begin_suppress_tokens", 0},
                {"sequence_bias", 0},   {"stop_strings", 0}};
    for (size_t i = 0; i < LLMC_COUNT(KEYS); i++) {
        const llmc_json *value = llmc_json_get(config, KEYS[i].key);
        if (llmc_json_first(value) || llmc_json_number(value, KEYS[i].off) != KEYS[i].off) {
            llmc_note("%s sets %s, which llmc does not apply", path, KEYS[i].key);
        }
    }
}

static void fill_in(double *flag, const llmc_json *config, const char *key, double otherwise) {
    if (*flag < 0) *flag = llmc_json_number(llmc_json_get(config, key), otherwise);
}

llmc_status llmc_follow_generation_config(llmc_sampling_flags *flags, const char *folder,
                                          llmc_error *error) {
    enum { USUAL_TOP_K = 50 }; // transformers' default
    char path[LLMC_PATH_BYTES] = "";
    llmc_json_document document = {0};
    if (*folder) LLMC_TRY(llmc_path_join(path, folder, "generation_config.json", error));
    llmc_status status = LLMC_OK;
    if (llmc_is_file(path)) status = llmc_json_load(&document, path, LLMC_MIB, error);
    const llmc_json *config = status == LLMC_OK ? document.root : NULL;
    note_unapplied(config, path);
    fill_in(&flags->repetition_penalty, config, "repetition_penalty", 1); // with greedy search too

    bool samples = llmc_json_bool(llmc_json_get(config, "do_sample"), false);
    bool draws = samples || flags->top_k >= 0 || flags->top_p >= 0 || flags->min_p >= 0;
    if (!samples) config = NULL;
    fill_in(&flags->temperature, config, "temperature", draws ? 1 : 0);
    fill_in(&flags->top_p, config, "top_p", 1);
    fill_in(&flags->min_p, config, "min_p", 0);
    if (flags->top_k < 0) {
        flags->top_k = llmc_json_integer(llmc_json_get(config, "top_k"), samples ? USUAL_TOP_K : 0);
    }
    llmc_json_free(&document);
    return status;
}

llmc_generation llmc_generation_of(const llmc_sampling_flags *flags) {
    // --top-p 0 keeps the likeliest token alone, whereas the library's 0 keeps all.
    return (llmc_generation){.size = sizeof(llmc_generation),
                             .repetition_penalty = fmax(flags->repetition_penalty, 0),
                             .temperature = flags->temperature < 0 ? 1 : flags->temperature,
                             .top_k = flags->top_p == 0 ? 1 : llmc_max(flags->top_k, 0),
                             .top_p = fmax(flags->top_p, 0),
                             .min_p = fmax(flags->min_p, 0),
                             .seed = (uint64_t)flags->seed};
}
