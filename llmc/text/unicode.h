// UTF-8, the character classes that split text into words, and NFC.
#ifndef LLMC_TEXT_UNICODE_H
#define LLMC_TEXT_UNICODE_H

#include "llmc/base/buffer.h"

typedef enum llmc_character_class {
    LLMC_CLASS_OTHER = 0,
    LLMC_CLASS_LETTER,
    LLMC_CLASS_NUMBER,
    LLMC_CLASS_SPACE,
    LLMC_CLASS_NEWER_NUMBER, // a number to the Digits pre-tokenizer, but not yet to \p{N}
} llmc_character_class;

// A byte that is not UTF-8 reads as one character with this code, of LLMC_CLASS_OTHER.
enum { LLMC_STRAY_BYTE = 0x110000 };

typedef struct llmc_character {
    uint32_t code;
    uint8_t bytes;
    uint8_t kind; // an llmc_character_class
} llmc_character;

llmc_character llmc_wide_character(const char *at, const char *end);

// The character that starts at `at`, which is before `end`.
static inline llmc_character llmc_character_at(const char *at, const char *end) {
    uint32_t code = (uint8_t)*at;
    if (code >= 0x80) return llmc_wide_character(at, end);
    uint8_t kind = (code | 0x20) - 'a' < 26         ? LLMC_CLASS_LETTER
                   : code - '0' < 10                ? LLMC_CLASS_NUMBER
                   : code == ' ' || code - '\t' < 5 ? LLMC_CLASS_SPACE
                                                    : LLMC_CLASS_OTHER;
    return (llmc_character){code, 1, kind};
}

// Letters with no case, and combining marks, count as both cases.
typedef enum llmc_case {
    LLMC_CASE_NONE = 0,
    LLMC_CASE_UPPER = 1,
    LLMC_CASE_LOWER = 2,
    LLMC_CASE_BOTH = 3,
} llmc_case;

llmc_case llmc_wide_case(uint32_t code);

static inline llmc_case llmc_case_of(llmc_character character) {
    if (character.code >= 0x80) return llmc_wide_case(character.code);
    if (character.kind != LLMC_CLASS_LETTER) return LLMC_CASE_NONE;
    return character.code >= 'a' ? LLMC_CASE_LOWER : LLMC_CASE_UPPER;
}

static inline bool llmc_is_continuation(char byte) { return ((uint8_t)byte & 0xc0) == 0x80; }

// Where the white space that starts the text ends, and where that which ends it starts.
const char *llmc_skip_space(const char *text, const char *end);
const char *llmc_skip_space_backward(const char *text, const char *end);
// The first byte that is not UTF-8, or `end`.
const char *llmc_find_invalid_utf8(const char *text, const char *end);
void llmc_append_character(llmc_buffer *out, uint32_t code);

// NFC leaves such a character apart from all that comes before it.
bool llmc_is_nfc_stable(uint32_t code);
// Appends the text in NFC. Stray bytes stay.
void llmc_append_nfc(llmc_buffer *out, const char *text, const char *end);

#endif
