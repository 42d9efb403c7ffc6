// LoRA: a frozen matrix W acts as W + alpha / rank * B A, where A is (rank, inputs) and B is
// (outputs, rank). The sum is never formed: see llmc_lora in backend.h.
#include <stdio.h>

#include "llmc/model/internal.h"

const llmc_linear_roles llmc_linear_layers[LLMC_LINEAR_LAYERS] = {
    {LLMC_TENSOR_QKV_WEIGHT, LLMC_TENSOR_QKV_LORA_A, LLMC_TENSOR_QKV_LORA_B},
    {LLMC_TENSOR_ATTENTION_OUT_WEIGHT, LLMC_TENSOR_ATTENTION_OUT_LORA_A,
     LLMC_TENSOR_ATTENTION_OUT_LORA_B},
    {LLMC_TENSOR_MLP_UP_WEIGHT, LLMC_TENSOR_MLP_UP_LORA_A, LLMC_TENSOR_MLP_UP_LORA_B},
    {LLMC_TENSOR_MLP_DOWN_WEIGHT, LLMC_TENSOR_MLP_DOWN_LORA_A, LLMC_TENSOR_MLP_DOWN_LORA_B},
};

int llmc_linear_layer_of(llmc_tensor_role role) {
    for (int layer = 0; layer < LLMC_LINEAR_LAYERS; layer++) {
        const llmc_linear_roles *roles = &llmc_linear_layers[layer];
        if (role == roles->weight || role == roles->a || role == roles->b) return layer;
    }
    return -1;
}

// ---- Modules and targets

llmc_modules llmc_modules_of(const llmc_config *config, int layer) {
    const int64_t Q = llmc_q_width(config), KV = llmc_kv_width(config);
    const int64_t C = config->width, F = config->mlp_width, GATE = llmc_up_width(config) - F;
    const struct {
        uint32_t target;
        int64_t rows;
    } shares[LLMC_LINEAR_LAYERS][LLMC_MAX_LORA_PARTS] = {
        {{LLMC_LORA_Q, Q}, {LLMC_LORA_K, KV}, {LLMC_LORA_V, KV}},
        {{LLMC_LORA_ATTENTION_OUT, C}},
        {{LLMC_LORA_GATE, GATE}, {LLMC_LORA_UP, F}},
        {{LLMC_LORA_DOWN, C}},
    };
    const char *const *names =
        llmc_family_of(config)->hf_naming->tensors[llmc_linear_layers[layer].weight];
    llmc_modules modules = {0};
    for (int64_t i = 0, row = 0; i < LLMC_MAX_LORA_PARTS; row += shares[layer][i++].rows) {
        if (shares[layer][i].rows == 0) continue;
        const char *name = names[modules.count];
        if (name) { // otherwise the family keeps these rows in the module before
            llmc_module *next = &modules.at[modules.count++];
            snprintf(next->name, sizeof next->name, "%.*s", (int)(strlen(name) - strlen(".weight")),
                     name);
            next->first_row = row;
        }
        modules.at[modules.count - 1].targets |= shares[layer][i].target;
        modules.at[modules.count - 1].rows += shares[layer][i].rows;
    }
    return modules;
}

llmc_modules llmc_adapted_modules(const llmc_config *config, int layer) {
    llmc_modules adapted = {0};
    if (!config->lora_rank) return adapted;
    llmc_modules all = llmc_modules_of(config, layer);
    for (int i = 0; i < all.count; i++) {
        if (all.at[i].targets & config->lora_targets) adapted.at[adapted.count++] = all.at[i];
    }
    return adapted;
}

bool llmc_names_module(const char *name, size_t length, const char *module) {
    size_t whole = strlen(module);
    return length > 0 && length <= whole && strncmp(module + whole - length, name, length) == 0 &&
           (length == whole || module[whole - length - 1] == '.');
}

static uint32_t targets_named(const llmc_config *config, const char *name, size_t length) {
    bool is_all = llmc_names_module(name, length, "all-linear");
    uint32_t targets = 0;
    for (int layer = 0; layer < LLMC_LINEAR_LAYERS; layer++) {
        llmc_modules modules = llmc_modules_of(config, layer);
        for (const llmc_module *module = modules.at; module < modules.at + modules.count;
             module++) {
            if (is_all || llmc_names_module(name, length, module->name)) targets |= module->targets;
        }
    }
    return targets;
}

static llmc_status refuse_target(const llmc_config *config, const char *name, size_t length,
                                 llmc_error *error) {
    llmc_set_message(error, "\"%.*s\" is no linear layer of a %s block; there are all-linear",
                     (int)length, name, llmc_family_of(config)->name);
    for (int layer = 0; layer < LLMC_LINEAR_LAYERS; layer++) {
        llmc_modules modules = llmc_modules_of(config, layer);
        for (int i = 0; i < modules.count; i++) {
            llmc_set_message(error, "%s, %s", llmc_message(error), modules.at[i].name);
        }
    }
    return LLMC_ERROR_ARGUMENT;
}

llmc_status llmc_parse_lora_targets(const llmc_config *config, const char *list, uint32_t *targets,
                                    llmc_error *error) {
    *targets = 0;
    do {
        size_t length = strcspn(list, ", ");
        uint32_t named = targets_named(config, list, length);
        if (!named) return refuse_target(config, list, length, error);
        *targets |= named;
        list += length + strspn(list + length, ", ");
    } while (*list);
    return LLMC_OK;
}

llmc_status llmc_complete_adapter(llmc_config *config, llmc_error *error) {
    LLMC_REQUIRE(config->lora_rank >= 0 && config->lora_rank <= LLMC_MAX_LORA_RANK, error,
                 "the LoRA rank is %lld; it must be from 1 to %d, or 0 for no adapter",
                 (long long)config->lora_rank, LLMC_MAX_LORA_RANK);
    if (!config->lora_rank) {
        LLMC_REQUIRE(config->lora_alpha == 0 && !config->lora_targets, error,
                     "lora_alpha and lora_targets need a lora_rank");
        return LLMC_OK;
    }
    if (config->lora_alpha == 0) config->lora_alpha = 2 * (double)config->lora_rank;
    LLMC_REQUIRE(config->lora_alpha > 0 && isfinite((float)config->lora_alpha), error,
                 "the LoRA alpha is %g; it must be above 0", config->lora_alpha);
    if (!config->lora_targets) {
        LLMC_TRY(llmc_parse_lora_targets(config, "all-linear", &config->lora_targets, error));
    }
    uint32_t whole_modules = 0;
    for (int layer = 0; layer < LLMC_LINEAR_LAYERS; layer++) {
        llmc_modules modules = llmc_adapted_modules(config, layer);
        for (int i = 0; i < modules.count; i++) whole_modules |= modules.at[i].targets;
    }
    LLMC_REQUIRE(config->lora_targets == whole_modules, error,
                 "lora_targets is %#x, which is no set of the %s family's matrices",
                 (unsigned)config->lora_targets, llmc_family_of(config)->name);
    return LLMC_OK;
}

int64_t llmc_first_saved_tensor(const llmc_config *config) {
    llmc_config base = llmc_without_adapter(*config);
    return config->lora_rank ? llmc_tensor_count(&base) : 0;
}

int64_t llmc_saved_parameter_count(const llmc_config *config) {
    llmc_config base = llmc_without_adapter(*config);
    return llmc_parameter_count(config) - (config->lora_rank ? llmc_parameter_count(&base) : 0);
}

// ---- In a model

llmc_lora_base *llmc_model_base(llmc_model *model) { return &model->base; }

llmc_lora llmc_lora_of(const llmc_model *model, const llmc_parameter *weight) {
    const llmc_config *config = &model->config;
    int layer = llmc_linear_layer_of(weight->info.role);
    llmc_modules modules = llmc_adapted_modules(config, layer);
    if (modules.count == 0) return (llmc_lora){0};
    const llmc_parameter **w = llmc_parameters_of(model, weight->info.layer);
    const llmc_parameter *a = w[llmc_linear_layers[layer].a], *b = w[llmc_linear_layers[layer].b];
    llmc_lora lora = {.parts = modules.count,
                      .rank = config->lora_rank,
                      .scale = (float)(config->lora_alpha / (double)config->lora_rank),
                      .a = a->weight,
                      .da = a->gradient,
                      .hidden = model->blocks[weight->info.layer].lora_hidden[layer],
                      .dhidden = model->dlora_hidden};
    for (int64_t i = 0, at = 0; i < modules.count; at += modules.at[i++].rows * lora.rank) {
        lora.part[i] = (llmc_lora_part){.first_output = modules.at[i].first_row,
                                        .outputs = modules.at[i].rows,
                                        .b = llmc_element(b->weight, model->dtype, at),
                                        .db = b->gradient ? b->gradient + at : NULL};
    }
    return lora;
}
