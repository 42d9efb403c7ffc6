// The family table: all that differs between GPT-2, Llama and their relatives.
#ifndef LLMC_MODEL_FAMILIES_H
#define LLMC_MODEL_FAMILIES_H

#include <string.h>

#include "llmc/backend.h"
#include "llmc/llmc.h"

enum {
    LLMC_FAMILIES = LLMC_FAMILY_MINISTRAL + 1,
    LLMC_TENSOR_ROLES = LLMC_TENSOR_HEAD_LORA_B + 1,
    LLMC_MAX_LAYERS = 4096,
};

// How transformers names and stores a family's tensors.
typedef struct llmc_hf_naming {
    const char *prefix, *blocks; // as in "model." "layers" ".3.self_attn.o_proj.weight"
    bool transposed;             // the blocks' matrices are [inputs, outputs]
    // By role. Ours may be several of theirs, end to end: q, k and v; or gate and up.
    const char *tensors[LLMC_TENSOR_ROLES][3];
} llmc_hf_naming;

// Which layers have the window when a config.json has no layer_types.
typedef enum llmc_window_rule {
    LLMC_WINDOW_NOWHERE,
    LLMC_WINDOW_EVERYWHERE,
    LLMC_WINDOW_BETWEEN_GLOBAL, // all but each sliding_window_pattern-th
    // These two need use_sliding_window.
    LLMC_WINDOW_IN_LATER_LAYERS, // from max_window_layers on
    LLMC_WINDOW_WITHOUT_ROPE,
} llmc_window_rule;

// A family's config class in transformers: the keys that it has, and what an absent one means.
typedef struct llmc_hf_config {
    int64_t vocabulary, max_length, layers, width, heads, mlp_width;
    int64_t kv_heads, head_size, window; // 0: null
    double rope_theta;
    bool tied_head;
    int32_t bos, eos, pad; // -1: null
    llmc_window_rule window_rule;
    bool has_layer_types, has_attention_bias;
    int64_t no_rope_interval, query_scalar; // 0: no such key
    const char *activation_key;             // NULL: hidden_act
    const char *softcap_key;                // optional
} llmc_hf_config;

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): fields are in reading order
typedef struct llmc_family_traits {
    const char *name;           // config.json's model_type
    bool layer_norm;            // with a bias; otherwise RMSNorm, with none
    llmc_activation activation; // the MLP's
    bool rope;                  // otherwise a learned position embedding
    double window_rope_theta;   // the default, if layers with the window have their own
    bool sandwich_norms;        // each branch's output is normed too
    float norm_offset;          // a norm scales by this plus its weight
    bool scaled_embedding;      // by sqrt(width)
    bool mlp_bias;
    bool qkv_bias, attention_output_bias, qk_norm; // a config may turn on those that are off
    const char *hf_class, *hf_base_class;          // with the LM head, and without
    const llmc_hf_naming *hf_naming;
    llmc_hf_config hf_config;
    // The model_type and classes of a model that holds this one beside a vision tower; optional.
    const char *vision_name, *vision_class, *vision_base_class;
} llmc_family_traits;

extern const llmc_family_traits llmc_families[LLMC_FAMILIES];

static inline const llmc_family_traits *llmc_family_of(const llmc_config *config) {
    return &llmc_families[config->family];
}

static inline bool llmc_pattern_has(const char *pattern, int64_t layer) {
    return !pattern[0] || pattern[(size_t)layer % strlen(pattern)] == '1';
}

// 0 for a layer whose queries see all the keys before them.
static inline int64_t llmc_window_of(const llmc_config *config, int64_t layer) {
    return llmc_pattern_has(config->window_pattern, layer) ? config->window : 0;
}

static inline bool llmc_has_rope(const llmc_config *config, int64_t layer) {
    return llmc_family_of(config)->rope && llmc_pattern_has(config->rope_pattern, layer);
}

static inline int64_t llmc_query_scalar(const llmc_config *config) {
    return config->query_scalar ? config->query_scalar : config->head_size;
}

#endif
