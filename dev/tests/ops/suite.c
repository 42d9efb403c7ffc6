// Chooses, runs and reports single cases.
#include "dev/tests/ops/suite.h"

#include <stdarg.h>
#include <stdio.h>

enum { DETAILED_FAILURES = 4, NAMED_FAILURES = 40 };

void op_append(op_text *text, const char *format, ...) {
    size_t used = strlen(text->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text->text + used, sizeof text->text - used, format, arguments);
    va_end(arguments);
}

void op_flag(op_text *text, const char *name, bool value) {
    if (value) op_append(text, " %s", name);
}

void op_number(op_text *text, const char *name, double value) {
    if (value != 0) op_append(text, " %s=%.7g", name, value);
}

void op_fail(op_suite *suite, const char *format, ...) {
    char *failure = suite->now.failure;
    size_t used = strlen(failure), capacity = sizeof suite->now.failure;
    snprintf(failure + used, capacity - used, "%s%s: ", used ? "; " : "", suite->now.step);
    used = strlen(failure);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure + used, capacity - used, format, arguments);
    va_end(arguments);
}

bool op_succeeded(op_suite *suite, llmc_status status) {
    if (status == LLMC_OK) return true;
    op_fail(suite, "status %d: %s", (int)status, suite->error.message);
    suite->now.stopped = true;
    if (status == LLMC_ERROR_DEVICE) suite->device_failed = true;
    return false;
}

static bool in_list(const op_suite *suite, op_tier tier) {
    const op_options *options = suite->options;
    bool gpu_shapes = suite->device->info.kind == LLMC_DEVICE_CUDA || options->gpu_shapes;
    if (options->list == OP_LIST_SMALL) return tier == OP_SMALL;
    if (options->list == OP_LIST_LARGE) return tier == OP_LARGE && gpu_shapes;
    return tier <= (gpu_shapes ? OP_GPU : OP_USUAL);
}

static bool passes_filters(const op_suite *suite, const char *name) {
    for (int i = 0; i < suite->options->filter_count; i++) {
        const char *filter = suite->options->filters[i];
        if (op_is_operation(filter) ? strcmp(filter, suite->operation) == 0
                                    : strstr(name, filter) != NULL) {
            return true;
        }
    }
    return suite->options->filter_count == 0;
}

static void run_body(op_suite *suite, llmc_dtype dtype, llmc_dtype input_dtype, op_body *body,
                     const void *spec, const char *name) {
    memset(&suite->now, 0, sizeof suite->now);
    suite->now.dtype = dtype;
    suite->now.input_dtype = input_dtype;
    suite->now.runs = 2;
    suite->now.step = "setup";
    for (const char *c = name; *c; c++) {
        suite->now.dice.key = llmc_random(suite->now.dice.key, (uint8_t)*c);
    }
    suite->context = (llmc_context){.size = sizeof suite->context, .device = suite->device};
    body(suite, spec);
    op_free_extensions(suite);
}

static void report(const op_suite *suite, const char *name) {
    const op_options *options = suite->options;
    if (options->silent) return;
    if (options->verbose) printf("   %s\n", suite->now.errors);
    if (!suite->now.failure[0]) return;
    int failures = 0;
    for (int dtype = 0; dtype < OP_DTYPES; dtype++) failures += suite->tallies[dtype].failures;
    bool detailed = failures <= DETAILED_FAILURES || suite->device_failed || options->verbose;
    if (detailed || failures <= NAMED_FAILURES) printf("  failed: %s\n", name);
    if (detailed) printf("    %s\n", suite->now.failure);
    fflush(stdout);
}

static void run_case(op_suite *suite, op_tier tier, llmc_dtype dtype, llmc_dtype cpu_dtype,
                     op_body *body, const void *spec, const op_text *description) {
    op_text name = {{0}};
    op_append(&name, "%s %s %s", suite->operation, llmc_dtype_name(dtype), description->text);
    if (suite->device_failed || !in_list(suite, tier) || !passes_filters(suite, name.text)) return;
    if (suite->options->verbose) { // first, so that a case that hangs is named
        printf("  %s\n", name.text);
        fflush(stdout);
    }

    op_tally *tally = &suite->tallies[dtype];
    op_suite *cpu = suite->cpu;
    bool follow = cpu && tier <= OP_USUAL;
    if (cpu) cpu->now.record_count = 0;
    llmc_dtype input_dtype = cpu_dtype == dtype ? LLMC_F32 : dtype;
    if (follow) run_body(cpu, cpu_dtype, input_dtype, body, spec, name.text);
    run_body(suite, dtype, input_dtype, body, spec, name.text);
    if (follow && cpu->now.failure[0]) op_fail(suite, "on the CPU, %s", cpu->now.failure);

    tally->cases++;
    tally->cpu_cases += follow && cpu->now.record_count > 0;
    tally->failures += suite->now.failure[0] != 0;
    tally->float64_error = fmax(tally->float64_error, suite->now.float64_error);
    tally->cpu_error = fmax(tally->cpu_error, suite->now.cpu_error);
    report(suite, name.text);
}

void op_case(op_suite *suite, op_tier tier, llmc_dtype dtype, op_body *body, const void *spec,
             const op_text *description) {
    run_case(suite, tier, dtype, dtype, body, spec, description);
}

void op_layer_case(op_suite *suite, op_tier tier, op_body *body, const void *spec,
                   const op_text *description) {
    run_case(suite, tier, LLMC_F32, LLMC_F32, body, spec, description);
    if (suite->device->info.kind == LLMC_DEVICE_CPU) return;
    run_case(suite, tier, LLMC_BF16, LLMC_F32, body, spec, description);
}
