// What the two cross-entropy entry points share: the llmc_loss and its shards.
#ifndef LLMC_API_LOSS_H
#define LLMC_API_LOSS_H

#include "llmc/api/checks.h"

// `loss.shards` points at `shards`, so this struct must not be copied.
typedef struct llmc_imported_loss {
    llmc_loss loss;
    llmc_vocabulary_shards shards;
    bool lacks_labels; // rows need labels and have none, which only a sizing call may do
} llmc_imported_loss;

// Checks all but the pointers, and fills in the defaults.
llmc_status llmc_import_loss(llmc_imported_loss *ours, const llmc_loss *loss, int64_t vocabulary,
                             bool soft_labels, llmc_error *error);
llmc_status llmc_check_loss_pointers(const llmc_imported_loss *imported, llmc_error *error);
// Replaces a stride of 0 between rows by `columns`, and checks any other.
llmc_status llmc_complete_stride(int64_t *stride, int64_t rows, int64_t columns, const char *name,
                                 llmc_error *error);

#endif
