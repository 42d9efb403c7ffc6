// What the two cross-entropy operations share. Ignored rows are dropped at the start, and the
// rest are known by their slot: their place among the counted rows. For each chunk of slots,
// llmc_loss_gather takes in the logits, llmc_loss_settle completes the statistics, and
// llmc_loss_gradient may follow. llmc_loss_end writes the outputs.
#ifndef LLMC_CPU_LOSS_H
#define LLMC_CPU_LOSS_H

#include "llmc/cpu/cpu.h"

typedef struct llmc_loss_run {
    const llmc_cpu_kernels *kernels;
    const llmc_loss *loss;
    llmc_class_range range;
    const float *soft_labels;
    int64_t soft_labels_stride;
    bool probabilities;

    int64_t counted;
    llmc_row_shares shares;
    int32_t *rows;                        // [counted]: the row in each slot
    llmc_row_statistics *statistics;      // [rows], by row: `saved`, or in the workspace
    llmc_row_statistics *sent, *received; // [chunk] and [ranks, chunk], with shards
} llmc_loss_run;

// A run of one row's logits, which starts at this rank's column `first`.
typedef struct llmc_row_logits {
    int64_t slot, first, count;
    const void *values;
    llmc_dtype dtype;
} llmc_row_logits;

// Takes the run's buffers from the workspace, for chunks of up to `chunk` slots.
llmc_loss_run llmc_loss_carve(llmc_carver *carver, const llmc_loss *loss, int64_t vocabulary,
                              int64_t chunk);
// Checks the labels, before anything is written, and fills the slots.
llmc_status llmc_loss_begin(llmc_loss_run *run, const llmc_context *context, llmc_error *error);
// Merges the logits into their row's statistics. Runs must come in order.
void llmc_loss_gather(const llmc_loss_run *run, llmc_row_logits logits);
// Merges the statistics of `count` slots over the ranks.
llmc_status llmc_loss_settle(const llmc_loss_run *run, const llmc_context *context, int64_t first,
                             int64_t count, llmc_error *error);
// Writes the gradient of the logits in their dtype, possibly over them.
void llmc_loss_gradient(const llmc_loss_run *run, llmc_row_logits logits, void *gradient);
void llmc_loss_end(const llmc_loss_run *run);
// Zeroes the ignored rows of a gradient, [rows, columns].
void llmc_zero_ignored(const llmc_loss_run *run, void *gradient, llmc_dtype dtype, int64_t columns,
                       int64_t stride);

static inline int64_t llmc_label_of(const llmc_loss_run *run, int64_t row) {
    return llmc_row_label(run->loss, row, run->range.classes);
}

static inline llmc_row_result llmc_result_of(const llmc_loss_run *run, int64_t row) {
    return llmc_row_finish(run->loss, row, llmc_label_of(run, row), run->statistics[row],
                           run->shares, run->probabilities);
}

#endif
