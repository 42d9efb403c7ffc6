#include "llmc/checkpoint/checkpoint.h"

#include <float.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/checkpoint/checksums.h"
#include "llmc/checkpoint/shape.h"
#include "llmc/io/peft.h"

#define OPTIMIZER_FILE "optimizer.safetensors"
#define TRAINER_FILE "trainer.json"

enum { PIECE_ELEMENTS = 1 << 20 };

static const llmc_tensor_state MOMENTS[] = {LLMC_STATE_FIRST_MOMENT, LLMC_STATE_SECOND_MOMENT};

// One moment of one tensor. They are numbered tensor by tensor.
typedef struct moment {
    int64_t tensor;
    llmc_tensor_state state;
    int64_t shape[2];
    char name[96];
} moment;

static int64_t moment_count(const llmc_config *config) { return 2 * llmc_tensor_count(config); }

static llmc_status describe_moment(const llmc_config *config, int64_t index, moment *described,
                                   llmc_error *error) {
    llmc_tensor_info info = {.size = sizeof info};
    LLMC_TRY(llmc_tensor_describe(config, index / 2, &info, error));
    *described = (moment){index / 2, MOMENTS[index % 2], {info.rows, info.columns}, ""};
    snprintf(described->name, sizeof described->name, "%s.%s", info.name,
             index % 2 ? "second_moment" : "first_moment");
    return LLMC_OK;
}

int64_t llmc_saved_elements(const llmc_config *config, llmc_optimizer optimizer,
                            llmc_tensor_state state, int64_t tensor) {
    llmc_tensor_info info = {.size = sizeof info};
    if (llmc_tensor_describe(config, tensor, &info, NULL) != LLMC_OK) return 0;
    if (tensor < llmc_first_saved_tensor(config)) return 0;
    if (state == LLMC_STATE_SECOND_MOMENT && llmc_uses_muon(optimizer, &info)) return 0;
    return info.rows * info.columns;
}

static bool is_saved(const llmc_config *config, const llmc_trainer_state *state, int64_t index) {
    return llmc_saved_elements(config, state->optimizer, MOMENTS[index % 2], index / 2) > 0;
}

uint64_t llmc_checkpoint_bytes(const llmc_config *config, llmc_optimizer optimizer) {
    int64_t elements = llmc_saved_parameter_count(config);
    for (int64_t i = 0; i < moment_count(config); i++) {
        elements += llmc_saved_elements(config, optimizer, MOMENTS[i % 2], i / 2);
    }
    return sizeof(float) * (uint64_t)elements;
}

// ---- Writing

static llmc_status read_finite(const llmc_checkpoint_contents *contents, llmc_tensor_state state,
                               int64_t tensor, int64_t first, int64_t count, float *values,
                               llmc_error *error) {
    LLMC_TRY(contents->read(contents->user, state, tensor, first, count, values, error));
    // What llmc_model_fill takes.
    float least = state == LLMC_STATE_SECOND_MOMENT ? 0 : -FLT_MAX;
    int64_t in_range = 0;
    for (int64_t i = 0; i < count; i++) in_range += (values[i] >= least) & (values[i] <= FLT_MAX);
    if (in_range == count) return LLMC_OK;
    llmc_tensor_info info = {.size = sizeof info};
    LLMC_TRY(llmc_tensor_describe(contents->config, tensor, &info, error));
    return LLMC_FAIL(error, LLMC_ERROR_NUMERIC, "%s or its moments have overflowed", info.name);
}

static llmc_status read_weights(void *contents, int64_t tensor, int64_t first, int64_t count,
                                float *values, llmc_error *error) {
    return read_finite(contents, LLMC_STATE_WEIGHT, tensor, first, count, values, error);
}

static llmc_status write_moments(llmc_safetensors_writer *writer, const char *path,
                                 const llmc_checkpoint_contents *contents, float *piece,
                                 llmc_error *error) {
    moment m;
    for (int64_t i = 0; i < moment_count(contents->config); i++) {
        if (!is_saved(contents->config, &contents->state, i)) continue;
        LLMC_TRY(describe_moment(contents->config, i, &m, error));
        llmc_safetensors_declare(writer, m.name, 2, m.shape);
    }
    LLMC_TRY(llmc_safetensors_begin(writer, path, error));
    for (int64_t i = 0; i < moment_count(contents->config); i++) {
        if (!is_saved(contents->config, &contents->state, i)) continue;
        LLMC_TRY(describe_moment(contents->config, i, &m, error));
        for (int64_t first = 0, end = m.shape[0] * m.shape[1]; first < end;
             first += PIECE_ELEMENTS) {
            int64_t count = llmc_min(PIECE_ELEMENTS, end - first);
            LLMC_TRY(read_finite(contents, m.state, m.tensor, first, count, piece, error));
            LLMC_TRY(llmc_safetensors_write(writer, piece, count, error));
        }
    }
    return LLMC_OK;
}

static llmc_status write_optimizer(const char *path, const llmc_checkpoint_contents *contents,
                                   llmc_error *error) {
    float *piece = malloc(PIECE_ELEMENTS * sizeof *piece);
    if (!piece) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", path);
    llmc_safetensors_writer writer = {.dtype = LLMC_F32};
    llmc_status status = write_moments(&writer, path, contents, piece, error);
    free(piece);
    return llmc_safetensors_finish(&writer, status, error);
}

static llmc_status open_state(llmc_checkpoint *checkpoint, const char *folder, llmc_error *error);

// Reads the state and the headers as a resume would, so that none of its limits is met only then.
// An adapter's base is left out: the save must not fail if that has been moved.
static llmc_status read_back(const char *folder, const llmc_export *model, llmc_error *error) {
    const llmc_config *config = model->config;
    llmc_checkpoint written = {.source.config = llmc_without_adapter(*config)};
    if (config->lora_rank) written.source.base = *model->base;
    llmc_status status = config->lora_rank ? llmc_peft_open(&written.source, folder, error)
                                           : llmc_source_open(&written.source, folder, error);
    if (status == LLMC_OK) status = open_state(&written, folder, error);
    if (status == LLMC_OK) {
        status = llmc_check_same_shape(config, &written.source.config, folder, error);
    }
    llmc_checkpoint_close(&written);
    if (status == LLMC_OK) return LLMC_OK;
    return LLMC_FAIL(error, status, "it could not be read back: %s", llmc_message(error));
}

llmc_status llmc_checkpoint_write(const char *folder, const llmc_checkpoint_contents *contents,
                                  llmc_error *error) {
    llmc_export model = {.config = contents->config,
                         .weights = {read_weights, (void *)contents},
                         .dtype = LLMC_F32,
                         .tokens = contents->tokens,
                         .companions = contents->companions,
                         .base = contents->base};
    LLMC_TRY(llmc_write_model_folder(folder, &model, error));
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, OPTIMIZER_FILE, error));
    LLMC_TRY(write_optimizer(path, contents, error));
    LLMC_TRY(llmc_path_join(path, folder, TRAINER_FILE, error));
    LLMC_TRY(llmc_trainer_state_write(&contents->state, path, error));
    LLMC_TRY(read_back(folder, &model, error));
    LLMC_TRY(llmc_checksums_write(folder, TRAINER_FILE, error));
    return llmc_sync_folder(folder, error);
}

// ---- Reading

static llmc_status find_moment(const llmc_checkpoint *checkpoint, int64_t index,
                               const llmc_stored_tensor **stored, llmc_error *error) {
    moment m;
    LLMC_TRY(describe_moment(&checkpoint->source.config, index, &m, error));
    const llmc_stored_tensor *found = llmc_safetensors_find(&checkpoint->optimizer, m.name);
    if (!found || !found->is_float || found->rank != 2 || found->shape[0] != m.shape[0] ||
        found->shape[1] != m.shape[1]) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: %s is missing or has the wrong shape",
                         checkpoint->optimizer.file.path, m.name);
    }
    *stored = found;
    return LLMC_OK;
}

// After the source.
static llmc_status open_state(llmc_checkpoint *checkpoint, const char *folder, llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, TRAINER_FILE, error));
    LLMC_TRY(llmc_trainer_state_read(&checkpoint->state, path, error));
    LLMC_TRY(llmc_path_join(path, folder, OPTIMIZER_FILE, error));
    LLMC_TRY(llmc_safetensors_open(&checkpoint->optimizer, path, error));
    const llmc_stored_tensor *stored;
    for (int64_t i = 0; i < moment_count(&checkpoint->source.config); i++) {
        if (!is_saved(&checkpoint->source.config, &checkpoint->state, i)) continue;
        LLMC_TRY(find_moment(checkpoint, i, &stored, error));
    }
    return LLMC_OK;
}

llmc_status llmc_checkpoint_open(llmc_checkpoint *checkpoint, const char *folder,
                                 llmc_error *error) {
    llmc_status status =
        llmc_checksums_visit(folder, TRAINER_FILE, llmc_checksum_verify, NULL, error);
    checkpoint->is_verified = status == LLMC_OK;
    if (status == LLMC_OK) status = llmc_source_open(&checkpoint->source, folder, error);
    if (status == LLMC_OK) status = open_state(checkpoint, folder, error);
    if (status != LLMC_OK) llmc_checkpoint_close(checkpoint);
    return status;
}

static llmc_status verify_model_file(void *user, const char *path, uint64_t checksum,
                                     llmc_error *error) {
    llmc_notice **notice = user;
    const char *name = llmc_path_name(path);
    bool is_unused = strcmp(name, OPTIMIZER_FILE) == 0 || strcmp(name, TRAINER_FILE) == 0;
    if (is_unused || !llmc_exists(path)) return LLMC_OK;
    llmc_status status = llmc_checksum_verify(NULL, path, checksum, error);
    if (status != LLMC_ERROR_DATA || llmc_ends_with(name, ".safetensors")) return status;
    llmc_error note;
    llmc_set_message(&note, "%s has changed since it was saved, and is used as it is now", path);
    (*notice)(note.message);
    return LLMC_OK;
}

llmc_status llmc_checkpoint_open_model(llmc_checkpoint *checkpoint, const char *name,
                                       llmc_notice *notice, llmc_error *error) {
    const llmc_model_source *source = &checkpoint->source;
    checkpoint->is_verified = false;
    llmc_status status = llmc_source_open(&checkpoint->source, name, error);
    if (source->kind != LLMC_SOURCE_FOLDER || !llmc_has_file(source->path, LLMC_CHECKSUMS_FILE)) {
        return status;
    }
    // Also after a failure, since damage is the likelier cause of that.
    llmc_error cause;
    llmc_status verified =
        llmc_checksums_visit(source->path, TRAINER_FILE, verify_model_file, &notice, &cause);
    if (verified == LLMC_OK) return status;
    llmc_checkpoint_close(checkpoint);
    const char *advice = ". If it was changed on purpose, delete " LLMC_CHECKSUMS_FILE;
    return LLMC_FAIL(error, verified, "%s%s", cause.message,
                     verified == LLMC_ERROR_DATA ? advice : "");
}

typedef struct moment_reader {
    const llmc_checkpoint *checkpoint;
    int64_t which; // in MOMENTS
} moment_reader;

static llmc_status read_moment(void *user, int64_t tensor, int64_t first, int64_t count,
                               float *values, llmc_error *error) {
    const moment_reader *reader = user;
    const llmc_checkpoint *checkpoint = reader->checkpoint;
    int64_t index = 2 * tensor + reader->which;
    if (!is_saved(&checkpoint->source.config, &checkpoint->state, index)) {
        memset(values, 0, (size_t)count * sizeof *values);
        return LLMC_OK;
    }
    const llmc_stored_tensor *stored;
    LLMC_TRY(find_moment(checkpoint, index, &stored, error));
    return llmc_safetensors_read(stored, first, count, values, error);
}

llmc_status llmc_checkpoint_load(llmc_checkpoint *checkpoint, llmc_model *model,
                                 llmc_error *error) {
    LLMC_TRY(llmc_source_load(&checkpoint->source, model, error));
    if (checkpoint->source.kind == LLMC_SOURCE_LEGACY) {
        char folder[LLMC_PATH_BYTES];
        LLMC_TRY(llmc_path_parent(folder, checkpoint->source.path, error));
        return llmc_legacy_load_state(folder, checkpoint->state.step, model, error);
    }
    for (moment_reader reader = {checkpoint, 0}; reader.which < 2; reader.which++) {
        LLMC_TRY(llmc_model_fill(model, MOMENTS[reader.which],
                                 (llmc_tensor_reader){read_moment, &reader},
                                 checkpoint->optimizer.file.path, error));
    }
    return LLMC_OK;
}

void llmc_checkpoint_close(llmc_checkpoint *checkpoint) {
    llmc_source_close(&checkpoint->source);
    llmc_trainer_state_free(&checkpoint->state);
    llmc_safetensors_close(&checkpoint->optimizer);
}

// ---- Whose files they are

bool llmc_is_checkpoint(const char *folder) {
    return llmc_has_file(folder, LLMC_CHECKSUMS_FILE) ||
           (llmc_has_file(folder, TRAINER_FILE) && llmc_has_file(folder, OPTIMIZER_FILE));
}

typedef struct name_search {
    const char *name;
    bool is_listed;
} name_search;

static llmc_status match_name(void *user, const char *path, uint64_t checksum, llmc_error *error) {
    (void)checksum, (void)error;
    name_search *search = user;
    search->is_listed |= strcmp(llmc_path_name(path), search->name) == 0;
    return LLMC_OK;
}

static llmc_status refuse_unlisted(void *user, const char *folder, const char *name,
                                   llmc_error *error) {
    (void)user;
    name_search search = {name, .is_listed = strcmp(name, LLMC_CHECKSUMS_FILE) == 0};
    LLMC_TRY(llmc_checksums_visit(folder, TRAINER_FILE, match_name, &search, error));
    if (search.is_listed) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: holds %s, which llmc did not write", folder,
                     name);
}

llmc_status llmc_checkpoint_check_owner(const char *folder, llmc_error *error) {
    return llmc_list_folder(folder, refuse_unlisted, NULL, error);
}
