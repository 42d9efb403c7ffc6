// Rotary positions, after an optional RMSNorm of each q and k head.
#include "llmc/cpu/cpu.h"

// The norms' weight gradients are summed in this many groups of rows, whatever the threads.
enum { ROW_GROUPS = 64 };

// The workspace holds [ROW_GROUPS, 2, head_size]: each group's sums for q and for k.
size_t llmc_cpu_rope_bytes(const llmc_device_info *info, const llmc_layer_shape *shape) {
    (void)info;
    return (size_t)(ROW_GROUPS * 2 * shape->head_size) * sizeof(float);
}

static float *head_at(const llmc_rope *op, int64_t row, int64_t head) {
    return (float *)op->qkv + (row * (op->heads + 2 * op->kv_heads) + head) * op->head_size;
}

static float *unnormed_at(const llmc_rope *op, int64_t row, int64_t head) {
    return (float *)op->unnormed + (row * (op->heads + op->kv_heads) + head) * op->head_size;
}

// A direction of -1 undoes the rotation, which is also its gradient.
static void rotate(const llmc_rope *op, int64_t row, int64_t head, float direction) {
    const float *rotations = op->rotations + llmc_position_of(&op->positions, row) * op->head_size;
    int64_t half = op->head_size / 2;
    float *values = head_at(op, row, head);
#pragma omp simd
    for (int64_t i = 0; i < half; i++) {
        float cosine = rotations[2 * i], sine = direction * rotations[2 * i + 1];
        float first = values[i], second = values[half + i];
        values[i] = first * cosine - second * sine;
        values[half + i] = second * cosine + first * sine;
    }
}

static float norm_scale(const llmc_cpu_kernels *kernels, const llmc_rope *op, const float *x) {
    return 1 / sqrtf(kernels->dot(x, x, op->head_size) / (float)op->head_size + op->epsilon);
}

static void normalize(const llmc_cpu_kernels *kernels, const llmc_rope *op, int64_t row,
                      int64_t head) {
    const float *weight = head < op->heads ? op->q_weight : op->k_weight;
    float *x = head_at(op, row, head), scale = norm_scale(kernels, op, x);
    if (op->unnormed) memcpy(unnormed_at(op, row, head), x, (size_t)op->head_size * sizeof *x);
    for (int64_t i = 0; i < op->head_size; i++) {
        x[i] = x[i] * scale * (op->weight_offset + weight[i]);
    }
}

static void normalize_backward(const llmc_cpu_kernels *kernels, const llmc_rope *op, int64_t row,
                               int64_t head, float *group_sums) {
    const float *weight = head < op->heads ? op->q_weight : op->k_weight;
    float *dweight = head < op->heads ? group_sums : group_sums + op->head_size;
    const float *x = unnormed_at(op, row, head);
    float *gradient = head_at(op, row, head), scale = norm_scale(kernels, op, x);
    for (int64_t i = 0; i < op->head_size; i++) {
        dweight[i] += gradient[i] * (x[i] * scale);
        gradient[i] *= op->weight_offset + weight[i];
    }
    float along = kernels->dot(gradient, x, op->head_size) * scale / (float)op->head_size * scale;
    for (int64_t i = 0; i < op->head_size; i++) gradient[i] = scale * (gradient[i] - x[i] * along);
}

llmc_status llmc_cpu_rope_forward(const llmc_context *context, const llmc_rope *op,
                                  llmc_error *error) {
    LLMC_TRY(llmc_require_f32(op->dtype, error));
#pragma omp parallel for if (op->rows * op->heads * op->head_size > LLMC_PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < op->rows; row++) {
        for (int64_t head = 0; head < op->heads + op->kv_heads; head++) {
            if (op->q_weight) normalize(llmc_kernels_of(context), op, row, head);
            rotate(op, row, head, 1);
        }
    }
    return LLMC_OK;
}

static void backward_group(const llmc_context *context, const llmc_rope *op, int64_t group) {
    float *sums = op->q_weight ? (float *)context->workspace + group * 2 * op->head_size : NULL;
    if (sums) llmc_zero(sums, LLMC_F32, 2 * op->head_size);
    int64_t end = (group + 1) * op->rows / ROW_GROUPS;
    for (int64_t row = group * op->rows / ROW_GROUPS; row < end; row++) {
        for (int64_t head = 0; head < op->heads + op->kv_heads; head++) {
            rotate(op, row, head, -1);
            if (sums) normalize_backward(llmc_kernels_of(context), op, row, head, sums);
        }
    }
}

llmc_status llmc_cpu_rope_backward(const llmc_context *context, const llmc_rope *op,
                                   llmc_error *error) {
    LLMC_TRY(llmc_require_f32(op->dtype, error));
    int64_t size = op->head_size;
#pragma omp parallel for if (op->rows * op->heads * size > LLMC_PARALLEL_ELEMENTS)
    for (int64_t group = 0; group < ROW_GROUPS; group++) backward_group(context, op, group);
    if (!op->q_weight) return LLMC_OK;
    const float *sums = context->workspace;
    float *dweights[] = {op->dq_weight, op->dk_weight};
    for (int i = 0; i < 2; i++) {
        if (!dweights[i]) continue;
        llmc_sum_columns(sums + i * size, ROW_GROUPS, size, 2 * size, dweights[i], op->accumulate);
    }
    return LLMC_OK;
}
