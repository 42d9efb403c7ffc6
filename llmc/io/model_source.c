#include "llmc/io/model_source.h"

#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/io/hub.h"
#include "llmc/io/huggingface.h"
#include "llmc/io/legacy.h"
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

// transformers applies an adapter that it finds, even beside full weights.
static llmc_status check_no_adapter(const char *folder, llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, "adapter_config.json", error));
    if (!llmc_is_file(path)) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                     "%s: holds a PEFT adapter (adapter_config.json), which llmc does not apply. "
                     "Merge it with PEFT's merge_and_unload() and save the model to a new folder, "
                     "or move the adapter away to use the weights beside it",
                     folder);
}

// At the source's path.
static llmc_status open_folder(llmc_model_source *source, llmc_error *error) {
    char config[LLMC_PATH_BYTES];
    source->kind = LLMC_SOURCE_FOLDER;
    LLMC_TRY(check_no_adapter(source->path, error));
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
    if (strncmp(name, "adapter_", strlen("adapter_")) == 0)
        LLMC_TRY(check_no_adapter(folder, error));
    if (llmc_ends_with(name, ".gguf")) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "%s: llmc does not read GGUF; name the model's Hugging Face folder",
                         source->path);
    }
    bool is_weights =
        strcmp(name, "model.safetensors") == 0 || strcmp(name, "model.safetensors.index.json") == 0;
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
    char config[LLMC_PATH_BYTES];
    return llmc_path_join(config, folder, "config.json", NULL) == LLMC_OK && llmc_is_file(config);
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

llmc_status llmc_source_open(llmc_model_source *source, const char *name, llmc_error *error) {
    *source = (llmc_model_source){.tokens = {.bos = -1}};
    llmc_status status = resolve(source, name, error);
    if (status != LLMC_OK) llmc_source_close(source);
    source->has_weights = source->weights.read != NULL;
    return status;
}

void llmc_source_close(llmc_model_source *source) {
    if (source->close_weights) source->close_weights(source->weights.user);
    source->close_weights = NULL;
    source->weights = (llmc_tensor_reader){0};
}
