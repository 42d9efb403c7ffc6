// Holds traces to a reference, and prints the table of errors.
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "dev/parity/trace.h"

// A loss's error is absolute, and any other is relative to the reference's norm. The usual limits
// leave room for a trained model's outliers, and the tight ones are for our own random models.
typedef struct limit {
    double fp32, bf16;
} limit;
static const limit USUAL[TRACE_KINDS] = {
    [TRACE_ACTIVATION] = {5e-5, 4e-2}, [TRACE_OUTPUT] = {5e-5, 4e-2}, [TRACE_LOSS] = {1e-4, 5e-2},
    [TRACE_GRADIENT] = {5e-4, 8e-2},   [TRACE_NORM] = {2e-4, 5e-2},   [TRACE_UPDATE] = {2e-3, 2e-1},
};
static const limit TIGHT[TRACE_KINDS] = {
    [TRACE_ACTIVATION] = {1e-5, 2.5e-2}, [TRACE_OUTPUT] = {1e-5, 2.5e-2},
    [TRACE_LOSS] = {1e-5, 5e-2},         [TRACE_GRADIENT] = {1e-5, 4e-2},
    [TRACE_NORM] = {1e-5, 5e-2},         [TRACE_UPDATE] = {1e-4, 1e-1},
};

// An FP8 product errs by 4% forward and 6% backward (see dev/tests/ops/fp8_linear.c), and a
// gradient of two blocks has been through up to eight of each. An update gives the gradient's
// small and less exact parts as much weight as its large ones. All else is held to bf16's limits.
static const double FP8_LIMITS[TRACE_KINDS] = {[TRACE_GRADIENT] = 0.3, [TRACE_UPDATE] = 0.4};

typedef struct verdict {
    bool measured;
    double error, limit;
} verdict;

static bool departs(verdict v) { return v.measured && !(v.error <= v.limit); }

static bool is_fp8(const trace_run *run) { return run->options.precision == LLMC_PRECISION_FP8; }

static bool is_bf16(const trace_run *run) {
    return run->options.precision == LLMC_PRECISION_BF16 || is_fp8(run);
}

static double distance(const trace_entry *got, const trace_entry *wanted) {
    if (got->buckets != wanted->buckets) return INFINITY;
    double error = 0, norm = 0;
    for (int64_t i = 0; i < got->buckets; i++) {
        error += (got->fold[i] - wanted->fold[i]) * (got->fold[i] - wanted->fold[i]);
        norm += wanted->fold[i] * wanted->fold[i];
    }
    return sqrt(wanted->kind == TRACE_LOSS || error == 0 ? error : error / norm);
}

// A reference may leave a kind out, and so may a run, but neither may leave out a part of one.
static bool has_kind(const trace *t, trace_kind kind) {
    for (int64_t i = 0; i < t->count; i++) {
        if (t->entries[i].kind == kind) return true;
    }
    return false;
}

static verdict verdict_on(const trace_comparison *c, int run, const char *name, trace_kind kind) {
    const trace_entry *got = trace_find(&c->traces[run], name);
    const trace_entry *wanted = trace_find(c->reference, name);
    if (!got || !wanted) {
        // llm.c's debug state has logits, but no other output.
        bool is_missing = wanted ? has_kind(&c->traces[run], kind)
                                 : got && kind != TRACE_OUTPUT && has_kind(c->reference, kind);
        return (verdict){is_missing, INFINITY, 0};
    }
    double error = distance(got, wanted);
    if (c->same_bits) {
        return (verdict){true, error == 0 && got->checksum != wanted->checksum ? 1e-99 : error, 0};
    }
    if (is_fp8(&c->runs[run]) && FP8_LIMITS[kind] > 0) {
        return (verdict){true, error, FP8_LIMITS[kind]};
    }
    double own = is_bf16(&c->runs[run]) ? wanted->bf16_limit : wanted->fp32_limit;
    limit of_kind = (c->tight ? TIGHT : USUAL)[kind];
    double common = is_bf16(&c->runs[run]) ? of_kind.bf16 : of_kind.fp32;
    return (verdict){true, error, own > 0 ? own : common};
}

const trace_entry *trace_first_departure(const trace_comparison *comparison, int run) {
    const trace *both[] = {&comparison->traces[run], comparison->reference};
    for (int side = 0; side < 2; side++) {
        for (int64_t i = 0; i < both[side]->count; i++) {
            const trace_entry *entry = &both[side]->entries[i];
            if (departs(verdict_on(comparison, run, entry->name, entry->kind))) return entry;
        }
    }
    return NULL;
}

typedef struct row_name {
    char text[TRACE_NAME_BYTES];
} row_name;

// Layers and steps share a row, as "gradient.block.*.qkv.weight".
static row_name row_of(const trace_comparison *c, const trace_entry *entry) {
    row_name row = {{0}};
    char *to = row.text;
    for (const char *from = entry->name; *from; from++) {
        if (c->verbose || !isdigit((unsigned char)*from)) {
            *to++ = *from;
        } else if (!isdigit((unsigned char)from[1])) {
            *to++ = '*';
        }
    }
    return row;
}

static bool is_worse(verdict a, verdict b) {
    if (!a.measured || !b.measured) return a.measured;
    if (departs(a) != departs(b)) return departs(a);
    return isnan(a.error) || a.error * b.limit > b.error * a.limit;
}

// The row that starts at the first run's entry `first`, unless an earlier entry started it.
static void print_row(const trace_comparison *c, int64_t first) {
    const trace *t = c->traces;
    row_name row = row_of(c, &t->entries[first]);
    verdict worst[TRACE_MAX_RUNS] = {{0}};
    for (int64_t i = 0; i < t->count; i++) {
        if (strcmp(row_of(c, &t->entries[i]).text, row.text) != 0) continue;
        if (i < first) return;
        for (int run = 0; run < c->count; run++) {
            verdict v = verdict_on(c, run, t->entries[i].name, t->entries[i].kind);
            if (is_worse(v, worst[run])) worst[run] = v;
        }
    }
    if (!worst[0].measured) return;
    printf("  %-42s", row.text);
    for (int run = 0; run < c->count; run++) {
        verdict v = worst[run];
        if (v.measured) printf("  %7.1e %c %7.1e", v.error, departs(v) ? '>' : '/', v.limit);
    }
    printf("\n");
}

static void print_losses(const char *label, const trace *t) {
    printf("  %-14s losses", label);
    for (int64_t step = 1;; step++) {
        char name[32];
        snprintf(name, sizeof name, "loss.step.%d", (int)step);
        const trace_entry *entry = trace_find(t, name);
        if (!entry) break;
        printf(" %.6f", entry->fold[0] * t->signs[0]);
    }
    printf("\n");
}

static void print_table(const trace_comparison *c) {
    printf("\n%s\n  %-42s", c->title, c->verbose ? "error / limit" : "worst error / limit");
    for (int run = 0; run < c->count; run++) printf("  %17s", c->runs[run].label);
    printf("\n");
    for (int64_t i = 0; i < c->traces->count; i++) print_row(c, i);
    print_losses("reference", c->reference);
    for (int run = 0; run < c->count; run++) print_losses(c->runs[run].label, &c->traces[run]);
}

static bool all_pass(const trace_comparison *c) {
    for (int run = 0; run < c->count; run++) {
        if (trace_first_departure(c, run)) return false;
    }
    return true;
}

int trace_report(const trace_comparison *c) {
    if (!c->brief || c->verbose || !all_pass(c)) print_table(c);
    int failures = 0;
    for (int run = 0; run < c->count; run++) {
        const trace_entry *entry = trace_first_departure(c, run);
        printf("%s %s, %s", entry ? "FAIL" : "ok", c->title, c->runs[run].label);
        if (entry) {
            verdict v = verdict_on(c, run, entry->name, entry->kind);
            printf(": the first to depart is %s, by %.2e against a limit of %.2e", entry->name,
                   v.error, v.limit);
            failures++;
        }
        printf("\n");
    }
    fflush(stdout);
    return failures;
}
