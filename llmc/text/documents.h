// Text and JSONL files to tokens, in order, on all cores and in bounded memory.
#ifndef LLMC_TEXT_DOCUMENTS_H
#define LLMC_TEXT_DOCUMENTS_H

#include "llmc/text/tokenizer.h"

// Some tokens of one document.
typedef struct llmc_token_run {
    const int32_t *ids;
    int64_t count; // at least 1
    int64_t file;  // its index among the paths
    bool starts_document;
    bool is_example; // from a prompt and completion, or from messages
    bool is_prompt;  // part of an example that the loss leaves out
} llmc_token_run;

typedef llmc_status llmc_token_sink(void *user, const llmc_token_run *run, llmc_error *error);

// Called now and then while text is tokenized, and last with done_bytes == total_bytes.
// Until then, a total of 0 means that it is unknown.
typedef void llmc_text_progress(void *user, int64_t done_bytes, int64_t total_bytes,
                                int64_t tokens);

typedef struct llmc_text_job {
    const llmc_tokenizer *tokenizer;
    bool bare; // add no delimiter, BOS or EOS
    llmc_token_sink *sink;
    void *sink_user;
    llmc_text_progress *progress; // optional
    void *progress_user;
    llmc_error *warning;  // optional, and empty at first: gets the first doubt about the input
    const char *encoding; // of the files, as iconv names it; NULL for UTF-8
    bool takes_any_bytes; // see llmc/data/format1.h
} llmc_text_job;

// A path may name a pipe, and "-" is standard input.
llmc_status llmc_tokenize_files(const llmc_text_job *job, char *const *paths, int64_t count,
                                llmc_error *error);
// One document of plain text.
llmc_status llmc_tokenize_text(const llmc_text_job *job, const char *name, const char *text,
                               size_t length, llmc_error *error);

#endif
