// LayerNorm and RMSNorm, with the residual sum before them.
#include "llmc/cpu/cpu.h"

enum { COLUMN_TILE = 32, ROW_TILE = 1024 };

static void forward_row(const llmc_cpu_kernels *kernels, const llmc_norm *op, int64_t row) {
    int64_t width = op->width, offset = row * width;
    const float *x = (const float *)op->x + offset, *weight = op->weight, *bias = op->bias;
    float *out = (float *)op->out + offset;
    if (op->branch) {
        const float *branch = (const float *)op->branch + offset;
        float *sum = (float *)op->sum + offset;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) sum[i] = x[i] + branch[i];
        x = sum;
    }
    float mean = op->layer_norm ? kernels->sum(x, width) / (float)width : 0;
    for (int64_t i = 0; i < width; i++) out[i] = x[i] - mean;
    float scale = 1 / sqrtf(kernels->dot(out, out, width) / (float)width + op->epsilon);
    for (int64_t i = 0; i < width; i++) out[i] = out[i] * scale * (op->weight_offset + weight[i]);
    if (bias) {
        for (int64_t i = 0; i < width; i++) out[i] += bias[i];
    }
    if (!op->statistics) return;
    op->statistics[2 * row] = mean;
    op->statistics[2 * row + 1] = scale;
}

llmc_status llmc_cpu_norm_forward(const llmc_context *context, const llmc_norm *op,
                                  llmc_error *error) {
    LLMC_TRY(llmc_require_f32(op->dtype, error));
#pragma omp parallel for if (op->rows * op->width > LLMC_PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < op->rows; row++) forward_row(llmc_kernels_of(context), op, row);
    return LLMC_OK;
}

static void weight_gradient(const llmc_norm *op, int64_t first, int64_t count) {
    double totals[COLUMN_TILE] = {0};
    for (int64_t row = 0; row < op->rows; row++) {
        const float *x = (const float *)op->x + row * op->width + first;
        const float *dout = (const float *)op->dout + row * op->width + first;
        float mean = op->statistics[2 * row], scale = op->statistics[2 * row + 1];
        for (int64_t i = 0; i < count; i++) totals[i] += dout[i] * ((x[i] - mean) * scale);
    }
    float *dweight = op->dweight + first;
    for (int64_t i = 0; i < count; i++) {
        dweight[i] = (float)(totals[i] + (op->accumulate ? dweight[i] : 0));
    }
}

// With n the normalized row and g = dout * (offset + weight):
// dx = scale * (g - mean(g) - n * mean(g * n)). RMSNorm has no mean(g).
static void backward_row(const llmc_cpu_kernels *kernels, const llmc_norm *op, int64_t row) {
    int64_t width = op->width, offset = row * width;
    const float *x = (const float *)op->x + offset, *dout = (const float *)op->dout + offset;
    const float *weight = op->weight, weight_offset = op->weight_offset;
    float mean = op->statistics[2 * row], scale = op->statistics[2 * row + 1];
    float mean_g = op->layer_norm ? kernels->dot(dout, weight, width) / (float)width : 0;
    if (op->layer_norm) mean_g += weight_offset * kernels->sum(dout, width) / (float)width;
    float along = 0;
    for (int64_t first = 0; first < width; first += ROW_TILE) {
        float weighted[ROW_TILE];
        int64_t count = llmc_min(ROW_TILE, width - first);
        for (int64_t i = 0; i < count; i++) {
            weighted[i] = (x[first + i] - mean) * (weight_offset + weight[first + i]);
        }
        along += kernels->dot(dout + first, weighted, count);
    }
    along = along * scale / (float)width * scale;

    const float *dresidual = op->dresidual ? (const float *)op->dresidual + offset : NULL;
    float *dx = (float *)op->dx + offset;
    for (int64_t i = 0; i < width; i++) {
        float gradient =
            scale * (dout[i] * (weight_offset + weight[i]) - mean_g - (x[i] - mean) * along);
        dx[i] = dresidual ? dresidual[i] + gradient : gradient;
    }
}

llmc_status llmc_cpu_norm_backward(const llmc_context *context, const llmc_norm *op,
                                   llmc_error *error) {
    LLMC_TRY(llmc_require_f32(op->dtype, error));
    // The parameters come first, as dx may overwrite dout.
    if (op->dbias) {
        llmc_sum_columns(op->dout, op->rows, op->width, op->width, op->dbias, op->accumulate);
    }
#pragma omp parallel if (op->rows * op->width > LLMC_PARALLEL_ELEMENTS)
    {
        if (op->dweight) {
#pragma omp for
            for (int64_t first = 0; first < op->width; first += COLUMN_TILE) {
                weight_gradient(op, first, llmc_min(COLUMN_TILE, op->width - first));
            }
        }
#pragma omp for nowait
        for (int64_t row = 0; row < op->rows; row++) {
            backward_row(llmc_kernels_of(context), op, row);
        }
    }
    return LLMC_OK;
}
