// A folder's list of checksums, in the form that `xxhsum -c` reads: a line for each file, with its
// XXH64 in 16 lower-case digits, two spaces and its name.
#ifndef LLMC_CHECKPOINT_CHECKSUMS_H
#define LLMC_CHECKPOINT_CHECKSUMS_H

#include "llmc/ops.h"

#define LLMC_CHECKSUMS_FILE "checksums.xxh64"

// Lists and syncs the checksums of all the folder's files, with that of `last` at the end.
llmc_status llmc_checksums_write(const char *folder, const char *last, llmc_error *error);

// Visits each file of the list in turn. LLMC_ERROR_DATA unless it is whole, and ends with `last`.
typedef llmc_status llmc_checksum_visitor(void *user, const char *path, uint64_t checksum,
                                          llmc_error *error);
llmc_status llmc_checksums_visit(const char *folder, const char *last, llmc_checksum_visitor *visit,
                                 void *user, llmc_error *error);
// A visitor that gives LLMC_ERROR_DATA unless the file matches. It takes no `user`.
llmc_status llmc_checksum_verify(void *user, const char *path, uint64_t checksum,
                                 llmc_error *error);

#endif
