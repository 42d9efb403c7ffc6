#include <inttypes.h>
#include <stdlib.h>

#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/io/binary.h"
#include "llmc/io/magic.h"
#include "llmc/io/safetensors.h"

static const char METADATA[] = "__metadata__";

static llmc_status read_header(llmc_safetensors *file, uint64_t *data_start, llmc_error *error) {
    const char *path = file->file.path;
    struct {
        uint64_t length;
        char first;
    } start = {0};
    if (file->file.size > 8) LLMC_TRY(llmc_file_read(&file->file, 0, &start, 9, error));
    if (start.first != '{' || start.length >> 32) {
        return llmc_refuse_foreign_file(&file->file, "a safetensors file", error);
    }
    if (start.length > LLMC_SAFETENSORS_MAX_HEADER) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: its header of %" PRIu64 " bytes is over the limit of 16 MiB", path,
                         start.length);
    }
    *data_start = 8 + start.length;
    if (*data_start > file->file.size) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: is cut short inside its header", path);
    }
    char *text = malloc(start.length + 1);
    if (!text) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", path);
    llmc_status status = llmc_file_read(&file->file, 8, text, start.length, error);
    if (status == LLMC_OK) {
        status = llmc_json_parse(&file->header, text, start.length, path, 1, error);
    }
    free(text);
    return status;
}

static bool read_shape(llmc_stored_tensor *tensor, const llmc_json *shape) {
    if (!llmc_json_is(shape, LLMC_JSON_ARRAY) || shape->length > LLMC_SAFETENSORS_MAX_RANK) {
        return false;
    }
    tensor->count = 1;
    for (const llmc_json *item = llmc_json_first(shape); item; item = llmc_json_next(item)) {
        int64_t extent = llmc_json_integer(item, -1);
        if (extent < 0 || __builtin_mul_overflow(tensor->count, extent, &tensor->count)) {
            return false;
        }
        tensor->shape[tensor->rank++] = extent;
    }
    return true;
}

// Returns what is wrong with the entry, or NULL.
static const char *read_entry(llmc_stored_tensor *tensor, const llmc_json *entry,
                              uint64_t data_start) {
    tensor->name = entry->key;
    if (strlen(entry->key) != entry->key_length) return "its name holds a NUL";
    const llmc_json *type = llmc_json_get(entry, "dtype");
    tensor->type = llmc_json_string(type, NULL);
    if (!tensor->type) return "it has no dtype";
    for (int dtype = LLMC_F32; dtype <= LLMC_F16; dtype++) {
        if (!llmc_json_equals(type, llmc_safetensors_type((llmc_dtype)dtype))) continue;
        tensor->is_float = true;
        tensor->dtype = (llmc_dtype)dtype;
    }
    if (!read_shape(tensor, llmc_json_get(entry, "shape"))) return "its shape is not valid";

    const llmc_json *span = llmc_json_get(entry, "data_offsets");
    int64_t begin = llmc_json_integer(llmc_json_first(span), -1);
    int64_t end = llmc_json_integer(llmc_json_next(llmc_json_first(span)), -1);
    if (!llmc_json_is(span, LLMC_JSON_ARRAY) || span->length != 2 || begin < 0 || end < begin) {
        return "its data_offsets are not valid";
    }
    if ((uint64_t)end > tensor->file->size - data_start) return "the file is cut short of its end";
    tensor->offset = data_start + (uint64_t)begin;
    tensor->bytes = (uint64_t)(end - begin);
    size_t width = llmc_dtype_bytes(tensor->dtype);
    bool fits = tensor->bytes % width == 0 && tensor->bytes / width == (uint64_t)tensor->count;
    return !tensor->is_float || fits ? NULL : "its shape does not match its data_offsets";
}

static int compare_spans(const void *left, const void *right) {
    const llmc_stored_tensor *a = left, *b = right;
    if (a->offset != b->offset) return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int compare_names(const void *left, const void *right) {
    const llmc_stored_tensor *a = left, *b = right;
    return strcmp(a->name, b->name);
}

static llmc_status refuse_tensor(const llmc_stored_tensor *tensor, const char *problem,
                                 llmc_error *error) {
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: tensor \"%.200s\": %s", tensor->file->path,
                     tensor->name, problem);
}

// Leaves the tensors sorted by name.
static llmc_status check_tiling(llmc_safetensors *file, uint64_t data_start, llmc_error *error) {
    llmc_stored_tensor *tensors = file->tensors;
    qsort(tensors, (size_t)file->count, sizeof *tensors, compare_spans);
    uint64_t end = data_start;
    for (int64_t i = 0; i < file->count; i++) {
        if (tensors[i].offset < end)
            return refuse_tensor(&tensors[i], "it overlaps another", error);
        if (tensors[i].offset > end) return refuse_tensor(&tensors[i], "it follows a gap", error);
        end += tensors[i].bytes;
    }
    if (end != file->file.size) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: %" PRIu64 " bytes follow the last tensor",
                         file->file.path, file->file.size - end);
    }
    qsort(tensors, (size_t)file->count, sizeof *tensors, compare_names);
    for (int64_t i = 1; i < file->count; i++) {
        if (compare_names(&tensors[i - 1], &tensors[i]) == 0) {
            return refuse_tensor(&tensors[i], "it is listed twice", error);
        }
    }
    return LLMC_OK;
}

static llmc_status read_tensors(llmc_safetensors *file, llmc_error *error) {
    uint64_t data_start = 0;
    LLMC_TRY(read_header(file, &data_start, error));
    const llmc_json *root = file->header.root;
    if (root->length > LLMC_SAFETENSORS_MAX_TENSORS) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: is over the limit of %d tensors",
                         file->file.path, LLMC_SAFETENSORS_MAX_TENSORS);
    }
    file->tensors = calloc(root->length + 1, sizeof *file->tensors);
    if (!file->tensors) {
        return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", file->file.path);
    }
    for (const llmc_json *entry = llmc_json_first(root); entry; entry = llmc_json_next(entry)) {
        if (strcmp(entry->key, METADATA) == 0) continue;
        llmc_stored_tensor *tensor = &file->tensors[file->count++];
        tensor->file = &file->file;
        const char *problem = read_entry(tensor, entry, data_start);
        if (problem) return refuse_tensor(tensor, problem, error);
    }
    return check_tiling(file, data_start, error);
}

llmc_status llmc_safetensors_open(llmc_safetensors *file, const char *path, llmc_error *error) {
    *file = (llmc_safetensors){0};
    LLMC_TRY(llmc_file_open(&file->file, path, error));
    llmc_status status = read_tensors(file, error);
    if (status != LLMC_OK) llmc_safetensors_close(file);
    return status;
}

void llmc_safetensors_close(llmc_safetensors *file) {
    llmc_file_close(&file->file);
    llmc_json_free(&file->header);
    free(file->tensors);
    file->tensors = NULL;
    file->count = 0;
}

const llmc_stored_tensor *llmc_safetensors_find(const llmc_safetensors *file, const char *name) {
    if (file->count == 0) return NULL;
    llmc_stored_tensor key = {.name = name};
    return bsearch(&key, file->tensors, (size_t)file->count, sizeof key, compare_names);
}

llmc_status llmc_safetensors_read(const llmc_stored_tensor *tensor, int64_t first, int64_t count,
                                  float *values, llmc_error *error) {
    if (!tensor->is_float) return refuse_tensor(tensor, "it is not F32, F16 or BF16", error);
    if (first < 0 || count < 0 || count > tensor->count - first) {
        return refuse_tensor(tensor, "it has fewer elements than are needed", error);
    }
    uint64_t offset = tensor->offset + (uint64_t)first * llmc_dtype_bytes(tensor->dtype);
    return llmc_read_floats(tensor->file, offset, tensor->dtype, count, values, error);
}
