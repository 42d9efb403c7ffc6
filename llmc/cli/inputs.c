#include "llmc/cli/inputs.h"

#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/cli/output.h"
#include "llmc/io/huggingface.h"
#include "llmc/train/run_folder.h"

#define LEGACY_TOKENIZER "gpt2_tokenizer.bin"

enum { DEFAULT_LENGTH = 1024, GPT2_VOCABULARY = 50257 };

void llmc_close_inputs(llmc_inputs *inputs) {
    llmc_model_destroy(inputs->model);
    llmc_device_close(inputs->device);
    llmc_tokenizer_destroy(inputs->tokenizer);
    llmc_checkpoint_close(&inputs->checkpoint);
}

// ---- The model

static llmc_status describe_demo(llmc_model_source *source, llmc_error *error) {
    *source = (llmc_model_source){.kind = LLMC_SOURCE_PRESET,
                                  .config = {.size = sizeof source->config,
                                             .family = LLMC_FAMILY_LLAMA,
                                             .vocabulary = LLMC_BYTE_VOCABULARY,
                                             .max_length = 256,
                                             .layers = 2,
                                             .width = 128,
                                             .heads = 2,
                                             .mlp_width = 256},
                                  .tokens = {.bos = -1},
                                  .path = LLMC_DEMO_MODEL};
    return llmc_config_complete(&source->config, error);
}

llmc_status llmc_open_model(llmc_checkpoint *checkpoint, const char *name, llmc_error *error) {
    char config[LLMC_PATH_BYTES];
    int64_t newest = -1;
    LLMC_TRY(llmc_path_join(config, name, "config.json", error));
    bool has_config = llmc_is_file(config);
    if (llmc_is_folder(name) && !has_config) {
        LLMC_TRY(llmc_run_newest(name, INT64_MAX, &newest, error));
    }
    if (newest >= 0) {
        return llmc_run_open(name, INT64_MAX, true, checkpoint, llmc_print_notice, error);
    }
    if (strcmp(name, LLMC_DEMO_MODEL) == 0 && !has_config) {
        return describe_demo(&checkpoint->source, error);
    }
    return llmc_source_open(&checkpoint->source, name, error);
}

llmc_status llmc_choose_length(const llmc_config *config, int64_t asked, int64_t *length,
                               llmc_error *error) {
    LLMC_REQUIRE(asked <= config->max_length, error,
                 "-t is %" PRId64 ", and this model takes at most %" PRId64 " tokens", asked,
                 config->max_length);
    *length = asked ? asked : llmc_min(DEFAULT_LENGTH, config->max_length);
    return LLMC_OK;
}

// ---- Its tokenizer and its data

llmc_status llmc_open_tokenizer(llmc_inputs *inputs, const char *name, llmc_error *error) {
    char *path = inputs->tokenizer_path;
    if (!name && !inputs->checkpoint.source.tokenizer[0]) return LLMC_OK;
    if (!name) name = inputs->checkpoint.source.tokenizer;
    if (!llmc_is_file(name) && !llmc_is_folder(name) && llmc_is_hub_name(name)) {
        LLMC_TRY(llmc_find_in_hub_cache(path, name, error));
    }
    if (!path[0]) LLMC_TRY(llmc_path_format(path, error, "%s", name));
    return llmc_tokenizer_load(path, &inputs->tokenizer, error);
}

llmc_status llmc_open_default_tokenizer(llmc_inputs *inputs, llmc_error *error) {
    bool is_gpt2 = inputs->checkpoint.source.config.vocabulary == GPT2_VOCABULARY;
    if (inputs->tokenizer || !is_gpt2 || !llmc_is_file(LEGACY_TOKENIZER)) return LLMC_OK;
    return llmc_open_tokenizer(inputs, LEGACY_TOKENIZER, error);
}

// Small files are done before a bar could be read.
static void show_progress(void *user, int64_t done_bytes, int64_t total_bytes, int64_t tokens) {
    if (llmc_max(done_bytes, total_bytes) < (int64_t)(4 * LLMC_MIB)) return;
    llmc_show_text_progress(user, done_bytes, total_bytes, tokens);
}

llmc_status llmc_open_data(llmc_inputs *inputs, const char *pattern, llmc_corpus **corpus,
                           llmc_error *error) {
    const llmc_model_source *source = &inputs->checkpoint.source;
    llmc_corpus_options options = {.vocabulary = source->config.vocabulary,
                                   .tokenizer = inputs->tokenizer,
                                   .progress = show_progress,
                                   .user = &(time_t){time(NULL)}};
    LLMC_TRY(llmc_corpus_open(pattern, &options, corpus, error));
    llmc_corpus_info info = llmc_corpus_describe(*corpus);
    if (info.warning) llmc_note("warning: %s", info.warning);
    if (inputs->tokenizer || !info.has_text) return LLMC_OK;
    if (source->config.vocabulary != LLMC_BYTE_VOCABULARY) {
        LLMC_REQUIRE(!source->has_weights, error,
                     "%s is text, and %s comes with no tokenizer: give --tokenizer", pattern,
                     source->path);
        llmc_note("with no --tokenizer, text is read as bytes, for which --vocab-size %d is enough",
                  LLMC_BYTE_VOCABULARY);
    }
    return llmc_tokenizer_create_bytes(&inputs->tokenizer, error);
}

int32_t llmc_start_token(const llmc_inputs *inputs) {
    const llmc_model_source *source = &inputs->checkpoint.source;
    int32_t choices[] = {
        inputs->tokenizer ? llmc_tokenizer_describe(inputs->tokenizer)->delimiter : -1,
        source->tokens.bos, source->tokens.eos_count > 0 ? source->tokens.eos[0] : -1};
    for (size_t i = 0; i < LLMC_COUNT(choices); i++) {
        if (choices[i] >= 0 && choices[i] < source->config.vocabulary) return choices[i];
    }
    return (int32_t)source->config.vocabulary - 1; // as GPT-2 and the byte tokenizer have it
}

// ---- A trained model

const llmc_option llmc_use_options[] = {
    {"-e", "--model", LLMC_TEXT(llmc_use_flags, model, "MODEL"), NULL,
     "a run folder, a Hugging Face folder or hub name, or an llm.c .bin"},
    {NULL, "--tokenizer", LLMC_TEXT(llmc_use_flags, tokenizer, "PATH"), NULL,
     "in place of the model's own"},
    {0},
};

llmc_status llmc_open_trained(llmc_inputs *inputs, const llmc_use_flags *flags,
                              llmc_model_options *options, llmc_error *error) {
    LLMC_REQUIRE(flags->model, error, "--model is needed");
    LLMC_TRY(llmc_open_model(&inputs->checkpoint, flags->model, error));
    LLMC_REQUIRE(inputs->checkpoint.source.has_weights, error,
                 "--model %s is a shape with no weights: give a trained model", flags->model);
    LLMC_TRY(llmc_open_tokenizer(inputs, flags->tokenizer, error));
    LLMC_TRY(llmc_open_device(&flags->compute, &inputs->device, &inputs->device_info, error));
    LLMC_TRY(llmc_start_model_options(&flags->compute, &inputs->device_info, options, error));
    options->inference_only = true;
    return LLMC_OK;
}

llmc_status llmc_load_trained(llmc_inputs *inputs, const llmc_model_options *options,
                              llmc_error *error) {
    const llmc_model_source *source = &inputs->checkpoint.source;
    LLMC_TRY(llmc_model_create(inputs->device, &source->config, options, &inputs->model, error));
    return llmc_source_load(source, inputs->model, error);
}
