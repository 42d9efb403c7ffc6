// LoRA (Hu et al., 2021): which matrices have an adapter, and the frozen base that it belongs to.
#ifndef LLMC_MODEL_LORA_H
#define LLMC_MODEL_LORA_H

#include <string.h>

#include "llmc/base/file.h"
#include "llmc/model/families.h"

// The linear layers: a block's four, then two outside. An embedding counts as one, since its
// adapter is that of a head on the same matrix. Below, `block` is -1 outside the blocks.
enum { LLMC_BLOCK_LAYERS = 4, LLMC_EMBEDDING_LAYER = 4, LLMC_HEAD_LAYER, LLMC_LINEAR_LAYERS };

typedef struct llmc_linear_layer {
    llmc_tensor_role weight, a, b;
    uint32_t targets;
    const char *a_name, *b_name;
} llmc_linear_layer;
extern const llmc_linear_layer llmc_linear_layers[LLMC_LINEAR_LAYERS];

// The layer that has the role among its three, or -1.
int llmc_linear_layer_of(llmc_tensor_role role);

static inline bool llmc_is_adapter_role(llmc_tensor_role role) {
    return role >= LLMC_TENSOR_QKV_LORA_A && (int)role < LLMC_TENSOR_ROLES;
}

// A matrix as transformers holds it: q, k and v apart, and gate and up. Each is a module to PEFT,
// with an adapter of its own, and a tensor to bitsandbytes.
typedef struct llmc_module {
    char name[32];    // such as "self_attn.q_proj"
    uint32_t targets; // its llmc_lora_target; GPT-2's c_attn has three
    int64_t block;
    int64_t first_row, rows; // of its layer's weight
} llmc_module;

typedef struct llmc_modules {
    int count;
    llmc_module at[LLMC_MAX_LORA_PARTS];
} llmc_modules;

// A layer's modules, and those among them that have an A and a B.
llmc_modules llmc_modules_of(const llmc_config *config, int layer, int64_t block);
llmc_modules llmc_adapted_modules(const llmc_config *config, int layer, int64_t block);
// All modules by number: each block's in turn, then those outside. False past the last.
bool llmc_module_at(const llmc_config *config, int64_t index, llmc_module *module);

// The files that a model's frozen weights came from.
typedef struct llmc_lora_base {
    char name[LLMC_PATH_BYTES]; // a hub name or an absolute path; empty if there is none
    uint64_t hash;              // of the weights and the shape; 0 if it is not known
    bool has_vision_tower;      // which llmc leaves out, but which changes an adapter's names
} llmc_lora_base;

typedef struct llmc_module_name {
    char text[72];
} llmc_module_name;
// Such as "model.layers.3.self_attn.q_proj". `base` may be NULL.
llmc_module_name llmc_module_path(const llmc_config *config, const llmc_lora_base *base,
                                  const llmc_module *module);

// ---- A config's targets

// A tied head that shares the embedding's adapter counts too.
bool llmc_is_target(const llmc_config *config, const llmc_module *module);
// In how many blocks its like is a target; outside the blocks, 1 or 0.
int64_t llmc_blocks_with_target(const llmc_config *config, llmc_module module);
// To choose modules one by one, clear the targets and then add each.
void llmc_clear_targets(llmc_config *config);
void llmc_add_target(llmc_config *config, const llmc_module *module);
// If both are targets, a tied head takes the embedding's adapter in place of its own.
void llmc_tie_adapters(llmc_config *config);
// Sets the targets from a list with commas between. An item is "all-linear", or a shell pattern for
// the last dotted parts of a module's path.
llmc_status llmc_parse_lora_targets(llmc_config *config, const char *list, llmc_error *error);

// Of completed configs.
static inline bool llmc_same_targets(const llmc_config *a, const llmc_config *b) {
    return a->lora_targets == b->lora_targets &&
           memcmp(a->lora_skipped, b->lora_skipped, sizeof a->lora_skipped) == 0;
}

static inline llmc_config llmc_with_adapter_of(llmc_config config, const llmc_config *other) {
    config.lora_rank = other->lora_rank;
    config.lora_alpha = other->lora_alpha;
    config.lora_targets = other->lora_targets;
    memcpy(config.lora_skipped, other->lora_skipped, sizeof config.lora_skipped);
    return config;
}

llmc_config llmc_without_adapter(llmc_config config);

// ---- Its tensors, and its base

// An adapter's tensors follow the base's, and are all that is trained and saved. 0 with no adapter.
int64_t llmc_first_saved_tensor(const llmc_config *config);
int64_t llmc_saved_parameter_count(const llmc_config *config);

// Loading sets it, and any later change to the base's weights empties its name.
llmc_lora_base *llmc_model_base(llmc_model *model);

#endif
