// A model's shape as named numbers, for saying where two models differ.
#ifndef LLMC_CHECKPOINT_SHAPE_H
#define LLMC_CHECKPOINT_SHAPE_H

#include "llmc/llmc.h"

typedef struct llmc_setting {
    const char *name;
    double value;
} llmc_setting;

enum { LLMC_SHAPE_SETTINGS = 30 };

// Every field of llmc_config but its size.
typedef struct llmc_shape {
    llmc_setting at[LLMC_SHAPE_SETTINGS];
} llmc_shape;

// Both take completed configs.
llmc_shape llmc_shape_of(const llmc_config *config);
// LLMC_ERROR_DATA, with a message that starts with `name` and gives the first field that differs.
llmc_status llmc_check_same_shape(const llmc_config *saved, const llmc_config *now,
                                  const char *name, llmc_error *error);

#endif
