#include "llmc/model/families.h"

static const llmc_hf_naming GPT2_NAMING = {
    .prefix = "transformer.",
    .blocks = "h",
    .transposed = true,
    .tensors[LLMC_TENSOR_TOKEN_EMBEDDING] = {"wte.weight"},
    .tensors[LLMC_TENSOR_POSITION_EMBEDDING] = {"wpe.weight"},
    .tensors[LLMC_TENSOR_HEAD] = {"lm_head.weight"},
    .tensors[LLMC_TENSOR_FINAL_NORM_WEIGHT] = {"ln_f.weight"},
    .tensors[LLMC_TENSOR_FINAL_NORM_BIAS] = {"ln_f.bias"},
    .tensors[LLMC_TENSOR_ATTENTION_NORM_WEIGHT] = {"ln_1.weight"},
    .tensors[LLMC_TENSOR_ATTENTION_NORM_BIAS] = {"ln_1.bias"},
    .tensors[LLMC_TENSOR_QKV_WEIGHT] = {"attn.c_attn.weight"},
    .tensors[LLMC_TENSOR_QKV_BIAS] = {"attn.c_attn.bias"},
    .tensors[LLMC_TENSOR_ATTENTION_OUT_WEIGHT] = {"attn.c_proj.weight"},
    .tensors[LLMC_TENSOR_ATTENTION_OUT_BIAS] = {"attn.c_proj.bias"},
    .tensors[LLMC_TENSOR_MLP_NORM_WEIGHT] = {"ln_2.weight"},
    .tensors[LLMC_TENSOR_MLP_NORM_BIAS] = {"ln_2.bias"},
    .tensors[LLMC_TENSOR_MLP_UP_WEIGHT] = {"mlp.c_fc.weight"},
    .tensors[LLMC_TENSOR_MLP_UP_BIAS] = {"mlp.c_fc.bias"},
    .tensors[LLMC_TENSOR_MLP_DOWN_WEIGHT] = {"mlp.c_proj.weight"},
    .tensors[LLMC_TENSOR_MLP_DOWN_BIAS] = {"mlp.c_proj.bias"},
};

// clang-format off
#define LLAMA_NAMES                                                                                \
    .prefix = "model.",                                                                            \
    .blocks = "layers",                                                                            \
    .tensors[LLMC_TENSOR_TOKEN_EMBEDDING] = {"embed_tokens.weight"},                               \
    .tensors[LLMC_TENSOR_HEAD] = {"lm_head.weight"},                                               \
    .tensors[LLMC_TENSOR_FINAL_NORM_WEIGHT] = {"norm.weight"},                                     \
    .tensors[LLMC_TENSOR_ATTENTION_NORM_WEIGHT] = {"input_layernorm.weight"},                      \
    .tensors[LLMC_TENSOR_QKV_WEIGHT] = {"self_attn.q_proj.weight", "self_attn.k_proj.weight",      \
                                        "self_attn.v_proj.weight"},                                \
    .tensors[LLMC_TENSOR_QKV_BIAS] = {"self_attn.q_proj.bias", "self_attn.k_proj.bias",            \
                                      "self_attn.v_proj.bias"},                                    \
    .tensors[LLMC_TENSOR_Q_NORM_WEIGHT] = {"self_attn.q_norm.weight"},                             \
    .tensors[LLMC_TENSOR_K_NORM_WEIGHT] = {"self_attn.k_norm.weight"},                             \
    .tensors[LLMC_TENSOR_ATTENTION_OUT_WEIGHT] = {"self_attn.o_proj.weight"},                      \
    .tensors[LLMC_TENSOR_ATTENTION_OUT_BIAS] = {"self_attn.o_proj.bias"},                          \
    .tensors[LLMC_TENSOR_MLP_UP_WEIGHT] = {"mlp.gate_proj.weight", "mlp.up_proj.weight"},          \
    .tensors[LLMC_TENSOR_MLP_DOWN_WEIGHT] = {"mlp.down_proj.weight"}
// clang-format on

static const llmc_hf_naming LLAMA_NAMING = {
    LLAMA_NAMES,
    .tensors[LLMC_TENSOR_MLP_NORM_WEIGHT] = {"post_attention_layernorm.weight"},
};

static const llmc_hf_naming GEMMA_NAMING = {
    LLAMA_NAMES,
    .tensors[LLMC_TENSOR_ATTENTION_OUT_NORM_WEIGHT] = {"post_attention_layernorm.weight"},
    .tensors[LLMC_TENSOR_MLP_NORM_WEIGHT] = {"pre_feedforward_layernorm.weight"},
    .tensors[LLMC_TENSOR_MLP_OUT_NORM_WEIGHT] = {"post_feedforward_layernorm.weight"},
};

// clang-format off
const llmc_family_traits llmc_families[LLMC_FAMILIES] = {
    [LLMC_FAMILY_GPT2] = {
        "gpt2", .activation = LLMC_ACTIVATION_GELU, .layer_norm = true,
        .mlp_bias = true, .qkv_bias = true, .attention_output_bias = true,
        .hf_class = "GPT2LMHeadModel", .hf_base_class = "GPT2Model", .hf_naming = &GPT2_NAMING},
    [LLMC_FAMILY_LLAMA] = {
        "llama", .activation = LLMC_ACTIVATION_SWIGLU, .rope = true,
        .hf_class = "LlamaForCausalLM", .hf_base_class = "LlamaModel", .hf_naming = &LLAMA_NAMING},
    [LLMC_FAMILY_QWEN2] = {
        "qwen2", .activation = LLMC_ACTIVATION_SWIGLU, .rope = true, .qkv_bias = true,
        .hf_class = "Qwen2ForCausalLM", .hf_base_class = "Qwen2Model", .hf_naming = &LLAMA_NAMING},
    [LLMC_FAMILY_QWEN3] = {
        "qwen3", .activation = LLMC_ACTIVATION_SWIGLU, .rope = true, .qk_norm = true,
        .hf_class = "Qwen3ForCausalLM", .hf_base_class = "Qwen3Model", .hf_naming = &LLAMA_NAMING},
    [LLMC_FAMILY_MISTRAL] = {
        "mistral", .activation = LLMC_ACTIVATION_SWIGLU, .rope = true,
        .hf_class = "MistralForCausalLM", .hf_base_class = "MistralModel",
        .hf_naming = &LLAMA_NAMING},
    [LLMC_FAMILY_SMOLLM3] = {
        "smollm3", .activation = LLMC_ACTIVATION_SWIGLU, .rope = true,
        .hf_class = "SmolLM3ForCausalLM", .hf_base_class = "SmolLM3Model",
        .hf_naming = &LLAMA_NAMING},
    [LLMC_FAMILY_GEMMA3] = {
        "gemma3_text", .activation = LLMC_ACTIVATION_GEGLU, .rope = true, .qk_norm = true,
        .sandwich_norms = true, .norm_offset = 1, .scaled_embedding = true,
        .hf_class = "Gemma3ForCausalLM", .hf_base_class = "Gemma3TextModel",
        .hf_naming = &GEMMA_NAMING},
};
// clang-format on
