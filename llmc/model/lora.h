// LoRA (Hu et al., 2021): which matrices have an adapter, and the frozen base that it belongs to.
#ifndef LLMC_MODEL_LORA_H
#define LLMC_MODEL_LORA_H

#include "llmc/base/file.h"
#include "llmc/model/families.h"

// A block's matrix as transformers holds it: q, k and v apart, and gate and up. Each is a module
// to PEFT, with an adapter of its own, and a tensor to bitsandbytes.
typedef struct llmc_module {
    char name[32];    // such as "self_attn.q_proj"
    uint32_t targets; // its llmc_lora_target; GPT-2's c_attn has three
    int64_t first_row, rows;
} llmc_module;

typedef struct llmc_modules {
    int count;
    llmc_module at[LLMC_MAX_LORA_PARTS];
} llmc_modules;

enum { LLMC_LINEAR_LAYERS = 4 }; // of a block

// The role of a linear layer's weight, and those of its adapter.
typedef struct llmc_linear_roles {
    llmc_tensor_role weight, a, b;
} llmc_linear_roles;
extern const llmc_linear_roles llmc_linear_layers[LLMC_LINEAR_LAYERS];

// The layer that has the role among its three, or -1.
int llmc_linear_layer_of(llmc_tensor_role role);
// All the layer's modules, and those among them that the config adapts.
llmc_modules llmc_modules_of(const llmc_config *config, int layer);
llmc_modules llmc_adapted_modules(const llmc_config *config, int layer);

// From PEFT's names with commas between, or "all-linear".
llmc_status llmc_parse_lora_targets(const llmc_config *config, const char *list, uint32_t *targets,
                                    llmc_error *error);
// PEFT's rule: `name` is the module's, or its last dotted parts.
bool llmc_names_module(const char *name, size_t length, const char *module);

static inline llmc_config llmc_without_adapter(llmc_config config) {
    config.lora_rank = 0;
    config.lora_alpha = 0;
    config.lora_targets = 0;
    return config;
}

// An adapter's tensors follow the base's, and are all that is trained and saved. 0 with no adapter.
int64_t llmc_first_saved_tensor(const llmc_config *config);
int64_t llmc_saved_parameter_count(const llmc_config *config);

// The files that a model's frozen weights came from.
typedef struct llmc_lora_base {
    char name[LLMC_PATH_BYTES]; // a hub name or an absolute path; empty if there is none
    uint64_t hash;              // of the weights and the shape; 0 if it is not known
    bool has_vision_tower;      // which llmc leaves out, but which changes an adapter's names
} llmc_lora_base;

// Loading sets it, and any later change to the base's weights empties it.
llmc_lora_base *llmc_model_base(llmc_model *model);

#endif
