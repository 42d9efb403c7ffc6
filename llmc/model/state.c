// Setting and reading weights, gradients and moments.
#include "llmc/base/random.h"
#include "llmc/model/model.h"

#define INITIAL_DEVIATION 0.02

enum { STAGED_ELEMENTS = 16384 };

static void widen_in_place(float *values, llmc_dtype dtype, int64_t count) {
    for (int64_t i = count - 1; dtype != LLMC_F32 && i >= 0; i--) {
        uint16_t bits;
        memcpy(&bits, (char *)values + i * 2, sizeof bits);
        values[i] = llmc_from_bf16(bits);
    }
}

llmc_status llmc_model_download(llmc_model *model, const void *from, llmc_dtype dtype,
                                int64_t count, float *values, llmc_error *error) {
    size_t bytes = (size_t)count * llmc_dtype_bytes(dtype);
    LLMC_TRY(model->backend->download(&model->layers, values, from, bytes, error));
    widen_in_place(values, dtype, count);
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

// Some elements of a tensor, in one of the model's flat buffers.
typedef struct request {
    llmc_tensor_info info;
    int64_t first, stop;
    void *buffer;
} request;

// What a rank has of them: `count` from the tensor's element `first` on.
typedef struct span {
    void *data;
    llmc_dtype dtype;
    int64_t first, count;
} span;

// The buffer is the state's most precise copy.
static llmc_status make_request(llmc_model *model, llmc_tensor_state state, int64_t tensor,
                                int64_t first, int64_t count, request *made, llmc_error *error) {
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
    *made = (request){info, first, first + count, flat[state]};
    return LLMC_OK;
}

static span span_of(const llmc_model *model, const request *asked, int32_t rank) {
    bool is_weights = asked->buffer == model->weights;
    llmc_share share =
        (is_weights ? llmc_held_share : llmc_updated_share)(model, rank, &asked->info);
    share = llmc_share_within(share, asked->first, asked->stop);
    llmc_dtype dtype = is_weights ? model->dtype : LLMC_F32;
    bool is_state = !is_weights && asked->buffer != model->gradients;
    return (span){llmc_element(asked->buffer, dtype, is_state ? share.state_offset : share.offset),
                  dtype, share.first, share.stop - share.first};
}

static bool is_divided(const llmc_model *model, const request *asked) {
    return llmc_is_split(model, asked->info.role) ||
           (model->group && model->options.shard_optimizer && asked->buffer != model->weights);
}

static llmc_status collect(llmc_model *model, const request *asked, float *values,
                           llmc_error *error) {
    for (int32_t rank = 0; rank < model->ranks; rank++) {
        span from = span_of(model, asked, rank);
        if (from.count == 0) continue;
        float *to = values ? values + (from.first - asked->first) : NULL;
        LLMC_TRY(llmc_group_fetch(model->group, rank, to, from.data,
                                  (size_t)from.count * llmc_dtype_bytes(from.dtype),
                                  model->layers.stream, error));
        if (to) widen_in_place(to, from.dtype, from.count);
    }
    return LLMC_OK;
}

llmc_status llmc_model_read(llmc_model *model, llmc_tensor_state state, int64_t tensor,
                            int64_t first, int64_t count, float *values, llmc_error *error) {
    request asked;
    LLMC_TRY(make_request(model, state, tensor, first, count, &asked, error));
    LLMC_REQUIRE(values || model->group, error, "values is NULL");
    if (is_divided(model, &asked)) return collect(model, &asked, values, error);
    span from = span_of(model, &asked, model->rank);
    if (!values) return LLMC_OK;
    return llmc_model_download(model, from.data, from.dtype, count, values, error);
}

static llmc_status write_span(llmc_model *model, span to, int64_t first, const float *values,
                              llmc_error *error) {
    if (to.count == 0) return LLMC_OK;
    return upload(model, to.data, to.dtype, to.count, values + (to.first - first), error);
}

llmc_status llmc_model_write(llmc_model *model, llmc_tensor_state state, int64_t tensor,
                             int64_t first, int64_t count, const float *values, llmc_error *error) {
    request asked;
    LLMC_TRY(make_request(model, state, tensor, first, count, &asked, error));
    LLMC_REQUIRE(values, error, "values is NULL");
    span precise = span_of(model, &asked, model->rank);
    LLMC_TRY(write_span(model, precise, first, values, error));
    if (state == LLMC_STATE_GRADIENT) model->summarized = false;
    if (state == LLMC_STATE_WEIGHT) model->cached_tokens = 0;
    if (asked.buffer != model->master) return LLMC_OK;

    asked.buffer = model->weights;
    span rounded = span_of(model, &asked, model->rank);
    if (rounded.count > precise.count) return write_span(model, rounded, first, values, error);
    llmc_convert op = {rounded.count, LLMC_F32, model->dtype, precise.data, rounded.data};
    return model->backend->convert(&model->layers, &op, error);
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

// The device draws from a tensor's start; the host draws the same numbers from anywhere.
static llmc_status fill_span(llmc_model *model, span to, llmc_fill fill, llmc_error *error) {
    fill.dtype = to.dtype;
    fill.count = to.count;
    fill.out = to.data;
    if (to.first == 0) return model->backend->fill(&model->layers, &fill, error);
    float staged[STAGED_ELEMENTS];
    for (int64_t done = 0; done < to.count; done += STAGED_ELEMENTS) {
        int64_t piece = llmc_min(STAGED_ELEMENTS, to.count - done);
        for (int64_t i = 0; i < piece; i++) {
            float normal = llmc_random_normal(fill.key, (uint64_t)(to.first + done + i));
            staged[i] = fmaf(fill.deviation, normal, fill.mean);
        }
        LLMC_TRY(
            upload(model, llmc_element(to.data, to.dtype, done), to.dtype, piece, staged, error));
    }
    return LLMC_OK;
}

llmc_status llmc_model_randomize(llmc_model *model, uint64_t seed, llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    model->cached_tokens = 0;
    void *copies[] = {model->weights, model->master};
    for (int64_t tensor = 0; tensor < llmc_tensor_count(&model->config); tensor++) {
        request all = {.info.size = sizeof all.info};
        LLMC_TRY(llmc_tensor_describe(&model->config, tensor, &all.info, error));
        llmc_fill fill = initializer_of(&model->config, &all.info);
        fill.key = llmc_random(llmc_random(seed, LLMC_KEY_WEIGHTS), (uint64_t)tensor);
        all.stop = fill.count;
        for (size_t i = 0; i < LLMC_COUNT(copies) && copies[i]; i++) {
            all.buffer = copies[i];
            LLMC_TRY(fill_span(model, span_of(model, &all, model->rank), fill, error));
        }
    }
    return LLMC_OK;
}
