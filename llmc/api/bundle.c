#include "llmc/api/bundle.h"

#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/checkpoint/log.h"

// ---- The model

static llmc_status describe_demo(llmc_model_source *source, llmc_error *error) {
    *source = (llmc_model_source){.config = {.size = sizeof source->config,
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

llmc_status llmc_open_model(llmc_checkpoint *checkpoint, const char *name, llmc_notice *notice,
                            llmc_error *error) {
    bool has_config = llmc_is_model_folder(name);
    if (llmc_is_run_folder(name)) {
        LLMC_TRY(llmc_run_open(name, INT64_MAX, true, checkpoint, notice, error));
        if (!has_config) return LLMC_OK;
        llmc_error note;
        llmc_set_message(&note, "%s has a config.json and a run's checkpoints: the model is %s",
                         name, checkpoint->source.path);
        notice(note.message);
        return LLMC_OK;
    }
    if (strcmp(name, LLMC_DEMO_MODEL) == 0 && !has_config) {
        return describe_demo(&checkpoint->source, error);
    }
    if (!has_config && llmc_has_file(name, LLMC_METRICS_LOG)) {
        return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: this run has no checkpoint yet", name);
    }
    return llmc_checkpoint_open_model(checkpoint, name, notice, error);
}

// ---- Its tokenizer

llmc_status llmc_bundle_open_tokenizer(llmc_bundle *bundle, const char *name, llmc_error *error) {
    if (!name && !bundle->checkpoint.source.tokenizer[0]) return LLMC_OK;
    if (!name) name = bundle->checkpoint.source.tokenizer;
    LLMC_TRY(llmc_resolve_tokenizer(bundle->tokenizer_path, name, error));
    LLMC_TRY(llmc_tokenizer_load(bundle->tokenizer_path, &bundle->tokenizer, error));
    llmc_model_source *source = &bundle->checkpoint.source;
    int64_t vocabulary = llmc_tokenizer_describe(bundle->tokenizer)->vocabulary;
    if (source->has_weights || vocabulary <= source->config.vocabulary) return LLMC_OK;
    source->config.vocabulary = vocabulary;
    return llmc_config_complete(&source->config, error);
}

int32_t llmc_start_token(const llmc_bundle *bundle) {
    const llmc_model_source *source = &bundle->checkpoint.source;
    int32_t choices[] = {
        bundle->tokenizer ? llmc_tokenizer_describe(bundle->tokenizer)->delimiter : -1,
        source->tokens.bos, source->tokens.eos_count > 0 ? source->tokens.eos[0] : -1};
    for (size_t i = 0; i < LLMC_COUNT(choices); i++) {
        if (choices[i] >= 0 && choices[i] < source->config.vocabulary) return choices[i];
    }
    return (int32_t)source->config.vocabulary - 1; // as GPT-2 and the byte tokenizer have it
}

bool llmc_bundle_is_end(const llmc_bundle *bundle, int32_t token) {
    if (!bundle) return false;
    const llmc_model_source *source = &bundle->checkpoint.source;
    if (bundle->tokenizer && llmc_tokenizer_is_end(bundle->tokenizer, token)) return true;
    if (llmc_is_end_token(&bundle->tokens, token)) return true;
    // A model that starts from scratch learns its tokenizer's ids, whatever its config says.
    if (bundle->tokenizer && !source->has_weights) return false;
    return llmc_is_end_token(&source->tokens, token) ||
           llmc_is_end_token(&source->generation_tokens, token);
}

// ---- What is saved with it

// A model keeps its own special tokens, unless it is about to learn another tokenizer's.
static llmc_special_tokens special_tokens(const llmc_bundle *bundle) {
    const llmc_model_source *source = &bundle->checkpoint.source;
    if (source->has_weights || !bundle->tokenizer) return source->tokens;
    const llmc_tokenizer_info *info = llmc_tokenizer_describe(bundle->tokenizer);
    int64_t vocabulary = source->config.vocabulary;
    return (llmc_special_tokens){.bos = info->delimiter < vocabulary ? info->delimiter : -1,
                                 .eos = {info->eos},
                                 .eos_count = info->eos >= 0 && info->eos < vocabulary,
                                 .has_pad = source->tokens.has_pad,
                                 .pad = info->pad >= 0 ? info->pad : source->tokens.pad};
}

static llmc_status add_files_of(const llmc_tokenizer *tokenizer, llmc_companions *companions,
                                llmc_error *error) {
    const llmc_tokenizer_info *info = llmc_tokenizer_describe(tokenizer);
    for (int i = 0; i < info->file_count; i++) {
        const llmc_named_bytes *file = &info->files[i];
        LLMC_TRY(llmc_companions_set(companions, file->name, file->bytes, file->length, error));
    }
    return LLMC_OK;
}

static llmc_status load_tokenizer_files(llmc_companions *companions, const char *name,
                                        llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_resolve_tokenizer(path, name, error));
    LLMC_TRY(llmc_companions_read(companions, path, error));
    // Loading completes the config. A tokenizer that llmc cannot read still travels, as it is.
    llmc_tokenizer *tokenizer;
    if (llmc_tokenizer_load(path, &tokenizer, NULL) != LLMC_OK) return LLMC_OK;
    llmc_status status = add_files_of(tokenizer, companions, error);
    llmc_tokenizer_destroy(tokenizer);
    return status;
}

llmc_status llmc_companions_gather(llmc_companions *companions, const llmc_model_source *source,
                                   const char *tokenizer, llmc_error *error) {
    if (!tokenizer || !*tokenizer) tokenizer = source->tokenizer_folder;
    if (!*tokenizer) tokenizer = source->tokenizer;
    if (*tokenizer) LLMC_TRY(load_tokenizer_files(companions, tokenizer, error));
    if (!*source->generation_folder) return LLMC_OK;
    return llmc_companions_keep_generation_config(companions, source->generation_folder, error);
}

llmc_status llmc_bundle_gather(llmc_bundle *bundle, llmc_error *error) {
    const llmc_model_source *source = &bundle->checkpoint.source;
    bundle->tokens = special_tokens(bundle);
    LLMC_TRY(llmc_companions_gather(&bundle->companions, source, bundle->tokenizer_path, error));
    bool is_built_in = bundle->tokenizer && !bundle->tokenizer_path[0];
    return is_built_in ? add_files_of(bundle->tokenizer, &bundle->companions, error) : LLMC_OK;
}

llmc_status llmc_bundle_keep_end_tokens(llmc_bundle *bundle, llmc_error *error) {
    LLMC_TRY(llmc_companions_need_generation_config(&bundle->companions, error));
    return llmc_companions_add_end_tokens(&bundle->companions, &bundle->tokens, error);
}

llmc_status llmc_bundle_add_end_token(llmc_bundle *bundle, int32_t id, llmc_error *error) {
    llmc_add_end_token(&bundle->tokens, id);
    return llmc_companions_add_end_tokens(&bundle->companions, &bundle->tokens, error);
}

// ---- A bundle's life

void llmc_ignore_notice(const char *message) { (void)message; }

llmc_status llmc_bundle_fill(llmc_bundle *bundle, const char *name,
                             const llmc_bundle_options *options, llmc_error *error) {
    const llmc_model_source *source = &bundle->checkpoint.source;
    llmc_notice *notice = options->notice ? options->notice : llmc_ignore_notice;
    LLMC_REQUIRE(name && *name, error, "the model's name is empty");
    LLMC_TRY(llmc_open_model(&bundle->checkpoint, name, notice, error));
    LLMC_TRY(llmc_bundle_open_tokenizer(bundle, options->tokenizer, error));
    if (!bundle->tokenizer && !source->has_weights &&
        source->config.vocabulary == LLMC_BYTE_VOCABULARY) {
        LLMC_TRY(llmc_tokenizer_create_bytes(&bundle->tokenizer, error));
    }
    return LLMC_OK;
}

void llmc_bundle_clear(llmc_bundle *bundle) {
    llmc_companions_free(&bundle->companions);
    llmc_tokenizer_destroy(bundle->tokenizer);
    bundle->tokenizer = NULL;
    llmc_checkpoint_close(&bundle->checkpoint);
}

llmc_status llmc_bundle_open(const char *name, const llmc_bundle_options *options,
                             llmc_bundle **bundle, llmc_error *error) {
    LLMC_REQUIRE(bundle, error, "bundle is NULL");
    *bundle = NULL;
    llmc_bundle_options own;
    LLMC_TRY(LLMC_IMPORT(&own, options, error));
    llmc_bundle *made = calloc(1, sizeof *made);
    if (!made) return LLMC_NO_MEMORY(error);
    llmc_status status = llmc_bundle_fill(made, name, &own, error);
    if (status == LLMC_OK) status = llmc_bundle_gather(made, error);
    if (status == LLMC_OK) {
        *bundle = made;
    } else {
        llmc_bundle_close(made);
    }
    return status;
}

void llmc_bundle_close(llmc_bundle *bundle) {
    if (bundle) llmc_bundle_clear(bundle);
    free(bundle);
}

llmc_status llmc_bundle_describe(const llmc_bundle *bundle, llmc_bundle_info *info,
                                 llmc_error *error) {
    LLMC_REQUIRE(bundle && info, error, "bundle or info is NULL");
    const llmc_model_source *source = &bundle->checkpoint.source;
    llmc_bundle_info own = {.size = sizeof own,
                            .config = &source->config,
                            .tokenizer = bundle->tokenizer,
                            .prompt_token = -1,
                            .start_token = llmc_start_token(bundle),
                            .end_token = source->tokens.eos_count > 0 ? source->tokens.eos[0] : -1,
                            .has_weights = source->has_weights};
    if (bundle->tokenizer) {
        const llmc_tokenizer_info *text = llmc_tokenizer_describe(bundle->tokenizer);
        own.prompt_token = text->bos;
        if (text->eos >= 0) own.end_token = text->eos;
    }
    LLMC_TRY(LLMC_CHECK_SIZE(info, error));
    *info = own;
    return LLMC_OK;
}

llmc_status llmc_model_load(llmc_model *model, const llmc_bundle *bundle, llmc_error *error) {
    LLMC_REQUIRE(model && bundle, error, "model or bundle is NULL");
    const llmc_model_source *source = &bundle->checkpoint.source;
    LLMC_REQUIRE(source->has_weights, error,
                 "%s is a shape with no weights: call llmc_model_randomize", source->path);
    LLMC_REQUIRE(!llmc_model_settings(model)->recipe, error,
                 "%s has weights, and the recipe's rates suit its own initial weights alone: call "
                 "llmc_model_randomize or llmc_model_resume, or use no recipe",
                 source->path);
    return llmc_source_load(source, model, error);
}
