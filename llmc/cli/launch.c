#include "llmc/cli/launch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/parallel/group.h"

#define INTEGER(field, least, most) LLMC_INTEGER(llmc_launch_flags, field, least, most)

const llmc_option llmc_launch_options[] = {
    {"-z", "--zero-stage", INTEGER(zero_stage, 0, 3), "0",
     "1 or more: shard the moments and the master weights over the ranks"},
    {NULL, "--vocab-parallel", LLMC_SWITCH(llmc_launch_flags, vocabulary_parallel), NULL,
     "shard the head over the ranks by vocabulary"},
    {"-pn", "--ranks", INTEGER(ranks, 1, LLMC_MAX_RANKS), NULL,
     "processes in all (default: the launcher's, or 1)"},
    {"-pr", "--rank", INTEGER(rank, 0, LLMC_MAX_RANKS - 1), NULL,
     "which one this is (default: the launcher's)"},
    {"-pg", "--gpus-per-node", INTEGER(gpus_per_node, 1, LLMC_MAX_RANKS), NULL,
     "use GPU rank % N (default: the launcher's local rank, or 8)"},
    {"-pi", "--init-method", LLMC_CHOICE(llmc_launch_flags, method, "auto|mpi|tcp|fs"), "auto",
     "how ranks meet; auto is tcp with -ps or torchrun, fs with -pf, else mpi"},
    {"-ps", "--init-address", LLMC_TEXT(llmc_launch_flags, address, "HOST[:PORT]"), NULL,
     "where rank 0 listens; the default port is 12345"},
    {"-pf", "--init-folder", LLMC_TEXT(llmc_launch_flags, folder, "FOLDER"), NULL,
     "one that all ranks see"},
    {NULL, "--rank-timeout", LLMC_NUMBER(llmc_launch_flags, timeout, 0.1, 1e9), "600",
     "seconds to wait for another rank before ending the run"},
    {0},
};

typedef struct launcher {
    const char *ranks, *rank, *local_rank; // the names of its variables
} launcher;

// Innermost first: each may be started by a later one. A batch script has SLURM_NTASKS too, but
// only srun's tasks have SLURM_STEP_NUM_TASKS.
static const launcher LAUNCHERS[] = {
    {"WORLD_SIZE", "RANK", "LOCAL_RANK"},
    {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"},
    {"PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"},
    {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"},
};
static const launcher *const TORCHRUN = &LAUNCHERS[0];

// Leaves `*value` alone if it is set already, or if the variable is not.
static llmc_status read_variable(const char *name, int64_t most, int64_t *value,
                                 llmc_error *error) {
    const char *text = getenv(name);
    if (!text || *value >= 0) return LLMC_OK;
    char *end;
    *value = strtoll(text, &end, 10);
    LLMC_REQUIRE(end > text && !*end && *value >= 0 && *value <= most, error,
                 "%s is \"%s\", and must be a number from 0 to %d", name, text, (int)most);
    return LLMC_OK;
}

typedef struct placement {
    const launcher *by; // the innermost; NULL if there is none
    int64_t ranks, rank, local_rank;
} placement;

static llmc_status find_placement(const llmc_launch_flags *flags, placement *found,
                                  llmc_error *error) {
    *found = (placement){NULL, flags->ranks, flags->rank, -1};
    for (const launcher *at = LAUNCHERS; at < LAUNCHERS + LLMC_COUNT(LAUNCHERS); at++) {
        if (!getenv(at->ranks) || !getenv(at->rank)) continue;
        if (!found->by) found->by = at;
        LLMC_TRY(read_variable(at->ranks, LLMC_MAX_RANKS, &found->ranks, error));
        if (found->ranks == 1) return LLMC_OK;
        LLMC_TRY(read_variable(at->rank, LLMC_MAX_RANKS, &found->rank, error));
        LLMC_TRY(read_variable(at->local_rank, LLMC_MAX_RANKS, &found->local_rank, error));
    }
    return LLMC_OK;
}

static int64_t choose_gpu(const llmc_launch_flags *flags, const placement *at) {
    enum { USUAL_GPUS = 8 };
    if (flags->gpus_per_node > 0) return at->rank % flags->gpus_per_node;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && !strchr(visible, ',')) return 0; // the launcher gave each rank its own
    return at->local_rank >= 0 ? at->local_rank : at->rank % USUAL_GPUS;
}

// torchrun listens on MASTER_PORT itself.
static llmc_status take_torchrun_address(llmc_launch *launch, llmc_error *error) {
    const char *host = getenv("MASTER_ADDR");
    int64_t port = -1;
    LLMC_TRY(read_variable("MASTER_PORT", UINT16_MAX - 1, &port, error));
    if (!host || port < 0) return LLMC_OK;
    snprintf(launch->address, sizeof launch->address, strchr(host, ':') ? "[%s]:%d" : "%s:%d", host,
             (int)port + 1);
    launch->group.place = launch->address;
    return LLMC_OK;
}

static llmc_status choose_meeting(const llmc_launch_flags *flags, const launcher *by,
                                  llmc_launch *launch, llmc_error *error) {
    llmc_group_options *group = &launch->group;
    if (flags->method > 0) {
        group->meeting = (llmc_meeting)(flags->method - 1);
    } else if (flags->address || flags->folder || by == TORCHRUN) {
        group->meeting = flags->folder && !flags->address ? LLMC_MEET_IN_FOLDER : LLMC_MEET_BY_TCP;
    }
    if (group->meeting == LLMC_MEET_BY_MPI) {
        LLMC_REQUIRE(by && by != TORCHRUN, error,
                     "ranks that neither mpirun nor srun started need a place to meet: give "
                     "-pi tcp -ps HOST, or -pi fs -pf FOLDER");
        return LLMC_OK;
    }
    bool by_tcp = group->meeting == LLMC_MEET_BY_TCP;
    group->place = by_tcp ? flags->address : flags->folder;
    if (by_tcp && !group->place && by == TORCHRUN) LLMC_TRY(take_torchrun_address(launch, error));
    LLMC_REQUIRE(group->place && *group->place, error, "%s",
                 by_tcp ? "-pi tcp needs -ps, an address of rank 0's machine"
                        : "-pi fs needs -pf, a folder that all ranks see");
    return LLMC_OK;
}

llmc_status llmc_read_launch(const llmc_launch_flags *flags, llmc_launch *launch,
                             llmc_error *error) {
    *launch = (llmc_launch){
        .group = {sizeof launch->group, .ranks = 1, .timeout_seconds = flags->timeout}};
    placement at;
    LLMC_TRY(find_placement(flags, &at, error));
    LLMC_REQUIRE(at.rank < llmc_max(at.ranks, 1), error,
                 "the rank (-pr) is %d, and must be below the number of ranks (-pn), which is %d",
                 (int)at.rank, (int)llmc_max(at.ranks, 1));
    if (at.ranks <= 1) return LLMC_OK;
    LLMC_REQUIRE(at.rank >= 0, error,
                 "-pn %d needs -pr, this process's rank, or a launcher such as mpirun",
                 (int)at.ranks);
    launch->group.rank = (int32_t)at.rank;
    launch->group.ranks = (int32_t)at.ranks;
    launch->gpu = (int32_t)choose_gpu(flags, &at);
    return choose_meeting(flags, at.by, launch, error);
}
