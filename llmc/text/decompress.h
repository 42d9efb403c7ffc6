// gzip, zstd, xz and bzip2, through libarchive. Like MPI, it is used if the build found its header,
// and is loaded when it is first needed.
#ifndef LLMC_TEXT_DECOMPRESS_H
#define LLMC_TEXT_DECOMPRESS_H

#include <stdio.h>

#include "llmc/ops.h"

typedef struct llmc_decompressor llmc_decompressor;

// LLMC_ERROR_UNSUPPORTED says why there is no libarchive. Close the decompressor even after a
// failure, and before `file`. `name` is for messages.
llmc_status llmc_decompressor_open(FILE *file, const char *name, bool is_gzip,
                                   llmc_decompressor **decompressor, llmc_error *error);
// Gives `size` bytes, or fewer at the end, and adds the compressed bytes that it took to `*taken`.
llmc_status llmc_decompress(llmc_decompressor *decompressor, char *to, size_t size, size_t *got,
                            int64_t *taken, llmc_error *error);
// Accepts NULL.
void llmc_decompressor_close(llmc_decompressor *decompressor);

#endif
