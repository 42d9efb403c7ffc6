// The tests' protocol: one line a test, "ok NAME", "FAIL NAME" or "skip NAME: why", which
// run.sh counts, and a non-zero exit status after any failure.
#ifndef LLMC_TESTS_CHECK_H
#define LLMC_TESTS_CHECK_H

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "llmc/ops.h"

// These go in a `static bool test(void)`, which returns true at its end.
#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            printf("  %s:%d: %s\n", __FILE__, __LINE__, #condition);                               \
            return false;                                                                          \
        }                                                                                          \
    } while (0)

// `call` reports to an llmc_error named `error`.
#define CHECK_OK(call) CHECK(check_status((call), LLMC_OK, &error, NULL))
#define CHECK_FAILS(call, status, words) CHECK(check_status((call), (status), &error, (words)))

static inline bool check_status(llmc_status got, llmc_status wanted, const llmc_error *error,
                                const char *words) {
    if (got == wanted && (!words || strstr(error->message, words))) return true;
    printf("  status %d: %s\n", (int)got, got == LLMC_OK ? "no error" : error->message);
    return false;
}

// In main: `int failed = RUN(first) + RUN(second); return failed != 0;`
#define RUN(test) report_test(#test, test())

static inline int report_test(const char *name, bool passed) {
    printf("%s %s\n", passed ? "ok" : "FAIL", name);
    fflush(stdout);
    return !passed;
}

static inline void report_skip(const char *name, const char *why) {
    printf("skip %s: %s\n", name, why);
}

#endif
