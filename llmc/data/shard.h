// Token shards: llm.c's two formats, and ours for examples. docs/data.md gives the layouts.
#ifndef LLMC_DATA_SHARD_H
#define LLMC_DATA_SHARD_H

#include "llmc/base/buffer.h"
#include "llmc/base/file.h"
#include "llmc/text/documents.h"

// A token as examples are stored, and as every corpus is read: an id under two flags.
#define LLMC_WORD_STARTS_DOCUMENT (1u << 31)
#define LLMC_WORD_IS_PROMPT (1u << 30)
#define LLMC_WORD_ID (LLMC_WORD_IS_PROMPT - 1)

static inline uint32_t llmc_run_word(const llmc_token_run *run, int64_t i) {
    return (uint32_t)run->ids[i] | (run->is_prompt ? LLMC_WORD_IS_PROMPT : 0) |
           (run->starts_document && i == 0 ? LLMC_WORD_STARTS_DOCUMENT : 0);
}

enum { LLMC_SHARD_HEADER_BYTES = 1024 };

typedef enum llmc_shard_kind {
    LLMC_NOT_A_SHARD = 0,
    LLMC_SHARD_16,
    LLMC_SHARD_32,
    LLMC_SHARD_EXAMPLES,
} llmc_shard_kind;

typedef struct llmc_shard_format {
    int32_t magic, version;
    int64_t token_bytes;
} llmc_shard_format;

llmc_shard_format llmc_shard_format_of(llmc_shard_kind kind);

// Checks a shard's header against its size. A pipe, or a file that has neither a shard's magic nor
// a name that ends in .bin, is LLMC_NOT_A_SHARD.
llmc_status llmc_shard_inspect(const char *path, llmc_shard_kind *kind, int64_t *tokens,
                               llmc_error *error);
// Tokens [first, first + count), widened but not checked.
llmc_status llmc_shard_read(const char *path, llmc_shard_kind kind, int64_t first, int64_t count,
                            uint32_t *words, llmc_error *error);

// Writes PREFIX_000000.bin and on. Set the first three fields, and zero the rest.
typedef struct llmc_shard_writer {
    const char *prefix;
    int64_t shard_tokens; // the most in one shard; under 2^31
    llmc_shard_kind kind; // for plain text; the first example changes it, in a new shard

    int64_t shards, tokens; // so far
    llmc_file file;
    int64_t file_tokens;
    llmc_buffer pending;
} llmc_shard_writer;

// An llmc_token_sink.
llmc_status llmc_shard_write(void *user, const llmc_token_run *run, llmc_error *error);
// Gives the shards their names, in place of all that the prefix had. After a failed `status`, which
// it passes on, it removes them instead, and earlier shards stay.
llmc_status llmc_shard_writer_finish(llmc_shard_writer *writer, llmc_status status,
                                     llmc_error *error);

#endif
