// A model's weights, as a reader of tensors.
#ifndef LLMC_TESTS_MODEL_WEIGHTS_H
#define LLMC_TESTS_MODEL_WEIGHTS_H

#include "llmc/io/model_source.h"

static inline llmc_status read_weights(void *model, int64_t tensor, int64_t first, int64_t count,
                                       float *values, llmc_error *error) {
    return llmc_model_read(model, LLMC_STATE_WEIGHT, tensor, first, count, values, error);
}

static inline llmc_tensor_reader model_weights(llmc_model *model) {
    return (llmc_tensor_reader){read_weights, model};
}

#endif
