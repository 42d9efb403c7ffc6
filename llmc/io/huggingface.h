// The parts of a Hugging Face model folder, for model_source.c and each other.
#ifndef LLMC_IO_HUGGINGFACE_H
#define LLMC_IO_HUGGINGFACE_H

#include "llmc/io/model_source.h"
#include "llmc/model/families.h"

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
    char name[96];
    int64_t first, count;
    int rank;
    int64_t shape[2]; // in the file
    bool transposed;  // GPT-2's matrices are [inputs, outputs]
} llmc_hf_piece;

typedef struct llmc_hf_pieces {
    int count;
    llmc_hf_piece at[3]; // q, k and v at the most
} llmc_hf_pieces;

llmc_hf_pieces llmc_hf_pieces_of(const llmc_config *config, int64_t tensor);

#endif
