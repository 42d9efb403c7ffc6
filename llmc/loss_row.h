// The arithmetic of one row's loss, shared by every back end and path. Symbols are ops.h's.
//
// Columns are reduced to statistics, statistics merge in any grouping (tiles, threads, ranks),
// and the merged statistics give the row's outputs and the coefficients of its gradient.
// Functions here take an llmc_loss with its defaults filled in.
#ifndef LLMC_LOSS_ROW_H
#define LLMC_LOSS_ROW_H

#include <math.h>

#include "llmc/base/common.h"
#include "llmc/ops.h"

// What llmc_row_label gives in place of a class.
enum { LLMC_ROW_IGNORED = -1, LLMC_ROW_BAD_LABEL = -2, LLMC_ROW_SOFT = -3 };

LLMC_INLINE int64_t llmc_row_label(const llmc_loss *loss, int64_t row, int64_t classes) {
    if (!loss->labels) return LLMC_ROW_SOFT;
    if (loss->shift && row % loss->sequence_length + loss->shift >= loss->sequence_length) {
        return LLMC_ROW_IGNORED;
    }
    int64_t label = loss->labels[row + loss->shift];
    if (label == loss->ignore_index) return LLMC_ROW_IGNORED;
    return label >= 0 && label < classes ? label : (int64_t)LLMC_ROW_BAD_LABEL;
}

// The label's column stays out of the sums, so that 1 - p[y] is never found by subtraction.
// t[j] = w[j] * (e / V + (1 - e) * soft_label[j]) is the part of the target on every column.
typedef struct llmc_row_statistics {
    float reference;   // what the sums are relative to, usually their largest u; -inf if empty
    float others;      // sum over j != y of exp(u[j] - reference)
    float moment;      // likewise of exp(u[j] - reference) * (u[j] - reference), for the entropy
    float label_logit; // u[y], or 0 where these columns lack it
    float target_dot;  // sum of t[j] * u[j]
    float target_mass; // sum of t[j]
    float best_logit;
    int32_t best_class;
} llmc_row_statistics;

LLMC_INLINE llmc_row_statistics llmc_row_empty(void) {
    llmc_row_statistics empty = {-INFINITY, 0, 0, 0, 0, 0, -INFINITY, INT32_MAX};
    return empty;
}

// Restates the sums relative to a reference that is no smaller.
LLMC_INLINE void llmc_row_rebase(llmc_row_statistics *row, float reference) {
    if (row->reference == reference) return;
    float gap = row->reference - reference, factor = expf(gap);
    row->moment = factor == 0 ? 0 : factor * (row->moment + row->others * gap);
    row->others *= factor;
    row->reference = reference;
}

LLMC_INLINE llmc_row_statistics llmc_row_merge(llmc_row_statistics a, llmc_row_statistics b) {
    float reference = fmaxf(a.reference, b.reference);
    llmc_row_rebase(&a, reference);
    llmc_row_rebase(&b, reference);
    a.others += b.others;
    a.moment += b.moment;
    a.label_logit += b.label_logit;
    a.target_dot += b.target_dot;
    a.target_mass += b.target_mass;
    if (b.best_logit > a.best_logit ||
        (b.best_logit == a.best_logit && b.best_class < a.best_class)) {
        a.best_logit = b.best_logit;
        a.best_class = b.best_class;
    }
    return a;
}

// What the reduction multiplies a row's two terms by: 1, or one over the mean's denominators.
typedef struct llmc_row_shares {
    float cross_entropy, z_loss;
} llmc_row_shares;

LLMC_INLINE llmc_row_shares llmc_shares_of(const llmc_loss *loss, double counted_rows,
                                           double label_weight_sum) {
    llmc_row_shares shares = {1, 1};
    if (loss->reduction != LLMC_REDUCTION_MEAN) return shares;
    if (loss->denominator > 0) counted_rows = label_weight_sum = loss->denominator;
    shares.cross_entropy = label_weight_sum != 0 ? (float)(1 / label_weight_sum) : 0;
    shares.z_loss = counted_rows > 0 ? (float)(1 / counted_rows) : 0;
    return shares;
}

// With log p[j] = (u[j] - peak) - log_sum, the gradient of u is
//     p[j] * (softmax - entropy * log p[j]) - target * t[j]   for j != y,
//     label - target * t[y]                                   for the label.
// For stored probabilities, where u = log p and L is constant, `softmax` is 0.
typedef struct llmc_row_gradient {
    float peak, log_sum;
    float softmax, entropy, target, label;
} llmc_row_gradient;

typedef struct llmc_row_result {
    float loss; // times the reduction's shares: a reduced loss is the sum of these
    float log_probability, entropy, log_sum_exp;
    llmc_row_gradient gradient;
} llmc_row_result;

LLMC_INLINE float llmc_upstream_at(llmc_upstream upstream, int64_t row) {
    return upstream.values ? upstream.values[row * upstream.stride] : 0;
}

LLMC_INLINE float llmc_loss_upstream_at(const llmc_loss *loss, int64_t row) {
    bool any = loss->loss_upstream.values || loss->log_probability_upstream.values ||
               loss->entropy_upstream.values || loss->log_sum_exp_upstream.values;
    return any ? llmc_upstream_at(loss->loss_upstream, row) : 1;
}

// A weight belongs to its label, so it is shifted with it. Not for an ignored row.
LLMC_INLINE float llmc_token_weight_at(const llmc_loss *loss, int64_t row) {
    return loss->token_weights ? loss->token_weights[row + loss->shift] : 1;
}

// `label` is a class or LLMC_ROW_SOFT.
LLMC_INLINE llmc_row_result llmc_row_finish(const llmc_loss *loss, int64_t row, int64_t label,
                                            llmc_row_statistics statistics, llmc_row_shares shares,
                                            bool probabilities) {
    float label_logit = label >= 0 ? statistics.label_logit : -INFINITY;
    float peak = 0, log_sum = 0, label_p = 0, others_p = 1, entropy = 0;
    if (!probabilities) {
        peak = fmaxf(statistics.reference, label_logit);
        llmc_row_rebase(&statistics, peak);
        float label_term = expf(label_logit - peak), sum = statistics.others + label_term;
        log_sum = label_term == 1 ? log1pf(statistics.others) : logf(sum);
        label_p = label_term / sum;
        others_p = statistics.others / sum;
        entropy = log_sum - statistics.moment / sum;
        if (label_p > 0) entropy -= label_p * (label_logit - peak);
    }

    llmc_row_result result;
    result.log_sum_exp = peak + log_sum;
    result.log_probability = label >= 0 ? (label_logit - peak) - log_sum : 0;
    result.entropy = entropy;

    float label_weight = 0;
    if (label >= 0) {
        label_weight = 1 - loss->label_smoothing;
        if (loss->class_weights) label_weight *= loss->class_weights[label];
    }
    float cross_entropy = label_weight != 0 ? -label_weight * result.log_probability : 0;
    if (statistics.target_mass != 0) {
        cross_entropy += (statistics.target_mass * peak - statistics.target_dot) +
                         statistics.target_mass * log_sum;
    }
    float z_slope = shares.z_loss * loss->z_loss * result.log_sum_exp;
    float unweighted = shares.cross_entropy * cross_entropy + z_slope * result.log_sum_exp;
    float token_weight = llmc_token_weight_at(loss, row);
    if (loss->token_scaling) token_weight *= expf(result.log_probability);
    result.loss = token_weight != 0 ? token_weight * unweighted : 0; // 0, even for an infinite loss

    // `hard` multiplies p - onehot, and `spread` p alone.
    float upstream = token_weight * llmc_loss_upstream_at(loss, row);
    llmc_row_gradient *gradient = &result.gradient;
    gradient->peak = peak;
    gradient->log_sum = log_sum;
    gradient->target = upstream * shares.cross_entropy;
    gradient->entropy = llmc_upstream_at(loss->entropy_upstream, row);
    float hard =
        gradient->target * label_weight - llmc_upstream_at(loss->log_probability_upstream, row);
    float spread = gradient->target * statistics.target_mass + 2 * upstream * z_slope +
                   llmc_upstream_at(loss->log_sum_exp_upstream, row) - gradient->entropy * entropy;
    gradient->softmax = probabilities ? 0 : hard + spread;
    gradient->label = -hard * others_p;
    if (label_p > 0) {
        gradient->label += label_p * (spread - gradient->entropy * result.log_probability);
    }
    return result;
}

// The most rows that can be counted.
static inline int64_t llmc_counted_bound(const llmc_linear_logits *logits, const llmc_loss *loss) {
    int64_t bound = logits->counted_rows_bound;
    return bound > 0 && bound < loss->rows ? bound : loss->rows;
}

// The columns that this rank holds, within all classes.
typedef struct llmc_class_range {
    int64_t first, classes;
    int64_t widest; // the most columns on any rank: chunks are sized by it, so that ranks agree
    int32_t ranks;
} llmc_class_range;

static inline llmc_class_range llmc_class_range_of(const llmc_loss *loss, int64_t vocabulary) {
    llmc_class_range range = {0, vocabulary, vocabulary, 1};
    const llmc_vocabulary_shards *shards = loss->shards;
    if (!shards) return range;
    range.first = shards->bounds[shards->rank];
    range.classes = shards->bounds[shards->ranks];
    range.ranks = shards->ranks;
    for (int32_t rank = 0; rank < shards->ranks; rank++) {
        range.widest = llmc_max(range.widest, shards->bounds[rank + 1] - shards->bounds[rank]);
    }
    return range;
}

#endif
