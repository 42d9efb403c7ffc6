// Saving and resuming for a caller's own training loop, in the trainer's run folders. In a group,
// rank 0 alone changes the folder, and the ranks agree on each outcome before they go on.
#include <errno.h>
#include <inttypes.h>
#include <unistd.h>

#include "llmc/api/bundle.h"
#include "llmc/base/error.h"
#include "llmc/checkpoint/saver.h"
#include "llmc/checkpoint/shape.h"
#include "llmc/parallel/group.h"

static llmc_status check_call(const llmc_model *model, const char *folder,
                              const llmc_run_position *position, llmc_error *error) {
    LLMC_REQUIRE(position, error, "position is NULL");
    LLMC_TRY(LLMC_CHECK_SIZE(position, error));
    LLMC_REQUIRE(folder && *folder, error, "the folder's name is empty");
    LLMC_REQUIRE(!llmc_model_settings(model)->inference_only, error,
                 "this model was made for inference only, so it has no moments");
    return LLMC_OK;
}

// ---- Saving

// A checkpoint's name holds up to 15 digits.
static bool is_count(int64_t count) { return count >= 0 && count < (int64_t)1e15; }

static llmc_status check_save(const llmc_model *model, const llmc_bundle *bundle,
                              const char *folder, const llmc_run_position *position,
                              llmc_error *error) {
    LLMC_TRY(check_call(model, folder, position, error));
    LLMC_REQUIRE(is_count(position->step) && is_count(position->tokens) &&
                     is_count(position->next_sequence),
                 error, "a count in position is negative or too large");
    if (!bundle) return LLMC_OK;
    const llmc_model_source *source = &bundle->checkpoint.source;
    return llmc_check_same_tensors(&source->config, llmc_model_config(model), source->path, error);
}

static llmc_status take_folder(const char *folder, int64_t step, llmc_file *lock,
                               llmc_error *error) {
    int64_t newest;
    LLMC_TRY(llmc_run_check_owner(folder, llmc_ignore_notice, error));
    LLMC_TRY(llmc_run_lock(folder, lock, llmc_ignore_notice, error));
    LLMC_TRY(llmc_run_newest(folder, INT64_MAX, &newest, error));
    if (newest >= step) {
        return LLMC_FAIL(error, LLMC_ERROR_FILE,
                         "%s: already holds step %" PRId64 ", so step %" PRId64
                         " is not saved: resume that run, or choose another folder",
                         folder, newest, step);
    }
    return llmc_run_rewind(folder, newest, llmc_ignore_notice, error);
}

static llmc_status write_checkpoint(llmc_saver *saver, const llmc_model *model,
                                    const llmc_run_position *at, llmc_error *error) {
    char unknown_data[] = "";
    llmc_trainer_state state = {.step = at->step,
                                .tokens = at->tokens,
                                .fingerprint = unknown_data,
                                .length = llmc_model_settings(model)->length,
                                .position = at->next_sequence};
    LLMC_TRY(llmc_saver_start(saver, &state, error));
    return llmc_saver_wait(saver, error);
}

llmc_status llmc_model_save(llmc_model *model, const llmc_bundle *bundle, const char *folder,
                            const llmc_run_position *position, llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    llmc_group *group = llmc_model_settings(model)->group;
    LLMC_TRY(llmc_group_agree(group, check_save(model, bundle, folder, position, error), error));

    llmc_saver_options options = {.folder = folder,
                                  .model = model,
                                  .tokens = bundle ? &bundle->tokens : NULL,
                                  .companions = bundle ? &bundle->companions : NULL};
    llmc_saver *saver = NULL;
    llmc_file lock = {0};
    llmc_status status = llmc_saver_create(&options, llmc_ignore_notice, &saver, error);
    if (status == LLMC_OK && llmc_group_rank(group) == 0) {
        status = take_folder(folder, position->step, &lock, error);
    }
    status = llmc_group_agree(group, status, error);
    if (status == LLMC_OK) status = write_checkpoint(saver, model, position, error);
    llmc_saver_destroy(saver);
    llmc_file_close(&lock);
    return status;
}

// ---- Resuming

// Leaves `*newest` as it is if there is no folder.
static llmc_status open_newest(const llmc_model *model, const char *folder, int64_t *newest,
                               llmc_checkpoint *checkpoint, llmc_error *error) {
    if (access(folder, F_OK) != 0 && errno == ENOENT) return LLMC_OK;
    // A folder that the first save would refuse is refused now, before any training is lost.
    LLMC_TRY(llmc_run_check_owner(folder, llmc_ignore_notice, error));
    LLMC_TRY(llmc_run_newest(folder, INT64_MAX, newest, error));
    if (*newest < 0) return LLMC_OK;
    LLMC_TRY(llmc_run_open(folder, INT64_MAX, false, checkpoint, llmc_ignore_notice, error));
    return llmc_check_same_shape(&checkpoint->source.config, llmc_model_config(model), folder,
                                 error);
}

// `step` is -1 for no checkpoint.
static llmc_status check_same_step(llmc_group *group, const char *folder, int64_t step,
                                   llmc_error *error) {
    int64_t first = step;
    LLMC_TRY(llmc_group_broadcast(group, 0, &first, sizeof first, error));
    llmc_status status = LLMC_OK;
    if (step != first) {
        status = LLMC_FAIL(error, LLMC_ERROR_FILE,
                           "%s: has other checkpoints here than on rank 0: all ranks must see "
                           "one folder",
                           folder);
    }
    return llmc_group_agree(group, status, error);
}

// Otherwise the damaged steps could not be saved again.
static llmc_status set_later_steps_aside(const char *folder, int64_t step, llmc_error *error) {
    llmc_file lock = {0};
    llmc_status status = llmc_run_lock(folder, &lock, llmc_ignore_notice, error);
    if (status == LLMC_OK) status = llmc_run_rewind(folder, step, llmc_ignore_notice, error);
    llmc_file_close(&lock);
    return status;
}

static llmc_status resume(llmc_model *model, const char *folder, llmc_checkpoint *checkpoint,
                          llmc_error *error) {
    llmc_group *group = llmc_model_settings(model)->group;
    int64_t newest = -1;
    llmc_status status = open_newest(model, folder, &newest, checkpoint, error);
    LLMC_TRY(llmc_group_agree(group, status, error));
    LLMC_TRY(check_same_step(group, folder, newest < 0 ? -1 : checkpoint->state.step, error));
    if (newest < 0) return LLMC_OK;

    llmc_model_discard_step(model); // its gradients are of the weights that are about to go
    status = llmc_run_load(folder, checkpoint, model, llmc_ignore_notice, error);
    LLMC_TRY(llmc_group_agree(group, status, error));
    if (llmc_group_rank(group) == 0 && checkpoint->state.step < newest) {
        status = set_later_steps_aside(folder, checkpoint->state.step, error);
    }
    return llmc_group_agree(group, status, error);
}

llmc_status llmc_model_resume(llmc_model *model, const char *folder, llmc_run_position *position,
                              llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    llmc_group *group = llmc_model_settings(model)->group;
    LLMC_TRY(llmc_group_agree(group, check_call(model, folder, position, error), error));
    llmc_checkpoint checkpoint = {0};
    llmc_status status = resume(model, folder, &checkpoint, error);
    const llmc_trainer_state *saved = &checkpoint.state;
    llmc_run_position at = {sizeof at, saved->step, saved->tokens, saved->position};
    if (status == LLMC_OK) *position = at;
    llmc_checkpoint_close(&checkpoint);
    return status;
}
