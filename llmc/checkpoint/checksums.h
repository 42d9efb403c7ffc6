// A folder's list of checksums, in the form that `xxhsum -c` reads: a line for each file, with its
// XXH64 in 16 lower-case digits, two spaces and its name.
#ifndef LLMC_CHECKPOINT_CHECKSUMS_H
#define LLMC_CHECKPOINT_CHECKSUMS_H

#include "llmc/ops.h"

#define LLMC_CHECKSUMS_FILE "checksums.xxh64"

// Lists and syncs the checksums of all the folder's files, with that of `last` at the end.
llmc_status llmc_checksums_write(const char *folder, const char *last, llmc_error *error);
// LLMC_ERROR_DATA unless the list is whole, ends with `last`, and matches the files: all of them,
// or `only` that one.
llmc_status llmc_checksums_verify(const char *folder, const char *last, const char *only,
                                  llmc_error *error);

#endif
