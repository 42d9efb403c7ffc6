// A corpus with a stream on it, for the tests of llmc/data/.
#ifndef LLMC_TESTS_OPEN_STREAM_H
#define LLMC_TESTS_OPEN_STREAM_H

#include "dev/tests/scratch.h"
#include "llmc/base/error.h"
#include "llmc/data/stream.h"

static llmc_error error;
static llmc_corpus *corpus;
static llmc_stream *stream;
static llmc_batch batch;

static inline void close_stream(void) {
    llmc_stream_close(stream);
    llmc_corpus_close(corpus);
    stream = NULL;
    corpus = NULL;
}

// Each of these closes what was open before. Text is read as bytes.
static inline llmc_status open_corpus(const char *pattern, int64_t vocabulary) {
    close_stream();
    llmc_corpus_options options = {.vocabulary = vocabulary};
    return llmc_corpus_open(pattern, &options, &corpus, &error);
}

static inline llmc_status open_stream(const char *pattern, int64_t vocabulary,
                                      llmc_stream_options options) {
    LLMC_TRY(open_corpus(pattern, vocabulary));
    return llmc_stream_open(corpus, &options, &stream, &error);
}

static inline llmc_status read_batch(int64_t first, int64_t count) {
    return llmc_stream_read(stream, first, count, &batch, &error);
}

static inline int64_t epoch_sequences(void) { return llmc_stream_describe(stream).epoch_sequences; }

// Whether the batch just read from `first` has `expected` targets, and the stream knows it.
static inline bool counts_targets(int64_t first, int64_t expected) {
    int64_t told, seen = 0;
    CHECK_OK(llmc_stream_count_targets(stream, first, batch.sequences, &told, &error));
    for (int64_t i = 0; i < batch.sequences * batch.length; i++) {
        seen += batch.targets[i] != LLMC_IGNORE_INDEX;
    }
    return told == expected && seen == expected;
}

#endif
