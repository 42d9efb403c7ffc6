#ifndef LLMC_BASE_UTF8_H
#define LLMC_BASE_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The bytes, 1 to 4, of the valid UTF-8 character that starts `text`, or 0. `size` is at least 1.
size_t llmc_utf8_length(const char *text, size_t size);
// The bytes of the byte-order mark that starts `text`: 3, or 0 if none does.
size_t llmc_utf8_bom_length(const char *text, size_t size);
// Whether a valid character is a control code (C0, DEL or C1), other than a tab or a line feed.
bool llmc_utf8_is_control(const char *character, size_t length);
// Copies text that a terminal could misread: each byte of a control code, and each that is not
// UTF-8, becomes \x1b or the like. It stops when `to` is full, and ends it with a NUL. Returns how
// many bytes of `text` it took.
size_t llmc_utf8_escape(char *to, size_t capacity, const char *text, size_t size);
// Writes a code point, and returns its bytes, 1 to 4.
size_t llmc_utf8_write(char *to, uint32_t code);

#endif
