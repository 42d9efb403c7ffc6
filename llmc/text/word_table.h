// A hash table from byte strings, which it does not own, to token ids.
#ifndef LLMC_TEXT_WORD_TABLE_H
#define LLMC_TEXT_WORD_TABLE_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/random.h"

typedef struct llmc_word {
    const char *bytes; // NULL in an empty slot
    uint32_t length;
    int32_t id;
} llmc_word;

typedef struct llmc_word_table {
    llmc_word *slots; // the owner frees it
    size_t mask;
} llmc_word_table;

// For a table that is at most half full.
static inline size_t llmc_slots_for(size_t entries) {
    size_t slots = 16;
    while (slots < 2 * entries) slots *= 2;
    return slots;
}

static inline bool llmc_word_table_create(llmc_word_table *table, size_t most_entries) {
    table->mask = llmc_slots_for(most_entries) - 1;
    table->slots = calloc(table->mask + 1, sizeof *table->slots);
    return table->slots != NULL;
}

// The word's slot, or the empty one where it would go.
static inline llmc_word *llmc_word_slot(const llmc_word_table *table, const char *bytes,
                                        size_t length) {
    uint64_t hash = length;
    for (size_t i = 0; i < length; i++) hash = (hash + (uint8_t)bytes[i]) * 0x9e3779b97f4a7c15u;
    for (hash = llmc_scramble(hash);; hash++) {
        llmc_word *slot = &table->slots[hash & table->mask];
        if (!slot->bytes || (slot->length == length && !memcmp(slot->bytes, bytes, length))) {
            return slot;
        }
    }
}

static inline void llmc_word_put(llmc_word_table *table, const char *bytes, size_t length,
                                 int32_t id) {
    *llmc_word_slot(table, bytes, length) = (llmc_word){bytes, (uint32_t)length, id};
}

// -1 for a word that is absent.
static inline int32_t llmc_word_id(const llmc_word_table *table, const char *bytes, size_t length) {
    const llmc_word *slot = llmc_word_slot(table, bytes, length);
    return slot->bytes ? slot->id : -1;
}

#endif
