#include "llmc/text/split.h"

#include <string.h>

#include "llmc/text/unicode.h"

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?" // before a word's letters
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define PUNCTUATION " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

llmc_split_pattern llmc_split_pattern_of(const char *expression) {
    static const char *const EXPRESSIONS[] = {
        [LLMC_SPLIT_GPT2] = "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+"
                            "|\\s+(?!\\S)|\\s+",
        [LLMC_SPLIT_LLAMA3] =
            CONTRACTION "|" LEAD "\\p{L}+|\\p{N}{1,3}|" PUNCTUATION "[\\r\\n]*|" SPACES,
        [LLMC_SPLIT_QWEN] = CONTRACTION "|" LEAD "\\p{L}+|\\p{N}|" PUNCTUATION "[\\r\\n]*|" SPACES,
        [LLMC_SPLIT_TEKKEN] = LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER "*|\\p{N}|" PUNCTUATION
                                         "[\\r\\n/]*|" SPACES,
    };
    for (llmc_split_pattern pattern = LLMC_SPLIT_GPT2; pattern <= LLMC_SPLIT_TEKKEN; pattern++) {
        if (strcmp(expression, EXPRESSIONS[pattern]) == 0) return pattern;
    }
    return LLMC_SPLIT_NONE;
}

// As the expressions see it. The end of the text reads as a space of no bytes.
static inline llmc_character peek(const char *at, const char *end) {
    if (at == end) return (llmc_character){0, 0, LLMC_CLASS_SPACE};
    llmc_character next = llmc_character_at(at, end);
    if (next.kind == LLMC_CLASS_NEWER_NUMBER) next.kind = LLMC_CLASS_OTHER;
    return next;
}

static inline const char *skip_class(const char *at, const char *end, uint8_t kind, size_t most) {
    for (llmc_character next; most > 0 && (next = peek(at, end)).kind == kind; most--) {
        at += next.bytes;
    }
    return at;
}

static bool is_line_break(uint32_t code) { return code == '\r' || code == '\n'; }

static uint32_t folded(uint32_t code, bool any_case) {
    enum { LONG_S = 0x17f };
    if (!any_case) return code;
    return code == LONG_S ? 's' : code - 'A' < 26 ? code + ('a' - 'A') : code;
}

// The end of 's, 't, 'm, 'd, 're, 've or 'll, or NULL.
static inline const char *contraction_end(const char *at, const char *end, bool any_case) {
    if (*at++ != '\'') return NULL;
    llmc_character first = peek(at, end), second = peek(at + first.bytes, end);
    uint32_t a = folded(first.code, any_case), b = folded(second.code, any_case);
    if (a == 's' || a == 't' || a == 'm' || a == 'd') return at + first.bytes;
    return ((a == 'r' || a == 'v') && b == 'e') || (a == 'l' && b == 'l') ? at + 2 : NULL;
}

// A run of white space leaves its last character to the word after it, unless it has no other.
static const char *space_end(const char *first, const char *end, bool stop_after_break) {
    const char *at = first, *last = first, *after_break = NULL;
    for (llmc_character next; at < end && (next = peek(at, end)).kind == LLMC_CLASS_SPACE;) {
        last = at;
        at += next.bytes;
        if (is_line_break(next.code)) after_break = at;
    }
    if (stop_after_break && after_break) return after_break;
    return at == end || last == first ? at : last;
}

static const char *gpt2_word_end(const char *at, const char *end) {
    const char *contraction = contraction_end(at, end, false);
    if (contraction) return contraction;
    const char *body = at + (*at == ' ');
    uint8_t kind = peek(body, end).kind;
    return kind == LLMC_CLASS_SPACE ? space_end(at, end, false)
                                    : skip_class(body, end, kind, SIZE_MAX);
}

// Punctuation with the line breaks after it, or else white space.
static const char *non_word_end(const char *at, const char *end, bool takes_slashes) {
    const char *body = at + (*at == ' ');
    const char *next = skip_class(body, end, LLMC_CLASS_OTHER, SIZE_MAX);
    if (next == body) return space_end(at, end, true);
    while (next < end && (is_line_break((uint8_t)*next) || (takes_slashes && *next == '/'))) next++;
    return next;
}

static const char *llama3_word_end(const char *at, const char *end, size_t most_digits) {
    const char *contraction = contraction_end(at, end, true);
    if (contraction) return contraction;
    llmc_character first = peek(at, end);
    if (first.kind == LLMC_CLASS_NUMBER) return skip_class(at, end, first.kind, most_digits);
    if (!is_line_break(first.code)) {
        const char *letters_end = skip_class(at + first.bytes, end, LLMC_CLASS_LETTER, SIZE_MAX);
        if (first.kind == LLMC_CLASS_LETTER || letters_end > at + first.bytes) return letters_end;
    }
    return non_word_end(at, end, false);
}

// Matches UPPER* LOWER+, or else UPPER+. Returns `at` if neither matches.
static const char *cased_letters_end(const char *at, const char *end) {
    const char *lower_end = NULL; // where backtracking would end the first of the two
    llmc_case allowed = LLMC_CASE_BOTH;
    for (;;) {
        llmc_character next = peek(at, end);
        llmc_case letter_case = llmc_case_of(next);
        if (!(letter_case & allowed)) return lower_end ? lower_end : at;
        at += next.bytes;
        if (letter_case & LLMC_CASE_LOWER) lower_end = at;
        if (letter_case == LLMC_CASE_LOWER) allowed = LLMC_CASE_LOWER;
    }
}

static const char *tekken_word_end(const char *at, const char *end) {
    llmc_character first = peek(at, end);
    if (first.kind == LLMC_CLASS_NUMBER) return at + first.bytes;
    bool leads = !llmc_case_of(first) && !is_line_break(first.code);
    const char *letters = leads ? at + first.bytes : at;
    const char *letters_end = cased_letters_end(letters, end);
    return letters_end > letters ? letters_end : non_word_end(at, end, true);
}

const char *llmc_word_end(llmc_split_pattern pattern, const char *at, const char *end) {
    if (pattern == LLMC_SPLIT_GPT2) return gpt2_word_end(at, end);
    if (pattern == LLMC_SPLIT_TEKKEN) return tekken_word_end(at, end);
    return llama3_word_end(at, end, pattern == LLMC_SPLIT_QWEN ? 1 : 3);
}

const char *llmc_digit_piece_end(const char *at, const char *end) {
    for (const char *first = at; at < end;) {
        llmc_character next = llmc_character_at(at, end);
        if (next.kind == LLMC_CLASS_NUMBER || next.kind == LLMC_CLASS_NEWER_NUMBER) {
            return at == first ? at + next.bytes : at;
        }
        at += next.bytes;
    }
    return end;
}
