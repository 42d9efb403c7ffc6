// One checkpoint: a Hugging Face model folder or PEFT's, with the optimizer's and the trainer's
// state and a list of checksums beside it. docs/checkpoints.md gives the format.
#ifndef LLMC_CHECKPOINT_CHECKPOINT_H
#define LLMC_CHECKPOINT_CHECKPOINT_H

#include "llmc/checkpoint/trainer_state.h"
#include "llmc/io/model_source.h"
#include "llmc/io/safetensors.h"

// Tells the user of something that is not an error.
typedef void llmc_notice(const char *message);

// Gives elements [first, first + count) of a tensor's weights or of one of its moments.
typedef llmc_status llmc_state_reader(void *user, llmc_tensor_state state, int64_t tensor,
                                      int64_t first, int64_t count, float *values,
                                      llmc_error *error);

typedef struct llmc_checkpoint_contents {
    const llmc_config *config;
    const llmc_special_tokens *tokens; // optional
    const llmc_companions *companions; // optional
    const llmc_lora_base *base;        // with an adapter
    llmc_state_reader *read;
    void *user;
    llmc_trainer_state state;
} llmc_checkpoint_contents;

// How many values a checkpoint holds of a tensor's state; and the bytes of them all.
int64_t llmc_saved_elements(const llmc_config *config, llmc_optimizer optimizer,
                            llmc_tensor_state state, int64_t tensor);
uint64_t llmc_checkpoint_bytes(const llmc_config *config, llmc_optimizer optimizer);
// Makes the folder, writes and syncs its files, and checks that they open again. A non-finite value
// is LLMC_ERROR_NUMERIC.
llmc_status llmc_checkpoint_write(const char *folder, const llmc_checkpoint_contents *contents,
                                  llmc_error *error);

// It must not move while it is open.
typedef struct llmc_checkpoint {
    llmc_model_source source;
    llmc_trainer_state state;
    llmc_safetensors optimizer; // closed in a checkpoint of llm.c's
    bool is_verified;           // every file matched its checksum; a failed open keeps this
} llmc_checkpoint;

// Both take a zeroed or closed `checkpoint`, and leave it closed when they fail.

// For resuming: every file must match its checksum.
llmc_status llmc_checkpoint_open(llmc_checkpoint *checkpoint, const char *folder,
                                 llmc_error *error);
// Fills `source` alone, from any name that llmc_source_open takes. If that is a checkpoint, its
// weights must match their checksum. People do edit the config and the tokenizer's files, so a
// change in those is only reported.
llmc_status llmc_checkpoint_open_model(llmc_checkpoint *checkpoint, const char *name,
                                       llmc_notice *notice, llmc_error *error);
// Sets the weights and the moments of a model with the checkpoint's shape and optimizer.
llmc_status llmc_checkpoint_load(llmc_checkpoint *checkpoint, llmc_model *model, llmc_error *error);
void llmc_checkpoint_close(llmc_checkpoint *checkpoint);

// Whether llmc made this folder, though files may be damaged or gone.
bool llmc_is_checkpoint(const char *folder);
// Fails, naming the file, unless all that the folder holds is in its list of checksums.
llmc_status llmc_checkpoint_check_owner(const char *folder, llmc_error *error);

#endif
