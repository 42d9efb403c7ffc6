// The bookkeeping of a loss: which rows count, the exchange between ranks, and the outputs.
#include "llmc/cpu/loss.h"

#include <inttypes.h>

_Static_assert(sizeof(llmc_row_statistics) == LLMC_SAVED_ROW_BYTES, "`saved` holds the statistics");

llmc_loss_run llmc_loss_carve(llmc_carver *carver, const llmc_loss *loss, int64_t vocabulary,
                              int64_t chunk) {
    size_t bytes = sizeof(llmc_row_statistics);
    llmc_loss_run run = {.loss = loss, .range = llmc_class_range_of(loss, vocabulary)};
    run.rows = llmc_carve(carver, loss->rows, sizeof *run.rows);
    run.statistics = loss->saved ? loss->saved : llmc_carve(carver, loss->rows, bytes);
    if (loss->shards) {
        run.sent = llmc_carve(carver, chunk, bytes);
        run.received = llmc_carve(carver, chunk * run.range.ranks, bytes);
    }
    return run;
}

llmc_status llmc_loss_begin(llmc_loss_run *run, const llmc_context *context, llmc_error *error) {
    const llmc_loss *loss = run->loss;
    run->kernels = llmc_kernels_of(context);
    double weight_sum = 0;
    for (int64_t row = 0; row < loss->rows; row++) {
        int64_t label = llmc_label_of(run, row);
        if (label == LLMC_ROW_BAD_LABEL) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA,
                             "label %" PRId64 " at index %" PRId64 " is out of range: there are "
                             "%" PRId64 " classes, and the ignore index is %" PRId64,
                             loss->labels[row + loss->shift], row + loss->shift, run->range.classes,
                             loss->ignore_index);
        }
        if (label == LLMC_ROW_IGNORED) continue;
        run->rows[run->counted++] = (int32_t)row;
        weight_sum += label >= 0 && loss->class_weights ? loss->class_weights[label] : 1;
    }
    run->shares = llmc_shares_of(loss, (double)run->counted, weight_sum);
    if (loss->reuse_saved) return LLMC_OK;
    for (int64_t row = 0; row < loss->rows; row++) run->statistics[row] = llmc_row_empty();
    return LLMC_OK;
}

llmc_status llmc_loss_settle(const llmc_loss_run *run, const llmc_context *context, int64_t first,
                             int64_t count, llmc_error *error) {
    const llmc_vocabulary_shards *shards = run->loss->shards;
    if (!shards) return LLMC_OK;
    const int32_t *rows = run->rows + first;
    for (int64_t i = 0; i < count; i++) run->sent[i] = run->statistics[rows[i]];
    int code = shards->all_gather(shards->user, run->sent, run->received,
                                  (size_t)count * sizeof *run->sent, context->stream);
    if (code != 0) {
        return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "loss->shards->all_gather returned %d", code);
    }
    for (int64_t i = 0; i < count; i++) {
        llmc_row_statistics merged = run->received[i];
        for (int32_t rank = 1; rank < shards->ranks; rank++) {
            merged = llmc_row_merge(merged, run->received[rank * count + i]);
        }
        run->statistics[rows[i]] = merged;
    }
    return LLMC_OK;
}

void llmc_loss_end(const llmc_loss_run *run) {
    const llmc_loss *loss = run->loss;
    bool reduced = loss->reduction != LLMC_REDUCTION_NONE;
    double total = 0, correct = 0;
    for (int64_t row = 0; row < loss->rows; row++) {
        int64_t label = llmc_label_of(run, row), predicted = -1;
        llmc_row_result result = {0};
        if (label != LLMC_ROW_IGNORED) {
            result = llmc_result_of(run, row);
            predicted = run->statistics[row].best_class;
            total += result.loss;
            correct += predicted == label;
        }
        if (loss->loss && !reduced) loss->loss[row] = result.loss;
        if (loss->log_probability) loss->log_probability[row] = result.log_probability;
        if (loss->entropy) loss->entropy[row] = result.entropy;
        if (loss->log_sum_exp) loss->log_sum_exp[row] = result.log_sum_exp;
        if (loss->predicted) loss->predicted[row] = predicted;
    }
    if (loss->loss && reduced) *loss->loss = (float)total;
    if (loss->accuracy) *loss->accuracy = (float)(correct / (double)llmc_max(run->counted, 1));
}

void llmc_zero_ignored(const llmc_loss_run *run, void *gradient, llmc_dtype dtype, int64_t columns,
                       int64_t stride) {
    for (int64_t row = 0; row < run->loss->rows; row++) {
        if (llmc_label_of(run, row) != LLMC_ROW_IGNORED) continue;
        llmc_zero(llmc_element(gradient, dtype, row * stride), dtype, columns);
    }
}
