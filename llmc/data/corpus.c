#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/data/store.h"
#include "llmc/text/chat/chat.h"

// So that a run on a large data set starts as soon as one on a small, a shard is read whole for its
// checksum only if it is small, or if its header has one to compare and it is among the first.
#define SMALL_SHARD_BYTES (2 * LLMC_MIB + LLMC_SHARD_HEADER_BYTES)
#define VERIFIED_BYTES (256 * LLMC_MIB)

static llmc_status no_memory(const char *name, llmc_error *error) {
    return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", name);
}

// ---- One tokenizer for all the files

static bool is_made_by(llmc_tokenizer_record record, const llmc_tokenizer *tokenizer) {
    return record.vocabulary <= llmc_tokenizer_describe(tokenizer)->vocabulary &&
           record.hash == llmc_tokenizer_hash(tokenizer, record.vocabulary);
}

bool llmc_corpus_suits(const llmc_corpus *corpus, const llmc_tokenizer *tokenizer) {
    return !corpus->store->tokenizer.path || is_made_by(corpus->store->tokenizer, tokenizer);
}

// With no tokenizer to compare them with, the files must at least agree with each other.
static llmc_status check_tokenizer(llmc_store *store, llmc_tokenizer_record record,
                                   const llmc_corpus_options *options, llmc_error *error) {
    llmc_tokenizer_record known = store->tokenizer;
    if (!known.path && options->companion) known = options->companion->store->tokenizer;
    store->tokenizer = record;
    if (known.path && known.vocabulary == record.vocabulary && known.hash == record.hash) {
        return LLMC_OK;
    }
    if (options->tokenizer) {
        const llmc_tokenizer_info *info = llmc_tokenizer_describe(options->tokenizer);
        if (is_made_by(record, options->tokenizer)) return LLMC_OK;
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: was made with another tokenizer, of %" PRId64 " tokens, than %s, of "
                         "%" PRId64 ". Tokenize it again, or give its own with --tokenizer",
                         record.path, record.vocabulary, info->name, info->vocabulary);
    }
    if (!known.path) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s: has another tokenizer, of %" PRId64 " tokens, than %s, of %" PRId64
                     ". Use one --tokenizer for all the data",
                     record.path, record.vocabulary, known.path, known.vocabulary);
}

// A base model and its chat model share their ids, but do not lay a chat out alike.
static llmc_status check_chat_template(const char *path, uint64_t recorded,
                                       const llmc_tokenizer *tokenizer, llmc_error *error) {
    uint64_t own = llmc_chat_describe(tokenizer)->hash;
    if (!recorded || !own || recorded == own) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s: its examples were made with another chat template than that of %s. "
                     "Tokenize them again, or give their own tokenizer with --tokenizer",
                     path, llmc_tokenizer_describe(tokenizer)->name);
}

// ---- Text

// The text of a corpus: files, or else bytes in memory.
typedef struct texts {
    char **paths;
    int64_t *parts; // of each
    int64_t count;
    const char *bytes;
    size_t length;
} texts;

// Takes their tokens.
typedef struct spooler {
    llmc_store *store;
    const texts *texts;
    const char *tokenizer_name;
    int32_t delimiter;
    int64_t words;
} spooler;

static llmc_status spool_run(void *user, const llmc_token_run *run, llmc_error *error) {
    spooler *s = user;
    llmc_part *part = &s->store->parts[s->texts->parts[run->file]];
    if (part->tokens == 0) part->spooled_at = s->words;
    part->has_examples |= run->is_example;
    uint32_t words[LLMC_SCAN_WORDS];
    for (int64_t i = 0; i < run->count; i++) {
        if (run->ids[i] >= s->store->vocabulary) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA,
                             "%s: %s gives id %d at offset %" PRId64
                             ", beyond the model's vocabulary of %" PRId64,
                             part->shard.path, s->tokenizer_name, run->ids[i], part->tokens + i,
                             s->store->vocabulary);
        }
        size_t slot = (size_t)i % LLMC_SCAN_WORDS;
        words[slot] = llmc_run_word(run, i, s->delimiter);
        part->hash = llmc_hash_word(part->hash, words[slot]);
        if (slot + 1 < LLMC_SCAN_WORDS && i + 1 < run->count) continue;
        LLMC_TRY(llmc_spool_append(&s->store->spool, words, (slot + 1) * sizeof *words, error));
    }
    part->tokens += run->count;
    s->words += run->count;
    return LLMC_OK;
}

static llmc_status tokenize_with(const llmc_tokenizer *tokenizer, llmc_store *store, const texts *t,
                                 const llmc_corpus_options *options, llmc_error *error) {
    const llmc_tokenizer_info *info = llmc_tokenizer_describe(tokenizer);
    llmc_tokenizer_record record = {store->parts[t->parts[0]].shard.path, info->vocabulary,
                                    llmc_tokenizer_hash(tokenizer, info->vocabulary),
                                    info->delimiter};
    LLMC_TRY(check_tokenizer(store, record, options, error));
    for (int64_t i = 0; i < t->count; i++) store->parts[t->parts[i]].delimiter = info->delimiter;
    store->has_text = true;
    spooler s = {store, t, info->name, .delimiter = store->is_format_1 ? -1 : info->delimiter};
    llmc_text_job job = {.tokenizer = tokenizer,
                         .sink = spool_run,
                         .sink_user = &s,
                         .progress = options->progress,
                         .progress_user = options->user,
                         .warning = &store->warning,
                         .encoding = options->encoding,
                         .takes_any_bytes = store->is_format_1};
    if (t->paths) return llmc_tokenize_files(&job, t->paths, t->count, error);
    return llmc_tokenize_text(&job, store->name, t->bytes, t->length, error);
}

static llmc_status tokenize(llmc_store *store, const texts *t, const llmc_corpus_options *options,
                            llmc_error *error) {
    if (options->tokenizer) return tokenize_with(options->tokenizer, store, t, options, error);
    llmc_tokenizer *bytes;
    LLMC_TRY(llmc_tokenizer_create_bytes(&bytes, error));
    llmc_status status = tokenize_with(bytes, store, t, options, error);
    llmc_tokenizer_destroy(bytes);
    return status;
}

// ---- Shards

// With no tokenizer and no record, a vocabulary of GPT-2's or Llama 3's size, padded or not, tells.
static int32_t shard_delimiter(const llmc_shard_header *header,
                               const llmc_corpus_options *options) {
    if (options->tokenizer) return llmc_tokenizer_describe(options->tokenizer)->delimiter;
    if (header->mark) return header->delimiter;
    if (options->vocabulary >= 50257 && options->vocabulary <= 50304) return 50256;
    return options->vocabulary == 128256 ? 128000 : -1;
}

// Shards that follow each other by name must come from one run of `llmc tokenize`, each with the
// checksum of the one before. Shards that were renamed, or that have no record, are not held to it.
static llmc_status check_set(const llmc_shard *before, const char *path,
                             const llmc_shard_header *header, llmc_error *error) {
    size_t bytes, bytes_before;
    int64_t number = llmc_shard_number(path, &bytes);
    if (number < 0) return LLMC_OK;
    char prefix[LLMC_PATH_BYTES], folder[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_format(prefix, error, "%.*s", (int)bytes, path));
    LLMC_TRY(llmc_path_parent(folder, path, error));
    if (llmc_set_is_half_published(folder, llmc_path_name(prefix))) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: llmc tokenize has not finished replacing these shards. If it was "
                         "killed, run it again",
                         prefix);
    }
    bool follows = before && number > 0 &&
                   llmc_shard_number(before->path, &bytes_before) == number - 1 &&
                   bytes_before == bytes && strncmp(before->path, path, bytes) == 0;
    bool is_renamed = header->mark && header->index != number;
    if (!follows || is_renamed || header->previous == before->checksum) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s and %s were not written together: delete the one that is left from an "
                     "earlier data set, or give it another prefix",
                     before->path, path);
}

static llmc_status inspect_files(llmc_store *store, const llmc_corpus_options *options, texts *t,
                                 llmc_error *error) {
    const llmc_shard *before = NULL;
    for (int64_t i = 0; i < store->part_count; i++) {
        llmc_part *part = &store->parts[i];
        char *path = store->files.paths[i];
        llmc_shard_header header;
        LLMC_TRY(llmc_shard_inspect(path, &part->shard, &header, error));
        if (part->shard.kind == LLMC_NOT_A_SHARD) {
            t->paths[t->count] = path;
            t->parts[t->count++] = i;
            continue;
        }
        part->tokens = header.tokens;
        part->has_examples = part->shard.kind == LLMC_SHARD_EXAMPLES;
        part->delimiter = shard_delimiter(&header, options);
        LLMC_TRY(check_set(before, path, &header, error));
        before = &part->shard;
        llmc_tokenizer_record record = {path, header.vocabulary, header.tokenizer,
                                        header.delimiter};
        if (header.mark) LLMC_TRY(check_tokenizer(store, record, options, error));
        if (part->has_examples) {
            LLMC_TRY(check_chat_template(path, header.chat_template, options->tokenizer, error));
        }
    }
    if (t->count == 0) return LLMC_OK;
    // Text that is read as bytes would not mean what the shards' ids do.
    bool may_be_bytes = store->tokenizer.path || options->vocabulary == LLMC_BYTE_VOCABULARY;
    LLMC_REQUIRE(
        !before || options->tokenizer || may_be_bytes || store->is_format_1, error,
        "%s is text, and needs the tokenizer of %s: give --tokenizer, or choose the shards "
        "alone with a glob",
        t->paths[0], before->path);
    return tokenize(store, t, options, error);
}

// A shard that is not read whole is known by its header's checksum, if any, and a sample.
static llmc_status hash_shards(llmc_store *store, llmc_error *error) {
    uint64_t bytes = 0;
    for (llmc_part *part = store->parts; part < store->parts + store->part_count; part++) {
        if (part->shard.kind == LLMC_NOT_A_SHARD) continue;
        bytes += part->shard.size;
        bool is_verified = part->shard.size <= SMALL_SHARD_BYTES ||
                           (part->shard.checksum && bytes <= VERIFIED_BYTES);
        if (is_verified) LLMC_TRY(llmc_shard_verify(&part->shard, error));
        if (!is_verified || store->is_format_1) {
            LLMC_TRY(llmc_sample_shard(store, part, &part->hash, error));
        }
        if (!store->is_format_1) part->hash ^= part->shard.checksum;
    }
    return LLMC_OK;
}

// ---- The corpus

static llmc_status fill_from_files(llmc_store *store, const llmc_corpus_options *options,
                                   llmc_error *error) {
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
    store->parts->shard.path = store->name;
    texts t = {.parts = &(int64_t){0}, .count = 1, .bytes = text, .length = length};
    return tokenize(store, &t, options, error);
}

static void count_document(void *user, llmc_document document) {
    llmc_corpus *corpus = user;
    llmc_store *store = corpus->store;
    store->documents++;
    if (!document.is_example) return;
    corpus->examples++;
    store->longest_example = llmc_max(store->longest_example, document.tokens);
}

// From `text`, or else from the store's files.
static llmc_status fill(llmc_corpus *corpus, const char *text, size_t length,
                        const llmc_corpus_options *options, llmc_error *error) {
    llmc_store *store = corpus->store;
    LLMC_REQUIRE(options->vocabulary > 0 && options->vocabulary <= LLMC_WORD_ID, error,
                 "%s: cannot be read for a vocabulary of %" PRId64, store->name,
                 options->vocabulary);
    store->vocabulary = options->vocabulary;
    store->is_format_1 = options->is_format_1;
    LLMC_TRY(text ? fill_from_memory(store, text, length, options, error)
                  : fill_from_files(store, options, error));
    for (llmc_part *part = store->parts; part < store->parts + store->part_count; part++) {
        part->start = store->tokens;
        store->tokens += part->tokens;
        store->has_examples |= part->has_examples;
    }
    LLMC_TRY(hash_shards(store, error));
    if (store->has_examples) LLMC_TRY(llmc_visit_documents(store, count_document, corpus, error));
    corpus->tokens = store->tokens;
    llmc_add_range(&corpus->ranges, 0, store->tokens);
    return llmc_buffer_status(&corpus->ranges, error);
}

static llmc_status create(const char *name, llmc_paths *files, const char *text, size_t length,
                          const llmc_corpus_options *options, llmc_corpus **corpus,
                          llmc_error *error) {
    *corpus = NULL;
    llmc_corpus *made = calloc(1, sizeof *made);
    llmc_store *store = made ? calloc(1, sizeof *store) : NULL;
    if (!store) {
        free(made);
        llmc_paths_free(files);
        return no_memory(name, error);
    }
    *store = (llmc_store){.users = 1, .name = strdup(name), .files = *files};
    *files = (llmc_paths){0};
    made->store = store;
    llmc_status status =
        store->name ? fill(made, text, length, options, error) : no_memory(name, error);
    if (status == LLMC_OK) {
        *corpus = made;
    } else {
        llmc_corpus_close(made);
    }
    return status;
}

llmc_status llmc_corpus_from_files(const char *name, llmc_paths *files,
                                   const llmc_corpus_options *options, llmc_corpus **corpus,
                                   llmc_error *error) {
    return create(name, files, NULL, 0, options, corpus, error);
}

llmc_status llmc_corpus_open(const char *pattern, const llmc_corpus_options *options,
                             llmc_corpus **corpus, llmc_error *error) {
    *corpus = NULL;
    llmc_paths files = {0};
    llmc_status status = llmc_paths_add(&files, pattern, LLMC_FOLDER_SHARDS_OR_TEXT, error);
    if (status == LLMC_OK) status = llmc_corpus_from_files(pattern, &files, options, corpus, error);
    llmc_paths_free(&files);
    return status;
}

llmc_status llmc_corpus_from_text(const char *name, const char *text, size_t length,
                                  const llmc_corpus_options *options, llmc_corpus **corpus,
                                  llmc_error *error) {
    return create(name, &(llmc_paths){0}, text ? text : "", length, options, corpus, error);
}

llmc_corpus *llmc_corpus_create_held_out(const llmc_corpus *corpus) {
    llmc_corpus *made = malloc(sizeof *made);
    if (!made) return NULL;
    *made = (llmc_corpus){.store = corpus->store, .is_held_out = true};
    corpus->store->users++;
    return made;
}

void llmc_corpus_close(llmc_corpus *corpus) {
    if (!corpus) return;
    llmc_store *store = corpus->store;
    llmc_buffer_free(&corpus->ranges);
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
    uint64_t hash = (uint64_t)corpus->tokens;
    for (int64_t i = 0; i < store->part_count; i++) {
        hash = llmc_hash_word(hash, store->parts[i].hash);
    }
    return (llmc_corpus_info){.name = store->name,
                              .warning = store->warning.message[0] ? store->warning.message : NULL,
                              .files = store->part_count,
                              .examples = corpus->examples,
                              .tokens = corpus->tokens,
                              .longest_example = store->longest_example,
                              .hash = hash,
                              .tokenizer = store->tokenizer,
                              .has_text = store->has_text,
                              .has_examples = store->has_examples,
                              .has_only_examples =
                                  store->has_examples && corpus->examples == store->documents};
}
