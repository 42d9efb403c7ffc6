// The formulas of ops.h in float64, a row at a time.
#include "dev/tests/ops/loss.h"
#include "dev/tests/ops/reference.h"

typedef struct row_state {
    const loss_case *c;
    int64_t row, label;
    double temperature, share, z_share;
    double *u, *gradient, *term_squares;
    double log_sum_exp, entropy;
    double others;       // 1 - p[label]
    double target_mass;  // the sum of spread_target
    double label_weight; // of the hard label's term
} row_state;

static double class_weight(const loss_case *c, int64_t j) {
    return c->class_weights ? c->class_weights->values[j] : 1;
}

// The part of the weighted target that smoothing and soft labels put on class j.
static double spread_target(const row_state *r, int64_t j) {
    const loss_spec *spec = r->c->spec;
    double soft = spec->soft_labels ? r->c->soft_labels->values[r->row * spec->vocabulary + j] : 0;
    double smoothing = spec->label_smoothing;
    return class_weight(r->c, j) * (smoothing / (double)spec->vocabulary + (1 - smoothing) * soft);
}

static double upstream_of(const loss_case *c, int output, int64_t row) {
    const op_tensor *upstream = c->upstreams[output];
    if (upstream) return upstream->values[upstream->rows > 1 ? row : 0];
    return output == LOSS && !c->spec->upstreams;
}

// Turns z into u, and leaves du/dz in term_squares and p in gradient.
static void find_probabilities(row_state *r) {
    const loss_spec *spec = r->c->spec;
    double *u = r->u, *p = r->gradient, *slope = r->term_squares, peak = -INFINITY, sum = 0;
    for (int64_t j = 0; j < spec->vocabulary; j++) {
        double capped = spec->softcap ? tanh(u[j] / spec->softcap) : 0;
        slope[j] = spec->probabilities ? 1 / u[j] : (1 - capped * capped) / r->temperature;
        u[j] = spec->probabilities
                   ? log(u[j])
                   : (spec->softcap ? spec->softcap * capped : u[j]) / r->temperature;
        if (u[j] > peak) peak = u[j];
    }
    r->others = 1;
    if (spec->probabilities) return;
    double others = 0;
    for (int64_t j = 0; j < spec->vocabulary; j++) {
        sum += p[j] = exp(u[j] - peak);
        if (j != r->label) others += p[j];
    }
    r->others = others / sum;
    r->log_sum_exp = peak + log(sum);
    for (int64_t j = 0; j < spec->vocabulary; j++) {
        p[j] /= sum;
        if (p[j] > 0) r->entropy -= p[j] * (u[j] - r->log_sum_exp);
    }
}

// Token weights and token scaling are constants, so they join the row's shares.
static void weigh_token(row_state *r) {
    const loss_case *c = r->c;
    double weight = c->token_weights ? c->token_weights->values[r->row + c->spec->shift] : 1;
    if (c->spec->token_scaling) weight *= exp(r->u[r->label] - r->log_sum_exp);
    r->share *= weight;
    r->z_share *= weight;
}

static double find_loss(row_state *r) {
    const loss_spec *spec = r->c->spec;
    double loss = 0;
    if (r->label >= 0) {
        r->label_weight = (1.0 - spec->label_smoothing) * class_weight(r->c, r->label);
        loss = r->label_weight * (r->log_sum_exp - r->u[r->label]);
    }
    for (int64_t j = 0; (spec->label_smoothing || spec->soft_labels) && j < spec->vocabulary; j++) {
        double target = spread_target(r, j);
        r->target_mass += target;
        loss += target * (r->log_sum_exp - r->u[j]);
    }
    return r->share * loss + r->z_share * spec->z_loss * r->log_sum_exp * r->log_sum_exp;
}

static void find_gradient(const row_state *r) {
    const loss_spec *spec = r->c->spec;
    double upstream[LOSS_UPSTREAMS];
    for (int i = 0; i < LOSS_UPSTREAMS; i++) upstream[i] = upstream_of(r->c, i, r->row);
    double of_loss = upstream[LOSS] * r->share;
    double of_z_loss = upstream[LOSS] * r->z_share * 2 * spec->z_loss * r->log_sum_exp;
    for (int64_t j = 0; j < spec->vocabulary; j++) {
        double p = r->gradient[j], slope = r->term_squares[j];
        double miss = j == r->label ? -r->others : p; // p - onehot
        double surprise = p > 0 ? r->log_sum_exp - r->u[j] - r->entropy : 0;
        double terms[] = {of_loss * r->label_weight * miss,
                          of_loss * r->target_mass * p,
                          r->target_mass != 0 ? -of_loss * spread_target(r, j) : 0,
                          of_z_loss * p,
                          -upstream[LOG_PROBABILITY] * miss,
                          upstream[ENTROPY] * p * surprise,
                          upstream[LOG_SUM_EXP] * p};
        double sum = 0, squares = upstream[ENTROPY] * p * upstream[ENTROPY] * p;
        for (size_t i = 0; i < LLMC_COUNT(terms); i++) {
            sum += terms[i];
            squares += terms[i] * terms[i];
        }
        r->gradient[j] = sum * slope;
        if (spec->softcap && slope < 0.1 / r->temperature) slope = 0.1 / r->temperature;
        r->term_squares[j] = squares * slope * slope;
    }
}

static row_state reduction_of(const loss_case *c) {
    const loss_spec *spec = c->spec;
    row_state r = {c, .temperature = spec->temperature ? spec->temperature : 1, 1, 1};
    if (spec->reduction != LLMC_REDUCTION_MEAN) return r;
    double counted = (double)(c->counted + spec->lead_rows), weights = (double)spec->lead_rows;
    for (int64_t row = 0; row < spec->rows; row++) {
        int64_t label = c->classes[row];
        weights += label >= 0 ? class_weight(c, label) : label == LOSS_SOFT_LABEL;
    }
    if (spec->denominator) counted = weights = spec->denominator;
    r.share = weights > 0 ? 1 / weights : 0;
    r.z_share = counted > 0 ? 1 / counted : 0;
    return r;
}

loss_reference op_loss_reference(op_suite *suite, const loss_case *c) {
    const loss_spec *spec = c->spec;
    int64_t classes = spec->vocabulary, count = spec->rows * classes;
    const row_state common = reduction_of(c);
    loss_reference all = {.share = common.share};
    all.logits =
        spec->width ? op_project(suite, c->x, c->weight, c->bias) : op_initial(suite, c->x);
    all.gradient = op_doubles(suite, count);
    all.term_squares = op_doubles(suite, count);
    for (int i = 0; i < LOSS_UPSTREAMS; i++) all.outputs[i] = op_doubles(suite, spec->rows);

    double largest = 0;
#pragma omp parallel for schedule(dynamic) reduction(max                                           \
                                                     : largest) if (count > OP_PARALLEL_WORK / 4)
    for (int64_t row = 0; row < spec->rows; row++) {
        row_state r = common;
        r.row = row;
        r.label = c->classes[row];
        if (r.label == LOSS_BAD_LABEL) all.outputs[LOSS][row] = NAN;
        if (r.label == LOSS_BAD_LABEL || r.label == LOSS_IGNORED) continue;
        r.u = all.logits + row * classes;
        r.gradient = all.gradient + row * classes;
        r.term_squares = all.term_squares + row * classes;
        for (int64_t j = 0; j < classes; j++) {
            if (fabs(r.u[j]) > largest && isfinite(r.u[j])) largest = fabs(r.u[j]);
        }
        find_probabilities(&r);
        weigh_token(&r);
        all.outputs[LOSS][row] = find_loss(&r);
        all.outputs[LOG_PROBABILITY][row] = r.label >= 0 ? r.u[r.label] - r.log_sum_exp : 0;
        all.outputs[ENTROPY][row] = r.entropy;
        all.outputs[LOG_SUM_EXP][row] = r.log_sum_exp;
        find_gradient(&r);
    }
    all.largest_logit = largest / common.temperature;
    return all;
}
