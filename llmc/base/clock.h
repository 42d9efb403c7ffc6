#ifndef LLMC_BASE_CLOCK_H
#define LLMC_BASE_CLOCK_H

#include <time.h>

// On a clock that never goes back.
static inline double llmc_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static inline void llmc_sleep(double seconds) {
    time_t whole = (time_t)seconds;
    struct timespec length = {whole, (long)((seconds - (double)whole) * 1e9)};
    nanosleep(&length, NULL);
}

#endif
