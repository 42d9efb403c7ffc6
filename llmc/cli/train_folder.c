// The run folder of `llmc train`: taking it, resuming from it, and saving in it.
#include <inttypes.h>

#include "llmc/cli/train_job.h"

// ---- Resuming

llmc_status llmc_job_enter_folder(llmc_train_job *job, llmc_error *error) {
    const char *folder = job->flags.folder;
    int64_t newest;
    if (job->launch.group.rank == 0) {
        LLMC_TRY(llmc_log_check_owner(folder, error));
        LLMC_TRY(llmc_run_check_owner(folder, llmc_print_notice, error));
        LLMC_TRY(llmc_run_lock(folder, &job->lock, llmc_print_notice, error));
    } else if (!llmc_is_folder(folder)) {
        return LLMC_OK;
    }
    LLMC_TRY(llmc_run_newest(folder, INT64_MAX, &newest, error));
    if (!job->flags.resume && (newest >= 0 || llmc_log_exists(folder))) {
        return LLMC_FAIL(
            error, LLMC_ERROR_FILE,
            "%s: holds an earlier run: add -y 1 to go on with it, or choose another -o", folder);
    }
    job->resumes = newest >= 0;
    if (!job->resumes) {
        if (llmc_log_exists(folder)) llmc_note("%s has no checkpoint: it starts again", folder);
        return LLMC_OK;
    }
    return llmc_run_open(folder, INT64_MAX, false, &job->inputs.bundle.checkpoint,
                         llmc_print_notice, error);
}

static llmc_status compare_streams(const llmc_train_job *job, const llmc_trainer_state *saved,
                                   llmc_error *error) {
    const llmc_trainer_state *now = &job->state;
    if (saved->length != now->length || saved->seed != now->seed) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "the data order has changed: the run had -t %" PRId64 " --seed %" PRId64
                         ", and now has -t %" PRId64 " --seed %" PRId64,
                         saved->length, saved->seed, now->length, now->seed);
    }
    return llmc_corpus_compare(job->train_corpus, saved->fingerprint, error);
}

static llmc_status resume_stream(llmc_train_job *job, const llmc_trainer_state *saved,
                                 llmc_error *error) {
    llmc_trainer_state *state = &job->state;
    if (!saved->fingerprint) {
        llmc_note("this checkpoint is llm.c's: the weights, the moments and the step carry over, "
                  "and the data order restarts");
        state->tokens = saved->step * llmc_step_tokens(&job->budget);
        return LLMC_OK;
    }
    llmc_status status = compare_streams(job, saved, error);
    if (status == LLMC_OK) state->position = saved->position;
    if (status != LLMC_ERROR_DATA) return status;
    if (!job->flags.restart_data) {
        if (!saved->settings.size && llmc_corpus_describe(job->train_corpus).has_examples) {
            llmc_note("this run began with release 0.1, which gave some chats other tokens than "
                      "their template does; if the files are the same, that is the cause");
        }
        return LLMC_FAIL(
            error, status, "%s: %s. %s, or add --restart-data to go on in a new data order",
            job->flags.folder, error->message,
            saved->settings.size ? "Undo the change"
                                 : "Give the flags and the data that the run began with");
    }
    llmc_note("%s; the data order restarts", error->message);
    return LLMC_OK;
}

llmc_status llmc_job_resume(llmc_train_job *job, llmc_error *error) {
    llmc_checkpoint *checkpoint = &job->inputs.bundle.checkpoint;
    const llmc_trainer_state *saved = &checkpoint->state;
    LLMC_TRY(
        llmc_run_load(job->flags.folder, checkpoint, job->inputs.model, llmc_print_notice, error));
    job->saved_step = job->state.step = saved->step;
    job->state.tokens = saved->tokens;
    job->state.non_finite_steps = saved->non_finite_steps;
    job->state.losses = saved->losses;
    job->state.norms = saved->norms;
    LLMC_TRY(resume_stream(job, saved, error));
    bool has_first_order = job->state.position == job->state.tokens / job->state.length;
    if (!has_first_order) llmc_stream_warm_up(job->train_stream, 0); // or it would come again
    LLMC_REQUIRE(saved->step <= job->schedule.steps, error,
                 "%s is at step %" PRId64 " already, past the %" PRId64
                 " steps asked for: raise -x",
                 job->flags.folder, saved->step, job->schedule.steps);
    // A pass ends with a whole sequence, which a new -t may move a little.
    LLMC_REQUIRE(!job->end_tokens || saved->tokens < job->end_tokens + job->state.length, error,
                 "%s has trained on %" PRId64 " tokens already, past the %" PRId64
                 " of the passes asked for: raise --epochs",
                 job->flags.folder, saved->tokens, job->end_tokens);
    llmc_note("resuming %s from step %" PRId64, job->flags.folder, saved->step);
    return LLMC_OK;
}

// ---- Saving

static llmc_status prepare_folder(llmc_train_job *job, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    LLMC_TRY(llmc_bundle_gather(&job->inputs.bundle, error));
    if (job->budget.config.lora_rank)
        LLMC_TRY(llmc_bundle_keep_end_tokens(&job->inputs.bundle, error));
    LLMC_TRY(llmc_job_add_end_tokens(job, error));
    LLMC_TRY(llmc_keep_tokenizer_record(&job->inputs, job->train_corpus, error));
    LLMC_TRY(llmc_corpus_fingerprint(job->train_corpus, &job->state.fingerprint, error));

    LLMC_TRY(llmc_run_rewind(flags->folder, job->saved_step, llmc_print_notice, error));
    // A kill may have come between the last save and its pruning.
    LLMC_TRY(llmc_run_prune(flags->folder, &flags->retention, llmc_print_notice, error));
    if (job->saved_step < job->schedule.steps) {
        LLMC_TRY(llmc_run_try_saving(
            flags->folder,
            llmc_checkpoint_bytes(&job->budget.config, job->budget.options.optimizer), &job->state,
            error));
    }
    LLMC_TRY(llmc_log_open(&job->log, flags->folder, job->state.step, error));
    return llmc_job_write_settings(job, error);
}

llmc_status llmc_job_start_saving(llmc_train_job *job, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    if (llmc_group_rank(job->group) == 0) LLMC_TRY(prepare_folder(job, error));
    llmc_saver_options options = {.folder = flags->folder,
                                  .retention = flags->retention,
                                  .device = job->inputs.device,
                                  .model = job->inputs.model,
                                  .tokens = &job->inputs.bundle.tokens,
                                  .companions = &job->inputs.bundle.companions,
                                  .log = &job->log};
    return llmc_saver_create(&options, llmc_print_notice, &job->saver, error);
}

static llmc_status start_save(llmc_train_job *job, llmc_error *error) {
    if (job->saved_step == job->state.step) return LLMC_OK;
    job->saved_step = job->state.step;
    llmc_job_print(job, "Writing checkpoint at step %" PRId64 "\n", job->state.step);
    return llmc_saver_start(job->saver, &job->state, error);
}

llmc_status llmc_job_save_and_wait(llmc_train_job *job, llmc_error *error) {
    if (!job->saver) return LLMC_OK;
    LLMC_TRY(llmc_saver_wait(job->saver, error));
    LLMC_TRY(start_save(job, error));
    return llmc_saver_wait(job->saver, error);
}

llmc_status llmc_job_save_if_due(llmc_train_job *job, llmc_error *error) {
    if (!job->saver) return LLMC_OK;
    if (job->state.step >= job->schedule.steps) return llmc_job_save_and_wait(job, error);
    bool is_new = job->state.step > llmc_max(job->saved_step, 0);
    if (!is_new || !llmc_job_is_due(job, job->flags.retention.every)) {
        return llmc_saver_poll(job->saver, error);
    }
    double started = llmc_seconds();
    LLMC_TRY(start_save(job, error));
    llmc_job_print(job, "checkpoint stall: %.1f ms\n", (llmc_seconds() - started) * 1e3);
    return LLMC_OK;
}
