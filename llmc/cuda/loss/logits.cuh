// The row kernel: an online softmax over logits in memory, which can leave their gradient in place.
#pragma once

#include "llmc/cuda/loss/rows.cuh"

namespace llmc {

enum LogitPass : unsigned {
    GATHER_STATISTICS = 1, // merged with the chunk's so far, unless these are the first columns
    FINISH_ROWS = 2,       // in place of finish_rows, where these are all the classes
    WRITE_GRADIENT = 4,    // times the totals' gradient_scale; zeros in rows that are not counted
};

struct LogitTile {
    Chunk chunk;
    Columns columns;
    bool callers_rows; // rows are numbered as the caller does, not from the chunk's start
    llmc_dtype dtype, gradient_dtype; // the bias has the gradient's type
    const void *logits;
    void *gradient; // may start where the logits do, with the same bytes between rows
    int64_t stride, gradient_stride;
    const void *bias; // optional, from this rank's first column
    const float *soft_labels;
    int64_t soft_labels_stride;
};

llmc_status pass_over_logits(const llmc_context *context, const Rows &rows, const LogitTile &tile,
                             unsigned passes, llmc_error *error);

} // namespace llmc
