// Cross-entropy from stored logits.
#include "llmc/cpu/loss.h"

// Rows in one exchange between ranks.
enum { CHUNK_ROWS = 4096 };

static llmc_loss_run carve(llmc_carver *carver, const llmc_stored_logits *op,
                           const llmc_loss *loss) {
    llmc_loss_run run =
        llmc_loss_carve(carver, loss, op->vocabulary, llmc_min(CHUNK_ROWS, loss->rows));
    run.soft_labels = op->soft_labels;
    run.soft_labels_stride = op->soft_labels_stride;
    run.probabilities = op->probabilities;
    return run;
}

size_t llmc_cpu_cross_entropy_bytes(const llmc_device_info *info, const llmc_stored_logits *op,
                                    const llmc_loss *loss) {
    (void)info;
    llmc_carver carver = {0};
    carve(&carver, op, loss);
    return carver.used;
}

static void pass_over_rows(const llmc_loss_run *run, const llmc_stored_logits *op, bool gathers,
                           bool differentiates) {
#pragma omp parallel for if (run->counted * op->vocabulary > LLMC_PARALLEL_ELEMENTS)
    for (int64_t slot = 0; slot < run->counted; slot++) {
        int64_t row = run->rows[slot];
        const void *values = llmc_element(op->logits, op->dtype, row * op->logits_stride);
        llmc_row_logits logits = {slot, 0, op->vocabulary, values, op->dtype};
        if (gathers) llmc_loss_gather(run, logits);
        if (!differentiates) continue;
        llmc_loss_gradient(run, logits,
                           llmc_element(op->dlogits, op->dtype, row * op->dlogits_stride));
    }
}

llmc_status llmc_cpu_cross_entropy(const llmc_context *context, const llmc_stored_logits *op,
                                   const llmc_loss *loss, llmc_error *error) {
    llmc_carver carver = {context->workspace, 0};
    llmc_loss_run run = carve(&carver, op, loss);
    LLMC_TRY(llmc_loss_begin(&run, context, error));
    // Without shards, a row is differentiated while it is still in the cache.
    bool gathers = !loss->reuse_saved;
    if (gathers && loss->shards) {
        pass_over_rows(&run, op, true, false);
        for (int64_t first = 0; first < run.counted; first += CHUNK_ROWS) {
            int64_t count = llmc_min(CHUNK_ROWS, run.counted - first);
            LLMC_TRY(llmc_loss_settle(&run, context, first, count, error));
        }
        gathers = false;
    }
    pass_over_rows(&run, op, gathers, op->dlogits);
    if (op->dlogits) {
        llmc_zero_ignored(&run, op->dlogits, op->dtype, op->vocabulary, op->dlogits_stride);
    }
    llmc_loss_end(&run);
    return LLMC_OK;
}
