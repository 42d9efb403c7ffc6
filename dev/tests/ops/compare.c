// Relative errors, by norm and by worst row.
#include <float.h>
#include <stdio.h>

#include "dev/tests/ops/suite.h"

enum { ROW_ALLOWANCE = 4, FEW_ROWS = 8, FEW_ELEMENTS = 256 };

double op_rounding(llmc_dtype dtype) {
    return dtype == LLMC_BF16 ? 2.5e-3 : dtype == LLMC_F16 ? 3.2e-4 : 0;
}

// Tensor cores cut their running sums off, so that error grows in proportion to the terms.
double op_summing(const op_suite *suite, int64_t terms) {
    double cut_off = suite->now.dtype == LLMC_F32 ? 0 : 1e-8 * (double)terms;
    return 1e-6 + 1e-7 * sqrt((double)terms) + cut_off;
}

typedef struct comparison {
    const op_tensor *shape;
    const double *got, *wanted;
    op_limits limits;
} comparison;

typedef struct errors {
    double by_norm, by_row;
    int64_t worst_row, bad_rows, first_bad_row, last_bad_row;
} errors;

// An infinity or a NaN is right only where the same is wanted.
static double difference(const comparison *c, int64_t i) {
    double got = c->got[i], wanted = c->wanted[i];
    if (got == wanted || (isnan(got) && isnan(wanted))) return 0;
    if (c->limits.zeros && c->limits.zeros[i]) return INFINITY;
    return isfinite(got - wanted) ? fabs(got - wanted) : INFINITY;
}

// squares[row] = {of the error, of the wanted values}
static void square_rows(const comparison *c, double (*squares)[2]) {
    int64_t rows = c->shape->rows, columns = c->shape->columns;
#pragma omp parallel for if (rows * columns > OP_PARALLEL_WORK)
    for (int64_t row = 0; row < rows; row++) {
        double error = 0, size = 0;
        for (int64_t i = row * columns; i < (row + 1) * columns; i++) {
            double gap = difference(c, i);
            error += gap * gap;
            if (isfinite(c->wanted[i])) size += c->wanted[i] * c->wanted[i];
        }
        squares[row][0] = error;
        squares[row][1] = size;
    }
}

static errors measure(op_suite *suite, const comparison *c) {
    const op_limits *limits = &c->limits;
    int64_t rows = c->shape->rows;
    double(*squares)[2] = op_allocate(suite, rows, sizeof *squares);
    square_rows(c, squares);

    // Below its smallest normal number, a type's error is absolute.
    double least = fmax(limits->floor, c->shape->dtype == LLMC_F16 ? 0x1p-14 : 1e8 * FLT_MIN);
    double row_least = least * least * (double)c->shape->columns;
    double error = 0, size = 0, floors = 0;
    for (int64_t row = 0; row < rows; row++) {
        error += squares[row][0];
        size += squares[row][1];
        if (limits->row_floors) floors += limits->row_floors[row] * limits->row_floors[row];
    }
    size = fmax(size, fmax(floors / 4, row_least * (double)rows));

    double share = limits->typical_share ? limits->typical_share : limits->row_floors ? 1e-4 : 0.5;
    row_least = fmax(row_least, share * share * size / (double)rows);
    errors found = {.by_norm = sqrt(error / size)};
    for (int64_t row = 0; row < rows; row++) {
        if (squares[row][0] == 0) continue;
        double own = limits->row_floors ? limits->row_floors[row] : 0;
        double row_size = fmax(squares[row][1], fmax(own * own, row_least));
        double row_error = sqrt(squares[row][0] / row_size);
        if (row_error > found.by_row) {
            found.by_row = row_error;
            found.worst_row = row;
        }
        if (row_error <= ROW_ALLOWANCE * limits->tolerance) continue;
        if (!found.bad_rows++) found.first_bad_row = row;
        found.last_bad_row = row;
    }
    return found;
}

static op_text row_name(const op_tensor *shape, long long row) {
    op_text name = {{0}};
    long long middle = llmc_max(shape->layout.extents[1], 1);
    long long last = llmc_max(shape->layout.extents[2], 1);
    if (middle * last == 1) {
        op_append(&name, "%lld", row);
    } else {
        op_append(&name, "(%lld,%lld,%lld)", row / last / middle, row / last % middle, row % last);
    }
    return name;
}

static void report_failure(op_suite *suite, const comparison *c, errors found, double tolerance) {
    const op_tensor *shape = c->shape;
    if (suite->now.failure[0] && strstr(suite->now.failure, "wanted")) {
        op_fail(suite, "%s %.1e", shape->name, found.by_norm);
        return;
    }
    int64_t first = found.worst_row * shape->columns, worst = first;
    for (int64_t i = first; i < first + shape->columns; i++) {
        if (difference(c, i) > difference(c, worst)) worst = i;
    }
    op_text bad = {{0}};
    if (found.bad_rows) {
        op_append(&bad, ", %lld of %lld rows bad, %s to %s", (long long)found.bad_rows,
                  (long long)shape->rows, row_name(shape, found.first_bad_row).text,
                  row_name(shape, found.last_bad_row).text);
    }
    op_fail(suite,
            "%s errs %.2e (limit %.1e), row %s %.2e (limit %.1e): column %lld got %.7g, "
            "wanted %.7g%s",
            shape->name, found.by_norm, tolerance, row_name(shape, found.worst_row).text,
            found.by_row, ROW_ALLOWANCE * c->limits.tolerance, (long long)(worst - first),
            c->got[worst], c->wanted[worst], bad.text);
}

// The CPU's suite records its results, and the suite that follows it takes each of them once.
static void compare_with_cpu(op_suite *suite, comparison c) {
    op_record ours = {c.shape->name, c.got, c.shape->rows * c.shape->columns};
    if (suite->now.record_count < OP_MAX_TENSORS) {
        suite->now.records[suite->now.record_count++] = ours;
    }
    for (int i = 0; suite->cpu && i < suite->cpu->now.record_count; i++) {
        op_record *theirs = &suite->cpu->now.records[i];
        if (theirs->count != ours.count || strcmp(theirs->name, ours.name) != 0) continue;
        c.wanted = theirs->values;
        theirs->count = 0;
        suite->now.cpu_error = fmax(suite->now.cpu_error, measure(suite, &c).by_norm);
        return;
    }
}

void op_compare(op_suite *suite, const op_tensor *shape, const double *got, const double *wanted,
                op_limits limits) {
    if (!shape || suite->now.stopped) return;
    comparison c = {shape, got, wanted, limits};
    errors found = measure(suite, &c);
    // Over few values, rounding errors do not average out.
    bool few = shape->rows < FEW_ROWS || shape->rows * shape->columns < FEW_ELEMENTS;
    double tolerance = few ? 2 * limits.tolerance : limits.tolerance;
    if (!(found.by_norm <= tolerance) || found.bad_rows)
        report_failure(suite, &c, found, tolerance);

    suite->now.float64_error = fmax(suite->now.float64_error, found.by_norm);
    size_t used = strlen(suite->now.errors);
    snprintf(suite->now.errors + used, sizeof suite->now.errors - used, " %s %.1e/%.1e (%.1e)",
             shape->name, found.by_norm, found.by_row, tolerance);
    if (!limits.discrete) compare_with_cpu(suite, c);
}

void op_expect(op_suite *suite, const op_tensor *tensor, const double *wanted, op_limits limits) {
    if (tensor) op_compare(suite, tensor, op_fetch(suite, tensor), wanted, limits);
}
