// The parameter table: a row for each tensor, with its place in memory and the ranks that update
// it.
//
// Weights, gradients, master weights and each moment are one flat buffer. Matrices come first and
// vectors last, so that neighbours can share a kernel launch or a collective.
#include <stdlib.h>

#include "llmc/model/internal.h"
#include "llmc/model/recipe.h"

enum { ALIGNED_ELEMENTS = 128 }; // the gaps between tensors hold zeros

static const llmc_parameter ABSENT;

static int64_t stored_elements(const llmc_parameter *parameter) {
    return llmc_round_up(parameter->stored_rows * parameter->info.columns, ALIGNED_ELEMENTS);
}

llmc_rows llmc_held_rows(const llmc_model *model, const llmc_parameter *parameter, int32_t rank) {
    if (parameter->placement != LLMC_VOCAB_PARALLEL) return (llmc_rows){0, parameter->info.rows};
    const int64_t *bounds = model->vocab_parallel.bounds;
    return (llmc_rows){bounds[rank], bounds[rank + 1] - bounds[rank]};
}

llmc_rows llmc_updated_rows(const llmc_model *model, const llmc_parameter *parameter,
                            int32_t rank) {
    if (parameter->placement == LLMC_OWNED && parameter->owner != rank) return (llmc_rows){0};
    if (parameter->placement != LLMC_ROW_SHARDED) return llmc_held_rows(model, parameter, rank);
    int64_t shard = parameter->stored_rows / model->ranks;
    int64_t first = llmc_min(rank * shard, parameter->info.rows);
    return (llmc_rows){first, llmc_min(shard, parameter->info.rows - first)};
}

// ---- Making the table

// ZeRO-1 (Rajbhandari et al., 2020) keeps a tensor's optimizer state on one rank. A block's matrix
// stays whole, as an optimizer may need; an embedding is too large for that, and is cut by rows.
// Vectors are too small to be worth a collective each.
static void choose_placement(const llmc_model *model, llmc_parameter *parameter) {
    const llmc_tensor_info *info = &parameter->info;
    bool zero =
        model->options.shard_optimizer && model->ranks > 1 && info->is_matrix && !parameter->frozen;
    parameter->stored_rows = info->rows;
    if (model->vocab_parallel.bounds && parameter == llmc_head_parameter(model)) {
        parameter->placement = LLMC_VOCAB_PARALLEL;
        parameter->stored_rows = llmc_ceil_div(info->rows, model->ranks);
        if (!model->config.untied_head) parameter->stored_rows += LLMC_BLANK_ROWS;
    } else if (zero && info->layer < 0) {
        parameter->placement = LLMC_ROW_SHARDED;
        parameter->stored_rows = llmc_round_up(info->rows, model->ranks);
    } else if (zero) {
        parameter->placement = LLMC_OWNED;
        parameter->owner = -1;
    }
}

// Muon takes a matrix as transformers holds it: in most families q, k and v apart, and gate and up.
// It takes their adapters apart likewise.
static void choose_muon_parts(const llmc_model *model, llmc_parameter *parameter) {
    const llmc_tensor_info *info = &parameter->info;
    if (parameter->frozen || !llmc_uses_muon(model->options.optimizer, info)) return;
    const llmc_config *config = &model->config;
    int layer = llmc_linear_layer_of(info->role);
    llmc_modules modules = config->lora_rank ? llmc_adapted_modules(config, layer, info->layer)
                                             : llmc_modules_of(config, layer, info->layer);
    bool is_a = info->role == llmc_linear_layers[layer].a;
    for (int i = 0; i < modules.count; i++) {
        parameter->muon_rows[i] = is_a ? config->lora_rank : modules.at[i].rows;
    }
}

static llmc_status list_tensors(llmc_model *model, bool matrices, llmc_error *error) {
    int64_t first_trained = llmc_first_saved_tensor(&model->config);
    for (int64_t tensor = 0, count = llmc_tensor_count(&model->config); tensor < count; tensor++) {
        llmc_tensor_info info = {.size = sizeof info};
        LLMC_TRY(llmc_tensor_describe(&model->config, tensor, &info, error));
        if (info.is_matrix != matrices) continue;
        llmc_parameter *parameter = &model->parameters[model->parameter_count++];
        parameter->info = info;
        parameter->frozen = tensor < first_trained || (model->frozen && model->frozen[tensor]);
        parameter->quantized = model->options.quantize && info.is_matrix && info.layer >= 0 &&
                               !llmc_is_adapter_role(info.role);
        LLMC_REQUIRE(!parameter->quantized || parameter->frozen || model->options.inference_only,
                     error, "%s cannot be both quantized and trained: use LoRA", info.name);
        llmc_parameters_of(model, info.layer)[info.role] = parameter;
    }
    return LLMC_OK;
}

static llmc_parameter *largest_without_owner(const llmc_model *model) {
    llmc_parameter *largest = NULL;
    for (int64_t i = 0; i < model->parameter_count; i++) {
        llmc_parameter *parameter = &model->parameters[i];
        if (parameter->owner >= 0) continue;
        if (!largest || stored_elements(parameter) > stored_elements(largest)) largest = parameter;
    }
    return largest;
}

// Largest first, each to the rank that owns least so far. Returns how many more elements the
// fullest rank owns than this one.
static int64_t choose_owners(llmc_model *model, int64_t *owned) {
    int64_t most = 0;
    for (llmc_parameter *next; (next = largest_without_owner(model));) {
        next->owner = 0;
        for (int32_t rank = 1; rank < model->ranks; rank++) {
            if (owned[rank] < owned[next->owner]) next->owner = rank;
        }
        owned[next->owner] += stored_elements(next);
        most = llmc_max(most, owned[next->owner]);
    }
    return most - owned[model->rank];
}

static int64_t weight_elements(const llmc_model *model, const llmc_parameter *parameter) {
    if (!parameter->quantized) return stored_elements(parameter);
    return llmc_quantized_bytes(model, parameter) / (int64_t)llmc_dtype_bytes(model->dtype);
}

static int64_t state_elements(const llmc_model *model, const llmc_parameter *parameter) {
    if (parameter->placement == LLMC_OWNED && parameter->owner != model->rank) return 0;
    if (parameter->placement != LLMC_ROW_SHARDED) return stored_elements(parameter);
    return llmc_round_up(parameter->stored_rows / model->ranks * parameter->info.columns,
                         ALIGNED_ELEMENTS);
}

static int64_t stage_of(const llmc_tensor_info *info) {
    if (!info->is_matrix) return LLMC_STAGE_VECTORS;
    if (info->layer >= 0) return info->layer;
    return llmc_linear_layer_of(info->role) == LLMC_HEAD_LAYER ? LLMC_STAGE_HEAD
                                                               : LLMC_STAGE_EMBEDDINGS;
}

static int64_t count_frozen_blocks(const llmc_model *model) {
    int64_t count = model->config.layers;
    for (int64_t i = 0; i < model->parameter_count; i++) {
        const llmc_tensor_info *info = &model->parameters[i].info;
        if (model->parameters[i].frozen) continue;
        if (stage_of(info) == LLMC_STAGE_EMBEDDINGS) return 0;
        if (info->layer >= 0) count = llmc_min(count, info->layer);
    }
    return count;
}

static void add_to_bucket(llmc_model *model, const llmc_parameter *parameter) {
    llmc_bucket own = {.first = parameter, .stage = stage_of(&parameter->info)};
    if (parameter->placement != LLMC_REPLICATED) {
        own.elements = parameter->stored_rows * parameter->info.columns;
        model->buckets[model->bucket_count++] = own;
        return;
    }
    bool extends = false;
    if (model->bucket_count > 0) {
        const llmc_bucket *last = &model->buckets[model->bucket_count - 1];
        extends = last->stage == own.stage && last->first->placement == LLMC_REPLICATED;
    }
    if (!extends) model->buckets[model->bucket_count++] = own;
    model->buckets[model->bucket_count - 1].elements += stored_elements(parameter);
}

static llmc_status fill_table(llmc_model *model, int64_t *owned, llmc_error *error) {
    LLMC_TRY(list_tensors(model, true, error));
    LLMC_TRY(list_tensors(model, false, error));
    for (int64_t i = 0; i < model->parameter_count; i++) {
        llmc_parameter *parameter = &model->parameters[i];
        llmc_tensor_role bias = llmc_role_of(&model->config, parameter->info.role).bias;
        parameter->bias = bias ? llmc_parameters_of(model, parameter->info.layer)[bias] : &ABSENT;
        choose_placement(model, parameter);
        choose_muon_parts(model, parameter);
    }
    int64_t slack = choose_owners(model, owned);
    model->frozen_blocks = count_frozen_blocks(model);
    for (int64_t i = 0; i < model->parameter_count; i++) {
        llmc_parameter *parameter = &model->parameters[i];
        parameter->offset = model->weight_elements;
        model->weight_elements += weight_elements(model, parameter);
        if (parameter->frozen) continue;
        parameter->gradient_offset = model->gradient_elements;
        model->gradient_elements += stored_elements(parameter);
        parameter->state_offset = model->state_elements;
        model->state_elements += state_elements(model, parameter);
        parameter->second_moment_offset = model->second_moment_elements;
        if (!parameter->muon_rows[0]) {
            model->second_moment_elements += state_elements(model, parameter);
        }
        add_to_bucket(model, parameter);
    }
    // So that one memory plan holds for every rank. Muon's owners keep no second moment.
    model->state_elements += slack;
    if (model->options.optimizer != LLMC_OPTIMIZER_MUON) model->second_moment_elements += slack;
    LLMC_REQUIRE(model->gradient_elements > 0 || model->options.inference_only, error,
                 "every tensor is frozen: leave one to train, or set inference_only");
    return LLMC_OK;
}

llmc_status llmc_make_parameters(llmc_model *model, llmc_error *error) {
    size_t count = (size_t)llmc_tensor_count(&model->config);
    size_t slots = (size_t)(1 + model->config.layers) * LLMC_TENSOR_ROLES;
    model->parameters = calloc(count, sizeof *model->parameters);
    model->updated = calloc(count, sizeof *model->updated);
    model->buckets = calloc(count, sizeof *model->buckets);
    model->by_role = calloc(slots, sizeof(const llmc_parameter *));
    int64_t *owned = calloc((size_t)model->ranks, sizeof *owned);
    llmc_status status;
    if (model->parameters && model->updated && model->buckets && model->by_role && owned) {
        for (size_t i = 0; i < slots; i++) model->by_role[i] = &ABSENT;
        status = fill_table(model, owned, error);
    } else {
        status = LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory for the parameter table");
    }
    free(owned);
    return status;
}

// ---- Its pointers

static float *floats_at(void *buffer, int64_t offset) {
    return buffer ? (float *)buffer + offset : NULL;
}

static llmc_optimizer_tensor updated_part(const llmc_model *model,
                                          const llmc_parameter *parameter) {
    llmc_rows rows = llmc_updated_rows(model, parameter, model->rank);
    int64_t columns = parameter->info.columns;
    int64_t skipped = (rows.first - llmc_held_rows(model, parameter, model->rank).first) * columns;
    const int64_t *muon_rows = parameter->muon_rows;
    bool is_whole = rows.count == parameter->stored_rows;
    llmc_tensor_recipe recipe = llmc_recipe_of(&model->config, &model->options, &parameter->info);
    return (llmc_optimizer_tensor){
        .info = &parameter->info,
        .rows = rows.count,
        .elements = is_whole ? stored_elements(parameter) : rows.count * columns,
        .first_index = parameter->offset + skipped,
        .weight = llmc_element(parameter->weight, model->dtype, skipped),
        .gradient = parameter->gradient + skipped,
        .master = floats_at(model->master, parameter->state_offset),
        .first_moment = floats_at(model->first_moment, parameter->state_offset),
        .second_moment =
            floats_at(muon_rows[0] ? NULL : model->second_moment, parameter->second_moment_offset),
        .rate = recipe.rate,
        .decay = recipe.decay,
        .muon_rows = {muon_rows[0], muon_rows[1], muon_rows[2]},
    };
}

void llmc_bind_parameters(llmc_model *model) {
    for (int64_t i = 0; i < model->parameter_count; i++) {
        llmc_parameter *parameter = &model->parameters[i];
        parameter->weight = llmc_element(model->weights, model->dtype, parameter->offset);
        if (parameter->frozen || !model->gradients) continue;
        parameter->gradient = floats_at(model->gradients, parameter->gradient_offset);
        model->updated[i] = updated_part(model, parameter);
    }
}
