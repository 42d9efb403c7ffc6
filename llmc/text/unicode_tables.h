// Sorted tables for unicode.c and nfc.c.
#ifndef LLMC_TEXT_UNICODE_TABLES_H
#define LLMC_TEXT_UNICODE_TABLES_H

#include "llmc/base/common.h"

// first code point << 8 | a value that holds until the next entry.
extern const uint32_t llmc_class_ranges[]; // an llmc_character_class
extern const uint32_t llmc_case_ranges[];  // an llmc_case
extern const uint32_t llmc_mark_ranges[];  // the combining class, or LLMC_UNSTABLE_STARTER
extern const size_t llmc_class_range_count, llmc_case_range_count, llmc_mark_range_count;

// Of combining class 0, but NFC replaces it or may join it to the character before.
enum { LLMC_UNSTABLE_STARTER = 255 };

uint32_t llmc_range_value(const uint32_t *ranges, size_t count, uint32_t code);

// Three code points of 21 bits each, from the top. Hangul syllables are computed instead.
extern const uint64_t llmc_decompositions[]; // whole, first part, second part or 0
extern const uint64_t llmc_compositions[];   // first part, second part, whole
extern const size_t llmc_decomposition_count, llmc_composition_count;

#endif
