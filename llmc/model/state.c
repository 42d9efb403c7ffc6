// Setting and reading weights, gradients and moments.
#include "llmc/base/random.h"
#include "llmc/model/model.h"

#define INITIAL_DEVIATION 0.02

enum { STAGED_ELEMENTS = 16384 };

llmc_status llmc_model_download(llmc_model *model, const void *from, llmc_dtype dtype,
                                int64_t count, float *values, llmc_error *error) {
    size_t bytes = (size_t)count * llmc_dtype_bytes(dtype);
    LLMC_TRY(model->backend->download(&model->layers, values, from, bytes, error));
    for (int64_t i = count - 1; dtype != LLMC_F32 && i >= 0; i--) { // widened in place
        uint16_t bits;
        memcpy(&bits, (char *)values + i * 2, sizeof bits);
        values[i] = llmc_from_bf16(bits);
    }
    return LLMC_OK;
}

static llmc_status upload(llmc_model *model, void *to, llmc_dtype dtype, int64_t count,
                          const float *values, llmc_error *error) {
    if (dtype == LLMC_F32) {
        return model->backend->upload(&model->layers, to, values, (size_t)count * 4, error);
    }
    uint16_t staged[STAGED_ELEMENTS];
    for (int64_t first = 0; first < count; first += STAGED_ELEMENTS) {
        int64_t piece = llmc_min(STAGED_ELEMENTS, count - first);
        for (int64_t i = 0; i < piece; i++) staged[i] = llmc_to_bf16(values[first + i]);
        LLMC_TRY(model->backend->upload(&model->layers, llmc_element(to, dtype, first), staged,
                                        (size_t)piece * sizeof *staged, error));
    }
    return LLMC_OK;
}

// Elements of the most precise copy of a state.
typedef struct span {
    void *data;
    llmc_dtype dtype;
    int64_t offset; // in the flat layout
} span;

static llmc_status find_span(llmc_model *model, llmc_tensor_state state, int64_t tensor,
                             int64_t first, int64_t count, span *found, llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    llmc_tensor_info info = {.size = sizeof info};
    LLMC_TRY(llmc_tensor_describe(&model->config, tensor, &info, error));
    int64_t elements = info.rows * info.columns;
    LLMC_REQUIRE(first >= 0 && count >= 0 && count <= elements - first, error,
                 "%s has %lld elements; %lld from %lld on are out of range", info.name,
                 (long long)elements, (long long)count, (long long)first);
    void *flat[] = {model->master ? model->master : model->weights, model->gradients,
                    model->first_moment, model->second_moment};
    LLMC_REQUIRE((size_t)state < LLMC_COUNT(flat), error, "unknown tensor state %d", (int)state);
    LLMC_REQUIRE(flat[state], error, "a model for inference only has no gradients or moments");
    found->dtype = flat[state] == model->weights ? model->dtype : LLMC_F32;
    found->offset = llmc_tensor_offset(&model->layout, info.role, info.layer) + first;
    found->data = llmc_element(flat[state], found->dtype, found->offset);
    return LLMC_OK;
}

// After a change to the weights' most precise copy.
static llmc_status weights_changed(llmc_model *model, span changed, int64_t count,
                                   llmc_error *error) {
    model->cached_tokens = 0;
    if (!model->master) return LLMC_OK;
    llmc_convert op = {count, LLMC_F32, model->dtype, changed.data,
                       llmc_element(model->weights, model->dtype, changed.offset)};
    return model->backend->convert(&model->layers, &op, error);
}

llmc_status llmc_model_read(llmc_model *model, llmc_tensor_state state, int64_t tensor,
                            int64_t first, int64_t count, float *values, llmc_error *error) {
    span from;
    LLMC_TRY(find_span(model, state, tensor, first, count, &from, error));
    LLMC_REQUIRE(values, error, "values is NULL");
    return llmc_model_download(model, from.data, from.dtype, count, values, error);
}

llmc_status llmc_model_write(llmc_model *model, llmc_tensor_state state, int64_t tensor,
                             int64_t first, int64_t count, const float *values, llmc_error *error) {
    span to;
    LLMC_TRY(find_span(model, state, tensor, first, count, &to, error));
    LLMC_REQUIRE(values, error, "values is NULL");
    LLMC_TRY(upload(model, to.data, to.dtype, count, values, error));
    if (state == LLMC_STATE_GRADIENT) model->summarized = false;
    return state == LLMC_STATE_WEIGHT ? weights_changed(model, to, count, error) : LLMC_OK;
}

static llmc_fill initializer_of(const llmc_config *config, const llmc_tensor_info *info) {
    llmc_fill fill = {.count = info->rows * info->columns};
    switch (info->role) {
    case LLMC_TENSOR_ATTENTION_OUT_WEIGHT:
    case LLMC_TENSOR_MLP_DOWN_WEIGHT: // two of these for each block add to the residual stream
        fill.deviation = (float)(INITIAL_DEVIATION / sqrt(2.0 * (double)config->layers));
        break;
    case LLMC_TENSOR_FINAL_NORM_WEIGHT:
    case LLMC_TENSOR_ATTENTION_NORM_WEIGHT:
    case LLMC_TENSOR_MLP_NORM_WEIGHT:
    case LLMC_TENSOR_Q_NORM_WEIGHT:
    case LLMC_TENSOR_K_NORM_WEIGHT: fill.mean = 1; break;
    default: fill.deviation = info->is_matrix ? (float)INITIAL_DEVIATION : 0;
    }
    return fill;
}

llmc_status llmc_model_randomize(llmc_model *model, uint64_t seed, llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    for (int64_t tensor = 0; tensor < llmc_tensor_count(&model->config); tensor++) {
        llmc_tensor_info info = {.size = sizeof info};
        LLMC_TRY(llmc_tensor_describe(&model->config, tensor, &info, error));
        llmc_fill fill = initializer_of(&model->config, &info);
        span to;
        LLMC_TRY(find_span(model, LLMC_STATE_WEIGHT, tensor, 0, fill.count, &to, error));
        fill.dtype = to.dtype;
        fill.out = to.data;
        fill.key = llmc_random(llmc_random(seed, LLMC_KEY_WEIGHTS), (uint64_t)tensor);
        LLMC_TRY(model->backend->fill(&model->layers, &fill, error));
        LLMC_TRY(weights_changed(model, to, fill.count, error));
    }
    return LLMC_OK;
}
