// A line at the bottom of a terminal that says how far a run is. A pipe never sees it.
#ifndef LLMC_CLI_PROGRESS_H
#define LLMC_CLI_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

// Zeroed, nothing is shown.
typedef struct llmc_progress {
    bool is_shown;
    double shown_at;
    double first_time; // with first_step, where this process's pace is measured from
    int64_t first_step;
} llmc_progress;

// After each step. The time left counts evaluations and saves, at their pace so far.
void llmc_progress_show(llmc_progress *progress, int64_t step, int64_t steps, double loss);
// Before anything else is printed.
void llmc_progress_clear(llmc_progress *progress);

#endif
