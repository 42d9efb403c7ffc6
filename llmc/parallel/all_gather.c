// Every collective, made of all-gathers. Sums run in rank order, so all ranks get the same bits.
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/parallel/transport.h"

enum { MAX_CHUNK_BYTES = 1 << 20 };

static void sum_over_ranks(float *sums, const float *gathered, size_t count, int32_t ranks) {
    memcpy(sums, gathered, count * sizeof *sums);
    for (int32_t rank = 1; rank < ranks; rank++) {
        for (size_t i = 0; i < count; i++) sums[i] += gathered[(size_t)rank * count + i];
    }
}

llmc_status llmc_run_by_all_gather(llmc_transport *transport, llmc_all_gather_function *all_gather,
                                   const llmc_collective *op, llmc_error *error) {
    size_t ranks = (size_t)transport->ranks, bytes = (size_t)op->count * op->element_bytes;
    if (op->kind == LLMC_ALL_GATHER) return all_gather(transport, op->data, bytes, error);
    if (op->kind == LLMC_REDUCE_SCATTER) bytes *= ranks;

    char *all = malloc(ranks * MAX_CHUNK_BYTES);
    if (!all) return LLMC_NO_MEMORY(error);
    llmc_status status = LLMC_OK;
    for (size_t done = 0; done < bytes; done += MAX_CHUNK_BYTES) {
        size_t chunk = (size_t)llmc_min(MAX_CHUNK_BYTES, (int64_t)(bytes - done));
        void *data = (char *)op->data + done;
        memcpy(all + (size_t)transport->rank * chunk, data, chunk);
        status = all_gather(transport, all, chunk, error);
        if (status != LLMC_OK) break;
        if (op->kind == LLMC_BROADCAST) {
            memcpy(data, all + (size_t)op->root * chunk, chunk);
        } else if (op->kind != LLMC_REDUCE || op->root == transport->rank) {
            sum_over_ranks(data, (void *)all, chunk / sizeof(float), transport->ranks);
        }
    }
    free(all);
    return status;
}
