// How our tensors lie in those of transformers and of PEFT.
#include <stdio.h>

#include "llmc/io/huggingface.h"

const char *llmc_family_name(llmc_family family) { return llmc_families[family].name; }

static void name_piece(llmc_hf_piece *piece, const llmc_hf_naming *naming,
                       const llmc_tensor_info *info, const char *name) {
    const char *prefix = info->role == LLMC_TENSOR_HEAD ? "" : naming->prefix;
    if (info->layer < 0) {
        snprintf(piece->name, sizeof piece->name, "%s%s", prefix, name);
    } else {
        snprintf(piece->name, sizeof piece->name, "%s%s.%d.%s", prefix, naming->blocks,
                 (int)info->layer, name);
    }
}

const char *llmc_peft_module_prefix(const llmc_config *config, const llmc_lora_base *base) {
    return base->has_vision_tower ? "model.language_model."
                                  : llmc_family_of(config)->hf_naming->prefix;
}

static llmc_hf_pieces adapter_pieces(const llmc_config *config, const llmc_lora_base *base,
                                     const llmc_tensor_info *info) {
    const llmc_hf_naming *naming = llmc_family_of(config)->hf_naming;
    int layer = llmc_linear_layer_of(info->role);
    bool is_a = info->role == llmc_linear_layers[layer].a;
    llmc_modules modules = llmc_adapted_modules(config, layer);
    llmc_hf_pieces pieces = {.count = modules.count};
    for (int64_t i = 0, first = 0; i < modules.count; first += pieces.at[i++].count) {
        int64_t rows = is_a ? config->lora_rank : modules.at[i].rows;
        pieces.at[i] = (llmc_hf_piece){.first = first,
                                       .count = rows * info->columns,
                                       .rank = 2,
                                       .shape = {rows, info->columns}};
        snprintf(pieces.at[i].name, sizeof pieces.at[i].name,
                 LLMC_PEFT_PREFIX "%s%s.%d.%s.lora_%c.weight",
                 llmc_peft_module_prefix(config, base), naming->blocks, (int)info->layer,
                 modules.at[i].name, is_a ? 'A' : 'B');
    }
    return pieces;
}

llmc_hf_pieces llmc_hf_pieces_of(const llmc_config *config, const llmc_lora_base *base,
                                 int64_t tensor) {
    llmc_hf_pieces pieces = {0};
    llmc_tensor_info info = {0};
    if (llmc_tensor_describe(config, tensor, &info, NULL) != LLMC_OK) return pieces;
    if (info.role >= LLMC_TENSOR_QKV_LORA_A) return adapter_pieces(config, base, &info);
    const llmc_hf_naming *naming = llmc_family_of(config)->hf_naming;
    const char *const *names = naming->tensors[info.role];
    while (pieces.count < 3 && names[pieces.count]) pieces.count++;

    int64_t outputs = info.is_matrix ? info.rows : info.columns;
    int64_t inputs = info.is_matrix ? info.columns : 1;
    int64_t first = 0;
    for (int i = 0; i < pieces.count; i++) {
        llmc_hf_piece *piece = &pieces.at[i];
        int64_t heads = i == 0 ? config->heads : config->kv_heads;
        int64_t share = pieces.count == 3 ? heads * config->head_size : outputs / pieces.count;
        name_piece(piece, naming, &info, names[i]);
        piece->first = first;
        piece->count = share * inputs;
        piece->rank = info.is_matrix ? 2 : 1;
        piece->transposed = naming->transposed && info.is_matrix && info.layer >= 0;
        piece->shape[piece->transposed] = share;
        piece->shape[!piece->transposed] = inputs;
        first += piece->count;
    }
    return pieces;
}
