// All that a training run holds, and the chores that train_gpt2.cu hands to llmc/cli/train_*.c.
#ifndef LLMC_CLI_TRAIN_JOB_H
#define LLMC_CLI_TRAIN_JOB_H

// nvcc reads this header and those below as C++.
#ifdef __cplusplus
extern "C" {
#endif

#include "llmc/base/clock.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/random.h"
#include "llmc/checkpoint/saver.h"
#include "llmc/cli/budget.h"
#include "llmc/cli/inputs.h"
#include "llmc/cli/output.h"
#include "llmc/cli/profile/profile.h"
#include "llmc/data/hellaswag.h"
#include "llmc/data/stream.h"
#include "llmc/parallel/group.h"

enum { LLMC_REMEMBERED_STEPS = 1024 };

// The times of this process's steps. The first warms the device up, and counts only while alone.
typedef struct llmc_step_times {
    int64_t seen, counted;
    double sum;
    double decayed_rate, decayed_weight; // tokens a second, as a moving average
    double latest[LLMC_REMEMBERED_STEPS];
} llmc_step_times;

typedef struct llmc_train_job {
    llmc_train_flags flags;
    llmc_buffer recalled; // the settings that the run had stored; `flags` may point into them
    llmc_launch launch;
    llmc_group *group;  // NULL in one process
    llmc_inputs inputs; // the device, the model and its files
    llmc_budget budget;
    llmc_schedule schedule; // with the run's length settled
    int64_t end_tokens;     // where a length in passes ends; 0 for a length in steps
    llmc_trainer_state state;
    bool is_stopping; // for a signal to any rank

    // The data. All that is for validation is optional.
    llmc_corpus *train_corpus, *validation_corpus;
    llmc_stream *train_stream, *validation_stream;
    int64_t validation_sequences; // how many a validation scores
    llmc_hellaswag *hellaswag;
    llmc_batch fetched; // the latest micro-batch that was read; zeroed, there is none
    int64_t fetched_position;
    llmc_status read_status; // of this rank's reads in the current step

    // The run folder. Without -o, there is no saver and the log is closed.
    llmc_file lock;
    bool resumes; // inputs.bundle.checkpoint is from the run's own folder
    llmc_saver *saver;
    int64_t saved_step; // of the latest checkpoint; -1 if there is none
    llmc_log log;

    // What is printed.
    llmc_step_times times;
    llmc_progress progress;
    llmc_token_printer sample_printer;
    llmc_buffer sample_text;
    bool sample_is_answer; // it stops at an end token
    llmc_profile *profile; // optional
} llmc_train_job;

// For what is done every so many steps, and after the last. With 0, it is never done.
static inline bool llmc_job_is_due(const llmc_train_job *job, int64_t every) {
    return every > 0 && (job->state.step % every == 0 || job->state.step >= job->schedule.steps);
}

// ---- train_job.c: the process, and its place among the ranks

// Finds the run in -o, if it resumes, and recalls its settings. Then opens this rank's device, and
// meets the other ranks. Rank 0 alone prints.
llmc_status llmc_job_start(llmc_train_job *job, llmc_error *error);
// Settles the model's options and the memory plan, and fails unless the run fits the device.
llmc_status llmc_job_plan(llmc_train_job *job, llmc_error *error);
// Fails on all ranks unless they have the same settings, tokens and starting weights.
llmc_status llmc_job_compare_ranks(const llmc_train_job *job, llmc_error *error);
// Gives every rank the first failure among them. A rank whose device failed cannot tell the others.
llmc_status llmc_job_agree(const llmc_train_job *job, llmc_status status, llmc_error *error);
void llmc_job_catch_signals(void);
// Whether any rank has had a signal. All ranks ask together, and once true it stays so.
bool llmc_job_should_stop(llmc_train_job *job);
// Takes the loop's outcome, makes the last save, and gives the run's outcome.
llmc_status llmc_job_finish(llmc_train_job *job, llmc_status status, llmc_error *error);
void llmc_job_close(llmc_train_job *job);

// ---- train_folder.c. Rank 0 alone changes the folder.

// Locks -o, and opens its newest checkpoint if the run resumes.
llmc_status llmc_job_enter_folder(llmc_train_job *job, llmc_error *error);
// Loads that checkpoint into the model, and takes over its state.
llmc_status llmc_job_resume(llmc_train_job *job, llmc_error *error);
// Readies the folder, the logs and the saver for the step that the run starts from.
llmc_status llmc_job_start_saving(llmc_train_job *job, llmc_error *error);
// Starts a checkpoint every -n steps, and waits for the last step's. Reports a failed write.
llmc_status llmc_job_save_if_due(llmc_train_job *job, llmc_error *error);
llmc_status llmc_job_save_and_wait(llmc_train_job *job, llmc_error *error);

// ---- train_data.c

// The text that the demo learns. The Makefile embeds it.
#define LLMC_DEMO_TEXT_NAME "the demo's text"
extern const unsigned char llmc_demo_text[];
extern const size_t llmc_demo_text_bytes;

// Opens the corpora and their streams.
llmc_status llmc_job_open_data(llmc_train_job *job, llmc_error *error);

// ---- train_batches.c

// Settles the number of steps, and of the sequences in a validation.
llmc_status llmc_job_settle_length(llmc_train_job *job, llmc_error *error);
float llmc_job_learning_rate(const llmc_train_job *job);

// A step's share of the data, over all ranks. The last step of a run in passes may be a short one.
typedef struct llmc_step_data {
    int64_t micro_batches; // of each rank
    int64_t tokens;        // with padding
    int64_t targets;       // the tokens that count in the loss
    int64_t next_position; // the first sequence of the step after
} llmc_step_data;

llmc_status llmc_job_next_step(const llmc_train_job *job, llmc_step_data *data, llmc_error *error);
// This rank's micro-batch number `micro` of that step. It lasts until the next is read.
llmc_status llmc_job_next_batch(llmc_train_job *job, int64_t micro, llmc_batch *batch,
                                llmc_error *error);
// After a step's last micro-batch. Fails on all ranks if one could not read its share of the step.
llmc_status llmc_job_read_ahead(llmc_train_job *job, const llmc_step_data *data, llmc_error *error);
// This rank's share of the B * ranks validation sequences from `first` on.
llmc_status llmc_job_validation_batch(llmc_train_job *job, int64_t first, llmc_batch *batch,
                                      llmc_error *error);

// ---- train_chat.c

// Before the data is read: settles --chat-date, so that a resumed run gets the same tokens.
llmc_status llmc_job_fix_chat_date(llmc_train_job *job, llmc_error *error);
// With examples, makes the saved model stop at the tokens that end their replies.
llmc_status llmc_job_add_end_tokens(llmc_train_job *job, llmc_error *error);
// With examples, turns a sample into the greedy answer to one of their prompts, in turn: a held-out
// one, if any is. The prompt lasts until a stream is read again.
llmc_status llmc_job_choose_prompt(llmc_train_job *job, llmc_generation *generation,
                                   llmc_error *error);

// ---- train_embeddings.c

// After a gradient overflowed: fails if the step's data has a token whose embedding is untrained.
llmc_status llmc_job_check_embeddings(llmc_train_job *job, llmc_error *error);

// ---- train_settings.c

// Completes the flags: from the run's stored settings if it resumes, and otherwise with defaults.
llmc_status llmc_job_recall_settings(llmc_train_job *job, llmc_error *error);
// Whether this is a new run on trained weights, with no -l.
bool llmc_job_takes_fine_tuning_defaults(const llmc_train_job *job);
// Once the data is open: settles the length and the rate, readies the settings to be stored, and
// prints them, with each change from the stored ones.
llmc_status llmc_job_settle(llmc_train_job *job, llmc_error *error);
// Of dense bf16 matmuls; 0 if it is not known.
double llmc_job_peak_tflops(const llmc_train_job *job);
llmc_status llmc_job_write_settings(const llmc_train_job *job, llmc_error *error);

// ---- train_output.c

// printf, after clearing the progress line.
void llmc_job_print(llmc_train_job *job, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void llmc_job_print_step(llmc_train_job *job, const llmc_step_record *record, int64_t tokens);
// A sample is printed and logged by these three. The second is an llmc_generation's `emit`, whose
// `user` is the job, and the third takes llmc_generate's outcome.
void llmc_job_begin_sample(llmc_train_job *job, const llmc_generation *generation);
bool llmc_job_print_token(void *user, int32_t token);
llmc_status llmc_job_end_sample(llmc_train_job *job, llmc_status status, llmc_error *error);
llmc_status llmc_job_print_summary(llmc_train_job *job, llmc_error *error);

// ---- train_profile.c

llmc_status llmc_job_print_profile(const llmc_train_job *job, llmc_error *error);

#ifdef __cplusplus
}
#endif
#endif
