// A training run as a process, and as one of many ranks: how it starts, stops and ends.
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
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

static llmc_status find_run(llmc_train_job *job, llmc_error *error) {
    if (job->flags.folder) LLMC_TRY(llmc_job_enter_folder(job, error));
    return llmc_job_recall_settings(job, error);
}

static llmc_status open_device(llmc_train_job *job, llmc_error *error) {
    llmc_inputs *inputs = &job->inputs;
    llmc_group_options *options = &job->launch.group;
    job->flags.compute.gpu = job->launch.gpu;
    LLMC_TRY(llmc_open_device(&job->flags.compute, &inputs->device, &inputs->device_info, error));
    if (options->ranks == 1) return LLMC_OK;
    options->lost = leave;
    options->user = job;
    LLMC_TRY(llmc_group_open(inputs->device, options, &job->group, error));
    return llmc_device_describe(inputs->device, &inputs->device_info, error);
}

llmc_status llmc_job_start(llmc_train_job *job, llmc_error *error) {
    LLMC_TRY(llmc_read_launch(&job->flags.launch, &job->launch, error));
    job->flags.launch.ranks = job->launch.group.ranks;
    if (job->launch.group.rank > 0) {
        llmc_silence_notes();
        if (!freopen("/dev/null", "w", stdout)) {
            return LLMC_FAIL(error, LLMC_ERROR_FILE, "/dev/null cannot be opened");
        }
    }
    // The stored settings choose the device. A rank that fails to read them still meets the
    // others, to tell them.
    llmc_error cause;
    llmc_status found = find_run(job, &cause);
    llmc_status opened = LLMC_OK;
    if (found == LLMC_OK || job->launch.group.ranks > 1) opened = open_device(job, error);
    if (found != LLMC_OK) *error = cause;
    if (opened != LLMC_OK) return found != LLMC_OK ? found : opened;
    return llmc_group_agree(job->group, found, error);
}

llmc_status llmc_job_plan(llmc_train_job *job, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    llmc_inputs *inputs = &job->inputs;
    const llmc_model_source *source = &inputs->bundle.checkpoint.source;
    if (!job->resumes && source->has_weights) {
        LLMC_REQUIRE(!flags->recipe, error,
                     "--recipe is for pretraining from scratch, and %s has weights. Leave it out "
                     "to fine-tune them, or give -e their config.json to start anew",
                     source->path);
        LLMC_TRY(llmc_bundle_open_tokenizer(&inputs->bundle, flags->tokenizer, error));
    }
    LLMC_TRY(llmc_make_budget(flags, &source->config, &inputs->device_info, &job->budget, error));
    LLMC_REQUIRE(!job->budget.config.lora_rank || source->has_weights || !flags->folder, error,
                 "--lora-rank: %s has no weights, so an adapter in -o would have no base to name",
                 source->path);
    LLMC_TRY(llmc_check_fit(&job->budget, error));
    if (source->notice[0]) llmc_print_notice(source->notice);
    if (flags->sample_every > 0 && job->budget.options.decode_length < flags->sample_length - 1) {
        llmc_note("samples stop at %" PRId64 " tokens, the model's most",
                  source->config.max_length);
    }
    job->saved_step = -1;
    return LLMC_OK;
}

// ---- Keeping the ranks together

llmc_status llmc_job_agree(const llmc_train_job *job, llmc_status status, llmc_error *error) {
    if (status == LLMC_ERROR_DEVICE) return status;
    return llmc_group_agree(job->group, status, error);
}

typedef struct comparison {
    llmc_status status; // the first difference
    llmc_error *error;
} comparison;

static void differ(comparison *found, const char *name, const char *own, const char *first) {
    if (found->status != LLMC_OK) return;
    found->status = LLMC_FAIL(found->error, LLMC_ERROR_ARGUMENT, "%s: %s here, but %s on rank 0",
                              name, own, first);
}

static void flag_differs(void *user, const llmc_option *option, const char *own,
                         const char *first) {
    differ(user, option->short_name ? option->short_name : option->long_name, own, first);
}

static llmc_status compare_flags(const llmc_train_job *job, llmc_buffer *own, llmc_buffer *first,
                                 llmc_error *error) {
    llmc_syntax syntax = llmc_train_syntax(LLMC_FOR_TRAINING);
    llmc_write_words(&syntax, &job->flags, LLMC_TO_SHARE, own);
    uint64_t size = own->size;
    LLMC_TRY(llmc_group_broadcast(job->group, 0, &size, sizeof size, error));
    llmc_buffer_extend(first, size);
    LLMC_TRY(
        llmc_group_agree(job->group, llmc_buffer_status(own->failed ? own : first, error), error));
    if (llmc_group_rank(job->group) == 0) memcpy(first->bytes, own->bytes, size);
    LLMC_TRY(llmc_group_broadcast(job->group, 0, first->bytes, size, error));
    comparison found = {LLMC_OK, error};
    llmc_status status = llmc_compare_words(&syntax, own, first, flag_differs, &found, error);
    return llmc_group_agree(job->group, status != LLMC_OK ? status : found.status, error);
}

// `prefix` goes before a number's name.
static llmc_status compare_numbers(llmc_group *group, const char *prefix,
                                   const llmc_setting *numbers, size_t count, llmc_error *error) {
    comparison found = {LLMC_OK, error};
    for (const llmc_setting *own = numbers; own < numbers + count; own++) {
        double first = own->value;
        LLMC_TRY(llmc_group_broadcast(group, 0, &first, sizeof first, error));
        if (first == own->value) continue;
        char name[128], own_text[32], first_text[32];
        snprintf(name, sizeof name, "%s%s", prefix, own->name);
        snprintf(own_text, sizeof own_text, "%.15g", own->value);
        snprintf(first_text, sizeof first_text, "%.15g", first);
        differ(&found, name, own_text, first_text);
    }
    return llmc_group_agree(group, found.status, error);
}

static llmc_status hash_values(void *user, const float *values, int64_t first, int64_t count,
                               llmc_error *error) {
    (void)error;
    uint64_t *hash = user, sum = 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        sum += llmc_random(bits, (uint64_t)(first + i));
    }
    *hash = llmc_random(*hash, sum);
    return LLMC_OK;
}

// Of this rank's own files. Random weights follow from the seed and the shape.
static llmc_status hash_weights(const llmc_model_source *source, uint64_t *hash,
                                llmc_error *error) {
    int64_t tensors = source->has_weights ? llmc_tensor_count(&source->config) : 0;
    for (int64_t tensor = 0; tensor < tensors; tensor++) {
        llmc_tensor_info info = {.size = sizeof info};
        LLMC_TRY(llmc_tensor_describe(&source->config, tensor, &info, error));
        LLMC_TRY(llmc_stream_tensor(source->weights, tensor, 0, info.rows * info.columns,
                                    hash_values, hash, error));
    }
    return LLMC_OK;
}

// 48 bits of a hash, which a double holds exactly.
static double as_number(uint64_t hash) { return (double)(hash >> 16); }

// What the flags leave open: what their files hold, and what "auto" came to.
static llmc_status compare_inputs(const llmc_train_job *job, llmc_error *error) {
    llmc_shape shape = llmc_shape_of(&job->budget.config);
    LLMC_TRY(compare_numbers(job->group, "the model's ", shape.at, LLMC_COUNT(shape.at), error));
    uint64_t weights = 0;
    llmc_status hashed = hash_weights(&job->inputs.bundle.checkpoint.source, &weights, error);
    LLMC_TRY(llmc_group_agree(job->group, hashed, error));
    llmc_corpus_info train = llmc_corpus_describe(job->train_corpus), validation = {0};
    if (job->validation_corpus) validation = llmc_corpus_describe(job->validation_corpus);
    const llmc_setting numbers[] = {
        {"-o (1 if given)", job->flags.folder != NULL},
        {"the step to resume from, in an -o that all ranks must see", (double)job->state.step},
        {"the precision that --precision came to", job->budget.options.precision},
        {"the model's softcap", job->budget.config.softcap},
        {"the hash of the starting weights", as_number(weights)},
        {"the training data's tokens", (double)train.tokens},
        {"the hash of the training data", as_number(train.hash)},
        {"the validation data's tokens", (double)validation.tokens},
        {"the hash of the validation data", as_number(validation.hash)},
        {"HellaSwag's examples", job->hellaswag ? (double)llmc_hellaswag_count(job->hellaswag) : 0},
    };
    return compare_numbers(job->group, "", numbers, LLMC_COUNT(numbers), error);
}

llmc_status llmc_job_compare_ranks(const llmc_train_job *job, llmc_error *error) {
    if (!job->group) return LLMC_OK;
    llmc_buffer own = {0}, first = {0};
    llmc_status status = compare_flags(job, &own, &first, error);
    llmc_buffer_free(&own);
    llmc_buffer_free(&first);
    return status == LLMC_OK ? compare_inputs(job, error) : status;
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
    llmc_buffer_free(&job->recalled);
}
