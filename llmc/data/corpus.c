#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/data/store.h"

enum { HELD_OUT_SHARE = 20, MAX_HELD_OUT = 1 << 20 };

static llmc_status no_memory(const char *name, llmc_error *error) {
    return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", name);
}

// Takes the tokens of a store's text files.
typedef struct spooler {
    llmc_store *store;
    const int64_t *parts; // of each text file
    int64_t words;
    const char *tokenizer_name;
} spooler;

static llmc_status spool_run(void *user, const llmc_token_run *run, llmc_error *error) {
    spooler *s = user;
    llmc_part *part = &s->store->parts[s->parts[run->file]];
    if (part->tokens == 0) part->spooled_at = s->words;
    part->has_examples |= run->is_example;
    uint32_t words[LLMC_SCAN_WORDS];
    for (int64_t i = 0; i < run->count; i++) {
        if (run->ids[i] >= s->store->vocabulary) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA,
                             "%s: %s gives id %d at offset %" PRId64
                             ", beyond the model's vocabulary of %" PRId64,
                             part->path, s->tokenizer_name, run->ids[i], part->tokens + i,
                             s->store->vocabulary);
        }
        size_t slot = (size_t)i % LLMC_SCAN_WORDS;
        words[slot] = llmc_run_word(run, i);
        part->spooled_hash = llmc_hash_word(part->spooled_hash, words[slot]);
        if (slot + 1 < LLMC_SCAN_WORDS && i + 1 < run->count) continue;
        LLMC_TRY(llmc_spool_append(&s->store->spool, words, (slot + 1) * sizeof *words, error));
    }
    part->tokens += run->count;
    s->words += run->count;
    return LLMC_OK;
}

// The text of a corpus: files, or else bytes in memory.
typedef struct texts {
    char **paths;
    int64_t *parts;
    int64_t count;
    const char *bytes;
    size_t length;
} texts;

static llmc_status tokenize(llmc_store *store, const texts *t, const llmc_corpus_options *options,
                            llmc_error *error) {
    llmc_tokenizer *built_in = NULL;
    if (!options->tokenizer) LLMC_TRY(llmc_tokenizer_create_bytes(&built_in, error));
    const llmc_tokenizer *tokenizer = built_in ? built_in : options->tokenizer;
    const llmc_tokenizer_info *info = llmc_tokenizer_describe(tokenizer);
    for (int64_t i = 0; i < t->count; i++) store->parts[t->parts[i]].delimiter = info->delimiter;
    store->has_text = true;
    spooler s = {.store = store, .parts = t->parts, .tokenizer_name = info->name};
    llmc_text_job job = {.tokenizer = tokenizer,
                         .sink = spool_run,
                         .sink_user = &s,
                         .progress = options->progress,
                         .progress_user = options->user,
                         .warning = &store->warning};
    llmc_status status = t->paths
                             ? llmc_tokenize_files(&job, t->paths, t->count, error)
                             : llmc_tokenize_text(&job, store->name, t->bytes, t->length, error);
    llmc_tokenizer_destroy(built_in);
    return status;
}

// With no tokenizer, a vocabulary of GPT-2's or Llama 3's size, padded or not, tells it.
static int32_t shard_delimiter(const llmc_corpus_options *options) {
    if (options->tokenizer) return llmc_tokenizer_describe(options->tokenizer)->delimiter;
    if (options->vocabulary >= 50257 && options->vocabulary <= 50304) return 50256;
    return options->vocabulary == 128256 ? 128000 : -1;
}

static llmc_status inspect_files(llmc_store *store, const llmc_corpus_options *options, texts *t,
                                 llmc_error *error) {
    for (int64_t i = 0; i < store->part_count; i++) {
        llmc_part *part = &store->parts[i];
        part->path = store->files.paths[i];
        LLMC_TRY(llmc_shard_inspect(part->path, &part->kind, &part->tokens, error));
        part->has_examples = part->kind == LLMC_SHARD_EXAMPLES;
        part->delimiter = shard_delimiter(options);
        if (part->kind != LLMC_NOT_A_SHARD) continue;
        t->paths[t->count] = store->files.paths[i];
        t->parts[t->count++] = i;
    }
    return t->count > 0 ? tokenize(store, t, options, error) : LLMC_OK;
}

static llmc_status fill_from_files(llmc_store *store, const llmc_corpus_options *options,
                                   llmc_error *error) {
    LLMC_TRY(llmc_paths_add(&store->files, store->name, LLMC_FOLDER_SHARDS_OR_TEXT, error));
    size_t count = (size_t)store->files.count;
    store->part_count = store->files.count;
    store->parts = calloc(count, sizeof *store->parts);
    texts t = {.paths = calloc(count, sizeof *t.paths), .parts = calloc(count, sizeof *t.parts)};
    llmc_status status = store->parts && t.paths && t.parts
                             ? inspect_files(store, options, &t, error)
                             : no_memory(store->name, error);
    free(t.paths);
    free(t.parts);
    return status;
}

static llmc_status fill_from_memory(llmc_store *store, const char *text, size_t length,
                                    const llmc_corpus_options *options, llmc_error *error) {
    store->parts = calloc(1, sizeof *store->parts);
    if (!store->parts) return no_memory(store->name, error);
    store->part_count = 1;
    store->parts->path = store->name;
    texts t = {.parts = &(int64_t){0}, .count = 1, .bytes = text, .length = length};
    return tokenize(store, &t, options, error);
}

// With no `text`, the name is a pattern.
static llmc_status create(const char *name, const char *text, size_t length,
                          const llmc_corpus_options *options, llmc_corpus **corpus,
                          llmc_error *error) {
    *corpus = NULL;
    LLMC_REQUIRE(options->vocabulary > 0 && options->vocabulary <= LLMC_WORD_ID, error,
                 "%s: cannot be read for a vocabulary of %" PRId64, name, options->vocabulary);
    llmc_corpus *made = calloc(1, sizeof *made);
    llmc_store *store = made ? calloc(1, sizeof *store) : NULL;
    if (!store) {
        free(made);
        return no_memory(name, error);
    }
    *store = (llmc_store){.users = 1, .name = strdup(name), .vocabulary = options->vocabulary};
    made->store = store;
    llmc_status status = !store->name ? no_memory(name, error)
                         : text       ? fill_from_memory(store, text, length, options, error)
                                      : fill_from_files(store, options, error);
    if (status != LLMC_OK) {
        llmc_corpus_close(made);
        return status;
    }
    for (llmc_part *part = store->parts; part < store->parts + store->part_count; part++) {
        part->start = store->tokens;
        store->tokens += part->tokens;
        store->has_examples |= part->has_examples;
    }
    made->tokens = store->tokens;
    *corpus = made;
    return LLMC_OK;
}

llmc_status llmc_corpus_open(const char *pattern, const llmc_corpus_options *options,
                             llmc_corpus **corpus, llmc_error *error) {
    return create(pattern, NULL, 0, options, corpus, error);
}

llmc_status llmc_corpus_from_text(const char *name, const char *text, size_t length,
                                  const llmc_corpus_options *options, llmc_corpus **corpus,
                                  llmc_error *error) {
    return create(name, text ? text : "", length, options, corpus, error);
}

void llmc_corpus_close(llmc_corpus *corpus) {
    if (!corpus) return;
    llmc_store *store = corpus->store;
    free(corpus);
    if (--store->users > 0) return;
    free(store->name);
    llmc_paths_free(&store->files);
    free(store->parts);
    llmc_spool_free(&store->spool);
    free(store);
}

llmc_corpus_info llmc_corpus_describe(const llmc_corpus *corpus) {
    const llmc_store *store = corpus->store;
    return (llmc_corpus_info){.name = store->name,
                              .warning = store->warning.message[0] ? store->warning.message : NULL,
                              .tokens = corpus->tokens,
                              .files = store->part_count,
                              .has_text = store->has_text,
                              .has_examples = store->has_examples};
}

// Moves `*place` back to the start of its document, or to -1 if that lies before `least`.
static llmc_status back_to_document(const llmc_store *store, int64_t least, int64_t *place,
                                    llmc_error *error) {
    uint32_t words[LLMC_SCAN_WORDS];
    while (*place >= least) {
        int64_t first = llmc_max(least, *place + 1 - LLMC_SCAN_WORDS);
        LLMC_TRY(llmc_store_read(store, first, *place + 1 - first, words, error));
        for (; *place >= first; --*place) {
            if (words[*place - first] & LLMC_WORD_STARTS_DOCUMENT) return LLMC_OK;
        }
    }
    *place = -1;
    return LLMC_OK;
}

llmc_status llmc_corpus_hold_out(llmc_corpus *corpus, llmc_corpus **held_out, llmc_error *error) {
    *held_out = NULL;
    int64_t end = corpus->first + corpus->tokens;
    int64_t cut = end - llmc_min(corpus->tokens / HELD_OUT_SHARE, MAX_HELD_OUT);
    if (end - cut < 2) return LLMC_OK;
    if (corpus->store->has_examples) {
        LLMC_TRY(back_to_document(corpus->store, end - corpus->tokens / 2, &cut, error));
        if (cut < 0) return LLMC_OK;
    }
    *held_out = malloc(sizeof **held_out);
    if (!*held_out) return no_memory(corpus->store->name, error);
    **held_out = (llmc_corpus){corpus->store, cut, end - cut};
    corpus->store->users++;
    corpus->tokens = cut - corpus->first;
    return LLMC_OK;
}
