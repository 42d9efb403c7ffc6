// The tensors that a config has: their names, shapes, initial values and numbers.
#include <stdio.h>

#include "llmc/model/internal.h"

#define MATRIX(outputs, inputs) .is_matrix = true, .rows = (outputs), .columns = (inputs)
#define VECTOR(length) .rows = 1, .columns = (length)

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

llmc_role llmc_role_of(const llmc_config *config, llmc_tensor_role role) {
    return llmc_is_adapter_role(role) ? llmc_adapter_role(config, role, -1)
                                      : base_role(config, role);
}

// Tensors are numbered in the order of their roles: those outside the blocks, then each block's.
// An adapter's follow, so it changes no number of its base's.
typedef struct role_list {
    llmc_tensor_role roles[LLMC_TENSOR_ROLES];
    int64_t count;             // of roles
    int64_t tensors, elements; // over all the blocks
} role_list;

static role_list present_roles(const llmc_config *config, bool in_block) {
    role_list list = {0};
    int64_t repeats = in_block ? config->layers : 1;
    for (llmc_tensor_role role = 0; !llmc_is_adapter_role(role); role++) {
        llmc_role row = base_role(config, role);
        if (!row.present || row.in_block != in_block) continue;
        list.roles[list.count++] = role;
        list.tensors += repeats;
        list.elements += repeats * row.rows * row.columns;
    }
    return list;
}

int64_t llmc_parameter_count(const llmc_config *config) {
    return present_roles(config, false).elements + present_roles(config, true).elements +
           llmc_adapter_parameter_count(config);
}

int64_t llmc_tensor_count(const llmc_config *config) {
    return present_roles(config, false).tensors + present_roles(config, true).tensors +
           llmc_adapter_tensor_count(config);
}

int64_t llmc_tensor_find(const llmc_config *config, llmc_tensor_role role, int64_t layer) {
    role_list outside = present_roles(config, false), block = present_roles(config, true);
    if (llmc_is_adapter_role(role)) {
        int64_t index = llmc_adapter_tensor_find(config, role, layer);
        return index < 0 ? -1 : outside.tensors + block.tensors + index;
    }
    for (int64_t i = 0; i < outside.count; i++) {
        if (outside.roles[i] == role) return i;
    }
    if (layer < 0 || layer >= config->layers) return -1;
    for (int64_t i = 0; i < block.count; i++) {
        if (block.roles[i] == role) return outside.tensors + layer * block.count + i;
    }
    return -1;
}

llmc_status llmc_tensor_describe(const llmc_config *config, int64_t tensor, llmc_tensor_info *info,
                                 llmc_error *error) {
    LLMC_REQUIRE(config && info, error, "config or info is NULL");
    LLMC_TRY(LLMC_CHECK_SIZE(info, error));
    role_list outside = present_roles(config, false), block = present_roles(config, true);
    int64_t in_blocks = llmc_max(tensor, 0) - outside.tensors,
            in_adapter = in_blocks - block.tensors;
    LLMC_REQUIRE(tensor >= 0 && in_adapter < llmc_adapter_tensor_count(config), error,
                 "there is no tensor %lld: the model has %lld", (long long)tensor,
                 (long long)llmc_tensor_count(config));

    *info = (llmc_tensor_info){.size = sizeof *info, .layer = -1};
    if (in_adapter >= 0) {
        llmc_adapter_tensor_at(config, in_adapter, info);
    } else if (in_blocks >= 0) {
        info->role = block.roles[in_blocks % block.count];
        info->layer = in_blocks / block.count;
    } else {
        info->role = outside.roles[tensor];
    }
    llmc_role row = in_adapter >= 0 ? llmc_adapter_role(config, info->role, info->layer)
                                    : base_role(config, info->role);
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
