// A run's settings: printed at its start, and kept in run.json for `llmc report`.
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "llmc/base/staging.h"
#include "llmc/cli/train_job.h"
#include "llmc/io/json.h"

double llmc_job_peak_tflops(const llmc_train_job *job) {
    double given = job->flags.peak_tflops;
    return given > 0 ? given : llmc_peak_tflops(job->budget.device.name);
}

// Printed, or with `json`, added there as an object's member and its comma.
__attribute__((format(printf, 3, 4))) static void row(llmc_buffer *json, const char *label,
                                                      const char *format, ...) {
    char text[LLMC_PATH_BYTES + 128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (!json) {
        llmc_print_escaped(stdout, "%-18s%s\n", label, text);
        return;
    }
    llmc_buffer_printf(json, "    \"%s\": ", label);
    llmc_json_write_string(json, text, strlen(text));
    llmc_buffer_printf(json, ",\n");
}

static void corpus_row(llmc_buffer *json, const char *label, const llmc_corpus *corpus) {
    llmc_corpus_info info = llmc_corpus_describe(corpus);
    row(json, label, "%s: %" PRId64 " tokens", info.name, info.tokens);
}

static void list_settings(const llmc_train_job *job, llmc_buffer *json) {
    static const char *const SCHEDULES[] = {"cosine", "linear", "constant", "wsd"};
    const llmc_train_flags *flags = &job->flags;
    const llmc_config *config = &job->budget.config;
    const llmc_schedule *schedule = &job->schedule;
    const llmc_model_source *source = &job->inputs.bundle.checkpoint.source;
    row(json, "model", "%s%s", source->path, source->has_weights ? "" : ", from scratch");
    row(json, "shape",
        "%s: %" PRId64 " layers, width %" PRId64 ", %" PRId64 " heads, vocabulary %" PRId64,
        llmc_family_name(config->family), config->layers, config->width, config->heads,
        config->vocabulary);
    row(json, "tokenizer", "%s",
        job->inputs.bundle.tokenizer ? llmc_tokenizer_describe(job->inputs.bundle.tokenizer)->name
                                     : "none");
    corpus_row(json, "training data", job->train_corpus);
    if (job->validation_corpus) corpus_row(json, "validation data", job->validation_corpus);
    row(json, "steps", "%" PRId64 " of %" PRId64 " tokens, in %" PRId64 " x %" PRId64 " x %" PRId64,
        schedule->steps, llmc_step_tokens(&job->budget),
        job->budget.micro_batches * job->budget.options.ranks, job->budget.options.batch,
        job->budget.options.length);
    if (job->group) row(json, "ranks", "%d", (int)job->budget.options.ranks);
    row(json, "learning rate", "%g, %s, warm-up %" PRId64 ", final fraction %g", schedule->peak,
        SCHEDULES[schedule->kind], schedule->warmup, schedule->final_fraction);
    row(json, "AdamW", "betas %g and %g, weight decay %g, clip %g", flags->beta1, flags->beta2,
        flags->weight_decay, flags->gradient_clip);
    row(json, "seed", "%" PRId64, flags->seed);
    row(json, "run folder", "%s", flags->folder ? flags->folder : "none: nothing is saved");
    if (llmc_job_peak_tflops(job) > 0) {
        row(json, "peak for MFU", "%g TFLOPS", llmc_job_peak_tflops(job));
    } else {
        row(json, "peak for MFU", "unknown, so MFU reads 0: see --peak-tflops");
    }
}

void llmc_job_print_settings(const llmc_train_job *job) {
    list_settings(job, NULL);
    llmc_print_budget(&job->budget);
}

llmc_status llmc_job_write_settings(const llmc_train_job *job, llmc_error *error) {
    const llmc_budget *budget = &job->budget;
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, job->flags.folder, LLMC_RUN_FILE, error));
    llmc_buffer json = {0};
    llmc_buffer_printf(&json, "{\n  \"steps\": %" PRId64 ",\n  \"memory\": ", job->schedule.steps);
    llmc_write_budget_json(&json, budget);
    llmc_buffer_printf(&json, ",\n  \"settings\": {\n");
    list_settings(job, &json);
    row(&json, "parameters", "%" PRId64, llmc_parameter_count(&budget->config));
    row(&json, "device", "%s, %s, -r %d", budget->device.name,
        llmc_precision_name(budget->options.precision), (int)budget->options.recompute);
    llmc_buffer_printf(&json, "    \"llmc\": \"" LLMC_VERSION "\"\n  }\n}\n");
    llmc_status status = llmc_buffer_status(&json, error);
    if (status == LLMC_OK) status = llmc_replace_file(path, json.bytes, json.size, error);
    llmc_buffer_free(&json);
    return status;
}
