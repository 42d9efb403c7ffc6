// Bytes that are written once and then read at random. They stay in memory while they are few, and
// then move to a nameless temporary file.
#ifndef LLMC_DATA_SPOOL_H
#define LLMC_DATA_SPOOL_H

#include "llmc/base/buffer.h"
#include "llmc/base/file.h"

// Zeroed, it is empty. Threads may read at once.
typedef struct llmc_spool {
    llmc_file file;   // the first bytes
    llmc_buffer tail; // the rest
} llmc_spool;

llmc_status llmc_spool_append(llmc_spool *spool, const void *bytes, size_t size, llmc_error *error);
llmc_status llmc_spool_read(const llmc_spool *spool, uint64_t offset, void *to, size_t size,
                            llmc_error *error);
void llmc_spool_free(llmc_spool *spool);

#endif
