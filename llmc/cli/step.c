#include "llmc/cli/step.h"

#include <math.h>

#include "llmc/base/clock.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"

// Leaves the micro-batch that starts at `position` in stepper->ahead.
static llmc_status fetch(llmc_stepper *stepper, int64_t position, llmc_error *error) {
    if (stepper->ahead.tokens && stepper->ahead_position == position) return LLMC_OK;
    llmc_batch batch = stepper->ahead = (llmc_batch){.size = sizeof batch};
    int64_t sequences = llmc_model_settings(stepper->model)->batch;
    LLMC_TRY(llmc_stream_read(stepper->stream, position, sequences, &batch, error));
    stepper->ahead = batch;
    stepper->ahead_position = position;
    return LLMC_OK;
}

// A step is the sequences [first, end), dealt to the ranks in turn, a micro-batch each. Its mean is
// over all their targets. A rank that cannot read its share goes on with empty batches, since the
// others wait for its gradients, and tells them afterwards.
static llmc_status accumulate(llmc_stepper *stepper, int64_t first, int64_t end, int64_t next,
                              llmc_error *error) {
    static const int32_t TOKEN = 0, TARGET = LLMC_IGNORE_INDEX;
    const llmc_batch empty = {sizeof empty, 1, 1, &TOKEN, .targets = &TARGET};
    const llmc_model_options *options = llmc_model_settings(stepper->model);
    int64_t own = llmc_group_rank(options->group) * options->batch, targets;
    int64_t stride = options->ranks * options->batch;
    LLMC_TRY(llmc_stream_count_targets(stepper->stream, first, end - first, &targets, error));
    llmc_status read = LLMC_OK;
    for (int64_t at = first; at < end; at += stride) {
        if (read == LLMC_OK) read = fetch(stepper, at + own, error);
        if (read != LLMC_OK && !options->group) return read;
        llmc_batch batch = read == LLMC_OK ? stepper->ahead : empty;
        batch.ends_step = at + stride == end;
        LLMC_TRY(llmc_model_accumulate(stepper->model, &batch, targets, error));
    }
    // The device is still busy. If this read fails, the next step tries again and says why.
    fetch(stepper, next + own, NULL);
    return llmc_group_agree(options->group, read, error);
}

// Scores the record's figures, and decides whether its update is skipped.
static llmc_skip_reason judge(const llmc_stepper *stepper, llmc_trainer_state *state,
                              llmc_step_record *record) {
    if (!isfinite(record->loss) || !isfinite(record->gradient_norm)) return LLMC_SKIPPED_NON_FINITE;
    record->loss_z = llmc_window_add(&state->losses, record->loss);
    record->gradient_z = llmc_window_add(&state->norms, record->gradient_norm);
    if (stepper->loss_z_limit > 0 && record->loss_z > stepper->loss_z_limit) {
        return LLMC_SKIPPED_LOSS_OUTLIER;
    }
    if (stepper->gradient_z_limit > 0 && record->gradient_z > stepper->gradient_z_limit) {
        return LLMC_SKIPPED_GRADIENT_OUTLIER;
    }
    return LLMC_NOT_SKIPPED;
}

static llmc_status end_step(const llmc_stepper *stepper, llmc_step_record *record,
                            llmc_error *error) {
    if (record->skipped) {
        llmc_model_discard_step(stepper->model);
        return LLMC_OK;
    }
    llmc_update update = stepper->update;
    update.step = record->step;
    update.learning_rate = (float)record->learning_rate;
    llmc_status status = llmc_model_update(stepper->model, &update, error);
    if (status != LLMC_ERROR_NUMERIC) return status;
    record->skipped = LLMC_SKIPPED_NON_FINITE; // the gradient is finite, and its square is not
    return LLMC_OK;
}

llmc_status llmc_take_step(llmc_stepper *stepper, llmc_trainer_state *state,
                           llmc_step_record *record, llmc_error *error) {
    llmc_model *model = stepper->model;
    double started = llmc_seconds();
    const llmc_model_options *options = llmc_model_settings(model);
    int64_t sequences = stepper->micro_batches * options->ranks * options->batch;
    int64_t first = stepper->same_batch ? 0 : state->position;
    int64_t next = stepper->same_batch ? 0 : first + sequences;

    llmc_status status = accumulate(stepper, first, first + sequences, next, error);
    if (status != LLMC_OK) {
        llmc_model_discard_step(model);
        return status;
    }
    llmc_step_summary summary = {.size = sizeof summary};
    LLMC_TRY(llmc_model_summarize_step(model, &summary, error));

    *record =
        (llmc_step_record){.step = state->step + 1,
                           .tokens = state->tokens + sequences * state->length,
                           .loss = summary.loss,
                           .gradient_norm = summary.gradient_norm,
                           .learning_rate = llmc_learning_rate(&stepper->schedule, state->step)};
    record->skipped = judge(stepper, state, record);
    LLMC_TRY(end_step(stepper, record, error));
    LLMC_TRY(llmc_model_wait(model, error));
    record->seconds = llmc_seconds() - started;

    state->step = record->step;
    state->tokens = record->tokens;
    state->position = next;
    state->non_finite_steps =
        record->skipped == LLMC_SKIPPED_NON_FINITE ? state->non_finite_steps + 1 : 0;
    return LLMC_OK;
}

llmc_status llmc_score_sequences(llmc_model *model, llmc_stream *stream, int64_t first,
                                 int64_t count, llmc_score *total, llmc_error *error) {
    int64_t most = llmc_model_settings(model)->batch;
    for (int64_t at = first, end = first + count; at < end; at += most) {
        llmc_batch batch = {.size = sizeof batch};
        llmc_score score = {.size = sizeof score};
        llmc_status read = llmc_stream_read(stream, at, llmc_min(most, end - at), &batch, error);
        LLMC_TRY(llmc_group_agree(llmc_group_of(model), read, error));
        LLMC_TRY(llmc_model_evaluate(model, &batch, &score, NULL, error));
        total->loss_sum += score.loss_sum;
        total->counted_tokens += score.counted_tokens;
    }
    return LLMC_OK;
}

double llmc_mean_loss(const llmc_score *score) {
    return score->counted_tokens > 0 ? score->loss_sum / (double)score->counted_tokens : 0;
}
