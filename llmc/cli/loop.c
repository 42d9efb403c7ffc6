#include "llmc/cli/loop.h"

#include <inttypes.h>

#include "llmc/base/clock.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"

// This many steps in a row with a non-finite loss or gradient stop a run.
enum { MAX_NON_FINITE_STEPS = 10 };
// How many examples are scored between two looks at whether to stop.
enum { HELLASWAG_STRETCH = 64 };

static bool is_over(const llmc_training *run) {
    return run->state.step >= run->stepper.schedule.steps;
}

static bool is_due(const llmc_training *run, int64_t every) {
    return every > 0 && (run->state.step % every == 0 || is_over(run));
}

static bool wants_stop(const llmc_training *run) {
    return run->observer.wants_stop(run->observer.user);
}

// For what may fail on one rank alone. After a failure of its device, a rank cannot tell the
// others.
static llmc_status agree(const llmc_training *run, llmc_status status, llmc_error *error) {
    if (status == LLMC_ERROR_DEVICE) return status;
    return llmc_group_agree(llmc_group_of(run->stepper.model), status, error);
}

// ---- Saving

static llmc_status start_save(llmc_training *run, llmc_error *error) {
    if (run->saved_step == run->state.step) return LLMC_OK;
    run->saved_step = run->state.step;
    run->observer.saving(run->observer.user, run->state.step);
    return llmc_saver_start(run->saver, &run->state, error);
}

static llmc_status save_and_wait(llmc_training *run, llmc_error *error) {
    if (!run->saver) return LLMC_OK;
    LLMC_TRY(llmc_saver_wait(run->saver, error));
    LLMC_TRY(start_save(run, error));
    return llmc_saver_wait(run->saver, error);
}

static llmc_status save_if_due(llmc_training *run, llmc_error *error) {
    if (!run->saver) return LLMC_OK;
    if (is_over(run)) return save_and_wait(run, error);
    if (run->state.step <= llmc_max(run->saved_step, 0) || !is_due(run, run->save_every)) {
        return llmc_saver_poll(run->saver, error);
    }
    double started = llmc_seconds();
    LLMC_TRY(start_save(run, error));
    run->observer.stalled(run->observer.user, llmc_seconds() - started);
    return LLMC_OK;
}

// ---- Evaluating. A stop abandons an evaluation, and the resumed run makes it again.

static llmc_status validate(llmc_training *run, llmc_error *error) {
    llmc_model *model = run->stepper.model;
    const llmc_model_options *options = llmc_model_settings(model);
    llmc_score score = {.size = sizeof score};
    for (int64_t batch = 0; batch < run->validation_batches; batch++) {
        if (wants_stop(run)) return LLMC_OK;
        int64_t first = (batch * options->ranks + llmc_group_rank(options->group)) * options->batch;
        LLMC_TRY(
            llmc_score_sequences(model, run->validation, first, options->batch, &score, error));
    }
    double sums[] = {score.loss_sum, (double)score.counted_tokens};
    LLMC_TRY(llmc_group_sum(options->group, sums, LLMC_COUNT(sums), error));
    double loss = llmc_mean_loss(&(llmc_score){sizeof score, sums[0], (int64_t)sums[1]});
    run->observer.validated(run->observer.user, loss);
    return agree(run, llmc_log_validation(&run->log, run->state.step, loss, error), error);
}

// Ranks with a split vocabulary must score equally many batches, so each scores every example.
static llmc_status score_hellaswag(llmc_training *run, llmc_error *error) {
    llmc_model *model = run->stepper.model;
    llmc_group *sharers =
        llmc_model_settings(model)->vocabulary_parallel ? NULL : llmc_group_of(model);
    int64_t examples = llmc_hellaswag_count(run->hellaswag), stretch = HELLASWAG_STRETCH;
    double correct = 0;
    for (int64_t at = 0; at < examples; at += stretch * llmc_group_ranks(sharers)) {
        if (wants_stop(run)) return LLMC_OK;
        int64_t first = llmc_min(at + stretch * llmc_group_rank(sharers), examples), right = 0;
        llmc_status status = llmc_hellaswag_score(
            run->hellaswag, model, first, llmc_min(stretch, examples - first), &right, error);
        LLMC_TRY(agree(run, status, error));
        correct += (double)right;
    }
    LLMC_TRY(llmc_group_sum(sharers, &correct, 1, error));
    run->observer.scored_hellaswag(run->observer.user, (int64_t)correct, examples);
    double accuracy = correct / (double)examples;
    return agree(run, llmc_log_hellaswag(&run->log, run->state.step, accuracy, error), error);
}

static llmc_status evaluate_if_due(llmc_training *run, llmc_error *error) {
    bool is_start = run->state.step == 0 && !is_over(run);
    if (is_due(run, run->validate_every)) {
        if (run->validation) LLMC_TRY(validate(run, error));
        if (run->hellaswag && !is_start) LLMC_TRY(score_hellaswag(run, error));
    }
    if (is_start || !is_due(run, run->sample_every) || wants_stop(run)) return LLMC_OK;
    llmc_status status =
        run->observer.sample(run->observer.user, run->stepper.model, run->state.step, error);
    return agree(run, status, error);
}

// ---- The loop

static llmc_status step(llmc_training *run, llmc_error *error) {
    llmc_step_record record;
    llmc_profile_begin_step(run->profile);
    LLMC_TRY(llmc_take_step(&run->stepper, &run->state, &record, error));
    LLMC_TRY(llmc_profile_end_step(run->profile, record.seconds, error));
    run->observer.stepped(run->observer.user, &record);
    LLMC_TRY(agree(run, llmc_log_step(&run->log, &record, error), error));
    int64_t in_a_row = run->state.non_finite_steps;
    if (in_a_row < llmc_min(MAX_NON_FINITE_STEPS, run->stepper.schedule.steps)) {
        return LLMC_OK;
    }
    return LLMC_FAIL(error, LLMC_ERROR_NUMERIC,
                     "stopped at step %" PRId64 ": the loss or the gradient was not finite in the "
                     "last %" PRId64 " steps, whose updates were skipped. A lower learning rate, a "
                     "longer warm-up or an earlier checkpoint may help",
                     record.step, in_a_row);
}

static llmc_status run_steps(llmc_training *run, llmc_error *error) {
    while (!wants_stop(run)) {
        LLMC_TRY(save_if_due(run, error));
        LLMC_TRY(evaluate_if_due(run, error));
        if (is_over(run) || wants_stop(run)) break;
        LLMC_TRY(step(run, error));
    }
    return agree(run, LLMC_OK, error); // a failed link looks like a wish to stop
}

llmc_status llmc_train(llmc_training *training, llmc_error *error) {
    llmc_status status = run_steps(training, error);
    if (status == LLMC_OK) return save_and_wait(training, error);
    // A failed device may have left an update half done.
    if (status != LLMC_ERROR_DEVICE && training->state.step > 0) save_and_wait(training, NULL);
    return status;
}
