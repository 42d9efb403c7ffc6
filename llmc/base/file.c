#include "llmc/base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "llmc/base/error.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "llmc's files are little-endian, and are read as they lie"
#endif

static llmc_status refused(const char *action, const char *path, llmc_error *error) {
    int code = errno;
    char cause[128];
    if (strerror_r(code, cause, sizeof cause) != 0) snprintf(cause, sizeof cause, "error %d", code);
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: cannot %s: %s", path, action, cause);
}

static llmc_status open_as(llmc_file *file, const char *path, int flags, struct stat *facts,
                           llmc_error *error) {
    file->is_open = false;
    LLMC_TRY(llmc_path_format(file->path, error, "%s", path));
    file->descriptor = open(path, flags | O_CLOEXEC, 0666);
    if (file->descriptor < 0) return refused(flags & O_CREAT ? "create" : "open", path, error);
    file->is_open = true;
    if (fstat(file->descriptor, facts) != 0) {
        return llmc_file_finish(file, refused("open", path, error), error);
    }
    file->size = (uint64_t)facts->st_size;
    return LLMC_OK;
}

llmc_status llmc_file_open(llmc_file *file, const char *path, llmc_error *error) {
    struct stat facts = {0};
    // Without O_NONBLOCK, opening a pipe waits for a writer.
    LLMC_TRY(open_as(file, path, O_RDONLY | O_NONBLOCK, &facts, error));
    if (S_ISREG(facts.st_mode)) return LLMC_OK;
    llmc_file_close(file);
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: is %s, where a regular file is needed", path,
                     S_ISDIR(facts.st_mode) ? "a folder" : "a pipe or a device");
}

llmc_status llmc_file_create(llmc_file *file, const char *path, llmc_error *error) {
    struct stat facts;
    return open_as(file, path, O_WRONLY | O_CREAT | O_TRUNC, &facts, error);
}

llmc_status llmc_file_open_to_append(llmc_file *file, const char *path, llmc_error *error) {
    struct stat facts;
    return open_as(file, path, O_WRONLY | O_CREAT | O_APPEND, &facts, error);
}

llmc_status llmc_file_lock(llmc_file *lock, const char *path, llmc_lock_outcome *outcome,
                           llmc_error *error) {
    for (;;) {
        struct stat held = {0}, named;
        // NFS locks a file only if it is open for writing.
        LLMC_TRY(open_as(lock, path, O_WRONLY | O_CREAT | O_NOFOLLOW, &held, error));
        *outcome = LLMC_LOCK_HELD;
        if (flock(lock->descriptor, LOCK_EX | LOCK_NB) != 0) {
            *outcome = errno == EWOULDBLOCK ? LLMC_LOCK_BUSY : LLMC_LOCK_UNSUPPORTED;
            if (*outcome == LLMC_LOCK_BUSY) llmc_file_close(lock);
            return LLMC_OK;
        }
        // The holder before may have deleted the file between our open and our flock.
        if (stat(path, &named) == 0 ? named.st_ino == held.st_ino : errno != ENOENT) return LLMC_OK;
        llmc_file_close(lock);
    }
}

llmc_status llmc_file_read(const llmc_file *file, uint64_t offset, void *to, size_t bytes,
                           llmc_error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got =
            pread(file->descriptor, (char *)to + done, bytes - done, (off_t)(offset + done));
        if (got < 0 && errno != EINTR) return refused("read", file->path, error);
        if (got == 0) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA,
                             "%s: is cut short: it ends before byte %" PRIu64, file->path,
                             offset + bytes);
        }
        if (got > 0) done += (size_t)got;
    }
    return LLMC_OK;
}

// A negative offset stands for the end of the file.
static llmc_status write_all(llmc_file *file, off_t offset, const char *from, size_t bytes,
                             llmc_error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t put =
            offset < 0 ? write(file->descriptor, from + done, bytes - done)
                       : pwrite(file->descriptor, from + done, bytes - done, offset + (off_t)done);
        if (put == 0) errno = ENOSPC;
        if (put <= 0 && errno != EINTR) return refused("write", file->path, error);
        if (put > 0) done += (size_t)put;
    }
    return LLMC_OK;
}

llmc_status llmc_file_write(llmc_file *file, const void *from, size_t bytes, llmc_error *error) {
    LLMC_TRY(write_all(file, -1, from, bytes, error));
    file->size += bytes;
    return LLMC_OK;
}

llmc_status llmc_file_overwrite(llmc_file *file, uint64_t offset, const void *from, size_t bytes,
                                llmc_error *error) {
    return write_all(file, (off_t)offset, from, bytes, error);
}

llmc_status llmc_file_sync(llmc_file *file, llmc_error *error) {
    while (fsync(file->descriptor) != 0) {
        // Pipes, and folders on some network file systems, have nothing to sync.
        if (errno == EINVAL || errno == ENOTSUP) break;
        if (errno != EINTR) return refused("sync", file->path, error);
    }
    return LLMC_OK;
}

llmc_status llmc_file_finish(llmc_file *file, llmc_status status, llmc_error *error) {
    if (status == LLMC_OK) status = llmc_file_sync(file, error);
    llmc_file_close(file);
    return status;
}

void llmc_file_close(llmc_file *file) {
    if (file->is_open) close(file->descriptor);
    file->is_open = false;
}

static llmc_status read_open_file(const llmc_file *file, size_t limit, char **bytes,
                                  llmc_error *error) {
    if (file->size > limit) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: has %" PRIu64 " bytes, over the limit of %zu",
                         file->path, file->size, limit);
    }
    *bytes = malloc(file->size + 1);
    if (!*bytes) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", file->path);
    (*bytes)[file->size] = '\0';
    return llmc_file_read(file, 0, *bytes, file->size, error);
}

llmc_status llmc_read_file(const char *path, size_t limit, char **bytes, size_t *size,
                           llmc_error *error) {
    *bytes = NULL;
    *size = 0;
    llmc_file file = {0};
    LLMC_TRY(llmc_file_open(&file, path, error));
    llmc_status status = read_open_file(&file, limit, bytes, error);
    llmc_file_close(&file);
    if (status == LLMC_OK) {
        *size = file.size;
    } else {
        free(*bytes);
        *bytes = NULL;
    }
    return status;
}

llmc_status llmc_read_head(const char *path, char *text, size_t capacity, size_t *size,
                           llmc_error *error) {
    llmc_file file = {0};
    LLMC_TRY(llmc_file_open(&file, path, error));
    *size = file.size < capacity ? file.size : capacity - 1;
    text[*size] = '\0';
    llmc_status status = llmc_file_read(&file, 0, text, *size, error);
    llmc_file_close(&file);
    return status;
}

llmc_status llmc_write_file(const char *path, const void *bytes, size_t size, llmc_error *error) {
    llmc_file file = {0};
    LLMC_TRY(llmc_file_create(&file, path, error));
    return llmc_file_finish(&file, llmc_file_write(&file, bytes, size, error), error);
}

llmc_status llmc_rename(const char *from, const char *to, llmc_error *error) {
    char folder[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_parent(folder, to, error));
    if (rename(from, to) != 0) return refused("rename its temporary copy to it", to, error);
    return llmc_sync_folder(folder, error);
}

llmc_status llmc_sync_folder(const char *path, llmc_error *error) {
    llmc_file folder = {0};
    struct stat facts;
    LLMC_TRY(open_as(&folder, path, O_RDONLY | O_DIRECTORY, &facts, error));
    return llmc_file_finish(&folder, LLMC_OK, error);
}

llmc_status llmc_make_folder(const char *path, llmc_error *error) {
    char partial[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_format(partial, error, "%s/", path));
    LLMC_REQUIRE(path[0], error, "a folder's name is empty");
    for (char *slash = strchr(partial + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(partial, 0777) != 0) {
            int code = errno;
            bool exists = llmc_is_folder(partial);
            errno = code == EEXIST ? ENOTDIR : code;
            if (!exists) return refused("make the folder", partial, error);
        }
        *slash = '/';
    }
    return LLMC_OK;
}

static int compare_walked(const FTSENT **a, const FTSENT **b) {
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

static FTS *start_walk(const char *root, int options) {
    return fts_open((char *[]){(char *)root, NULL}, options | FTS_NOCHDIR, compare_walked);
}

llmc_status llmc_remove(const char *path, llmc_error *error) {
    FTS *walk = start_walk(path, FTS_PHYSICAL);
    if (!walk) return refused("remove", path, error);
    llmc_status status = LLMC_OK;
    for (FTSENT *entry; status == LLMC_OK && (entry = fts_read(walk));) {
        if (entry->fts_info == FTS_D) continue; // a folder comes again, after all that it holds
        if (remove(entry->fts_path) != 0 && errno != ENOENT) {
            status = refused("remove", entry->fts_path, error);
        }
    }
    fts_close(walk);
    return status;
}

llmc_status llmc_walk_files(const char *folder, llmc_path_filter *is_wanted,
                            llmc_file_visitor *visit, void *user, llmc_error *error) {
    FTS *walk = start_walk(folder, FTS_LOGICAL);
    if (!walk) return refused("list the folder", folder, error);
    llmc_status status = LLMC_OK;
    for (FTSENT *entry; status == LLMC_OK && (entry = fts_read(walk));) {
        int kind = entry->fts_info;
        bool is_folder = kind == FTS_D || kind == FTS_DNR;
        if (kind == FTS_DP) continue; // a folder comes again, after all that it holds
        if (entry->fts_level > 0 && (entry->fts_name[0] == '.' ||
                                     (is_wanted && !is_wanted(user, entry->fts_path, is_folder)))) {
            fts_set(walk, entry, FTS_SKIP);
        } else if (kind == FTS_F) {
            status = visit(user, entry->fts_path, error);
        } else if (kind == FTS_DNR || kind == FTS_NS || kind == FTS_ERR || kind == FTS_SLNONE) {
            errno = kind == FTS_SLNONE ? ENOENT : entry->fts_errno;
            status = refused("open", entry->fts_path, error);
        }
    }
    fts_close(walk);
    return status;
}

static int compare_entries(const struct dirent **a, const struct dirent **b) {
    return strcmp((*a)->d_name, (*b)->d_name);
}

llmc_status llmc_list_folder(const char *folder, llmc_folder_visitor *visit, void *user,
                             llmc_error *error) {
    struct dirent **entries;
    int count = scandir(folder, &entries, NULL, compare_entries);
    if (count < 0) return refused("list the folder", folder, error);
    llmc_status status = LLMC_OK;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        bool is_dots = strcmp(name, ".") == 0 || strcmp(name, "..") == 0;
        if (status == LLMC_OK && !is_dots) status = visit(user, folder, name, error);
        free(entries[i]);
    }
    free((void *)entries);
    return status;
}
