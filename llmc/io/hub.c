#include "llmc/io/hub.h"

#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"

#define LETTERS_AND_DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

static size_t word_length(const char *text) {
    return strspn(text, LETTERS_AND_DIGITS "_") ? strspn(text, LETTERS_AND_DIGITS "_-.") : 0;
}

bool llmc_is_hub_name(const char *name) {
    const char *last = name;
    if (word_length(name) && name[word_length(name)] == '/') last += word_length(name) + 1;
    return word_length(last) && last[word_length(last)] == '\0' && strlen(name) <= 200;
}

static llmc_status find_cache(char *cache, llmc_error *error) {
    static const char *const places[][2] = {
        {"HF_HUB_CACHE", ""},
        {"HUGGINGFACE_HUB_CACHE", ""},
        {"HF_HOME", "/hub"},
        {"XDG_CACHE_HOME", "/huggingface/hub"},
        {"HOME", "/.cache/huggingface/hub"},
    };
    cache[0] = '\0';
    const char *home = getenv("HOME");
    for (size_t i = 0; i < LLMC_COUNT(places); i++) {
        const char *base = getenv(places[i][0]);
        if (!base || !base[0]) continue;
        bool in_home = home && strncmp(base, "~/", 2) == 0;
        return llmc_path_format(cache, error, "%s%s%s", in_home ? home : "", base + in_home,
                                places[i][1]);
    }
    return LLMC_OK;
}

static llmc_status find_snapshot(char *folder, const char *repository, llmc_error *error) {
    char reference[LLMC_PATH_BYTES], *commit;
    size_t size;
    LLMC_TRY(llmc_path_join(reference, repository, "refs/main", error));
    if (!llmc_is_file(reference)) return LLMC_OK;
    LLMC_TRY(llmc_read_file(reference, 256, &commit, &size, error));
    int length = (int)strspn(commit, LETTERS_AND_DIGITS);
    llmc_status status =
        llmc_path_format(folder, error, "%s/snapshots/%.*s", repository, length, commit);
    free(commit);
    if (length == 0 || !llmc_is_folder(folder)) folder[0] = '\0';
    return status;
}

llmc_status llmc_find_in_hub_cache(char *folder, const char *name, llmc_error *error) {
    char cache[LLMC_PATH_BYTES], repository[LLMC_PATH_BYTES];
    folder[0] = '\0';
    LLMC_TRY(find_cache(cache, error));
    if (!cache[0]) return LLMC_OK;
    int owner = (int)strcspn(name, "/");
    bool has_owner = name[owner] != '\0';
    LLMC_TRY(llmc_path_format(repository, error, "%s/models--%.*s%s%s", cache, owner, name,
                              has_owner ? "--" : "", name + owner + has_owner));
    LLMC_TRY(find_snapshot(folder, repository, error));
    if (folder[0] || has_owner) return LLMC_OK;
    // The hub redirects gpt2, gpt2-medium and so on to this owner.
    LLMC_TRY(llmc_path_format(repository, error, "%s/models--openai-community--%s", cache, name));
    return find_snapshot(folder, repository, error);
}
