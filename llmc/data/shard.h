// Token shards: llm.c's two formats, and ours for examples. docs/data.md gives the layouts.
#ifndef LLMC_DATA_SHARD_H
#define LLMC_DATA_SHARD_H

#include <time.h>

#include "llmc/base/buffer.h"
#include "llmc/base/staging.h"
#include "llmc/data/paths.h"
#include "llmc/text/documents.h"

// A word is a token as examples are stored, and as every corpus is read: an id under two flags.
#define LLMC_WORD_STARTS_DOCUMENT (1u << 31)
#define LLMC_WORD_IS_PROMPT (1u << 30)
#define LLMC_WORD_ID (LLMC_WORD_IS_PROMPT - 1)

// Each delimiter in plain text starts a document, since llm.c's shards can mark one no other way.
static inline uint32_t llmc_run_word(const llmc_token_run *run, int64_t i, int32_t delimiter) {
    bool starts =
        (run->starts_document && i == 0) || (!run->is_example && run->ids[i] == delimiter);
    return (uint32_t)run->ids[i] | (run->is_prompt ? LLMC_WORD_IS_PROMPT : 0) |
           (starts ? LLMC_WORD_STARTS_DOCUMENT : 0);
}

// Checkpoints and shards hold hashes that this made, so it must never change.
static inline uint64_t llmc_hash_word(uint64_t hash, uint64_t word) {
    return ((hash << 23 | hash >> 41) + word + 1) * 0x9e3779b97f4a7c15u;
}

// ---- The header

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

enum { LLMC_SHARD_HEADER_BYTES = 1024, LLMC_SHARD_SOURCES = 120 };
enum { LLMC_SHARD_RECORD_MARK = 0x636d6c6c }; // "llmc"

// As it lies in the file. llm.c reads the first three words, and ignores our record after them.
typedef struct llmc_shard_header {
    int32_t magic, version, tokens, unused;
    int32_t mark;  // LLMC_SHARD_RECORD_MARK, or else there is no record and the rest reads as zeros
    int32_t index; // among the shards of its prefix
    int32_t vocabulary, delimiter;        // the tokenizer's
    uint64_t tokenizer;                   // llmc_tokenizer_hash
    uint64_t checksum;                    // XXH64 of all that follows the header
    uint64_t previous;                    // the checksum of the shard before, or 0
    uint64_t chat_template;               // its hash, or 0 for none
    uint64_t sources[LLMC_SHARD_SOURCES]; // llmc_source_hash of its first inputs, then zeros
} llmc_shard_header;

_Static_assert(sizeof(llmc_shard_header) == LLMC_SHARD_HEADER_BYTES, "a header has 256 words");

// Of the text of ids [0, vocabulary), so that a tokenizer still matches after tokens are added.
uint64_t llmc_tokenizer_hash(const llmc_tokenizer *tokenizer, int64_t vocabulary);
// Recognizes a file that was tokenized, by its size and its last MiB. 0 unless it can be read
// twice.
uint64_t llmc_source_hash(const char *path);

// ---- Reading. No shard is held open.

typedef struct llmc_shard {
    const char *path;
    llmc_shard_kind kind;
    uint64_t checksum; // of its tokens; 0 until it is known
    uint64_t size;     // with `modified`, this tells when the file has changed
    struct timespec modified;
} llmc_shard;

// Reads the header, and checks it against the file's size. A pipe, or a file that has neither a
// shard's magic nor a name that ends in .bin, is LLMC_NOT_A_SHARD.
llmc_status llmc_shard_inspect(const char *path, llmc_shard *shard, llmc_shard_header *header,
                               llmc_error *error);
// Reads all the tokens for their checksum, and compares it with any that is known.
llmc_status llmc_shard_verify(llmc_shard *shard, llmc_error *error);
// Tokens [first, first + count), widened but not checked. Fails if the shard no longer holds the
// tokens that it held when it was inspected.
llmc_status llmc_shard_read(llmc_shard *shard, int64_t first, int64_t count, uint32_t *words,
                            llmc_error *error);
// N for a path PREFIX_N.bin, as the writer makes them, with the length of PREFIX; otherwise -1.
int64_t llmc_shard_number(const char *path, size_t *prefix_bytes);

// ---- Writing PREFIX_000000.bin and on, all or nothing

// Start from zeros.
typedef struct llmc_shard_writer {
    llmc_staging staging;
    const char *prefix;
    const llmc_paths *inputs;
    int64_t shard_tokens;
    llmc_shard_kind kind;   // the first example changes it, in a new shard
    int64_t shards, tokens; // so far

    // The shard that is being written.
    llmc_file file;
    llmc_shard_header header;
    llmc_buffer pending;
    int64_t last_input, source_count;
} llmc_shard_writer;

// Locks the prefix. A shard has up to `shard_tokens`, which is under 2^31. The tokenizer is not
// needed after the call. Call llmc_shard_writer_finish whatever happens.
llmc_status llmc_shard_writer_open(llmc_shard_writer *writer, const char *prefix,
                                   int64_t shard_tokens, const llmc_tokenizer *tokenizer,
                                   const llmc_paths *inputs, llmc_error *error);
// An llmc_token_sink for those inputs.
llmc_status llmc_shard_write(void *user, const llmc_token_run *run, llmc_error *error);
// Puts the shards in place of all that the prefix had. After a failed `status`, which it passes on,
// it removes them instead, and earlier shards stay.
llmc_status llmc_shard_writer_finish(llmc_shard_writer *writer, llmc_status status,
                                     llmc_error *error);

#endif
