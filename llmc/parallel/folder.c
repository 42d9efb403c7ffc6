// Rendezvous and host collectives through the files of a shared folder.
//
// Files of earlier runs may lie there, so the handshake uses nonces. Each rank writes its nonce to
// llmc-hello.RANK. Rank 0 answers each with that nonce and its own in llmc-welcome.RANK. An
// all-gather then writes ROUND.RANK, in a subfolder that is named by rank 0's nonce.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "llmc/base/clock.h"
#include "llmc/base/error.h"
#include "llmc/base/file.h"
#include "llmc/base/random.h"
#include "llmc/parallel/transport.h"

typedef struct folder_transport {
    llmc_transport base;
    double timeout;
    int64_t round;
    char place[LLMC_PATH_BYTES], subfolder[LLMC_PATH_BYTES];
} folder_transport;

typedef struct file_name {
    char path[LLMC_PATH_BYTES + 64];
} file_name;

static file_name handshake_file(const folder_transport *folder, const char *kind, int32_t rank) {
    file_name name;
    snprintf(name.path, sizeof name.path, "%s/llmc-%s.%d", folder->place, kind, (int)rank);
    return name;
}

static file_name chunk_file(const folder_transport *folder, int64_t round, int32_t rank) {
    file_name name;
    snprintf(name.path, sizeof name.path, "%s/%" PRId64 ".%d", folder->subfolder, round, (int)rank);
    return name;
}

static bool read_exactly(const char *path, void *bytes, size_t size) {
    llmc_file file = {0};
    bool found = llmc_file_open(&file, path, NULL) == LLMC_OK && file.size == size &&
                 llmc_file_read(&file, 0, bytes, size, NULL) == LLMC_OK;
    llmc_file_close(&file);
    return found;
}

// A file's size tells a reader when it is whole. NFS shows it to other machines once it is closed.
static llmc_status publish(const char *path, const void *bytes, size_t size, llmc_error *error) {
    llmc_file file = {0};
    llmc_status status = llmc_file_create(&file, path, error);
    if (status == LLMC_OK) status = llmc_file_write(&file, bytes, size, error);
    llmc_file_close(&file);
    return status == LLMC_OK ? LLMC_OK : LLMC_ERROR_DEVICE;
}

// Pauses before another look, for longer as the wait grows.
static llmc_status wait_for(const folder_transport *folder, int32_t peer, double since,
                            llmc_error *error) {
    double waited = llmc_seconds() - since;
    if (waited > folder->timeout) {
        return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "rank %d did not %s in %s within %g s",
                         (int)peer, folder->round ? "answer" : "arrive", folder->place,
                         folder->timeout);
    }
    llmc_sleep(fmin(1e-4 + waited / 8, 0.1));
    return LLMC_OK;
}

static llmc_status all_gather(llmc_transport *transport, char *all, size_t bytes,
                              llmc_error *error) {
    folder_transport *folder = (folder_transport *)transport;
    int32_t rank = transport->rank;
    int64_t round = ++folder->round;
    LLMC_TRY(
        publish(chunk_file(folder, round, rank).path, all + (size_t)rank * bytes, bytes, error));
    double since = llmc_seconds();
    for (int32_t peer = 0; peer < transport->ranks; peer++) {
        file_name name = chunk_file(folder, round, peer);
        while (peer != rank && !read_exactly(name.path, all + (size_t)peer * bytes, bytes)) {
            LLMC_TRY(wait_for(folder, peer, since, error));
        }
    }
    // Every rank has begun this round, so none still reads the last.
    unlink(chunk_file(folder, round - 1, rank).path);
    return LLMC_OK;
}

static llmc_status start(llmc_transport *transport, const llmc_collective *op, void *stream,
                         llmc_error *error) {
    (void)stream;
    return llmc_run_by_all_gather(transport, all_gather, op, error);
}

// Rank 0 clears up once the others have left an empty file to say that they read no more.
static void close_folder(llmc_transport *transport, bool together) {
    folder_transport *folder = (folder_transport *)transport;
    int64_t last = folder->round + 1;
    unlink(handshake_file(folder, "hello", transport->rank).path);
    unlink(handshake_file(folder, "welcome", transport->rank).path);
    if (together && transport->rank > 0) {
        publish(chunk_file(folder, last, transport->rank).path, "", 0, NULL);
    }
    if (transport->rank == 0 && folder->subfolder[0]) {
        double since = llmc_seconds();
        for (int32_t peer = 1; together && peer < transport->ranks; peer++) {
            while (together && !llmc_is_file(chunk_file(folder, last, peer).path)) {
                together = wait_for(folder, peer, since, NULL) == LLMC_OK;
            }
        }
        llmc_remove(folder->subfolder, NULL);
    }
    free(folder);
}

static uint64_t draw_nonce(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return llmc_random(llmc_random((uint64_t)now.tv_sec, (uint64_t)now.tv_nsec),
                       (uint64_t)getpid());
}

static llmc_status name_subfolder(folder_transport *folder, uint64_t nonce, llmc_error *error) {
    return llmc_path_format(folder->subfolder, error, "%s/llmc-%016" PRIx64, folder->place, nonce);
}

// A run that was killed leaves its subfolder, llmc-NONCE.
static llmc_status remove_if_stale(void *user, const char *place, const char *name,
                                   llmc_error *error) {
    (void)user;
    if (strlen(name) != 21 || strncmp(name, "llmc-", 5) != 0 ||
        strspn(name + 5, "0123456789abcdef") != 16) {
        return LLMC_OK;
    }
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, place, name, error));
    llmc_remove(path, NULL); // it does no harm if it stays, as another user's must
    return LLMC_OK;
}

// A rank has arrived once it has written round 0, which only a fresh welcome leads it to.
static llmc_status serve_rendezvous(folder_transport *folder, llmc_error *error) {
    uint64_t welcome[2] = {0, draw_nonce()}, hello;
    LLMC_TRY(llmc_list_folder(folder->place, remove_if_stale, NULL, error));
    LLMC_TRY(name_subfolder(folder, welcome[1], error));
    LLMC_TRY(llmc_make_folder(folder->subfolder, error));
    double since = llmc_seconds();
    for (int32_t peer = 1; peer < folder->base.ranks; peer++) {
        while (!llmc_is_file(chunk_file(folder, 0, peer).path)) {
            if (read_exactly(handshake_file(folder, "hello", peer).path, &hello, sizeof hello) &&
                hello != welcome[0]) {
                welcome[0] = hello;
                file_name name = handshake_file(folder, "welcome", peer);
                LLMC_TRY(publish(name.path, welcome, sizeof welcome, error));
            }
            LLMC_TRY(wait_for(folder, peer, since, error));
        }
    }
    return LLMC_OK;
}

static llmc_status join_rendezvous(folder_transport *folder, llmc_error *error) {
    int32_t rank = folder->base.rank;
    uint64_t hello = draw_nonce() + (uint64_t)rank, welcome[2];
    LLMC_TRY(publish(handshake_file(folder, "hello", rank).path, &hello, sizeof hello, error));
    double since = llmc_seconds();
    while (!read_exactly(handshake_file(folder, "welcome", rank).path, welcome, sizeof welcome) ||
           welcome[0] != hello) {
        LLMC_TRY(wait_for(folder, 0, since, error));
    }
    LLMC_TRY(name_subfolder(folder, welcome[1], error));
    return publish(chunk_file(folder, 0, rank).path, "", 0, error);
}

llmc_status llmc_folder_open(const llmc_group_options *options, llmc_transport **opened,
                             llmc_error *error) {
    LLMC_TRY(llmc_make_folder(options->place, error));
    folder_transport *folder = calloc(1, sizeof *folder);
    if (!folder) return LLMC_NO_MEMORY(error);
    folder->base = (llmc_transport){options->rank, options->ranks, start, .close = close_folder};
    folder->timeout = options->timeout_seconds;
    *opened = &folder->base;
    LLMC_TRY(llmc_path_format(folder->place, error, "%s", options->place));
    return options->rank == 0 ? serve_rendezvous(folder, error) : join_rendezvous(folder, error);
}
