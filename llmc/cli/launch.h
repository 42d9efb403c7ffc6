// Which of a run's processes this one is, from llm.c's -p flags and the launcher's environment.
#ifndef LLMC_CLI_LAUNCH_H
#define LLMC_CLI_LAUNCH_H

#include "llmc/cli/options.h"
#include "llmc/llmc.h"

typedef struct llmc_launch_flags {
    int64_t ranks, rank, gpus_per_node; // -1 when not given
    int method;                         // 0 for auto, or one more than an llmc_meeting
    const char *folder, *address;
    double timeout;
    int64_t zero_stage;
    bool vocabulary_parallel;
} llmc_launch_flags;

extern const llmc_option llmc_launch_options[];

// It must not move: `group.place` may point into it.
typedef struct llmc_launch {
    llmc_group_options group;
    int32_t gpu;
    char address[320];
} llmc_launch;

llmc_status llmc_read_launch(const llmc_launch_flags *flags, llmc_launch *launch,
                             llmc_error *error);

#endif
