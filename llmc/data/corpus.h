// A corpus: the tokens of some files, end to end. Shards are read in place. Text and JSONL are
// tokenized once, into a temporary file when they are large. No shard is held open.
#ifndef LLMC_DATA_CORPUS_H
#define LLMC_DATA_CORPUS_H

#include "llmc/text/documents.h"

typedef struct llmc_corpus llmc_corpus;

typedef struct llmc_corpus_options {
    int64_t vocabulary;              // the model's: an id at or past it is an error
    const llmc_tokenizer *tokenizer; // NULL: text is read with the built-in byte tokenizer
    llmc_text_progress *progress;    // optional
    void *user;
} llmc_corpus_options;

// `pattern` is a file, a folder or a glob. The tokenizer is not needed after the call.
llmc_status llmc_corpus_open(const char *pattern, const llmc_corpus_options *options,
                             llmc_corpus **corpus, llmc_error *error);
// One document of plain text. `name` is for messages.
llmc_status llmc_corpus_from_text(const char *name, const char *text, size_t length,
                                  const llmc_corpus_options *options, llmc_corpus **corpus,
                                  llmc_error *error);
// Accepts NULL.
void llmc_corpus_close(llmc_corpus *corpus);

typedef struct llmc_corpus_info {
    const char *name;
    const char *warning; // a doubt about the input, to show the user; or NULL
    int64_t tokens, files;
    bool has_text;     // some file was tokenized here, so the tokenizer belongs with the model
    bool has_examples; // only replies count, and the document mask is always on
} llmc_corpus_info;

llmc_corpus_info llmc_corpus_describe(const llmc_corpus *corpus);

// Moves the last twentieth, up to 2^20 tokens, into a corpus of its own; examples stay whole.
// `*held_out` is NULL when there is too little to split. The two are closed in any order.
llmc_status llmc_corpus_hold_out(llmc_corpus *corpus, llmc_corpus **held_out, llmc_error *error);

// A string to keep in a checkpoint, with a line of UTF-8 for each file. The caller frees it.
llmc_status llmc_corpus_fingerprint(const llmc_corpus *corpus, char **fingerprint,
                                    llmc_error *error);
// LLMC_ERROR_DATA, naming the first file that differs, unless the corpus holds the tokens that
// `fingerprint` was taken from. Files may have moved.
llmc_status llmc_corpus_compare(const llmc_corpus *corpus, const char *fingerprint,
                                llmc_error *error);

#endif
