#include "llmc/checkpoint/run_folder.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/staging.h"

#define LOCK_FILE ".lock"
#define LATEST_LINK "latest"

// ---- Names

typedef struct entry_kind {
    const char *prefix, *suffix;
} entry_kind;

static const entry_kind CHECKPOINT = {"step_", ""}, UNFINISHED = {"step_", ".tmp"},
                        MARKER = {"DONE_", ""}, LEGACY_MODEL = {"model_", ".bin"};

static llmc_status path_of(char *path, const char *folder, entry_kind kind, int64_t step,
                           llmc_error *error) {
    LLMC_TRY(llmc_path_format(path, error, "%s%08" PRId64 "%s", kind.prefix, step, kind.suffix));
    return llmc_path_join(path, folder, path, error);
}

// -1 unless path_of would give this name.
static int64_t step_of(const char *name, entry_kind kind) {
    if (strncmp(name, kind.prefix, strlen(kind.prefix)) != 0) return -1;
    const char *digits = name + strlen(kind.prefix);
    size_t count = strspn(digits, "0123456789");
    bool padded_right = count == 8 || (count > 8 && count <= 15 && *digits != '0');
    return padded_right && !strcmp(digits + count, kind.suffix) ? strtoll(digits, NULL, 10) : -1;
}

// A link to a checkpoint beside it. Anything else of that name is the user's.
static bool is_our_link(const char *path) {
    char target[32] = "";
    return readlink(path, target, sizeof target - 1) > 0 && step_of(target, CHECKPOINT) >= 0;
}

// ---- Taking the folder

typedef struct inspection {
    bool has_checkpoints; // so it is a run's already, and that run must be able to go on
    bool was_locked;      // by a run, however early that ended
    int64_t newest;
    llmc_notice *notice;
} inspection;

static bool is_foreign(const inspection *run, const char *path, const char *name) {
    struct stat facts;
    if (lstat(path, &facts) != 0) return false;
    if (step_of(name, MARKER) >= 0) return !S_ISREG(facts.st_mode) || facts.st_size > 0;
    if (step_of(name, UNFINISHED) >= 0) {
        return S_ISREG(facts.st_mode) || !(run->was_locked || run->has_checkpoints);
    }
    // An earlier step's name is never written again, and a marked one is judged as it is opened.
    return step_of(name, CHECKPOINT) > run->newest && !llmc_is_checkpoint(path);
}

static llmc_status inspect_entry(void *user, const char *folder, const char *name,
                                 llmc_error *error) {
    const inspection *run = user;
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, name, error));
    bool is_weights = llmc_ends_with(name, ".safetensors") ||
                      strncmp(name, "pytorch_model", strlen("pytorch_model")) == 0;
    if (is_weights && !run->has_checkpoints && llmc_is_model_folder(folder)) {
        return LLMC_FAIL(
            error, LLMC_ERROR_FILE, "%s: %s", folder,
            llmc_is_checkpoint(folder)
                ? "is one checkpoint, not a run's folder: name the folder around it"
                : "holds a model, which would hide the run's own: choose another folder");
    }
    bool is_foreign_link = strcmp(name, LATEST_LINK) == 0 && !is_our_link(path);
    if (is_foreign_link && run->has_checkpoints) {
        llmc_error note;
        llmc_set_message(&note, "%s is not llmc's link, so it is not kept up to date", path);
        run->notice(note.message);
    } else if (is_foreign_link || is_foreign(run, path, name)) {
        return LLMC_FAIL(error, LLMC_ERROR_FILE, LLMC_FOREIGN_FILE_MESSAGE, folder, name);
    }
    return LLMC_OK;
}

llmc_status llmc_run_check_owner(const char *folder, llmc_notice *notice, llmc_error *error) {
    if (!llmc_is_folder(folder)) return LLMC_OK;
    inspection run = {.has_checkpoints = llmc_is_run_folder(folder),
                      .was_locked = llmc_has_file(folder, LOCK_FILE),
                      .notice = notice};
    LLMC_TRY(llmc_run_newest(folder, INT64_MAX, &run.newest, error));
    if (!run.has_checkpoints) run.newest = -1;
    return llmc_list_folder(folder, inspect_entry, &run, error);
}

llmc_status llmc_run_lock(const char *folder, llmc_file *lock, llmc_notice *notice,
                          llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_make_folder(folder, error));
    LLMC_TRY(llmc_path_join(path, folder, LOCK_FILE, error));
    llmc_lock_outcome outcome;
    LLMC_TRY(llmc_file_lock(lock, path, &outcome, error));
    if (outcome == LLMC_LOCK_UNSUPPORTED) {
        notice("the run folder's file system has no locks: start only one run in it");
    }
    if (outcome != LLMC_LOCK_BUSY) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: another run is using this folder", folder);
}

static llmc_status write_and_read(const char *folder, const llmc_trainer_state *state,
                                  llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, "trainer.json", error));
    LLMC_TRY(llmc_trainer_state_write(state, path, error));
    llmc_trainer_state again = {0};
    llmc_status status = llmc_trainer_state_read(&again, path, error);
    llmc_trainer_state_free(&again);
    if (status == LLMC_OK) return LLMC_OK;
    return LLMC_FAIL(error, status,
                     "this run's checkpoints could not be read back: %s. If its data is in very "
                     "many files, join them with llmc tokenize",
                     llmc_message(error));
}

llmc_status llmc_run_try_saving(const char *folder, uint64_t bytes, const llmc_trainer_state *state,
                                llmc_error *error) {
    char probe[LLMC_PATH_BYTES];
    LLMC_TRY(path_of(probe, folder, UNFINISHED, 0, error));
    LLMC_TRY(llmc_make_folder(probe, error));
    llmc_status status = write_and_read(probe, state, error);
    llmc_remove(probe, NULL);
    LLMC_TRY(status);
    struct statvfs disk;
    // Some file systems give no figures.
    if (statvfs(folder, &disk) != 0 || disk.f_blocks == 0) return LLMC_OK;
    uint64_t room = (uint64_t)disk.f_bavail * disk.f_frsize;
    if (room >= bytes) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE,
                     "%s: a checkpoint takes %.1f MiB, and the disk has %.1f MiB free", folder,
                     (double)bytes / LLMC_MIB, (double)room / LLMC_MIB);
}

// ---- Finding a checkpoint

typedef struct search {
    int64_t before, marked, unmarked;
    bool has_markers;
} search;

static llmc_status consider(void *user, const char *folder, const char *name, llmc_error *error) {
    (void)folder, (void)error;
    search *found = user;
    int64_t marked = step_of(name, MARKER), unmarked = step_of(name, CHECKPOINT);
    found->has_markers |= marked >= 0;
    if (marked < found->before) found->marked = llmc_max(found->marked, marked);
    if (unmarked < found->before) found->unmarked = llmc_max(found->unmarked, unmarked);
    return LLMC_OK;
}

llmc_status llmc_run_newest(const char *folder, int64_t before, int64_t *step, llmc_error *error) {
    search found = {before, -1, -1, false};
    LLMC_TRY(llmc_list_folder(folder, consider, &found, error));
    *step = found.has_markers ? found.marked : found.unmarked;
    return LLMC_OK;
}

bool llmc_is_run_folder(const char *name) {
    char path[LLMC_PATH_BYTES];
    int64_t step = INT64_MAX;
    while (llmc_run_newest(name, step, &step, NULL) == LLMC_OK && step >= 0) {
        if (path_of(path, name, MARKER, step, NULL) != LLMC_OK) return false;
        bool is_marked = llmc_exists(path);
        if (path_of(path, name, LEGACY_MODEL, step, NULL) == LLMC_OK && llmc_is_file(path)) {
            return true;
        }
        if (path_of(path, name, CHECKPOINT, step, NULL) != LLMC_OK) return false;
        if (is_marked ? llmc_exists(path) : llmc_is_checkpoint(path)) return true;
    }
    return false;
}

static llmc_status open_step(const char *folder, int64_t step, bool weights_only,
                             llmc_checkpoint *checkpoint, llmc_notice *notice, llmc_error *error) {
    char path[LLMC_PATH_BYTES], legacy[LLMC_PATH_BYTES];
    LLMC_TRY(path_of(path, folder, CHECKPOINT, step, error));
    LLMC_TRY(path_of(legacy, folder, LEGACY_MODEL, step, error));
    checkpoint->is_verified = false;
    if (!llmc_is_folder(path) && llmc_is_file(legacy)) {
        checkpoint->state.step = step;
        return llmc_source_open(&checkpoint->source, legacy, error);
    }
    if (!llmc_exists(path)) return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: is gone", path);
    if (weights_only) return llmc_checkpoint_open_model(checkpoint, path, notice, error);
    LLMC_TRY(llmc_checkpoint_open(checkpoint, path, error));
    if (checkpoint->state.step == step) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: holds step %" PRId64, path,
                     checkpoint->state.step);
}

// Closes the checkpoint, which failed with `status`. If that is damage, reports it and succeeds.
static llmc_status pass_over(llmc_checkpoint *checkpoint, int64_t step, llmc_status status,
                             llmc_error *cause, llmc_notice *notice, llmc_error *error) {
    llmc_checkpoint_close(checkpoint);
    if (status != LLMC_ERROR_DATA || checkpoint->is_verified) {
        return LLMC_FAIL(error, status, "%s", cause->message);
    }
    llmc_set_message(cause, "the checkpoint of step %" PRId64 " is damaged: %s", step,
                     cause->message);
    notice(cause->message);
    return LLMC_OK;
}

static llmc_status cannot_resume(const char *folder, int64_t step, const llmc_error *cause,
                                 llmc_error *error) {
    return LLMC_FAIL(error, LLMC_ERROR_FILE,
                     "%s. The run cannot go on from step %" PRId64 " without it. Restore the file, "
                     "or start a new run from the weights of %s, or delete DONE_%08" PRId64
                     " to go back to the checkpoint before",
                     cause->message, step, folder, step);
}

llmc_status llmc_run_open(const char *folder, int64_t before, bool weights_only,
                          llmc_checkpoint *checkpoint, llmc_notice *notice, llmc_error *error) {
    for (int64_t step = before;;) {
        LLMC_TRY(llmc_run_newest(folder, step, &step, error));
        if (step < 0) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: no checkpoint is sound", folder);
        }
        llmc_error cause;
        llmc_status status = open_step(folder, step, weights_only, checkpoint, notice, &cause);
        if (status == LLMC_OK) return LLMC_OK;
        if (status == LLMC_ERROR_FILE && !weights_only) {
            return cannot_resume(folder, step, &cause, error);
        }
        LLMC_TRY(pass_over(checkpoint, step, status, &cause, notice, error));
    }
}

static llmc_status check_same_method(const char *folder, const llmc_trainer_state *saved,
                                     const llmc_model_options *asked, llmc_error *error) {
    LLMC_REQUIRE(saved->recipe == asked->recipe, error,
                 "%s: its recipe is %s, and cannot become %s, since a recipe's rates suit its own "
                 "initial weights alone",
                 folder, llmc_recipe_name(saved->recipe), llmc_recipe_name(asked->recipe));
    const char *was = llmc_optimizer_name(saved->optimizer);
    const char *now = llmc_optimizer_name(asked->optimizer);
    LLMC_REQUIRE(strcmp(was, now) == 0, error,
                 "%s: its optimizer is %s, whose state %s cannot go on from. Keep the optimizer, "
                 "or begin a new run from this folder's weights",
                 folder, was, now);
    return LLMC_OK;
}

llmc_status llmc_run_load(const char *folder, llmc_checkpoint *checkpoint, llmc_model *model,
                          llmc_notice *notice, llmc_error *error) {
    LLMC_TRY(check_same_method(folder, &checkpoint->state, llmc_model_settings(model), error));
    while (checkpoint->source.kind == LLMC_SOURCE_LEGACY) {
        int64_t step = checkpoint->state.step;
        llmc_error cause;
        llmc_status status = llmc_checkpoint_load(checkpoint, model, &cause);
        if (status == LLMC_OK) return LLMC_OK;
        if (status == LLMC_ERROR_FILE) return cannot_resume(folder, step, &cause, error);
        LLMC_TRY(pass_over(checkpoint, step, status, &cause, notice, error));
        LLMC_TRY(llmc_run_open(folder, step, false, checkpoint, notice, error));
    }
    return llmc_checkpoint_load(checkpoint, model, error);
}

// ---- Changing the checkpoints

static llmc_status mark(const char *folder, int64_t step, llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(path_of(path, folder, MARKER, step, error));
    if (llmc_is_file(path)) return LLMC_OK;
    LLMC_TRY(llmc_write_file(path, "", 0, error));
    return llmc_sync_folder(folder, error);
}

// Points `latest` at the step's folder, or removes it if there is none. The link is relative, so
// that the run can be moved.
static llmc_status link_latest(const char *folder, int64_t step, llmc_error *error) {
    char link[LLMC_PATH_BYTES], target[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(link, folder, LATEST_LINK, error));
    LLMC_TRY(path_of(target, folder, CHECKPOINT, step, error));
    if (llmc_exists(link) && !is_our_link(link)) return LLMC_OK;
    llmc_staging staging = {0};
    llmc_status status = llmc_staging_open(&staging, link, error);
    if (status == LLMC_OK) {
        // Some file systems have no links, which is no reason to stop a run.
        bool is_linked =
            llmc_is_folder(target) && symlink(llmc_path_name(target), staging.draft) == 0;
        status = is_linked ? llmc_staging_publish(&staging, error) : llmc_remove(link, error);
    }
    llmc_staging_close(&staging);
    return status;
}

typedef struct rewinding {
    int64_t step;
    llmc_notice *notice;
} rewinding;

static llmc_status rewind_entry(void *user, const char *folder, const char *name,
                                llmc_error *error) {
    const rewinding *to = user;
    char path[LLMC_PATH_BYTES], aside[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, name, error));
    if (step_of(name, UNFINISHED) >= 0 || step_of(name, MARKER) > to->step) {
        return llmc_remove(path, error);
    }
    if (step_of(name, CHECKPOINT) <= to->step || !llmc_is_checkpoint(path)) return LLMC_OK;
    int copy = 0;
    do {
        LLMC_TRY(llmc_path_format(aside, error, "%s.unused%d", path, ++copy));
    } while (llmc_exists(aside));
    LLMC_TRY(llmc_rename(path, aside, error));
    llmc_error note;
    llmc_set_message(&note, "%s is damaged or has no DONE_ marker, and is now %s", name, aside);
    to->notice(note.message);
    return LLMC_OK;
}

llmc_status llmc_run_rewind(const char *folder, int64_t step, llmc_notice *notice,
                            llmc_error *error) {
    if (step >= 0) LLMC_TRY(mark(folder, step, error));
    LLMC_TRY(link_latest(folder, step, error));
    return llmc_list_folder(folder, rewind_entry, &(rewinding){step, notice}, error);
}

llmc_status llmc_run_add(const char *folder, const llmc_checkpoint_contents *contents,
                         llmc_error *error) {
    char temporary[LLMC_PATH_BYTES], path[LLMC_PATH_BYTES];
    LLMC_TRY(path_of(temporary, folder, UNFINISHED, contents->state.step, error));
    LLMC_TRY(path_of(path, folder, CHECKPOINT, contents->state.step, error));
    llmc_status status = llmc_checkpoint_write(temporary, contents, error);
    if (status == LLMC_OK) status = llmc_rename(temporary, path, error);
    if (status != LLMC_OK) {
        llmc_remove(temporary, NULL);
        return status;
    }
    LLMC_TRY(mark(folder, contents->state.step, error));
    return link_latest(folder, contents->state.step, error);
}

static llmc_status collect_step(void *steps, const char *folder, const char *name,
                                llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    int64_t step = step_of(name, CHECKPOINT);
    LLMC_TRY(llmc_path_join(path, folder, name, error));
    if (step >= 0 && llmc_is_checkpoint(path)) llmc_buffer_append(steps, &step, sizeof step);
    return llmc_buffer_status(steps, error);
}

static int newest_first(const void *a, const void *b) {
    int64_t first = *(const int64_t *)a, second = *(const int64_t *)b;
    return (first < second) - (first > second);
}

static llmc_status delete_step(const char *folder, int64_t step, llmc_notice *notice,
                               llmc_error *error) {
    char path[LLMC_PATH_BYTES], marker[LLMC_PATH_BYTES], doomed[LLMC_PATH_BYTES];
    LLMC_TRY(path_of(path, folder, CHECKPOINT, step, error));
    LLMC_TRY(path_of(marker, folder, MARKER, step, error));
    LLMC_TRY(path_of(doomed, folder, UNFINISHED, step, error));
    llmc_error cause;
    if (llmc_checkpoint_check_owner(path, &cause) != LLMC_OK) {
        llmc_set_message(&cause, "an old checkpoint is kept: %s", cause.message);
        if (notice) notice(cause.message);
        return LLMC_OK;
    }
    // In this order, a kill leaves nothing that is half gone under a checkpoint's name.
    LLMC_TRY(llmc_remove(marker, error));
    LLMC_TRY(llmc_rename(path, doomed, error));
    return llmc_remove(doomed, error);
}

llmc_status llmc_run_prune(const char *folder, const llmc_retention *retention, llmc_notice *notice,
                           llmc_error *error) {
    if (retention->keep == 0) return LLMC_OK;
    llmc_buffer list = {0};
    llmc_status status = llmc_list_folder(folder, collect_step, &list, error);
    int64_t *steps = (int64_t *)list.bytes, count = (int64_t)(list.size / sizeof *steps);
    if (count > 0) qsort(steps, (size_t)count, sizeof *steps, newest_first);
    for (int64_t age = retention->keep; status == LLMC_OK && age < count; age++) {
        if (retention->major_every > 0 && steps[age] % retention->major_every == 0) continue;
        // One that has to be kept is reported when its turn comes, and not at every save.
        status = delete_step(folder, steps[age], age == retention->keep ? notice : NULL, error);
    }
    llmc_buffer_free(&list);
    return status;
}
