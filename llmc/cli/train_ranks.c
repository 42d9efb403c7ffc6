// `llmc train` as one of many ranks.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/cli/output.h"
#include "llmc/cli/train_job.h"

// Nothing is closed, since that could wait for ever on a collective. Checkpoints survive a kill.
_Noreturn void llmc_job_leave(void *user, const char *message) {
    const llmc_train_job *job = user;
    dprintf(STDERR_FILENO, "llmc: rank %d: %s\n", (int)job->launch.group.rank, message);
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
    options->lost = llmc_job_leave;
    options->user = job;
    LLMC_TRY(llmc_group_open(inputs->device, options, &job->group, error));
    return llmc_device_describe(inputs->device, &inputs->device_info, error);
}

// Ranks that differed in these would wait for each other in different places, or drift apart.
llmc_status llmc_job_compare_ranks(const llmc_train_job *job, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    const llmc_training *run = &job->training;
    const llmc_model_options *options = &job->budget.options;
    const struct {
        const char *name;
        double value;
    } settings[] = {
        {"the model's parameters", (double)llmc_parameter_count(&job->budget.config)},
        {"-b", (double)options->batch},
        {"-t", (double)options->length},
        {"-d", (double)llmc_job_step_tokens(job)},
        {"the training data's tokens", (double)llmc_corpus_describe(job->train_corpus).tokens},
        {"-x", (double)run->stepper.schedule.steps},
        {"-l", flags->schedule.peak},
        {"--seed", (double)flags->seed},
        {"--precision", options->precision},
        {"-w", flags->master_weights},
        {"-z", options->shard_optimizer},
        {"--vocab-parallel", options->vocabulary_parallel},
        {"--head", options->head},
        {"--head-workspace", (double)flags->head_workspace},
        {"-o (1 if given)", flags->folder != NULL},
        {"-n", (double)run->save_every},
        {"-v", (double)run->validate_every},
        {"-m", (double)run->validation_batches},
        {"-s", (double)run->sample_every},
        {"-g", (double)options->decode_length},
        {"-h (1 if its file is there)", run->hellaswag != NULL},
        {"the step to resume from, in an -o that all ranks must see", (double)run->state.step},
    };
    double first[LLMC_COUNT(settings)];
    for (size_t i = 0; i < LLMC_COUNT(settings); i++) first[i] = settings[i].value;
    LLMC_TRY(llmc_group_broadcast(job->group, 0, first, sizeof first, error));
    llmc_status status = LLMC_OK;
    for (size_t i = 0; status == LLMC_OK && i < LLMC_COUNT(settings); i++) {
        if (first[i] == settings[i].value) continue;
        status = LLMC_FAIL(error, LLMC_ERROR_ARGUMENT, "%s: %.15g here, but %.15g on rank 0",
                           settings[i].name, settings[i].value, first[i]);
    }
    return llmc_group_agree(job->group, status, error);
}
