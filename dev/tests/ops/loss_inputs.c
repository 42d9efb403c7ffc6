// The tensors of a loss case.
#include "dev/tests/ops/loss.h"

enum { PLANTED_CLASSES = 16, PLANTED_WEIGHT = 4 };

static void split_vocabulary(op_suite *suite, loss_case *c) {
    int64_t classes = c->spec->vocabulary;
    c->ranks = c->spec->ranks ? c->spec->ranks : 1;
    for (int rank = 1; rank < c->ranks; rank++) {
        int64_t least = c->bounds[rank - 1] + 1, most = classes - (c->ranks - rank);
        int64_t bound = classes * rank / c->ranks;
        if (c->spec->uneven) bound = rank == 2 ? least : op_between(&suite->now.dice, least, bound);
        c->bounds[rank] = llmc_min(llmc_max(bound, least), most);
    }
    c->bounds[c->ranks] = classes;
}

static double logit_deviation(const loss_spec *spec) {
    return spec->logit_deviation ? spec->logit_deviation : 1.5;
}

static bool is_planted(const loss_spec *spec, int64_t row) {
    return spec->planted_every && row % spec->planted_every == 0;
}

// A planted row's label is one of a few classes, each of which owns a feature of x.
static int64_t planted_features(const loss_spec *spec) {
    return llmc_min(llmc_min(PLANTED_CLASSES, spec->vocabulary),
                    spec->width ? spec->width / 2 : INT64_MAX);
}

static int64_t planted_feature(const loss_spec *spec, int64_t row) {
    return row / spec->planted_every % planted_features(spec);
}

static int64_t planted_class(const loss_spec *spec, int64_t feature) {
    return (feature + 1) * spec->vocabulary / planted_features(spec) - 1;
}

static double planted_logit(const loss_spec *spec) {
    double others = log((double)spec->vocabulary) + pow(logit_deviation(spec), 2) / 2;
    return others - (spec->label_loss > 30 ? spec->label_loss : log(expm1(spec->label_loss)));
}

static bool is_ignored(op_suite *suite, const loss_spec *spec, int64_t row) {
    double place = ((double)row + 0.5) / (double)spec->rows;
    if (spec->ignoring == IGNORE_FIRST_ROWS) return place < spec->ignored;
    if (spec->ignoring == IGNORE_AT_RANDOM) return op_chance(&suite->now.dice, spec->ignored);
    return op_chance(&suite->now.dice, pow(place, 1 / spec->ignored - 1));
}

// The first rows take the classes at the edges of the shards, from the last one down.
static int64_t draw_label(op_suite *suite, const loss_case *c, int64_t row) {
    const loss_spec *spec = c->spec;
    if (is_planted(spec, row)) return planted_class(spec, planted_feature(spec, row));
    if (row < 2 * (int64_t)c->ranks) {
        return row % 2 ? c->bounds[c->ranks - 1 - row / 2] : c->bounds[c->ranks - row / 2] - 1;
    }
    bool common = spec->peaked && row % 256 != 100;
    return op_between(&suite->now.dice, 0, common ? 3 : spec->vocabulary - 1);
}

static void make_labels(op_suite *suite, loss_case *c) {
    const loss_spec *spec = c->spec;
    int64_t length = spec->sequence_length ? spec->sequence_length : spec->rows;
    int64_t ignore_index = spec->own_ignore_index ? OWN_IGNORE_INDEX : LLMC_IGNORE_INDEX;
    int64_t *labels = op_allocate(suite, spec->rows, sizeof *labels);
    c->classes = op_allocate(suite, spec->rows, sizeof *c->classes);
    for (int64_t row = 0; row < spec->rows; row++) {
        c->classes[row] = spec->soft_labels ? LOSS_SOFT_LABEL : LOSS_IGNORED;
        if (row % length < spec->shift) labels[row] = INT64_MAX; // never a row's label
        if (spec->soft_labels || row % length + spec->shift >= length) continue;
        int64_t label = is_ignored(suite, spec, row) ? ignore_index : draw_label(suite, c, row);
        if (label != ignore_index) c->classes[row] = label;
        labels[row + spec->shift] = label == ignore_index ? label : label + spec->lead_classes;
    }
    if (spec->bad_label) {
        labels[spec->rows / 2] = spec->bad_label;
        c->classes[spec->rows / 2] = LOSS_BAD_LABEL;
    }
    for (int64_t row = 0; row < spec->rows; row++) c->counted += c->classes[row] != LOSS_IGNORED;
    if (spec->soft_labels) return;
    c->labels = op_bytes(suite, "labels", labels, (size_t)spec->rows * sizeof *labels);
    c->labels->layout.strides[0] = sizeof *labels;
    op_extend(suite, c->labels, spec->lead_rows, 0, 0);
}

static void transform(op_suite *suite, op_tensor *tensor, double (*function)(double),
                      double factor) {
    for (int64_t i = 0; i < tensor->rows * tensor->columns; i++) {
        tensor->values[i] = factor * function(tensor->values[i]);
    }
    op_store(suite, tensor);
}

static void make_upstreams(op_suite *suite, loss_case *c) {
    static const char *const NAMES[] = {"dloss", "dlog_probability", "dentropy", "dlog_sum_exp"};
    const loss_spec *spec = c->spec;
    for (int i = 0; i < LOSS_UPSTREAMS; i++) {
        bool constant = i == LOSS && spec->loss_scale != 0;
        if (!constant && !(spec->upstreams & BIT(i))) continue;
        bool single = constant || spec->upstream_gap < 0 ||
                      (i == LOSS && spec->reduction != LLMC_REDUCTION_NONE);
        op_layout layout =
            op_matrix(single ? 1 : spec->rows, 1, single ? 0 : spec->upstream_gap, 0);
        op_tensor *upstream =
            op_randomize(suite, op_place(suite, NAMES[i], LLMC_F32, layout), 0, 1);
        upstream->values[0] = constant ? spec->loss_scale : single ? -0.7 + 0.4 * i : 0;
        op_store(suite, upstream);
        c->upstreams[i] = op_extend(suite, upstream, single ? 0 : spec->lead_rows, 0, 0);
    }
}

static op_tensor *place_rows(op_suite *suite, const loss_spec *spec, const char *name,
                             llmc_dtype dtype, int64_t rows, int64_t gaps) {
    int64_t columns = spec->width ? spec->width : spec->vocabulary;
    return op_place(suite, name, dtype, op_matrix(rows, columns, gaps * spec->gap, spec->offset));
}

static bool is_masked(int64_t column) { return column < 1000 || column % 3 == 0; }

static void make_stored_logits(op_suite *suite, loss_case *c) {
    const loss_spec *spec = c->spec;
    int64_t classes = spec->vocabulary;
    c->x = place_rows(suite, spec, "logits", suite->now.dtype, spec->rows, 1);
    op_randomize(suite, c->x, spec->logit_mean, spec->probabilities ? 0.3 : logit_deviation(spec));
    op_extend(suite, c->x, spec->lead_rows, 0, 1);
    if (spec->probabilities) transform(suite, c->x, exp, 0.95 / (double)classes);
    if (spec->ties) transform(suite, c->x, round, 1);
    for (int64_t row = 0; row < spec->rows; row++) {
        double *logits = c->x->values + row * classes;
        for (int64_t j = 0; spec->infinite && j < classes; j++) {
            if (is_masked(j) && j != c->classes[row]) logits[j] = -INFINITY;
        }
        if (is_planted(spec, row) && c->classes[row] >= 0) {
            logits[c->classes[row]] = planted_logit(spec);
        }
    }
    op_store(suite, c->x);
    if (spec->soft_labels) {
        c->soft_labels = place_rows(suite, spec, "soft_labels", LLMC_F32, spec->rows, 3);
        transform(suite, op_randomize(suite, c->soft_labels, 0, 1), exp, 0.6 / (double)classes);
    }
    if (spec->no_dx) return;
    c->dx[0] =
        spec->in_place ? c->x : place_rows(suite, spec, "dlogits", c->x->dtype, spec->rows, 2);
    c->dx[0]->name = "dlogits";
}

static void set_column(op_tensor *tensor, int64_t column, double value) {
    for (int64_t row = 0; row < tensor->rows; row++) {
        tensor->values[row * tensor->columns + column] = value;
    }
}

static void plant_label_logits(const loss_case *c) {
    const loss_spec *spec = c->spec;
    for (int64_t feature = 0; feature < planted_features(spec); feature++) {
        set_column(c->x, feature, 0);
        set_column(c->weight, feature, 0);
        double *weights = c->weight->values + planted_class(spec, feature) * spec->width;
        memset(weights, 0, (size_t)spec->width * sizeof *weights);
        weights[feature] = PLANTED_WEIGHT;
    }
    for (int64_t row = 0; row < spec->rows; row += spec->planted_every) {
        c->x->values[row * spec->width + planted_feature(spec, row)] =
            planted_logit(spec) / PLANTED_WEIGHT;
    }
}

// The last feature gives each class a prior: the same for all, or falling away from two peaks.
static void plant_prior(const loss_case *c) {
    const loss_spec *spec = c->spec;
    int64_t last = spec->width - 1;
    set_column(c->x, last, spec->peaked ? -12 : spec->logit_mean);
    for (int64_t j = 0; j < spec->vocabulary; j++) {
        double from_peak = spec->peaked ? (double)(j % (spec->vocabulary / 2)) : 0;
        c->weight->values[j * spec->width + last] = spec->peaked ? log1p(from_peak) / 4 : 1;
    }
}

// The labels keep their biases.
static void mask_classes(op_suite *suite, const loss_case *c) {
    bool *is_label = op_allocate(suite, c->spec->vocabulary, sizeof *is_label);
    for (int64_t row = 0; row < c->spec->rows; row++) {
        if (c->classes[row] >= 0) is_label[c->classes[row]] = true;
    }
    for (int64_t j = 0; j < c->spec->vocabulary; j++) {
        if (is_masked(j) && !is_label[j]) c->bias->values[j] = -INFINITY;
    }
    op_store(suite, c->bias);
}

static void make_projection(op_suite *suite, loss_case *c) {
    const loss_spec *spec = c->spec;
    llmc_dtype dtype = suite->now.dtype;
    double deviation = logit_deviation(spec) / sqrt((double)spec->width);
    c->x = op_randomize(suite, place_rows(suite, spec, "x", dtype, spec->rows, 1), spec->x_mean, 1);
    c->weight = place_rows(suite, spec, "weight", dtype, spec->vocabulary, 2);
    op_randomize(suite, c->weight, 0, deviation);
    if (spec->planted_every) plant_label_logits(c);
    if (spec->peaked || spec->logit_mean != 0) plant_prior(c);
    op_store(suite, c->x);
    op_store(suite, c->weight);
    if (spec->bias_deviation) {
        c->bias = op_input(suite, "bias", dtype, 1, spec->vocabulary, spec->bias_deviation);
        if (spec->infinite) mask_classes(suite, c);
    }
    // Leading rows add nothing to dweight: their upstream is 0, or else they are. Leading classes
    // have logits far below 0, given a positive x_mean.
    op_extend(suite, c->x, spec->lead_rows, 0, spec->reduction == LLMC_REDUCTION_NONE);
    op_extend(suite, c->weight, spec->lead_classes, -1, 0.1f);
}

static void make_gradients(op_suite *suite, loss_case *c) {
    const loss_spec *spec = c->spec;
    llmc_dtype dtype = suite->now.dtype;
    for (int rank = 0; !spec->no_dx && rank < c->ranks; rank++) {
        c->dx[rank] =
            place_rows(suite, spec, "dx", spec->narrow_dx ? dtype : LLMC_F32, spec->rows, 3);
        op_extend(suite, c->dx[rank], spec->lead_rows, 0, 0);
    }
    if (spec->no_dweight) return;
    c->dweight = place_rows(suite, spec, "dweight", spec->narrow_dweight ? dtype : LLMC_F32,
                            spec->vocabulary, 4);
    op_extend(suite, c->dweight, spec->lead_classes, 0, 0);
    if (c->bias) c->dbias = op_output(suite, "dbias", LLMC_F32, spec->vocabulary, 1);
    if (!spec->accumulate) return;
    double deviation = 1 / sqrt((double)(spec->vocabulary * spec->rows));
    op_randomize(suite, c->dweight, 0, deviation);
    if (c->dbias) op_randomize(suite, c->dbias, 0, deviation);
}

static void make_outputs(op_suite *suite, loss_case *c, int rank) {
    static const char *const NAMES[] = {"loss",        "log_probability", "entropy",
                                        "log_sum_exp", "predicted",       "accuracy"};
    const loss_spec *spec = c->spec;
    for (int i = 0; i < LOSS_OUTPUTS; i++) {
        if (!((spec->outputs ? spec->outputs : BIT(LOSS)) & BIT(i))) continue;
        bool reduced = i == ACCURACY || (i == LOSS && spec->reduction != LLMC_REDUCTION_NONE);
        int64_t count = reduced ? llmc_max(spec->calls, 1) : spec->rows;
        op_tensor *output = op_output(suite, NAMES[i], LLMC_F32, count, i == PREDICTED ? 2 : 1);
        // The usual poison would read as -1, an ignored row's class.
        if (i == PREDICTED) memset(suite->image + output->start, 0x55, output->end - output->start);
        c->outputs[rank][i] = op_extend(suite, output, reduced ? 0 : spec->lead_rows, 0, 0);
    }
    if (!spec->saved) return;
    c->saved[rank] = op_bytes(suite, "saved", NULL, (size_t)spec->rows * LLMC_SAVED_ROW_BYTES);
}

void op_make_loss_tensors(op_suite *suite, loss_case *c) {
    const loss_spec *spec = c->spec;
    split_vocabulary(suite, c);
    make_labels(suite, c);
    make_upstreams(suite, c);
    if (spec->class_weights) {
        c->class_weights = op_input(suite, "class_weights", LLMC_F32, 1, spec->vocabulary, 0.4);
        if (spec->vocabulary > 2) c->class_weights->values[0] = -INFINITY; // a weight of 0
        transform(suite, c->class_weights, exp, 1);
    }
    if (spec->token_weights) {
        c->token_weights =
            op_input(suite, "token_weights", LLMC_F32, 1, spec->rows, spec->token_weights);
        c->token_weights->values[1] = 0;
        op_store(suite, c->token_weights);
    }
    if (spec->width) {
        make_projection(suite, c);
        make_gradients(suite, c);
    } else {
        make_stored_logits(suite, c);
    }
    for (int rank = 0; rank < c->ranks; rank++) make_outputs(suite, c, rank);
}
