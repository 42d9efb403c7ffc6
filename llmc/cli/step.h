// One optimizer step on a stream of sequences, and the loss on a stretch of one.
#ifndef LLMC_TRAIN_STEP_H
#define LLMC_TRAIN_STEP_H

#include "llmc/checkpoint/log.h"
#include "llmc/checkpoint/trainer_state.h"
#include "llmc/data/stream.h"
#include "llmc/optim/schedule.h"
#include "llmc/parallel/group.h"

typedef struct llmc_stepper {
    llmc_model *model;
    llmc_stream *stream;
    int64_t micro_batches; // of each rank in a step, each of the model's batch size
    bool same_batch;       // every step takes the stream's first sequences
    llmc_schedule schedule;
    llmc_update update;                    // its step and learning rate are set for each step
    double loss_z_limit, gradient_z_limit; // a z-score above skips the update; 0: no limit

    // The micro-batch that was read while the device worked. Zeroed, there is none.
    llmc_batch ahead;
    int64_t ahead_position;
} llmc_stepper;

static inline llmc_group *llmc_group_of(const llmc_model *model) {
    return llmc_model_settings(model)->group;
}

// Takes the step after `state`, and moves `state` on. The record's time holds all the step's work
// on the device, and none of another step's. When the data cannot be read, nothing changes.
llmc_status llmc_take_step(llmc_stepper *stepper, llmc_trainer_state *state,
                           llmc_step_record *record, llmc_error *error);

// Adds the loss on sequences [first, first + count) to `total`. Ranks pass equal counts.
llmc_status llmc_score_sequences(llmc_model *model, llmc_stream *stream, int64_t first,
                                 int64_t count, llmc_score *total, llmc_error *error);
// 0 when no token was counted.
double llmc_mean_loss(const llmc_score *score);

#endif
