// A model's shape as named numbers, for saying where two models differ.
#ifndef LLMC_CLI_SHAPE_H
#define LLMC_CLI_SHAPE_H

#include "llmc/llmc.h"

typedef struct llmc_setting {
    const char *name;
    double value;
} llmc_setting;

enum { LLMC_SHAPE_SETTINGS = 19 };

// Every field of llmc_config but its size.
typedef struct llmc_shape {
    llmc_setting at[LLMC_SHAPE_SETTINGS];
} llmc_shape;

llmc_shape llmc_shape_of(const llmc_config *config);

#endif
