// The inside of a corpus, for the other files of llmc/data/.
#ifndef LLMC_DATA_STORE_H
#define LLMC_DATA_STORE_H

#include "llmc/data/corpus.h"
#include "llmc/data/shard.h"
#include "llmc/data/spool.h"

// ---- The store: the words of all the files, end to end. An offset in it is a "place".

// One file's tokens.
typedef struct llmc_part {
    llmc_shard shard; // LLMC_NOT_A_SHARD: its words are in the spool, from `spooled_at`
    int64_t start, tokens, spooled_at;
    uint64_t hash;
    bool has_examples;
    int32_t delimiter; // marks the documents of a part with no examples; -1 if unknown
} llmc_part;

// What a corpus shares with the one that is held out of it.
typedef struct llmc_store {
    int users;
    char *name;
    llmc_paths files;
    llmc_part *parts; // one for each file
    int64_t part_count, tokens, vocabulary;
    int64_t documents, longest_example; // counted only if it has examples
    llmc_tokenizer_record tokenizer;
    llmc_spool spool;
    bool has_text, has_examples, is_format_1;
    llmc_error warning;
} llmc_store;

enum { LLMC_SCAN_WORDS = 4096 }; // a block to read on the stack

const llmc_part *llmc_part_at(const llmc_store *store, int64_t place);
// Words as in shard.h, with their ids checked.
llmc_status llmc_store_read(const llmc_store *store, int64_t first, int64_t count, uint32_t *words,
                            llmc_error *error);
// A hash of all of a small shard's words, or of 16 blocks of a large one's.
llmc_status llmc_sample_shard(const llmc_store *store, const llmc_part *part, uint64_t *hash,
                              llmc_error *error);

typedef struct llmc_document {
    int64_t first, tokens;
    bool is_example; // it starts with a prompt
} llmc_document;

typedef void llmc_document_visitor(void *user, llmc_document document);
llmc_status llmc_visit_documents(const llmc_store *store, llmc_document_visitor *visit, void *user,
                                 llmc_error *error);

// ---- A corpus: some ranges of a store

typedef struct llmc_range {
    int64_t first, tokens; // in the store
    int64_t start;         // the sum over the ranges before: of tokens, or in a stream of sequences
} llmc_range;

// In plain text, a range shares its last token with the range that follows it in the store: it is
// the last target of one, and the first input of the other.
struct llmc_corpus {
    llmc_store *store;
    llmc_buffer ranges; // of llmc_range, in order
    int64_t tokens, examples;
    int64_t split_length; // what llmc_corpus_hold_out was given; 0 if nothing is held out
    bool is_held_out;
};

static inline int64_t llmc_range_count(const llmc_buffer *ranges) {
    return (int64_t)(ranges->size / sizeof(llmc_range));
}

// Appends the store's words [first, end), if there are any.
void llmc_add_range(llmc_buffer *ranges, int64_t first, int64_t end);
// The last range whose `start` is at most `offset`.
const llmc_range *llmc_range_at(const llmc_buffer *ranges, int64_t offset);
// Words [first, first + count) of the corpus's ranges, end to end.
llmc_status llmc_corpus_read(const llmc_corpus *corpus, int64_t first, int64_t count,
                             uint32_t *words, llmc_error *error);
// An empty corpus on the same store, to hold out; NULL when out of memory.
llmc_corpus *llmc_corpus_create_held_out(const llmc_corpus *corpus);

#endif
