#include "llmc/base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

llmc_status llmc_write_file(const char *path, const void *bytes, size_t size, llmc_error *error) {
    llmc_file file = {0};
    LLMC_TRY(llmc_file_create(&file, path, error));
    return llmc_file_finish(&file, llmc_file_write(&file, bytes, size, error), error);
}

llmc_status llmc_replace_file(const char *path, const void *bytes, size_t size, llmc_error *error) {
    char temporary[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_format(temporary, error, "%s.tmp", path));
    llmc_status status = llmc_write_file(temporary, bytes, size, error);
    if (status == LLMC_OK) status = llmc_rename(temporary, path, error);
    if (status != LLMC_OK) unlink(temporary);
    return status;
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

static llmc_status remove_entry(void *user, const char *folder, const char *name,
                                llmc_error *error) {
    (void)user;
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, name, error));
    return llmc_remove(path, error);
}

llmc_status llmc_remove(const char *path, llmc_error *error) {
    struct stat facts;
    if (lstat(path, &facts) != 0) return errno == ENOENT ? LLMC_OK : refused("remove", path, error);
    if (S_ISDIR(facts.st_mode)) LLMC_TRY(llmc_list_folder(path, remove_entry, NULL, error));
    return remove(path) == 0 ? LLMC_OK : refused("remove", path, error);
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
