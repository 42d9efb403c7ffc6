// A corpus: the tokens of some files, end to end. Shards are read in place. Text and JSONL are
// tokenized once, into a temporary file when they are large. No shard is held open.
#ifndef LLMC_DATA_CORPUS_H
#define LLMC_DATA_CORPUS_H

#include "llmc/data/paths.h"
#include "llmc/text/documents.h"

typedef struct llmc_corpus llmc_corpus;

typedef struct llmc_corpus_options {
    int64_t vocabulary;              // the model's: an id at or past it is an error
    const llmc_tokenizer *tokenizer; // NULL: text is read with the built-in byte tokenizer
    const char *encoding;            // of text files; NULL for UTF-8
    const llmc_corpus *companion;    // optional: another corpus, whose tokenizer this must share
    llmc_text_progress *progress;    // optional
    void *user;
    bool is_format_1; // see format1.h
} llmc_corpus_options;

// Takes over `files`, which has at least one. `name` is for messages. A shard that was made with
// another tokenizer is refused. The tokenizer is not needed after the call.
llmc_status llmc_corpus_from_files(const char *name, llmc_paths *files,
                                   const llmc_corpus_options *options, llmc_corpus **corpus,
                                   llmc_error *error);
// The same for a file, a folder or a glob. A folder gives its shards alone, if it has any.
llmc_status llmc_corpus_open(const char *pattern, const llmc_corpus_options *options,
                             llmc_corpus **corpus, llmc_error *error);
// One document of plain text.
llmc_status llmc_corpus_from_text(const char *name, const char *text, size_t length,
                                  const llmc_corpus_options *options, llmc_corpus **corpus,
                                  llmc_error *error);
// Accepts NULL.
void llmc_corpus_close(llmc_corpus *corpus);

// The tokenizer that some file's tokens came from, as a shard records it.
typedef struct llmc_tokenizer_record {
    const char *path; // of that file; NULL if no file has a record
    int64_t vocabulary;
    uint64_t hash;
    int32_t delimiter;
} llmc_tokenizer_record;

typedef struct llmc_corpus_info {
    const char *name;
    const char *warning; // a doubt about the input, to show the user; or NULL
    int64_t files, examples, tokens;
    int64_t longest_example; // in tokens, held-out examples included
    uint64_t hash;           // of the tokens, by which ranks compare their data
    llmc_tokenizer_record tokenizer;
    bool has_text;          // some file was tokenized here, so the tokenizer belongs with the model
    bool has_examples;      // only replies count, and the document mask is always on
    bool has_only_examples; // and no plain text; false once some are held out
} llmc_corpus_info;

llmc_corpus_info llmc_corpus_describe(const llmc_corpus *corpus);
// False if the corpus is known to have been made with another tokenizer.
bool llmc_corpus_suits(const llmc_corpus *corpus, const llmc_tokenizer *tokenizer);

// Moves a twentieth, up to 2^20 tokens, into a corpus of its own: whole examples, or else
// sequences of `length`, from all over the corpus. The choice does not depend on the run's seed.
// `*held_out` is NULL when there is too little to split. The two are closed in any order.
llmc_status llmc_corpus_hold_out(llmc_corpus *corpus, int64_t length, llmc_corpus **held_out,
                                 llmc_error *error);

// A string of UTF-8 to keep in a checkpoint, which records the files' tokens and how they were
// split. The caller frees it.
llmc_status llmc_corpus_fingerprint(const llmc_corpus *corpus, char **fingerprint,
                                    llmc_error *error);
// LLMC_ERROR_DATA, naming the first file that differs, unless the files hold the tokens that
// `fingerprint` was taken from. They may have moved.
llmc_status llmc_corpus_compare(const llmc_corpus *corpus, const char *fingerprint,
                                llmc_error *error);
// For a corpus that passes that comparison: holds out what was held out then, if anything was.
llmc_status llmc_corpus_split_as_before(llmc_corpus *corpus, const char *fingerprint,
                                        llmc_corpus **held_out, llmc_error *error);

#endif
