// The training loop. After each step it saves, validates, scores HellaSwag and samples, as each
// falls due, and in that order: nothing that could fail comes between a step and its checkpoint.
#ifndef LLMC_TRAIN_LOOP_H
#define LLMC_TRAIN_LOOP_H

#include "llmc/checkpoint/saver.h"
#include "llmc/cli/profile/profile.h"
#include "llmc/cli/step.h"
#include "llmc/data/hellaswag.h"

// All are called on the loop's own thread, and none is optional.
typedef struct llmc_observer {
    void *user;
    void (*stepped)(void *user, const llmc_step_record *record);
    void (*validated)(void *user, double loss);
    void (*scored_hellaswag)(void *user, int64_t correct, int64_t examples);
    void (*saving)(void *user, int64_t step);
    // Training goes on, while the checkpoint is written, after a pause of `seconds`.
    void (*stalled)(void *user, double seconds);
    llmc_status (*sample)(void *user, llmc_model *model, int64_t step, llmc_error *error);
    // The same on all ranks. Once true, it stays so. The loop then saves and returns after the step
    // in progress.
    bool (*wants_stop)(void *user);
} llmc_observer;

typedef struct llmc_training {
    llmc_stepper stepper; // its schedule gives the run's length
    llmc_trainer_state state;
    llmc_log log;
    llmc_profile *profile; // optional

    llmc_saver *saver;  // optional
    int64_t save_every; // 0: at the end alone
    int64_t saved_step; // of the latest checkpoint; -1 if there is none

    llmc_stream *validation;         // optional
    const llmc_hellaswag *hellaswag; // optional; scored with validation, but not before step 1
    int64_t validate_every;          // 0: never
    int64_t validation_batches;
    int64_t sample_every; // 0: never

    llmc_observer observer;
} llmc_training;

// Trains until the schedule ends or a stop is wanted. With a saver, the last state is on the disk
// when it returns, even after a failure, unless the device or the disk is what failed. All ranks of
// a group return the same, except that LLMC_ERROR_DEVICE may leave the others waiting.
llmc_status llmc_train(llmc_training *training, llmc_error *error);

#endif
