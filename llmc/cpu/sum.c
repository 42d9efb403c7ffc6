// Long sums, in double precision and in a fixed order.
#include "llmc/cpu/cpu.h"

enum { PARTS = 256, STRANDS = 16, COLUMN_TILE = 64 };

// Interleaved strands are independent sums, which the compiler may vectorize.
static inline double sum_part(const float *values, int64_t count, bool squares) {
    double strands[STRANDS] = {0}, total = 0;
    int64_t i = 0;
    for (; i + STRANDS <= count; i += STRANDS) {
#pragma omp simd
        for (int j = 0; j < STRANDS; j++) {
            double value = values[i + j];
            strands[j] += squares ? value * value : value;
        }
    }
    for (; i < count; i++) total += squares ? (double)values[i] * values[i] : values[i];
    for (int j = 0; j < STRANDS; j++) total += strands[j];
    return total;
}

llmc_status llmc_cpu_sum(const llmc_context *context, const llmc_sum *op, llmc_error *error) {
    (void)context, (void)error;
    double sums[PARTS];
    int64_t length = llmc_max(llmc_ceil_div(op->count, PARTS), LLMC_PARALLEL_ELEMENTS);
    int64_t parts = llmc_ceil_div(op->count, length);
#pragma omp parallel for if (parts > 1)
    for (int64_t part = 0; part < parts; part++) {
        const float *values = op->values + part * length;
        int64_t count = llmc_min(length, op->count - part * length);
        sums[part] = op->squares ? sum_part(values, count, true) : sum_part(values, count, false);
    }
    double total = 0;
    for (int64_t part = 0; part < parts; part++) total += sums[part];
    *op->out = op->accumulate ? *op->out + total : total;
    return LLMC_OK;
}

void llmc_sum_columns(const float *values, int64_t rows, int64_t columns, int64_t stride,
                      float *sums, bool accumulate) {
#pragma omp parallel for if (rows * columns > LLMC_PARALLEL_ELEMENTS)
    for (int64_t first = 0; first < columns; first += COLUMN_TILE) {
        double totals[COLUMN_TILE] = {0};
        int64_t count = llmc_min(COLUMN_TILE, columns - first);
        for (int64_t row = 0; row < rows; row++) {
            for (int64_t j = 0; j < count; j++) totals[j] += values[row * stride + first + j];
        }
        for (int64_t j = 0; j < count; j++) {
            sums[first + j] = (float)(totals[j] + (accumulate ? sums[first + j] : 0));
        }
    }
}
