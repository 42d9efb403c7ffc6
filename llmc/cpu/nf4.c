// To NF4 and back. The format is in llmc/nf4.h.
#include "llmc/nf4.h"

#include "llmc/cpu/cpu.h"

llmc_status llmc_cpu_nf4_quantize(const llmc_context *context, const llmc_nf4 *op,
                                  llmc_error *error) {
    (void)context;
    LLMC_TRY(llmc_require_f32(op->dtype, error));
#pragma omp parallel for if (op->count > LLMC_PARALLEL_ELEMENTS)
    for (int64_t first = 0; first < op->count; first += LLMC_NF4_BLOCK) {
        float block[LLMC_NF4_BLOCK] = {0}, absmax = 0;
        size_t count = (size_t)llmc_min(LLMC_NF4_BLOCK, op->count - first);
        memcpy(block, (const float *)op->values + first, count * sizeof *block);
        for (int i = 0; i < LLMC_NF4_BLOCK; i++) {
            if (fabsf(block[i]) > absmax) absmax = fabsf(block[i]);
        }
        for (int i = 0; i < LLMC_NF4_BLOCK; i += 2) {
            op->packed[(first + i) / 2] = llmc_nf4_pack(block[i], block[i + 1], absmax);
        }
        op->absmax[first / LLMC_NF4_BLOCK] = absmax;
    }
    return LLMC_OK;
}

llmc_status llmc_cpu_nf4_dequantize(const llmc_context *context, const llmc_nf4 *op,
                                    llmc_error *error) {
    (void)context;
    LLMC_TRY(llmc_require_f32(op->dtype, error));
    llmc_nf4_layout layout = llmc_nf4_layout_of(op->count);
#pragma omp parallel for if (op->count > LLMC_PARALLEL_ELEMENTS)
    for (int64_t first = 0; first < op->count; first += LLMC_NF4_BLOCK) {
        float absmax = llmc_nf4_absmax(op->packed, layout, first / LLMC_NF4_BLOCK);
        float table[LLMC_NF4_CODES], *values = (float *)op->values + first;
        for (int code = 0; code < LLMC_NF4_CODES; code++) {
            table[code] = llmc_nf4_value(code) * absmax;
        }
        const uint8_t *codes = op->packed + first / 2;
        int64_t count = llmc_min(LLMC_NF4_BLOCK, op->count - first);
        for (int64_t i = 0; i < count / 2; i++) {
            values[2 * i] = table[codes[i] >> 4];
            values[2 * i + 1] = table[codes[i] & 15];
        }
        if (count % 2) values[count - 1] = table[codes[count / 2] >> 4];
    }
    return LLMC_OK;
}
