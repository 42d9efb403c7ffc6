#include "llmc/cli/process.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "llmc/base/common.h"
#include "llmc/base/staging.h"

void llmc_reserve_standard_streams(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        // open takes the lowest free number. The direction is the wrong one on purpose.
        if (fcntl(stream, F_GETFD) < 0) open("/dev/null", stream ? O_RDONLY : O_WRONLY);
    }
}

void llmc_survive_failed_writes(void) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

// ---- Signals. A handler may not walk a folder, so it wakes a thread that does.

static sem_t signalled;
static volatile sig_atomic_t caught_signal;

static void wake_cleaner(int number) {
    caught_signal = number;
    sem_post(&signalled);
}

static void *clean_up_and_die(void *staging) {
    while (sem_wait(&signalled) != 0 && errno == EINTR) continue;
    llmc_staging_abandon(staging);
    signal(caught_signal, SIG_DFL);
    raise(caught_signal);
    _exit(128 + caught_signal); // a container's first process outlives a default action
}

void llmc_abandon_on_signal(llmc_staging *staging) {
    static const int SIGNALS[] = {SIGINT, SIGTERM, SIGHUP};
    llmc_survive_failed_writes();
    pthread_t cleaner;
    sem_init(&signalled, 0, 0);
    if (pthread_create(&cleaner, NULL, clean_up_and_die, staging) != 0) return;
    pthread_detach(cleaner);
    struct sigaction wake = {.sa_handler = wake_cleaner, .sa_flags = SA_RESTART}, before;
    sigemptyset(&wake.sa_mask);
    for (size_t i = 0; i < LLMC_COUNT(SIGNALS); i++) {
        sigaction(SIGNALS[i], NULL, &before);
        if (before.sa_handler != SIG_IGN) sigaction(SIGNALS[i], &wake, NULL); // as under nohup
    }
}

// ---- Memory

// Not getrusage's ru_maxrss, which starts from the peak of the program that launched this one.
uint64_t llmc_peak_host_bytes(void) {
    static const char KEY[] = "VmHWM:";
    FILE *status = fopen("/proc/self/status", "re");
    if (!status) return 0;
    uint64_t kib = 0;
    for (char line[256]; fgets(line, sizeof line, status);) {
        if (strncmp(line, KEY, strlen(KEY)) == 0) kib = strtoull(line + strlen(KEY), NULL, 10);
    }
    fclose(status);
    return kib * 1024;
}
