#include "llmc/cpu/cpu.h"

enum { PART_ELEMENTS = 4096 };

// `op` is a copy, so that the compiler knows that no store changes it.
static void update_part(llmc_adamw op, int64_t first, int64_t end) {
    float *weights = op.master ? op.master : op.weights;
#pragma omp simd
    for (int64_t i = first; i < end; i++) {
        float gradient = op.gradients[i] * op.gradient_scale;
        float m = op.beta1 * op.first_moment[i] + (1 - op.beta1) * gradient;
        float v = op.beta2 * op.second_moment[i] + (1 - op.beta2) * gradient * gradient;
        op.first_moment[i] = m;
        op.second_moment[i] = v;
        float step = m * (1 / op.correction1) / (sqrtf(v * (1 / op.correction2)) + op.epsilon);
        weights[i] -= op.learning_rate * (step + op.weight_decay * weights[i]);
    }
    if (weights != op.weights) {
        llmc_narrow(weights + first, end - first, (float *)op.weights + first, LLMC_F32);
    }
}

llmc_status llmc_cpu_adamw(const llmc_context *context, const llmc_adamw *op, llmc_error *error) {
    (void)context;
    LLMC_TRY(llmc_require_f32(op->dtype, error));
#pragma omp parallel for if (op->count > LLMC_PARALLEL_ELEMENTS)
    for (int64_t first = 0; first < op->count; first += PART_ELEMENTS) {
        update_part(*op, first, llmc_min(first + PART_ELEMENTS, op->count));
    }
    return LLMC_OK;
}
