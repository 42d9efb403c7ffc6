// The entry points of cross-entropy from stored logits.
#include "llmc/api/loss.h"

typedef struct stored_call {
    llmc_stored_logits logits;
    llmc_imported_loss imported;
    size_t workspace_bytes;
} stored_call;

static llmc_status check_probabilities(const llmc_loss *loss, llmc_error *error) {
    const char *clash = loss->softcap != 0                  ? "softcap"
                        : loss->temperature != 1            ? "temperature"
                        : loss->z_loss != 0                 ? "z_loss"
                        : loss->entropy                     ? "entropy"
                        : loss->entropy_upstream.values     ? "entropy_upstream"
                        : loss->log_sum_exp                 ? "log_sum_exp"
                        : loss->log_sum_exp_upstream.values ? "log_sum_exp_upstream"
                                                            : NULL;
    LLMC_REQUIRE(!clash, error, "logits->probabilities excludes loss->%s", clash);
    return LLMC_OK;
}

static llmc_status complete_strides(llmc_stored_logits *op, int64_t rows, llmc_error *error) {
    LLMC_TRY(llmc_complete_stride(&op->logits_stride, rows, op->vocabulary, "logits->logits_stride",
                                  error));
    LLMC_TRY(llmc_complete_stride(&op->dlogits_stride, rows, op->vocabulary,
                                  "logits->dlogits_stride", error));
    return llmc_complete_stride(&op->soft_labels_stride, rows, op->vocabulary,
                                "logits->soft_labels_stride", error);
}

static llmc_status import_call(stored_call *call, const llmc_device *device,
                               const llmc_stored_logits *logits, const llmc_loss *loss,
                               llmc_error *error) {
    llmc_stored_logits *op = &call->logits;
    const llmc_loss *ours = &call->imported.loss;
    LLMC_REQUIRE(logits, error, "logits is NULL");
    LLMC_TRY(LLMC_IMPORT(op, logits, error));
    LLMC_TRY(llmc_check_dtype(op->dtype, "logits->dtype", error));
    LLMC_TRY(llmc_import_loss(&call->imported, loss, op->vocabulary, op->soft_labels, error));
    LLMC_TRY(complete_strides(op, ours->rows, error));
    if (op->probabilities) LLMC_TRY(check_probabilities(ours, error));
    call->workspace_bytes = llmc_sizing_for(&device->info)->cross_entropy(&device->info, op, ours);
    return LLMC_OK;
}

llmc_status llmc_cross_entropy_workspace(llmc_device *device, const llmc_stored_logits *logits,
                                         const llmc_loss *loss, size_t *bytes, llmc_error *error) {
    stored_call call;
    LLMC_TRY(llmc_check_sizing_call(device, bytes, error));
    LLMC_TRY(import_call(&call, device, logits, loss, error));
    *bytes = call.workspace_bytes;
    return LLMC_OK;
}

llmc_status llmc_cross_entropy(const llmc_context *context, const llmc_stored_logits *logits,
                               const llmc_loss *loss, llmc_error *error) {
    llmc_context where;
    stored_call call;
    LLMC_TRY(llmc_import_context(&where, context, error));
    LLMC_TRY(import_call(&call, where.device, logits, loss, error));
    const llmc_stored_logits *op = &call.logits;
    int64_t rows = call.imported.loss.rows;
    const llmc_pointer pointers[] = {
        {"logits->logits", op->logits, llmc_dtype_bytes(op->dtype), rows > 0},
        {"logits->dlogits", op->dlogits, llmc_dtype_bytes(op->dtype), false},
        {"logits->soft_labels", op->soft_labels, sizeof(float), false},
    };
    LLMC_TRY(llmc_check_pointers(pointers, LLMC_COUNT(pointers), error));
    LLMC_REQUIRE(op->dlogits != op->logits || op->dlogits_stride == op->logits_stride || rows <= 1,
                 error, "in place, logits->dlogits_stride must equal logits_stride");
    LLMC_TRY(llmc_check_loss_pointers(&call.imported, error));
    LLMC_TRY(llmc_check_workspace(&where, call.workspace_bytes, error));
    return where.device->backend->cross_entropy(&where, op, &call.imported.loss, error);
}
