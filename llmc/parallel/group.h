// What the model and the trainer ask of a group. Every rank makes the same calls in the same order.
// A failed link is LLMC_ERROR_DEVICE, then and in every later call.
#ifndef LLMC_PARALLEL_GROUP_H
#define LLMC_PARALLEL_GROUP_H

#include "llmc/parallel/transport.h"

enum { LLMC_MAX_RANKS = 1 << 16, LLMC_MAX_SUMS = 4 };

// ---- On the device's memory; see llmc_transport

llmc_status llmc_group_start(llmc_group *group, llmc_collective op, void *stream,
                             llmc_error *error);
llmc_status llmc_group_join(llmc_group *group, void *stream, llmc_error *error);
// Starts and joins: a collective in stream order.
llmc_status llmc_group_run(llmc_group *group, llmc_collective op, void *stream, llmc_error *error);
// Copies the root's device memory to the host of each rank whose `to` is not NULL.
llmc_status llmc_group_fetch(llmc_group *group, int32_t root, void *to, const void *from,
                             size_t bytes, void *stream, llmc_error *error);

// ---- On the host's memory. These take NULL as a group of one process.

int32_t llmc_group_rank(const llmc_group *group);
int32_t llmc_group_ranks(const llmc_group *group);

// `all` has `bytes` for each rank, and this rank's are filled.
llmc_status llmc_group_all_gather(llmc_group *group, void *all, size_t bytes, llmc_error *error);
llmc_status llmc_group_broadcast(llmc_group *group, int32_t root, void *data, size_t bytes,
                                 llmc_error *error);
// Of up to LLMC_MAX_SUMS values. Every rank gets the same bits.
llmc_status llmc_group_sum(llmc_group *group, double *values, int count, llmc_error *error);
// Takes each rank's outcome, with its message in `error`, and gives all ranks the first failure.
llmc_status llmc_group_agree(llmc_group *group, llmc_status status, llmc_error *error);

#endif
