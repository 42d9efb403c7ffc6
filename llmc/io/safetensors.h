// safetensors files, read and written a piece at a time.
#ifndef LLMC_IO_SAFETENSORS_H
#define LLMC_IO_SAFETENSORS_H

#include "llmc/base/file.h"
#include "llmc/io/json.h"

#define LLMC_SAFETENSORS_MAX_HEADER ((size_t)16 << 20)
#define LLMC_SAFETENSORS_MAX_TENSORS 100000
#define LLMC_SAFETENSORS_MAX_RANK 8

static inline const char *llmc_safetensors_type(llmc_dtype dtype) {
    return dtype == LLMC_F32 ? "F32" : dtype == LLMC_BF16 ? "BF16" : "F16";
}

typedef struct llmc_stored_tensor {
    const char *name;
    const char *type; // as the file spells it: "F32", "I64", ...
    bool is_float;    // F32, BF16 or F16, which alone can be read
    llmc_dtype dtype;
    int rank;
    int64_t shape[LLMC_SAFETENSORS_MAX_RANK];
    int64_t count;
    const llmc_file *file;
    uint64_t offset, bytes; // in the file
} llmc_stored_tensor;

// Its tensors point into it, so it must not move while it is open.
typedef struct llmc_safetensors {
    llmc_file file;
    llmc_json_document header;
    llmc_stored_tensor *tensors; // sorted by name
    int64_t count;
} llmc_safetensors;

// Checks that the tensors' shapes fit their spans, and that these tile the file.
llmc_status llmc_safetensors_open(llmc_safetensors *file, const char *path, llmc_error *error);
// Accepts a zeroed struct, and one that failed to open.
void llmc_safetensors_close(llmc_safetensors *file);
// NULL if it is absent.
const llmc_stored_tensor *llmc_safetensors_find(const llmc_safetensors *file, const char *name);
// Elements [first, first + count), in the file's order.
llmc_status llmc_safetensors_read(const llmc_stored_tensor *tensor, int64_t first, int64_t count,
                                  float *values, llmc_error *error);

// Zero it, set `dtype`, declare every tensor, begin, write all their values in the order of
// declaration and in pieces of any size, and finish.
typedef struct llmc_safetensors_writer {
    llmc_dtype dtype;
    llmc_buffer metadata; // optional: more members of __metadata__, each after a comma
    llmc_buffer entries;
    int64_t declared, written; // elements
    llmc_file file;
} llmc_safetensors_writer;

void llmc_safetensors_declare(llmc_safetensors_writer *writer, const char *name, int rank,
                              const int64_t *shape);
llmc_status llmc_safetensors_begin(llmc_safetensors_writer *writer, const char *path,
                                   llmc_error *error);
llmc_status llmc_safetensors_write(llmc_safetensors_writer *writer, const float *values,
                                   int64_t count, llmc_error *error);
// Frees the writer whatever happens. Passes on a failed `status`, and otherwise syncs the file.
llmc_status llmc_safetensors_finish(llmc_safetensors_writer *writer, llmc_status status,
                                    llmc_error *error);

#endif
