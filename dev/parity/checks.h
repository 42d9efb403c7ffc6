// The parts of test_gpt2 and test_gpt2cu. Each prints its tables and result lines.
#ifndef LLMC_PARITY_CHECKS_H
#define LLMC_PARITY_CHECKS_H

#include "dev/parity/trace.h"
#include "llmc/cli/options.h"

enum { ALL, REFERENCES, OPTIONS, OPERATIONS, CPU, FP8 }; // --only; ALL serves the next flags too
enum { ONLY_BEST = 1, ONLY_PORTABLE };                   // --kernels

typedef struct parity_flags {
    int part, kernels;
    int precision; // ALL, or a llmc_precision
    int64_t recompute, gelu_fusion;
    bool master_weights, verbose;
    const char *model, *reference;
} parity_flags;

llmc_arguments parity_parse(bool is_gpu, int argc, char **argv, parity_flags *flags);

typedef struct parity_suite {
    llmc_device *cpu;
    trace_run runs[TRACE_MAX_RUNS]; // each precision with each set of kernels
    int run_count;
    bool tight, verbose; // as in trace_comparison
    int failures;
} parity_suite;

// A status other than LLMC_OK means that a check could not be made; a mismatch adds to `failures`.
typedef llmc_status parity_check(parity_suite *suite, const char *model, const char *reference,
                                 llmc_error *error);

// Every run against a reference state.
parity_check parity_check_reference;
// On the reference's batch: recomputation changes no bit, and the heads and micro-batches agree.
parity_check parity_check_options;
// Every run against the CPU, on a random batch of 2 x 256 tokens.
llmc_status parity_check_against_cpu(parity_suite *suite, const char *model, llmc_error *error);
// Each bf16 run, in FP8 instead: small random models against the CPU, and recomputation bit for
// bit.
llmc_status parity_check_fp8(parity_suite *suite, llmc_error *error);

#endif
