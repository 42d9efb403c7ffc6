// Byte-pair encoding of one word: the pair of lowest rank merges first, the leftmost on a tie.
#ifndef LLMC_TEXT_BPE_H
#define LLMC_TEXT_BPE_H

#include "llmc/base/buffer.h"
#include "llmc/text/word_table.h"

// A token's bytes, as they decode, in llmc_bpe.spellings.
typedef struct llmc_token {
    uint32_t offset;
    uint16_t length;
    bool is_whole; // a word of these bytes encodes as this token alone
    bool is_added;
} llmc_token;

typedef struct llmc_merge {
    int32_t left, right, merged;
    uint32_t rank; // from 1; 0 in an empty slot
} llmc_merge;

typedef struct llmc_bpe {
    llmc_token *tokens; // by id
    llmc_buffer spellings;
    llmc_word_table words; // the tokens that text can give, by their bytes
    llmc_merge *merges;    // a hash table
    size_t merge_mask;
    // Merging starts from characters, and from bytes only where one has no token, as
    // SentencePiece's does. Its U+2581 is held as the space that it stands for.
    bool by_characters;
    int32_t byte_ids[256];           // -1 drops the byte, as the tokenizers library does
    uint8_t junctions[256][256 / 8]; // whether some merge joins these two bytes
} llmc_bpe;

// One thread's working memory. Start from zeros.
typedef struct llmc_bpe_scratch {
    llmc_buffer symbols, nodes, heap, starts;
} llmc_bpe_scratch;

// The pair's slot, or the empty one where it would go.
llmc_merge *llmc_merge_slot(const llmc_bpe *bpe, int32_t left, int32_t right);

static inline bool llmc_bpe_joins(const llmc_bpe *bpe, char before, char after) {
    return bpe->junctions[(uint8_t)before][(uint8_t)after / 8] >> (uint8_t)after % 8 & 1;
}

// Appends int32_t ids. The word has under 2^31 bytes.
void llmc_bpe_encode(const llmc_bpe *bpe, llmc_bpe_scratch *scratch, const char *word,
                     size_t length, llmc_buffer *ids);
void llmc_bpe_scratch_free(llmc_bpe_scratch *scratch);
void llmc_bpe_free(llmc_bpe *bpe);

#endif
