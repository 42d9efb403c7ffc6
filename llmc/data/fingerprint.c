// A fingerprint's first line is "2 LENGTH": the version, and the length that the corpus was split
// by, or 0. In version 1 it is "1 TOKENS", with the tokens that were not held out. Each file then
// has a line "HASH TOKENS NAME". Checkpoints hold these: they must not change.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/utf8.h"
#include "llmc/data/format1.h"
#include "llmc/data/store.h"

// The last line stands for all the files that are left, so that a checkpoint stays small.
enum { MAX_LINES = 4096 };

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
    int64_t lines = store->is_format_1 ? store->part_count : llmc_min(store->part_count, MAX_LINES);
    llmc_buffer_printf(out, "%d %" PRId64 "\n", store->is_format_1 ? 1 : 2,
                       store->is_format_1 ? corpus->tokens : corpus->split_length);
    for (int64_t i = 0; i < lines; i++) {
        const llmc_part *part = &store->parts[i];
        uint64_t hash = part->hash;
        int64_t tokens = part->tokens, end = i + 1 < lines ? i + 1 : store->part_count;
        for (int64_t j = i + 1; j < end; j++) {
            hash = llmc_hash_word(hash, store->parts[j].hash);
            tokens += store->parts[j].tokens;
        }
        llmc_buffer_printf(out, "%016" PRIx64 " %" PRId64 " ", hash, tokens);
        write_name(out, llmc_path_name(part->shard.path));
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

static llmc_status compare_lines(const llmc_store *store, const char *ours, const char *theirs,
                                 llmc_error *error) {
    line now = {0}, then = {0};
    next_line(&ours, &now);
    if (!next_line(&theirs, &then) || then.hash != now.hash || then.tokens < 0 ||
        then.tokens > (store->is_format_1 ? INT64_MAX : INT32_MAX)) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: its saved fingerprint has an unknown form",
                         store->name);
    }
    for (int64_t i = 0; next_line(&ours, &now); i++) {
        bool has_more = !*ours && i + 1 < store->part_count;
        char files[LLMC_PATH_BYTES];
        LLMC_TRY(llmc_path_format(files, error, "%s%s", store->parts[i].shard.path,
                                  has_more ? ", with the files after it," : ""));
        if (!next_line(&theirs, &then)) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA, "the data has changed: %s is new", files);
        }
        LLMC_TRY(compare_file(files, now, then, error));
    }
    if (!next_line(&theirs, &then)) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "the data has changed: %.*s is gone from %s",
                     then.name_length, then.name, store->name);
}

llmc_status llmc_corpus_compare(const llmc_corpus *corpus, const char *fingerprint,
                                llmc_error *error) {
    char *ours;
    LLMC_TRY(llmc_corpus_fingerprint(corpus, &ours, error));
    llmc_status status = compare_lines(corpus->store, ours, fingerprint, error);
    free(ours);
    return status;
}

llmc_status llmc_corpus_split_as_before(llmc_corpus *corpus, const char *fingerprint,
                                        llmc_corpus **held_out, llmc_error *error) {
    *held_out = NULL;
    int64_t number = strtoll(fingerprint + 1, NULL, 10); // after the version
    if (corpus->store->is_format_1) return llmc_format_1_split(corpus, number, held_out, error);
    return number > 0 ? llmc_corpus_hold_out(corpus, number, held_out, error) : LLMC_OK;
}
