#include "llmc/data/selection.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/data/shard.h"
#include "llmc/text/input.h"

static bool is_shard(const char *path) { return llmc_ends_with(path, ".bin"); }

// Drops files for one reason, and tells the user of them in one note.
typedef struct dropped {
    int64_t count;
    llmc_error first; // its path
} dropped;

static void drop(dropped *d, llmc_paths *list, int64_t index) {
    if (d->count++ == 0) llmc_set_message(&d->first, "%s", list->paths[index]);
    llmc_paths_drop(list, index);
}

static void tell(const llmc_selection *selection, dropped *d, const char *reason) {
    if (d->count == 0) return;
    char *first = d->first.message;
    if (d->count > 1) llmc_set_message(&d->first, "%s and %" PRId64 " more", first, d->count - 1);
    llmc_set_message(&d->first, "%s: %s", first, reason);
    selection->note(first);
}

// ---- Files that hold the same data

// A file is known by one of these keys; 0 is none.
typedef enum key_kind {
    SAME_FILE, // its inode
    TEXT,      // of a file that is no shard, its llmc_source_hash
    SOURCES,   // of a shard, those hashes of the files that it was made from
} key_kind;

// Fills LLMC_SHARD_SOURCES keys at most, and gives their number.
static int keys_of(const char *path, key_kind kind, uint64_t *keys) {
    struct stat facts;
    if (kind == SOURCES) {
        llmc_shard shard;
        llmc_shard_header header;
        if (!is_shard(path) || llmc_shard_inspect(path, &shard, &header, NULL) != LLMC_OK) return 0;
        memcpy(keys, header.sources, sizeof header.sources);
        int count = 0;
        while (count < LLMC_SHARD_SOURCES && keys[count]) count++;
        return count;
    }
    if (kind == TEXT) {
        *keys = is_shard(path) ? 0 : llmc_source_hash(path);
    } else if (strcmp(path, "-") == 0) {
        *keys = 1;
    } else {
        *keys =
            stat(path, &facts) ? 0 : llmc_hash_word(llmc_hash_word(0, facts.st_dev), facts.st_ino);
    }
    return *keys != 0;
}

static int compare_keys(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

// Drops each file of `list` whose key of kind `own` is a key of kind `theirs` among `others`.
static llmc_status drop_matches(llmc_paths *list, key_kind own, const llmc_paths *others,
                                key_kind theirs, dropped *d, llmc_error *error) {
    uint64_t keys[LLMC_SHARD_SOURCES];
    llmc_buffer known = {0};
    for (int64_t i = 0; i < others->count; i++) {
        size_t count = (size_t)keys_of(others->paths[i], theirs, keys);
        llmc_buffer_append(&known, keys, count * sizeof *keys);
    }
    size_t known_count = known.size / sizeof *keys;
    if (known_count > 0) qsort(known.bytes, known_count, sizeof *keys, compare_keys);
    for (int64_t i = 0; i < list->count && known_count > 0; i++) {
        bool is_known = false;
        for (int j = keys_of(list->paths[i], own, keys) - 1; j >= 0 && !is_known; j--) {
            is_known = bsearch(&keys[j], known.bytes, known_count, sizeof *keys, compare_keys);
        }
        if (is_known) drop(d, list, i);
    }
    llmc_paths_close_gaps(list);
    llmc_status status = llmc_buffer_status(&known, error);
    llmc_buffer_free(&known);
    return status;
}

// ---- Splits, by name

typedef enum split { NO_SPLIT = 0, TRAIN, VALIDATION, TEST } split;

typedef struct split_name {
    split split;
    size_t offset; // of its word in the path
} split_name;

static bool is_letter(char byte) { return isalpha((uint8_t)byte) || (uint8_t)byte >= 0x80; }

// The last word from `offset` on that names a split. A word is a run of letters.
static split_name find_split(const char *path, size_t offset) {
    static const struct {
        const char *word;
        split split;
    } WORDS[] = {{"train", TRAIN},      {"training", TRAIN},        {"val", VALIDATION},
                 {"valid", VALIDATION}, {"validation", VALIDATION}, {"test", TEST}};
    split_name found = {NO_SPLIT, 0};
    while (path[offset]) {
        size_t length = 0;
        while (is_letter(path[offset + length])) length++;
        for (size_t i = 0; i < LLMC_COUNT(WORDS); i++) {
            const char *word = WORDS[i].word;
            if (length == strlen(word) && strncasecmp(path + offset, word, length) == 0) {
                found = (split_name){WORDS[i].split, offset};
            }
        }
        offset += length ? length : 1;
    }
    return found;
}

// The whole words that start every path. They tell no file from another, as in /home/test/.
static size_t shared_bytes(const llmc_paths *list) {
    const char *first = list->paths[0];
    size_t bytes = strlen(first);
    for (int64_t i = 1; i < list->count; i++) {
        while (strncmp(first, list->paths[i], bytes) != 0) bytes--;
    }
    while (bytes > 0 && is_letter(first[bytes - 1])) bytes--;
    return bytes;
}

// A shard's name is enough. A text's may be a title, or source code's, so it counts only for .txt
// and rows beside a training split that is named alike, as wiki.valid.txt is beside wiki.train.txt.
static void name_splits(const llmc_paths *list, split_name *names) {
    size_t shared = shared_bytes(list);
    for (int64_t i = 0; i < list->count; i++) {
        llmc_file_type type = llmc_type_of(list->paths[i]);
        bool may_be_split =
            is_shard(list->paths[i]) || type == LLMC_TYPE_TXT || type == LLMC_TYPE_ROWS;
        if (may_be_split) names[i] = find_split(list->paths[i], shared);
    }
    int64_t first_train = 0;
    while (first_train < list->count && names[first_train].split != TRAIN) first_train++;
    for (int64_t i = 0; i < list->count; i++) {
        if (names[i].split <= TRAIN || is_shard(list->paths[i])) continue;
        bool has_twin = false;
        for (int64_t j = first_train; j < list->count && !has_twin; j++) {
            has_twin = names[j].split == TRAIN && names[j].offset == names[i].offset &&
                       strncmp(list->paths[i], list->paths[j], names[i].offset) == 0;
        }
        if (!has_twin) names[i].split = NO_SPLIT;
    }
}

// ---- One pattern's files

typedef struct selector {
    const llmc_selection *selection;
    llmc_paths *files; // chosen so far
    bool is_training;
    llmc_paths *validation; // gets the validation split; NULL if it is not wanted
} selector;

// Text that no shard records as its source may still be one: a pipe or another program made them.
static llmc_status check_mixture(const selector *s, const char *pattern, const llmc_paths *found,
                                 const split_name *names, llmc_error *error) {
    const char *text = NULL, *shard = NULL, *held_out = NULL;
    for (int64_t i = found->count - 1; i >= 0; i--) {
        const char *path = found->paths[i];
        if (!is_shard(path)) text = path;
        if (is_shard(path)) shard = path;
        if (is_shard(path) && names[i].split > TRAIN) held_out = path;
    }
    if (!text || !shard) return LLMC_OK;
    LLMC_REQUIRE(
        !held_out, error,
        "%s: holds text (%s) that may include the held-out data of %s. Choose with a glob, "
        "such as '*.bin' in that folder",
        pattern, text, held_out);
    llmc_error note;
    llmc_set_message(&note,
                     "%s: its text (%s) and its shards (%s) are both read. If they hold the same "
                     "data, choose with a glob",
                     pattern, text, shard);
    s->selection->note(note.message);
    return LLMC_OK;
}

// Drops the splits that are not wanted from `found`, and moves any validation split to `moved_to`.
static llmc_status part_splits(const selector *s, llmc_paths *found, const split_name *names,
                               llmc_paths *moved_to, llmc_error *error) {
    int64_t held_out = 0;
    for (int64_t i = 0; i < found->count; i++) held_out += names[i].split > TRAIN;
    // With nothing else there, these are the files that the user meant.
    if (held_out == 0 || held_out == found->count) return LLMC_OK;
    dropped moved = {0}, unused = {0};
    for (int64_t i = 0; i < found->count; i++) {
        if (s->validation && names[i].split == VALIDATION) {
            LLMC_TRY(llmc_paths_append(moved_to, found->paths[i], error));
            drop(&moved, found, i);
        } else if (s->is_training ? names[i].split > TRAIN : names[i].split == TRAIN) {
            drop(&unused, found, i);
        }
    }
    llmc_paths_close_gaps(found);
    tell(s->selection, &moved, "named as validation data, so validated on and not trained on");
    tell(s->selection, &unused,
         s->is_training ? "named as held-out data, so not trained on"
                        : "named as training data, so not scored");
    return LLMC_OK;
}

// Appends those of `found` that `list` does not have yet.
static llmc_status append_new(const selector *s, llmc_paths *list, llmc_paths *found,
                              llmc_error *error) {
    dropped repeats = {0};
    LLMC_TRY(drop_matches(found, SAME_FILE, list, SAME_FILE, &repeats, error));
    tell(s->selection, &repeats, "given twice, and read once");
    for (int64_t i = 0; i < found->count; i++) {
        LLMC_TRY(llmc_paths_append(list, found->paths[i], error));
    }
    return LLMC_OK;
}

// The two lists are empty, and the caller frees them.
static llmc_status select_from(const selector *s, const char *pattern, llmc_paths *found,
                               llmc_paths *validation, llmc_error *error) {
    LLMC_TRY(llmc_paths_add(found, pattern, LLMC_FOLDER_ALL, error));
    LLMC_TRY(llmc_refuse_tables(pattern, found->paths, found->count, error));
    dropped sources = {0};
    LLMC_TRY(drop_matches(found, TEXT, found, SOURCES, &sources, error));
    tell(s->selection, &sources, "read only through the shards that hold the same text");

    split_name *names = calloc((size_t)found->count, sizeof *names);
    if (!names) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", pattern);
    name_splits(found, names);
    llmc_status status = check_mixture(s, pattern, found, names, error);
    if (status == LLMC_OK) status = part_splits(s, found, names, validation, error);
    free(names);
    LLMC_TRY(status);
    if (validation->count > 0) LLMC_TRY(append_new(s, s->validation, validation, error));
    return append_new(s, s->files, found, error);
}

static llmc_status select_all(const selector *s, llmc_error *error) {
    for (int i = 0; i < s->selection->count; i++) {
        llmc_paths found = {.run_folder = s->files->run_folder}, validation = {0};
        llmc_status status = select_from(s, s->selection->patterns[i], &found, &validation, error);
        llmc_paths_free(&found);
        llmc_paths_free(&validation);
        LLMC_TRY(status);
    }
    return LLMC_OK;
}

llmc_status llmc_drop_held_out_files(const llmc_selection *selection, llmc_paths *files,
                                     llmc_error *error) {
    split_name *names = calloc((size_t)files->count, sizeof *names);
    if (!names) return LLMC_NO_MEMORY(error);
    name_splits(files, names);
    dropped held_out = {0};
    for (int64_t i = 0; i < files->count; i++) {
        if (names[i].split > TRAIN) drop(&held_out, files, i);
    }
    free(names);
    llmc_paths_close_gaps(files);
    tell(selection, &held_out, "named as held-out data, so left out: tokenize it apart");
    return LLMC_OK;
}

llmc_status llmc_select_scored_files(const llmc_selection *selection, llmc_paths *files,
                                     llmc_error *error) {
    return select_all(&(selector){.selection = selection, .files = files}, error);
}

llmc_status llmc_select_training_files(const llmc_selection *selection, llmc_paths *validation,
                                       llmc_paths *files, llmc_error *error) {
    selector s = {selection, files, .is_training = true,
                  .validation = validation->count == 0 ? validation : NULL};
    LLMC_TRY(select_all(&s, error));
    dropped overlap = {0}, tainted = {0};
    LLMC_TRY(drop_matches(files, SAME_FILE, validation, SAME_FILE, &overlap, error));
    if (files->count == 0 && overlap.count == validation->count) {
        llmc_paths none = *files;
        *files = *validation;
        *validation = none;
        selection->note(
            "-i and -j name the same files, so validation is on a part that is held out");
        return LLMC_OK;
    }
    LLMC_TRY(drop_matches(files, TEXT, validation, SOURCES, &overlap, error));
    LLMC_REQUIRE(files->count > 0, error,
                 "-i holds only the validation data of -j. Leave out -j, and a part of -i is held "
                 "out for validation");
    tell(selection, &overlap, "validation data, so not trained on");
    LLMC_TRY(drop_matches(files, SOURCES, validation, TEXT, &tainted, error));
    LLMC_REQUIRE(
        tainted.count == 0, error,
        "%s: was made from a file of the validation data. Tokenize the two apart, or leave "
        "out -j",
        tainted.first.message);
    return LLMC_OK;
}
