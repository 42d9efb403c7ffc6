// Saving and resuming for a caller's own training loop, in the trainer's run folders.
#include <errno.h>
#include <inttypes.h>
#include <unistd.h>

#include "llmc/api/bundle.h"
#include "llmc/base/error.h"

static llmc_status check_call(const llmc_model *model, const char *folder, const void *position,
                              llmc_error *error) {
    LLMC_REQUIRE(model && position, error, "model or position is NULL");
    LLMC_REQUIRE(folder && *folder, error, "the folder's name is empty");
    const llmc_model_options *options = llmc_model_settings(model);
    LLMC_REQUIRE(!options->inference_only, error,
                 "this model was made for inference only, so it has no moments");
    if (!options->group) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                     "a model in a group is saved and resumed by llmc train alone");
}

// ---- Saving

static llmc_status read_state(void *model, llmc_tensor_state state, int64_t tensor, int64_t first,
                              int64_t count, float *values, llmc_error *error) {
    return llmc_model_read(model, state, tensor, first, count, values, error);
}

static llmc_status add_checkpoint(const char *folder, const llmc_checkpoint_contents *contents,
                                  llmc_error *error) {
    int64_t newest;
    LLMC_TRY(llmc_run_newest(folder, INT64_MAX, &newest, error));
    if (newest >= contents->state.step) {
        return LLMC_FAIL(error, LLMC_ERROR_FILE,
                         "%s: already holds step %" PRId64 ", so step %" PRId64
                         " is not saved: resume that run, or choose another folder",
                         folder, newest, contents->state.step);
    }
    LLMC_TRY(llmc_run_rewind(folder, newest, llmc_ignore_notice, error));
    return llmc_run_add(folder, contents, error);
}

// A checkpoint's name holds up to 15 digits.
static bool is_count(int64_t count) { return count >= 0 && count < (int64_t)1e15; }

llmc_status llmc_model_save(llmc_model *model, const llmc_bundle *bundle, const char *folder,
                            const llmc_run_position *position, llmc_error *error) {
    LLMC_TRY(check_call(model, folder, position, error));
    llmc_run_position at;
    LLMC_TRY(LLMC_IMPORT(&at, position, error));
    LLMC_REQUIRE(is_count(at.step) && is_count(at.tokens) && is_count(at.next_sequence), error,
                 "a count in position is negative or too large");
    const llmc_config *config = llmc_model_config(model);
    if (bundle) {
        const llmc_model_source *source = &bundle->checkpoint.source;
        LLMC_TRY(llmc_check_same_tensors(&source->config, config, source->path, error));
    }
    char unknown_data[] = "";
    llmc_checkpoint_contents contents = {.config = config,
                                         .tokens = bundle ? &bundle->tokens : NULL,
                                         .companions = bundle ? &bundle->companions : NULL,
                                         .read = read_state,
                                         .user = model,
                                         .state = {.step = at.step,
                                                   .tokens = at.tokens,
                                                   .fingerprint = unknown_data,
                                                   .length = llmc_model_settings(model)->length,
                                                   .position = at.next_sequence}};
    llmc_file lock = {0};
    llmc_status status = llmc_run_lock(folder, &lock, llmc_ignore_notice, error);
    if (status == LLMC_OK) status = add_checkpoint(folder, &contents, error);
    llmc_file_close(&lock);
    return status;
}

// ---- Resuming

static llmc_status load_newest(llmc_model *model, const char *folder, int64_t newest,
                               llmc_checkpoint *checkpoint, llmc_error *error) {
    LLMC_TRY(llmc_run_open(folder, INT64_MAX, false, checkpoint, llmc_ignore_notice, error));
    LLMC_TRY(llmc_run_load(folder, checkpoint, model, llmc_ignore_notice, error));
    if (checkpoint->state.step >= newest) return LLMC_OK;
    // Otherwise the damaged steps could not be saved again.
    llmc_file lock = {0};
    llmc_status status = llmc_run_lock(folder, &lock, llmc_ignore_notice, error);
    if (status == LLMC_OK) {
        status = llmc_run_rewind(folder, checkpoint->state.step, llmc_ignore_notice, error);
    }
    llmc_file_close(&lock);
    return status;
}

llmc_status llmc_model_resume(llmc_model *model, const char *folder, llmc_run_position *position,
                              llmc_error *error) {
    LLMC_TRY(check_call(model, folder, position, error));
    LLMC_TRY(LLMC_CHECK_SIZE(position, error));
    int64_t newest = -1;
    if (access(folder, F_OK) == 0 || errno != ENOENT) {
        LLMC_TRY(llmc_run_newest(folder, INT64_MAX, &newest, error));
    }
    llmc_checkpoint checkpoint = {0};
    llmc_status status =
        newest >= 0 ? load_newest(model, folder, newest, &checkpoint, error) : LLMC_OK;
    const llmc_trainer_state *saved = &checkpoint.state;
    llmc_run_position at = {sizeof at, saved->step, saved->tokens, saved->position};
    if (status == LLMC_OK) *position = at;
    llmc_checkpoint_close(&checkpoint);
    return status;
}
