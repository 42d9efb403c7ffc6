#include "llmc/data/paths.h"

#include <errno.h>
#include <fnmatch.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/file.h"
#include "llmc/checkpoint/log.h"

// ---- The list

llmc_status llmc_paths_append(llmc_paths *list, const char *path, llmc_error *error) {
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

void llmc_paths_drop(llmc_paths *list, int64_t index) {
    free(list->paths[index]);
    list->paths[index] = NULL;
}

void llmc_paths_close_gaps(llmc_paths *list) {
    int64_t kept = 0;
    for (int64_t i = 0; i < list->count; i++) {
        if (list->paths[i]) list->paths[kept++] = list->paths[i];
    }
    list->count = kept;
}

void llmc_paths_free(llmc_paths *list) {
    for (int64_t i = 0; i < list->count; i++) free(list->paths[i]);
    free(list->paths);
    *list = (llmc_paths){0};
}

// ---- A path, a name at a time

static const char *after_name(const char *path) {
    path += strcspn(path, "/");
    return path + strspn(path, "/");
}

static bool first_names_match(const char *pattern, const char *path) {
    char glob[LLMC_PATH_BYTES], name[LLMC_PATH_BYTES];
    snprintf(glob, sizeof glob, "%.*s", (int)strcspn(pattern, "/"), pattern);
    snprintf(name, sizeof name, "%.*s", (int)strcspn(path, "/"), path);
    return fnmatch(glob, name, 0) == 0;
}

// ---- What a run wrote

// Whether the first name in `path` is one that a run gives to its output.
static bool starts_with_run_name(const char *path) {
    static const char *const NAMES[] = {LLMC_MAIN_LOG, LLMC_METRICS_LOG, LLMC_SAMPLES_LOG,
                                        LLMC_RUN_FILE, "report.html",    "events.out.*",
                                        "step_[0-9]*", "DONE_[0-9]*",    "latest"};
    for (size_t i = 0; i < LLMC_COUNT(NAMES); i++) {
        if (first_names_match(NAMES[i], path)) return true;
    }
    return false;
}

static bool is_same_folder(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

// A folder or a glob that is being expanded.
typedef struct search {
    llmc_paths *list;
    llmc_folder_use use;
    size_t named_bytes; // the start of each path, which the user spelled out

    // While a `**` is matched: the glob from its name on, and the length of the folder before it.
    const char *deep_glob;
    size_t root_bytes;
} search;

// Below what the user spelled out, this run's folder is left out whole. Any other folder with a
// run's logs may hold the user's data too, and loses only the run's own names.
static bool is_run_output(const search *s, const char *path) {
    const char *run_folder = s->list->run_folder;
    for (const char *name = path; *name; name = after_name(name)) {
        size_t offset = (size_t)(name - path);
        if (offset < s->named_bytes) continue;
        char folder[LLMC_PATH_BYTES];
        snprintf(folder, sizeof folder, "%.*s.", (int)offset, path);
        if (run_folder && offset > s->named_bytes && is_same_folder(folder, run_folder)) {
            return true;
        }
        if (starts_with_run_name(name) && llmc_has_file(folder, LLMC_MAIN_LOG) &&
            llmc_has_file(folder, LLMC_METRICS_LOG)) {
            return true;
        }
    }
    return false;
}

// ---- Folders and globs

// As fnmatch, a name at a time. `**` stands for any number of folders, and `**.txt` is `**/*.txt`.
// A folder that matches gives all that is below it.
static bool matches(const char *pattern, const char *path) {
    if (!*pattern || !*path) return !*pattern;
    bool is_deep = strncmp(pattern, "**", 2) == 0;
    if (is_deep && matches(pattern, after_name(path))) return true;
    if (is_deep && strcspn(pattern, "/") == 2) return matches(after_name(pattern), path);
    return first_names_match(pattern, path) && matches(after_name(pattern), after_name(path));
}

static bool is_wanted(void *user, const char *path, bool is_folder) {
    const search *s = user;
    if (s->deep_glob && !is_folder) {
        const char *below = path + s->root_bytes;
        if (!matches(s->deep_glob, below + strspn(below, "/"))) return false;
    }
    return !is_run_output(s, path);
}

static llmc_status add_found_file(void *user, const char *path, llmc_error *error) {
    const search *s = user;
    return llmc_paths_append(s->list, path, error);
}

static llmc_status add_folder(search *s, const char *folder, llmc_error *error) {
    llmc_paths *list = s->list;
    int64_t first = list->count;
    s->root_bytes = strlen(folder);
    LLMC_TRY(llmc_walk_files(folder, is_wanted, add_found_file, s, error));
    if (s->use == LLMC_FOLDER_ALL) return LLMC_OK;
    bool wants_shards = false;
    for (int64_t i = first; i < list->count && s->use == LLMC_FOLDER_SHARDS_OR_TEXT; i++) {
        wants_shards |= llmc_ends_with(list->paths[i], ".bin");
    }
    for (int64_t i = first; i < list->count; i++) {
        if (llmc_ends_with(list->paths[i], ".bin") != wants_shards) llmc_paths_drop(list, i);
    }
    llmc_paths_close_gaps(list);
    return LLMC_OK;
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

// The length of the folders before the first `mark` in a pattern, with their last slash.
static size_t folders_before(const char *pattern, const char *mark) {
    while (mark > pattern && mark[-1] != '/') mark--;
    return (size_t)(mark - pattern);
}

// glob(3) knows no `**`. It finds the folders before one, and those are walked.
static llmc_status add_glob(search *s, const char *pattern, llmc_error *error) {
    char shallow[LLMC_PATH_BYTES];
    const char *stars = strstr(pattern, "**");
    size_t bytes = stars ? folders_before(pattern, stars) : strlen(pattern);
    LLMC_TRY(llmc_path_format(shallow, error, "%.*s", (int)bytes, pattern));
    s->deep_glob = stars ? pattern + bytes : NULL;
    int named_folders = 0;
    for (size_t i = 0; i < strcspn(pattern, "*?["); i++) named_folders += pattern[i] == '/';

    glob_t found = {0};
    llmc_status status = LLMC_OK;
    if (glob(bytes ? shallow : "./", GLOB_NOSORT | GLOB_TILDE, NULL, &found) == 0) {
        // glob's own order would follow the locale.
        qsort(found.gl_pathv, found.gl_pathc, sizeof *found.gl_pathv, compare_paths);
    }
    for (size_t i = 0; i < found.gl_pathc && status == LLMC_OK; i++) {
        const char *path = found.gl_pathv[i], *rest = path;
        for (int j = 0; j < (bytes ? named_folders : 1); j++) rest = after_name(rest);
        s->named_bytes = (size_t)(rest - path);
        if (llmc_is_folder(path)) {
            status = add_folder(s, path, error);
        } else if (!s->deep_glob && !is_run_output(s, path)) {
            status = llmc_paths_append(s->list, path, error);
        }
    }
    globfree(&found);
    return status;
}

llmc_status llmc_paths_add(llmc_paths *list, const char *pattern, llmc_folder_use use,
                           llmc_error *error) {
    struct stat facts;
    if (strcmp(pattern, "-") == 0) return llmc_paths_append(list, pattern, error);
    bool exists = stat(pattern, &facts) == 0;
    if (exists && !S_ISDIR(facts.st_mode)) return llmc_paths_append(list, pattern, error);
    const char *cause = exists                    ? "holds no files to read"
                        : strpbrk(pattern, "*?[") ? "matches no files"
                                                  : strerror(errno);
    int64_t first = list->count;
    search s = {list, use, .named_bytes = strlen(pattern) + !llmc_ends_with(pattern, "/")};
    LLMC_TRY(exists ? add_folder(&s, pattern, error) : add_glob(&s, pattern, error));
    if (list->count > first) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: %s", pattern, cause);
}
