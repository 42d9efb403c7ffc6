// QLoRA's frozen matrices, which are kept in NF4 (llmc/nf4.h), module by module. One buffer, as
// large as the largest, holds a matrix in the model's type while it is multiplied, read or written.
#include <stdlib.h>

#include "llmc/model/internal.h"
#include "llmc/nf4.h"

static llmc_modules modules_of(const llmc_model *model, const llmc_parameter *parameter) {
    return llmc_modules_of(&model->config, llmc_linear_layer_of(parameter->info.role),
                           parameter->info.layer);
}

int64_t llmc_quantized_bytes(const llmc_model *model, const llmc_parameter *parameter) {
    llmc_modules modules = modules_of(model, parameter);
    int64_t bytes = 0;
    for (int i = 0; i < modules.count; i++) {
        bytes += llmc_nf4_layout_of(modules.at[i].rows * parameter->info.columns).bytes;
    }
    return bytes;
}

typedef llmc_status nf4_step(llmc_model *model, const llmc_nf4 *op, llmc_error *error);

static llmc_status for_modules(llmc_model *model, const llmc_parameter *parameter, nf4_step *step,
                               llmc_error *error) {
    llmc_modules modules = modules_of(model, parameter);
    llmc_nf4 op = {model->dtype, .values = model->dequantized, .packed = parameter->weight,
                   .absmax = model->absmax};
    for (int i = 0; i < modules.count; i++) {
        op.count = modules.at[i].rows * parameter->info.columns;
        LLMC_TRY(step(model, &op, error));
        op.values = llmc_element(op.values, op.dtype, op.count);
        op.packed += llmc_nf4_layout_of(op.count).bytes;
    }
    return LLMC_OK;
}

// ---- Writing

// The 8-bit "dynamic" code of Dettmers (2016): 0, 1, and for each sign and each decade from 1e-7
// up, the middles of 1, 2, 4 ... 64 equal intervals.
static void make_dynamic_table(float table[256]) {
    enum { ZERO = 127, DECADES = 7 };
    table[ZERO] = 0;
    table[255] = 1;
    for (int decade = 0, next = 1; decade < DECADES; decade++) {
        for (int i = 0, intervals = 1 << decade; i < intervals; i++, next++) {
            double middle = 0.1 + 0.9 * (i + 0.5) / intervals;
            table[ZERO + next] = (float)(middle * pow(10, decade + 1 - DECADES));
            table[ZERO - next] = -table[ZERO + next];
        }
    }
}

static uint8_t nearest_in_table(const float table[256], float value) {
    int found = 0;
    for (int step = 128; step > 0; step /= 2) {
        found += step * (value > (table[found + step - 1] + table[found + step]) / 2);
    }
    return (uint8_t)found;
}

static void quantize_absmax(const float *absmax, int64_t blocks, uint8_t *bytes,
                            llmc_nf4_scales *scales) {
    double sum = 0;
    for (int64_t i = 0; i < blocks; i++) sum += absmax[i];
    float mean = scales->mean = (float)(sum / (double)blocks);
    make_dynamic_table(scales->table);
#pragma omp parallel for if (blocks > 64 * LLMC_NF4_GROUP)
    for (int64_t first = 0; first < blocks; first += LLMC_NF4_GROUP) {
        int64_t stop = llmc_min(first + LLMC_NF4_GROUP, blocks);
        float largest = 0;
        for (int64_t i = first; i < stop; i++) largest = fmaxf(largest, fabsf(absmax[i] - mean));
        scales->of_group[first / LLMC_NF4_GROUP] = largest;
        float inverse = 1 / fmaxf(largest, 1e-38f);
        for (int64_t i = first; i < stop; i++) {
            bytes[i] = nearest_in_table(scales->table, (absmax[i] - mean) * inverse);
        }
    }
}

// The device codes the weights, and the host their blocks' absmax values.
static llmc_status quantize(llmc_model *model, const llmc_nf4 *op, llmc_error *error) {
    llmc_nf4_layout layout = llmc_nf4_layout_of(op->count);
    LLMC_TRY(model->backend->nf4_quantize(&model->context, op, error));
    size_t rest_bytes = (size_t)(layout.bytes - layout.block_bytes_at);
    float *absmax = malloc((size_t)layout.blocks * sizeof *absmax);
    uint8_t *rest = calloc(rest_bytes, 1);
    llmc_status status =
        absmax && rest ? model->backend->download(&model->context, absmax, op->absmax,
                                                  (size_t)layout.blocks * sizeof *absmax, error)
                       : LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    if (status == LLMC_OK) {
        quantize_absmax(absmax, layout.blocks, rest,
                        (void *)(rest + layout.scales_at - layout.block_bytes_at));
        status = model->backend->upload(&model->context, op->packed + layout.block_bytes_at, rest,
                                        rest_bytes, error);
    }
    free(absmax);
    free(rest);
    return status;
}

static llmc_status refuse_unfinished(llmc_model *model, const llmc_parameter *parameter,
                                     llmc_error *error) {
    model->being_quantized = NULL;
    return LLMC_FAIL(error, LLMC_ERROR_ARGUMENT,
                     "%s is quantized, so it must be written whole and in order; it is unchanged",
                     parameter->info.name);
}

llmc_status llmc_quantize_written(llmc_model *model, const llmc_parameter *parameter, int64_t first,
                                  int64_t stop, llmc_error *error) {
    const llmc_parameter *begun = model->being_quantized;
    if (begun && begun != parameter) return refuse_unfinished(model, begun, error);
    if (first > 0 && (!begun || first != model->written_elements)) {
        return refuse_unfinished(model, parameter, error);
    }
    bool is_whole = stop == parameter->info.rows * parameter->info.columns;
    model->being_quantized = is_whole ? NULL : parameter;
    model->written_elements = stop;
    return is_whole ? for_modules(model, parameter, quantize, error) : LLMC_OK;
}

// ---- Reading

static llmc_status dequantize(llmc_model *model, const llmc_nf4 *op, llmc_error *error) {
    return model->backend->nf4_dequantize(&model->context, op, error);
}

llmc_status llmc_dequantize(llmc_model *model, const llmc_parameter *parameter, llmc_error *error) {
    if (!parameter->quantized) return LLMC_OK;
    if (model->being_quantized) return refuse_unfinished(model, model->being_quantized, error);
    return for_modules(model, parameter, dequantize, error);
}
