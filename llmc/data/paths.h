// The files that a file's name, a folder or a glob stands for.
#ifndef LLMC_DATA_PATHS_H
#define LLMC_DATA_PATHS_H

#include "llmc/ops.h"

// Start from zeros.
typedef struct llmc_paths {
    char **paths;
    int64_t count, capacity;
} llmc_paths;

// Shards are often kept beside the text that they were made from, so a folder gives one kind.
typedef enum llmc_folder_use {
    LLMC_FOLDER_SHARDS_OR_TEXT = 0, // its .bin files if it has any
    LLMC_FOLDER_TEXT,               // all but those
} llmc_folder_use;

// Appends at least one path, in sorted order. A folder gives the files in and below it, except
// those with hidden names.
llmc_status llmc_paths_add(llmc_paths *list, const char *pattern, llmc_folder_use use,
                           llmc_error *error);
void llmc_paths_free(llmc_paths *list);

#endif
