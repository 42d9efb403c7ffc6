#include "llmc/base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/error.h"
#include "llmc/base/file.h"

static bool make_room(llmc_buffer *buffer, size_t size) {
    if (size > SIZE_MAX / 4 - buffer->size) return false;
    size_t needed = buffer->size + size + 1;
    if (needed <= buffer->capacity) return true;
    size_t capacity = needed > 2 * buffer->capacity ? needed + 64 : 2 * buffer->capacity;
    char *bytes = realloc(buffer->bytes, capacity);
    if (!bytes) return false;
    buffer->bytes = bytes;
    buffer->capacity = capacity;
    return true;
}

void *llmc_buffer_extend(llmc_buffer *buffer, size_t size) {
    buffer->failed = buffer->failed || !make_room(buffer, size);
    if (buffer->failed) return NULL;
    char *added = buffer->bytes + buffer->size;
    buffer->size += size;
    added[size] = '\0';
    return added;
}

void llmc_buffer_append(llmc_buffer *buffer, const void *bytes, size_t size) {
    void *added = llmc_buffer_extend(buffer, size);
    if (added && size) memcpy(added, bytes, size);
}

void llmc_buffer_printf(llmc_buffer *buffer, const char *format, ...) {
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    char *added = llmc_buffer_extend(buffer, length);
    if (added) vsnprintf(added, length + 1, format, again);
    va_end(again);
    va_end(arguments);
}

llmc_status llmc_buffer_status(const llmc_buffer *buffer, llmc_error *error) {
    return buffer->failed ? LLMC_NO_MEMORY(error) : LLMC_OK;
}

llmc_status llmc_buffer_save(llmc_buffer *buffer, const char *path, llmc_error *error) {
    llmc_status status = llmc_buffer_status(buffer, error);
    if (status == LLMC_OK) status = llmc_write_file(path, buffer->bytes, buffer->size, error);
    llmc_buffer_free(buffer);
    return status;
}

void llmc_buffer_free(llmc_buffer *buffer) {
    free(buffer->bytes);
    *buffer = (llmc_buffer){0};
}
