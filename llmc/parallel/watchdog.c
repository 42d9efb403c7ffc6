#include "llmc/parallel/watchdog.h"

#include "llmc/base/clock.h"
#include "llmc/base/error.h"

// TCP and folders time out by themselves, and can name the rank: their error should come first.
#define GRACE_SECONDS 2.0

typedef struct observation {
    int64_t progress;
    double since;
} observation;

static llmc_status poll_progress(llmc_watchdog *watchdog, observation *last, llmc_error *error) {
    llmc_transport *transport = watchdog->transport;
    llmc_backlog device = {0};
    if (transport && transport->backlog) device = transport->backlog(transport);
    int64_t ticks = atomic_load(&watchdog->ticks), progress = ticks + device.finished;
    bool waits = ticks % 2 == 1 || device.finished < device.started;
    if (waits && device.fault) {
        return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "the link to another rank failed: %s",
                         device.fault);
    }
    if (!waits || progress != last->progress) *last = (observation){progress, llmc_seconds()};
    if (llmc_seconds() - last->since <= watchdog->options.timeout_seconds + GRACE_SECONDS) {
        return LLMC_OK;
    }
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE,
                     "another rank has not answered for %g s: it has ended, hangs or never started",
                     watchdog->options.timeout_seconds);
}

static void *monitor(void *user) {
    llmc_watchdog *watchdog = user;
    observation last = {0, llmc_seconds()};
    llmc_error error;
    llmc_status status = LLMC_OK;
    pthread_mutex_lock(&watchdog->lock);
    while (!watchdog->ending && (status = poll_progress(watchdog, &last, &error)) == LLMC_OK) {
        struct timespec next;
        clock_gettime(CLOCK_REALTIME, &next);
        next.tv_sec++;
        pthread_cond_timedwait(&watchdog->ended, &watchdog->lock, &next);
    }
    pthread_mutex_unlock(&watchdog->lock);
    if (status != LLMC_OK) watchdog->options.lost(watchdog->options.user, error.message);
    return NULL;
}

llmc_status llmc_watchdog_start(llmc_watchdog *watchdog, const llmc_group_options *options,
                                llmc_error *error) {
    watchdog->options = *options;
    pthread_mutex_init(&watchdog->lock, NULL);
    pthread_cond_init(&watchdog->ended, NULL);
    if (!options->lost) return LLMC_OK;
    watchdog->running = pthread_create(&watchdog->thread, NULL, monitor, watchdog) == 0;
    return watchdog->running ? LLMC_OK
                             : LLMC_FAIL(error, LLMC_ERROR_MEMORY, "cannot start a thread");
}

void llmc_watchdog_follow(llmc_watchdog *watchdog, llmc_transport *transport) {
    pthread_mutex_lock(&watchdog->lock);
    watchdog->transport = transport;
    pthread_mutex_unlock(&watchdog->lock);
}

void llmc_watchdog_stop(llmc_watchdog *watchdog) {
    pthread_mutex_lock(&watchdog->lock);
    watchdog->ending = true;
    pthread_cond_signal(&watchdog->ended);
    pthread_mutex_unlock(&watchdog->lock);
    if (watchdog->running) pthread_join(watchdog->thread, NULL);
    pthread_cond_destroy(&watchdog->ended);
    pthread_mutex_destroy(&watchdog->lock);
}
