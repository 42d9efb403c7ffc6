// The float64 arithmetic and the inputs that several operations' cases share.
#ifndef LLMC_TESTS_OPS_REFERENCE_H
#define LLMC_TESTS_OPS_REFERENCE_H

#include "dev/tests/ops/suite.h"

double op_dot(const double *a, const double *b, int64_t count);
// to += factor * from
void op_add_scaled(double *to, double factor, const double *from, int64_t count);
// The squared norm of each of an input's rows.
double *op_row_squares(op_suite *suite, const op_tensor *input);
double *op_take_roots(double *values, int64_t count);

// Each adds a product to `sum`, [rows, columns].
// a [rows, terms] * b [terms, columns]
void op_add_product(double *sum, const double *a, const double *b, int64_t rows, int64_t columns,
                    int64_t terms);
// transposed a [terms, rows] * b [terms, columns]
void op_add_transposed_product(double *sum, const double *a, const double *b, int64_t rows,
                               int64_t columns, int64_t terms);
// sum[column] += the column's total, of values [rows, columns]
void op_add_column_sums(double *sum, const double *values, int64_t rows, int64_t columns);
// x * weight^T + bias, where the bias may be NULL.
double *op_project(op_suite *suite, const op_tensor *x, const op_tensor *weight,
                   const op_tensor *bias);

// These four are in activation.c.
const char *op_activation_name(llmc_activation activation);
int64_t op_preactivation_width(llmc_activation activation, int64_t width);
// Both take any activation but none.
double *op_activate(op_suite *suite, llmc_activation activation, const op_tensor *preactivation);
double *op_activate_backward(op_suite *suite, llmc_activation activation,
                             const op_tensor *preactivation, const double *dactivated);

typedef struct op_moments {
    double mean, inverse_deviation;
} op_moments;

// One row of LayerNorm or RMSNorm, without the bias.
op_moments op_normalize(double *out, const double *x, const double *weight, int64_t width,
                        bool layer_norm, double epsilon);
// Adds to dx and dweight, and returns the norm that dx would have if nothing in it cancelled.
double op_normalize_backward(double *dx, double *dweight, const double *dout, const double *x,
                             const double *weight, int64_t width, bool layer_norm,
                             op_moments moments);

// [rows]: sequences of `length` cut into documents of about `document_length`.
int32_t *op_document_starts(op_suite *suite, int64_t rows, int64_t length, int64_t document_length);
// Fills `positions` for the device, with documents unless their length is 0, and returns each
// row's position.
int64_t *op_positions(op_suite *suite, llmc_positions *positions, int64_t rows,
                      int64_t document_length);

// RoPE's table with random angles; and a head, turned by one position's row of it or, with a
// direction of -1, turned back.
op_tensor *op_rotations(op_suite *suite, int64_t positions, int64_t head_size);
void op_rotate(double *head, int64_t pairs, const double *rotations, double direction);

#endif
