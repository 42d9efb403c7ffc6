#include "llmc/base/utf8.h"

#include <stdio.h>
#include <string.h>

size_t llmc_utf8_length(const char *text, size_t size) {
    const unsigned char *bytes = (const unsigned char *)text;
    unsigned lead = bytes[0];
    if (lead < 0x80) return 1;
    size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    if (lead < 0xc2 || lead > 0xf4 || length > size) return 0;
    // The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF.
    unsigned lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    unsigned highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    if (bytes[1] < lowest || bytes[1] > highest) return 0;
    for (size_t i = 2; i < length; i++) {
        if (bytes[i] >> 6 != 2) return 0;
    }
    return length;
}

size_t llmc_utf8_bom_length(const char *text, size_t size) {
    return size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

bool llmc_utf8_is_control(const char *character, size_t length) {
    const unsigned char *bytes = (const unsigned char *)character;
    if (length == 2) return bytes[0] == 0xc2 && bytes[1] < 0xa0; // U+0080 to U+009F
    return bytes[0] == 0x7f || (bytes[0] < ' ' && bytes[0] != '\t' && bytes[0] != '\n');
}

size_t llmc_utf8_escape(char *to, size_t capacity, const char *text, size_t size) {
    enum { LONGEST = 4 }; // of a character, and of an escape
    size_t taken = 0, used = 0;
    while (taken < size && used + LONGEST < capacity) {
        size_t length = llmc_utf8_length(text + taken, size - taken);
        if (length == 0 || llmc_utf8_is_control(text + taken, length)) {
            used += (size_t)snprintf(to + used, LONGEST + 1, "\\x%02x", (unsigned char)text[taken]);
            taken++;
        } else {
            memcpy(to + used, text + taken, length);
            used += length;
            taken += length;
        }
    }
    to[used] = '\0';
    return taken;
}

size_t llmc_utf8_write(char *to, uint32_t code) {
    size_t bytes = 1u + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (size_t i = bytes - 1; i > 0; i--, code >>= 6) to[i] = (char)(0x80 | (code & 0x3f));
    to[0] = (char)(bytes == 1 ? code : 0xff00u >> bytes | code);
    return bytes;
}
