// XXH64 with a seed of 0, as xxhsum computes it: the checksum of checkpoints and shards.
#ifndef LLMC_BASE_XXH64_H
#define LLMC_BASE_XXH64_H

#include "llmc/base/file.h"

// Of the file's bytes from offset `start` to its end.
llmc_status llmc_xxh64_file(const char *path, uint64_t start, uint64_t *hash, llmc_error *error);

#endif
