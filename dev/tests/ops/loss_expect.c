// Compares a loss case's outputs and gradients with the reference.
#include "dev/tests/ops/fp8.h"
#include "dev/tests/ops/loss.h"
#include "dev/tests/ops/reference.h"

typedef struct judge {
    op_suite *suite;
    const loss_case *c;
    const loss_spec *spec;
    loss_reference wanted;
    double logit_error; // how far a logit may be off
} judge;

static double logit_error(const op_suite *suite, const loss_spec *spec, double largest) {
    double relative = spec->width ? op_summing(suite, spec->width) / 3 : 2e-7;
    if (spec->width && spec->mode == LLMC_HEAD_FULL) relative += op_rounding(suite->now.dtype) / 2;
    return 2e-6 + relative * largest;
}

// Marks the rows that get no output and no gradient.
static const bool *zero_rows(const judge *j, int64_t columns, bool with_bad_labels) {
    bool *zeros = op_allocate(j->suite, j->spec->rows * columns, sizeof *zeros);
    for (int64_t row = 0; row < j->spec->rows; row++) {
        int64_t label = j->c->classes[row];
        if (label == LOSS_IGNORED || (with_bad_labels && label == LOSS_BAD_LABEL)) {
            memset(zeros + row * columns, true, (size_t)columns);
        }
    }
    return zeros;
}

static double total_of(const double *values, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < count; i++) total += values[i];
    return total;
}

static void expect_scalar(const judge *j, const op_tensor *output, double wanted,
                          op_limits limits) {
    double *got = op_fetch(j->suite, output);
    got[0] = total_of(got, output->rows);
    op_tensor shape = {.name = output->name, .rows = 1, .columns = 1};
    op_compare(j->suite, &shape, got, &wanted, limits);
}

static void expect_row_outputs(const judge *j, op_tensor *const *outputs) {
    op_limits limits = {j->logit_error, .floor = 1, .zeros = zero_rows(j, 1, false)};
    for (int i = 0; i < LOSS_UPSTREAMS; i++) {
        if (i != LOSS || j->spec->reduction == LLMC_REDUCTION_NONE) {
            op_expect(j->suite, outputs[i], j->wanted.outputs[i], limits);
        }
    }
    if (!outputs[LOSS] || j->suite->now.stopped) return;
    const double *losses = op_fetch(j->suite, outputs[LOSS]);
    for (int64_t i = 0; !j->spec->token_weights && i < outputs[LOSS]->rows; i++) {
        if (losses[i] >= -1e-5 * j->spec->label_smoothing || isnan(losses[i])) continue;
        op_fail(j->suite, "loss[%lld] is negative: %g", (long long)i, losses[i]);
        break;
    }
    if (j->spec->reduction == LLMC_REDUCTION_NONE || j->spec->lead_rows) return;
    expect_scalar(j, outputs[LOSS], total_of(j->wanted.outputs[LOSS], j->spec->rows),
                  (op_limits){j->logit_error, .floor = j->wanted.share * (double)j->c->counted});
}

static int64_t first_largest(const double *values, int64_t count, int64_t except) {
    int64_t best = -1;
    for (int64_t i = 0; i < count; i++) {
        if (i != except && (best < 0 || values[i] > values[best])) best = i;
    }
    return best;
}

// Logits that differ by less than their error may come in either order; equal stored ones may not.
static bool too_close(const judge *j, double a, double b) {
    return (a != b || j->spec->width) && fabs(a - b) <= 8 * j->logit_error;
}

static void expect_predictions(const judge *j, op_tensor *const *outputs) {
    int64_t rows = j->spec->rows, classes = j->spec->vocabulary, certain = 0, possible = 0;
    double *got = op_doubles(j->suite, rows), *wanted = op_doubles(j->suite, rows);
#pragma omp parallel for reduction(+ : certain, possible) if (rows * classes > OP_PARALLEL_WORK)
    for (int64_t row = 0; row < rows; row++) {
        const double *u = j->wanted.logits + row * classes;
        int64_t label = j->c->classes[row], predicted = -1;
        int64_t best = label == LOSS_IGNORED ? -1 : first_largest(u, classes, -1);
        if (outputs[PREDICTED]) {
            memcpy(&predicted, j->suite->image + op_row_start(outputs[PREDICTED], row),
                   sizeof predicted);
        }
        bool valid = best >= 0 && predicted >= 0 && predicted < classes;
        got[row] = (double)predicted;
        wanted[row] = (double)(valid && too_close(j, u[predicted], u[best]) ? predicted : best);
        if (label < 0) continue;
        int64_t rival = first_largest(u, classes, label);
        bool open = rival >= 0 && too_close(j, u[label], u[rival]);
        certain += best == label && !open;
        possible += best == label || open;
    }
    op_tensor shape = {.name = "predicted", .rows = rows, .columns = 1};
    if (outputs[PREDICTED])
        op_compare(j->suite, &shape, got, wanted, (op_limits){.discrete = true});
    if (!outputs[ACCURACY]) return;
    double counted = (double)llmc_max(j->c->counted, 1);
    double hits = round(op_fetch(j->suite, outputs[ACCURACY])[0] * counted);
    hits = fmin(fmax(hits, (double)certain), (double)possible);
    expect_scalar(j, outputs[ACCURACY], hits / counted,
                  (op_limits){.tolerance = 1e-6, .discrete = true});
}

static void expect_dlogits(const judge *j) {
    const op_tensor *dlogits = j->c->dx[0];
    int64_t rows = j->spec->rows, classes = j->spec->vocabulary;
    const double *got = op_fetch(j->suite, dlogits);
    double *floors = op_doubles(j->suite, rows), *masses = op_doubles(j->suite, rows);
    double *got_sums = op_doubles(j->suite, rows), *sums = op_doubles(j->suite, rows);
#pragma omp parallel for if (rows * classes > OP_PARALLEL_WORK)
    for (int64_t row = 0; row < rows; row++) {
        const double *squares = j->wanted.term_squares + row * classes;
        floors[row] = sqrt(total_of(squares, classes));
        for (int64_t k = 0; k < classes; k++) masses[row] += sqrt(squares[k]);
        got_sums[row] = total_of(got + row * classes, classes);
        sums[row] = total_of(j->wanted.gradient + row * classes, classes);
    }
    // One entry, the label's, is most of a row, and all rows' may round the same way.
    double tolerance = j->logit_error + 1.6 * op_rounding(dlogits->dtype);
    op_compare(j->suite, dlogits, got, j->wanted.gradient,
               (op_limits){tolerance, .row_floors = floors, .zeros = zero_rows(j, classes, true)});
    op_tensor shape = {.name = "dlogits' row sums", .rows = rows, .columns = 1};
    double underflow = dlogits->dtype == LLMC_F16 ? 0x1p-14 * (double)classes : 0;
    op_compare(j->suite, &shape, got_sums, sums,
               (op_limits){tolerance, underflow, .row_floors = masses});
}

static op_limits gradient_limits(const judge *j) {
    const loss_spec *spec = j->spec;
    llmc_dtype dtype = j->suite->now.dtype;
    double rounding = dtype == LLMC_BF16 ? 4e-3 : dtype == LLMC_F16 ? 8e-4 : 0;
    // Where a few values make up a gradient, their rounding errors do not average out.
    bool few = j->c->counted < 16 || spec->width < 16 || spec->vocabulary < 16;
    if (few || spec->peaked || spec->label_loss > 1) rounding *= 2;
    double summing = 1e-7 * sqrt((double)(spec->rows + spec->vocabulary));
    op_limits limits = {.tolerance = fmax(rounding, j->logit_error + summing)};
    if (spec->mode == LLMC_HEAD_FULL) limits.tolerance = rounding + j->logit_error + summing;
    if (spec->fp8) limits.tolerance = OP_FP8_BACKWARD_TOLERANCE;
    if (dtype == LLMC_F16) limits.typical_share = 0.01;
    if (spec->filter_eps > 0) limits.typical_share = 1;
    return limits;
}

static void expect_dx(const judge *j) {
    int64_t rows = j->spec->rows, classes = j->spec->vocabulary, width = j->spec->width;
    double *got = op_fetch(j->suite, j->c->dx[0]), *wanted = op_doubles(j->suite, rows * width);
    for (int rank = 1; rank < j->c->ranks; rank++) {
        op_add_scaled(got, 1, op_fetch(j->suite, j->c->dx[rank]), rows * width);
    }
    op_add_product(wanted, j->wanted.gradient, j->c->weight->values, rows, width, classes);
    const double *weight_squares = op_row_squares(j->suite, j->c->weight);
    double *floors = op_doubles(j->suite, rows);
#pragma omp parallel for if (rows * classes > 8 * OP_PARALLEL_WORK)
    for (int64_t row = 0; row < rows; row++) {
        floors[row] = sqrt(op_dot(j->wanted.term_squares + row * classes, weight_squares, classes));
    }
    op_limits limits = gradient_limits(j);
    if (j->spec->gpu_dx_tolerance > 0 && j->suite->device->info.kind == LLMC_DEVICE_CUDA) {
        limits.tolerance = j->spec->gpu_dx_tolerance;
    }
    limits.row_floors = floors;
    limits.zeros = zero_rows(j, width, true);
    op_compare(j->suite, j->c->dx[0], got, wanted, limits);
}

// The gradient of the weights that multiply `inputs`, [rows, gradient->columns].
static void expect_weight_gradient(const judge *j, const op_tensor *gradient,
                                   const op_tensor *inputs) {
    int64_t rows = j->spec->rows, classes = j->spec->vocabulary;
    double *wanted = op_initial(j->suite, gradient), *floors = op_doubles(j->suite, classes);
    op_add_transposed_product(wanted, j->wanted.gradient, inputs->values, classes, inputs->columns,
                              rows);
    op_add_product(floors, op_row_squares(j->suite, inputs), j->wanted.term_squares, 1, classes,
                   rows);
    op_limits limits = j->c->counted ? gradient_limits(j) : (op_limits){0};
    limits.row_floors = op_take_roots(floors, classes);
    op_expect(j->suite, gradient, wanted, limits);
}

void op_expect_loss(op_suite *suite, const loss_case *c) {
    if (suite->now.stopped) return;
    judge j = {suite, c, c->spec, op_loss_reference(suite, c), 0};
    j.logit_error = logit_error(suite, c->spec, j.wanted.largest_logit);
    for (int rank = 0; rank < c->ranks && !suite->now.failure[0]; rank++) {
        expect_row_outputs(&j, c->outputs[rank]);
        if (c->spec->outputs & (BIT(PREDICTED) | BIT(ACCURACY))) {
            expect_predictions(&j, c->outputs[rank]);
        }
        if (rank && suite->now.failure[0]) op_fail(suite, "on rank %d", rank);
    }
    if (c->dx[0]) (c->spec->width ? expect_dx : expect_dlogits)(&j);
    if (c->dweight) expect_weight_gradient(&j, c->dweight, c->x);
    if (!c->dbias) return;
    op_tensor ones = {
        .rows = c->spec->rows, .columns = 1, .values = op_doubles(suite, c->spec->rows)};
    for (int64_t row = 0; row < ones.rows; row++) ones.values[row] = 1;
    expect_weight_gradient(&j, c->dbias, &ones);
}
