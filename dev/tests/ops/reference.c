#include "dev/tests/ops/reference.h"

// The references take most of a run's time, so their inner loops use wide vectors where they can.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) &&                            \
    !defined(__SANITIZE_THREAD__)
#define WIDE_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WIDE_VECTORS
#endif

enum { TILE_ROWS = 16, TILE_COLUMNS = 128 };

WIDE_VECTORS double op_dot(const double *a, const double *b, int64_t count) {
    double sums[8] = {0};
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
        for (int lane = 0; lane < 8; lane++) sums[lane] += a[i + lane] * b[i + lane];
    }
    double sum = sums[0] + sums[1] + sums[2] + sums[3] + (sums[4] + sums[5] + sums[6] + sums[7]);
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}

WIDE_VECTORS void op_add_scaled(double *to, double factor, const double *from, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) to[i] += factor * from[i];
}

double *op_row_squares(op_suite *suite, const op_tensor *input) {
    double *squares = op_doubles(suite, input->rows);
#pragma omp parallel for if (input->rows * input->columns > 4 * OP_PARALLEL_WORK)
    for (int64_t row = 0; row < input->rows; row++) {
        const double *values = input->values + row * input->columns;
        squares[row] = op_dot(values, values, input->columns);
    }
    return squares;
}

double *op_take_roots(double *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) values[i] = sqrt(values[i]);
    return values;
}

typedef struct product {
    double *sum;
    const double *a, *b;
    int64_t rows, columns, terms;
    int64_t a_row_stride, a_term_stride;
} product;

WIDE_VECTORS static void add_tile(const product *p, int64_t first_row, int64_t first_column) {
    int64_t end_row = llmc_min(first_row + TILE_ROWS, p->rows);
    int64_t count = llmc_min(TILE_COLUMNS, p->columns - first_column);
    int64_t n = p->columns, step = p->a_term_stride;
    for (int64_t term = 0; term < p->terms; term += 4) {
        const double *b = p->b + term * n + first_column;
        for (int64_t row = first_row; row < end_row; row++) {
            const double *a = p->a + row * p->a_row_stride + term * step;
            double *sum = p->sum + row * n + first_column;
            if (term + 4 > p->terms) {
                for (int64_t k = 0; term + k < p->terms; k++) {
                    op_add_scaled(sum, a[k * step], b + k * n, count);
                }
                continue;
            }
            double a0 = a[0], a1 = a[step], a2 = a[2 * step], a3 = a[3 * step];
#pragma omp simd
            for (int64_t j = 0; j < count; j++) {
                sum[j] += a0 * b[j] + a1 * b[n + j] + (a2 * b[2 * n + j] + a3 * b[3 * n + j]);
            }
        }
    }
}

static void add_tiles(product p) {
#pragma omp parallel for collapse(2) if (p.rows * p.columns * p.terms > 16 * OP_PARALLEL_WORK)
    for (int64_t column = 0; column < p.columns; column += TILE_COLUMNS) {
        for (int64_t row = 0; row < p.rows; row += TILE_ROWS) add_tile(&p, row, column);
    }
}

void op_add_product(double *sum, const double *a, const double *b, int64_t rows, int64_t columns,
                    int64_t terms) {
    add_tiles((product){sum, a, b, rows, columns, terms, terms, 1});
}

void op_add_transposed_product(double *sum, const double *a, const double *b, int64_t rows,
                               int64_t columns, int64_t terms) {
    add_tiles((product){sum, a, b, rows, columns, terms, 1, rows});
}

void op_add_column_sums(double *sum, const double *values, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++) op_add_scaled(sum, 1, values + row * columns, columns);
}

double *op_project(op_suite *suite, const op_tensor *x, const op_tensor *weight,
                   const op_tensor *bias) {
    int64_t inputs = weight->columns, outputs = weight->rows;
    double *transposed = op_doubles(suite, inputs * outputs);
#pragma omp parallel for if (inputs * outputs > OP_PARALLEL_WORK)
    for (int64_t j = 0; j < outputs; j++) {
        for (int64_t k = 0; k < inputs; k++) {
            transposed[k * outputs + j] = weight->values[j * inputs + k];
        }
    }
    double *out = op_doubles(suite, x->rows * outputs);
    for (int64_t row = 0; bias && row < x->rows; row++) {
        op_add_scaled(out + row * outputs, 1, bias->values, outputs);
    }
    op_add_product(out, x->values, transposed, x->rows, outputs, inputs);
    return out;
}

op_moments op_normalize(double *out, const double *x, const double *weight, int64_t width,
                        bool layer_norm, double epsilon) {
    double mean = 0, variance = 0;
    for (int64_t i = 0; layer_norm && i < width; i++) mean += x[i];
    mean /= (double)width;
    for (int64_t i = 0; i < width; i++) variance += (x[i] - mean) * (x[i] - mean);
    op_moments moments = {mean, 1 / sqrt(variance / (double)width + epsilon)};
    for (int64_t i = 0; i < width; i++) {
        out[i] = (x[i] - mean) * moments.inverse_deviation * weight[i];
    }
    return moments;
}

double op_normalize_backward(double *dx, double *dweight, const double *dout, const double *x,
                             const double *weight, int64_t width, bool layer_norm,
                             op_moments moments) {
    double total = 0, along = 0, squares = 0;
    for (int64_t i = 0; i < width; i++) {
        double normal = (x[i] - moments.mean) * moments.inverse_deviation, g = dout[i] * weight[i];
        dweight[i] += dout[i] * normal;
        total += layer_norm ? g : 0;
        along += g * normal;
        squares += g * g;
    }
    for (int64_t i = 0; i < width; i++) {
        double normal = (x[i] - moments.mean) * moments.inverse_deviation, g = dout[i] * weight[i];
        dx[i] += moments.inverse_deviation * (g - (total + normal * along) / (double)width);
    }
    return moments.inverse_deviation * sqrt(squares);
}

int32_t *op_document_starts(op_suite *suite, int64_t rows, int64_t length,
                            int64_t document_length) {
    int32_t *starts = op_allocate(suite, rows, sizeof *starts);
    for (int64_t row = 0; row < rows; row++) {
        bool fresh = row % length == 0 || op_chance(&suite->now.dice, 1 / (double)document_length);
        starts[row] = fresh ? (int32_t)(row % length) : starts[row - 1];
    }
    return starts;
}

op_tensor *op_rotations(op_suite *suite, int64_t positions, int64_t head_size) {
    op_tensor *rotations = op_input(suite, "rotations", LLMC_F32, positions, head_size, 3);
    for (int64_t i = 0; i < positions * head_size; i += 2) {
        double *pair = rotations->values + i;
        pair[1] = sin(pair[0]);
        pair[0] = cos(pair[0]);
    }
    op_store(suite, rotations);
    return rotations;
}

void op_rotate(double *head, int64_t pairs, const double *rotations, double direction) {
    for (int64_t i = 0; i < pairs; i++) {
        double cosine = rotations[2 * i], sine = direction * rotations[2 * i + 1];
        double a = head[i], b = head[pairs + i];
        head[i] = a * cosine - b * sine;
        head[pairs + i] = a * sine + b * cosine;
    }
}

int64_t *op_positions(op_suite *suite, llmc_positions *positions, int64_t rows,
                      int64_t document_length) {
    const int32_t *starts = NULL;
    if (document_length) {
        starts = op_document_starts(suite, rows, positions->length, document_length);
        positions->document_starts =
            op_bytes(suite, "document_starts", starts, (size_t)rows * sizeof *starts)->data;
    }
    int64_t *of_row = op_allocate(suite, rows, sizeof *of_row);
    for (int64_t row = 0; row < rows; row++) {
        of_row[row] = row % positions->length + positions->first - (starts ? starts[row] : 0);
    }
    return of_row;
}
