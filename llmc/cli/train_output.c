// What `llmc train` prints as it runs and at its end. The lines that llm.c has keep its formats.
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "llmc/cli/process.h"
#include "llmc/cli/train_job.h"

#define RATE_DECAY 0.95

void llmc_job_print(llmc_train_job *job, const char *format, ...) {
    llmc_progress_clear(&job->progress);
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
}

// ---- Steps

static void add_time(llmc_step_times *times, double seconds, int64_t tokens) {
    if (times->seen == 1) *times = (llmc_step_times){.seen = 1};
    times->seen++;
    times->latest[times->counted++ % LLMC_REMEMBERED_STEPS] = seconds;
    times->sum += seconds;
    times->decayed_rate = RATE_DECAY * times->decayed_rate + (double)tokens / seconds;
    times->decayed_weight = RATE_DECAY * times->decayed_weight + 1;
}

// The mean number of keys that a query sees, summed over the layers.
static double keys_seen(const llmc_config *config, double length) {
    double keys = 0;
    for (int64_t layer = 0; layer < config->layers; layer++) {
        double window = (double)llmc_window_of(config, layer);
        keys += window > 0 && window < length ? window * (1 - window / (2 * length)) : length / 2;
    }
    return keys;
}

// llm.c's count, less an embedding that is only looked up, and a frozen weight's gradient.
static double flops_per_token(const llmc_budget *budget) {
    const llmc_config *config = &budget->config;
    int64_t looked_up = config->untied_head ? config->vocabulary * config->width : 0;
    double attended = (double)(config->heads * config->head_size) *
                      keys_seen(config, (double)budget->options.length);
    int64_t used = llmc_parameter_count(config) - looked_up;
    int64_t trained = config->lora_rank ? llmc_saved_parameter_count(config) : used;
    return (double)(4 * used + 2 * trained) + 12 * attended;
}

static void print_step(const llmc_train_job *job, const llmc_step_record *record, double tokens) {
    double peak = llmc_job_peak_tflops(job) * 1e12 * job->budget.options.ranks;
    double used = peak > 0 ? flops_per_token(&job->budget) * tokens / record->seconds / peak : 0;
    printf("step %4" PRId64 "/%" PRId64 " | loss %7.6f (%+.2fz)| norm %6.4f (%+.2fz)| lr %.2e | "
           "%.2f ms | %.1f%% bf16 MFU | %.0f tok/s\n",
           record->step, job->schedule.steps, record->loss, record->loss_z, record->gradient_norm,
           record->gradient_z, record->learning_rate, record->seconds * 1e3, 100 * used,
           job->times.decayed_rate / job->times.decayed_weight);
}

static void print_memory(const llmc_train_job *job) {
    llmc_device_info info = {.size = sizeof info};
    if (job->budget.device.kind == LLMC_DEVICE_CUDA &&
        llmc_device_describe(job->inputs.device, &info, NULL) == LLMC_OK) {
        printf("device memory in use: %" PRIu64 " MiB\n",
               (info.total_bytes - info.free_bytes) / LLMC_MIB);
    }
    uint64_t peak = llmc_peak_host_bytes();
    if (peak > 0) printf("peak host memory: %.1f MiB\n", (double)peak / LLMC_MIB);
}

void llmc_job_print_step(llmc_train_job *job, const llmc_step_record *record, int64_t tokens) {
    int64_t steps = job->schedule.steps;
    bool shows_step =
        record->skipped || record->step == steps || record->step % job->flags.print_every == 0;
    bool shows_memory = job->flags.memory_every > 0 && record->step % job->flags.memory_every == 0;
    add_time(&job->times, record->seconds, tokens);
    if (shows_step || shows_memory) llmc_progress_clear(&job->progress);
    if (record->skipped == LLMC_SKIPPED_NON_FINITE) {
        puts("skipping update due to a non-finite loss or gradient");
    } else if (record->skipped == LLMC_SKIPPED_LOSS_OUTLIER) {
        printf("skipping update due to loss z-score of %f\n", record->loss_z);
    } else if (record->skipped == LLMC_SKIPPED_GRADIENT_OUTLIER) {
        printf("skipping update due to grad z-score of %f\n", record->gradient_z);
    }
    if (shows_step) print_step(job, record, (double)tokens);
    if (shows_memory) print_memory(job);
    if (record->step < steps && llmc_group_rank(job->group) == 0) {
        llmc_progress_show(&job->progress, record->step, steps, record->loss);
    }
}

// ---- Samples

void llmc_job_begin_sample(llmc_train_job *job, const llmc_generation *generation) {
    enum { PROMPT_TOKENS_SHOWN = 128 }; // the last ones
    job->sample_printer = (llmc_token_printer){.tokenizer = job->inputs.bundle.tokenizer,
                                               .hides_controls = true,
                                               .copy = &job->sample_text};
    llmc_job_print(job, "generating:\n---\n");
    job->sample_is_answer = generation->prompt_length > 1;
    if (!job->sample_is_answer) return;
    int64_t length = generation->prompt_length;
    for (int64_t i = llmc_max(length - PROMPT_TOKENS_SHOWN, 0); i < length; i++) {
        llmc_print_token(&job->sample_printer, generation->prompt[i]);
    }
}

bool llmc_job_print_token(void *user, int32_t token) {
    llmc_train_job *job = user;
    llmc_print_token(&job->sample_printer, token); // if that fails, samples.jsonl still gets it
    bool ends = job->sample_is_answer && llmc_bundle_is_end(&job->inputs.bundle, token);
    return !llmc_job_should_stop(job) && !ends;
}

// Logits that are not finite spoil the sample alone: the steps decide whether the run goes on.
llmc_status llmc_job_end_sample(llmc_train_job *job, llmc_status status, llmc_error *error) {
    llmc_buffer *text = &job->sample_text;
    llmc_finish_tokens(&job->sample_printer);
    puts("---");
    if (status == LLMC_ERROR_NUMERIC) {
        llmc_note("the sample is cut short: %s", error->message);
        status = LLMC_OK;
    }
    if (status == LLMC_OK) {
        status = llmc_log_sample(&job->log, job->state.step, text->bytes, text->size, error);
    }
    llmc_buffer_free(text);
    return status;
}

// ---- The end

static int compare_times(const void *a, const void *b) {
    double first = *(const double *)a, second = *(const double *)b;
    return (first > second) - (first < second);
}

llmc_status llmc_job_print_summary(llmc_train_job *job, llmc_error *error) {
    llmc_step_times *times = &job->times;
    if (times->counted > 0) {
        size_t count = (size_t)llmc_min(times->counted, LLMC_REMEMBERED_STEPS);
        qsort(times->latest, count, sizeof *times->latest, compare_times);
        double median = (times->latest[(count - 1) / 2] + times->latest[count / 2]) / 2;
        printf("total average iteration time: %f ms\n", times->sum / (double)times->counted * 1e3);
        printf("median step time: %.2f ms\n", median * 1e3);
    }
    print_memory(job);
    if (job->profile) LLMC_TRY(llmc_job_print_profile(job, error));
    if (job->is_stopping) {
        llmc_note("stopped by a signal, with step %" PRId64 " saved: -y 1 goes on from there",
                  job->state.step);
    }
    return LLMC_OK;
}
