// LoRA: a frozen matrix W acts as W + alpha / rank * B A, where A is (rank, inputs) and B is
// (outputs, rank). The sum is never formed: see llmc_lora in backend.h.
#include <fnmatch.h>
#include <stdio.h>

#include "llmc/model/internal.h"

#define LAYER(weight, adapter, targets, name)                                                      \
    {                                                                                              \
        LLMC_TENSOR_##weight, LLMC_TENSOR_##adapter##_LORA_A, LLMC_TENSOR_##adapter##_LORA_B,      \
            targets, name ".lora_a", name ".lora_b"                                                \
    }

const llmc_linear_layer llmc_linear_layers[LLMC_LINEAR_LAYERS] = {
    LAYER(QKV_WEIGHT, QKV, LLMC_LORA_Q | LLMC_LORA_K | LLMC_LORA_V, "qkv"),
    LAYER(ATTENTION_OUT_WEIGHT, ATTENTION_OUT, LLMC_LORA_ATTENTION_OUT, "attention_out"),
    LAYER(MLP_UP_WEIGHT, MLP_UP, LLMC_LORA_GATE | LLMC_LORA_UP, "mlp_up"),
    LAYER(MLP_DOWN_WEIGHT, MLP_DOWN, LLMC_LORA_DOWN, "mlp_down"),
    LAYER(TOKEN_EMBEDDING, EMBEDDING, LLMC_LORA_EMBEDDING, "token_embedding"),
    LAYER(HEAD, HEAD, LLMC_LORA_HEAD, "head"),
};

int llmc_linear_layer_of(llmc_tensor_role role) {
    for (int layer = 0; layer < LLMC_LINEAR_LAYERS; layer++) {
        const llmc_linear_layer *roles = &llmc_linear_layers[layer];
        if (role == roles->weight || role == roles->a || role == roles->b) return layer;
    }
    return -1;
}

// ---- Modules

llmc_modules llmc_modules_of(const llmc_config *config, int layer, int64_t block) {
    const int64_t Q = llmc_q_width(config), KV = llmc_kv_width(config), V = config->vocabulary;
    const int64_t C = config->width, F = config->mlp_width, GATE = llmc_up_width(config) - F;
    const struct {
        uint32_t target;
        int64_t rows;
    } shares[LLMC_LINEAR_LAYERS][LLMC_MAX_LORA_PARTS] = {
        {{LLMC_LORA_Q, Q}, {LLMC_LORA_K, KV}, {LLMC_LORA_V, KV}},
        {{LLMC_LORA_ATTENTION_OUT, C}},
        {{LLMC_LORA_GATE, GATE}, {LLMC_LORA_UP, F}},
        {{LLMC_LORA_DOWN, C}},
        {{LLMC_LORA_EMBEDDING, V}},
        {{LLMC_LORA_HEAD, V}},
    };
    const char *const *names =
        llmc_family_of(config)->hf_naming->tensors[llmc_linear_layers[layer].weight];
    llmc_modules modules = {0};
    for (int64_t i = 0, row = 0; i < LLMC_MAX_LORA_PARTS; row += shares[layer][i++].rows) {
        if (shares[layer][i].rows == 0) continue;
        const char *name = names[modules.count];
        if (name) { // otherwise the family keeps these rows in the module before
            llmc_module *next = &modules.at[modules.count++];
            *next = (llmc_module){.block = block, .first_row = row};
            snprintf(next->name, sizeof next->name, "%.*s", (int)(strlen(name) - strlen(".weight")),
                     name);
        }
        modules.at[modules.count - 1].targets |= shares[layer][i].target;
        modules.at[modules.count - 1].rows += shares[layer][i].rows;
    }
    return modules;
}

static uint32_t targets_in(const llmc_config *config, int64_t block) {
    bool may_skip = block >= 0 && block < LLMC_MAX_LORA_LAYERS;
    return config->lora_targets & ~(uint32_t)(may_skip ? config->lora_skipped[block] : 0);
}

llmc_modules llmc_adapted_modules(const llmc_config *config, int layer, int64_t block) {
    llmc_modules adapted = {0};
    uint32_t targets = targets_in(config, block) & llmc_linear_layers[layer].targets;
    if (!targets) return adapted;
    llmc_modules all = llmc_modules_of(config, layer, block);
    for (int i = 0; i < all.count; i++) {
        if (all.at[i].targets & targets) adapted.at[adapted.count++] = all.at[i];
    }
    return adapted;
}

bool llmc_module_at(const llmc_config *config, int64_t index, llmc_module *module) {
    llmc_module of_block[LLMC_BLOCK_LAYERS * LLMC_MAX_LORA_PARTS];
    int count = 0;
    for (int layer = 0; layer < LLMC_BLOCK_LAYERS; layer++) {
        llmc_modules modules = llmc_modules_of(config, layer, 0);
        for (int i = 0; i < modules.count; i++) of_block[count++] = modules.at[i];
    }
    int64_t outside = index - count * config->layers;
    if (outside < 0) {
        *module = of_block[index % count];
        module->block = index / count;
        return true;
    }
    if (outside >= LLMC_LINEAR_LAYERS - LLMC_BLOCK_LAYERS) return false;
    *module = llmc_modules_of(config, LLMC_BLOCK_LAYERS + (int)outside, -1).at[0];
    return true;
}

llmc_module_name llmc_module_path(const llmc_config *config, const llmc_lora_base *base,
                                  const llmc_module *module) {
    const llmc_hf_naming *naming = llmc_family_of(config)->hf_naming;
    const char *prefix = base && base->has_vision_tower ? "model.language_model." : naming->prefix;
    llmc_module_name path;
    if (module->block >= 0) {
        snprintf(path.text, sizeof path.text, "%s%s.%d.%s", prefix, naming->blocks,
                 (int)module->block, module->name);
    } else {
        snprintf(path.text, sizeof path.text, "%s%s",
                 module->targets == LLMC_LORA_HEAD ? "" : prefix, module->name);
    }
    return path;
}

// ---- Targets

bool llmc_is_target(const llmc_config *config, const llmc_module *module) {
    uint32_t targets = targets_in(config, module->block);
    return module->targets & (targets & LLMC_LORA_TIED_HEAD ? targets | LLMC_LORA_HEAD : targets);
}

int64_t llmc_blocks_with_target(const llmc_config *config, llmc_module module) {
    if (module.block < 0) return llmc_is_target(config, &module);
    int64_t count = 0;
    for (module.block = 0; module.block < config->layers; module.block++) {
        count += llmc_is_target(config, &module);
    }
    return count;
}

void llmc_clear_targets(llmc_config *config) {
    config->lora_targets = 0;
    memset(config->lora_skipped, LLMC_LORA_ALL_LINEAR, sizeof config->lora_skipped);
}

void llmc_add_target(llmc_config *config, const llmc_module *module) {
    config->lora_targets |= module->targets;
    if (module->block < 0 || module->block >= LLMC_MAX_LORA_LAYERS) return;
    config->lora_skipped[module->block] &= (uint8_t)~module->targets;
}

void llmc_tie_adapters(llmc_config *config) {
    const uint32_t both = LLMC_LORA_EMBEDDING | LLMC_LORA_HEAD;
    if (config->untied_head || (config->lora_targets & both) != both) return;
    config->lora_targets ^= LLMC_LORA_HEAD | LLMC_LORA_TIED_HEAD;
}

static bool matches(const llmc_config *config, const char *pattern, const llmc_module *module) {
    if (strcmp(pattern, "all-linear") == 0) return module->block >= 0;
    llmc_module_name path = llmc_module_path(config, NULL, module);
    for (const char *part = path.text; *part; part++) {
        if ((part == path.text || part[-1] == '.') && fnmatch(pattern, part, 0) == 0) return true;
    }
    return false;
}

static llmc_status add_matches(llmc_config *config, const char *pattern, llmc_error *error) {
    bool found = false;
    llmc_module module;
    for (int64_t i = 0; llmc_module_at(config, i, &module); i++) {
        if (!matches(config, pattern, &module)) continue;
        llmc_add_target(config, &module);
        found = true;
    }
    if (found) return LLMC_OK;
    llmc_set_message(error, "\"%s\" names no matrix of this model; there are all-linear", pattern);
    for (int64_t i = 0; llmc_module_at(config, i, &module); i++) {
        if (module.block <= 0) llmc_set_message(error, "%s, %s", llmc_message(error), module.name);
    }
    const char *blocks = llmc_family_of(config)->hf_naming->blocks;
    return LLMC_FAIL(error, LLMC_ERROR_ARGUMENT, "%s, and each block's own, from %s.0.* to %s.%d.*",
                     llmc_message(error), blocks, blocks, (int)config->layers - 1);
}

llmc_status llmc_parse_lora_targets(llmc_config *config, const char *list, llmc_error *error) {
    llmc_clear_targets(config);
    do {
        char pattern[128];
        size_t length = strcspn(list, ", ");
        snprintf(pattern, sizeof pattern, "%.*s", (int)length, list);
        LLMC_TRY(add_matches(config, pattern, error));
        list += length + strspn(list + length, ", ");
    } while (*list);
    llmc_tie_adapters(config);
    return LLMC_OK;
}

llmc_config llmc_without_adapter(llmc_config config) {
    return llmc_with_adapter_of(config, &(llmc_config){0});
}

// Gives equal adapters equal fields: lora_targets has only what some layer keeps, and lora_skipped
// only what the model has.
static llmc_status complete_targets(llmc_config *config, llmc_error *error) {
    const llmc_family_traits *family = llmc_family_of(config);
    uint32_t asked = config->lora_targets ? config->lora_targets : LLMC_LORA_ALL_LINEAR;
    if ((asked & LLMC_LORA_ALL_LINEAR) == LLMC_LORA_ALL_LINEAR &&
        !llmc_is_gated(family->activation)) {
        asked &= ~(uint32_t)LLMC_LORA_GATE;
    }
    config->lora_targets = asked;
    uint32_t known = LLMC_LORA_TIED_HEAD, kept = asked & LLMC_LORA_TIED_HEAD;
    llmc_module module;
    for (int64_t i = 0; llmc_module_at(config, i, &module); i++) {
        uint32_t own = targets_in(config, module.block) & module.targets;
        if (own && own != module.targets) break; // GPT-2's q, k and v go together
        known |= module.targets;
        kept |= own;
    }
    LLMC_REQUIRE(kept && !(asked & ~known) && (known & LLMC_LORA_HEAD), error,
                 "lora_targets is %#x, which less lora_skipped is no set of the %s family's "
                 "matrices",
                 (unsigned)asked, family->name);
    bool may_tie = !config->untied_head && (kept & LLMC_LORA_EMBEDDING) && !(kept & LLMC_LORA_HEAD);
    LLMC_REQUIRE(may_tie || !(kept & LLMC_LORA_TIED_HEAD), error,
                 "LLMC_LORA_TIED_HEAD needs a tied head and LLMC_LORA_EMBEDDING, and excludes "
                 "LLMC_LORA_HEAD");
    config->lora_targets = kept;
    for (int64_t block = 0; block < LLMC_MAX_LORA_LAYERS; block++) {
        config->lora_skipped[block] &= block < config->layers ? kept & LLMC_LORA_ALL_LINEAR : 0;
    }
    return LLMC_OK;
}

llmc_status llmc_complete_adapter(llmc_config *config, llmc_error *error) {
    LLMC_REQUIRE(config->lora_rank >= 0 && config->lora_rank <= LLMC_MAX_LORA_RANK, error,
                 "the LoRA rank is %lld; it must be from 1 to %d, or 0 for no adapter",
                 (long long)config->lora_rank, LLMC_MAX_LORA_RANK);
    if (!config->lora_rank) {
        LLMC_REQUIRE(config->lora_alpha == 0 && llmc_same_targets(config, &(llmc_config){0}), error,
                     "lora_alpha, lora_targets and lora_skipped need a lora_rank");
        return LLMC_OK;
    }
    LLMC_REQUIRE(config->layers <= LLMC_MAX_LORA_LAYERS, error,
                 "LoRA takes a model of at most %d layers", LLMC_MAX_LORA_LAYERS);
    if (config->lora_alpha == 0) config->lora_alpha = 2 * (double)config->lora_rank;
    LLMC_REQUIRE(config->lora_alpha > 0 && isfinite((float)config->lora_alpha), error,
                 "the LoRA alpha is %g; it must be above 0", config->lora_alpha);
    return complete_targets(config, error);
}

// ---- Tensors: an A and a B for each layer with a target, block by block and then outside

typedef struct place {
    int layer;
    int64_t block;
} place;

static const place BEFORE_ALL = {.layer = -1};

// Steps to the next layer that has an adapter.
static bool advance(const llmc_config *config, place *at) {
    if (!config->lora_rank) return false;
    do {
        if (++at->layer == LLMC_LINEAR_LAYERS) return false;
        if (at->layer == LLMC_BLOCK_LAYERS) {
            *at = at->block + 1 < config->layers ? (place){0, at->block + 1}
                                                 : (place){LLMC_BLOCK_LAYERS, -1};
        }
    } while (!(targets_in(config, at->block) & llmc_linear_layers[at->layer].targets));
    return true;
}

// B starts as zeros, so a new adapter changes nothing. A has the variance that PEFT gives it; but
// one that a head shares has the head's, since the embedding's would make the logits leap.
llmc_role llmc_adapter_role(const llmc_config *config, llmc_tensor_role role, int64_t block) {
    int layer = llmc_linear_layer_of(role);
    const llmc_linear_layer *roles = &llmc_linear_layers[layer];
    llmc_modules targets = llmc_adapted_modules(config, layer, block);
    llmc_role row = {role == roles->a ? roles->a_name : roles->b_name, .present = targets.count > 0,
                     .in_block = layer < LLMC_BLOCK_LAYERS, .is_matrix = true};
    if (role == roles->b) {
        for (int i = 0; i < targets.count; i++) row.rows += targets.at[i].rows;
        row.columns = config->lora_rank;
        return row;
    }
    row.rows = targets.count * config->lora_rank;
    row.columns = llmc_role_of(config, roles->weight).columns;
    bool only_embeds =
        layer == LLMC_EMBEDDING_LAYER && !(config->lora_targets & LLMC_LORA_TIED_HEAD);
    row.deviation = only_embeds ? 1 : (float)(1 / sqrt(3.0 * (double)row.columns));
    return row;
}

int64_t llmc_adapter_tensor_count(const llmc_config *config) {
    int64_t count = 0;
    for (place at = BEFORE_ALL; advance(config, &at);) count += 2;
    return count;
}

int64_t llmc_adapter_parameter_count(const llmc_config *config) {
    int64_t count = 0;
    for (place at = BEFORE_ALL; advance(config, &at);) {
        llmc_role a = llmc_adapter_role(config, llmc_linear_layers[at.layer].a, at.block);
        llmc_role b = llmc_adapter_role(config, llmc_linear_layers[at.layer].b, at.block);
        count += a.rows * a.columns + b.rows * b.columns;
    }
    return count;
}

int64_t llmc_adapter_tensor_find(const llmc_config *config, llmc_tensor_role role, int64_t block) {
    int layer = llmc_linear_layer_of(role);
    int64_t index = role == llmc_linear_layers[layer].b;
    for (place at = BEFORE_ALL; advance(config, &at); index += 2) {
        if (at.layer == layer && (at.block == block || at.block < 0)) return index;
    }
    return -1;
}

void llmc_adapter_tensor_at(const llmc_config *config, int64_t index, llmc_tensor_info *info) {
    place at = BEFORE_ALL;
    for (int64_t pair = 0; pair <= index / 2; pair++) advance(config, &at);
    info->role = index % 2 ? llmc_linear_layers[at.layer].b : llmc_linear_layers[at.layer].a;
    info->layer = at.block;
}

int64_t llmc_first_saved_tensor(const llmc_config *config) {
    return config->lora_rank ? llmc_tensor_count(config) - llmc_adapter_tensor_count(config) : 0;
}

int64_t llmc_saved_parameter_count(const llmc_config *config) {
    return config->lora_rank ? llmc_adapter_parameter_count(config) : llmc_parameter_count(config);
}

// ---- In a model

llmc_lora_base *llmc_model_base(llmc_model *model) { return &model->base; }

llmc_lora llmc_lora_at(const llmc_model *model, int layer, int64_t block) {
    const llmc_config *config = &model->config;
    llmc_modules modules = llmc_adapted_modules(config, layer, block);
    if (modules.count == 0) return (llmc_lora){0};
    const llmc_parameter **w = llmc_parameters_of(model, block);
    const llmc_parameter *a = w[llmc_linear_layers[layer].a], *b = w[llmc_linear_layers[layer].b];
    llmc_lora lora = {.parts = modules.count,
                      .rank = config->lora_rank,
                      .scale = (float)(config->lora_alpha / (double)config->lora_rank),
                      .a = a->weight,
                      .da = a->gradient,
                      .hidden = block < 0 ? model->embedding_lora_hidden
                                          : model->blocks[block].lora_hidden[layer],
                      .dhidden = model->dlora_hidden};
    for (int64_t i = 0, at = 0; i < modules.count; at += modules.at[i++].rows * lora.rank) {
        lora.part[i] = (llmc_lora_part){.first_output = modules.at[i].first_row,
                                        .outputs = modules.at[i].rows,
                                        .b = llmc_element(b->weight, model->dtype, at),
                                        .db = b->gradient ? b->gradient + at : NULL};
    }
    return lora;
}

llmc_lora llmc_lora_of(const llmc_model *model, const llmc_parameter *weight) {
    return llmc_lora_at(model, llmc_linear_layer_of(weight->info.role), weight->info.layer);
}
