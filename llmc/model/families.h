// The family table: all that differs between GPT-2, Llama and their relatives.
#ifndef LLMC_MODEL_FAMILIES_H
#define LLMC_MODEL_FAMILIES_H

#include "llmc/backend.h"
#include "llmc/llmc.h"

enum {
    LLMC_FAMILIES = LLMC_FAMILY_QWEN3 + 1,
    LLMC_TENSOR_ROLES = LLMC_TENSOR_MLP_DOWN_LORA_B + 1,
};

// How transformers names and stores a family's tensors.
typedef struct llmc_hf_naming {
    const char *prefix, *blocks; // as in "model." "layers" ".3.self_attn.o_proj.weight"
    bool transposed;             // the blocks' matrices are [inputs, outputs]
    // By role. Ours may be several of theirs, end to end: q, k and v; or gate and up.
    const char *tensors[LLMC_TENSOR_ROLES][3];
} llmc_hf_naming;

typedef struct llmc_family_traits {
    const char *name;           // config.json's model_type
    bool layer_norm;            // with a bias; otherwise RMSNorm, with none
    llmc_activation activation; // the MLP's
    bool rope;                  // otherwise a learned position embedding
    bool mlp_bias;
    bool qkv_bias, attention_output_bias, qk_norm; // a config may turn on those that are off
    const char *hf_class, *hf_base_class;          // with the LM head, and without
    const llmc_hf_naming *hf_naming;
} llmc_family_traits;

extern const llmc_family_traits llmc_families[LLMC_FAMILIES];

static inline const llmc_family_traits *llmc_family_of(const llmc_config *config) {
    return &llmc_families[config->family];
}

#endif
