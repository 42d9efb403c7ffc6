// FP8 matrices among a case's tensors.
#ifndef LLMC_TESTS_OPS_FP8_H
#define LLMC_TESTS_OPS_FP8_H

#include "dev/tests/ops/suite.h"

// Rounding errs by 2.65% in E4M3 and 5.3% in E5M2, root mean square, and a product's two operands
// add their squares: 3.75% forward and 5.9% backward. A wrong scale errs by 50% or more.
#define OP_E4M3_TOLERANCE 0.032
#define OP_E5M2_TOLERANCE 0.063
#define OP_FP8_FORWARD_TOLERANCE 0.045
#define OP_FP8_BACKWARD_TOLERANCE 0.07

typedef struct op_fp8 {
    op_tensor *values, *unscale; // `values` is bytes, and may be wider than the matrix
    op_tensor shape;
    bool is_gradient;
    llmc_fp8_matrix matrix;
} op_fp8;

static inline bool op_has_fp8(const op_suite *suite) {
    return suite->device->backend->fp8_forward && suite->device->info.compute_capability >= 89;
}

// Dense, or else row for row at the start of `within`.
op_fp8 op_place_fp8(op_suite *suite, const char *name, int64_t rows, int64_t columns,
                    bool is_gradient, op_tensor *within);
// That it is `wanted`, rounded.
void op_expect_fp8(op_suite *suite, const op_fp8 *fp8, const double *wanted);

#endif
