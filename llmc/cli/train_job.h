// All that `llmc train` holds. train.c takes it through the functions below.
#ifndef LLMC_CLI_TRAIN_JOB_H
#define LLMC_CLI_TRAIN_JOB_H

#include "llmc/cli/budget.h"
#include "llmc/cli/inputs.h"
#include "llmc/cli/loop.h"
#include "llmc/cli/progress.h"
#include "llmc/parallel/group.h"

enum { LLMC_REMEMBERED_STEPS = 1024 };

// The times of this process's steps. The first warms the device up, and counts only while alone.
typedef struct llmc_step_times {
    int64_t seen, counted;
    double sum;
    double decayed_rate, decayed_weight; // steps a second, as a moving average
    double latest[LLMC_REMEMBERED_STEPS];
} llmc_step_times;

typedef struct llmc_train_job {
    llmc_train_flags flags;
    llmc_launch launch;
    llmc_group *group; // NULL in one process
    llmc_inputs inputs;
    llmc_budget budget;

    llmc_corpus *train_corpus, *validation_corpus; // the second is optional
    llmc_hellaswag *hellaswag;

    llmc_file lock;
    bool resumes; // inputs.bundle.checkpoint is from the run's own folder

    llmc_training training;
    bool is_stopping; // for a signal to any rank
    llmc_step_times times;
    llmc_progress progress;
} llmc_train_job;

// ---- train_ranks.c

// Opens this rank's device, and meets the other ranks. Rank 0 alone prints from then on.
llmc_status llmc_job_open_device(llmc_train_job *job, llmc_error *error);
// Fails on all ranks unless they are set up alike.
llmc_status llmc_job_compare_ranks(const llmc_train_job *job, llmc_error *error);
// Ends the process at once, from any thread, when the ranks cannot end together. `user` is the job.
_Noreturn void llmc_job_leave(void *user, const char *message);

// ---- train_folder.c. Rank 0 alone changes the folder.

// Locks -o, and opens its newest checkpoint if the run resumes.
llmc_status llmc_job_enter_folder(llmc_train_job *job, llmc_error *error);
// Loads that checkpoint into the model, and takes over its state.
llmc_status llmc_job_resume(llmc_train_job *job, llmc_error *error);
// Readies the folder, the logs and the saver for the step that the run starts from.
llmc_status llmc_job_start_saving(llmc_train_job *job, llmc_error *error);

// ---- train_data.c

// Opens the corpora and their streams, and settles the number of steps.
llmc_status llmc_job_open_data(llmc_train_job *job, llmc_error *error);

// ---- train_settings.c

// Of dense bf16 matmuls; 0 if it is not known.
double llmc_job_peak_tflops(const llmc_train_job *job);
void llmc_job_print_settings(const llmc_train_job *job);
llmc_status llmc_job_write_settings(const llmc_train_job *job, llmc_error *error);

// ---- train_output.c

// All but wants_stop.
llmc_observer llmc_job_observer(llmc_train_job *job);
void llmc_job_print_summary(llmc_train_job *job);

// ---- train_profile.c

llmc_status llmc_job_print_profile(const llmc_train_job *job, llmc_error *error);

#endif
