#include "llmc/model/tensors.h"

#include <stdio.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"

enum { FIRST_BLOCK_ROLE = LLMC_TENSOR_ATTENTION_NORM_WEIGHT, ALIGNED_ELEMENTS = 128 };

static const struct {
    const char *name;
    bool is_matrix;
} ROLES[LLMC_TENSOR_ROLES] = {
    [LLMC_TENSOR_TOKEN_EMBEDDING] = {"token_embedding", true},
    [LLMC_TENSOR_POSITION_EMBEDDING] = {"position_embedding", true},
    [LLMC_TENSOR_HEAD] = {"head", true},
    [LLMC_TENSOR_FINAL_NORM_WEIGHT] = {"final_norm.weight", false},
    [LLMC_TENSOR_FINAL_NORM_BIAS] = {"final_norm.bias", false},
    [LLMC_TENSOR_ATTENTION_NORM_WEIGHT] = {"attention_norm.weight", false},
    [LLMC_TENSOR_ATTENTION_NORM_BIAS] = {"attention_norm.bias", false},
    [LLMC_TENSOR_QKV_WEIGHT] = {"qkv.weight", true},
    [LLMC_TENSOR_QKV_BIAS] = {"qkv.bias", false},
    [LLMC_TENSOR_Q_NORM_WEIGHT] = {"q_norm.weight", false},
    [LLMC_TENSOR_K_NORM_WEIGHT] = {"k_norm.weight", false},
    [LLMC_TENSOR_ATTENTION_OUT_WEIGHT] = {"attention_out.weight", true},
    [LLMC_TENSOR_ATTENTION_OUT_BIAS] = {"attention_out.bias", false},
    [LLMC_TENSOR_MLP_NORM_WEIGHT] = {"mlp_norm.weight", false},
    [LLMC_TENSOR_MLP_NORM_BIAS] = {"mlp_norm.bias", false},
    [LLMC_TENSOR_MLP_UP_WEIGHT] = {"mlp_up.weight", true},
    [LLMC_TENSOR_MLP_UP_BIAS] = {"mlp_up.bias", false},
    [LLMC_TENSOR_MLP_DOWN_WEIGHT] = {"mlp_down.weight", true},
    [LLMC_TENSOR_MLP_DOWN_BIAS] = {"mlp_down.bias", false},
};

static llmc_tensor_place sized(bool present, int64_t rows, int64_t columns) {
    return (llmc_tensor_place){.rows = rows, .columns = present ? columns : 0};
}

static llmc_tensor_place shape_of(const llmc_config *config, llmc_tensor_role role) {
    bool gpt2 = llmc_is_gpt2(config);
    int64_t width = config->width;
    switch (role) {
    case LLMC_TENSOR_TOKEN_EMBEDDING: return sized(true, config->vocabulary, width);
    case LLMC_TENSOR_POSITION_EMBEDDING: return sized(gpt2, config->max_length, width);
    case LLMC_TENSOR_HEAD: return sized(config->untied_head, config->vocabulary, width);
    case LLMC_TENSOR_FINAL_NORM_WEIGHT:
    case LLMC_TENSOR_ATTENTION_NORM_WEIGHT:
    case LLMC_TENSOR_MLP_NORM_WEIGHT: return sized(true, 1, width);
    case LLMC_TENSOR_FINAL_NORM_BIAS:
    case LLMC_TENSOR_ATTENTION_NORM_BIAS:
    case LLMC_TENSOR_MLP_NORM_BIAS:
    case LLMC_TENSOR_MLP_DOWN_BIAS: return sized(gpt2, 1, width);
    case LLMC_TENSOR_QKV_WEIGHT: return sized(true, llmc_qkv_width(config), width);
    case LLMC_TENSOR_QKV_BIAS: return sized(config->qkv_bias, 1, llmc_qkv_width(config));
    case LLMC_TENSOR_Q_NORM_WEIGHT:
    case LLMC_TENSOR_K_NORM_WEIGHT: return sized(config->qk_norm, 1, config->head_size);
    case LLMC_TENSOR_ATTENTION_OUT_WEIGHT: return sized(true, width, llmc_q_width(config));
    case LLMC_TENSOR_ATTENTION_OUT_BIAS: return sized(config->attention_output_bias, 1, width);
    case LLMC_TENSOR_MLP_UP_WEIGHT: return sized(true, llmc_up_width(config), width);
    case LLMC_TENSOR_MLP_UP_BIAS: return sized(gpt2, 1, llmc_up_width(config));
    case LLMC_TENSOR_MLP_DOWN_WEIGHT: return sized(true, width, config->mlp_width);
    }
    return sized(false, 0, 0);
}

// Appends `copies` runs of the matrices, or the vectors, among roles [first, stop).
static void append(llmc_tensor_layout *layout, bool matrices, int first, int stop, int64_t copies,
                   int64_t pieces) {
    int64_t run = 0;
    for (int role = first; role < stop; role++) {
        if (ROLES[role].is_matrix != matrices) continue;
        llmc_tensor_place *place = &layout->of[role];
        place->offset = layout->elements + run;
        run += llmc_round_up(place->rows * place->columns, ALIGNED_ELEMENTS);
    }
    run = llmc_round_up(run, pieces * ALIGNED_ELEMENTS);
    for (int role = first; role < stop && role >= FIRST_BLOCK_ROLE; role++) {
        if (ROLES[role].is_matrix == matrices) layout->of[role].layer_stride = run;
    }
    layout->elements += copies * run;
}

llmc_tensor_layout llmc_tensor_layout_of(const llmc_config *config, int64_t head_rows,
                                         int64_t pieces) {
    llmc_tensor_layout layout = {0};
    for (int role = 0; role < LLMC_TENSOR_ROLES; role++) layout.of[role] = shape_of(config, role);
    layout.of[config->untied_head ? LLMC_TENSOR_HEAD : LLMC_TENSOR_TOKEN_EMBEDDING].rows =
        head_rows;
    for (int role = 0; role <= LLMC_TENSOR_HEAD; role++) {
        append(&layout, true, role, role + 1, 1, pieces);
    }
    append(&layout, true, FIRST_BLOCK_ROLE, LLMC_TENSOR_ROLES, config->layers, pieces);
    layout.matrix_elements = layout.elements;
    append(&layout, false, 0, FIRST_BLOCK_ROLE, 1, 1);
    append(&layout, false, FIRST_BLOCK_ROLE, LLMC_TENSOR_ROLES, config->layers, 1);
    layout.elements = llmc_round_up(layout.elements, pieces * ALIGNED_ELEMENTS);
    return layout;
}

// Tensors are numbered by role: those outside the blocks, then block by block.
static int64_t count_present(const llmc_config *config, int first, int stop) {
    int64_t count = 0;
    for (int role = first; role < stop; role++) count += shape_of(config, role).columns > 0;
    return count;
}

static llmc_tensor_role nth_present(const llmc_config *config, int first, int64_t n) {
    int role = first;
    while (count_present(config, first, role + 1) <= n) role++;
    return role;
}

int64_t llmc_parameter_count(const llmc_config *config) {
    int64_t count = 0;
    for (int role = 0; role < LLMC_TENSOR_ROLES; role++) {
        llmc_tensor_place shape = shape_of(config, role);
        count += shape.rows * shape.columns * (role < FIRST_BLOCK_ROLE ? 1 : config->layers);
    }
    return count;
}

int64_t llmc_tensor_count(const llmc_config *config) {
    return count_present(config, 0, FIRST_BLOCK_ROLE) +
           config->layers * count_present(config, FIRST_BLOCK_ROLE, LLMC_TENSOR_ROLES);
}

int64_t llmc_tensor_find(const llmc_config *config, llmc_tensor_role role, int64_t layer) {
    if (!shape_of(config, role).columns) return -1;
    int64_t before = count_present(config, 0, (int)role);
    if ((int)role < FIRST_BLOCK_ROLE) return before;
    if (layer < 0 || layer >= config->layers) return -1;
    return before + layer * count_present(config, FIRST_BLOCK_ROLE, LLMC_TENSOR_ROLES);
}

llmc_status llmc_tensor_describe(const llmc_config *config, int64_t tensor, llmc_tensor_info *info,
                                 llmc_error *error) {
    LLMC_REQUIRE(config && info, error, "config or info is NULL");
    LLMC_REQUIRE(tensor >= 0 && tensor < llmc_tensor_count(config), error,
                 "there is no tensor %lld: the model has %lld", (long long)tensor,
                 (long long)llmc_tensor_count(config));
    llmc_tensor_info own = {.size = sizeof own, .layer = -1};
    int64_t in_blocks = tensor - count_present(config, 0, FIRST_BLOCK_ROLE);
    if (in_blocks < 0) {
        own.role = nth_present(config, 0, tensor);
        snprintf(own.name, sizeof own.name, "%s", ROLES[own.role].name);
    } else {
        int64_t each = llmc_max(1, count_present(config, FIRST_BLOCK_ROLE, LLMC_TENSOR_ROLES));
        own.layer = in_blocks / each;
        own.role = nth_present(config, FIRST_BLOCK_ROLE, in_blocks % each);
        snprintf(own.name, sizeof own.name, "block.%d.%s", (int)own.layer, ROLES[own.role].name);
    }
    llmc_tensor_place shape = shape_of(config, own.role);
    own.rows = shape.rows;
    own.columns = shape.columns;
    own.is_matrix = ROLES[own.role].is_matrix;
    LLMC_TRY(LLMC_CHECK_SIZE(info, error));
    *info = own;
    return LLMC_OK;
}
