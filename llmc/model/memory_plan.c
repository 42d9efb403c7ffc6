// The memory plan: every buffer of a model, with its size and the phases in which it is in use.
#include <stdlib.h>

#include "llmc/model/internal.h"
#include "llmc/nf4.h"

// DECODING spans the forward passes of llmc_model_decode and the time between them.
enum { FORWARD = 1, HEAD = 2, BACKWARD = 4, DECODING = 8, UPDATE = 16 };
enum { BLOCK_BUFFERS = sizeof(llmc_block) / sizeof(void *), OTHER_BUFFERS = 40 };
enum { NEVER_RECOMPUTED = LLMC_RECOMPUTE_BLOCKS + 1 };

typedef struct block_buffer {
    size_t field;
    int64_t row_bytes;
    int recomputed_from; // from this level on, all blocks share one
} block_buffer;

// A norm's output that is recomputed is made just before it is read, so one buffer serves both.
static bool norms_share_output(const llmc_model *model) {
    return model->options.recompute >= LLMC_RECOMPUTE_NORMS;
}

static void describe_block(const llmc_model *model, block_buffer buffers[BLOCK_BUFFERS]) {
    const llmc_config *config = &model->config;
    int64_t bytes = (int64_t)llmc_dtype_bytes(model->dtype), residual = config->width * bytes;
    int64_t q = llmc_q_width(config) * bytes, k = llmc_kv_width(config) * bytes, f32 = 4;
    bool sandwich = llmc_family_of(config)->sandwich_norms;
    const block_buffer all[BLOCK_BUFFERS] = {
        {offsetof(llmc_block, attention_norm.input), residual, NEVER_RECOMPUTED},
        {offsetof(llmc_block, attention_norm.out), residual, LLMC_RECOMPUTE_NORMS},
        {offsetof(llmc_block, attention_norm.statistics), 2 * f32, LLMC_RECOMPUTE_BLOCKS},
        {offsetof(llmc_block, qkv), q + 2 * k, LLMC_RECOMPUTE_BLOCKS},
        {offsetof(llmc_block, unnormed_qk), config->qk_norm ? q + k : 0, LLMC_RECOMPUTE_BLOCKS},
        {offsetof(llmc_block, attention), q, LLMC_RECOMPUTE_BLOCKS},
        {offsetof(llmc_block, log_sum_exp), config->heads * f32, LLMC_RECOMPUTE_BLOCKS},
        {offsetof(llmc_block, attention_out.unnormed), sandwich * residual, LLMC_RECOMPUTE_BLOCKS},
        {offsetof(llmc_block, attention_out.statistics), sandwich * 2 * f32, LLMC_RECOMPUTE_BLOCKS},
        {offsetof(llmc_block, mlp_norm.input), residual, LLMC_RECOMPUTE_BLOCKS},
        {offsetof(llmc_block, mlp_norm.out), norms_share_output(model) ? 0 : residual,
         LLMC_RECOMPUTE_NORMS},
        {offsetof(llmc_block, mlp_norm.statistics), 2 * f32, LLMC_RECOMPUTE_BLOCKS},
        {offsetof(llmc_block, up), llmc_up_width(config) * bytes, LLMC_RECOMPUTE_BLOCKS},
        {offsetof(llmc_block, activated), config->mlp_width * bytes, LLMC_RECOMPUTE_ACTIVATION},
        {offsetof(llmc_block, mlp_out.unnormed), sandwich * residual, LLMC_RECOMPUTE_BLOCKS},
        {offsetof(llmc_block, mlp_out.statistics), sandwich * 2 * f32, LLMC_RECOMPUTE_BLOCKS},
    };
    memcpy(buffers, all, sizeof all);
    // A recomputed block leaves out its last layer, and these are small, so they are always kept.
    for (int layer = 0; layer < LLMC_BLOCK_LAYERS; layer++) {
        buffers[BLOCK_BUFFERS - LLMC_BLOCK_LAYERS + layer] = (block_buffer){
            offsetof(llmc_block, lora_hidden) + (size_t)layer * sizeof(void *),
            llmc_adapted_modules(config, layer, -1).count * config->lora_rank * bytes,
            NEVER_RECOMPUTED};
    }
}

static void **field_of(const llmc_model *model, int64_t layer, const block_buffer *buffer) {
    return (void **)((char *)&model->blocks[layer] + buffer->field);
}

static bool is_shared(const llmc_model *model, const block_buffer *buffer) {
    return model->options.inference_only || model->options.recompute >= buffer->recomputed_from;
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

// Offloaded, the optimizer's state is in pinned host memory, which the update's kernels read and
// write in place. Both directions of the bus thus work at once, with no staging on the device.
static uint64_t keep_state(const llmc_model *model, llmc_model_plan *plan, void **pointer,
                           int64_t bytes) {
    if (!model->options.offload_optimizer || bytes == 0) return keep(plan, pointer, bytes);
    plan->offloaded[plan->offloaded_count++] =
        (llmc_arena_buffer){(uint64_t)bytes, LLMC_EVERY_PHASE, pointer, 0};
    return 0;
}

static void plan_parameters(llmc_model *model, llmc_model_plan *plan) {
    llmc_memory_plan *memory = &plan->memory;
    int64_t elements = model->weight_elements, state_bytes = 4 * model->state_elements;
    memory->weights =
        keep(plan, &model->weights, elements * (int64_t)llmc_dtype_bytes(model->dtype));
    if (model->options.inference_only) return;
    if (model->dtype != LLMC_F32 && !model->options.no_master_weights) {
        memory->master_weights = keep_state(model, plan, &model->master, state_bytes);
    }
    memory->gradients = keep(plan, &model->gradients, 4 * model->gradient_elements);
    memory->moments = keep_state(model, plan, &model->first_moment, state_bytes);
    memory->moments +=
        keep_state(model, plan, &model->second_moment, 4 * model->second_moment_elements);
}

static void plan_activations(llmc_model *model, llmc_model_plan *plan) {
    int64_t rows = model->pass.rows;
    uint64_t *kept = &plan->memory.activations;
    block_buffer buffers[BLOCK_BUFFERS];
    describe_block(model, buffers);
    for (const block_buffer *buffer = buffers; buffer < buffers + BLOCK_BUFFERS; buffer++) {
        int64_t bytes = rows * buffer->row_bytes;
        if (is_shared(model, buffer)) {
            add(plan, field_of(model, 0, buffer), bytes, FORWARD | BACKWARD | DECODING);
            continue;
        }
        for (int64_t layer = 0; layer < model->config.layers; layer++) {
            *kept += keep(plan, field_of(model, layer, buffer), bytes);
        }
    }
    int64_t residual = rows * model->config.width * (int64_t)llmc_dtype_bytes(model->dtype);
    *kept += keep(plan, &model->final_norm.input, residual);
    *kept += keep(plan, &model->final_norm.out, residual);
    *kept += keep(plan, &model->final_norm.statistics, rows * 2 * 4);
    int64_t thin = rows * model->config.lora_rank * (int64_t)llmc_dtype_bytes(model->dtype);
    if (model->config.lora_targets & LLMC_LORA_EMBEDDING) {
        *kept += keep(plan, &model->embedding_lora_hidden, thin);
    }
    if (llmc_head_has_lora(&model->config)) *kept += keep(plan, &model->head_lora_hidden, thin);
    *kept += keep(plan, &model->tokens, rows * 4);
    *kept += keep(plan, &model->labels, rows * 8);
    *kept += keep(plan, &model->document_starts, rows * 4);
    add(plan, &model->token_weights, rows * 4, FORWARD | HEAD);
    *kept += keep(plan, &model->losses, rows * 4);
    *kept += keep(plan, &model->totals, sizeof(llmc_totals));
    *kept += keep(plan, &model->rope_tables, llmc_rope_tables_bytes(model));
}

static void plan_vocab_parallel(llmc_model *model, llmc_model_plan *plan) {
    llmc_vocab_parallel *split = &model->vocab_parallel;
    int64_t elements = model->pass.rows * model->config.width;
    add(plan, &split->peer_rows, elements * (int64_t)llmc_dtype_bytes(model->dtype),
        model->config.untied_head ? HEAD : FORWARD | HEAD | BACKWARD);
    add(plan, &split->peer_losses, model->pass.rows * 4, HEAD);
    if (!model->options.inference_only) add(plan, &split->partial_dx, elements * 4, HEAD);
}

// Muon needs room for its largest matrix. It is faster in batches, for which it takes no more than
// the head's workspace, which is idle by then.
static size_t update_workspace(const llmc_model *model) {
    int64_t least = 0;
    for (int64_t i = 0; i < model->parameter_count; i++) {
        const llmc_parameter *parameter = &model->parameters[i];
        int64_t rows = parameter->muon_rows[0],
                columns = parameter->info.columns; // the largest part
        if (rows == 0) continue;
        least = llmc_max(least, (int64_t)llmc_muon_workspace(model->dtype, 1, rows, columns));
    }
    return least ? (size_t)llmc_max(least, (int64_t)model->head_context.workspace_bytes) : 0;
}

static llmc_status plan_scratch(llmc_model *model, const llmc_device_info *target,
                                llmc_model_plan *plan, llmc_error *error) {
    const llmc_config *config = &model->config;
    int64_t bytes = (int64_t)llmc_dtype_bytes(model->dtype), column = model->pass.rows * bytes;

    LLMC_TRY(llmc_head_workspace(model, target, &model->head_context.workspace_bytes, error));
    plan->memory.head_workspace = add(plan, &model->head_context.workspace,
                                      (int64_t)model->head_context.workspace_bytes, HEAD);
    model->context.workspace_bytes = llmc_transformer_workspace(model, target);
    add(plan, &model->context.workspace, (int64_t)model->context.workspace_bytes,
        FORWARD | BACKWARD | DECODING);

    if (!model->options.inference_only) {
        int64_t hidden = llmc_max(config->width, llmc_q_width(config));
        int64_t projected = llmc_max(llmc_qkv_width(config), llmc_up_width(config));
        projected = llmc_max(projected, config->width);
        add(plan, &model->dresidual, config->width * column, HEAD | BACKWARD);
        add(plan, &model->dhidden, hidden * column, BACKWARD);
        add(plan, &model->dprojected, projected * column, BACKWARD);
        model->update_context.workspace_bytes = update_workspace(model);
        add(plan, &model->update_context.workspace, (int64_t)model->update_context.workspace_bytes,
            UPDATE);
        add(plan, &model->dlora_hidden, LLMC_MAX_LORA_PARTS * config->lora_rank * column,
            HEAD | BACKWARD);
    }
    if (model->options.precision == LLMC_PRECISION_FP8 && !model->options.inference_only) {
        keep(plan, &model->fp8_scales, llmc_fp8_scales_bytes(model));
        add(plan, &model->fp8_scratch, llmc_fp8_scratch_bytes(model), FORWARD | BACKWARD);
    }
    if (model->options.quantize) {
        int64_t largest = config->width * llmc_max(llmc_qkv_width(config), llmc_up_width(config));
        add(plan, &model->dequantized, largest * bytes, FORWARD | BACKWARD | DECODING);
        add(plan, &model->absmax, llmc_nf4_layout_of(largest).blocks * 4,
            FORWARD | BACKWARD | DECODING);
    }
    if (model->vocab_parallel.bounds) plan_vocab_parallel(model, plan);
    if (model->options.decode_length > 0) {
        int64_t token_bytes = config->layers * 2 * llmc_kv_width(config) * bytes;
        add(plan, &model->kv_cache, model->options.decode_length * token_bytes, DECODING);
        add(plan, &model->logits, config->vocabulary * 4, DECODING);
    }
    return LLMC_OK;
}

llmc_status llmc_make_plan(llmc_model *model, const llmc_device_info *target, llmc_model_plan *plan,
                           llmc_error *error) {
    size_t blocks = (size_t)model->config.layers;
    model->blocks = calloc(blocks, sizeof *model->blocks);
    plan->buffers = calloc(blocks * BLOCK_BUFFERS + OTHER_BUFFERS, sizeof *plan->buffers);
    if (!model->blocks || !plan->buffers) {
        return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory for the memory plan");
    }

    int64_t batch = model->options.batch, length = model->options.length;
    // Sizes are those of the largest pass.
    model->pass = (llmc_pass){
        .sequences = batch, .length = length, .rows = batch * length, .counted = batch * length};
    plan_parameters(model, plan);
    plan_activations(model, plan);
    LLMC_TRY(plan_scratch(model, target, plan, error));
    model->pass = (llmc_pass){0};

    llmc_memory_plan *memory = &plan->memory;
    memory->total = llmc_arena_place(plan->buffers, plan->count);
    memory->offloaded = llmc_arena_place(plan->offloaded, plan->offloaded_count);
    memory->scratch = memory->total - memory->weights - memory->master_weights - memory->gradients -
                      memory->moments - memory->activations;
    llmc_count_traffic(model, memory);
    return LLMC_OK;
}

void llmc_bind_plan(llmc_model *model, const llmc_model_plan *plan) {
    llmc_arena_bind(plan->buffers, plan->count, model->arena);
    llmc_arena_bind(plan->offloaded, plan->offloaded_count, model->offloaded);
    if (norms_share_output(model)) model->blocks->mlp_norm.out = model->blocks->attention_norm.out;
    block_buffer buffers[BLOCK_BUFFERS];
    describe_block(model, buffers);
    for (const block_buffer *buffer = buffers; buffer < buffers + BLOCK_BUFFERS; buffer++) {
        if (!is_shared(model, buffer)) continue;
        for (int64_t layer = 1; layer < model->config.layers; layer++) {
            *field_of(model, layer, buffer) = *field_of(model, 0, buffer);
        }
    }
}
