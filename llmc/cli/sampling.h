// The sampling flags of llmc generate and llmc chat.
#ifndef LLMC_CLI_SAMPLING_H
#define LLMC_CLI_SAMPLING_H

#include "llmc/cli/options.h"
#include "llmc/llmc.h"

// Start from LLMC_NO_SAMPLING_FLAGS: a negative value is a flag that was not given.
typedef struct llmc_sampling_flags {
    double repetition_penalty, temperature, top_p, min_p;
    int64_t top_k, seed;
} llmc_sampling_flags;

#define LLMC_NO_SAMPLING_FLAGS                                                                     \
    { .repetition_penalty = -1, .temperature = -1, .top_p = -1, .min_p = -1, .top_k = -1 }

extern const llmc_option llmc_sampling_options[];

// Fills in the flags that were not given from the folder's generation_config.json, as transformers
// would. With no file, or an empty `folder`, and no flag, generation is greedy.
llmc_status llmc_follow_generation_config(llmc_sampling_flags *flags, const char *folder,
                                          llmc_error *error);

// A generation with its size and its sampling set. The temperature defaults to 1, and all else to
// off.
llmc_generation llmc_generation_of(const llmc_sampling_flags *flags);

#endif
