// The files that a file's name, a folder or a glob stands for.
#ifndef LLMC_DATA_PATHS_H
#define LLMC_DATA_PATHS_H

#include "llmc/base/buffer.h"

// Start from zeros.
typedef struct llmc_paths {
    char **paths;
    int64_t count, capacity;
    const char *run_folder; // optional: no folder or glob around it gives a file from it
} llmc_paths;

// Which of a folder's files are wanted.
typedef enum llmc_folder_use {
    LLMC_FOLDER_ALL = 0,
    LLMC_FOLDER_TEXT,           // all but its .bin files
    LLMC_FOLDER_SHARDS_OR_TEXT, // its .bin files, or all if it has none
} llmc_folder_use;

// Appends at least one path, in sorted order. A folder gives the files in and below it, and `**` in
// a glob goes down any number of folders. Neither gives hidden names, or what a training run wrote.
llmc_status llmc_paths_add(llmc_paths *list, const char *pattern, llmc_folder_use use,
                           llmc_error *error);
// Appends a copy of one path.
llmc_status llmc_paths_append(llmc_paths *list, const char *path, llmc_error *error);
// To remove paths, drop each, which leaves NULL in its place, and then close the gaps.
void llmc_paths_drop(llmc_paths *list, int64_t index);
void llmc_paths_close_gaps(llmc_paths *list);
void llmc_paths_free(llmc_paths *list);

#endif
