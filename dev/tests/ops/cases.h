// One list of cases for every operation, run on any device against float64 loops.
#ifndef LLMC_TESTS_OPS_CASES_H
#define LLMC_TESTS_OPS_CASES_H

#include "llmc/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum op_list {
    OP_LIST_DEFAULT = 0,
    OP_LIST_SMALL, // reaches every kernel, and is quick under compute-sanitizer
    OP_LIST_LARGE, // gigabytes, or a thousand runs
} op_list;

// Zeros run the default list and print only failures.
typedef struct op_options {
    op_list list;
    // A case runs if any filter is its operation's name, or else is a part of its description.
    const char *const *filters;
    int filter_count;
    bool gpu_shapes;   // give a CPU the shapes that are meant for GPUs too
    bool verbose;      // print the errors of passing cases
    bool silent;       // print nothing, not even failures
    const char *label; // print check.h's "ok LABEL.OPERATION" lines
    llmc_device *cpu;  // also run each CPU-sized case here, and measure the difference
} op_options;

enum { OP_DTYPES = 3, OP_MAX_OPERATIONS = 24 };

// Errors are relative and by norm: the worst over the cases and their tensors.
typedef struct op_tally {
    int cases, failures;
    int cpu_cases;
    double float64_error, cpu_error;
} op_tally;

typedef struct op_results {
    int cases, failures;
    bool device_failed; // the run stopped early
    int operation_count;
    struct {
        const char *name;
        op_tally by_dtype[OP_DTYPES];
    } operations[OP_MAX_OPERATIONS];
} op_results;

// Returns whether every chosen case passed.
bool op_run_cases(llmc_device *device, const op_options *options, op_results *results);
// One line for each operation and dtype.
void op_print_results(const op_results *results);

#ifdef __cplusplus
}
#endif
#endif
