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

// PEFT takes an embedding as a layer from one-hot tokens, so its A is our B transposed, and its B
// our A.
llmc_hf_piece llmc_peft_piece(const llmc_config *config, const llmc_lora_base *base,
                              const llmc_module *module, bool is_a, int64_t inputs) {
    bool embeds = module->targets == LLMC_LORA_EMBEDDING;
    int64_t rows = is_a ? config->lora_rank : module->rows;
    int64_t columns = is_a ? inputs : config->lora_rank;
    llmc_hf_piece piece = {.count = rows * columns, .rank = 2, .transposed = embeds};
    piece.shape[embeds] = rows;
    piece.shape[!embeds] = columns;
    snprintf(piece.name, sizeof piece.name,
             embeds ? LLMC_PEFT_PREFIX "%s.lora_embedding_%c"
                    : LLMC_PEFT_PREFIX "%s.lora_%c.weight",
             llmc_module_path(config, base, module).text, is_a != embeds ? 'A' : 'B');
    return piece;
}

static llmc_hf_pieces adapter_pieces(const llmc_config *config, const llmc_lora_base *base,
                                     const llmc_tensor_info *info) {
    int layer = llmc_linear_layer_of(info->role);
    bool is_a = info->role == llmc_linear_layers[layer].a;
    llmc_modules modules = llmc_adapted_modules(config, layer, info->layer);
    llmc_hf_pieces pieces = {.count = modules.count};
    for (int64_t i = 0, first = 0; i < modules.count; first += pieces.at[i++].count) {
        pieces.at[i] = llmc_peft_piece(config, base, &modules.at[i], is_a, info->columns);
        pieces.at[i].first = first;
    }
    if (layer == LLMC_EMBEDDING_LAYER && (config->lora_targets & LLMC_LORA_TIED_HEAD)) {
        llmc_modules head = llmc_modules_of(config, LLMC_HEAD_LAYER, -1); // the same values again
        pieces.at[pieces.count++] = llmc_peft_piece(config, base, head.at, is_a, info->columns);
    }
    return pieces;
}

llmc_hf_pieces llmc_hf_pieces_of(const llmc_config *config, const llmc_lora_base *base,
                                 int64_t tensor) {
    llmc_hf_pieces pieces = {0};
    llmc_tensor_info info = {0};
    if (llmc_tensor_describe(config, tensor, &info, NULL) != LLMC_OK) return pieces;
    if (llmc_is_adapter_role(info.role)) return adapter_pieces(config, base, &info);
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
