#include "dev/parity/checks.h"

#include <stdio.h>
#include <string.h>

#include "llmc/base/error.h"
#include "llmc/base/random.h"

// Records each of the comparison's runs, and reports.
static llmc_status compare(parity_suite *suite, const llmc_model_source *source,
                           trace_comparison comparison, llmc_error *error) {
    trace traces[TRACE_MAX_RUNS] = {0};
    llmc_status status = LLMC_OK;
    for (int i = 0; i < comparison.count && status == LLMC_OK; i++) {
        status = trace_record(&traces[i], &comparison.reference->task, source, &comparison.runs[i],
                              error);
    }
    comparison.traces = traces;
    comparison.tight = suite->tight;
    comparison.verbose = suite->verbose;
    if (status == LLMC_OK) suite->failures += trace_report(&comparison);
    for (int i = 0; i < comparison.count; i++) trace_free(&traces[i]);
    return status;
}

typedef struct subject {
    const char *name;
    llmc_model_source source;
    trace reference;
} subject;

static llmc_status open_subject(subject *s, const char *model, const char *reference,
                                llmc_error *error) {
    s->name = llmc_path_name(model)[0] ? llmc_path_name(model) : model;
    LLMC_TRY(llmc_source_open(&s->source, model, error));
    if (!reference) return LLMC_OK;
    LLMC_REQUIRE(s->source.has_weights, error, "%s: has no weights to hold to a reference", model);
    return trace_load(&s->reference, reference, &s->source.config, error);
}

static llmc_status close_subject(subject *s, llmc_status status) {
    llmc_source_close(&s->source);
    trace_free(&s->reference);
    return status;
}

static llmc_status compare_all_runs(parity_suite *suite, const subject *s, const char *against,
                                    llmc_error *error) {
    char title[256];
    snprintf(title, sizeof title, "%.200s against %s", s->name, against);
    trace_comparison comparison = {
        .title = title, .reference = &s->reference, .runs = suite->runs, .count = suite->run_count};
    return compare(suite, &s->source, comparison, error);
}

llmc_status parity_check_reference(parity_suite *suite, const char *model, const char *reference,
                                   llmc_error *error) {
    subject s = {0};
    llmc_status status = open_subject(&s, model, reference, error);
    bool is_muon = s.reference.task.optimizer == LLMC_OPTIMIZER_MUON;
    const char *against = is_muon ? "its Muon reference" : "its reference";
    if (status == LLMC_OK) status = compare_all_runs(suite, &s, against, error);
    return close_subject(&s, status);
}

static trace_run relabelled(trace_run run, const char *label) {
    snprintf(run.label, sizeof run.label, "%s", label);
    return run;
}

static llmc_status compare_levels(parity_suite *suite, const subject *s, const trace_run *base,
                                  trace_comparison comparison, llmc_error *error) {
    trace_run levels[] = {relabelled(*base, "recompute 1"), relabelled(*base, "recompute 2"),
                          relabelled(*base, "recompute 3")};
    for (int i = 0; i < 3; i++) levels[i].options.recompute = i + 1;
    comparison.runs = levels;
    comparison.count = 3;
    comparison.same_bits = true;
    return compare(suite, &s->source, comparison, error);
}

static llmc_status compare_variants(parity_suite *suite, const subject *s, const trace_run *base,
                                    const trace *plain, llmc_error *error) {
    char title[256];
    snprintf(title, sizeof title, "%.200s in %s against itself", s->name, base->label);
    trace_comparison comparison = {.title = title, .reference = plain, .count = 3, .brief = true};
    LLMC_TRY(compare_levels(suite, s, base, comparison, error));

    trace_run others[] = {relabelled(*base, "lean head"), relabelled(*base, "full head"),
                          relabelled(*base, "micro-batches")};
    others[0].options.head = LLMC_HEAD_LEAN;
    others[1].options.head = LLMC_HEAD_FULL;
    others[2].one_sequence_at_a_time = true;
    comparison.runs = others;
    return compare(suite, &s->source, comparison, error);
}

llmc_status parity_check_options(parity_suite *suite, const char *model, const char *reference,
                                 llmc_error *error) {
    subject s = {0};
    llmc_status status = open_subject(&s, model, reference, error);
    s.reference.task.steps = llmc_min(s.reference.task.steps, 3);
    for (int i = 0; i < suite->run_count && status == LLMC_OK; i++) {
        trace_run base = suite->runs[i];
        base.options.recompute = 0;
        trace plain = {0};
        status = trace_record(&plain, &s.reference.task, &s.source, &base, error);
        if (status == LLMC_OK) status = compare_variants(suite, &s, &base, &plain, error);
        trace_free(&plain);
    }
    return close_subject(&s, status);
}

static llmc_status record_on_cpu(const parity_suite *suite, subject *s, llmc_error *error) {
    enum { SEQUENCES = 2, LENGTH = 256, IGNORED_EVERY = 11 };
    const llmc_config *config = &s->source.config;
    int64_t length = llmc_min(LENGTH, config->max_length), tokens = SEQUENCES * length;
    trace *t = &s->reference;
    LLMC_TRY(trace_allocate_batch(t, SEQUENCES, length, error));
    for (int64_t i = 0; i < 2 * tokens; i++) {
        bool is_ignored = i > tokens && i % IGNORED_EVERY == 0;
        t->owned_tokens[i] = is_ignored
                                 ? LLMC_IGNORE_INDEX
                                 : (int32_t)(llmc_random(1, i) % (uint64_t)config->vocabulary);
    }
    t->task.buckets = TRACE_DEFAULT_BUCKETS;
    return trace_record(t, &t->task, &s->source, &(trace_run){.device = suite->cpu}, error);
}

llmc_status parity_check_against_cpu(parity_suite *suite, const char *model, llmc_error *error) {
    subject s = {0};
    llmc_status status = open_subject(&s, model, NULL, error);
    if (status == LLMC_OK) status = record_on_cpu(suite, &s, error);
    if (status == LLMC_OK) status = compare_all_runs(suite, &s, "the CPU", error);
    return close_subject(&s, status);
}

// The limits of FP8 would also pass a model that ran in bf16.
static llmc_status check_fp8_is_used(parity_suite *suite, const subject *s, const trace_run *bf16,
                                     const trace *in_fp8, llmc_error *error) {
    static const char name[] = "gradient.block.0.qkv.weight";
    trace in_bf16 = {0};
    llmc_status status = trace_record(&in_bf16, &s->reference.task, &s->source, bf16, error);
    if (status == LLMC_OK) {
        bool differs = trace_find(&in_bf16, name)->checksum != trace_find(in_fp8, name)->checksum;
        printf("%s %s in FP8 differs from %s\n", differs ? "ok" : "FAIL", s->name, bf16->label);
        suite->failures += !differs;
    }
    trace_free(&in_bf16);
    return status;
}

static llmc_status compare_fp8(parity_suite *suite, const subject *s, const trace_run *bf16,
                               llmc_error *error) {
    trace_run fp8 = *bf16;
    snprintf(fp8.label, sizeof fp8.label, "%.*s fp8", (int)strcspn(bf16->label, " "), bf16->label);
    fp8.options.precision = LLMC_PRECISION_FP8;
    fp8.options.recompute = 0;
    char title[256];
    snprintf(title, sizeof title, "%s against the CPU", s->name);
    trace_comparison comparison = {
        .title = title, .reference = &s->reference, .runs = &fp8, .count = 1};
    LLMC_TRY(compare(suite, &s->source, comparison, error));

    trace plain = {0};
    snprintf(title, sizeof title, "%s in %s against itself", s->name, fp8.label);
    comparison = (trace_comparison){.title = title, .reference = &plain, .brief = true};
    llmc_status status = trace_record(&plain, &s->reference.task, &s->source, &fp8, error);
    if (status == LLMC_OK) status = compare_levels(suite, s, &fp8, comparison, error);
    if (status == LLMC_OK) status = check_fp8_is_used(suite, s, bf16, &plain, error);
    trace_free(&plain);
    return status;
}

static bool runs_fp8(const trace_run *run) {
    llmc_device_info info = {.size = sizeof info};
    return run->options.precision == LLMC_PRECISION_BF16 &&
           llmc_device_describe(run->device, &info, NULL) == LLMC_OK &&
           info.compute_capability >= 89;
}

static llmc_status check_fp8_family(parity_suite *suite, const char *name, llmc_family family,
                                    llmc_error *error) {
    subject s = {.name = name};
    s.source.config = (llmc_config){.family = family,
                                    .vocabulary = 509,
                                    .max_length = 200,
                                    .layers = 2,
                                    .width = 256,
                                    .heads = 4,
                                    .mlp_width = 688};
    if (family != LLMC_FAMILY_GPT2) s.source.config.kv_heads = 2;
    // One family also takes steps, with Muon. GPT-2 would not do: the true gradient of its k bias
    // is 0, so AdamW moves that by the rounding errors alone.
    s.reference.task = (trace_task){
        .optimizer = LLMC_OPTIMIZER_MUON,
        .update = {.size = sizeof(llmc_update), .learning_rate = 1e-3f, .weight_decay = 0.1f},
        .steps = family == LLMC_FAMILY_QWEN3 ? 4 : 0};
    llmc_status status = llmc_config_complete(&s.source.config, error);
    if (status == LLMC_OK) status = record_on_cpu(suite, &s, error);
    for (int i = 0; i < suite->run_count && status == LLMC_OK; i++) {
        if (runs_fp8(&suite->runs[i])) status = compare_fp8(suite, &s, &suite->runs[i], error);
    }
    trace_free(&s.reference);
    return status;
}

llmc_status parity_check_fp8(parity_suite *suite, llmc_error *error) {
    if (suite->run_count == 0 || !runs_fp8(&suite->runs[suite->run_count - 1])) {
        printf("skip fp8: it needs bf16 among the precisions, and compute capability 8.9\n");
        return LLMC_OK;
    }
    LLMC_TRY(check_fp8_family(suite, "a random GPT-2", LLMC_FAMILY_GPT2, error));
    LLMC_TRY(check_fp8_family(suite, "a random Qwen3", LLMC_FAMILY_QWEN3, error));
    return check_fp8_family(suite, "a random Gemma 3", LLMC_FAMILY_GEMMA3, error);
}
