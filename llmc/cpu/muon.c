// Muon, a matrix at a time. The formula is in backend.h, and the iteration in newton_schulz.h.
#include "llmc/cpu/gemm.h"
#include "llmc/newton_schulz.h"

enum { BAND = 128 }; // rows of a symmetric product that start at one column

// Element (i, j) of X, which is [n, m], is element i * row + j * column of the stored matrix.
typedef struct strides {
    int64_t row, column;
} strides;

// Leaves Nesterov's momentum in X, with a norm of 1.
static void move_momentum(const llmc_muon *op, const llmc_muon_matrix *matrix, strides stride,
                          float *x) {
    int64_t n = op->rows, m = op->columns;
#pragma omp parallel for if (n * m > LLMC_PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < n; i++) {
        for (int64_t j = 0; j < m; j++) {
            int64_t at = i * stride.row + j * stride.column;
            float fresh = (1 - op->beta) * (matrix->gradients[at] * op->gradient_scale);
            matrix->momentum[at] = op->beta * matrix->momentum[at] + fresh;
            x[i * m + j] = op->beta * matrix->momentum[at] + fresh;
        }
    }
    double squares = 0;
    for (int64_t i = 0; i < n * m; i++) squares += (double)x[i] * x[i];
    llmc_scale(x, n * m, 1 / fmaxf((float)sqrt(squares), LLMC_MUON_LEAST_NORM));
}

// Computes the upper triangle, band by band, and mirrors it.
static void multiply_symmetric(const llmc_cpu_kernels *kernels, int64_t n,
                               const llmc_muon_product *product) {
    const float *a = product->a, *b = product->b;
    float *out = product->out;
    int64_t m = product->m;
    for (int64_t top = 0; top < n; top += BAND) {
        llmc_gemm band = {.rows = llmc_min(BAND, n - top),
                          .columns = n - top,
                          .depth = m,
                          .a = llmc_rows_of(a + top * m, LLMC_F32, m),
                          .b = llmc_transposed(llmc_rows_of(b + top * m, LLMC_F32, m)),
                          .c = out + top * n + top,
                          .c_stride = n};
        llmc_gemm_parallel(kernels, &band);
    }
    for (int64_t i = 0; i < n; i++) {
        for (int64_t j = i; j < n; j++) {
            float sum = product->alpha * out[i * n + j] + product->beta * a[i * m + j];
            out[i * n + j] = out[j * n + i] = i == j ? sum + product->gamma : sum;
        }
    }
}

static void multiply(const llmc_cpu_kernels *kernels, int64_t n, const llmc_muon_product *product) {
    if (product->symmetric) {
        multiply_symmetric(kernels, n, product);
        return;
    }
    llmc_gemm gemm = {.rows = n,
                      .columns = product->m,
                      .depth = n,
                      .a = llmc_rows_of(product->a, LLMC_F32, n),
                      .b = llmc_rows_of(product->b, LLMC_F32, product->m),
                      .c = product->out,
                      .c_stride = product->m};
    llmc_gemm_parallel(kernels, &gemm);
}

static void move_weights(const llmc_muon *op, const llmc_muon_matrix *matrix, strides stride,
                         const float *x) {
    int64_t n = op->rows, m = op->columns;
    float *weights = matrix->master ? matrix->master : matrix->weights;
#pragma omp parallel for if (n * m > LLMC_PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < n; i++) {
        for (int64_t j = 0; j < m; j++) {
            float *weight = &weights[i * stride.row + j * stride.column];
            *weight -=
                op->learning_rate * (op->update_scale * x[i * m + j] + op->weight_decay * *weight);
        }
    }
    if (matrix->master) llmc_narrow(weights, n * m, matrix->weights, LLMC_F32);
}

llmc_status llmc_cpu_muon(const llmc_context *context, const llmc_muon *op, llmc_error *error) {
    LLMC_TRY(llmc_require_f32(op->dtype, error));
    llmc_newton_schulz plan =
        llmc_plan_newton_schulz(op->dtype, 1, op->rows, op->columns, context->workspace);
    for (const llmc_muon_matrix *matrix = op->matrices; matrix < op->matrices + op->count;
         matrix++) {
        strides stride = matrix->tall ? (strides){1, op->rows} : (strides){op->columns, 1};
        move_momentum(op, matrix, stride, plan.first);
        for (int i = 0; i < plan.product_count; i++) {
            multiply(llmc_kernels_of(context), plan.n, &plan.products[i]);
        }
        move_weights(op, matrix, stride, plan.last);
    }
    return LLMC_OK;
}
