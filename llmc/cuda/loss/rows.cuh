// The steps that the losses take row by row: listing the counted rows, turning statistics into
// outputs and gradient coefficients, and the final reduction.
#pragma once

#include "llmc/cuda/loss/plan.h"
#include "llmc/cuda/vector.cuh"

namespace llmc {

// What every kernel of a loss is told.
struct Rows {
    llmc_loss loss;
    llmc_row_space list;
    llmc_class_range range;
    int columns; // this rank's
    bool probabilities = false;
    llmc_exponent_row *exponents = nullptr; // on the exponent path

    // The label's column on this rank; it may be outside [0, columns).
    __device__ int label_column(int listed) const {
        return list.label[listed] < 0 ? -1 : list.label[listed] - int(range.first);
    }
};

// Part of the list. The device alone knows how many of its rows are counted.
struct Chunk {
    int first, rows;
};

// Part of this rank's columns.
struct Columns {
    int first, count;
};

// Fills the list and the totals, and the outputs of ignored rows. With `scale_gradients`, the
// totals hold a scale that keeps gradients of logits within fp16's range.
llmc_status list_rows(const llmc_context *context, const Rows &rows, int64_t counted_bound,
                      bool scale_gradients, llmc_error *error);

// From the chunk's statistics over this rank's columns, or the saved ones: merges the ranks', and
// finishes each row.
llmc_status finish_rows(const llmc_context *context, const Rows &rows, Chunk chunk,
                        llmc_error *error);

// The reduced loss and the accuracy, once every chunk is finished.
llmc_status reduce_rows(const llmc_context *context, const Rows &rows, llmc_error *error);

// Writes one counted row's outputs, and returns the coefficients of its gradient.
__device__ inline llmc_row_gradient finish_row(const Rows &rows, int listed,
                                               const llmc_row_statistics &statistics) {
    const llmc_loss &loss = rows.loss;
    int row = rows.list.source[listed], label = rows.list.label[listed];
    llmc_row_result result = llmc_row_finish(&loss, row, label, statistics,
                                             rows.list.totals->shares, rows.probabilities);
    rows.list.loss[listed] = result.loss;
    if (loss.accuracy) rows.list.correct[listed] = statistics.best_class == label;
    rows.list.gradient[listed] = result.gradient;
    if (loss.loss && loss.reduction == LLMC_REDUCTION_NONE) loss.loss[row] = result.loss;
    if (loss.log_probability) loss.log_probability[row] = result.log_probability;
    if (loss.entropy) loss.entropy[row] = result.entropy;
    if (loss.log_sum_exp) loss.log_sum_exp[row] = result.log_sum_exp;
    if (loss.predicted) loss.predicted[row] = statistics.best_class;
    if (loss.saved && !loss.reuse_saved)
        static_cast<llmc_row_statistics *>(loss.saved)[row] = statistics;
    return result.gradient;
}

// tanh to an absolute 2e-7, in two special-function instructions.
__device__ inline float quick_tanh(float x) {
    return 1 - __fdividef(2, fast_exp2(x * (2 * LOG2_E)) + 1);
}

// The slope of the softcap where it gave u.
__device__ inline float cap_slope(float u, float temperature_over_cap) {
    float tanh = u * temperature_over_cap;
    return fmaxf(0, 1 - tanh * tanh);
}

} // namespace llmc
