#include "llmc/io/model_source.h"

#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/io/hub.h"
#include "llmc/io/huggingface.h"
#include "llmc/io/legacy.h"
#include "llmc/io/peft.h"
#include "llmc/io/presets.h"

static const char DOWNLOAD[] = "data/download_model.sh";

bool llmc_is_end_token(const llmc_special_tokens *tokens, int32_t id) {
    for (int32_t i = 0; i < tokens->eos_count; i++) {
        if (tokens->eos[i] == id) return true;
    }
    return false;
}

void llmc_add_end_token(llmc_special_tokens *tokens, int32_t id) {
    bool is_full = tokens->eos_count == (int32_t)LLMC_COUNT(tokens->eos);
    if (id >= 0 && !is_full && !llmc_is_end_token(tokens, id))
        tokens->eos[tokens->eos_count++] = id;
}

// Keeps a tokenizer that was found before.
static llmc_status look_for_tokenizer(llmc_model_source *source, const char *folder,
                                      const char *name, llmc_error *error) {
    if (source->tokenizer[0]) return LLMC_OK;
    LLMC_TRY(llmc_path_join(source->tokenizer, folder, name, error));
    if (!llmc_is_file(source->tokenizer)) source->tokenizer[0] = '\0';
    return LLMC_OK;
}

static llmc_status read_config(llmc_model_source *source, const char *folder, const char *config,
                               llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_hf_read_config(source, config, error));
    LLMC_TRY(llmc_path_join(path, folder, "generation_config.json", error));
    if (llmc_is_file(path)) LLMC_TRY(llmc_hf_read_generation_config(source, path, error));
    return look_for_tokenizer(source, folder, "tokenizer.json", error);
}

static bool has_weights(const char *folder) {
    return llmc_has_file(folder, "model.safetensors") ||
           llmc_has_file(folder, "model.safetensors.index.json");
}

// At the source's path. An adapter is left for open_adapter.
static llmc_status open_folder(llmc_model_source *source, llmc_error *error) {
    char config[LLMC_PATH_BYTES];
    source->kind = LLMC_SOURCE_FOLDER;
    if (llmc_has_file(source->path, LLMC_ADAPTER_CONFIG) && !has_weights(source->path))
        return LLMC_OK;
    LLMC_TRY(llmc_path_format(source->tokenizer_folder, error, "%s", source->path));
    LLMC_TRY(llmc_path_format(source->generation_folder, error, "%s", source->path));
    LLMC_TRY(llmc_path_join(config, source->path, "config.json", error));
    if (!llmc_is_file(config)) {
        return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: is not a model folder: it has no config.json",
                         source->path);
    }
    LLMC_TRY(read_config(source, source->path, config, error));
    LLMC_TRY(look_for_tokenizer(source, source->path, "gpt2_tokenizer.bin", error));
    return llmc_hf_open_weights(source, error);
}

static llmc_status open_file(llmc_model_source *source, llmc_error *error) {
    char folder[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_parent(folder, source->path, error));
    const char *name = llmc_path_name(source->path);
    if (llmc_ends_with(name, ".gguf")) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "%s: llmc does not read GGUF; name the model's Hugging Face folder",
                         source->path);
    }
    bool is_weights = strcmp(name, "model.safetensors") == 0 ||
                      strcmp(name, "model.safetensors.index.json") == 0 ||
                      strcmp(name, LLMC_ADAPTER_WEIGHTS) == 0 ||
                      strcmp(name, LLMC_ADAPTER_CONFIG) == 0;
    if (is_weights && llmc_is_file(source->path)) {
        LLMC_TRY(llmc_path_format(source->path, error, "%s", folder));
        return open_folder(source, error);
    }
    if (llmc_ends_with(name, ".safetensors") && llmc_is_file(source->path)) {
        return LLMC_FAIL(
            error, LLMC_ERROR_DATA,
            "%s: holds no config; name a folder with config.json and model.safetensors",
            source->path);
    }
    if (llmc_ends_with(name, ".json")) return read_config(source, folder, source->path, error);
    source->kind = LLMC_SOURCE_LEGACY;
    LLMC_TRY(look_for_tokenizer(source, folder, "gpt2_tokenizer.bin", error));
    return llmc_legacy_open_source(source, error);
}

static llmc_status refuse_name(const char *name, llmc_error *error) {
    llmc_buffer names = {0};
    llmc_list_shape_names(&names);
    llmc_set_message(error,
                     "unknown model \"%s\": it is no file or folder, and none of %s. If it is on "
                     "the Hugging Face hub, download it with: %s %s",
                     name, names.failed ? "the presets" : names.bytes, DOWNLOAD, name);
    llmc_buffer_free(&names);
    return LLMC_ERROR_ARGUMENT;
}

static llmc_status open_cached(llmc_model_source *source, const char *name, llmc_error *error) {
    LLMC_TRY(llmc_find_in_hub_cache(source->path, name, error));
    if (source->path[0]) {
        LLMC_TRY(llmc_path_format(source->base.name, error, "%s", name));
        llmc_status status = open_folder(source, error);
        if (status != LLMC_ERROR_FILE || !error) return status;
        return LLMC_FAIL(error, status, "%s. Complete the download with: %s %s", error->message,
                         DOWNLOAD, name);
    }
    if (!strchr(name, '/')) return refuse_name(name, error);
    return LLMC_FAIL(error, LLMC_ERROR_FILE,
                     "%s: no such file or folder, and no such model in the Hugging Face cache. "
                     "If it is on the hub, download it with: %s %s",
                     name, DOWNLOAD, name);
}

bool llmc_is_model_folder(const char *folder) {
    return llmc_has_file(folder, "config.json") || llmc_has_file(folder, LLMC_ADAPTER_CONFIG);
}

static llmc_status resolve(llmc_model_source *source, const char *name, llmc_error *error) {
    LLMC_REQUIRE(name && name[0], error, "the model's name is empty");
    LLMC_TRY(llmc_path_format(source->path, error, "%s", name));
    // A folder that is no model hides no shape: `-e d12 -o d12` must work twice.
    if (llmc_is_model_folder(name)) return open_folder(source, error);
    if (llmc_is_file(name)) return open_file(source, error);
    if (llmc_find_shape(source, name)) return llmc_config_complete(&source->config, error);
    if (llmc_is_folder(name)) return open_folder(source, error);
    bool looks_like_file = llmc_ends_with(name, ".bin") || llmc_ends_with(name, ".json") ||
                           llmc_ends_with(name, ".safetensors") || llmc_ends_with(name, ".gguf");
    if (llmc_is_hub_name(name) && !looks_like_file) return open_cached(source, name, error);
    return looks_like_file || strchr(name, '/') ? open_file(source, error)
                                                : refuse_name(name, error);
}

static llmc_status open_plain(llmc_model_source *source, const char *name, llmc_error *error) {
    *source = (llmc_model_source){.tokens = {.bos = -1}};
    LLMC_TRY(resolve(source, name, error));
    if (source->base.name[0] || !source->weights.read) return LLMC_OK;
    char *absolute = realpath(source->path, NULL);
    llmc_status status =
        llmc_path_format(source->base.name, error, "%s", absolute ? absolute : source->path);
    free(absolute);
    return status;
}

static bool holds_adapter(const llmc_model_source *source) {
    return source->kind == LLMC_SOURCE_FOLDER && llmc_has_file(source->path, LLMC_ADAPTER_CONFIG);
}

// The cause is never LLMC_ERROR_DATA, which would mark the adapter's checkpoint as damaged.
static llmc_status open_base(llmc_model_source *source, const char *folder, llmc_error *error) {
    char name[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_peft_base_name(name, folder, error));
    llmc_status status = open_plain(source, name, error);
    // A hub name, such as gpt2, may be a preset's too.
    if (status == LLMC_OK && source->kind == LLMC_SOURCE_SHAPE && llmc_is_hub_name(name)) {
        status = open_cached(source, name, error);
    }
    if (status == LLMC_OK && !source->weights.read) {
        status = LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: has no weights of its own", name);
    }
    if (status == LLMC_OK) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE,
                     "%s: is an adapter, and its base model cannot be opened: %s", folder,
                     llmc_message(error));
}

// As in transformers, weights beside the adapter are its base, whatever its config names. The
// adapter's own tokenizer and generation config come before the base's.
static llmc_status open_adapter(llmc_model_source *source, llmc_error *error) {
    char folder[LLMC_PATH_BYTES], path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_format(folder, error, "%s", source->path));
    if (!source->weights.read) LLMC_TRY(open_base(source, folder, error));
    source->kind = LLMC_SOURCE_FOLDER;
    LLMC_TRY(llmc_path_format(source->path, error, "%s", folder));
    LLMC_TRY(llmc_peft_open(source, folder, error));
    if (llmc_has_file(folder, "tokenizer.json") || llmc_has_file(folder, "gpt2_tokenizer.bin")) {
        source->tokenizer[0] = '\0';
        LLMC_TRY(look_for_tokenizer(source, folder, "tokenizer.json", error));
        LLMC_TRY(look_for_tokenizer(source, folder, "gpt2_tokenizer.bin", error));
        LLMC_TRY(llmc_path_format(source->tokenizer_folder, error, "%s", folder));
    }
    LLMC_TRY(llmc_path_join(path, folder, "generation_config.json", error));
    if (!llmc_is_file(path)) return LLMC_OK;
    LLMC_TRY(llmc_path_format(source->generation_folder, error, "%s", folder));
    return llmc_hf_read_generation_config(source, path, error);
}

llmc_status llmc_source_open(llmc_model_source *source, const char *name, llmc_error *error) {
    llmc_status status = open_plain(source, name, error);
    if (status == LLMC_OK && holds_adapter(source)) status = open_adapter(source, error);
    if (status != LLMC_OK) llmc_source_close(source);
    source->has_weights = source->weights.read != NULL;
    return status;
}

void llmc_source_close(llmc_model_source *source) {
    if (source->close_weights) source->close_weights(source->weights.user);
    source->close_weights = NULL;
    source->weights = (llmc_tensor_reader){0};
}
