// The memory plan: every buffer of a model, with its size and the phases in which it is in use.
#include <stdlib.h>

#include "llmc/model/layers.h"

// DECODING spans the forward passes of llmc_model_decode and the time between them.
enum { FORWARD = 1, HEAD = 2, BACKWARD = 4, DECODING = 8 };
enum { BLOCK_BUFFERS = sizeof(llmc_block) / sizeof(void *), OTHER_BUFFERS = 32, NEVER = 4 };

// No buffer's size can overflow below this.
#define MAX_ACTIVATIONS 0x1p52

static const llmc_tensor_role BLOCK_MATRICES[] = {
    LLMC_TENSOR_QKV_WEIGHT, LLMC_TENSOR_ATTENTION_OUT_WEIGHT, LLMC_TENSOR_MLP_UP_WEIGHT,
    LLMC_TENSOR_MLP_DOWN_WEIGHT};

typedef struct block_buffer {
    size_t field;
    int64_t row_bytes;
    int shared_from; // the recompute level from which all blocks share it
    bool in_final;   // the final norm has one of its own
} block_buffer;

static void describe_block(const llmc_model *model, block_buffer buffers[BLOCK_BUFFERS]) {
    const llmc_config *config = &model->config;
    int64_t bytes = (int64_t)llmc_dtype_bytes(model->dtype), residual = config->width * bytes;
    int64_t q = llmc_q_width(config) * bytes, k = llmc_kv_width(config) * bytes, f32 = 4;
    const block_buffer all[BLOCK_BUFFERS] = {
        {offsetof(llmc_block, input), residual, NEVER, true},
        {offsetof(llmc_block, attention_norm), residual, 2, true},
        {offsetof(llmc_block, attention_statistics), 2 * f32, 3, true},
        {offsetof(llmc_block, qkv), q + 2 * k, 3, false},
        {offsetof(llmc_block, unnormed), config->qk_norm ? q + k : 0, 3, false},
        {offsetof(llmc_block, attention), q, 3, false},
        {offsetof(llmc_block, log_sum_exp), config->heads * f32, 3, false},
        {offsetof(llmc_block, mlp_input), residual, 3, false},
        {offsetof(llmc_block, mlp_norm), residual, 2, false},
        {offsetof(llmc_block, mlp_statistics), 2 * f32, 3, false},
        {offsetof(llmc_block, up), llmc_up_width(config) * bytes, 3, false},
        {offsetof(llmc_block, activated), config->mlp_width * bytes, 1, false},
    };
    memcpy(buffers, all, sizeof all);
}

static void **field_of(const llmc_model *model, int64_t layer, const block_buffer *buffer) {
    return (void **)((char *)&model->blocks[layer] + buffer->field);
}

static bool is_shared(const llmc_model *model, const block_buffer *buffer) {
    return model->options.inference_only || model->options.recompute >= buffer->shared_from;
}

void llmc_model_share_buffers(llmc_model *model) {
    block_buffer buffers[BLOCK_BUFFERS];
    describe_block(model, buffers);
    for (const block_buffer *buffer = buffers; buffer < buffers + BLOCK_BUFFERS; buffer++) {
        for (int64_t layer = 1; is_shared(model, buffer) && layer < model->config.layers; layer++) {
            *field_of(model, layer, buffer) = *field_of(model, 0, buffer);
        }
    }
}

static uint64_t add(llmc_model_plan *plan, void **pointer, int64_t bytes, unsigned phases) {
    if (bytes > 0) {
        plan->buffers[plan->count++] = (llmc_arena_buffer){(uint64_t)bytes, phases, pointer, 0};
    }
    return (uint64_t)bytes;
}

static uint64_t keep(llmc_model_plan *plan, void **pointer, int64_t bytes) {
    return add(plan, pointer, bytes, LLMC_EVERY_PHASE);
}

static void plan_parameters(llmc_model *model, llmc_model_plan *plan) {
    llmc_memory_plan *memory = &plan->memory;
    int64_t elements = model->layout.elements, state_bytes = 4 * model->state_elements;
    memory->weights =
        keep(plan, &model->weights, elements * (int64_t)llmc_dtype_bytes(model->dtype));
    if (model->options.inference_only) return;
    if (model->dtype != LLMC_F32 && !model->options.no_master_weights) {
        memory->master_weights = keep(plan, &model->master, state_bytes);
    }
    memory->gradients = keep(plan, &model->gradients, 4 * elements);
    memory->moments = keep(plan, &model->first_moment, state_bytes);
    memory->moments += keep(plan, &model->second_moment, state_bytes);
}

static void plan_activations(llmc_model *model, llmc_model_plan *plan) {
    int64_t rows = model->pass.rows, layers = model->config.layers;
    uint64_t *kept = &plan->memory.activations;
    block_buffer buffers[BLOCK_BUFFERS];
    describe_block(model, buffers);
    for (const block_buffer *buffer = buffers; buffer < buffers + BLOCK_BUFFERS; buffer++) {
        int64_t bytes = rows * buffer->row_bytes;
        if (is_shared(model, buffer)) {
            add(plan, field_of(model, 0, buffer), bytes, FORWARD | BACKWARD | DECODING);
        }
        for (int64_t layer = 0; !is_shared(model, buffer) && layer < layers; layer++) {
            *kept += keep(plan, field_of(model, layer, buffer), bytes);
        }
        if (buffer->in_final) *kept += keep(plan, field_of(model, layers, buffer), bytes);
    }
    *kept += keep(plan, &model->tokens, rows * 4);
    *kept += keep(plan, &model->labels, rows * 8);
    *kept += keep(plan, &model->document_starts, rows * 4);
    *kept += keep(plan, &model->losses, rows * 4);
    *kept += keep(plan, &model->totals, LLMC_TOTALS * 8);
    *kept +=
        keep(plan, &model->rotations, llmc_rotated_positions(model) * model->config.head_size * 4);
}

static size_t layer_workspace(const llmc_model *model, const llmc_device_info *target) {
    const llmc_config *config = &model->config;
    const llmc_sizing *sizing = llmc_sizing_for(target);
    llmc_layer_shape shape = {model->dtype, model->pass.rows, config->width, config->head_size};
    llmc_attention attention = llmc_attention_of(model, 0);
    attention.key_length = llmc_max(attention.key_length, model->options.decode_length);
    int64_t bytes = llmc_max((int64_t)sizing->layers(target, &shape),
                             (int64_t)sizing->attention(target, &attention));
    for (size_t i = 0;
         model->options.precision == LLMC_PRECISION_FP8 && i < LLMC_COUNT(BLOCK_MATRICES); i++) {
        llmc_fp8_linear linear = llmc_fp8_linear_of(model, BLOCK_MATRICES[i], 0, NULL, NULL);
        bytes = llmc_max(bytes, (int64_t)sizing->fp8_linear(&linear));
    }
    return (size_t)bytes;
}

static void plan_guests(llmc_model *model, llmc_model_plan *plan) {
    int64_t elements = model->pass.rows * model->config.width;
    add(plan, &model->guest_rows, elements * (int64_t)llmc_dtype_bytes(model->dtype),
        model->config.untied_head ? HEAD : FORWARD | HEAD | BACKWARD);
    add(plan, &model->guest_losses, model->pass.rows * 4, HEAD);
    if (!model->options.inference_only) add(plan, &model->dx_share, elements * 4, HEAD);
}

static llmc_status plan_scratch(llmc_model *model, const llmc_device_info *target,
                                llmc_model_plan *plan, llmc_error *error) {
    const llmc_config *config = &model->config;
    int64_t bytes = (int64_t)llmc_dtype_bytes(model->dtype), column = model->pass.rows * bytes;

    llmc_device absent = {.info = *target};
    LLMC_TRY(llmc_head_workspace(model, &absent, &model->head.workspace_bytes, error));
    plan->memory.head_workspace =
        add(plan, &model->head.workspace, (int64_t)model->head.workspace_bytes, HEAD);
    model->layers.workspace_bytes = layer_workspace(model, target);
    add(plan, &model->layers.workspace, (int64_t)model->layers.workspace_bytes,
        FORWARD | BACKWARD | DECODING);

    if (!model->options.inference_only) {
        int64_t narrow = llmc_max(config->width, llmc_q_width(config));
        int64_t wide = llmc_max(llmc_qkv_width(config), llmc_up_width(config));
        add(plan, &model->dresidual, config->width * column, HEAD | BACKWARD);
        add(plan, &model->dnarrow, narrow * column, BACKWARD);
        add(plan, &model->dwide, wide * column, BACKWARD);
    }
    if (model->bounds) plan_guests(model, plan);
    if (model->options.decode_length > 0) {
        int64_t token_bytes = config->layers * 2 * llmc_kv_width(config) * bytes;
        add(plan, &model->cache, model->options.decode_length * token_bytes, DECODING);
        add(plan, &model->logits, config->vocabulary * 4, DECODING);
    }
    return LLMC_OK;
}

static llmc_status check_fp8(const llmc_config *config, const llmc_device_info *target,
                             llmc_error *error) {
    int capability = target->compute_capability; // 0 when only the kind of device is known
    if (capability > 0 && capability < 89) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "FP8 needs compute capability 8.9 or more, and %s has %d.%d", target->name,
                         capability / 10, capability % 10);
    }
    if ((config->width | config->mlp_width | llmc_q_width(config) | llmc_qkv_width(config)) % 16) {
        return LLMC_FAIL(
            error, LLMC_ERROR_UNSUPPORTED,
            "FP8 needs the model's, the attention's and the MLP's widths to be multiples of 16");
    }
    return LLMC_OK;
}

static llmc_status complete_options(llmc_model *model, const llmc_device_info *target,
                                    llmc_error *error) {
    llmc_model_options *options = &model->options;
    const llmc_config *config = &model->config;
    bool gpu = target->kind == LLMC_DEVICE_CUDA;
    if (!options->precision) options->precision = gpu ? LLMC_PRECISION_BF16 : LLMC_PRECISION_FP32;
    if (!options->batch) options->batch = 1;
    if (!options->length) options->length = config->max_length;

    LLMC_REQUIRE(options->precision >= LLMC_PRECISION_FP32 &&
                     options->precision <= LLMC_PRECISION_FP8,
                 error, "unknown precision %d", (int)options->precision);
    if (!gpu && options->precision != LLMC_PRECISION_FP32) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED, "the CPU computes models in fp32 only");
    }
    if (options->precision == LLMC_PRECISION_FP8) LLMC_TRY(check_fp8(config, target, error));
    LLMC_REQUIRE(options->length > 0 && options->length <= config->max_length, error,
                 "the sequence length is %lld, but this model takes 1 to %lld tokens",
                 (long long)options->length, (long long)config->max_length);
    LLMC_REQUIRE(options->decode_length >= 0 && options->decode_length <= config->max_length, error,
                 "decode_length is %lld, but this model takes at most %lld tokens",
                 (long long)options->decode_length, (long long)config->max_length);
    LLMC_REQUIRE(options->batch > 0 && options->batch <= INT32_MAX / options->length, error,
                 "a batch of %lld x %lld tokens is outside 1 to 2^31 - 1",
                 (long long)options->batch, (long long)options->length);
    LLMC_REQUIRE(options->recompute >= 0 && options->recompute <= 3, error,
                 "the recompute level is %d; it must be 0, 1, 2 or 3", (int)options->recompute);

    double rows = (double)llmc_max(options->batch * options->length, options->decode_length);
    int64_t row = 4 * config->width + 2 * llmc_qkv_width(config) + 2 * llmc_up_width(config);
    if (rows * (double)(row * config->layers + config->vocabulary) > MAX_ACTIVATIONS) {
        return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "this model and batch need petabytes of memory");
    }
    return LLMC_OK;
}

llmc_status llmc_model_make_plan(llmc_model *model, const llmc_device_info *target,
                                 const llmc_config *config, const llmc_model_options *options,
                                 llmc_model_plan *plan, llmc_error *error) {
    *plan = (llmc_model_plan){.memory.size = sizeof plan->memory};
    LLMC_REQUIRE(config, error, "config is NULL");
    LLMC_TRY(LLMC_IMPORT(&model->config, config, error));
    LLMC_TRY(LLMC_IMPORT(&model->options, options, error));
    LLMC_TRY(llmc_config_complete(&model->config, error));
    LLMC_TRY(complete_options(model, target, error));
    model->dtype = model->options.precision == LLMC_PRECISION_FP32 ? LLMC_F32 : LLMC_BF16;
    LLMC_TRY(llmc_model_divide(model, error));

    size_t blocks = (size_t)model->config.layers + 1;
    model->blocks = calloc(blocks, sizeof *model->blocks);
    plan->buffers = calloc(blocks * BLOCK_BUFFERS + OTHER_BUFFERS, sizeof *plan->buffers);
    if (!model->blocks || !plan->buffers) {
        return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory for the memory plan");
    }

    int64_t batch = model->options.batch, length = model->options.length;
    model->pass = (llmc_pass){batch, length, batch * length, .counted = batch * length};
    plan_parameters(model, plan);
    plan_activations(model, plan);
    LLMC_TRY(plan_scratch(model, target, plan, error));
    model->pass = (llmc_pass){0};

    llmc_memory_plan *memory = &plan->memory;
    memory->total = llmc_arena_place(plan->buffers, plan->count);
    memory->scratch = memory->total - memory->weights - memory->master_weights - memory->gradients -
                      memory->moments - memory->activations;
    llmc_model_count_traffic(model, memory);
    return LLMC_OK;
}

void llmc_model_free_plan(llmc_model *model) {
    free(model->blocks);
    free(model->segments);
    free(model->bounds);
}

llmc_status llmc_plan_memory(const llmc_device_info *target, const llmc_config *config,
                             const llmc_model_options *options, llmc_memory_plan *plan,
                             llmc_error *error) {
    LLMC_REQUIRE(target && plan, error, "target or plan is NULL");
    LLMC_TRY(LLMC_CHECK_SIZE(plan, error));
    llmc_device_info info;
    LLMC_TRY(LLMC_IMPORT(&info, target, error));
    llmc_model model = {0};
    llmc_model_plan own;
    llmc_status status = llmc_model_make_plan(&model, &info, config, options, &own, error);
    if (status == LLMC_OK) *plan = own.memory;
    free(own.buffers);
    llmc_model_free_plan(&model);
    return status;
}
