// Files and paths. Every error names the path and the cause. All of the library's writes, syncs
// and renames are made here, by write, pwrite, fsync and rename.
#ifndef LLMC_BASE_FILE_H
#define LLMC_BASE_FILE_H

#include "llmc/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

#define LLMC_PATH_BYTES 4096

// Zeroed, it is closed. Several threads may read one file at once.
typedef struct llmc_file {
    bool is_open;
    int descriptor;
    uint64_t size; // when it was opened, plus what llmc_file_write has added
    char path[LLMC_PATH_BYTES];
} llmc_file;

// Opens a regular file for reading.
llmc_status llmc_file_open(llmc_file *file, const char *path, llmc_error *error);
// A file that ends before offset + bytes gives LLMC_ERROR_DATA.
llmc_status llmc_file_read(const llmc_file *file, uint64_t offset, void *to, size_t bytes,
                           llmc_error *error);

// Both make the file if it is absent; the first also empties it.
llmc_status llmc_file_create(llmc_file *file, const char *path, llmc_error *error);
llmc_status llmc_file_open_to_append(llmc_file *file, const char *path, llmc_error *error);
// At the end, unbuffered.
llmc_status llmc_file_write(llmc_file *file, const void *from, size_t bytes, llmc_error *error);
// Over bytes already written to a file from llmc_file_create, such as its header.
llmc_status llmc_file_overwrite(llmc_file *file, uint64_t offset, const void *from, size_t bytes,
                                llmc_error *error);
llmc_status llmc_file_sync(llmc_file *file, llmc_error *error);
// Closes the file whatever happens. Passes on a failed `status`, and otherwise syncs first.
llmc_status llmc_file_finish(llmc_file *file, llmc_status status, llmc_error *error);
// Accepts a closed file.
void llmc_file_close(llmc_file *file);

typedef enum llmc_lock_outcome {
    LLMC_LOCK_HELD,        // until the file is closed, or the process ends
    LLMC_LOCK_BUSY,        // another holds it, and the file is left closed
    LLMC_LOCK_UNSUPPORTED, // by the file system; the file is open all the same
} llmc_lock_outcome;

// Makes the file if it is absent, and locks it without waiting. The holder may delete it.
llmc_status llmc_file_lock(llmc_file *lock, const char *path, llmc_lock_outcome *outcome,
                           llmc_error *error);

// The caller frees `*bytes`, which ends in an uncounted NUL. A file over `limit` is not read.
llmc_status llmc_read_file(const char *path, size_t limit, char **bytes, size_t *size,
                           llmc_error *error);
// Reads what fits of a file's start into `text`, with a NUL after it, and gives its bytes.
llmc_status llmc_read_head(const char *path, char *text, size_t capacity, size_t *size,
                           llmc_error *error);
// Creates, writes and syncs.
llmc_status llmc_write_file(const char *path, const void *bytes, size_t size, llmc_error *error);
// Renames a file or a folder, then syncs the folder that holds `to`.
llmc_status llmc_rename(const char *from, const char *to, llmc_error *error);
llmc_status llmc_sync_folder(const char *path, llmc_error *error);
// Makes the parents too, and accepts a folder that exists.
llmc_status llmc_make_folder(const char *path, llmc_error *error);
// Removes a file, or a folder with all it holds, following no link. Accepts an absent path.
llmc_status llmc_remove(const char *path, llmc_error *error);

// Visits each name but "." and "..", in strcmp's order, until a visit fails.
typedef llmc_status llmc_folder_visitor(void *user, const char *folder, const char *name,
                                        llmc_error *error);
llmc_status llmc_list_folder(const char *folder, llmc_folder_visitor *visit, void *user,
                             llmc_error *error);

// Visits each regular file under a folder, depth first and in strcmp's order, until a visit fails.
// It follows links, but not round a cycle, and passes over names that start with a dot.
// `is_wanted` is optional. What it rejects is not entered, and is no error if it cannot be opened.
typedef bool llmc_path_filter(void *user, const char *path, bool is_folder);
typedef llmc_status llmc_file_visitor(void *user, const char *path, llmc_error *error);
llmc_status llmc_walk_files(const char *folder, llmc_path_filter *is_wanted,
                            llmc_file_visitor *visit, void *user, llmc_error *error);

// Whether anything has this name, even a broken link.
bool llmc_exists(const char *path);
// These follow links.
bool llmc_is_file(const char *path);
bool llmc_is_folder(const char *path);
bool llmc_has_file(const char *folder, const char *name);

// `path` has LLMC_PATH_BYTES, and may be one of the other arguments.
llmc_status llmc_path_format(char *path, llmc_error *error, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
llmc_status llmc_path_join(char *path, const char *folder, const char *name, llmc_error *error);
// The folder that holds `child`: "." for a bare name.
llmc_status llmc_path_parent(char *path, const char *child, llmc_error *error);
// What follows the last slash.
const char *llmc_path_name(const char *path);
bool llmc_ends_with(const char *text, const char *suffix);

#ifdef __cplusplus
}
#endif
#endif
