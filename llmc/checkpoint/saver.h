// Saves checkpoints while training goes on: the tensors are copied to the host, and a thread
// writes them from there. In a group, rank 0 writes what all ranks hold, and all make each call.
#ifndef LLMC_CHECKPOINT_SAVER_H
#define LLMC_CHECKPOINT_SAVER_H

#include "llmc/checkpoint/log.h"
#include "llmc/checkpoint/run_folder.h"

typedef struct llmc_saver llmc_saver;

// All that these point to outlives the saver.
typedef struct llmc_saver_options {
    const char *folder;
    llmc_retention retention;
    llmc_device *device; // needed only if checkpoints recur
    llmc_model *model;
    const llmc_special_tokens *tokens; // optional
    const llmc_companions *companions; // optional
    llmc_log *log;                     // optional; synced first, so that it is never behind
} llmc_saver_options;

// Reserves the host's copy now, when checkpoints recur. Where the host has no room for it, says so,
// and each save streams from the device while the caller waits.
llmc_status llmc_saver_create(const llmc_saver_options *options, llmc_notice *notice,
                              llmc_saver **saver, llmc_error *error);
// Waits for a write in progress. Accepts NULL.
void llmc_saver_destroy(llmc_saver *saver);

// Waits for the write before, then starts one. The state's fingerprint outlives the saver.
llmc_status llmc_saver_start(llmc_saver *saver, const llmc_trainer_state *state, llmc_error *error);
// Both give a failed write's error, then and ever after; only the second waits.
llmc_status llmc_saver_poll(llmc_saver *saver, llmc_error *error);
llmc_status llmc_saver_wait(llmc_saver *saver, llmc_error *error);
// llmc_saver_wait on this rank alone.
llmc_status llmc_saver_finish(llmc_saver *saver, llmc_error *error);

#endif
