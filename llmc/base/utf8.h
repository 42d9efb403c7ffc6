#ifndef LLMC_BASE_UTF8_H
#define LLMC_BASE_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The bytes, 1 to 4, of the valid UTF-8 character that starts `text`, or 0. `size` is at least 1.
size_t llmc_utf8_length(const char *text, size_t size);
// Whether a valid character is a control code (C0, DEL or C1), other than a tab or a line feed.
bool llmc_utf8_is_control(const char *character, size_t length);
// Writes a code point, and returns its bytes, 1 to 4.
size_t llmc_utf8_write(char *to, uint32_t code);

#endif
