#include "llmc/text/decompress.h"

#include "llmc/base/error.h"

#ifndef LLMC_HAS_LIBARCHIVE

llmc_status llmc_decompressor_open(FILE *file, const char *name, bool is_gzip,
                                   llmc_decompressor **decompressor, llmc_error *error) {
    (void)file, (void)name, (void)is_gzip, (void)decompressor;
    return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                     "llmc was built without libarchive (Debian: libarchive-dev)");
}

llmc_status llmc_decompress(llmc_decompressor *decompressor, char *to, size_t size, size_t *got,
                            int64_t *taken, llmc_error *error) {
    (void)decompressor, (void)to, (void)size, (void)got, (void)taken;
    return llmc_decompressor_open(NULL, NULL, false, NULL, error);
}

void llmc_decompressor_close(llmc_decompressor *decompressor) { (void)decompressor; }

#else

#include <archive.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

#include "llmc/base/common.h"
#include "llmc/parallel/transport.h"

// libarchive never checks gzip's CRC, so a damaged file would give wrong text. gzip goes straight
// to zlib, which libarchive loads.
// clang-format off
#define FUNCTIONS(X) X(archive_read_new) X(archive_read_support_filter_zstd) \
    X(archive_read_support_filter_xz) X(archive_read_support_filter_bzip2) \
    X(archive_read_support_format_raw) X(archive_read_support_format_empty) \
    X(archive_read_open_FILE) X(archive_read_next_header) X(archive_read_data) \
    X(archive_filter_bytes) X(archive_error_string) X(archive_read_free) \
    X(gzdopen) X(gzread) X(gzerror) X(gzclose)
// clang-format on
#define DECLARE(name) __typeof__(name) *(name);
#define LOOK_UP(name) {#name, (void *)&d->name},

struct llmc_decompressor {
    FUNCTIONS(DECLARE)
    struct archive *archive; // or else
    gzFile gzip;
    int descriptor; // the one that zlib reads
    const char *name;
    bool is_empty;
    int64_t taken;
};

static llmc_status damaged(const llmc_decompressor *d, llmc_error *error) {
    const char *cause = d->archive ? d->archive_error_string(d->archive) : NULL;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: cannot be decompressed: %s", d->name,
                     cause ? cause : "it is cut short or damaged");
}

static llmc_status open_gzip(llmc_decompressor *d, FILE *file, llmc_error *error) {
    d->descriptor = dup(fileno(file)); // zlib closes it
    d->gzip = d->gzdopen(d->descriptor, "rb");
    if (d->gzip) return LLMC_OK;
    if (d->descriptor >= 0) close(d->descriptor);
    return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory or of open files", d->name);
}

static llmc_status open_archive(llmc_decompressor *d, FILE *file, llmc_error *error) {
    d->archive = d->archive_read_new();
    if (!d->archive) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", d->name);
    d->archive_read_support_filter_zstd(d->archive);
    d->archive_read_support_filter_xz(d->archive);
    d->archive_read_support_filter_bzip2(d->archive);
    // To libarchive, a compressed file is a "raw" archive of one entry.
    d->archive_read_support_format_raw(d->archive);
    d->archive_read_support_format_empty(d->archive);
    if (d->archive_read_open_FILE(d->archive, file) != ARCHIVE_OK) return damaged(d, error);
    struct archive_entry *entry;
    int outcome = d->archive_read_next_header(d->archive, &entry);
    d->is_empty = outcome == ARCHIVE_EOF && !d->archive_error_string(d->archive);
    return outcome == ARCHIVE_OK || d->is_empty ? LLMC_OK : damaged(d, error);
}

llmc_status llmc_decompressor_open(FILE *file, const char *name, bool is_gzip,
                                   llmc_decompressor **decompressor, llmc_error *error) {
    llmc_decompressor *d = *decompressor = calloc(1, sizeof *d);
    if (!d) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", name);
    d->name = name;
    const char *const names[] = {"libarchive.so.13", NULL};
    const llmc_symbol symbols[] = {FUNCTIONS(LOOK_UP){0}};
    if (llmc_load_library("LLMC_ARCHIVE_LIBRARY", names, symbols, error) != LLMC_OK) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED, "libarchive does not load (%s)",
                         llmc_message(error));
    }
    return is_gzip ? open_gzip(d, file, error) : open_archive(d, file, error);
}

llmc_status llmc_decompress(llmc_decompressor *decompressor, char *to, size_t size, size_t *got,
                            int64_t *taken, llmc_error *error) {
    llmc_decompressor *d = decompressor;
    int64_t bytes, before = d->taken;
    int failure = Z_OK;
    // Both give less than `size` only at the end.
    if (d->gzip) {
        bytes = d->gzread(d->gzip, to, (unsigned)size);
        d->gzerror(d->gzip, &failure); // a file that is cut short shows only here
        d->taken = llmc_max(lseek(d->descriptor, 0, SEEK_CUR), 0);
    } else {
        bytes = d->is_empty ? 0 : d->archive_read_data(d->archive, to, size);
        d->taken = d->archive_filter_bytes(d->archive, -1);
    }
    if (bytes < 0 || failure != Z_OK) return damaged(d, error);
    *got = (size_t)bytes;
    *taken += d->taken - before;
    return LLMC_OK;
}

void llmc_decompressor_close(llmc_decompressor *decompressor) {
    llmc_decompressor *d = decompressor;
    if (d && d->archive) d->archive_read_free(d->archive);
    if (d && d->gzip) d->gzclose(d->gzip);
    free(d);
}

#endif
