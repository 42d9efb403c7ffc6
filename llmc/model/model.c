// A model's life: a plan, one allocation at the start, and one release at the end.
#include <stdlib.h>

#include "llmc/model/internal.h"

static llmc_status split_vocabulary(llmc_model *model, llmc_error *error) {
    int64_t *bounds = malloc(((size_t)model->ranks + 1) * sizeof *bounds);
    if (!bounds) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    for (int32_t rank = 0; rank <= model->ranks; rank++) {
        bounds[rank] = model->config.vocabulary * rank / model->ranks;
    }
    model->vocab_parallel.bounds = bounds;
    model->vocab_parallel.shards = (llmc_vocabulary_shards){.size = sizeof(llmc_vocabulary_shards),
                                                            .rank = model->rank,
                                                            .ranks = model->ranks,
                                                            .bounds = bounds};
    return LLMC_OK;
}

static llmc_status copy_frozen(llmc_model *model, llmc_error *error) {
    size_t bytes = (size_t)llmc_tensor_count(&model->config) * sizeof *model->frozen;
    model->frozen = malloc(bytes);
    if (!model->frozen) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    model->options.frozen = memcpy(model->frozen, model->options.frozen, bytes);
    return LLMC_OK;
}

// All that needs no device.
static llmc_status plan_model(llmc_model *model, const llmc_device_info *target,
                              const llmc_config *config, const llmc_model_options *options,
                              llmc_model_plan *plan, llmc_error *error) {
    *plan = (llmc_model_plan){.memory.size = sizeof plan->memory};
    LLMC_REQUIRE(config, error, "config is NULL");
    LLMC_TRY(LLMC_IMPORT(&model->config, config, error));
    LLMC_TRY(LLMC_IMPORT(&model->options, options, error));
    LLMC_TRY(llmc_config_complete(&model->config, error));
    // The config holds the softcap that is in use, so that it is saved with the model.
    if (model->options.softcap != 0) model->config.softcap = model->options.softcap;
    model->options.softcap = (float)model->config.softcap;
    LLMC_TRY(llmc_complete_options(&model->options, &model->config, target, error));
    model->dtype = model->options.precision == LLMC_PRECISION_FP32 ? LLMC_F32 : LLMC_BF16;
    model->rank = llmc_group_rank(model->options.group);
    model->ranks = model->options.ranks;
    model->group = model->ranks > 1 ? model->options.group : NULL;
    if (model->options.vocabulary_parallel && model->ranks > 1) {
        LLMC_TRY(split_vocabulary(model, error));
    }
    if (model->options.frozen) LLMC_TRY(copy_frozen(model, error));
    LLMC_TRY(llmc_make_parameters(model, error));
    return llmc_make_plan(model, target, plan, error);
}

static void free_host_memory(llmc_model *model) {
    free(model->parameters);
    free(model->frozen);
    free(model->updated);
    free(model->by_role);
    free(model->buckets);
    free(model->blocks);
    free(model->host_batches);
    free(model->host_staging);
    free(model->vocab_parallel.bounds);
}

llmc_status llmc_plan_memory(const llmc_device_info *target, const llmc_config *config,
                             const llmc_model_options *options, llmc_memory_plan *plan,
                             llmc_error *error) {
    LLMC_REQUIRE(target && plan, error, "target or plan is NULL");
    LLMC_TRY(LLMC_CHECK_SIZE(target, error));
    LLMC_TRY(LLMC_CHECK_SIZE(plan, error));
    llmc_model model = {0};
    llmc_model_plan own;
    llmc_status status = plan_model(&model, target, config, options, &own, error);
    if (status == LLMC_OK) *plan = own.memory;
    free(own.buffers);
    free_host_memory(&model);
    return status;
}

static llmc_status zero_fill(llmc_model *model, void *buffer, uint64_t bytes, llmc_error *error) {
    return buffer ? model->backend->set_bytes(&model->context, buffer, 0, bytes, error) : LLMC_OK;
}

static llmc_status allocate_offloaded(llmc_model *model, uint64_t bytes, llmc_error *error) {
    if (bytes == 0) return LLMC_OK;
    // Pinned memory cannot be paged out, so some is left for everything else.
    uint64_t spare = llmc_host_available_bytes() / 10 * 9;
    if (bytes <= spare) {
        return model->backend->allocate_host(model->context.device, bytes, &model->offloaded,
                                             error);
    }
    return LLMC_FAIL(
        error, LLMC_ERROR_MEMORY,
        "offloading the optimizer needs %llu MiB of host memory, and there are %llu to spare",
        (unsigned long long)llmc_ceil_div((int64_t)bytes, LLMC_MIB),
        (unsigned long long)(spare / LLMC_MIB));
}

static llmc_status allocate(llmc_model *model, const llmc_device_info *info,
                            const llmc_model_plan *plan, llmc_error *error) {
    LLMC_REQUIRE(model->ranks == 1 || model->group, error,
                 "a model on many ranks needs their group");
    const llmc_memory_plan *memory = &plan->memory;
    if (memory->total > info->free_bytes) {
        return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "the model needs %llu MiB, and %s has %llu free",
                         (unsigned long long)llmc_ceil_div((int64_t)memory->total, LLMC_MIB),
                         info->name, (unsigned long long)(info->free_bytes / LLMC_MIB));
    }
    size_t tokens = (size_t)(model->options.batch * model->options.length);
    size_t batches = model->vocab_parallel.bounds ? (size_t)model->ranks : 1;
    model->host_staging = malloc(tokens * sizeof(int64_t));
    model->host_batches = calloc(batches, llmc_rank_batch_bytes(model));
    if (!model->host_staging || !model->host_batches) {
        return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory for a batch");
    }
    LLMC_TRY(allocate_offloaded(model, memory->offloaded, error));
    LLMC_TRY(model->backend->allocate(model->context.device, memory->total, &model->arena, error));
    llmc_bind_plan(model, plan);
    llmc_bind_parameters(model);

    model->context.stream = model->head_context.stream = model->options.stream;
    model->update_context.stream = model->options.stream;
    LLMC_TRY(zero_fill(model, model->weights, memory->weights, error));
    LLMC_TRY(zero_fill(model, model->gradients, memory->gradients, error));
    LLMC_TRY(zero_fill(model, model->master, 4 * (uint64_t)model->state_elements, error));
    LLMC_TRY(zero_fill(model, model->first_moment, 4 * (uint64_t)model->state_elements, error));
    LLMC_TRY(
        zero_fill(model, model->second_moment, 4 * (uint64_t)model->second_moment_elements, error));
    return zero_fill(model, model->totals, sizeof(llmc_totals), error);
}

static llmc_status build(llmc_model *model, llmc_device *device, const llmc_config *config,
                         const llmc_model_options *options, llmc_error *error) {
    model->backend = device->backend;
    model->context = (llmc_context){.size = sizeof(llmc_context), .device = device};
    model->head_context = model->update_context = model->context;
    llmc_device_info info = device->info;
    LLMC_TRY(model->backend->free_bytes(device, &info.free_bytes, error));

    llmc_model_plan plan;
    llmc_status status = plan_model(model, &info, config, options, &plan, error);
    if (status == LLMC_OK) status = allocate(model, &info, &plan, error);
    free(plan.buffers);
    LLMC_TRY(status);
    if (model->config.lora_rank) {
        LLMC_TRY(llmc_initialize(model, llmc_first_saved_tensor(&model->config),
                                 model->options.adapter_seed, error));
    }
    return llmc_upload_rope_tables(model, error);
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
    llmc_free_graphs(model);
    if (model->arena) model->backend->free(model->context.device, model->arena);
    if (model->offloaded) model->backend->free_host(model->context.device, model->offloaded);
    free_host_memory(model);
    free(model);
}

const llmc_config *llmc_model_config(const llmc_model *model) { return &model->config; }

const llmc_model_options *llmc_model_settings(const llmc_model *model) { return &model->options; }

llmc_status llmc_model_wait(llmc_model *model, llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    LLMC_TRY(model->backend->synchronize(&model->context, error));
    return model->backend->check(model->context.device, error);
}
