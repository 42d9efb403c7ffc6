// Several ranks in one process: a thread, a device and a workspace for each, and an all_gather.
#ifndef LLMC_TESTS_OPS_RANKS_H
#define LLMC_TESTS_OPS_RANKS_H

#include "dev/tests/ops/suite.h"

// `shards` has all but its bounds.
typedef llmc_status op_rank_call(const void *user, const llmc_context *context,
                                 llmc_vocabulary_shards shards, llmc_error *error);

// Gives the first failure. Ranks that gather unequally often fail instead of waiting for ever.
llmc_status op_call_ranks(op_suite *suite, int ranks, op_rank_call *call, const void *user,
                          int *gathers);

#endif
