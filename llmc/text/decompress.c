#include "llmc/text/decompress.h"

#include "llmc/base/error.h"

#ifndef LLMC_HAS_LIBARCHIVE

llmc_status llmc_decompressor_open(FILE *file, const char *name, llmc_decompressor **decompressor,
                                   llmc_error *error) {
    (void)file, (void)name, (void)decompressor;
    return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                     "llmc was built without libarchive (Debian: libarchive-dev)");
}

llmc_status llmc_decompress(llmc_decompressor *decompressor, char *to, size_t size, size_t *got,
                            int64_t *taken, llmc_error *error) {
    (void)decompressor, (void)to, (void)size, (void)got, (void)taken;
    return llmc_decompressor_open(NULL, NULL, NULL, error);
}

void llmc_decompressor_close(llmc_decompressor *decompressor) { (void)decompressor; }

#else

#include <archive.h>
#include <stdlib.h>

#include "llmc/parallel/transport.h"

// clang-format off
#define FUNCTIONS(X) X(read_new) X(read_support_filter_gzip) X(read_support_filter_zstd) \
    X(read_support_filter_xz) X(read_support_filter_bzip2) X(read_support_format_raw) \
    X(read_support_format_empty) X(read_open_FILE) X(read_next_header) X(read_data) \
    X(filter_bytes) X(error_string) X(read_free)
// clang-format on
#define DECLARE(name) __typeof__(archive_##name) *(name);
#define LOOK_UP(name) {"archive_" #name, (void *)&d->name},

struct llmc_decompressor {
    FUNCTIONS(DECLARE)
    struct archive *archive;
    const char *name;
    bool is_empty;
    int64_t taken;
};

static llmc_status damaged(const llmc_decompressor *d, llmc_error *error) {
    const char *cause = d->error_string(d->archive);
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: cannot be decompressed: %s", d->name,
                     cause ? cause : "it is cut short or damaged");
}

llmc_status llmc_decompressor_open(FILE *file, const char *name, llmc_decompressor **decompressor,
                                   llmc_error *error) {
    llmc_decompressor *d = *decompressor = calloc(1, sizeof *d);
    if (!d) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", name);
    d->name = name;
    const char *const names[] = {"libarchive.so.13", NULL};
    const llmc_symbol symbols[] = {FUNCTIONS(LOOK_UP){0}};
    if (llmc_load_library("LLMC_ARCHIVE_LIBRARY", names, symbols, error) != LLMC_OK) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED, "libarchive does not load (%s)",
                         llmc_message(error));
    }
    d->archive = d->read_new();
    if (!d->archive) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", name);
    d->read_support_filter_gzip(d->archive);
    d->read_support_filter_zstd(d->archive);
    d->read_support_filter_xz(d->archive);
    d->read_support_filter_bzip2(d->archive);
    // To libarchive, a compressed file is a "raw" archive of one entry.
    d->read_support_format_raw(d->archive);
    d->read_support_format_empty(d->archive);
    if (d->read_open_FILE(d->archive, file) != ARCHIVE_OK) return damaged(d, error);
    struct archive_entry *entry;
    int outcome = d->read_next_header(d->archive, &entry);
    d->is_empty = outcome == ARCHIVE_EOF && !d->error_string(d->archive);
    return outcome == ARCHIVE_OK || d->is_empty ? LLMC_OK : damaged(d, error);
}

llmc_status llmc_decompress(llmc_decompressor *decompressor, char *to, size_t size, size_t *got,
                            int64_t *taken, llmc_error *error) {
    llmc_decompressor *d = decompressor;
    // It returns less than `size` only at the end.
    la_ssize_t bytes = d->is_empty ? 0 : d->read_data(d->archive, to, size);
    if (bytes < 0) return damaged(d, error);
    *got = (size_t)bytes;
    int64_t before = d->taken;
    d->taken = d->filter_bytes(d->archive, -1);
    *taken += d->taken - before;
    return LLMC_OK;
}

void llmc_decompressor_close(llmc_decompressor *decompressor) {
    if (decompressor && decompressor->archive) decompressor->read_free(decompressor->archive);
    free(decompressor);
}

#endif
