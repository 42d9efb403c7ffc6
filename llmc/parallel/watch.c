#include "llmc/parallel/watch.h"

#include "llmc/base/clock.h"
#include "llmc/base/error.h"

// TCP and folders time out by themselves, and can name the rank: they get to speak first.
#define GRACE_SECONDS 2.0

typedef struct observation {
    int64_t progress;
    double since;
} observation;

static llmc_status look(llmc_watch *watch, observation *last, llmc_error *error) {
    llmc_transport *transport = watch->transport;
    llmc_backlog device = {0};
    if (transport && transport->backlog) device = transport->backlog(transport);
    int64_t edges = atomic_load(&watch->edges), progress = edges + device.finished;
    bool waits = edges % 2 == 1 || device.finished < device.started;
    if (waits && device.fault) {
        return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "the link to another rank failed: %s",
                         device.fault);
    }
    if (!waits || progress != last->progress) *last = (observation){progress, llmc_seconds()};
    if (llmc_seconds() - last->since <= watch->options.timeout_seconds + GRACE_SECONDS) {
        return LLMC_OK;
    }
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE,
                     "another rank has not answered for %g s: it has ended, hangs or never started",
                     watch->options.timeout_seconds);
}

static void *keep_watch(void *user) {
    llmc_watch *watch = user;
    observation last = {0, llmc_seconds()};
    llmc_error error;
    llmc_status status = LLMC_OK;
    pthread_mutex_lock(&watch->lock);
    while (!watch->ending && (status = look(watch, &last, &error)) == LLMC_OK) {
        struct timespec next;
        clock_gettime(CLOCK_REALTIME, &next);
        next.tv_sec++;
        pthread_cond_timedwait(&watch->ended, &watch->lock, &next);
    }
    pthread_mutex_unlock(&watch->lock);
    if (status != LLMC_OK) watch->options.lost(watch->options.user, error.message);
    return NULL;
}

llmc_status llmc_watch_start(llmc_watch *watch, const llmc_group_options *options,
                             llmc_error *error) {
    watch->options = *options;
    pthread_mutex_init(&watch->lock, NULL);
    pthread_cond_init(&watch->ended, NULL);
    if (!options->lost) return LLMC_OK;
    watch->running = pthread_create(&watch->thread, NULL, keep_watch, watch) == 0;
    return watch->running ? LLMC_OK : LLMC_FAIL(error, LLMC_ERROR_MEMORY, "cannot start a thread");
}

void llmc_watch_follow(llmc_watch *watch, llmc_transport *transport) {
    pthread_mutex_lock(&watch->lock);
    watch->transport = transport;
    pthread_mutex_unlock(&watch->lock);
}

void llmc_watch_end(llmc_watch *watch) {
    pthread_mutex_lock(&watch->lock);
    watch->ending = true;
    pthread_cond_signal(&watch->ended);
    pthread_mutex_unlock(&watch->lock);
    if (watch->running) pthread_join(watch->thread, NULL);
    pthread_cond_destroy(&watch->ended);
    pthread_mutex_destroy(&watch->lock);
}
