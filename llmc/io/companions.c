#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/io/chat_templates.h"
#include "llmc/io/json.h"
#include "llmc/io/magic.h"
#include "llmc/io/model_source.h"

enum { TOKENIZER, LEGACY_TOKENIZER, TOKENIZER_CONFIG, GENERATION_CONFIG, CHAT_TEMPLATE };

static const char *const NAMES[] = {
    [TOKENIZER] = "tokenizer.json",
    [LEGACY_TOKENIZER] = "gpt2_tokenizer.bin",
    [TOKENIZER_CONFIG] = "tokenizer_config.json",
    [GENERATION_CONFIG] = "generation_config.json",
    [CHAT_TEMPLATE] = "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.json",
    "llmc_tokenizer.json", // of a model that learned from shards, with no tokenizer
};

_Static_assert(LLMC_COUNT(NAMES) <= LLMC_COUNT(((llmc_companions *)0)->files), "a slot for each");

static llmc_status load_file(llmc_buffer *file, const char *path, llmc_error *error) {
    LLMC_TRY(llmc_read_file(path, LLMC_JSON_MAX_BYTES, &file->bytes, &file->size, error));
    file->capacity = file->size + 1;
    return LLMC_OK;
}

static llmc_status load_folder(llmc_companions *companions, const char *folder, llmc_error *error) {
    for (size_t i = 0; i < LLMC_COUNT(NAMES); i++) {
        char path[LLMC_PATH_BYTES];
        LLMC_TRY(llmc_path_join(path, folder, NAMES[i], error));
        if (llmc_is_file(path)) LLMC_TRY(load_file(&companions->files[i], path, error));
    }
    llmc_buffer *files = companions->files;
    return llmc_fold_chat_templates(folder, &files[TOKENIZER_CONFIG], &files[CHAT_TEMPLATE], error);
}

llmc_status llmc_companions_read(llmc_companions *companions, const char *path, llmc_error *error) {
    llmc_companions_free(companions);
    if (llmc_is_folder(path)) return load_folder(companions, path, error);
    if (llmc_is_file(path) && strcmp(llmc_path_name(path), NAMES[TOKENIZER]) == 0) {
        char folder[LLMC_PATH_BYTES];
        LLMC_TRY(llmc_path_parent(folder, path, error));
        return load_folder(companions, folder, error);
    }
    llmc_buffer *file = &companions->files[TOKENIZER];
    LLMC_TRY(load_file(file, path, error));
    if (llmc_start_of(file->bytes, file->size).words[0] == LLMC_LEGACY_TOKENIZER_MAGIC) {
        companions->files[LEGACY_TOKENIZER] = *file;
        *file = (llmc_buffer){0};
    }
    return LLMC_OK;
}

llmc_status llmc_companions_keep_generation_config(llmc_companions *companions, const char *folder,
                                                   llmc_error *error) {
    llmc_buffer *file = &companions->files[GENERATION_CONFIG];
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, NAMES[GENERATION_CONFIG], error));
    return !file->bytes && llmc_is_file(path) ? load_file(file, path, error) : LLMC_OK;
}

// Writes the config again with more EOS ids, or nothing if it has them all.
static void write_with_end_tokens(llmc_buffer *out, const llmc_json *config,
                                  const llmc_special_tokens *more) {
    static const char KEY[] = "eos_token_id";
    llmc_special_tokens all = {0};
    const llmc_json *ends = llmc_json_get(config, KEY);
    llmc_add_end_token(&all, (int32_t)llmc_json_integer(ends, -1));
    for (const llmc_json *end = llmc_json_first(ends); end; end = llmc_json_next(end)) {
        llmc_add_end_token(&all, (int32_t)llmc_json_integer(end, -1));
    }
    int32_t before = all.eos_count;
    for (int32_t i = 0; i < more->eos_count; i++) llmc_add_end_token(&all, more->eos[i]);
    if (all.eos_count == before) return;

    llmc_buffer_printf(out, "{\n  \"%s\": [", KEY);
    for (int32_t i = 0; i < all.eos_count; i++) {
        llmc_buffer_printf(out, "%s%d", i ? ", " : "", (int)all.eos[i]);
    }
    llmc_buffer_printf(out, "]");
    llmc_json_write_other_members(out, config, KEY);
}

llmc_status llmc_companions_add_end_tokens(llmc_companions *companions,
                                           const llmc_special_tokens *tokens, llmc_error *error) {
    llmc_buffer *file = &companions->files[GENERATION_CONFIG], changed = {0};
    if (!file->bytes) return LLMC_OK;
    llmc_json_document document = {0};
    llmc_status status =
        llmc_json_parse_file(&document, file->bytes, file->size, NAMES[GENERATION_CONFIG], error);
    if (status == LLMC_OK) write_with_end_tokens(&changed, document.root, tokens);
    llmc_json_free(&document);
    LLMC_TRY(status);
    if (changed.bytes) {
        llmc_buffer_free(file);
        *file = changed;
    }
    return llmc_buffer_status(&changed, error);
}

llmc_status llmc_companions_need_generation_config(llmc_companions *companions, llmc_error *error) {
    llmc_buffer *file = &companions->files[GENERATION_CONFIG];
    if (!file->bytes) llmc_buffer_printf(file, "{}\n");
    return llmc_buffer_status(file, error);
}

llmc_status llmc_companions_set(llmc_companions *companions, const char *name, const void *bytes,
                                size_t size, llmc_error *error) {
    for (size_t i = 0; i < LLMC_COUNT(NAMES); i++) {
        if (strcmp(name, NAMES[i]) != 0) continue;
        companions->files[i].size = 0;
        llmc_buffer_append(&companions->files[i], bytes, size);
        return llmc_buffer_status(&companions->files[i], error);
    }
    return LLMC_FAIL(error, LLMC_ERROR_ARGUMENT, "%s is not a file that travels with a model",
                     name);
}

llmc_status llmc_companions_write(const llmc_companions *companions, const char *folder,
                                  llmc_error *error) {
    for (size_t i = 0; i < LLMC_COUNT(NAMES); i++) {
        const llmc_buffer *file = &companions->files[i];
        if (!file->bytes) continue;
        char path[LLMC_PATH_BYTES];
        LLMC_TRY(llmc_path_join(path, folder, NAMES[i], error));
        LLMC_TRY(llmc_write_file(path, file->bytes, file->size, error));
    }
    return LLMC_OK;
}

void llmc_companions_free(llmc_companions *companions) {
    for (size_t i = 0; i < LLMC_COUNT(NAMES); i++) llmc_buffer_free(&companions->files[i]);
}
