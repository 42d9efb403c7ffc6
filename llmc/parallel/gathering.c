// Collectives made of gathers alone. Sums run in the order of the ranks, so all get the same bits.
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/parallel/transport.h"

enum { MAX_STRETCH_BYTES = 1 << 20 };

static void add_pieces(float *sums, const float *pieces, size_t count, int32_t ranks) {
    memcpy(sums, pieces, count * sizeof *sums);
    for (int32_t rank = 1; rank < ranks; rank++) {
        for (size_t i = 0; i < count; i++) sums[i] += pieces[(size_t)rank * count + i];
    }
}

llmc_status llmc_run_by_gathering(llmc_transport *transport, llmc_gatherer *gather,
                                  const llmc_collective *op, llmc_error *error) {
    size_t ranks = (size_t)transport->ranks, bytes = (size_t)op->count * op->element_bytes;
    if (op->kind == LLMC_ALL_GATHER) return gather(transport, op->data, bytes, error);
    if (op->kind == LLMC_REDUCE_SCATTER) bytes *= ranks;

    char *all = malloc(ranks * MAX_STRETCH_BYTES);
    if (!all) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory for a collective");
    llmc_status status = LLMC_OK;
    for (size_t done = 0; done < bytes; done += MAX_STRETCH_BYTES) {
        size_t stretch = (size_t)llmc_min(MAX_STRETCH_BYTES, (int64_t)(bytes - done));
        void *data = (char *)op->data + done;
        memcpy(all + (size_t)transport->rank * stretch, data, stretch);
        status = gather(transport, all, stretch, error);
        if (status != LLMC_OK) break;
        if (op->kind == LLMC_BROADCAST) {
            memcpy(data, all + (size_t)op->root * stretch, stretch);
        } else if (op->kind != LLMC_REDUCE || op->root == transport->rank) {
            add_pieces(data, (void *)all, stretch / sizeof(float), transport->ranks);
        }
    }
    free(all);
    return status;
}
