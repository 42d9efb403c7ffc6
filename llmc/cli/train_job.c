// A training run as a process, and as one of many ranks: how it starts, stops and ends.
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "llmc/checkpoint/shape.h"
#include "llmc/cli/train_job.h"

// ---- Starting

// Ends the process at once, from any thread, when the ranks cannot end together. Nothing is closed,
// since that could wait for ever on a collective. Checkpoints survive a kill.
_Noreturn static void leave(void *user, const char *message) {
    const llmc_train_job *job = user;
    llmc_print_escaped(stderr, "llmc: rank %d: %s\n", (int)job->launch.group.rank, message);
    _exit(LLMC_EXIT_FAILURE);
}

llmc_status llmc_job_open_device(llmc_train_job *job, llmc_error *error) {
    llmc_inputs *inputs = &job->inputs;
    llmc_group_options *options = &job->launch.group;
    LLMC_TRY(llmc_read_launch(&job->flags.launch, &job->launch, error));
    job->flags.launch.ranks = options->ranks;
    job->flags.compute.gpu = job->launch.gpu;
    LLMC_TRY(llmc_open_device(&job->flags.compute, &inputs->device, &inputs->device_info, error));
    if (options->ranks == 1) return LLMC_OK;

    if (options->rank > 0) {
        llmc_silence_notes();
        if (!freopen("/dev/null", "w", stdout)) {
            return LLMC_FAIL(error, LLMC_ERROR_FILE, "/dev/null cannot be opened");
        }
    }
    options->lost = leave;
    options->user = job;
    LLMC_TRY(llmc_group_open(inputs->device, options, &job->group, error));
    return llmc_device_describe(inputs->device, &inputs->device_info, error);
}

llmc_status llmc_job_plan(llmc_train_job *job, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    const llmc_inputs *inputs = &job->inputs;
    const llmc_model_source *source = &inputs->bundle.checkpoint.source;
    LLMC_TRY(llmc_make_budget(flags, &source->config, &inputs->device_info, &job->budget, error));
    LLMC_TRY(llmc_check_fit(&job->budget, error));
    if (source->notice[0]) llmc_print_notice(source->notice);
    if (flags->sample_every > 0 && job->budget.options.decode_length < flags->sample_length - 1) {
        llmc_note("samples stop at %" PRId64 " tokens, the model's most",
                  source->config.max_length);
    }
    job->schedule = flags->schedule;
    job->state = (llmc_trainer_state){.length = job->budget.options.length, .seed = flags->seed};
    job->saved_step = -1;
    return LLMC_OK;
}

// ---- Keeping the ranks together

llmc_status llmc_job_agree(const llmc_train_job *job, llmc_status status, llmc_error *error) {
    if (status == LLMC_ERROR_DEVICE) return status;
    return llmc_group_agree(job->group, status, error);
}

// Fails on all ranks unless each has rank 0's values. `prefix` goes before a setting's name.
static llmc_status compare(llmc_group *group, const char *prefix, const llmc_setting *settings,
                           size_t count, llmc_error *error) {
    llmc_status status = LLMC_OK;
    for (const llmc_setting *own = settings; own < settings + count; own++) {
        double first = own->value;
        LLMC_TRY(llmc_group_broadcast(group, 0, &first, sizeof first, error));
        if (status != LLMC_OK || first == own->value) continue;
        status = LLMC_FAIL(error, LLMC_ERROR_ARGUMENT, "%s%s: %.15g here, but %.15g on rank 0",
                           prefix, own->name, own->value, first);
    }
    return llmc_group_agree(group, status, error);
}

// Ranks that differed in these would wait for each other in different places, or drift apart.
llmc_status llmc_job_compare_ranks(const llmc_train_job *job, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    const llmc_model_options *options = &job->budget.options;
    const llmc_setting settings[] = {
        {"the model's parameters", (double)llmc_parameter_count(&job->budget.config)},
        {"-b", (double)options->batch},
        {"-t", (double)options->length},
        {"-d", (double)llmc_step_tokens(&job->budget)},
        {"the training data's tokens", (double)llmc_corpus_describe(job->train_corpus).tokens},
        {"-a", flags->overfit},
        {"--document-mask", flags->document_mask},
        {"-x", (double)job->schedule.steps},
        {"-l", flags->schedule.peak},
        {"-u", (double)flags->schedule.warmup},
        {"-q", flags->schedule.final_fraction},
        {"-k", flags->schedule.kind},
        {"-c", flags->weight_decay},
        {"--beta1", flags->beta1},
        {"--beta2", flags->beta2},
        {"--grad-clip", flags->gradient_clip},
        {"-sl", flags->loss_z_limit},
        {"-sg", flags->gradient_z_limit},
        {"--label-smoothing", flags->label_smoothing},
        {"--z-loss", flags->z_loss},
        {"--softcap", flags->compute.softcap},
        {"--seed", (double)flags->seed},
        {"--precision", options->precision},
        {"-w", flags->master_weights},
        {"-z", options->shard_optimizer},
        {"--vocab-parallel", options->vocabulary_parallel},
        {"--head", options->head},
        {"--head-workspace", (double)flags->head_workspace},
        {"-o (1 if given)", flags->folder != NULL},
        {"-n", (double)flags->retention.every},
        {"-v", (double)flags->validate_every},
        {"-m", (double)job->validation_batches},
        {"-s", (double)flags->sample_every},
        {"-g", (double)options->decode_length},
        {"-h (1 if its file is there)", job->hellaswag != NULL},
        {"the step to resume from, in an -o that all ranks must see", (double)job->state.step},
    };
    LLMC_TRY(compare(job->group, "", settings, LLMC_COUNT(settings), error));
    llmc_shape shape = llmc_shape_of(&job->budget.config);
    return compare(job->group, "the model's ", shape.at, LLMC_SHAPE_SETTINGS, error);
}

// ---- Stopping

static volatile sig_atomic_t stop_signal;

static void remember_signal(int number) { stop_signal = number; }

// A signal to any rank stops all. So does a failed link, which the next exchange reports.
bool llmc_job_should_stop(llmc_train_job *job) {
    double signalled = stop_signal != 0;
    if (llmc_group_sum(job->group, &signalled, 1, NULL) != LLMC_OK) return true;
    job->is_stopping = signalled > 0;
    return job->is_stopping;
}

void llmc_job_catch_signals(void) {
    struct sigaction stop = {.sa_handler = remember_signal, .sa_flags = SA_RESTART}, hangup;
    sigemptyset(&stop.sa_mask);
    sigaction(SIGINT, &stop, NULL);
    sigaction(SIGTERM, &stop, NULL);
    bool under_nohup = sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler == SIG_IGN;
    if (!under_nohup) sigaction(SIGHUP, &stop, NULL);
}

llmc_status llmc_job_finish(llmc_train_job *job, llmc_status status, llmc_error *error) {
    if (status == LLMC_OK) {
        status = llmc_job_save_and_wait(job, error);
    } else if (status != LLMC_ERROR_DEVICE) { // a failed device may have left an update half done
        llmc_model_discard_step(job->inputs.model);
        if (job->state.step > 0) llmc_job_save_and_wait(job, NULL);
    }
    llmc_progress_clear(&job->progress);
    if (job->group && status == LLMC_ERROR_DEVICE) { // the other ranks may be waiting for this one
        if (job->saver) llmc_saver_finish(job->saver, NULL);
        leave(job, error->message);
    }
    return status;
}

void llmc_job_close(llmc_train_job *job) {
    llmc_saver_destroy(job->saver);
    llmc_log_close(&job->log);
    llmc_trainer_state_free(&job->state);
    llmc_stream_close(job->train_stream);
    llmc_stream_close(job->validation_stream);
    llmc_hellaswag_destroy(job->hellaswag);
    llmc_corpus_close(job->train_corpus);
    llmc_corpus_close(job->validation_corpus);
    llmc_model_destroy(job->inputs.model); // it holds the profile's table
    job->inputs.model = NULL;
    llmc_profile_detach(job->profile);
    llmc_group_close(job->group);
    llmc_close_inputs(&job->inputs);
    llmc_file_close(&job->lock);
}
