// The part of file.h that deals with names.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "llmc/base/error.h"
#include "llmc/base/file.h"

bool llmc_exists(const char *path) {
    struct stat facts;
    return lstat(path, &facts) == 0;
}

bool llmc_is_file(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISREG(facts.st_mode);
}

bool llmc_is_folder(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

bool llmc_has_file(const char *folder, const char *name) {
    char path[LLMC_PATH_BYTES];
    return llmc_path_join(path, folder, name, NULL) == LLMC_OK && llmc_is_file(path);
}

llmc_status llmc_path_format(char *path, llmc_error *error, const char *format, ...) {
    char fresh[LLMC_PATH_BYTES];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(fresh, sizeof fresh, format, arguments);
    va_end(arguments);
    if (length < 0 || length >= LLMC_PATH_BYTES) {
        return LLMC_FAIL(error, LLMC_ERROR_FILE, "%.100s...: the path is over %d bytes long", fresh,
                         LLMC_PATH_BYTES - 1);
    }
    memcpy(path, fresh, (size_t)length + 1);
    return LLMC_OK;
}

llmc_status llmc_path_join(char *path, const char *folder, const char *name, llmc_error *error) {
    const char *slash = !folder[0] || llmc_ends_with(folder, "/") ? "" : "/";
    return llmc_path_format(path, error, "%s%s%s", folder, slash, name);
}

llmc_status llmc_path_parent(char *path, const char *child, llmc_error *error) {
    size_t end = strlen(child);
    while (end > 1 && child[end - 1] == '/') end--;
    while (end > 0 && child[end - 1] != '/') end--;
    while (end > 1 && child[end - 1] == '/') end--;
    if (end == 0) return llmc_path_format(path, error, ".");
    return llmc_path_format(path, error, "%.*s", (int)end, child);
}

const char *llmc_path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool llmc_ends_with(const char *text, const char *suffix) {
    size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}
