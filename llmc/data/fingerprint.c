// A fingerprint's first line is "1 TOKENS": the version, and the corpus's size after any holding
// out. Each file then has a line "HASH TOKENS NAME". Checkpoints hold these: they must not change.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/utf8.h"
#include "llmc/data/store.h"

// A large shard is sampled, so that starting takes the same time whatever the shards' size.
enum { WHOLLY_HASHED_BLOCKS = 128, SAMPLED_BLOCKS = 16 };

static llmc_status hash_part(const llmc_store *store, const llmc_part *part, uint64_t *hash,
                             llmc_error *error) {
    *hash = part->spooled_hash;
    if (part->kind == LLMC_NOT_A_SHARD) return LLMC_OK;
    int64_t blocks = llmc_ceil_div(part->tokens, LLMC_SCAN_WORDS);
    bool sampled = blocks > WHOLLY_HASHED_BLOCKS;
    uint32_t words[LLMC_SCAN_WORDS], bits = part->has_examples ? UINT32_MAX : LLMC_WORD_ID;
    for (int64_t i = 0; i < (sampled ? SAMPLED_BLOCKS : blocks); i++) {
        int64_t first = sampled ? (part->tokens - LLMC_SCAN_WORDS) * i / (SAMPLED_BLOCKS - 1)
                                : i * LLMC_SCAN_WORDS;
        int64_t count = llmc_min(LLMC_SCAN_WORDS, part->tokens - first);
        LLMC_TRY(llmc_store_read(store, part->start + first, count, words, error));
        for (int64_t j = 0; j < count; j++) *hash = llmc_hash_word(*hash, words[j] & bits);
    }
    return LLMC_OK;
}

static void write_name(llmc_buffer *out, const char *name) {
    for (size_t left = strlen(name), bytes; left > 0; left -= bytes, name += bytes) {
        size_t valid = (uint8_t)*name < ' ' ? 0 : llmc_utf8_length(name, left);
        bytes = valid ? valid : 1;
        llmc_buffer_append(out, valid ? name : "?", bytes);
    }
    llmc_buffer_append(out, "\n", 1);
}

static llmc_status write_lines(const llmc_corpus *corpus, llmc_buffer *out, llmc_error *error) {
    const llmc_store *store = corpus->store;
    llmc_buffer_printf(out, "1 %" PRId64 "\n", corpus->tokens);
    for (const llmc_part *part = store->parts; part < store->parts + store->part_count; part++) {
        uint64_t hash;
        LLMC_TRY(hash_part(store, part, &hash, error));
        llmc_buffer_printf(out, "%016" PRIx64 " %" PRId64 " ", hash, part->tokens);
        write_name(out, llmc_path_name(part->path));
    }
    return llmc_buffer_status(out, error);
}

llmc_status llmc_corpus_fingerprint(const llmc_corpus *corpus, char **fingerprint,
                                    llmc_error *error) {
    llmc_buffer text = {0};
    llmc_status status = write_lines(corpus, &text, error);
    if (status != LLMC_OK) llmc_buffer_free(&text);
    *fingerprint = text.bytes;
    return status;
}

typedef struct line {
    uint64_t hash;
    int64_t tokens;
    const char *name;
    int name_length;
} line;

// False at the end of the text.
static bool next_line(const char **text, line *read) {
    if (!**text) return false;
    char *at;
    read->hash = strtoull(*text, &at, 16);
    read->tokens = strtoll(at, &at, 10);
    read->name = at + (*at == ' ');
    size_t length = strcspn(read->name, "\n");
    read->name_length = (int)llmc_min((int64_t)length, LLMC_PATH_BYTES);
    *text = read->name + length + (read->name[length] == '\n');
    return true;
}

static llmc_status compare_file(const char *path, line now, line then, llmc_error *error) {
    if (now.hash == then.hash && now.tokens == then.tokens) return LLMC_OK;
    if (now.name_length != then.name_length ||
        memcmp(now.name, then.name, (size_t)now.name_length) != 0) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "the data has changed: %s is where %.*s was", path,
                         then.name_length, then.name);
    }
    if (now.tokens == then.tokens) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "the data has changed: %s holds other tokens",
                         path);
    }
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "the data has changed: %s had %" PRId64 " tokens, and now has %" PRId64, path,
                     then.tokens, now.tokens);
}

static llmc_status compare_lines(const llmc_corpus *corpus, const char *ours, const char *theirs,
                                 llmc_error *error) {
    const llmc_store *store = corpus->store;
    line head = {0}, now = {0}, then = {0};
    next_line(&ours, &now);
    if (!next_line(&theirs, &head) || head.hash != 1) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: its saved fingerprint has an unknown form",
                         store->name);
    }
    for (const llmc_part *part = store->parts; next_line(&ours, &now); part++) {
        if (!next_line(&theirs, &then)) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA, "the data has changed: %s is new", part->path);
        }
        LLMC_TRY(compare_file(part->path, now, then, error));
    }
    if (next_line(&theirs, &then)) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "the data has changed: %.*s is gone from %s",
                         then.name_length, then.name, store->name);
    }
    if (head.tokens == corpus->tokens) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "the data has changed: a slice of %s was %sheld out for validation before, "
                     "so %s -j",
                     store->name, head.tokens < corpus->tokens ? "" : "not ",
                     head.tokens < corpus->tokens ? "leave out" : "give");
}

llmc_status llmc_corpus_compare(const llmc_corpus *corpus, const char *fingerprint,
                                llmc_error *error) {
    char *ours;
    LLMC_TRY(llmc_corpus_fingerprint(corpus, &ours, error));
    llmc_status status = compare_lines(corpus, ours, fingerprint, error);
    free(ours);
    return status;
}
