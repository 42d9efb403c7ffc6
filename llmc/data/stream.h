// A corpus as an endless stream of sequences. Sequence n is a pure function of n and the options,
// so a position is one integer, whatever the micro-batch size and the number of ranks.
#ifndef LLMC_DATA_STREAM_H
#define LLMC_DATA_STREAM_H

#include "llmc/data/corpus.h"
#include "llmc/llmc.h"

typedef struct llmc_stream llmc_stream; // one thread at a time; streams may share a corpus

typedef enum llmc_order {
    // Training: each epoch is a new permutation of LLMC_ORDER_WHOLE's sequences.
    LLMC_ORDER_SHUFFLED = 0,
    // `-a 1`: llm.c's order, in which each file gives whole groups of sequences and drops the rest.
    // Where llm.c would refuse a file as too short, this is LLMC_ORDER_WHOLE.
    LLMC_ORDER_GROUPED,
    // Scoring: an epoch holds each target once, with padding where the data ends. What was held out
    // comes in one fixed permutation, so that its first sequences stand for all the corpus.
    LLMC_ORDER_WHOLE,
} llmc_order;

typedef struct llmc_stream_options {
    llmc_order order;
    int64_t length;     // tokens in a sequence
    uint64_t seed;      // the run's, for LLMC_ORDER_SHUFFLED
    int64_t group;      // for LLMC_ORDER_GROUPED: micro-batch size * ranks; 0: 1
    bool document_mask; // give document_starts, with a document at each delimiter
} llmc_stream_options;

// A corpus with no target is an error. The corpus must outlive the stream.
llmc_status llmc_stream_open(const llmc_corpus *corpus, const llmc_stream_options *options,
                             llmc_stream **stream, llmc_error *error);
// Accepts NULL.
void llmc_stream_close(llmc_stream *stream);

// A sequence length warm-up (Li et al., 2022). Each of the first `sequences` is then made of short
// pieces of several others, as documents. The pieces double in length, in equal stages, up to half
// a sequence. The same targets come in another order. It serves shuffled plain text alone.
void llmc_stream_warm_up(llmc_stream *stream, int64_t sequences);

typedef struct llmc_stream_info {
    int64_t epoch_sequences; // at least 1; the stream wraps round after these
    int64_t split_examples;  // longer than a sequence, so their ends train without their starts
    int64_t shortest_piece;  // of the warm-up; 0 if there is none
} llmc_stream_info;

llmc_stream_info llmc_stream_describe(const llmc_stream *stream);

// Points `batch` at sequences [first, first + count), in arrays that last until the next read.
llmc_status llmc_stream_read(llmc_stream *stream, int64_t first, int64_t count, llmc_batch *batch,
                             llmc_error *error);
// The counted targets in those sequences. Reads no tokens.
llmc_status llmc_stream_count_targets(const llmc_stream *stream, int64_t first, int64_t count,
                                      int64_t *targets, llmc_error *error);

#endif
