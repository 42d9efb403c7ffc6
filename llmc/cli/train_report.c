// What `llmc train` prints. The lines that llm.c has keep its formats.
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "llmc/base/error.h"
#include "llmc/base/random.h"
#include "llmc/cli/output.h"
#include "llmc/cli/train_job.h"
#include "llmc/generate/generate.h"

#define RATE_DECAY 0.95

static int64_t step_tokens(const llmc_train_job *job) {
    return job->budget.micro_batches * job->budget.options.batch * job->budget.options.length;
}

double llmc_job_peak_tflops(const llmc_train_job *job) {
    double given = job->flags.peak_tflops;
    return given > 0 ? given : llmc_peak_tflops(job->budget.device.name);
}

// ---- Settings

__attribute__((format(printf, 2, 3))) static void row(const char *label, const char *format, ...) {
    printf("%-18s", label);
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
}

static void corpus_row(const char *label, const llmc_corpus *corpus) {
    llmc_corpus_info info = llmc_corpus_describe(corpus);
    row(label, "%s: %" PRId64 " tokens", info.name, info.tokens);
}

void llmc_job_print_settings(const llmc_train_job *job) {
    static const char *const SCHEDULES[] = {"cosine", "linear", "constant", "wsd"};
    const llmc_train_flags *flags = &job->flags;
    const llmc_config *config = &job->budget.config;
    const llmc_schedule *schedule = &job->training.stepper.schedule;
    const llmc_model_source *source = &job->inputs.checkpoint.source;
    row("model", "%s%s", source->path, source->has_weights ? "" : ", from scratch");
    row("shape",
        "%s: %" PRId64 " layers, width %" PRId64 ", %" PRId64 " heads, vocabulary %" PRId64,
        llmc_family_name(config->family), config->layers, config->width, config->heads,
        config->vocabulary);
    row("tokenizer", "%s",
        job->inputs.tokenizer ? llmc_tokenizer_describe(job->inputs.tokenizer)->name : "none");
    corpus_row("training data", job->train_corpus);
    if (job->validation_corpus) corpus_row("validation data", job->validation_corpus);
    row("steps", "%" PRId64 " of %" PRId64 " tokens, in %" PRId64 " x %" PRId64 " x %" PRId64,
        schedule->steps, step_tokens(job), job->budget.micro_batches, job->budget.options.batch,
        job->budget.options.length);
    row("learning rate", "%g, %s, warm-up %" PRId64 ", final fraction %g", schedule->peak,
        SCHEDULES[schedule->kind], schedule->warmup, schedule->final_fraction);
    row("AdamW", "betas %g and %g, weight decay %g, clip %g", flags->beta1, flags->beta2,
        flags->weight_decay, flags->gradient_clip);
    row("seed", "%" PRId64, flags->seed);
    row("run folder", "%s", flags->folder ? flags->folder : "none: nothing is saved");
    if (llmc_job_peak_tflops(job) > 0) {
        row("peak for MFU", "%g TFLOPS", llmc_job_peak_tflops(job));
    } else {
        row("peak for MFU", "unknown, so MFU reads 0: see --peak-tflops");
    }
    llmc_print_budget(&job->budget);
}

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
    double tokens = (double)step_tokens(job), peak = llmc_job_peak_tflops(job) * 1e12;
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
    add_time(&job->times, record->seconds);
    if (record->skipped == LLMC_SKIPPED_NON_FINITE) {
        puts("skipping update due to a non-finite loss or gradient");
    } else if (record->skipped == LLMC_SKIPPED_LOSS_OUTLIER) {
        printf("skipping update due to loss z-score of %f\n", record->loss_z);
    } else if (record->skipped == LLMC_SKIPPED_GRADIENT_OUTLIER) {
        printf("skipping update due to grad z-score of %f\n", record->gradient_z);
    }
    bool is_last = record->step == job->training.stepper.schedule.steps;
    if (record->skipped || is_last || record->step % job->flags.print_every == 0) {
        print_step(job, record);
    }
    if (job->flags.memory_every > 0 && record->step % job->flags.memory_every == 0) {
        print_memory(job);
    }
}

// ---- Between steps

static void validated(void *user, double loss) {
    (void)user;
    printf("val loss %f\n", loss);
}

static void scored_hellaswag(void *user, int64_t correct, int64_t examples) {
    (void)user;
    printf("HellaSwag: %" PRId64 "/%" PRId64 " = %f\n", correct, examples,
           (double)correct / (double)examples);
}

static void saving(void *user, int64_t step) {
    (void)user;
    printf("Writing checkpoint at step %" PRId64 "\n", step);
}

static void stalled(void *user, double seconds) {
    (void)user;
    printf("checkpoint stall: %.1f ms\n", seconds * 1e3);
}

typedef struct sample_output {
    llmc_token_printer printer;
    const llmc_observer *observer;
} sample_output;

static bool print_sampled(void *user, int32_t token) {
    sample_output *output = user;
    return llmc_print_token(&output->printer, token) &&
           !output->observer->wants_stop(output->observer->user);
}

// Logits that are not finite spoil the sample alone: the steps decide whether the run goes on.
static llmc_status sample(void *user, llmc_model *model, int64_t step, llmc_error *error) {
    const llmc_train_job *job = user;
    int32_t start = llmc_start_token(&job->inputs);
    sample_output output = {{job->inputs.tokenizer, .hides_controls = true},
                            &job->training.observer};
    llmc_generation generation = {.prompt = &start,
                                  .prompt_length = 1,
                                  .most_tokens = job->budget.options.decode_length,
                                  .sampling = {.temperature = 1, .top_p = 1},
                                  .seed = llmc_random((uint64_t)job->flags.seed, (uint64_t)step),
                                  .emit = print_sampled,
                                  .user = &output};
    puts("generating:\n---");
    llmc_status status = llmc_generate(model, &generation, error);
    llmc_finish_tokens(&output.printer);
    puts("---");
    if (status != LLMC_ERROR_NUMERIC) return status;
    llmc_note("the sample is cut short: %s", error->message);
    return LLMC_OK;
}

llmc_observer llmc_job_observer(llmc_train_job *job) {
    return (llmc_observer){job,    stepped, validated, scored_hellaswag,
                           saving, stalled, sample,    NULL};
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
