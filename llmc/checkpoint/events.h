// TensorBoard's event files: TFRecords that each hold an Event of scalars.
#ifndef LLMC_CHECKPOINT_EVENTS_H
#define LLMC_CHECKPOINT_EVENTS_H

#include "llmc/base/file.h"

// A training step's tags start with this. Its event is numbered by the steps done after it.
#define LLMC_TRAIN_TAG "train/"

typedef struct llmc_scalar {
    const char *tag; // at most 64 bytes
    double value;
} llmc_scalar;

// Drops from the folder's files whatever was logged once `step` steps were done, and starts a new
// file, since a TensorBoard that is watching never reads the same bytes twice.
llmc_status llmc_events_open(llmc_file *file, const char *folder, int64_t step, llmc_error *error);
// Does nothing on a closed file.
llmc_status llmc_events_write(llmc_file *file, int64_t step, const llmc_scalar *scalars,
                              size_t count, llmc_error *error);

#endif
