#include "llmc/io/hf_files.h"

#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"

enum { INDEX_MIB = 16, MAX_FILES = 512 };

// Beside a vision tower, the text model is "language_model.model." or "model.language_model.".
static const char *without_prefix(const char *name) {
    static const char *const PREFIXES[] = {"language_model.", "model.", "language_model.",
                                           "transformer."};
    for (size_t i = 0; i < LLMC_COUNT(PREFIXES); i++) {
        size_t length = strlen(PREFIXES[i]);
        if (strncmp(name, PREFIXES[i], length) == 0) name += length;
    }
    return name;
}

static int compare_entries(const void *left, const void *right) {
    const llmc_hf_entry *a = left, *b = right;
    return strcmp(a->name, b->name);
}

// torch.compile, DDP, FSDP and activation checkpointing each put a part into the names of what they
// wrap, which may be the model or any module in it.
static void remove_wrappers(char *name) {
    static const char *const WRAPPERS[] = {"_orig_mod.", "module.", "_fsdp_wrapped_module.",
                                           "_checkpoint_wrapped_module."};
    for (const char *part = name; *part;) {
        size_t length = strcspn(part, ".");
        length += part[length] == '.';
        bool is_wrapper = false;
        for (size_t i = 0; i < LLMC_COUNT(WRAPPERS); i++) {
            is_wrapper |= strncmp(part, WRAPPERS[i], strlen(WRAPPERS[i])) == 0;
        }
        if (!is_wrapper) {
            memmove(name, part, length);
            name += length;
        }
        part += length;
    }
    *name = '\0';
}

static llmc_status add_entry(llmc_hf_files *files, const llmc_stored_tensor *tensor,
                             llmc_error *error) {
    char *name = strdup(tensor->name);
    if (!name) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", tensor->file->path);
    remove_wrappers(name);
    const char *bare = without_prefix(name);
    memmove(name, bare, strlen(bare) + 1);
    files->entries[files->entry_count++] = (llmc_hf_entry){name, tensor, false};
    return LLMC_OK;
}

static llmc_status open_single(llmc_hf_files *files, const char *path, llmc_error *error) {
    llmc_safetensors *file = files->files = calloc(1, sizeof *file);
    if (!file) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", path);
    LLMC_TRY(llmc_safetensors_open(file, path, error));
    files->file_count = 1;
    files->entries = calloc((size_t)file->count + 1, sizeof *files->entries);
    if (!files->entries) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", path);
    for (int64_t i = 0; i < file->count; i++) {
        LLMC_TRY(add_entry(files, &file->tensors[i], error));
    }
    return LLMC_OK;
}

typedef struct shard_list {
    const char *folder, *index;
    const char *names[MAX_FILES];
    size_t header_bytes;
} shard_list;

static llmc_status find_shard(llmc_hf_files *files, shard_list *list, const llmc_json *member,
                              llmc_safetensors **shard, llmc_error *error) {
    const char *name = llmc_json_string(member, "");
    if (!llmc_ends_with(name, ".safetensors") || strpbrk(name, "/\\") ||
        strlen(name) != member->length) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s:%u: \"%.200s\" is not the name of a .safetensors file in its folder",
                         list->index, member->line + 1, name);
    }
    for (int i = 0; i < files->file_count; i++) {
        if (strcmp(list->names[i], name) != 0) continue;
        *shard = &files->files[i];
        return LLMC_OK;
    }
    if (files->file_count == MAX_FILES || list->header_bytes > LLMC_SAFETENSORS_MAX_HEADER) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: is over the limit of %d files, with 16 MiB of headers in all",
                         list->index, MAX_FILES);
    }
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, list->folder, name, error));
    *shard = &files->files[files->file_count];
    LLMC_TRY(llmc_safetensors_open(*shard, path, error));
    list->names[files->file_count++] = name;
    list->header_bytes += (*shard)->header.string_capacity;
    return LLMC_OK;
}

static llmc_status open_shards(llmc_hf_files *files, shard_list *list, const llmc_json *map,
                               llmc_error *error) {
    if (!llmc_json_is(map, LLMC_JSON_OBJECT) || map->length > LLMC_SAFETENSORS_MAX_TENSORS) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: needs a \"weight_map\" of at most %d tensors",
                         list->index, LLMC_SAFETENSORS_MAX_TENSORS);
    }
    files->file_count = 0;
    files->files = calloc(MAX_FILES, sizeof *files->files);
    files->entries = calloc(map->length + 1, sizeof *files->entries);
    if (!files->files || !files->entries) {
        return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", list->index);
    }
    for (const llmc_json *member = llmc_json_first(map); member; member = llmc_json_next(member)) {
        llmc_safetensors *shard;
        LLMC_TRY(find_shard(files, list, member, &shard, error));
        const llmc_stored_tensor *tensor = llmc_safetensors_find(shard, member->key);
        if (!tensor) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: lacks \"%.200s\", which %s puts there",
                             shard->file.path, member->key, llmc_path_name(list->index));
        }
        LLMC_TRY(add_entry(files, tensor, error));
    }
    return LLMC_OK;
}

static llmc_status open_indexed(llmc_hf_files *files, const char *folder, const char *index,
                                llmc_error *error) {
    llmc_json_document document = {0};
    llmc_status status = llmc_json_load(&document, index, INDEX_MIB * LLMC_MIB, error);
    if (status == LLMC_OK) {
        shard_list list = {.folder = folder, .index = index};
        status = open_shards(files, &list, llmc_json_get(document.root, "weight_map"), error);
    }
    llmc_json_free(&document);
    return status;
}

static llmc_status open_either(llmc_hf_files *files, const char *folder, llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, "model.safetensors", error));
    if (llmc_is_file(path)) return open_single(files, path, error);
    LLMC_TRY(llmc_path_join(path, folder, "model.safetensors.index.json", error));
    if (llmc_is_file(path)) return open_indexed(files, folder, path, error);

    LLMC_TRY(llmc_path_join(path, folder, "pytorch_model.bin", error));
    bool is_pickled = llmc_is_file(path);
    LLMC_TRY(llmc_path_format(path, error, "%s.index.json", path));
    if (is_pickled || llmc_is_file(path)) {
        return LLMC_FAIL(
            error, LLMC_ERROR_UNSUPPORTED,
            "%s: its weights are a PyTorch pickle (pytorch_model.bin), which llmc does "
            "not read; save them as safetensors",
            folder);
    }
    return LLMC_FAIL(error, LLMC_ERROR_FILE,
                     "%s: has no model.safetensors or model.safetensors.index.json; to start from "
                     "random weights, name its config.json",
                     folder);
}

llmc_status llmc_hf_files_open(llmc_hf_files *files, const char *folder, llmc_error *error) {
    LLMC_TRY(open_either(files, folder, error));
    llmc_hf_entry *entries = files->entries;
    qsort(entries, files->entry_count, sizeof *entries, compare_entries);
    for (size_t i = 0; i < files->entry_count; i++) {
        if (strstr(entries[i].name, ".lora_")) {
            return LLMC_FAIL(
                error, LLMC_ERROR_UNSUPPORTED,
                "%s: tensor \"%.200s\" belongs to a LoRA adapter; save that by "
                "itself, with PEFT's save_pretrained(), or call merge_and_unload() first",
                folder, entries[i].tensor->name);
        }
        if (i > 0 && compare_entries(&entries[i - 1], &entries[i]) == 0) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: holds tensor \"%.200s\" twice", folder,
                             entries[i].name);
        }
    }
    return LLMC_OK;
}

void llmc_hf_files_close(llmc_hf_files *files) {
    for (int i = 0; i < files->file_count; i++) llmc_safetensors_close(&files->files[i]);
    for (size_t i = 0; i < files->entry_count; i++) free(files->entries[i].name);
    free(files->files);
    free(files->entries);
}

const llmc_stored_tensor *llmc_hf_files_use(llmc_hf_files *files, const char *name) {
    llmc_hf_entry key = {.name = (char *)without_prefix(name)};
    llmc_hf_entry *entry =
        bsearch(&key, files->entries, files->entry_count, sizeof key, compare_entries);
    if (!entry) return NULL;
    entry->used = true;
    return entry->tensor;
}
