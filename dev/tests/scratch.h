// Tests that make files: each runs in a temporary folder, which is removed at the end.
#ifndef LLMC_TESTS_SCRATCH_H
#define LLMC_TESTS_SCRATCH_H

#include <stdlib.h>
#include <unistd.h>

#include "dev/tests/check.h"
#include "llmc/base/file.h"

#define TEXT_FIXTURES "fixtures/text/"

// Runs `tests` in a new folder, in which `fixtures` links to the repository's.
static inline int run_in_scratch_folder(int (*tests)(void)) {
    char folder[LLMC_PATH_BYTES], fixtures[LLMC_PATH_BYTES];
    const char *parent = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/llmc-test-XXXXXX", parent && *parent ? parent : "/tmp");
    if (!realpath("dev/tests/fixtures", fixtures) || !mkdtemp(folder)) return 1;
    int failed = chdir(folder) != 0 || symlink(fixtures, "fixtures") != 0 || tests() != 0;
    llmc_remove(folder, NULL);
    return failed;
}

// Makes the file's folder too. Unsynced, since tests make many.
static inline bool put_bytes(const char *path, const void *bytes, size_t size) {
    char folder[LLMC_PATH_BYTES];
    llmc_file file = {0};
    bool written = llmc_path_parent(folder, path, NULL) == LLMC_OK &&
                   llmc_make_folder(folder, NULL) == LLMC_OK &&
                   llmc_file_create(&file, path, NULL) == LLMC_OK &&
                   llmc_file_write(&file, bytes, size, NULL) == LLMC_OK;
    llmc_file_close(&file);
    return written;
}

static inline bool put_text(const char *path, const char *text) {
    return put_bytes(path, text, strlen(text));
}

#endif
