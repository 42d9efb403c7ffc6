// Added tokens, which are cut out of text before it is split and merged.
#ifndef LLMC_TEXT_ADDED_H
#define LLMC_TEXT_ADDED_H

#include "llmc/base/buffer.h"

enum { LLMC_LONGEST_ADDED_BYTES = 256 };

typedef struct llmc_added_token {
    int32_t id;
    bool strips_left, strips_right; // it swallows the white space on that side
    bool is_special;                // a control token, which a user's message must not forge
} llmc_added_token;

// A trie. Zeroed, it is empty; `nodes` records a failed allocation, and the owner frees it.
typedef struct llmc_added_set {
    llmc_buffer nodes;
    uint32_t roots[256]; // by first byte; nodes are numbered from 1
} llmc_added_set;

void llmc_added_put(llmc_added_set *set, const char *text, size_t length, llmc_added_token token);
// The length of the longest token that starts at `at`, or 0.
size_t llmc_added_match(const llmc_added_set *set, const char *at, const char *end,
                        llmc_added_token *token);

// The leftmost token in the text, with the white space that it swallows. With none, the id is -1
// and `start` and `end` are the text's end.
typedef struct llmc_added_span {
    const char *start, *end;
    int32_t id;
    const char *match_end; // before the white space, in which the next token may start
    bool is_special;
} llmc_added_span;

llmc_added_span llmc_added_find(const llmc_added_set *set, const char *text, const char *end);

#endif
