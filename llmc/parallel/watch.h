// A thread that reports a wait for other ranks that lasts too long, and a link that fails.
#ifndef LLMC_PARALLEL_WATCH_H
#define LLMC_PARALLEL_WATCH_H

#include <pthread.h>
#include <stdatomic.h>

#include "llmc/parallel/transport.h"

typedef struct llmc_watch {
    llmc_group_options options;
    atomic_llong edges; // of calls into a transport: odd during one
    bool running, ending;
    pthread_t thread;
    pthread_mutex_t lock; // of `ending` and `transport`
    pthread_cond_t ended;
    llmc_transport *transport;
} llmc_watch;

// Takes a zeroed watch, and leaves it idle when the options have no `lost`.
llmc_status llmc_watch_start(llmc_watch *watch, const llmc_group_options *options,
                             llmc_error *error);
// Also watches that transport's work on its device from now on; NULL for none.
void llmc_watch_follow(llmc_watch *watch, llmc_transport *transport);
void llmc_watch_end(llmc_watch *watch);

// Before and after each call that may wait for other ranks.
static inline void llmc_watch_edge(llmc_watch *watch) { atomic_fetch_add(&watch->edges, 1); }

#endif
