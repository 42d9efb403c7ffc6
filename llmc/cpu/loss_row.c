// One row's logits to its statistics, and to its gradient. Symbols are those of llmc/loss_row.h.
#include "llmc/cpu/loss.h"

enum { SEGMENT = 1024 };

// A part of a row, small enough for the stack.
typedef struct row_segment {
    _Alignas(64) float values[SEGMENT];
    int64_t row, first, count; // `first` is among this rank's columns
    int64_t label;             // its place in the segment; -1 if it lies elsewhere
} row_segment;

static void read_segment(const llmc_loss_run *run, llmc_row_logits logits, int64_t offset,
                         row_segment *segment) {
    segment->row = run->rows[logits.slot];
    segment->first = logits.first + offset;
    segment->count = llmc_min(SEGMENT, logits.count - offset);
    int64_t label = llmc_label_of(run, segment->row) - run->range.first - segment->first;
    segment->label = label >= 0 && label < segment->count ? label : -1;
    llmc_widen(run->kernels, llmc_element(logits.values, logits.dtype, offset), logits.dtype,
               segment->count, segment->values);
}

// From z to u. Says whether there is a softcap, whose derivatives go to `slopes` unless it is NULL.
static bool transform(const llmc_loss_run *run, row_segment *segment, float *slopes) {
    const llmc_loss *loss = run->loss;
    bool capped = loss->softcap != 0;
    if (capped) run->kernels->softcap(segment->values, segment->count, loss->softcap, slopes);
    llmc_scale(segment->values, segment->count, 1 / loss->temperature);
    return capped;
}

// Fills in t, or returns false when it is all zeros.
static bool find_targets(const llmc_loss_run *run, const row_segment *segment, float *targets) {
    const llmc_loss *loss = run->loss;
    if (loss->label_smoothing == 0 && !run->soft_labels) return false;
    float uniform = loss->label_smoothing / (float)run->range.classes;
    for (int64_t j = 0; j < segment->count; j++) targets[j] = uniform;
    if (run->soft_labels) {
        const float *soft =
            run->soft_labels + segment->row * run->soft_labels_stride + segment->first;
        float kept = 1 - loss->label_smoothing;
        for (int64_t j = 0; j < segment->count; j++) targets[j] += kept * soft[j];
    }
    if (loss->class_weights) {
        const float *weights = loss->class_weights + run->range.first + segment->first;
        for (int64_t j = 0; j < segment->count; j++) targets[j] *= weights[j];
    }
    return true;
}

// Before the softcap, which would make ties of large logits.
static void find_best(const llmc_loss_run *run, const row_segment *segment,
                      llmc_row_statistics *statistics) {
    float best = run->kernels->maximum(segment->values, segment->count);
    if (best <= statistics->best_logit && statistics->best_class != INT32_MAX) return;
    int64_t j = 0;
    while (j + 1 < segment->count && segment->values[j] != best) j++;
    statistics->best_logit = best;
    statistics->best_class = (int32_t)(run->range.first + segment->first + j);
}

static llmc_row_statistics summarize(const llmc_loss_run *run, row_segment *segment) {
    const llmc_cpu_kernels *kernels = run->kernels;
    llmc_row_statistics part = llmc_row_empty();
    float *u = segment->values, targets[SEGMENT];
    transform(run, segment, NULL);
    for (int64_t j = 0; run->probabilities && j < segment->count; j++) u[j] = logf(u[j]);
    if (find_targets(run, segment, targets)) {
        part.target_dot = kernels->weighted_sum(targets, u, segment->count);
        part.target_mass = kernels->sum(targets, segment->count);
    }
    if (segment->label >= 0) part.label_logit = u[segment->label], u[segment->label] = -INFINITY;
    if (run->probabilities) return part;
    part.reference = kernels->maximum(u, segment->count);
    part.others = kernels->exponentiate(u, segment->count, part.reference, &part.moment);
    return part;
}

void llmc_loss_gather(const llmc_loss_run *run, llmc_row_logits logits) {
    const llmc_loss *loss = run->loss;
    llmc_row_statistics statistics = run->statistics[run->rows[logits.slot]];
    for (int64_t offset = 0; offset < logits.count; offset += SEGMENT) {
        row_segment segment;
        read_segment(run, logits, offset, &segment);
        if (loss->predicted || loss->accuracy || loss->saved) find_best(run, &segment, &statistics);
        statistics = llmc_row_merge(statistics, summarize(run, &segment));
    }
    run->statistics[run->rows[logits.slot]] = statistics;
}

// From z to its gradient.
static void differentiate_logits(const llmc_loss_run *run, const llmc_row_gradient *gradient,
                                 row_segment *segment) {
    float *values = segment->values, slopes[SEGMENT], targets[SEGMENT];
    bool capped = transform(run, segment, slopes);
    run->kernels->softmax_gradient(values, segment->count, gradient);
    if (segment->label >= 0) values[segment->label] = gradient->label;
    if (find_targets(run, segment, targets)) {
        for (int64_t j = 0; j < segment->count; j++) values[j] -= gradient->target * targets[j];
    }
    llmc_scale(values, segment->count, 1 / run->loss->temperature);
    if (!capped) return;
    for (int64_t j = 0; j < segment->count; j++) values[j] *= slopes[j];
}

// From p to its gradient. A class with no target has none, even where p is 0.
static void differentiate_probabilities(const llmc_loss_run *run, const llmc_row_gradient *gradient,
                                        row_segment *segment) {
    float targets[SEGMENT];
    bool has_targets = find_targets(run, segment, targets);
    for (int64_t j = 0; j < segment->count; j++) {
        float du = j == segment->label ? gradient->label : 0;
        if (has_targets) du -= gradient->target * targets[j];
        segment->values[j] = du == 0 ? 0 : du / segment->values[j];
    }
}

void llmc_loss_gradient(const llmc_loss_run *run, llmc_row_logits logits, void *gradient) {
    llmc_row_gradient coefficients = llmc_result_of(run, run->rows[logits.slot]).gradient;
    for (int64_t offset = 0; offset < logits.count; offset += SEGMENT) {
        row_segment segment;
        read_segment(run, logits, offset, &segment);
        if (run->probabilities) {
            differentiate_probabilities(run, &coefficients, &segment);
        } else {
            differentiate_logits(run, &coefficients, &segment);
        }
        llmc_narrow(segment.values, segment.count, llmc_element(gradient, logits.dtype, offset),
                    logits.dtype);
    }
}
