// Bytes that grow. A failed allocation is remembered, so a writer checks once, at its end.
#ifndef LLMC_BASE_BUFFER_H
#define LLMC_BASE_BUFFER_H

#include "llmc/ops.h"

// Zeroed, it is empty. Set `size` to 0 to use its memory again.
typedef struct llmc_buffer {
    char *bytes; // NULL until something is added; each addition leaves an uncounted NUL after it
    size_t size, capacity;
    bool failed;
} llmc_buffer;

// Adds `size` unset bytes and returns their address, or NULL when out of memory.
void *llmc_buffer_extend(llmc_buffer *buffer, size_t size);
void llmc_buffer_append(llmc_buffer *buffer, const void *bytes, size_t size);
void llmc_buffer_printf(llmc_buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
// LLMC_ERROR_MEMORY if any addition failed.
llmc_status llmc_buffer_status(const llmc_buffer *buffer, llmc_error *error);
// Writes the bytes as llmc_write_file does, then frees them whatever happens.
llmc_status llmc_buffer_save(llmc_buffer *buffer, const char *path, llmc_error *error);
void llmc_buffer_free(llmc_buffer *buffer);

#endif
