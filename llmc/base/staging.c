#include "llmc/base/staging.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "llmc/base/clock.h"
#include "llmc/base/error.h"

// A long name is cut, to leave room for the suffix within a file name's 255 bytes.
static llmc_status hidden_path(char *path, const char *folder, const char *name, const char *role,
                               llmc_error *error) {
    LLMC_TRY(llmc_path_format(path, error, ".%.230s.llmc-%s", name, role));
    return llmc_path_join(path, folder, path, error);
}

bool llmc_is_staging_name(const char *entry, const char *name) {
    char start[LLMC_PATH_BYTES];
    return hidden_path(start, "", name, "", NULL) == LLMC_OK &&
           strncmp(entry, start, strlen(start)) == 0;
}

static void enter(llmc_staging *staging) {
    while (atomic_exchange(&staging->is_busy, true)) llmc_sleep(0.001);
}

static llmc_status leave(llmc_staging *staging, llmc_status status) {
    atomic_store(&staging->is_busy, false);
    return status;
}

// ---- Publishing

static llmc_status move_into_place(const char *from, const char *to, llmc_error *error) {
    struct stat old;
    if (stat(to, &old) == 0 && S_ISREG(old.st_mode)) {
        // What the old file's group could do is not given to another group.
        bool keeps_group = chown(from, (uid_t)-1, old.st_gid) == 0;
        chmod(from, old.st_mode & (keeps_group ? 0777 : 0707));
    }
    return llmc_rename(from, to, error);
}

// A set holds files alone, so a folder in it can stand for a name to delete.
static llmc_status move_member(const llmc_staging *staging, const char *name, llmc_error *error) {
    char from[LLMC_PATH_BYTES], to[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(from, staging->commit, name, error));
    LLMC_TRY(llmc_path_join(to, staging->destination, name, error));
    if (llmc_is_file(from)) return move_into_place(from, to, error);
    return llmc_is_folder(from) && llmc_is_file(to) ? llmc_remove(to, error) : LLMC_OK;
}

static llmc_status move_unless_last(void *user, const char *folder, const char *name,
                                    llmc_error *error) {
    (void)folder;
    const llmc_staging *staging = user;
    if (staging->last && strcmp(name, staging->last) == 0) return LLMC_OK;
    return move_member(staging, name, error);
}

// May be repeated after a kill at any point.
static llmc_status finish_commit(llmc_staging *staging, llmc_error *error) {
    LLMC_TRY(llmc_list_folder(staging->commit, move_unless_last, staging, error));
    if (staging->last) LLMC_TRY(move_member(staging, staging->last, error));
    LLMC_TRY(llmc_remove(staging->commit, error));
    return llmc_sync_folder(staging->destination, error);
}

static llmc_status publish(llmc_staging *staging, llmc_error *error) {
    if (!staging->is_set) return move_into_place(staging->draft, staging->destination, error);
    LLMC_TRY(llmc_sync_folder(staging->draft, error));
    LLMC_TRY(llmc_rename(staging->draft, staging->commit, error));
    return finish_commit(staging, error);
}

llmc_status llmc_staging_publish(llmc_staging *staging, llmc_error *error) {
    enter(staging);
    return leave(staging, publish(staging, error));
}

llmc_status llmc_staging_delete(llmc_staging *staging, const char *name, llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, staging->draft, name, error));
    return llmc_make_folder(path, error);
}

bool llmc_set_is_half_published(const char *folder, const char *name) {
    char commit[LLMC_PATH_BYTES];
    return hidden_path(commit, folder, name, "commit", NULL) == LLMC_OK && llmc_is_folder(commit);
}

// ---- Opening and closing

// `shown` names the output in a message.
static llmc_status take_draft(llmc_staging *staging, const char *folder, const char *name,
                              const char *shown, llmc_error *error) {
    char lock[LLMC_PATH_BYTES];
    LLMC_TRY(hidden_path(lock, folder, name, "lock", error));
    LLMC_TRY(hidden_path(staging->draft, folder, name, "draft", error));
    llmc_lock_outcome outcome;
    llmc_status status = llmc_file_lock(&staging->lock, lock, &outcome, error);
    if (status != LLMC_OK) return LLMC_FAIL(error, status, "%s: %s", shown, llmc_message(error));
    if (outcome == LLMC_LOCK_BUSY) {
        return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: another llmc is writing it", shown);
    }
    return llmc_remove(staging->draft, error);
}

static llmc_status open_one(llmc_staging *staging, const char *destination, llmc_error *error) {
    char folder[LLMC_PATH_BYTES];
    staging->is_set = false;
    LLMC_TRY(llmc_path_format(staging->destination, error, "%s", destination));
    LLMC_TRY(llmc_path_parent(folder, destination, error));
    return take_draft(staging, folder, llmc_path_name(destination), destination, error);
}

llmc_status llmc_staging_open(llmc_staging *staging, const char *destination, llmc_error *error) {
    enter(staging);
    return leave(staging, open_one(staging, destination, error));
}

static llmc_status open_set(llmc_staging *staging, const char *folder, const char *name,
                            llmc_error *error) {
    char shown[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(shown, folder, name, error));
    LLMC_TRY(llmc_path_format(staging->destination, error, "%s", folder));
    LLMC_TRY(hidden_path(staging->commit, folder, name, "commit", error));
    LLMC_TRY(llmc_make_folder(folder, error));
    LLMC_TRY(take_draft(staging, folder, name, shown, error));
    if (llmc_is_folder(staging->commit)) LLMC_TRY(finish_commit(staging, error));
    return llmc_make_folder(staging->draft, error);
}

llmc_status llmc_staging_open_set(llmc_staging *staging, const char *folder, const char *name,
                                  const char *last, llmc_error *error) {
    enter(staging);
    staging->is_set = true;
    staging->last = last;
    return leave(staging, open_set(staging, folder, name, error));
}

void llmc_staging_abandon(llmc_staging *staging) {
    enter(staging);
    if (!staging->lock.is_open) return;
    llmc_remove(staging->draft, NULL);
    unlink(staging->lock.path); // while it is held: see llmc_file_lock
    llmc_file_close(&staging->lock);
}

void llmc_staging_close(llmc_staging *staging) {
    llmc_staging_abandon(staging);
    leave(staging, LLMC_OK);
}

llmc_status llmc_replace_file(const char *path, const void *bytes, size_t size, llmc_error *error) {
    struct stat facts;
    char *target = lstat(path, &facts) == 0 && S_ISLNK(facts.st_mode) ? realpath(path, NULL) : NULL;
    llmc_staging staging = {0};
    llmc_status status = llmc_staging_open(&staging, target ? target : path, error);
    free(target);
    if (status == LLMC_OK) status = llmc_write_file(staging.draft, bytes, size, error);
    if (status == LLMC_OK) status = llmc_staging_publish(&staging, error);
    llmc_staging_close(&staging);
    return status;
}
