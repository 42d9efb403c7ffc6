#include "llmc/data/spool.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"

#define MAX_IN_MEMORY (8 * LLMC_MIB)

static llmc_status create_file(llmc_file *file, llmc_error *error) {
    const char *folder = getenv("TMPDIR");
    // /tmp is often held in memory.
    if (!folder || !*folder) folder = access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
    LLMC_TRY(llmc_path_join(file->path, folder, "llmc-tokens-XXXXXX", error));
    file->descriptor = mkstemp(file->path);
    if (file->descriptor < 0) {
        return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: cannot create a temporary file: %s", folder,
                         strerror(errno));
    }
    file->is_open = true;
    unlink(file->path);
    return LLMC_OK;
}

llmc_status llmc_spool_append(llmc_spool *spool, const void *bytes, size_t size,
                              llmc_error *error) {
    llmc_buffer_append(&spool->tail, bytes, size);
    if (spool->tail.size < MAX_IN_MEMORY) return llmc_buffer_status(&spool->tail, error);
    llmc_status status = spool->file.is_open ? LLMC_OK : create_file(&spool->file, error);
    if (status == LLMC_OK) {
        status = llmc_file_write(&spool->file, spool->tail.bytes, spool->tail.size, error);
    }
    spool->tail.size = 0;
    if (status == LLMC_OK || !error) return status;
    return LLMC_FAIL(error, status, "%s; set TMPDIR to a folder with room", error->message);
}

llmc_status llmc_spool_read(const llmc_spool *spool, uint64_t offset, void *to, size_t size,
                            llmc_error *error) {
    int64_t in_file = (int64_t)spool->file.size - (int64_t)offset;
    size_t first = (size_t)llmc_max(0, llmc_min(in_file, (int64_t)size));
    if (first > 0) LLMC_TRY(llmc_file_read(&spool->file, offset, to, first, error));
    if (first < size) {
        memcpy((char *)to + first, spool->tail.bytes + (offset + first - spool->file.size),
               size - first);
    }
    return LLMC_OK;
}

void llmc_spool_free(llmc_spool *spool) {
    llmc_file_close(&spool->file);
    llmc_buffer_free(&spool->tail);
}
