// The parts of a Hugging Face model folder, for model_source.c and each other.
#ifndef LLMC_IO_HUGGINGFACE_H
#define LLMC_IO_HUGGINGFACE_H

#include "llmc/io/model_source.h"
#include "llmc/model/families.h"

static inline const char *llmc_hf_activation_key(const llmc_family_traits *family) {
    return family->hf_config.activation_key ? family->hf_config.activation_key : "hidden_act";
}

static inline const char *llmc_hf_softcap_key(const llmc_family_traits *family) {
    return family->hf_config.softcap_key ? family->hf_config.softcap_key : "llmc_logit_softcap";
}

static inline bool llmc_hf_has_window_switch(const llmc_family_traits *family) {
    return family->hf_config.window_rule >= LLMC_WINDOW_IN_LATER_LAYERS;
}

// The rope_type of each llmc_rope_scaling.
extern const char *const llmc_hf_rope_types[LLMC_ROPE_YARN + 1];

// Sets the source's config, tokens and notice.
llmc_status llmc_hf_read_config(llmc_model_source *source, const char *path, llmc_error *error);
// Sets the source's generation_tokens.
llmc_status llmc_hf_read_generation_config(llmc_model_source *source, const char *path,
                                           llmc_error *error);
llmc_status llmc_hf_write_config(const char *path, const llmc_export *model, llmc_error *error);

// Sets the source's weights and dtype, from the files in its folder.
llmc_status llmc_hf_open_weights(llmc_model_source *source, llmc_error *error);

#define LLMC_PEFT_PREFIX "base_model.model."

// One tensor of transformers or of PEFT, which holds a run of the elements of one of ours.
typedef struct llmc_hf_piece {
    char name[112];
    int64_t first, count;
    int rank;
    int64_t shape[2]; // in the file
    bool transposed;  // as GPT-2's matrices are, and the adapter of an embedding
} llmc_hf_piece;

typedef struct llmc_hf_pieces {
    int count;
    llmc_hf_piece at[3]; // q, k and v at the most
} llmc_hf_pieces;

// `base` is needed for an adapter's tensors alone.
llmc_hf_pieces llmc_hf_pieces_of(const llmc_config *config, const llmc_lora_base *base,
                                 int64_t tensor);
// A module's A, which has `inputs` columns, or its B.
llmc_hf_piece llmc_peft_piece(const llmc_config *config, const llmc_lora_base *base,
                              const llmc_module *module, bool is_a, int64_t inputs);

#endif
