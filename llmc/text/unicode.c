#include "llmc/text/unicode.h"

#include <string.h>

#include "llmc/base/utf8.h"
#include "llmc/text/unicode_tables.h"

uint32_t llmc_range_value(const uint32_t *ranges, size_t count, uint32_t code) {
    while (count > 1) {
        size_t half = count / 2;
        ranges += ranges[half] >> 8 <= code ? half : 0;
        count -= half;
    }
    return *ranges & 0xff;
}

llmc_character llmc_wide_character(const char *at, const char *end) {
    size_t bytes = llmc_utf8_length(at, (size_t)(end - at));
    if (bytes == 0) return (llmc_character){LLMC_STRAY_BYTE, 1, LLMC_CLASS_OTHER};
    uint32_t code = (uint8_t)*at & (0x7fu >> bytes);
    for (size_t i = 1; i < bytes; i++) code = code << 6 | ((uint8_t)at[i] & 0x3f);
    uint32_t kind = llmc_range_value(llmc_class_ranges, llmc_class_range_count, code);
    return (llmc_character){code, (uint8_t)bytes, (uint8_t)kind};
}

llmc_case llmc_wide_case(uint32_t code) {
    return (llmc_case)llmc_range_value(llmc_case_ranges, llmc_case_range_count, code);
}

const char *llmc_skip_space(const char *text, const char *end) {
    while (text < end) {
        llmc_character next = llmc_character_at(text, end);
        if (next.kind != LLMC_CLASS_SPACE) break;
        text += next.bytes;
    }
    return text;
}

const char *llmc_skip_space_backward(const char *text, const char *end) {
    while (end > text) {
        const char *last = end - 1;
        while (last > text && end - last < 4 && llmc_is_continuation(*last)) last--;
        if (llmc_skip_space(last, end) != end) break;
        end = last;
    }
    return end;
}

// Whether the next 32 bytes are there, and are all ASCII.
static bool starts_with_ascii(const char *text, const char *end) {
    uint64_t words[4];
    if (end - text < (ptrdiff_t)sizeof words) return false;
    memcpy(words, text, sizeof words);
    return !((words[0] | words[1] | words[2] | words[3]) & 0x8080808080808080u);
}

const char *llmc_find_invalid_utf8(const char *text, const char *end) {
    while (text < end) {
        while (starts_with_ascii(text, end)) text += 32;
        // A character at a time, through the 32 bytes that were not.
        for (const char *stop = end - text > 32 ? text + 32 : end; text < stop;) {
            size_t bytes = (uint8_t)*text < 0x80 ? 1 : llmc_utf8_length(text, (size_t)(end - text));
            if (bytes == 0) return text;
            text += bytes;
        }
    }
    return text;
}

void llmc_append_character(llmc_buffer *out, uint32_t code) {
    char bytes[4];
    llmc_buffer_append(out, bytes, llmc_utf8_write(bytes, code));
}
