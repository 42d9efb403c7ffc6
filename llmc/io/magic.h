// Telling files apart by their first bytes.
#ifndef LLMC_IO_MAGIC_H
#define LLMC_IO_MAGIC_H

#include "llmc/base/file.h"

// The first word of each of llm.c's files, and of our shards of examples.
enum {
    LLMC_LEGACY_MODEL_MAGIC = 20240326,
    LLMC_LEGACY_DEBUG_MAGIC = 20240327,
    LLMC_LEGACY_TOKENIZER_MAGIC = 20240328,
    LLMC_LEGACY_STATE_MAGIC = 20240527,
    LLMC_LEGACY_LLAMA3_MAGIC = 20240803,
    LLMC_HELLASWAG_MAGIC = 20240522,
    LLMC_SHARD_16_MAGIC = 20240520,
    LLMC_SHARD_32_MAGIC = 20240801,
    LLMC_SHARD_EXAMPLES_MAGIC = 0x58454c4c, // "LLEX"
};

// A file's first bytes, with zeros after the end of a shorter one.
typedef union llmc_file_start {
    char bytes[32];
    int32_t words[8];
} llmc_file_start;

llmc_file_start llmc_start_of(const void *bytes, size_t size);
llmc_status llmc_read_start(const llmc_file *file, llmc_file_start *start, llmc_error *error);

// Both fail with "PATH: is not EXPECTED: ", then which of the kinds above it is, or how it starts.
llmc_status llmc_refuse_start(const char *path, const llmc_file_start *start, uint64_t size,
                              const char *expected, llmc_error *error);
llmc_status llmc_refuse_foreign_file(const llmc_file *file, const char *expected,
                                     llmc_error *error);

#endif
