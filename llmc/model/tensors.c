// The tensors that a config has: their names, shapes, initial values and numbers.
#include <stdio.h>

#include "llmc/model/internal.h"

#define MATRIX(outputs, inputs) .is_matrix = true, .rows = (outputs), .columns = (inputs)
#define VECTOR(length) .rows = 1, .columns = (length)

static bool is_adapter(llmc_tensor_role role) {
    return role >= LLMC_TENSOR_QKV_LORA_A && (int)role < LLMC_TENSOR_ROLES;
}

static llmc_role base_role(const llmc_config *config, llmc_tensor_role role) {
    const llmc_family_traits *family = llmc_family_of(config);
    const int64_t V = config->vocabulary, C = config->width, HS = config->head_size;
    const int64_t QKV = llmc_qkv_width(config), UP = llmc_up_width(config);
    // GPT-2's initialization. Two projections in each block add to the residual stream, and start
    // smaller so that its variance does not grow with depth.
    const float usual = 0.02f, residual = (float)(0.02 / sqrt(2.0 * (double)config->layers));
    const float unit = 1 - family->norm_offset; // the weight with which a norm scales by 1
    const bool always = true, outside = false, block = true;

    // clang-format off
    const llmc_role roles[LLMC_TENSOR_ROLES] = {
        [LLMC_TENSOR_TOKEN_EMBEDDING] =
            {"token_embedding", always, outside, MATRIX(V, C), .deviation = usual},
        [LLMC_TENSOR_POSITION_EMBEDDING] =
            {"position_embedding", !family->rope, outside, MATRIX(config->max_length, C),
             .deviation = usual},
        [LLMC_TENSOR_HEAD] =
            {"head", config->untied_head, outside, MATRIX(V, C), .deviation = usual},
        [LLMC_TENSOR_FINAL_NORM_WEIGHT] =
            {"final_norm.weight", always, outside, VECTOR(C), .mean = unit,
             .bias = LLMC_TENSOR_FINAL_NORM_BIAS},
        [LLMC_TENSOR_FINAL_NORM_BIAS] = {"final_norm.bias", family->layer_norm, outside, VECTOR(C)},

        [LLMC_TENSOR_ATTENTION_NORM_WEIGHT] =
            {"attention_norm.weight", always, block, VECTOR(C), .mean = unit,
             .bias = LLMC_TENSOR_ATTENTION_NORM_BIAS},
        [LLMC_TENSOR_ATTENTION_NORM_BIAS] =
            {"attention_norm.bias", family->layer_norm, block, VECTOR(C)},
        [LLMC_TENSOR_QKV_WEIGHT] =
            {"qkv.weight", always, block, MATRIX(QKV, C), .deviation = usual,
             .bias = LLMC_TENSOR_QKV_BIAS},
        [LLMC_TENSOR_QKV_BIAS] = {"qkv.bias", config->qkv_bias, block, VECTOR(QKV)},
        [LLMC_TENSOR_Q_NORM_WEIGHT] =
            {"q_norm.weight", config->qk_norm, block, VECTOR(HS), .mean = unit},
        [LLMC_TENSOR_K_NORM_WEIGHT] =
            {"k_norm.weight", config->qk_norm, block, VECTOR(HS), .mean = unit},
        [LLMC_TENSOR_ATTENTION_OUT_WEIGHT] =
            {"attention_out.weight", always, block, MATRIX(C, llmc_q_width(config)),
             .deviation = residual, .bias = LLMC_TENSOR_ATTENTION_OUT_BIAS},
        [LLMC_TENSOR_ATTENTION_OUT_BIAS] =
            {"attention_out.bias", config->attention_output_bias, block, VECTOR(C)},

        [LLMC_TENSOR_MLP_NORM_WEIGHT] =
            {"mlp_norm.weight", always, block, VECTOR(C), .mean = unit,
             .bias = LLMC_TENSOR_MLP_NORM_BIAS},
        [LLMC_TENSOR_MLP_NORM_BIAS] = {"mlp_norm.bias", family->layer_norm, block, VECTOR(C)},
        [LLMC_TENSOR_MLP_UP_WEIGHT] =
            {"mlp_up.weight", always, block, MATRIX(UP, C), .deviation = usual,
             .bias = LLMC_TENSOR_MLP_UP_BIAS},
        [LLMC_TENSOR_MLP_UP_BIAS] = {"mlp_up.bias", family->mlp_bias, block, VECTOR(UP)},
        [LLMC_TENSOR_MLP_DOWN_WEIGHT] =
            {"mlp_down.weight", always, block, MATRIX(C, config->mlp_width), .deviation = residual,
             .bias = LLMC_TENSOR_MLP_DOWN_BIAS},
        [LLMC_TENSOR_MLP_DOWN_BIAS] = {"mlp_down.bias", family->mlp_bias, block, VECTOR(C)},

        [LLMC_TENSOR_ATTENTION_OUT_NORM_WEIGHT] =
            {"attention_out_norm.weight", family->sandwich_norms, block, VECTOR(C), .mean = unit},
        [LLMC_TENSOR_MLP_OUT_NORM_WEIGHT] =
            {"mlp_out_norm.weight", family->sandwich_norms, block, VECTOR(C), .mean = unit},
    };
    // clang-format on
    return (unsigned)role < LLMC_TENSOR_ROLES ? roles[role] : (llmc_role){0};
}

// B starts as zeros, so a new adapter changes nothing. A has the variance that PEFT gives it.
static llmc_role adapter_role(const llmc_config *config, llmc_tensor_role role) {
    static const char *const NAMES[] = {
        "qkv.lora_a",    "qkv.lora_b",    "attention_out.lora_a", "attention_out.lora_b",
        "mlp_up.lora_a", "mlp_up.lora_b", "mlp_down.lora_a",      "mlp_down.lora_b"};
    int layer = llmc_linear_layer_of(role);
    llmc_modules targets = llmc_adapted_modules(config, layer);
    llmc_role row = {NAMES[role - LLMC_TENSOR_QKV_LORA_A], .present = targets.count > 0,
                     .in_block = true, .is_matrix = true};
    if (role == llmc_linear_layers[layer].a) {
        row.rows = targets.count * config->lora_rank;
        row.columns = base_role(config, llmc_linear_layers[layer].weight).columns;
        row.deviation = (float)(1 / sqrt(3.0 * (double)row.columns));
    } else {
        for (int i = 0; i < targets.count; i++) row.rows += targets.at[i].rows;
        row.columns = config->lora_rank;
    }
    return row;
}

llmc_role llmc_role_of(const llmc_config *config, llmc_tensor_role role) {
    return is_adapter(role) ? adapter_role(config, role) : base_role(config, role);
}

// Tensors are numbered section by section, and in the order of their roles. The last two sections
// go block by block. An adapter thus changes no number of its base's.
typedef enum section { OUTSIDE, BLOCKS, ADAPTER, SECTIONS } section;

typedef struct role_list {
    llmc_tensor_role roles[LLMC_TENSOR_ROLES];
    int64_t count;             // of roles
    int64_t tensors, elements; // over all the blocks
} role_list;

static role_list present_roles(const llmc_config *config, section wanted) {
    role_list list = {0};
    int64_t repeats = wanted == OUTSIDE ? 1 : config->layers;
    for (llmc_tensor_role role = 0; (int)role < LLMC_TENSOR_ROLES; role++) {
        if (is_adapter(role) != (wanted == ADAPTER)) continue;
        llmc_role row = llmc_role_of(config, role);
        if (!row.present || row.in_block != (wanted != OUTSIDE)) continue;
        list.roles[list.count++] = role;
        list.tensors += repeats;
        list.elements += repeats * row.rows * row.columns;
    }
    return list;
}

int64_t llmc_parameter_count(const llmc_config *config) {
    int64_t count = 0;
    for (section part = 0; part < SECTIONS; part++) count += present_roles(config, part).elements;
    return count;
}

int64_t llmc_tensor_count(const llmc_config *config) {
    int64_t count = 0;
    for (section part = 0; part < SECTIONS; part++) count += present_roles(config, part).tensors;
    return count;
}

int64_t llmc_tensor_find(const llmc_config *config, llmc_tensor_role role, int64_t layer) {
    if (!llmc_role_of(config, role).in_block) layer = 0;
    if (layer < 0 || layer >= config->layers) return -1;
    int64_t first = 0;
    for (section part = 0; part < SECTIONS; part++) {
        role_list list = present_roles(config, part);
        for (int64_t i = 0; i < list.count; i++) {
            if (list.roles[i] == role) return first + layer * list.count + i;
        }
        first += list.tensors;
    }
    return -1;
}

llmc_status llmc_tensor_describe(const llmc_config *config, int64_t tensor, llmc_tensor_info *info,
                                 llmc_error *error) {
    LLMC_REQUIRE(config && info, error, "config or info is NULL");
    LLMC_TRY(LLMC_CHECK_SIZE(info, error));
    section part = OUTSIDE;
    role_list list = present_roles(config, part);
    int64_t index = tensor; // within the section
    while (index >= list.tensors && part < ADAPTER) {
        index -= list.tensors;
        list = present_roles(config, ++part);
    }
    LLMC_REQUIRE(index >= 0 && index < list.tensors, error,
                 "there is no tensor %lld: the model has %lld", (long long)tensor,
                 (long long)llmc_tensor_count(config));

    *info = (llmc_tensor_info){.size = sizeof *info,
                               .role = list.roles[index % list.count],
                               .layer = part == OUTSIDE ? -1 : index / list.count};
    llmc_role row = llmc_role_of(config, info->role);
    info->rows = row.rows;
    info->columns = row.columns;
    info->is_matrix = row.is_matrix;
    if (row.in_block) {
        snprintf(info->name, sizeof info->name, "block.%d.%s", (int)info->layer, row.name);
    } else {
        snprintf(info->name, sizeof info->name, "%s", row.name);
    }
    return LLMC_OK;
}
