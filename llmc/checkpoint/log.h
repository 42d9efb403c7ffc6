// A run folder's logs: llm.c's main.log, metrics.jsonl, samples.jsonl and TensorBoard's events.
#ifndef LLMC_CHECKPOINT_LOG_H
#define LLMC_CHECKPOINT_LOG_H

#include "llmc/base/file.h"

#define LLMC_MAIN_LOG "main.log"
#define LLMC_METRICS_LOG "metrics.jsonl"
#define LLMC_SAMPLES_LOG "samples.jsonl"
#define LLMC_RUN_FILE "run.json" // the settings and the memory plan of the latest start

enum { LLMC_LONGEST_LOG_LINE = 1 << 16 };

typedef enum llmc_skip_reason {
    LLMC_NOT_SKIPPED = 0,
    LLMC_SKIPPED_NON_FINITE,
    LLMC_SKIPPED_LOSS_OUTLIER,
    LLMC_SKIPPED_GRADIENT_OUTLIER,
} llmc_skip_reason;

typedef struct llmc_step_record {
    int64_t step;   // from 1
    int64_t tokens; // since the run began
    double loss, gradient_norm, learning_rate;
    double loss_z, gradient_z;
    double seconds;
    llmc_skip_reason skipped;
} llmc_step_record;

// Zeroed, it is closed, and writing to it does nothing.
typedef struct llmc_log {
    llmc_file main, metrics, samples, events;
} llmc_log;

// Whether any of the logs in text has something in it.
bool llmc_log_exists(const char *folder);
// Fails if the folder has a file under a log's name, or run.json's, that no run wrote.
llmc_status llmc_log_check_owner(const char *folder, llmc_error *error);
// Opens the logs to go on after `step` steps. Whatever was logged from then on is dropped.
llmc_status llmc_log_open(llmc_log *log, const char *folder, int64_t step, llmc_error *error);
// May be called while another thread writes.
llmc_status llmc_log_sync(llmc_log *log, llmc_error *error);
void llmc_log_close(llmc_log *log);

llmc_status llmc_log_step(llmc_log *log, const llmc_step_record *record, llmc_error *error);
// `step` is the number of steps done.
llmc_status llmc_log_validation(llmc_log *log, int64_t step, double loss, llmc_error *error);
llmc_status llmc_log_hellaswag(llmc_log *log, int64_t step, double accuracy, llmc_error *error);
// Keeps the first 8 KiB of the text.
llmc_status llmc_log_sample(llmc_log *log, int64_t step, const char *text, size_t size,
                            llmc_error *error);

#endif
