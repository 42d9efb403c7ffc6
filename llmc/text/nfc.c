// Normalization Form C. Stable text is copied; only the runs around other characters are rebuilt.
#include <stdlib.h>

#include "llmc/text/unicode.h"
#include "llmc/text/unicode_tables.h"

enum { CODE_BITS = 21, CODE_MASK = (1 << CODE_BITS) - 1, CLASS_SHIFT = 56 };
// A Hangul syllable is a lead, a vowel and maybe a final, which is numbered from 1.
enum { SYLLABLE = 0xac00, LEAD = 0x1100, VOWEL = 0x1161, FINAL = 0x11a7 };
enum { LEADS = 19, VOWELS = 21, FINALS = 28 };

static uint32_t mark_value(uint32_t code) {
    return code < 0x300 ? 0 : llmc_range_value(llmc_mark_ranges, llmc_mark_range_count, code);
}

bool llmc_is_nfc_stable(uint32_t code) { return mark_value(code) == 0; }

// The entry whose bits above `shift` are `key`, or 0.
static uint64_t find_entry(const uint64_t *entries, size_t count, int shift, uint64_t key) {
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (entries[middle] >> shift == key) return entries[middle];
        if (entries[middle] >> shift < key) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return 0;
}

// Appends parts, each its combining class, its place and its code: sorting them keeps equal
// classes in order. Syllables stay whole, since composing would only restore them.
static void decompose(llmc_buffer *parts, uint32_t code) {
    uint64_t entry = find_entry(llmc_decompositions, llmc_decomposition_count, 2 * CODE_BITS, code);
    if (entry) {
        decompose(parts, entry >> CODE_BITS & CODE_MASK);
        if (entry & CODE_MASK) decompose(parts, entry & CODE_MASK);
        return;
    }
    uint64_t rank = mark_value(code) % LLMC_UNSTABLE_STARTER;
    uint64_t part = rank << CLASS_SHIFT | (uint64_t)(parts->size / sizeof part) << CODE_BITS | code;
    llmc_buffer_append(parts, &part, sizeof part);
}

static int compare_parts(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

static void order_marks(uint64_t *parts, size_t count) {
    for (size_t first = 0, last = 0; first < count; first = ++last) {
        while (last < count && parts[last] >> CLASS_SHIFT) last++;
        if (last - first > 1) qsort(parts + first, last - first, sizeof *parts, compare_parts);
    }
}

// 0 when the two do not compose.
static uint32_t compose_pair(uint32_t first, uint32_t second) {
    if (first - LEAD < LEADS && second - VOWEL < VOWELS) {
        return SYLLABLE + ((first - LEAD) * VOWELS + second - VOWEL) * FINALS;
    }
    if (first - SYLLABLE < LEADS * VOWELS * FINALS && (first - SYLLABLE) % FINALS == 0 &&
        second - FINAL - 1 < FINALS - 1) {
        return first + second - FINAL;
    }
    uint64_t key = (uint64_t)first << CODE_BITS | second;
    return find_entry(llmc_compositions, llmc_composition_count, CODE_BITS, key) & CODE_MASK;
}

// In place; returns how many parts are left.
static size_t compose(uint64_t *parts, size_t count) {
    uint64_t *starter = NULL;
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t rank = parts[i] >> CLASS_SHIFT;
        bool reaches =
            starter && (starter == &parts[kept - 1] || parts[kept - 1] >> CLASS_SHIFT < rank);
        uint32_t whole = reaches ? compose_pair(*starter & CODE_MASK, parts[i] & CODE_MASK) : 0;
        if (whole) {
            *starter = whole;
            continue;
        }
        if (rank == 0) starter = &parts[kept];
        parts[kept++] = parts[i];
    }
    return kept;
}

// Rebuilds the character at `at` with the unstable ones after it, and returns where they end.
static const char *append_run(llmc_buffer *out, llmc_buffer *scratch, const char *at,
                              const char *end) {
    scratch->size = 0;
    for (const char *first = at; at < end;) {
        llmc_character next = llmc_character_at(at, end);
        if (at > first && llmc_is_nfc_stable(next.code)) break;
        decompose(scratch, next.code);
        at += next.bytes;
    }
    uint64_t *parts = (uint64_t *)scratch->bytes;
    out->failed |= scratch->failed;
    if (!parts) return at;
    size_t count = scratch->size / sizeof *parts;
    order_marks(parts, count);
    count = compose(parts, count);
    for (size_t i = 0; i < count; i++) llmc_append_character(out, parts[i] & CODE_MASK);
    return at;
}

void llmc_append_nfc(llmc_buffer *out, const char *text, const char *end) {
    llmc_buffer scratch = {0};
    const char *starter = text; // the last character that a mark could join
    for (const char *at = text; at < end;) {
        llmc_character next = llmc_character_at(at, end);
        if (llmc_is_nfc_stable(next.code)) {
            starter = next.code == LLMC_STRAY_BYTE ? at + 1 : at;
            at += next.bytes;
        } else {
            llmc_buffer_append(out, text, (size_t)(starter - text));
            text = at = starter = append_run(out, &scratch, starter, end);
        }
    }
    llmc_buffer_append(out, text, (size_t)(end - text));
    llmc_buffer_free(&scratch);
}
