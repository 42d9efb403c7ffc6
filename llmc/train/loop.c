#include "llmc/train/loop.h"

#include <inttypes.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"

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
    int64_t sequences = llmc_model_settings(model)->batch;
    llmc_score score = {.size = sizeof score};
    for (int64_t batch = 0; batch < run->validation_batches; batch++) {
        if (wants_stop(run)) return LLMC_OK;
        LLMC_TRY(llmc_score_sequences(model, run->validation, batch * sequences, sequences, &score,
                                      error));
    }
    run->observer.validated(run->observer.user, llmc_mean_loss(&score));
    return llmc_log_validation(&run->log, run->state.step, llmc_mean_loss(&score), error);
}

static llmc_status score_hellaswag(llmc_training *run, llmc_error *error) {
    int64_t examples = llmc_hellaswag_count(run->hellaswag), correct = 0;
    for (int64_t first = 0; first < examples; first += HELLASWAG_STRETCH) {
        if (wants_stop(run)) return LLMC_OK;
        int64_t count = llmc_min(HELLASWAG_STRETCH, examples - first), right = 0;
        LLMC_TRY(
            llmc_hellaswag_score(run->hellaswag, run->stepper.model, first, count, &right, error));
        correct += right;
    }
    run->observer.scored_hellaswag(run->observer.user, correct, examples);
    return llmc_log_hellaswag(&run->log, run->state.step, (double)correct / (double)examples,
                              error);
}

static llmc_status evaluate_if_due(llmc_training *run, llmc_error *error) {
    bool is_start = run->state.step == 0 && !is_over(run);
    if (is_due(run, run->validate_every)) {
        if (run->validation) LLMC_TRY(validate(run, error));
        if (run->hellaswag && !is_start) LLMC_TRY(score_hellaswag(run, error));
    }
    if (is_start || !is_due(run, run->sample_every) || wants_stop(run)) return LLMC_OK;
    return run->observer.sample(run->observer.user, run->stepper.model, run->state.step, error);
}

// ---- The loop

static llmc_status step(llmc_training *run, llmc_error *error) {
    llmc_step_record record;
    llmc_profile_begin_step(run->profile);
    LLMC_TRY(llmc_take_step(&run->stepper, &run->state, &record, error));
    LLMC_TRY(llmc_profile_end_step(run->profile, record.seconds, error));
    run->observer.stepped(run->observer.user, &record);
    LLMC_TRY(llmc_log_step(&run->log, &record, error));
    int64_t in_a_row = run->state.non_finite_steps;
    if (in_a_row < llmc_min(LLMC_MOST_NON_FINITE_STEPS, run->stepper.schedule.steps))
        return LLMC_OK;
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
    return LLMC_OK;
}

llmc_status llmc_train(llmc_training *training, llmc_error *error) {
    llmc_status status = run_steps(training, error);
    if (status == LLMC_OK) return save_and_wait(training, error);
    // A failed device may have left an update half done.
    if (status != LLMC_ERROR_DEVICE && training->state.step > 0) save_and_wait(training, NULL);
    return status;
}
