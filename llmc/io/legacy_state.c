// llm.c's optimizer state: a header, the first and second moments, perhaps the master weights,
// and perhaps the data loader's order, which is only measured here.
#include <inttypes.h>
#include <stdlib.h>

#include "llmc/base/error.h"
#include "llmc/io/legacy.h"

enum { VERSION = 1, RANKS = 2, RANK = 3, HAS_MASTER = 4, HAS_ORDER = 5, STEP = 10 };
enum { MAX_RANKS = 512, GENERATOR_BYTES = 2520 };

typedef struct state {
    const char *folder;
    int64_t step;
    llmc_legacy_tensors tensors;
    llmc_file *files;          // [MAX_RANKS]
    llmc_legacy_header header; // rank 0's
} state;

static int64_t array_count(const state *s) { return s->header.words[HAS_MASTER] ? 3 : 2; }

static uint64_t array_bytes(const state *s) {
    return (uint64_t)(llmc_legacy_element_count(&s->tensors) / s->tensors.parts) * sizeof(float);
}

// Whether the file ends where it would if the state were split into s->tensors.parts.
static bool has_exact_size(const state *s, const llmc_file *file) {
    if (array_bytes(s) > file->size) return false;
    uint64_t end = sizeof s->header + array_bytes(s) * (uint64_t)array_count(s);
    if (!s->header.words[HAS_ORDER]) return end == file->size;
    for (int list = 0; list < 2; list++) {
        uint64_t length;
        if (llmc_file_read(file, end, &length, sizeof length, NULL) != LLMC_OK) return false;
        if (length > file->size) return false;
        end += sizeof length + length * sizeof(int32_t);
    }
    return end + GENERATOR_BYTES == file->size;
}

static llmc_status open_rank(state *s, int rank, llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(
        llmc_path_format(path, error, "%s/state_%08" PRId64 "_%05d.bin", s->folder, s->step, rank));
    llmc_legacy_header header;
    LLMC_TRY(llmc_legacy_open(&s->files[rank], path, LLMC_LEGACY_STATE_MAGIC,
                              "an llm.c optimizer state", &header, error));
    if (rank == 0) s->header = header;
    const int32_t *words = header.words, *first = s->header.words;
    if (words[VERSION] != 1) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: is of version %" PRId32 "; llmc reads 1",
                         path, words[VERSION]);
    }
    if (words[RANK] != rank || words[STEP] != s->step || words[RANKS] <= rank ||
        words[RANKS] != first[RANKS] || words[HAS_MASTER] != first[HAS_MASTER]) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: does not belong here: its header says step %" PRId32 ", rank %" PRId32
                         " of %" PRId32,
                         path, words[STEP], words[RANK], words[RANKS]);
    }
    return LLMC_OK;
}

// No word says whether the state was sharded, so the size of rank 0's file decides.
static llmc_status open_ranks(state *s, llmc_error *error) {
    LLMC_TRY(open_rank(s, 0, error));
    if (has_exact_size(s, s->files)) return LLMC_OK;
    s->tensors.parts = s->header.words[RANKS];
    if (s->tensors.parts > MAX_RANKS) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: is split over more than the limit of %d ranks", s->files->path,
                         MAX_RANKS);
    }
    for (int rank = 0; rank < s->tensors.parts; rank++) {
        if (rank > 0) LLMC_TRY(open_rank(s, rank, error));
        if (has_exact_size(s, &s->files[rank])) continue;
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: is cut short or belongs to another model: it has %" PRIu64 " bytes",
                         s->files[rank].path, s->files[rank].size);
    }
    return LLMC_OK;
}

// The model file alone says how far the vocabulary is padded.
static llmc_status read_layout(state *s, const llmc_config *config, llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_format(path, error, "%s/model_%08" PRId64 ".bin", s->folder, s->step));
    llmc_file file = {0};
    llmc_status status = llmc_legacy_open_model(&file, path, &s->tensors, error);
    llmc_file_close(&file);
    s->tensors.files = s->files;
    s->tensors.dtype = LLMC_F32;
    LLMC_TRY(status);
    return llmc_check_same_tensors(&s->tensors.config, config, path, error);
}

static llmc_status load(state *s, llmc_model *model, llmc_error *error) {
    static const llmc_tensor_state arrays[] = {LLMC_STATE_FIRST_MOMENT, LLMC_STATE_SECOND_MOMENT,
                                               LLMC_STATE_WEIGHT};
    LLMC_TRY(read_layout(s, llmc_model_config(model), error));
    LLMC_TRY(open_ranks(s, error));
    for (int64_t i = 0; i < array_count(s); i++) {
        s->tensors.start = sizeof s->header + (uint64_t)i * array_bytes(s);
        LLMC_TRY(llmc_model_fill(model, arrays[i], llmc_legacy_reader(&s->tensors), s->files->path,
                                 error));
    }
    return LLMC_OK;
}

llmc_status llmc_legacy_load_state(const char *folder, int64_t step, llmc_model *model,
                                   llmc_error *error) {
    state s = {.folder = folder, .step = step, .files = calloc(MAX_RANKS, sizeof(llmc_file))};
    if (!s.files) return LLMC_NO_MEMORY(error);
    llmc_status status = load(&s, model, error);
    for (int rank = 0; rank < MAX_RANKS; rank++) llmc_file_close(&s.files[rank]);
    free(s.files);
    return status;
}
