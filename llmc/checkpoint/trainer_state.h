// All that a run needs to go on, besides its tensors; and its file in a checkpoint.
#ifndef LLMC_CHECKPOINT_TRAINER_STATE_H
#define LLMC_CHECKPOINT_TRAINER_STATE_H

#include "llmc/io/json.h"
#include "llmc/optim/optimizer.h"
#include "llmc/optim/outliers.h"

// No count in a run's state may pass this, which keeps sums and products of them in range.
#define LLMC_LARGEST_COUNT ((int64_t)1 << 53)

typedef struct llmc_trainer_state {
    int64_t step;             // steps done, skipped ones included
    int64_t tokens;           // in those steps
    int64_t non_finite_steps; // how many of the latest steps, in a row
    llmc_window losses, norms;

    // The data stream, and the index in it of the next step's first sequence.
    char *fingerprint; // the corpus's, owned; NULL when it is not known
    int64_t length, seed;
    int64_t position;

    // Format 2 adds these. llmc_model_save leaves the first two zero.
    int64_t first_step_tokens; // the size of a step when the run began
    llmc_buffer settings;      // a "--flag=value" for each, with a NUL after it; owned
    llmc_optimizer optimizer;  // whose moments are saved; AdamW if the file does not say
    llmc_recipe recipe;        // none if it does not say
} llmc_trainer_state;

llmc_status llmc_trainer_state_write(const llmc_trainer_state *state, const char *path,
                                     llmc_error *error);
// A later format gives LLMC_ERROR_UNSUPPORTED. `state` is zeroed or freed before the call.
llmc_status llmc_trainer_state_read(llmc_trainer_state *state, const char *path, llmc_error *error);
void llmc_trainer_state_free(llmc_trainer_state *state);

// Settings as a JSON array of strings, and back. The second is false for anything else.
void llmc_settings_to_json(llmc_buffer *out, const llmc_buffer *settings);
bool llmc_settings_from_json(llmc_buffer *settings, const llmc_json *list);

#endif
