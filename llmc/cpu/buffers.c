// Filling, converting and copying.
#include "llmc/base/random.h"
#include "llmc/cpu/cpu.h"

enum { CONVERT_ELEMENTS = 1024 };

void llmc_narrow(const float *from, int64_t count, void *to, llmc_dtype dtype) {
    uint16_t *halves = to;
    if (dtype == LLMC_F32) {
        memcpy(to, from, (size_t)count * sizeof(float));
    } else if (dtype == LLMC_BF16) {
        for (int64_t i = 0; i < count; i++) halves[i] = llmc_to_bf16(from[i]);
    } else {
        for (int64_t i = 0; i < count; i++) halves[i] = llmc_to_f16(from[i]);
    }
}

llmc_status llmc_cpu_fill(const llmc_context *context, const llmc_fill *op, llmc_error *error) {
    (void)context, (void)error;
#pragma omp parallel for if (op->count > LLMC_PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < op->count; i++) {
        float normal = llmc_random_normal(op->key, (uint64_t)(op->first_index + i));
        llmc_store(op->out, op->dtype, i, fmaf(op->deviation, normal, op->mean));
    }
    return LLMC_OK;
}

llmc_status llmc_cpu_convert(const llmc_context *context, const llmc_convert *op,
                             llmc_error *error) {
    (void)error;
#pragma omp parallel for if (op->count > LLMC_PARALLEL_ELEMENTS)
    for (int64_t first = 0; first < op->count; first += CONVERT_ELEMENTS) {
        float values[CONVERT_ELEMENTS];
        int64_t count = llmc_min(CONVERT_ELEMENTS, op->count - first);
        llmc_widen(llmc_kernels_of(context), llmc_element(op->from, op->from_dtype, first),
                   op->from_dtype, count, values);
        for (int64_t i = 0; op->factor && i < count; i++) values[i] *= *op->factor;
        llmc_narrow(values, count, llmc_element(op->to, op->to_dtype, first), op->to_dtype);
    }
    return LLMC_OK;
}

llmc_status llmc_cpu_copy_rows(const llmc_context *context, const llmc_copy_rows *op,
                               llmc_error *error) {
    (void)context, (void)error;
    for (size_t row = 0; row < (size_t)op->rows; row++) {
        memcpy((char *)op->to + row * op->to_pitch, (const char *)op->from + row * op->from_pitch,
               op->row_bytes);
    }
    return LLMC_OK;
}
