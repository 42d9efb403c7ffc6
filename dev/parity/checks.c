#include "dev/parity/checks.h"

#include <stdio.h>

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
    if (status == LLMC_OK) status = compare_all_runs(suite, &s, "its reference", error);
    return close_subject(&s, status);
}

static trace_run relabelled(trace_run run, const char *label) {
    snprintf(run.label, sizeof run.label, "%s", label);
    return run;
}

static llmc_status compare_variants(parity_suite *suite, const subject *s, const trace_run *base,
                                    const trace *plain, llmc_error *error) {
    char title[256];
    snprintf(title, sizeof title, "%.200s in %s against itself", s->name, base->label);
    trace_run levels[] = {relabelled(*base, "recompute 1"), relabelled(*base, "recompute 2"),
                          relabelled(*base, "recompute 3")};
    for (int i = 0; i < 3; i++) levels[i].options.recompute = i + 1;
    trace_comparison comparison = {.title = title, .reference = plain, .count = 3, .brief = true};
    comparison.runs = levels;
    comparison.same_bits = true;
    LLMC_TRY(compare(suite, &s->source, comparison, error));

    trace_run others[] = {relabelled(*base, "lean head"), relabelled(*base, "full head"),
                          relabelled(*base, "micro-batches")};
    others[0].options.head = LLMC_HEAD_LEAN;
    others[1].options.head = LLMC_HEAD_FULL;
    others[2].one_sequence_at_a_time = true;
    comparison.runs = others;
    comparison.same_bits = false;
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
