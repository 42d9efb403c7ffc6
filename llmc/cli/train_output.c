// What `llmc train` prints as it runs and at its end. The lines that llm.c has keep its formats.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "llmc/base/error.h"
#include "llmc/base/random.h"
#include "llmc/cli/output.h"
#include "llmc/cli/train_job.h"

#define RATE_DECAY 0.95

// ---- Steps

static void add_time(llmc_step_times *times, double seconds) {
    if (times->seen == 1) *times = (llmc_step_times){.seen = 1};
    times->seen++;
    times->latest[times->counted++ % LLMC_REMEMBERED_STEPS] = seconds;
    times->sum += seconds;
    times->decayed_rate = RATE_DECAY * times->decayed_rate + 1 / seconds;
    times->decayed_weight = RATE_DECAY * times->decayed_weight + 1;
}

// llm.c's count, less an embedding that is only looked up.
static double flops_per_token(const llmc_budget *budget) {
    const llmc_config *config = &budget->config;
    int64_t looked_up = config->untied_head ? config->vocabulary * config->width : 0;
    double attended = (double)(config->layers * config->heads * config->head_size);
    return 6 * ((double)(llmc_parameter_count(config) - looked_up) +
                attended * (double)budget->options.length);
}

static void print_step(const llmc_train_job *job, const llmc_step_record *record) {
    double tokens = (double)llmc_step_tokens(&job->budget);
    double peak = llmc_job_peak_tflops(job) * 1e12 * job->budget.options.ranks;
    double used = peak > 0 ? flops_per_token(&job->budget) * tokens / record->seconds / peak : 0;
    printf("step %4" PRId64 "/%" PRId64 " | loss %7.6f (%+.2fz)| norm %6.4f (%+.2fz)| lr %.2e | "
           "%.2f ms | %.1f%% bf16 MFU | %.0f tok/s\n",
           record->step, job->training.stepper.schedule.steps, record->loss, record->loss_z,
           record->gradient_norm, record->gradient_z, record->learning_rate, record->seconds * 1e3,
           100 * used, tokens * job->times.decayed_rate / job->times.decayed_weight);
}

static void print_memory(const llmc_train_job *job) {
    llmc_device_info info = {.size = sizeof info};
    if (job->budget.device.kind == LLMC_DEVICE_CUDA &&
        llmc_device_describe(job->inputs.device, &info, NULL) == LLMC_OK) {
        printf("device memory in use: %" PRIu64 " MiB\n",
               (info.total_bytes - info.free_bytes) / LLMC_MIB);
    }
    struct rusage usage;
    if (getrusage(RUSAGE_SELF, &usage) == 0) {
        printf("peak host memory: %.1f MiB\n", (double)usage.ru_maxrss / 1024);
    }
}

static void stepped(void *user, const llmc_step_record *record) {
    llmc_train_job *job = user;
    int64_t steps = job->training.stepper.schedule.steps;
    bool shows_step =
        record->skipped || record->step == steps || record->step % job->flags.print_every == 0;
    bool shows_memory = job->flags.memory_every > 0 && record->step % job->flags.memory_every == 0;
    add_time(&job->times, record->seconds);
    if (shows_step || shows_memory) llmc_progress_clear(&job->progress);
    if (record->skipped == LLMC_SKIPPED_NON_FINITE) {
        puts("skipping update due to a non-finite loss or gradient");
    } else if (record->skipped == LLMC_SKIPPED_LOSS_OUTLIER) {
        printf("skipping update due to loss z-score of %f\n", record->loss_z);
    } else if (record->skipped == LLMC_SKIPPED_GRADIENT_OUTLIER) {
        printf("skipping update due to grad z-score of %f\n", record->gradient_z);
    }
    if (shows_step) print_step(job, record);
    if (shows_memory) print_memory(job);
    if (record->step < steps && llmc_group_rank(job->group) == 0) {
        llmc_progress_show(&job->progress, record->step, steps, record->loss);
    }
}

// ---- Between steps

static void make_way(llmc_train_job *job) { llmc_progress_clear(&job->progress); }

static void validated(void *user, double loss) {
    make_way(user);
    printf("val loss %f\n", loss);
}

static void scored_hellaswag(void *user, int64_t correct, int64_t examples) {
    make_way(user);
    printf("HellaSwag: %" PRId64 "/%" PRId64 " = %f\n", correct, examples,
           (double)correct / (double)examples);
}

static void saving(void *user, int64_t step) {
    make_way(user);
    printf("Writing checkpoint at step %" PRId64 "\n", step);
}

static void stalled(void *user, double seconds) {
    make_way(user);
    printf("checkpoint stall: %.1f ms\n", seconds * 1e3);
}

typedef struct sample_output {
    llmc_token_printer printer;
    llmc_train_job *job;
} sample_output;

static bool print_sampled(void *user, int32_t token) {
    sample_output *output = user;
    // Ranks sample in step with each other, so one whose output has failed goes on.
    if (!llmc_print_token(&output->printer, token) && !output->job->group) return false;
    return !output->job->training.observer.wants_stop(output->job);
}

// Logits that are not finite spoil the sample alone: the steps decide whether the run goes on.
static llmc_status sample(void *user, llmc_model *model, int64_t step, llmc_error *error) {
    llmc_train_job *job = user;
    llmc_buffer text = {0};
    int32_t start = llmc_start_token(&job->inputs.bundle);
    sample_output output = {{job->inputs.bundle.tokenizer, .hides_controls = true, .copy = &text},
                            job};
    llmc_generation generation = {.size = sizeof generation,
                                  .prompt = &start,
                                  .prompt_length = 1,
                                  .most_tokens = job->budget.options.decode_length,
                                  .temperature = 1,
                                  .seed = llmc_random((uint64_t)job->flags.seed, (uint64_t)step),
                                  .emit = print_sampled,
                                  .user = &output};
    make_way(job);
    puts("generating:\n---");
    llmc_status status = llmc_generate(model, &generation, error);
    llmc_finish_tokens(&output.printer);
    puts("---");
    if (status == LLMC_ERROR_NUMERIC) {
        llmc_note("the sample is cut short: %s", error->message);
        status = LLMC_OK;
    }
    if (status == LLMC_OK) {
        status = llmc_log_sample(&job->training.log, step, text.bytes, text.size, error);
    }
    llmc_buffer_free(&text);
    return status;
}

llmc_observer llmc_job_observer(llmc_train_job *job) {
    return (llmc_observer){.user = job,
                           .stepped = stepped,
                           .validated = validated,
                           .scored_hellaswag = scored_hellaswag,
                           .saving = saving,
                           .stalled = stalled,
                           .sample = sample};
}

// ---- The end

static int compare_times(const void *a, const void *b) {
    double first = *(const double *)a, second = *(const double *)b;
    return (first > second) - (first < second);
}

void llmc_job_print_summary(llmc_train_job *job) {
    llmc_step_times *times = &job->times;
    if (times->counted > 0) {
        size_t count = (size_t)llmc_min(times->counted, LLMC_REMEMBERED_STEPS);
        qsort(times->latest, count, sizeof *times->latest, compare_times);
        double median = (times->latest[(count - 1) / 2] + times->latest[count / 2]) / 2;
        printf("total average iteration time: %f ms\n", times->sum / (double)times->counted * 1e3);
        printf("median step time: %.2f ms\n", median * 1e3);
    }
    print_memory(job);
}
