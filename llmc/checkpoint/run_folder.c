#include "llmc/checkpoint/run_folder.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"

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

static llmc_status remove_entry(const char *folder, entry_kind kind, int64_t step,
                                llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(path_of(path, folder, kind, step, error));
    return llmc_remove(path, error);
}

static llmc_status mark(const char *folder, int64_t step, llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(path_of(path, folder, MARKER, step, error));
    if (llmc_is_file(path)) return LLMC_OK;
    LLMC_TRY(llmc_write_file(path, "", 0, error));
    return llmc_sync_folder(folder, error);
}

// ---- The folder

llmc_status llmc_run_lock(const char *folder, llmc_file *lock, llmc_notice *notice,
                          llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_make_folder(folder, error));
    LLMC_TRY(llmc_path_join(path, folder, ".lock", error));
    llmc_lock_outcome outcome;
    LLMC_TRY(llmc_file_lock(lock, path, &outcome, error));
    if (outcome == LLMC_LOCK_UNSUPPORTED) {
        notice("the run folder's file system has no locks: start only one run in it");
    }
    if (outcome != LLMC_LOCK_BUSY) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: another run is using this folder", folder);
}

llmc_status llmc_run_check_room(const char *folder, uint64_t bytes, llmc_error *error) {
    char probe[LLMC_PATH_BYTES];
    LLMC_TRY(path_of(probe, folder, UNFINISHED, 0, error));
    LLMC_TRY(llmc_make_folder(probe, error));
    LLMC_TRY(llmc_remove(probe, error));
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

static llmc_status open_step(const char *folder, int64_t step, bool weights_only,
                             llmc_checkpoint *checkpoint, llmc_error *error) {
    char path[LLMC_PATH_BYTES], legacy[LLMC_PATH_BYTES];
    LLMC_TRY(path_of(path, folder, CHECKPOINT, step, error));
    LLMC_TRY(path_of(legacy, folder, LEGACY_MODEL, step, error));
    if (!llmc_is_folder(path) && llmc_is_file(legacy)) {
        checkpoint->state.step = step;
        return llmc_source_open(&checkpoint->source, legacy, error);
    }
    if (weights_only) return llmc_checkpoint_open_weights(checkpoint, path, error);
    LLMC_TRY(llmc_checkpoint_open(checkpoint, path, error));
    if (checkpoint->state.step == step) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: holds step %" PRId64, path,
                     checkpoint->state.step);
}

// Closes the checkpoint. If `status` is a fault of its files, reports that and succeeds.
static llmc_status pass_over(llmc_checkpoint *checkpoint, int64_t step, llmc_status status,
                             llmc_error *cause, llmc_notice *notice, llmc_error *error) {
    llmc_checkpoint_close(checkpoint);
    if (status != LLMC_ERROR_DATA && status != LLMC_ERROR_FILE) {
        return LLMC_FAIL(error, status, "%s", cause->message);
    }
    llmc_set_message(cause, "the checkpoint of step %" PRId64 " is damaged: %s", step,
                     cause->message);
    notice(cause->message);
    return LLMC_OK;
}

llmc_status llmc_run_open(const char *folder, int64_t before, bool weights_only,
                          llmc_checkpoint *checkpoint, llmc_notice *notice, llmc_error *error) {
    for (int64_t step = before;;) {
        LLMC_TRY(llmc_run_newest(folder, step, &step, error));
        if (step < 0) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: no checkpoint is sound", folder);
        }
        llmc_error cause;
        llmc_status status = open_step(folder, step, weights_only, checkpoint, &cause);
        if (status == LLMC_OK) return LLMC_OK;
        LLMC_TRY(pass_over(checkpoint, step, status, &cause, notice, error));
    }
}

llmc_status llmc_run_load(const char *folder, llmc_checkpoint *checkpoint, llmc_model *model,
                          llmc_notice *notice, llmc_error *error) {
    while (checkpoint->source.kind == LLMC_SOURCE_LEGACY) {
        int64_t step = checkpoint->state.step;
        llmc_error cause;
        llmc_status status = llmc_checkpoint_load(checkpoint, model, &cause);
        if (status == LLMC_OK) return LLMC_OK;
        LLMC_TRY(pass_over(checkpoint, step, status, &cause, notice, error));
        LLMC_TRY(llmc_run_open(folder, step, false, checkpoint, notice, error));
    }
    return llmc_checkpoint_load(checkpoint, model, error);
}

// ---- Changing the checkpoints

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
    if (step_of(name, CHECKPOINT) <= to->step) return LLMC_OK;
    int copy = 0;
    do {
        LLMC_TRY(llmc_path_format(aside, error, "%s.unused%d", path, ++copy));
    } while (llmc_is_folder(aside));
    LLMC_TRY(llmc_rename(path, aside, error));
    llmc_error note;
    llmc_set_message(&note, "%s is damaged or has no DONE_ marker, and is now %s", name, aside);
    to->notice(note.message);
    return LLMC_OK;
}

llmc_status llmc_run_rewind(const char *folder, int64_t step, llmc_notice *notice,
                            llmc_error *error) {
    if (step >= 0) LLMC_TRY(mark(folder, step, error));
    return llmc_list_folder(folder, rewind_entry, &(rewinding){step, notice}, error);
}

llmc_status llmc_run_add(const char *folder, const llmc_checkpoint_contents *contents,
                         llmc_error *error) {
    char temporary[LLMC_PATH_BYTES], path[LLMC_PATH_BYTES];
    LLMC_TRY(path_of(temporary, folder, UNFINISHED, contents->state.step, error));
    LLMC_TRY(path_of(path, folder, CHECKPOINT, contents->state.step, error));
    llmc_status status = llmc_checkpoint_write(temporary, contents, error);
    if (status == LLMC_OK) status = llmc_rename(temporary, path, error);
    if (status == LLMC_OK) return mark(folder, contents->state.step, error);
    llmc_remove(temporary, NULL);
    return status;
}

typedef struct pruning {
    const llmc_retention *retention;
    int64_t step;
} pruning;

static llmc_status prune_entry(void *user, const char *folder, const char *name,
                               llmc_error *error) {
    const pruning *now = user;
    const llmc_retention *retention = now->retention;
    int64_t step = step_of(name, CHECKPOINT);
    if (step <= 0 || (now->step - step) / retention->every != retention->keep) return LLMC_OK;
    if (retention->major_every > 0 && step % retention->major_every == 0) return LLMC_OK;
    // In this order, a kill leaves nothing that is half gone under a checkpoint's name.
    char path[LLMC_PATH_BYTES], doomed[LLMC_PATH_BYTES];
    LLMC_TRY(path_of(path, folder, CHECKPOINT, step, error));
    LLMC_TRY(path_of(doomed, folder, UNFINISHED, step, error));
    LLMC_TRY(remove_entry(folder, MARKER, step, error));
    LLMC_TRY(llmc_rename(path, doomed, error));
    return llmc_remove(doomed, error);
}

llmc_status llmc_run_prune(const char *folder, const llmc_retention *retention, int64_t step,
                           llmc_error *error) {
    if (retention->every == 0 || retention->keep == 0) return LLMC_OK;
    return llmc_list_folder(folder, prune_entry, &(pruning){retention, step}, error);
}
