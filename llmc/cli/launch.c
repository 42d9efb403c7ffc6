#include "llmc/cli/launch.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/parallel/group.h"
#include "llmc/parallel/socket.h"

#define INTEGER(field, least, most) LLMC_INTEGER(llmc_launch_flags, field, least, most)

const llmc_option llmc_launch_options[] = {
    {"-z", "--zero-stage", INTEGER(zero_stage, 0, 3), "0",
     "1 or more: ZeRO-1, which shards the moments and the master weights over the ranks"},
    {NULL, "--vocab-parallel", LLMC_SWITCH(llmc_launch_flags, vocabulary_parallel), NULL,
     "shard the LM head over the ranks by vocabulary"},
    {"-pn", "--ranks", INTEGER(ranks, 1, LLMC_MAX_RANKS), NULL,
     "processes in all (default: the launcher's, or 1)", LLMC_OF_PROCESS},
    {"-pr", "--rank", INTEGER(rank, 0, LLMC_MAX_RANKS - 1), NULL,
     "which one this is (default: the launcher's)", LLMC_OF_PROCESS},
    {"-pg", "--gpus-per-node", INTEGER(gpus_per_node, 1, LLMC_MAX_RANKS), NULL,
     "use GPU rank % N (default: the launcher's local rank, or 8)", LLMC_OF_PROCESS},
    {"-pi", "--init-method", LLMC_CHOICE(llmc_launch_flags, method, "auto|mpi|tcp|fs"), "auto",
     "the rendezvous; auto is tcp with -ps or torchrun, fs with -pf, else mpi", LLMC_OF_PROCESS},
    {"-ps", "--init-address", LLMC_TEXT(llmc_launch_flags, address, "HOST[:PORT]"), NULL,
     "where rank 0 listens; the default port is 12345", LLMC_OF_PROCESS},
    {"-pf", "--init-folder", LLMC_TEXT(llmc_launch_flags, folder, "FOLDER"), NULL,
     "a folder that all ranks see, for the rendezvous", LLMC_OF_PROCESS},
    {NULL, "--rank-timeout", LLMC_NUMBER(llmc_launch_flags, timeout, 0.1, 1e9), "600",
     "seconds to wait for another rank before ending the run", LLMC_OF_PROCESS},
    {0},
};

// The names of a launcher's variables.
typedef struct launcher {
    const char *ranks, *rank, *local_rank;
    const char *local_ranks; // how many are on this machine
    bool names_master;       // in MASTER_ADDR and MASTER_PORT, for a rendezvous by TCP
} launcher;

enum { TORCHRUN, OPEN_MPI, MPICH, POD, SLURM };

// Innermost first: each may be started by a later one. A Kubeflow pod has torchrun's variables but
// for LOCAL_RANK, and they count pods. A batch script has SLURM_NTASKS too, but only srun's tasks
// have SLURM_STEP_NUM_TASKS.
static const launcher LAUNCHERS[] = {
    [TORCHRUN] = {"WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", .names_master = true},
    [OPEN_MPI] = {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK",
                  .local_ranks = "OMPI_COMM_WORLD_LOCAL_SIZE"},
    [MPICH] = {"PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", .local_ranks = "MPI_LOCALNRANKS"},
    [POD] = {"WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", .names_master = true},
    [SLURM] = {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID",
               .local_ranks = "SLURM_STEP_TASKS_PER_NODE"},
};

// In `srun -n 8 --pty bash` the shell is task 0, and no other task runs what is typed in it. Such a
// command has a terminal, and job control gives it another process group than the task's.
static bool is_typed_in_slurm_shell(void) {
    const char *task = getenv("SLURM_TASK_PID");
    if (!task || !getenv("SLURM_PTY_PORT")) return false;
    int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC);
    if (terminal < 0) return false;
    close(terminal);
    return getpgid((pid_t)strtol(task, NULL, 10)) != getpgrp();
}

static bool has_launched(int kind) {
    const launcher *by = &LAUNCHERS[kind];
    if (!getenv(by->ranks) || !getenv(by->rank)) return false;
    if (kind == TORCHRUN) return getenv(by->local_rank) != NULL;
    return kind != SLURM || !is_typed_in_slurm_shell();
}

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
    for (int kind = TORCHRUN; kind <= SLURM; kind++) {
        if (!has_launched(kind)) continue;
        const launcher *at = &LAUNCHERS[kind];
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

// torchrun listens on MASTER_PORT itself, and other jobs on the machine often take the next ones.
static llmc_status take_master_address(llmc_launch *launch, llmc_error *error) {
    enum { PORT_OFFSET = 1009 };
    const char *host = getenv("MASTER_ADDR");
    int64_t port = -1;
    LLMC_TRY(read_variable("MASTER_PORT", UINT16_MAX, &port, error));
    if (!host || port < 0) return LLMC_OK;
    port += port + PORT_OFFSET <= UINT16_MAX ? PORT_OFFSET : -PORT_OFFSET;
    snprintf(launch->address, sizeof launch->address, strchr(host, ':') ? "[%s]:%d" : "%s:%d", host,
             (int)port);
    launch->group.place = launch->address;
    return LLMC_OK;
}

// Debian and Ubuntu resolve a machine's own name to 127.0.1.1. Rank 0 would listen there, and wait
// in vain for ranks on other machines. An address in digits is taken as meant.
static llmc_status check_reachable(const llmc_group_options *group, const launcher *by,
                                   llmc_error *error) {
    const char *here = by ? getenv(by->local_ranks) : NULL;
    if (group->rank != 0 || !here || strtol(here, NULL, 10) >= group->ranks) return LLMC_OK;
    if (strspn(group->place, "0123456789.:[]") == strlen(group->place)) return LLMC_OK;
    struct addrinfo *addresses;
    LLMC_TRY(llmc_resolve(group->place, &addresses, error));
    bool is_loopback = llmc_is_loopback(addresses);
    freeaddrinfo(addresses);
    LLMC_REQUIRE(!is_loopback, error,
                 "%s is a loopback address on rank 0's machine (see /etc/hosts), which ranks on "
                 "other machines cannot reach: give every rank -ps with its IP address",
                 group->place);
    return LLMC_OK;
}

static llmc_status choose_rendezvous(const llmc_launch_flags *flags, const launcher *by,
                                     llmc_launch *launch, llmc_error *error) {
    llmc_group_options *group = &launch->group;
    bool has_master = by && by->names_master;
    if (flags->method > 0) {
        group->meeting = (llmc_meeting)(flags->method - 1);
    } else if (flags->address || flags->folder || has_master) {
        group->meeting = flags->folder && !flags->address ? LLMC_MEET_IN_FOLDER : LLMC_MEET_BY_TCP;
    }
    if (group->meeting == LLMC_MEET_BY_MPI) {
        LLMC_REQUIRE(by && !has_master, error,
                     "ranks that neither mpirun nor srun started need a rendezvous: give "
                     "-pi tcp -ps HOST, or -pi fs -pf FOLDER");
        return LLMC_OK;
    }
    bool by_tcp = group->meeting == LLMC_MEET_BY_TCP;
    group->place = by_tcp ? flags->address : flags->folder;
    if (by_tcp && !group->place && has_master) LLMC_TRY(take_master_address(launch, error));
    LLMC_REQUIRE(group->place && *group->place, error, "%s",
                 by_tcp ? "-pi tcp needs -ps, an address of rank 0's machine"
                        : "-pi fs needs -pf, a folder that all ranks see");
    return by_tcp ? check_reachable(group, by, error) : LLMC_OK;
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
    return choose_rendezvous(flags, at.by, launch, error);
}
