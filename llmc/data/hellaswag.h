// llm.c's HellaSwag file: contexts, each with four endings of which one is right.
#ifndef LLMC_DATA_HELLASWAG_H
#define LLMC_DATA_HELLASWAG_H

#include "llmc/llmc.h"

typedef struct llmc_hellaswag llmc_hellaswag;

// Reads the whole file, and checks that each example fits `vocabulary` and `length` tokens.
llmc_status llmc_hellaswag_load(const char *path, int64_t vocabulary, int64_t length,
                                llmc_hellaswag **set, llmc_error *error);
// Accepts NULL.
void llmc_hellaswag_destroy(llmc_hellaswag *set);
int64_t llmc_hellaswag_count(const llmc_hellaswag *set);

// Counts the examples in [first, first + count) whose right ending has the lowest mean loss.
// Works with any batch size.
llmc_status llmc_hellaswag_score(const llmc_hellaswag *set, llmc_model *model, int64_t first,
                                 int64_t count, int64_t *correct, llmc_error *error);

#endif
