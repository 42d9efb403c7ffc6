// Linked around train_gpt2 with --wrap. FAULT names what goes wrong, and it does so at the calls
// numbered from FAULT_AT to FAULT_UNTIL, counting from 1:
//   write, append, sync, rename   the call fails; `append` is a write to a log
//   nan, huge                     a step's gradient gets that value
//   signal                        SIGTERM arrives during a step
//   cut                           the file ids.bin is cut short during a step
//   crash                         the process dies while it samples
//   hold                          a rename waits until step FAULT_STEP is under way
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "llmc/llmc.h"

#define WRAPPED(result, name, ...)                                                                 \
    result __real_##name(__VA_ARGS__);                                                             \
    result __wrap_##name(__VA_ARGS__);                                                             \
    result __wrap_##name(__VA_ARGS__)

static atomic_long calls, steps;

static long setting(const char *name, long fallback) {
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : fallback;
}

static bool strikes(const char *fault) {
    const char *chosen = getenv("FAULT");
    if (!chosen || strcmp(chosen, fault) != 0) return false;
    long call = ++calls, first = setting("FAULT_AT", 1);
    if (call < first || call > setting("FAULT_UNTIL", first)) return false;
    fputs("fault injected\n", stderr);
    return true;
}

static int fail_with(int code) {
    errno = code;
    return -1;
}

WRAPPED(ssize_t, write, int file, const void *bytes, size_t size) {
    bool appends = fcntl(file, F_GETFL) & O_APPEND;
    if (strikes(appends ? "append" : "write")) return fail_with(ENOSPC);
    return __real_write(file, bytes, size);
}

WRAPPED(int, fsync, int file) { return strikes("sync") ? fail_with(EIO) : __real_fsync(file); }

WRAPPED(int, rename, const char *from, const char *to) {
    if (strikes("hold")) {
        for (int waits = 0; steps < setting("FAULT_STEP", 0); waits++) {
            if (waits == 30000) return fail_with(ETIMEDOUT);
            usleep(1000);
        }
    }
    return strikes("rename") ? fail_with(EIO) : __real_rename(from, to);
}

WRAPPED(llmc_status, llmc_model_summarize_step, llmc_model *model, llmc_step_summary *summary,
        llmc_error *error) {
    steps++;
    if (strikes("signal")) raise(SIGTERM);
    if (strikes("cut") && truncate("ids.bin", 1024) != 0) abort();
    float poison = strikes("nan") ? NAN : strikes("huge") ? 1e30f : 0;
    if (poison != 0) llmc_model_write(model, LLMC_STATE_GRADIENT, 1, 0, 1, &poison, error);
    return __real_llmc_model_summarize_step(model, summary, error);
}

WRAPPED(llmc_status, llmc_model_decode, llmc_model *model, const int32_t *tokens, int64_t count,
        int64_t position, float *logits, llmc_error *error) {
    if (strikes("crash")) raise(SIGKILL);
    return __real_llmc_model_decode(model, tokens, count, position, logits, error);
}
