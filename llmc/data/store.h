// The inside of a corpus, for the other files of llmc/data/.
#ifndef LLMC_DATA_STORE_H
#define LLMC_DATA_STORE_H

#include "llmc/data/corpus.h"
#include "llmc/data/paths.h"
#include "llmc/data/shard.h"
#include "llmc/data/spool.h"

// One file's tokens.
typedef struct llmc_part {
    const char *path;
    llmc_shard_kind kind; // LLMC_NOT_A_SHARD: its words are in the spool, from `spooled_at`
    int64_t start, tokens, spooled_at;
    uint64_t spooled_hash;
    bool has_examples;
    int32_t delimiter; // marks the documents of a part with no examples; -1 if unknown
} llmc_part;

// What a corpus shares with the slice that is held out of it.
typedef struct llmc_store {
    int users;
    char *name;
    llmc_paths files;
    llmc_part *parts; // one for each file
    int64_t part_count, tokens, vocabulary;
    llmc_spool spool;
    bool has_text, has_examples;
    llmc_error warning;
} llmc_store;

struct llmc_corpus {
    llmc_store *store;
    int64_t first, tokens; // its slice of the store
};

enum { LLMC_SCAN_WORDS = 4096 }; // a block to read on the stack

// Words as in shard.h, with their ids checked. Places count from the start of the store.
llmc_status llmc_store_read(const llmc_store *store, int64_t first, int64_t count, uint32_t *words,
                            llmc_error *error);

static inline uint64_t llmc_hash_word(uint64_t hash, uint32_t word) {
    return ((hash << 23 | hash >> 41) + word + 1) * 0x9e3779b97f4a7c15u;
}

#endif
