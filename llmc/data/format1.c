#include "llmc/data/format1.h"

#include <string.h>

#include "llmc/base/error.h"
#include "llmc/data/store.h"

bool llmc_is_format_1(const char *fingerprint) {
    return fingerprint && strncmp(fingerprint, "1 ", 2) == 0;
}

llmc_status llmc_format_1_add_files(llmc_paths *files, const char *pattern, llmc_error *error) {
    char shallow[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_format(shallow, error, "%s", pattern));
    for (char *stars; (stars = strstr(shallow, "**"));) memmove(stars, stars + 1, strlen(stars));
    return llmc_paths_add(files, shallow, LLMC_FOLDER_SHARDS_OR_TEXT, error);
}

static void count_example(void *user, llmc_document document) {
    llmc_corpus *held_out = user;
    held_out->examples +=
        document.is_example && document.first >= held_out->store->tokens - held_out->tokens;
}

llmc_status llmc_format_1_split(llmc_corpus *corpus, int64_t tokens, llmc_corpus **held_out,
                                llmc_error *error) {
    const llmc_store *store = corpus->store;
    if (tokens <= 0 || tokens >= store->tokens) return LLMC_OK;
    llmc_corpus *end = *held_out = llmc_corpus_create_held_out(corpus);
    if (!end) return LLMC_NO_MEMORY(error);
    end->tokens = store->tokens - tokens;
    llmc_add_range(&end->ranges, tokens, store->tokens);
    end->is_held_out = false; // it is scored in its own order
    if (store->has_examples) LLMC_TRY(llmc_visit_documents(store, count_example, end, error));
    corpus->tokens = ((llmc_range *)corpus->ranges.bytes)->tokens = tokens;
    corpus->examples -= end->examples;
    return llmc_buffer_status(&end->ranges, error);
}
