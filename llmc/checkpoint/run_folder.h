// A run's folder: its lock, and its checkpoints by step. Checkpoint N is the folder step_N, or
// llm.c's model_N.bin and state_N_RANK.bin, and the empty file DONE_N says that it is whole.
#ifndef LLMC_CHECKPOINT_RUN_FOLDER_H
#define LLMC_CHECKPOINT_RUN_FOLDER_H

#include "llmc/checkpoint/checkpoint.h"

// Tells the user of something that is not an error.
typedef void llmc_notice(const char *message);

// Makes the folder, and holds it until `lock` is closed or the process ends.
llmc_status llmc_run_lock(const char *folder, llmc_file *lock, llmc_notice *notice,
                          llmc_error *error);
// Fails unless the folder takes new files, and has room for `bytes` more.
llmc_status llmc_run_check_room(const char *folder, uint64_t bytes, llmc_error *error);

// The latest step below `before` with a marker, or -1. Where no step has one, step folders count.
llmc_status llmc_run_newest(const char *folder, int64_t before, int64_t *step, llmc_error *error);
// Opens the latest sound checkpoint below `before`, and reports each damaged one that it passes.
// With `weights_only`, the checkpoint's source alone is filled.
llmc_status llmc_run_open(const char *folder, int64_t before, bool weights_only,
                          llmc_checkpoint *checkpoint, llmc_notice *notice, llmc_error *error);
// Loads what llmc_run_open opened. llm.c's files have no checksums, so their damage may show only
// now; then the checkpoint before takes this one's place.
llmc_status llmc_run_load(const char *folder, llmc_checkpoint *checkpoint, llmc_model *model,
                          llmc_notice *notice, llmc_error *error);
// Makes `step`, or none for -1, the latest checkpoint. Later ones lose their markers and are
// renamed, and the remains of unfinished writes are removed.
llmc_status llmc_run_rewind(const char *folder, int64_t step, llmc_notice *notice,
                            llmc_error *error);

// Writes under a temporary name, renames, then marks. A failure leaves no partial files.
llmc_status llmc_run_add(const char *folder, const llmc_checkpoint_contents *contents,
                         llmc_error *error);

typedef struct llmc_retention {
    int64_t every;       // steps between checkpoints; 0: only the last step has one
    int64_t keep;        // how many such intervals a checkpoint lasts; 0: for ever
    int64_t major_every; // multiples of this last for ever; 0: none
} llmc_retention;

// Deletes the checkpoints whose time ran out during the interval that ends at `step`.
llmc_status llmc_run_prune(const char *folder, const llmc_retention *retention, int64_t step,
                           llmc_error *error);

#endif
