// A trace holds what a model computes on one batch: activations, losses, gradients and the change
// that some optimizer steps make. Every parity check compares two traces.
//
// A tensor is kept folded: element i is added, with a pseudo-random sign, to bucket i % buckets.
// Folding is linear and keeps norms on average, so the distance between two folds measures the
// distance between the tensors, over all of their elements, in a few kilobytes. A tensor with no
// more elements than buckets is kept whole. dev/reference/traces.py folds in the same way.
#ifndef LLMC_PARITY_TRACE_H
#define LLMC_PARITY_TRACE_H

#include "llmc/io/model_source.h"

enum { TRACE_SIGN_PERIOD = 65521, TRACE_DEFAULT_BUCKETS = 4093, TRACE_NAME_BYTES = 96 };

// An entry's name starts with its kind's name and a dot.
typedef enum trace_kind {
    TRACE_ACTIVATION,
    TRACE_OUTPUT, // logits and each token's loss
    TRACE_LOSS,   // of each step
    TRACE_GRADIENT,
    TRACE_NORM, // of each step's gradient
    TRACE_UPDATE,
    TRACE_KINDS
} trace_kind;

typedef struct trace_entry {
    char name[TRACE_NAME_BYTES]; // such as "gradient.block.3.qkv.weight"
    trace_kind kind;
    int64_t buckets;
    double *fold;
    uint64_t checksum;             // of the elements' bits
    double fp32_limit, bf16_limit; // in a reference; 0: the kind's limit
} trace_entry;

// What a trace is of. A reference owns its batch, and lends it to the runs that are held to it.
typedef struct trace_task {
    llmc_batch batch;
    llmc_optimizer optimizer;
    llmc_update update;
    int64_t steps; // 0: one backward pass and no update
    int64_t buckets;
} trace_task;

typedef struct trace {
    trace_task task;
    int32_t *owned_tokens; // inputs, then targets
    trace_entry *entries;  // in the order in which they were computed
    int64_t count;
    float *signs; // [TRACE_SIGN_PERIOD]
} trace;

const char *trace_kind_name(trace_kind kind);
// Gives the trace a batch of its own, with its tokens still to be set.
llmc_status trace_allocate_batch(trace *t, int64_t sequences, int64_t length, llmc_error *error);
// Adds the zero fold of a tensor of `count` elements. The entry moves when the next is added.
llmc_status trace_add(trace *t, trace_kind kind, const char *name, int64_t count,
                      trace_entry **entry, llmc_error *error);
llmc_status trace_add_step(trace *t, trace_kind kind, int64_t step, double value,
                           llmc_error *error);
// Adds an entry for `count` elements of one of the reader's tensors.
llmc_status trace_add_tensor(trace *t, trace_kind kind, const char *name, llmc_tensor_reader reader,
                             int64_t tensor, int64_t count, llmc_error *error);
// Adds an entry for each of a model's tensors, in the order of the backward pass.
llmc_status trace_add_tensors(trace *t, trace_kind kind, const llmc_config *config,
                              llmc_tensor_reader reader, llmc_error *error);
void trace_fold(const trace *t, trace_entry *entry, const float *values, int64_t first,
                int64_t count);
const trace_entry *trace_find(const trace *t, const char *name);
void trace_free(trace *t);

// ---------------------------------------------------------------------------------------------
// Making traces. Each starts from a zeroed trace, which is freed after a failure too.

// One way of running a model.
typedef struct trace_run {
    char label[24];
    llmc_device *device;
    llmc_model_options options; // the batch's sizes are filled in
    bool one_sequence_at_a_time;
} trace_run;

// A source without weights gets random ones, the same on every device.
llmc_status trace_record(trace *t, const trace_task *task, const llmc_model_source *source,
                         const trace_run *run, llmc_error *error);
// What dev/reference/make_reference.py wrote, or llm.c's debug state.
llmc_status trace_load(trace *t, const char *path, const llmc_config *config, llmc_error *error);

// ---------------------------------------------------------------------------------------------
// Comparing them

enum { TRACE_MAX_RUNS = 4 };

typedef struct trace_comparison {
    const char *title;
    const trace *reference;
    const trace_run *runs;
    const trace *traces; // one for each run
    int count;
    bool same_bits; // instead of small errors
    bool tight;     // limits for the committed checkpoints and for random weights
    bool brief;     // no table unless a run fails
    bool verbose;   // a row for each layer and step, instead of the worst
} trace_comparison;

// The first entry of a run that departs from the reference, or NULL.
const trace_entry *trace_first_departure(const trace_comparison *comparison, int run);
// Prints the table of errors and each run's result line, and returns the number that failed.
int trace_report(const trace_comparison *comparison);

#endif
