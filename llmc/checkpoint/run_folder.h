// A run's folder: its lock, and its checkpoints by step. Checkpoint N is the folder step_N, or
// llm.c's model_N.bin and state_N_RANK.bin, and the empty file DONE_N says that it is whole. The
// link `latest` names the newest. Nothing here changes a file that llmc did not make.
#ifndef LLMC_CHECKPOINT_RUN_FOLDER_H
#define LLMC_CHECKPOINT_RUN_FOLDER_H

#include "llmc/checkpoint/checkpoint.h"

// A format for the folder's name and the file's.
#define LLMC_FOREIGN_FILE_MESSAGE                                                                  \
    "%s: holds a %s that llmc did not write, and a run needs that name: move it, or choose "       \
    "another folder"

// Fails if the folder holds someone else's files under the names that saving uses, or a model that
// other tools would load in place of the run's. It changes nothing, and accepts an absent folder.
llmc_status llmc_run_check_owner(const char *folder, llmc_notice *notice, llmc_error *error);
// Makes the folder, and holds it until `lock` is closed or the process ends.
llmc_status llmc_run_lock(const char *folder, llmc_file *lock, llmc_notice *notice,
                          llmc_error *error);
// Fails unless the folder takes new files, has room for `bytes` more, and gives `state` back.
llmc_status llmc_run_try_saving(const char *folder, uint64_t bytes, const llmc_trainer_state *state,
                                llmc_error *error);

// The latest step below `before` with a marker, or -1. Where no step has one, step folders count.
llmc_status llmc_run_newest(const char *folder, int64_t before, int64_t *step, llmc_error *error);
// Whether `name` is a folder whose model is that of its newest checkpoint.
bool llmc_is_run_folder(const char *name);
// Opens the latest sound checkpoint below `before`, and reports each damaged one that it passes.
// A file that cannot be opened or read is not damage, but an error. With `weights_only`, the
// checkpoint's source alone is filled.
llmc_status llmc_run_open(const char *folder, int64_t before, bool weights_only,
                          llmc_checkpoint *checkpoint, llmc_notice *notice, llmc_error *error);
// Loads what llmc_run_open opened. llm.c's files have no checksums, so their damage may show only
// now; then the checkpoint before takes this one's place.
llmc_status llmc_run_load(const char *folder, llmc_checkpoint *checkpoint, llmc_model *model,
                          llmc_notice *notice, llmc_error *error);

// ---- These need the lock.

// Makes `step`, or none for -1, the latest checkpoint. Later ones lose their markers and are
// renamed, and the remains of unfinished writes are removed.
llmc_status llmc_run_rewind(const char *folder, int64_t step, llmc_notice *notice,
                            llmc_error *error);
// Writes under a temporary name, renames, marks, then links. A failure leaves no partial files.
llmc_status llmc_run_add(const char *folder, const llmc_checkpoint_contents *contents,
                         llmc_error *error);

typedef struct llmc_retention {
    int64_t every;       // steps between checkpoints; 0: only the last step has one
    int64_t keep;        // how many of the newest are kept; 0: all
    int64_t major_every; // multiples of this are kept too; 0: none
} llmc_retention;

// Deletes the older checkpoints, but for those in which someone has put a file of their own.
llmc_status llmc_run_prune(const char *folder, const llmc_retention *retention, llmc_notice *notice,
                           llmc_error *error);

#endif
