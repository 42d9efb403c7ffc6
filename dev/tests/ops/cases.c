#include "dev/tests/ops/cases.h"

#include <stdio.h>
#include <time.h>

#include "dev/tests/ops/suite.h"

static const struct {
    const char *name;
    void (*run)(op_suite *);
} OPERATIONS[] = {
    {"memory", op_memory_cases},
    {"fill", op_fill_cases},
    {"convert", op_convert_cases},
    {"copy_rows", op_copy_rows_cases},
    {"sum", op_sum_cases},
    {"adamw", op_adamw_cases},
    {"muon", op_muon_cases},
    {"embedding", op_embedding_cases},
    {"norm", op_norm_cases},
    {"linear", op_linear_cases},
    {"lora", op_lora_cases},
    {"nf4", op_nf4_cases},
    {"fp8_linear", op_fp8_linear_cases},
    {"rope", op_rope_cases},
    {"softmax", op_softmax_cases},
    {"attention", op_attention_cases},
    {"stored_loss", op_stored_loss_cases},
    {"linear_loss", op_linear_loss_cases},
};
_Static_assert(LLMC_COUNT(OPERATIONS) <= OP_MAX_OPERATIONS, "op_results is too small");

bool op_is_operation(const char *name) {
    for (size_t i = 0; i < LLMC_COUNT(OPERATIONS); i++) {
        if (strcmp(name, OPERATIONS[i].name) == 0) return true;
    }
    return false;
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void run_operation(op_suite *suite, size_t index, op_results *results) {
    results->operations[index].name = suite->operation = OPERATIONS[index].name;
    suite->tallies = results->operations[index].by_dtype;
    results->operation_count++;
    double start = seconds_now();
    OPERATIONS[index].run(suite);

    int cases = 0, failures = 0;
    for (int dtype = 0; dtype < OP_DTYPES; dtype++) {
        cases += suite->tallies[dtype].cases;
        failures += suite->tallies[dtype].failures;
    }
    results->cases += cases;
    results->failures += failures;
    results->device_failed = suite->device_failed;
    if (!cases || !suite->options->label) return;
    printf("%s %s.%s (%d of %d cases pass, %.1f s)\n", failures ? "FAIL" : "ok",
           suite->options->label, suite->operation, cases - failures, cases, seconds_now() - start);
    fflush(stdout);
}

bool op_run_cases(llmc_device *device, const op_options *options, op_results *results) {
    op_suite cpu = {.device = options->cpu, .options = options};
    op_suite suite = {.device = device, .options = options, .cpu = options->cpu ? &cpu : NULL};
    *results = (op_results){0};
    if (!op_open_memory(&suite) || (suite.cpu && !op_open_memory(&cpu))) {
        printf("  no memory for the operation cases: %s%s\n", suite.error.message,
               cpu.error.message);
        results->device_failed = true;
    }
    for (size_t i = 0; i < LLMC_COUNT(OPERATIONS) && !results->device_failed; i++) {
        run_operation(&suite, i, results);
    }
    if (suite.cpu) op_close_memory(&cpu);
    op_close_memory(&suite);
    return !results->failures && !results->device_failed;
}

void op_print_results(const op_results *results) {
    printf("%-12s %-5s %6s %7s %16s %16s\n", "operation", "dtype", "cases", "failed",
           "against float64", "against the CPU");
    for (int i = 0; i < results->operation_count; i++) {
        for (int dtype = 0; dtype < OP_DTYPES; dtype++) {
            const op_tally *tally = &results->operations[i].by_dtype[dtype];
            if (!tally->cases) continue;
            char cpu_error[16] = "-";
            if (tally->cpu_cases) snprintf(cpu_error, sizeof cpu_error, "%.1e", tally->cpu_error);
            printf("%-12s %-5s %6d %7d %16.1e %16s\n", results->operations[i].name,
                   llmc_dtype_name((llmc_dtype)dtype), tally->cases, tally->failures,
                   tally->float64_error, cpu_error);
        }
    }
}
