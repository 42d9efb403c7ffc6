// What the fuzz targets share: a scratch folder for readers that take paths.
#ifndef LLMC_FUZZ_FUZZ_H
#define LLMC_FUZZ_FUZZ_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/file.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define FUZZ_REQUIRE(condition)                                                                    \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition);                        \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

static inline void fuzz_remove_folder(void);

// Made on the first call, in memory where that is possible, and removed at exit.
static inline const char *fuzz_folder(void) {
    static char folder[64];
    if (!folder[0]) {
        snprintf(folder, sizeof folder, "%s/llmc-fuzz-XXXXXX",
                 llmc_is_folder("/dev/shm") ? "/dev/shm" : "/tmp");
        FUZZ_REQUIRE(mkdtemp(folder));
        atexit(fuzz_remove_folder);
    }
    return folder;
}

static inline void fuzz_remove_folder(void) { llmc_remove(fuzz_folder(), NULL); }

// Writes a file in that folder. The path lasts until the next call.
static inline const char *fuzz_file(const char *name, const void *data, size_t size) {
    static char path[LLMC_PATH_BYTES];
    FUZZ_REQUIRE(llmc_path_join(path, fuzz_folder(), name, NULL) == LLMC_OK);
    FUZZ_REQUIRE(llmc_write_file(path, data, size, NULL) == LLMC_OK);
    return path;
}

#endif
