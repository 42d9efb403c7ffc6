#include "dev/tests/ops/ranks.h"

#include <pthread.h>
#include <stdlib.h>

#include "llmc/base/error.h"

typedef struct team {
    pthread_mutex_t
        lock; // held by the one rank that runs: racecheck hangs on launches made at once
    pthread_cond_t changed;
    int ranks, waiting, meetings;
    bool someone_left;
    struct member *members;
    op_rank_call *call;
    const void *user;
} team;

typedef struct member {
    team *team;
    int rank;
    llmc_context context;
    char *sent;
    size_t sent_bytes;
    llmc_status status;
    llmc_error error;
    bool abandoned; // its failure only follows from another rank's
} member;

// A barrier that gives way when a rank has left.
static bool meet(member *self) {
    team *all = self->team;
    int meeting = all->meetings;
    if (++all->waiting == all->ranks) {
        all->waiting = 0;
        all->meetings++;
        pthread_cond_broadcast(&all->changed);
    }
    while (all->meetings == meeting && !all->someone_left) {
        pthread_cond_wait(&all->changed, &all->lock);
    }
    self->abandoned = all->meetings == meeting;
    return !self->abandoned;
}

// Gives up the lock for good.
static void leave(team *all) {
    all->someone_left = true;
    pthread_cond_broadcast(&all->changed);
    pthread_mutex_unlock(&all->lock);
}

static bool in_workspace(const llmc_context *context, const char *buffer, size_t bytes) {
    const char *workspace = context->workspace;
    return buffer >= workspace && buffer + bytes <= workspace + context->workspace_bytes;
}

static int all_gather(void *user, const void *send, void *receive, size_t bytes, void *stream) {
    member *self = user;
    const llmc_context *context = &self->context;
    int ranks = self->team->ranks;
    if (stream != context->stream || !in_workspace(context, send, bytes) ||
        !in_workspace(context, receive, (size_t)ranks * bytes)) {
        return 1;
    }
    free(self->sent);
    self->sent = malloc(bytes + 1);
    self->sent_bytes = bytes;
    if (!self->sent || llmc_download(context, self->sent, send, bytes, NULL) || !meet(self))
        return 1;
    bool failed = false;
    for (int rank = 0; rank < ranks && !failed; rank++) {
        const member *other = &self->team->members[rank];
        failed =
            other->sent_bytes != bytes ||
            llmc_upload(context, (char *)receive + (size_t)rank * bytes, other->sent, bytes, NULL);
    }
    return !meet(self) || failed;
}

static void *run_member(void *user) {
    member *self = user;
    llmc_vocabulary_shards shards = {sizeof shards, self->rank, self->team->ranks,
                                     NULL,          all_gather, self};
    pthread_mutex_lock(&self->team->lock);
    self->status = self->team->call(self->team->user, &self->context, shards, &self->error);
    if (self->status == LLMC_OK) self->status = llmc_synchronize(&self->context, &self->error);
    leave(self->team);
    return NULL;
}

static llmc_status open_devices(op_suite *suite, int ranks) {
    const llmc_device_info *info = &suite->device->info;
    llmc_device_options options = {.size = sizeof options, .portable = !info->hopper_kernels};
    for (int rank = 1; rank < ranks; rank++) {
        if (suite->rank_devices[rank]) continue;
        LLMC_TRY((info->kind == LLMC_DEVICE_CPU ? llmc_cpu_open : llmc_cuda_open)(
            &options, &suite->rank_devices[rank], &suite->error));
    }
    return LLMC_OK;
}

static llmc_status first_failure(const member *members, int ranks, llmc_error *error) {
    const member *failed = NULL;
    for (int rank = 0; rank < ranks; rank++) {
        if (members[rank].status && (!failed || failed->abandoned)) failed = &members[rank];
    }
    if (!failed) return LLMC_OK;
    return LLMC_FAIL(error, failed->status, "rank %d: %s%s", failed->rank, failed->error.message,
                     failed->abandoned ? " (the ranks gather unequally often)" : "");
}

llmc_status op_call_ranks(op_suite *suite, int ranks, op_rank_call *call, const void *user,
                          int *gathers) {
    LLMC_REQUIRE(ranks >= 1 && ranks <= OP_MAX_RANKS, &suite->error, "%d ranks", ranks);
    LLMC_TRY(open_devices(suite, ranks));
    member members[OP_MAX_RANKS] = {{0}};
    pthread_t threads[OP_MAX_RANKS];
    team all = {PTHREAD_MUTEX_INITIALIZER,
                PTHREAD_COND_INITIALIZER,
                ranks,
                .members = members,
                .call = call,
                .user = user};
    for (int rank = 0; rank < ranks; rank++) {
        members[rank] = (member){&all, rank, .context = suite->context};
        members[rank].context.workspace = op_workspace(suite, rank);
        if (rank) members[rank].context.device = suite->rank_devices[rank];
    }
    int started = 1;
    while (started < ranks &&
           !pthread_create(&threads[started], NULL, run_member, &members[started])) {
        started++;
    }
    if (started < ranks) {
        pthread_mutex_lock(&all.lock);
        leave(&all);
    }
    run_member(&members[0]);
    for (int rank = 1; rank < started; rank++) pthread_join(threads[rank], NULL);
    for (int rank = 0; rank < started; rank++) free(members[rank].sent);
    *gathers = all.meetings / 2;
    if (started < ranks)
        return LLMC_FAIL(&suite->error, LLMC_ERROR_MEMORY, "cannot start a thread");
    return first_failure(members, ranks, &suite->error);
}
