// Cross-entropy from logits that the caller holds.
#include "llmc/cuda/loss/logits.cuh"
#include "llmc/cuda/operations.cuh"

namespace llmc {

llmc_status cross_entropy(const llmc_context *context, const llmc_stored_logits *logits,
                          const llmc_loss *loss, llmc_error *error) {
    llmc_carver carver = {static_cast<char *>(context->workspace), 0};
    llmc_class_range range = llmc_class_range_of(loss, logits->vocabulary);
    Rows rows = {*loss,
                 llmc_row_space_in(&carver, loss, loss->rows, range),
                 range,
                 int(logits->vocabulary),
                 logits->probabilities,
                 nullptr};
    LogitTile tile = {{0, int(loss->rows)},
                      {0, rows.columns},
                      true,
                      logits->dtype,
                      logits->dtype,
                      logits->logits,
                      logits->dlogits,
                      logits->logits_stride,
                      logits->dlogits_stride,
                      nullptr,
                      logits->soft_labels,
                      logits->soft_labels_stride};
    auto pass = [&](unsigned passes) {
        return passes ? pass_over_logits(context, rows, tile, passes, error) : LLMC_OK;
    };
    unsigned gradient = logits->dlogits ? unsigned(WRITE_GRADIENT) : 0;

    LLMC_TRY(list_rows(context, rows, loss->rows, false, error));
    if (loss->shards || loss->reuse_saved) {
        if (!loss->reuse_saved) LLMC_TRY(pass(GATHER_STATISTICS));
        LLMC_TRY(finish_rows(context, rows, tile.chunk, error));
        LLMC_TRY(pass(gradient));
    } else {
        LLMC_TRY(pass(GATHER_STATISTICS | FINISH_ROWS | gradient));
    }
    return reduce_rows(context, rows, error);
}

} // namespace llmc
