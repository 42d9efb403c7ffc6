// A thread that reports a wait for other ranks that lasts too long, and a link that fails.
#ifndef LLMC_PARALLEL_WATCHDOG_H
#define LLMC_PARALLEL_WATCHDOG_H

#include <pthread.h>
#include <stdatomic.h>

#include "llmc/parallel/transport.h"

typedef struct llmc_watchdog {
    llmc_group_options options;
    atomic_llong ticks; // two for each call into a transport, so odd while one is under way
    bool running, ending;
    pthread_t thread;
    pthread_mutex_t lock; // of `ending` and `transport`
    pthread_cond_t ended;
    llmc_transport *transport;
} llmc_watchdog;

// Takes a zeroed watchdog, and leaves it idle when the options have no `lost`.
llmc_status llmc_watchdog_start(llmc_watchdog *watchdog, const llmc_group_options *options,
                                llmc_error *error);
// Also watches that transport's work on its device from now on; NULL for none.
void llmc_watchdog_follow(llmc_watchdog *watchdog, llmc_transport *transport);
void llmc_watchdog_stop(llmc_watchdog *watchdog);

// Before and after each call that may wait for other ranks.
static inline void llmc_watchdog_tick(llmc_watchdog *watchdog) {
    atomic_fetch_add(&watchdog->ticks, 1);
}

#endif
