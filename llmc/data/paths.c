#include "llmc/data/paths.h"

#include <errno.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "llmc/base/error.h"
#include "llmc/base/file.h"

static llmc_status add_path(void *user, const char *path, llmc_error *error) {
    llmc_paths *list = user;
    if (list->count == list->capacity) {
        int64_t capacity = 2 * list->capacity + 16;
        char **grown = realloc(list->paths, (size_t)capacity * sizeof *grown);
        if (!grown) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", path);
        list->paths = grown;
        list->capacity = capacity;
    }
    list->paths[list->count] = strdup(path);
    if (!list->paths[list->count]) {
        return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", path);
    }
    list->count++;
    return LLMC_OK;
}

static llmc_status keep_one_kind(llmc_paths *list, int64_t first, const char *folder,
                                 llmc_folder_use use, llmc_error *error) {
    bool any = false, has_training = false, has_validation = false;
    for (int64_t i = first; i < list->count && use != LLMC_FOLDER_TEXT; i++) {
        const char *name = llmc_path_name(list->paths[i]);
        if (!llmc_ends_with(name, ".bin")) continue;
        any = true;
        has_training |= strstr(name, "train_") || strstr(name, "train.");
        has_validation |= strstr(name, "val_") || strstr(name, "val.");
    }
    LLMC_REQUIRE(!has_training || !has_validation, error,
                 "%s: holds both training and validation shards: choose with a glob, such as "
                 "-i '%s/*train*.bin' -j '%s/*val*.bin'",
                 folder, folder, folder);
    int64_t kept = first;
    for (int64_t i = first; i < list->count; i++) {
        if (llmc_ends_with(list->paths[i], ".bin") != any) {
            free(list->paths[i]);
        } else {
            list->paths[kept++] = list->paths[i];
        }
    }
    list->count = kept;
    return LLMC_OK;
}

static llmc_status add_file_or_folder(llmc_paths *list, const char *path, llmc_folder_use use,
                                      llmc_error *error) {
    if (!llmc_is_folder(path)) return add_path(list, path, error);
    int64_t first = list->count;
    LLMC_TRY(llmc_walk_files(path, add_path, list, error));
    return keep_one_kind(list, first, path, use, error);
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static llmc_status add_matches(llmc_paths *list, const char *pattern, llmc_folder_use use,
                               llmc_error *error) {
    glob_t found = {0};
    llmc_status status = LLMC_OK;
    if (glob(pattern, GLOB_NOSORT | GLOB_TILDE, NULL, &found) == 0) {
        // glob's own order would follow the locale.
        qsort(found.gl_pathv, found.gl_pathc, sizeof *found.gl_pathv, compare_paths);
        for (size_t i = 0; i < found.gl_pathc && status == LLMC_OK; i++) {
            status = add_file_or_folder(list, found.gl_pathv[i], use, error);
        }
    }
    globfree(&found);
    return status;
}

llmc_status llmc_paths_add(llmc_paths *list, const char *pattern, llmc_folder_use use,
                           llmc_error *error) {
    struct stat facts;
    int64_t first = list->count;
    bool exists = strcmp(pattern, "-") == 0 || stat(pattern, &facts) == 0;
    const char *cause = exists                    ? "holds no files to read"
                        : strpbrk(pattern, "*?[") ? "matches no files"
                                                  : strerror(errno);
    LLMC_TRY(exists ? add_file_or_folder(list, pattern, use, error)
                    : add_matches(list, pattern, use, error));
    if (list->count > first) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: %s", pattern, cause);
}

void llmc_paths_free(llmc_paths *list) {
    for (int64_t i = 0; i < list->count; i++) free(list->paths[i]);
    free(list->paths);
    *list = (llmc_paths){0};
}
