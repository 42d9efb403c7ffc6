// llmc train, train_gpt2cu and train_gpt2: from the flags to the training loop.
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>

#include "llmc/base/error.h"
#include "llmc/cli/commands.h"
#include "llmc/cli/output.h"
#include "llmc/cli/train_job.h"

// ---- Signals

static volatile sig_atomic_t stop_signal;

static void remember_signal(int number) { stop_signal = number; }

// A signal to any rank stops all. So does a failed link, which the next exchange reports.
static bool wants_stop(void *user) {
    llmc_train_job *job = user;
    double signalled = stop_signal != 0;
    if (llmc_group_sum(job->group, &signalled, 1, NULL) != LLMC_OK) return true;
    job->is_stopping = signalled > 0;
    return job->is_stopping;
}

// For a run with something to save.
static void catch_signals(void) {
    struct sigaction stop = {.sa_handler = remember_signal, .sa_flags = SA_RESTART}, hangup;
    sigemptyset(&stop.sa_mask);
    sigaction(SIGINT, &stop, NULL);
    sigaction(SIGTERM, &stop, NULL);
    bool under_nohup = sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler == SIG_IGN;
    if (!under_nohup) sigaction(SIGHUP, &stop, NULL);
    // Ctrl-C ends a `tee` first, and the save must outlive it. A file-size limit is a full disk.
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

// ---- Setting up

static void describe_training(llmc_train_job *job) {
    const llmc_train_flags *flags = &job->flags;
    job->training =
        (llmc_training){.stepper = {.micro_batches = job->budget.micro_batches,
                                    .same_batch = flags->overfit,
                                    .schedule = flags->schedule,
                                    .update = {.size = sizeof(llmc_update),
                                               .weight_decay = (float)flags->weight_decay,
                                               .beta1 = (float)flags->beta1,
                                               .beta2 = (float)flags->beta2,
                                               .has_betas = true,
                                               .gradient_clip = (float)flags->gradient_clip,
                                               .seed = (uint64_t)flags->seed},
                                    .loss_z_limit = flags->loss_z_limit,
                                    .gradient_z_limit = flags->gradient_z_limit},
                        .state = {.length = job->budget.options.length, .seed = flags->seed},
                        .save_every = flags->retention.every,
                        .saved_step = -1,
                        .validate_every = flags->validate_every,
                        .sample_every = flags->sample_every,
                        .observer = llmc_job_observer(job)};
    job->training.observer.wants_stop = wants_stop;
}

static llmc_status plan_run(llmc_train_job *job, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    llmc_inputs *inputs = &job->inputs;
    const llmc_model_source *source = &inputs->bundle.checkpoint.source;
    if (flags->folder) LLMC_TRY(llmc_job_enter_folder(job, error));
    if (!job->resumes) LLMC_TRY(llmc_open_model_to_train(flags, &inputs->bundle.checkpoint, error));
    LLMC_TRY(llmc_make_budget(flags, &source->config, &inputs->device_info, &job->budget, error));
    LLMC_TRY(llmc_check_fit(&job->budget, error));
    if (source->notice[0]) llmc_print_notice(source->notice);
    if (flags->sample_every > 0 && job->budget.options.decode_length < flags->sample_length - 1) {
        llmc_note("samples stop at %" PRId64 " tokens, the model's most",
                  source->config.max_length);
    }
    return LLMC_OK;
}

static llmc_status build_model(llmc_train_job *job, llmc_error *error) {
    llmc_inputs *inputs = &job->inputs;
    const llmc_model_source *source = &inputs->bundle.checkpoint.source;
    if (job->flags.profile) {
        LLMC_TRY(llmc_profile_attach(inputs->device, &job->training.profile, error));
    }
    llmc_model_options options = job->budget.options;
    options.group = job->group;
    LLMC_TRY(
        llmc_model_create(inputs->device, &job->budget.config, &options, &inputs->model, error));
    job->training.stepper.model = inputs->model;
    if (job->resumes) return llmc_job_resume(job, error);
    if (source->has_weights) return llmc_model_load(inputs->model, &inputs->bundle, error);
    return llmc_model_randomize(inputs->model, (uint64_t)job->flags.seed, error);
}

// Each rank does this by itself.
static llmc_status set_up(llmc_train_job *job, llmc_error *error) {
    LLMC_TRY(plan_run(job, error));
    describe_training(job);
    LLMC_TRY(llmc_job_open_data(job, error));
    llmc_job_print_settings(job);
    LLMC_TRY(build_model(job, error));
    // An open file would keep its space on the disk after its checkpoint was pruned.
    llmc_checkpoint_close(&job->inputs.bundle.checkpoint);
    return LLMC_OK;
}

static llmc_status train(llmc_train_job *job, llmc_error *error) {
    llmc_training *training = &job->training;
    LLMC_TRY(llmc_job_open_device(job, error));
    LLMC_TRY(llmc_group_agree(job->group, set_up(job, error), error));
    LLMC_TRY(llmc_job_compare_ranks(job, error));
    if (job->flags.folder) {
        catch_signals();
        LLMC_TRY(llmc_group_agree(job->group, llmc_job_start_saving(job, error), error));
    }
    llmc_status status = llmc_train(training, error);
    llmc_progress_clear(&job->progress);
    if (job->group && status == LLMC_ERROR_DEVICE) {
        if (training->saver) llmc_saver_finish(training->saver, NULL);
        llmc_job_leave(job, error->message);
    }
    LLMC_TRY(status);
    llmc_job_print_summary(job);
    if (training->profile) LLMC_TRY(llmc_job_print_profile(job, error));
    if (job->is_stopping) {
        llmc_note("stopped by a signal, with step %" PRId64 " saved: -y 1 goes on from there",
                  training->state.step);
    }
    return LLMC_OK;
}

static void close_job(llmc_train_job *job) {
    llmc_training *training = &job->training;
    llmc_saver_destroy(training->saver);
    llmc_log_close(&training->log);
    llmc_trainer_state_free(&training->state);
    llmc_stream_close(training->stepper.stream);
    llmc_stream_close(training->validation);
    llmc_hellaswag_destroy(job->hellaswag);
    llmc_corpus_close(job->train_corpus);
    llmc_corpus_close(job->validation_corpus);
    llmc_model_destroy(job->inputs.model); // it holds the profile's table
    job->inputs.model = NULL;
    llmc_profile_detach(training->profile);
    llmc_group_close(job->group);
    llmc_close_inputs(&job->inputs);
    llmc_file_close(&job->lock);
}

static int run(int device, int argc, char **argv) {
    llmc_train_job job = {0};
    llmc_arguments arguments =
        llmc_parse_train_flags(LLMC_FOR_TRAINING, device, argc, argv, &job.flags);
    if (arguments.finished) return arguments.exit_status;
    setvbuf(stdout, NULL, _IOLBF, 0);
    llmc_error error;
    llmc_status status = train(&job, &error);
    // Said first: a launcher kills every rank as soon as one has left.
    int exit_status = llmc_exit_status(status, &error);
    close_job(&job);
    return exit_status;
}

int llmc_train_command(int argc, char **argv) { return run(LLMC_USE_ANY_DEVICE, argc, argv); }

int llmc_train_on(llmc_device_kind device, int argc, char **argv) {
    return run(device == LLMC_DEVICE_CUDA ? LLMC_USE_CUDA : LLMC_USE_CPU, argc, argv);
}
