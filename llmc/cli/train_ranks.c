// `llmc train` as one of many ranks.
#include <stdio.h>
#include <unistd.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/cli/output.h"
#include "llmc/cli/shape.h"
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
    const llmc_training *run = &job->training;
    const llmc_model_options *options = &job->budget.options;
    const llmc_setting settings[] = {
        {"the model's parameters", (double)llmc_parameter_count(&job->budget.config)},
        {"-b", (double)options->batch},
        {"-t", (double)options->length},
        {"-d", (double)llmc_step_tokens(&job->budget)},
        {"the training data's tokens", (double)llmc_corpus_describe(job->train_corpus).tokens},
        {"-a", flags->overfit},
        {"--document-mask", flags->document_mask},
        {"-x", (double)run->stepper.schedule.steps},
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
        {"-n", (double)run->save_every},
        {"-v", (double)run->validate_every},
        {"-m", (double)run->validation_batches},
        {"-s", (double)run->sample_every},
        {"-g", (double)options->decode_length},
        {"-h (1 if its file is there)", run->hellaswag != NULL},
        {"the step to resume from, in an -o that all ranks must see", (double)run->state.step},
    };
    LLMC_TRY(compare(job->group, "", settings, LLMC_COUNT(settings), error));
    llmc_shape shape = llmc_shape_of(&job->budget.config);
    return compare(job->group, "the model's ", shape.at, LLMC_SHAPE_SETTINGS, error);
}
