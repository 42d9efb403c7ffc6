// Setting and reading weights, gradients and moments.
#include "llmc/base/random.h"
#include "llmc/model/internal.h"
#include "llmc/model/recipe.h"

enum { STAGED_ELEMENTS = 16384 };

static void widen_in_place(float *values, llmc_dtype dtype, int64_t count) {
    if (dtype == LLMC_F32) return;
    for (int64_t i = count - 1; i >= 0; i--) {
        uint16_t bits;
        memcpy(&bits, (char *)values + i * 2, sizeof bits);
        values[i] = llmc_from_bf16(bits);
    }
}

llmc_status llmc_model_download(llmc_model *model, const void *from, llmc_dtype dtype,
                                int64_t count, float *values, llmc_error *error) {
    size_t bytes = (size_t)count * llmc_dtype_bytes(dtype);
    LLMC_TRY(model->backend->download(&model->context, values, from, bytes, error));
    widen_in_place(values, dtype, count);
    return LLMC_OK;
}

static llmc_status upload(llmc_model *model, void *to, llmc_dtype dtype, int64_t count,
                          const float *values, llmc_error *error) {
    if (dtype == LLMC_F32) {
        return model->backend->upload(&model->context, to, values, (size_t)count * 4, error);
    }
    uint16_t staged[STAGED_ELEMENTS];
    for (int64_t first = 0; first < count; first += STAGED_ELEMENTS) {
        int64_t piece = llmc_min(STAGED_ELEMENTS, count - first);
        for (int64_t i = 0; i < piece; i++) staged[i] = llmc_to_bf16(values[first + i]);
        LLMC_TRY(model->backend->upload(&model->context, llmc_element(to, dtype, first), staged,
                                        (size_t)piece * sizeof *staged, error));
    }
    return LLMC_OK;
}

// Elements [first, stop) of one of a tensor's states.
typedef struct request {
    const llmc_parameter *parameter;
    llmc_tensor_state state;
    bool master; // of the weights, the fp32 copy and not the one that the layers compute with
    int64_t first, stop;
} request;

// What a rank has of them: `count` from the tensor's element `first` on. `data` is NULL for
// another rank's.
typedef struct span {
    void *data;
    llmc_dtype dtype;
    int64_t first, count;
} span;

static bool has_master(const llmc_model *model, const llmc_parameter *parameter) {
    return model->master && !parameter->frozen;
}

static llmc_status make_request(llmc_model *model, llmc_tensor_state state, int64_t tensor,
                                int64_t first, int64_t count, request *made, llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    llmc_tensor_info info = {.size = sizeof info};
    LLMC_TRY(llmc_tensor_describe(&model->config, tensor, &info, error));
    int64_t elements = info.rows * info.columns;
    LLMC_REQUIRE(first >= 0 && count >= 0 && count <= elements - first, error,
                 "%s has %lld elements; %lld from %lld on are out of range", info.name,
                 (long long)elements, (long long)count, (long long)first);
    LLMC_REQUIRE((unsigned)state <= LLMC_STATE_SECOND_MOMENT, error, "unknown tensor state %d",
                 (int)state);
    LLMC_REQUIRE(state == LLMC_STATE_WEIGHT || !model->options.inference_only, error,
                 "a model for inference only has no gradients or moments");
    const llmc_parameter *parameter = llmc_parameters_of(model, info.layer)[info.role];
    *made = (request){.parameter = parameter,
                      .state = state,
                      .master = state == LLMC_STATE_WEIGHT && has_master(model, parameter),
                      .first = first,
                      .stop = first + count};
    return LLMC_OK;
}

// What the model does not keep reads as zeros, and writes to it are dropped.
static bool is_kept(const request *asked) {
    if (asked->parameter->frozen) return asked->state == LLMC_STATE_WEIGHT;
    return asked->state != LLMC_STATE_SECOND_MOMENT || !asked->parameter->muon_rows[0];
}

static bool is_for_compute_weights(const request *asked) {
    return asked->state == LLMC_STATE_WEIGHT && !asked->master;
}

static span span_of(const llmc_model *model, const request *asked, int32_t rank) {
    const llmc_parameter *parameter = asked->parameter;
    span all = {.data = llmc_values_of(model, parameter), .dtype = model->dtype};
    llmc_rows rows = llmc_held_rows(model, parameter, rank);
    if (!is_for_compute_weights(asked)) {
        const llmc_optimizer_tensor *own = &model->updated[parameter - model->parameters];
        float *states[] = {own->master, own->gradient, own->first_moment, own->second_moment};
        all = (span){.data = states[asked->state], .dtype = LLMC_F32};
        rows = llmc_updated_rows(model, parameter, rank);
    }
    int64_t start = rows.first * parameter->info.columns;
    int64_t first = llmc_max(asked->first, start);
    int64_t stop = llmc_min(asked->stop, start + rows.count * parameter->info.columns);
    if (first >= stop) return (span){.dtype = all.dtype};
    void *data = rank == model->rank ? llmc_element(all.data, all.dtype, first - start) : NULL;
    return (span){data, all.dtype, first, stop - first};
}

static bool is_on_every_rank(const request *asked) {
    llmc_placement placement = asked->parameter->placement;
    return placement == LLMC_REPLICATED ||
           (placement != LLMC_VOCAB_PARALLEL && is_for_compute_weights(asked));
}

static llmc_status gather_from_ranks(llmc_model *model, const request *asked, float *values,
                                     llmc_error *error) {
    for (int32_t rank = 0; rank < model->ranks; rank++) {
        span from = span_of(model, asked, rank);
        if (from.count == 0) continue;
        float *to = values ? values + (from.first - asked->first) : NULL;
        LLMC_TRY(llmc_group_fetch(model->group, rank, to, from.data,
                                  (size_t)from.count * llmc_dtype_bytes(from.dtype),
                                  model->context.stream, error));
        if (to) widen_in_place(to, from.dtype, from.count);
    }
    return LLMC_OK;
}

llmc_status llmc_model_read(llmc_model *model, llmc_tensor_state state, int64_t tensor,
                            int64_t first, int64_t count, float *values, llmc_error *error) {
    request asked;
    LLMC_TRY(make_request(model, state, tensor, first, count, &asked, error));
    LLMC_REQUIRE(values || model->group, error, "values is NULL");
    if (!is_kept(&asked)) {
        if (values) memset(values, 0, (size_t)count * sizeof *values);
        return LLMC_OK;
    }
    if (!is_on_every_rank(&asked)) return gather_from_ranks(model, &asked, values, error);
    span from = span_of(model, &asked, model->rank);
    if (!values || count == 0) return LLMC_OK;
    LLMC_TRY(llmc_dequantize(model, asked.parameter, error));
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
    if (!is_kept(&asked)) return LLMC_OK;
    span precise = span_of(model, &asked, model->rank);
    LLMC_TRY(write_span(model, precise, first, values, error));
    if (state == LLMC_STATE_GRADIENT) model->summarized = false;
    if (state == LLMC_STATE_WEIGHT) {
        model->cached_tokens = 0;
        model->has_weights = true;
        if (asked.parameter->frozen) model->base.name[0] = '\0';
    }
    if (asked.parameter->quantized && count > 0) {
        return llmc_quantize_written(model, asked.parameter, first, asked.stop, error);
    }
    if (!asked.master) return LLMC_OK;

    // The bf16 weights are rounded from the master on the device, where this rank has all of it.
    asked.master = false;
    span rounded = span_of(model, &asked, model->rank);
    if (rounded.count > precise.count) return write_span(model, rounded, first, values, error);
    llmc_convert op = {.count = rounded.count,
                       .from_dtype = LLMC_F32,
                       .to_dtype = model->dtype,
                       .from = precise.data,
                       .to = rounded.data};
    return model->backend->convert(&model->context, &op, error);
}

// An element's value depends on its index alone, so each rank draws only its own.
static llmc_status fill_span(llmc_model *model, span to, llmc_fill fill, llmc_error *error) {
    if (to.count == 0) return LLMC_OK;
    fill.dtype = to.dtype;
    fill.count = to.count;
    fill.out = to.data;
    fill.first_index = to.first;
    return model->backend->fill(&model->context, &fill, error);
}

static llmc_status write_formula(llmc_model *model, int64_t tensor, const llmc_tensor_info *info,
                                 llmc_weight_formula *formula, llmc_error *error) {
    float values[STAGED_ELEMENTS];
    int64_t columns = info->columns, count = info->rows * columns;
    for (int64_t first = 0; first < count; first += STAGED_ELEMENTS) {
        int64_t piece = llmc_min(STAGED_ELEMENTS, count - first);
        for (int64_t i = first; i < first + piece; i++) {
            values[i - first] = (float)formula(&model->config, i / columns, i % columns);
        }
        LLMC_TRY(llmc_model_write(model, LLMC_STATE_WEIGHT, tensor, first, piece, values, error));
    }
    return LLMC_OK;
}

llmc_status llmc_initialize(llmc_model *model, int64_t first_tensor, uint64_t seed,
                            llmc_error *error) {
    for (int64_t i = 0; i < model->parameter_count; i++) {
        const llmc_tensor_info *info = &model->parameters[i].info;
        llmc_tensor_recipe recipe = llmc_recipe_of(&model->config, &model->options, info);
        int64_t tensor = llmc_tensor_find(&model->config, info->role, info->layer);
        if (tensor < first_tensor) continue;
        if (recipe.formula) {
            LLMC_TRY(write_formula(model, tensor, info, recipe.formula, error));
            continue;
        }
        llmc_fill fill = {.mean = recipe.mean,
                          .deviation = recipe.deviation,
                          .key =
                              llmc_random(llmc_random(seed, LLMC_KEY_WEIGHTS), (uint64_t)tensor)};
        request all = {.parameter = &model->parameters[i], .stop = info->rows * info->columns};
        LLMC_TRY(fill_span(model, span_of(model, &all, model->rank), fill, error));
        all.master = has_master(model, all.parameter);
        if (all.master) LLMC_TRY(fill_span(model, span_of(model, &all, model->rank), fill, error));
        if (all.parameter->quantized)
            LLMC_TRY(llmc_quantize_written(model, all.parameter, 0, all.stop, error));
    }
    return LLMC_OK;
}

llmc_status llmc_model_randomize(llmc_model *model, uint64_t seed, llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    model->cached_tokens = 0;
    model->has_weights = true;
    model->base.name[0] = '\0';
    return llmc_initialize(model, 0, seed, error);
}
