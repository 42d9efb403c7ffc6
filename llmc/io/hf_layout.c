// How our tensors lie in those of transformers.
#include <stdio.h>

#include "llmc/io/huggingface.h"

const char *llmc_family_name(llmc_family family) {
    static const char *const names[] = {"gpt2", "llama", "qwen2", "qwen3"};
    return names[family];
}

const char *llmc_hf_architecture(llmc_family family) {
    static const char *const names[] = {"GPT2LMHeadModel", "LlamaForCausalLM", "Qwen2ForCausalLM",
                                        "Qwen3ForCausalLM"};
    return names[family];
}

// By role: GPT-2's name, and the names of the pieces in the other families.
static const struct {
    const char *gpt2, *llama[3];
} NAMES[] = {
    [LLMC_TENSOR_TOKEN_EMBEDDING] = {"wte.weight", {"embed_tokens.weight"}},
    [LLMC_TENSOR_POSITION_EMBEDDING] = {"wpe.weight", {NULL}},
    [LLMC_TENSOR_HEAD] = {"lm_head.weight", {"lm_head.weight"}},
    [LLMC_TENSOR_FINAL_NORM_WEIGHT] = {"ln_f.weight", {"norm.weight"}},
    [LLMC_TENSOR_FINAL_NORM_BIAS] = {"ln_f.bias", {NULL}},
    [LLMC_TENSOR_ATTENTION_NORM_WEIGHT] = {"ln_1.weight", {"input_layernorm.weight"}},
    [LLMC_TENSOR_ATTENTION_NORM_BIAS] = {"ln_1.bias", {NULL}},
    [LLMC_TENSOR_QKV_WEIGHT] = {"attn.c_attn.weight",
                                {"self_attn.q_proj.weight", "self_attn.k_proj.weight",
                                 "self_attn.v_proj.weight"}},
    [LLMC_TENSOR_QKV_BIAS] = {"attn.c_attn.bias",
                              {"self_attn.q_proj.bias", "self_attn.k_proj.bias",
                               "self_attn.v_proj.bias"}},
    [LLMC_TENSOR_Q_NORM_WEIGHT] = {NULL, {"self_attn.q_norm.weight"}},
    [LLMC_TENSOR_K_NORM_WEIGHT] = {NULL, {"self_attn.k_norm.weight"}},
    [LLMC_TENSOR_ATTENTION_OUT_WEIGHT] = {"attn.c_proj.weight", {"self_attn.o_proj.weight"}},
    [LLMC_TENSOR_ATTENTION_OUT_BIAS] = {"attn.c_proj.bias", {"self_attn.o_proj.bias"}},
    [LLMC_TENSOR_MLP_NORM_WEIGHT] = {"ln_2.weight", {"post_attention_layernorm.weight"}},
    [LLMC_TENSOR_MLP_NORM_BIAS] = {"ln_2.bias", {NULL}},
    [LLMC_TENSOR_MLP_UP_WEIGHT] = {"mlp.c_fc.weight",
                                   {"mlp.gate_proj.weight", "mlp.up_proj.weight"}},
    [LLMC_TENSOR_MLP_UP_BIAS] = {"mlp.c_fc.bias", {NULL}},
    [LLMC_TENSOR_MLP_DOWN_WEIGHT] = {"mlp.c_proj.weight", {"mlp.down_proj.weight"}},
    [LLMC_TENSOR_MLP_DOWN_BIAS] = {"mlp.c_proj.bias", {NULL}},
};

static void name_piece(llmc_hf_piece *piece, bool is_gpt2, const llmc_tensor_info *info,
                       const char *name) {
    const char *prefix = info->role == LLMC_TENSOR_HEAD ? "" : is_gpt2 ? "transformer." : "model.";
    if (info->layer < 0) {
        snprintf(piece->name, sizeof piece->name, "%s%s", prefix, name);
    } else {
        snprintf(piece->name, sizeof piece->name, "%s%s.%d.%s", prefix, is_gpt2 ? "h" : "layers",
                 (int)info->layer, name);
    }
}

llmc_hf_pieces llmc_hf_pieces_of(const llmc_config *config, int64_t tensor) {
    llmc_hf_pieces pieces = {0};
    llmc_tensor_info info = {0};
    if (llmc_tensor_describe(config, tensor, &info, NULL) != LLMC_OK) return pieces;
    bool is_gpt2 = config->family == LLMC_FAMILY_GPT2;
    const char *const *names = is_gpt2 ? &NAMES[info.role].gpt2 : NAMES[info.role].llama;
    while (pieces.count < (is_gpt2 ? 1 : 3) && names[pieces.count]) pieces.count++;

    int64_t outputs = info.is_matrix ? info.rows : info.columns;
    int64_t inputs = info.is_matrix ? info.columns : 1;
    int64_t first = 0;
    for (int i = 0; i < pieces.count; i++) {
        llmc_hf_piece *piece = &pieces.at[i];
        int64_t heads = i == 0 ? config->heads : config->kv_heads;
        int64_t share = pieces.count == 3 ? heads * config->head_size : outputs / pieces.count;
        name_piece(piece, is_gpt2, &info, names[i]);
        piece->first = first;
        piece->count = share * inputs;
        piece->rank = info.is_matrix ? 2 : 1;
        piece->transposed = is_gpt2 && info.is_matrix && info.layer >= 0;
        piece->shape[piece->transposed] = share;
        piece->shape[!piece->transposed] = inputs;
        first += piece->count;
    }
    return pieces;
}
