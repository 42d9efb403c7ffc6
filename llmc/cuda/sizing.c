#include "llmc/cuda/sizing.h"

#include "llmc/cuda/loss/plan.h"

static size_t layers(const llmc_device_info *info, const llmc_layer_shape *shape) {
    (void)info;
    llmc_carver sort = {0};
    llmc_sort_space_in(&sort, shape->rows, shape->width);
    return sort.used > LLMC_MATMUL_WORKSPACE ? sort.used : LLMC_MATMUL_WORKSPACE;
}

static size_t attention(const llmc_device_info *info, const llmc_attention *op) {
    llmc_carver carver = {0};
    llmc_attention_space_in(&carver, info, op);
    return carver.used;
}

static size_t cross_entropy(const llmc_device_info *info, const llmc_stored_logits *logits,
                            const llmc_loss *loss) {
    (void)info;
    llmc_carver carver = {0};
    llmc_row_space_in(&carver, loss, loss->rows, llmc_class_range_of(loss, logits->vocabulary));
    return carver.used;
}

static size_t linear_cross_entropy(const llmc_device_info *info, const llmc_linear_logits *logits,
                                   const llmc_loss *loss) {
    return llmc_head_plan_of(info, logits, loss, NULL).bytes;
}

static size_t fp8_linear(const llmc_device_info *info, const llmc_fp8_linear *op) {
    llmc_carver carver = {0};
    llmc_fp8_space_in(&carver, info, op);
    return carver.used;
}

const llmc_sizing llmc_cuda_sizing = {layers, fp8_linear, attention, cross_entropy,
                                      linear_cross_entropy};
