// A model's life: one allocation at the start, and one release at the end.
#include "llmc/model/model.h"

#include <stdlib.h>

static llmc_status allocate(llmc_model *model, const llmc_device_info *info,
                            const llmc_model_plan *plan, llmc_error *error) {
    uint64_t total = plan->memory.total;
    if (total > info->free_bytes) {
        return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "the model needs %llu MiB, and %s has %llu free",
                         (unsigned long long)llmc_ceil_div((int64_t)total, LLMC_MIB), info->name,
                         (unsigned long long)(info->free_bytes / LLMC_MIB));
    }
    model->host_labels =
        malloc((size_t)(model->options.batch * model->options.length) * sizeof(int64_t));
    if (model->bounds) model->batches = calloc((size_t)model->ranks, llmc_batch_entry_bytes(model));
    if (!model->host_labels || (model->bounds && !model->batches)) {
        return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory for a batch");
    }
    LLMC_TRY(model->backend->allocate(model->layers.device, total, &model->arena, error));
    llmc_arena_bind(plan->buffers, plan->count, model->arena);
    llmc_model_share_buffers(model);
    return LLMC_OK;
}

static llmc_status zero_parameters(llmc_model *model, llmc_error *error) {
    void *flat[] = {model->weights, model->gradients, model->master, model->first_moment,
                    model->second_moment};
    for (size_t i = 0; i < LLMC_COUNT(flat); i++) {
        int64_t elements = i < 2 ? model->layout.elements : model->state_elements;
        size_t bytes = (size_t)elements * llmc_dtype_bytes(i ? LLMC_F32 : model->dtype);
        if (flat[i]) LLMC_TRY(model->backend->set_bytes(&model->layers, flat[i], 0, bytes, error));
    }
    return LLMC_OK;
}

static llmc_status build(llmc_model *model, llmc_device *device, const llmc_config *config,
                         const llmc_model_options *options, llmc_error *error) {
    model->backend = device->backend;
    model->layers = model->head = (llmc_context){.size = sizeof(llmc_context), .device = device};
    llmc_device_info info = {.size = sizeof info};
    LLMC_TRY(llmc_device_describe(device, &info, error));

    llmc_model_plan plan;
    llmc_status status = llmc_model_make_plan(model, &info, config, options, &plan, error);
    if (status == LLMC_OK && model->ranks > 1 && !model->group) {
        status = LLMC_FAIL(error, LLMC_ERROR_ARGUMENT, "a model on many ranks needs their group");
    }
    if (status == LLMC_OK) status = allocate(model, &info, &plan, error);
    free(plan.buffers);
    LLMC_TRY(status);

    model->layers.stream = model->head.stream = model->options.stream;
    LLMC_TRY(zero_parameters(model, error));
    return llmc_model_upload_rotations(model, error);
}

llmc_status llmc_model_create(llmc_device *device, const llmc_config *config,
                              const llmc_model_options *options, llmc_model **model,
                              llmc_error *error) {
    LLMC_REQUIRE(device && model, error, "device or model is NULL");
    *model = calloc(1, sizeof **model);
    if (!*model) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory for a model");
    llmc_status status = build(*model, device, config, options, error);
    if (status != LLMC_OK) {
        llmc_model_destroy(*model);
        *model = NULL;
    }
    return status;
}

void llmc_model_destroy(llmc_model *model) {
    if (!model) return;
    if (model->arena) model->backend->free(model->layers.device, model->arena);
    free(model->host_labels);
    free(model->batches);
    llmc_model_free_plan(model);
    free(model);
}

const llmc_config *llmc_model_config(const llmc_model *model) { return &model->config; }

const llmc_model_options *llmc_model_settings(const llmc_model *model) { return &model->options; }

llmc_status llmc_model_wait(llmc_model *model, llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    return llmc_synchronize(&model->layers, error);
}
