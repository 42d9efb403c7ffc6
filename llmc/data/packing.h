// Packs whole examples into sequences, in their order.
#ifndef LLMC_DATA_PACKING_H
#define LLMC_DATA_PACKING_H

#include "llmc/data/store.h"

// The words of one sequence: up to its length, and one more for the last target.
typedef struct llmc_span {
    int64_t first; // among the corpus's words; for plain text, a place in the store
    int32_t words, targets;
} llmc_span;

// Start from zeros, and free the spool.
typedef struct llmc_packing {
    llmc_spool spans; // none is without a target
    int64_t count, split_examples;
} llmc_packing;

llmc_status llmc_pack(llmc_packing *packing, const llmc_corpus *corpus, int64_t length,
                      llmc_error *error);

// Whether a packed sequence learns to predict this word from the one before it.
static inline bool llmc_is_packed_target(uint32_t word) {
    return !(word & (LLMC_WORD_STARTS_DOCUMENT | LLMC_WORD_IS_PROMPT));
}

#endif
