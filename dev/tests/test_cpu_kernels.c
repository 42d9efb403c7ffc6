// Every set of CPU kernels that this processor runs, against plain loops in double precision.
#include <float.h>
#include <stdlib.h>

#include "dev/tests/check.h"
#include "llmc/base/random.h"
#include "llmc/cpu/gemm.h"

enum { GAP = 3 }; // NaNs after each row, which must be neither read nor written

static llmc_matrix random_matrix(int64_t rows, int64_t columns, llmc_dtype dtype, bool transposed,
                                 uint64_t key) {
    int64_t lines = transposed ? columns : rows, length = transposed ? rows : columns;
    int64_t count = llmc_max(lines * (length + GAP), 1);
    void *data = malloc((size_t)count * llmc_dtype_bytes(dtype));
    if (!data) abort();
    for (int64_t i = 0; i < count; i++) {
        float value = (float)(2 * llmc_random_uniform(key, (uint64_t)i) - 1);
        llmc_store(data, dtype, i, i % (length + GAP) < length ? value : NAN);
    }
    return (llmc_matrix){data, length + GAP, dtype, transposed};
}

static double at(llmc_matrix matrix, int64_t row, int64_t column) {
    return llmc_load(llmc_matrix_from(matrix, row, column).data, matrix.dtype, 0);
}

static bool product_is_right(const llmc_gemm *gemm, llmc_matrix before) {
    for (int64_t i = 0; i < gemm->rows; i++) {
        const float *row = gemm->c + i * gemm->c_stride;
        for (int64_t j = 0; j < gemm->columns; j++) {
            double sum = gemm->accumulate ? at(before, i, j) : 0;
            if (gemm->bias) sum = llmc_load(gemm->bias, gemm->b.dtype, j);
            double size = fabs(sum);
            for (int64_t k = 0; k < gemm->depth; k++) {
                double term = at(gemm->a, i, k) * at(gemm->b, k, j);
                sum += term, size += fabs(term);
            }
            CHECK(fabs(row[j] - sum) <= 4 * FLT_EPSILON * size);
        }
        for (int64_t j = 0; j < GAP; j++) CHECK(isnan(row[gemm->columns + j]));
    }
    return true;
}

// `variant` picks the two layouts, the dtype and what is added.
static bool gemm_case(const llmc_cpu_kernels *kernels, const int64_t shape[3], int variant) {
    int64_t rows = shape[0], columns = shape[1], depth = shape[2];
    llmc_dtype dtype = (llmc_dtype)(variant / 4 % 3);
    llmc_matrix before = random_matrix(rows, columns, LLMC_F32, false, 3);
    llmc_matrix whole = random_matrix(rows, columns, LLMC_F32, false, 3);
    llmc_matrix split = random_matrix(rows, columns, LLMC_F32, false, 3);
    llmc_matrix bias = random_matrix(1, columns, dtype, false, 4);
    llmc_gemm gemm = {.rows = rows,
                      .columns = columns,
                      .depth = depth,
                      .a = random_matrix(rows, depth, dtype, variant & 1, 1),
                      .b = random_matrix(depth, columns, dtype, variant & 2, 2),
                      .c = (float *)whole.data,
                      .c_stride = whole.stride,
                      .accumulate = variant % 3 == 1,
                      .bias = variant % 3 == 2 ? bias.data : NULL};
    llmc_gemm_serial(kernels, &gemm);
    gemm.c = (float *)split.data;
    llmc_gemm_parallel(kernels, &gemm);
    bool right = product_is_right(&gemm, before) &&
                 memcmp(whole.data, split.data, (size_t)(rows * whole.stride) * sizeof(float)) == 0;
    if (!right)
        printf("  %d x %d x %d, variant %d\n", (int)rows, (int)columns, (int)depth, variant);
    const llmc_matrix matrices[] = {before, whole, split, bias, gemm.a, gemm.b};
    for (size_t i = 0; i < LLMC_COUNT(matrices); i++) free((void *)matrices[i].data);
    return right;
}

static bool gemm_matches_loops(const llmc_cpu_kernels *kernels) {
    static const int64_t shapes[][3] = {{1, 1, 1},     {5, 7, 0},     {6, 64, 16},
                                        {3, 33, 17},   {11, 113, 31}, {7, 129, 257},
                                        {53, 17, 513}, {99, 150, 40}, {800, 36, 20}};
    for (size_t i = 0; i < LLMC_COUNT(shapes); i++) {
        for (int variant = 0; variant < 12; variant++)
            CHECK(gemm_case(kernels, shapes[i], variant));
    }
    for (int64_t side = 1; side <= 70; side++) {
        const int64_t shape[] = {1 + side % 13, side, 1 + side % 19};
        CHECK(gemm_case(kernels, shape, (int)(side / 3 % 12)));
    }
    return true;
}

static bool widens_every_16_bit_value(const llmc_cpu_kernels *kernels) {
    enum { RUN_LENGTH = 37 };
    for (uint32_t first = 0; first <= UINT16_MAX; first += RUN_LENGTH) {
        uint16_t bits[RUN_LENGTH];
        float values[RUN_LENGTH];
        for (uint32_t i = 0; i < RUN_LENGTH; i++) bits[i] = (uint16_t)(first + i);
        for (llmc_dtype dtype = LLMC_BF16; dtype <= LLMC_F16; dtype++) {
            llmc_widen(kernels, bits, dtype, RUN_LENGTH, values);
            for (int i = 0; i < RUN_LENGTH; i++) {
                CHECK(llmc_float_bits(values[i]) == llmc_float_bits(llmc_load(bits, dtype, i)));
            }
        }
    }
    return true;
}

static bool reduces_every_length(const llmc_cpu_kernels *kernels) {
    float values[140], weights[140];
    for (int count = 0; count < 140; count++) {
        float sum = 0, dot = 0, largest = -INFINITY;
        for (int i = 0; i < 140; i++) values[i] = weights[i] = NAN;
        for (int i = 0; i < count; i++) { // small integers, so that every order is exact
            values[i] = (float)(-1 - (i * 37 + count) % 101), weights[i] = (float)(i % 5);
            sum += values[i], dot += values[i] * weights[i], largest = fmaxf(largest, values[i]);
        }
        CHECK(kernels->sum(values, count) == sum);
        CHECK(kernels->dot(values, weights, count) == dot);
        CHECK(kernels->maximum(values, count) == largest);
        for (int i = 0; i < count; i += 5) values[i] = -INFINITY;
        CHECK(kernels->weighted_sum(weights, values, count) == dot);
    }
    return true;
}

static bool is_near(double got, double wanted, double epsilons) {
    return fabs(got - wanted) <= epsilons * FLT_EPSILON * fabs(wanted) + 1e-30;
}

static bool exponential_is_accurate(const llmc_cpu_kernels *kernels) {
    for (int i = 0; i < 20000; i++) {
        float x = (float)i * -0.00433f, value = x, moment;
        float sum = kernels->exponentiate(&value, 1, 0, &moment);
        CHECK(fabs(value / exp((double)x) - 1) <= FLT_EPSILON && sum == value);
        CHECK(is_near(moment, x * exp((double)x), 2));
    }
    float ends[] = {0, -100, -FLT_MAX, -INFINITY}, hidden = -INFINITY, broken = NAN, moment;
    CHECK(kernels->exponentiate(ends, 4, 0, &moment) == 1 && moment == 0);
    CHECK(kernels->exponentiate(&hidden, 1, -INFINITY, &moment) == 0 && moment == 0);
    CHECK(isnan(kernels->exponentiate(&broken, 1, 0, NULL)));
    return true;
}

static bool softmax_gradient_is_accurate(const llmc_cpu_kernels *kernels) {
    enum { COUNT = 37 };
    const llmc_row_gradient row = {.peak = 3, .log_sum = 0.5f, .softmax = 0.75f, .entropy = 0.25f};
    float values[COUNT + 1] = {-INFINITY, [COUNT] = 7};
    for (int i = 1; i < COUNT; i++) values[i] = (float)(4 - i);
    kernels->softmax_gradient(values, COUNT, &row);
    CHECK(values[0] == 0 && values[COUNT] == 7);
    for (int i = 1; i < COUNT; i++) {
        double log_p = 0.5 - i;
        CHECK(is_near(values[i], exp(log_p) * (0.75 - 0.25 * log_p), 2));
    }
    return true;
}

static bool softcap_is_accurate(const llmc_cpu_kernels *kernels) {
    for (int i = -4000; i < 1500; i++) {
        float z = (float)((i % 2 ? -1 : 1) * exp(i * 0.01)), value = z, slope;
        kernels->softcap(&value, 1, 32, &slope);
        CHECK(is_near(value, 32 * tanh(z / 32.0), 3));
        CHECK(is_near(slope, pow(cosh(z / 32.0), -2), 4));
    }
    float hidden = -INFINITY, slope;
    kernels->softcap(&hidden, 1, 30, &slope);
    CHECK(hidden == -30 && slope == 0);
    return true;
}

static bool activations_match_at(const llmc_cpu_kernels *kernels, float x) {
    double scale = sqrt(2 / M_PI), t = tanh(scale * (x + 0.044715 * x * x * x));
    double slope = (1 + t) / 2 + x * (1 - t * t) / 2 * scale * (1 + 3 * 0.044715 * x * x);
    double gate = 1 / (1 + exp(-(double)x)), size = 3 * FLT_EPSILON * fmax(fabsf(x), 1);
    float pair[] = {x, -1}, out, gradient[] = {1, NAN};
    kernels->gelu(&x, &out, 1);
    kernels->gelu_backward(&x, gradient, 1);
    CHECK(fabs(out - x * (1 + t) / 2) <= size && fabs(gradient[0] - slope) <= 3 * FLT_EPSILON);
    gradient[0] = 1;
    kernels->glu(pair, &out, 1, false);
    kernels->glu_backward(pair, gradient, 1, false);
    CHECK(fabs(out + x * gate) <= size && fabs(gradient[1] - x * gate) <= size);
    CHECK(fabs(gradient[0] + gate * (1 + x * (1 - gate))) <= 3 * FLT_EPSILON);
    return true;
}

static bool activations_are_accurate(const llmc_cpu_kernels *kernels) {
    static const float far[] = {10, 50, 1e4f, 1e20f, FLT_MAX};
    for (size_t i = 0; i < LLMC_COUNT(far); i++) {
        CHECK(activations_match_at(kernels, far[i]) && activations_match_at(kernels, -far[i]));
    }
    for (int i = -1000; i <= 1000; i++) CHECK(activations_match_at(kernels, (float)i * 0.0123f));
    return true;
}

static bool is_chosen_by_name(const llmc_cpu_kernels *kernels) {
    llmc_error error;
    llmc_context context = {0};
    setenv("LLMC_CPU_KERNELS", "abacus", 1);
    CHECK_FAILS(llmc_cpu_open(NULL, &context.device, &error), LLMC_ERROR_DEVICE, kernels->name);
    setenv("LLMC_CPU_KERNELS", kernels->name, 1);
    CHECK_OK(llmc_cpu_open(NULL, &context.device, &error));
    bool chosen = llmc_kernels_of(&context) == kernels;
    llmc_device_close(context.device);
    return chosen;
}

static int report_for(const llmc_cpu_kernels *kernels, const char *test, bool passed) {
    char name[96];
    snprintf(name, sizeof name, "%s_%s", kernels->name, test);
    return report_test(name, passed);
}

#define RUN_WITH(test) report_for(kernels, #test, test(kernels))

static int test_set(const char *name, const llmc_cpu_kernels *kernels) {
    if (!kernels) {
        report_skip(name, "this processor lacks the instructions");
        return 0;
    }
    return RUN_WITH(gemm_matches_loops) + RUN_WITH(widens_every_16_bit_value) +
           RUN_WITH(reduces_every_length) + RUN_WITH(exponential_is_accurate) +
           RUN_WITH(softmax_gradient_is_accurate) + RUN_WITH(softcap_is_accurate) +
           RUN_WITH(activations_are_accurate) + RUN_WITH(is_chosen_by_name);
}

int main(void) {
    int failed = test_set("plain_kernels", llmc_plain_kernels());
    failed += test_set("avx2_kernels", llmc_avx2_kernels());
    failed += test_set("avx512_kernels", llmc_avx512_kernels());
    failed += test_set("neon_kernels", llmc_neon_kernels());
    return failed != 0;
}
