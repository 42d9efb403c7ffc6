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
        .hf_class = "GPT2LMHeadModel", .hf_base_class = "GPT2Model", .hf_naming = &GPT2_NAMING,
        .hf_config = {.vocabulary = 50257, .max_length = 1024, .layers = 12, .width = 768,
                      .heads = 12, .tied_head = true, .bos = 50256, .eos = 50256, .pad = -1}},
    [LLMC_FAMILY_LLAMA] = {
        "llama", .activation = LLMC_ACTIVATION_SWIGLU, .rope = true,
        .hf_class = "LlamaForCausalLM", .hf_base_class = "LlamaModel", .hf_naming = &LLAMA_NAMING,
        .hf_config = {.vocabulary = 32000, .max_length = 2048, .layers = 32, .width = 4096,
                      .heads = 32, .mlp_width = 11008, .rope_theta = 1e4,
                      .bos = 1, .eos = 2, .pad = -1, .has_attention_bias = true}},
    [LLMC_FAMILY_QWEN2] = {
        "qwen2", .activation = LLMC_ACTIVATION_SWIGLU, .rope = true, .qkv_bias = true,
        .hf_class = "Qwen2ForCausalLM", .hf_base_class = "Qwen2Model", .hf_naming = &LLAMA_NAMING,
        .hf_config = {.vocabulary = 151936, .max_length = 32768, .layers = 32, .width = 4096,
                      .heads = 32, .kv_heads = 32, .mlp_width = 22016, .rope_theta = 1e4,
                      .bos = -1, .eos = -1, .pad = -1, .window = 4096,
                      .window_rule = LLMC_WINDOW_IN_LATER_LAYERS, .has_layer_types = true}},
    [LLMC_FAMILY_QWEN3] = {
        "qwen3", .activation = LLMC_ACTIVATION_SWIGLU, .rope = true, .qk_norm = true,
        .hf_class = "Qwen3ForCausalLM", .hf_base_class = "Qwen3Model", .hf_naming = &LLAMA_NAMING,
        .hf_config = {.vocabulary = 151936, .max_length = 32768, .layers = 32, .width = 4096,
                      .heads = 32, .kv_heads = 32, .head_size = 128, .mlp_width = 22016,
                      .rope_theta = 1e4, .bos = -1, .eos = -1, .pad = -1, .window = 4096,
                      .window_rule = LLMC_WINDOW_IN_LATER_LAYERS, .has_layer_types = true,
                      .has_attention_bias = true}},
    [LLMC_FAMILY_MISTRAL] = {
        "mistral", .activation = LLMC_ACTIVATION_SWIGLU, .rope = true,
        .hf_class = "MistralForCausalLM", .hf_base_class = "MistralModel",
        .hf_naming = &LLAMA_NAMING,
        .hf_config = {.vocabulary = 32000, .max_length = 131072, .layers = 32, .width = 4096,
                      .heads = 32, .kv_heads = 8, .mlp_width = 14336, .rope_theta = 1e4,
                      .bos = 1, .eos = 2, .pad = -1, .window = 4096,
                      .window_rule = LLMC_WINDOW_EVERYWHERE}},
    [LLMC_FAMILY_SMOLLM3] = {
        "smollm3", .activation = LLMC_ACTIVATION_SWIGLU, .rope = true,
        .hf_class = "SmolLM3ForCausalLM", .hf_base_class = "SmolLM3Model",
        .hf_naming = &LLAMA_NAMING,
        .hf_config = {.vocabulary = 128256, .max_length = 32768, .layers = 36, .width = 2048,
                      .heads = 16, .kv_heads = 4, .mlp_width = 11008, .rope_theta = 2e6,
                      .tied_head = true, .bos = 128000, .eos = 128001, .pad = 128004,
                      .window_rule = LLMC_WINDOW_WITHOUT_ROPE, .has_layer_types = true,
                      .has_attention_bias = true, .no_rope_interval = 4}},
    [LLMC_FAMILY_GEMMA3] = {
        "gemma3_text", .activation = LLMC_ACTIVATION_GEGLU, .rope = true, .qk_norm = true,
        .window_rope_theta = 1e4, .sandwich_norms = true, .norm_offset = 1,
        .scaled_embedding = true,
        .hf_class = "Gemma3ForCausalLM", .hf_base_class = "Gemma3TextModel",
        .hf_naming = &GEMMA_NAMING,
        .hf_config = {.vocabulary = 262208, .max_length = 131072, .layers = 26, .width = 2304,
                      .heads = 8, .kv_heads = 4, .head_size = 256, .mlp_width = 9216,
                      .rope_theta = 1e6, .tied_head = true, .bos = 2, .eos = 1, .pad = 0,
                      .window = 4096, .window_rule = LLMC_WINDOW_BETWEEN_GLOBAL,
                      .has_layer_types = true, .has_attention_bias = true, .query_scalar = 256,
                      .activation_key = "hidden_activation",
                      .softcap_key = "final_logit_softcapping"},
        .vision_name = "gemma3", .vision_class = "Gemma3ForConditionalGeneration",
        .vision_base_class = "Gemma3Model"},
    [LLMC_FAMILY_MINISTRAL] = {
        "ministral", .activation = LLMC_ACTIVATION_SWIGLU, .rope = true,
        .hf_class = "MinistralForCausalLM", .hf_base_class = "MinistralModel",
        .hf_naming = &LLAMA_NAMING,
        .hf_config = {.vocabulary = 32000, .max_length = 131072, .layers = 32, .width = 4096,
                      .heads = 32, .kv_heads = 8, .mlp_width = 14336, .rope_theta = 1e4,
                      .bos = 1, .eos = 2, .pad = -1, .window = 4096,
                      .window_rule = LLMC_WINDOW_EVERYWHERE, .has_layer_types = true}},
};
// clang-format on
