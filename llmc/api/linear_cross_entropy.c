// The entry points of cross-entropy fused with the head's matmul.
#include <inttypes.h>

#include "llmc/api/loss.h"

typedef struct linear_call {
    llmc_linear_logits logits;
    llmc_imported_loss imported;
    size_t workspace_bytes;
} linear_call;

static llmc_status check_gradient_dtype(llmc_dtype gradient, llmc_dtype inputs, const char *name,
                                        llmc_error *error) {
    LLMC_TRY(llmc_check_dtype(gradient, name, error));
    LLMC_REQUIRE(gradient == LLMC_F32 || gradient == inputs, error,
                 "%s is %s: it must be fp32 or the inputs' %s", name, llmc_dtype_name(gradient),
                 llmc_dtype_name(inputs));
    return LLMC_OK;
}

static llmc_status complete_dtypes(llmc_linear_logits *op, llmc_error *error) {
    if (!op->dx) op->dx_dtype = LLMC_F32;
    if (!op->dweight) op->dweight_dtype = LLMC_F32;
    LLMC_TRY(llmc_check_dtype(op->dtype, "logits->dtype", error));
    LLMC_TRY(check_gradient_dtype(op->dx_dtype, op->dtype, "logits->dx_dtype", error));
    LLMC_TRY(check_gradient_dtype(op->dweight_dtype, op->dtype, "logits->dweight_dtype", error));
    LLMC_REQUIRE(!op->accumulate || op->dweight_dtype == LLMC_F32, error,
                 "logits->accumulate needs a dweight_dtype of fp32, not %s",
                 llmc_dtype_name(op->dweight_dtype));
    return LLMC_OK;
}

static llmc_status complete_strides(llmc_linear_logits *op, int64_t rows, llmc_error *error) {
    LLMC_TRY(llmc_check_count(op->width, 1, "logits->width", error));
    LLMC_TRY(llmc_complete_stride(&op->x_stride, rows, op->width, "logits->x_stride", error));
    LLMC_TRY(llmc_complete_stride(&op->dx_stride, rows, op->width, "logits->dx_stride", error));
    LLMC_TRY(llmc_complete_stride(&op->weight_stride, op->vocabulary, op->width,
                                  "logits->weight_stride", error));
    return llmc_complete_stride(&op->dweight_stride, op->vocabulary, op->width,
                                "logits->dweight_stride", error);
}

static llmc_status complete_options(llmc_linear_logits *op, llmc_error *error) {
    LLMC_REQUIRE((unsigned)op->mode <= LLMC_HEAD_FULL, error,
                 "logits->mode is %d: use LLMC_HEAD_FUSED, _LEAN or _FULL", (int)op->mode);
    LLMC_TRY(llmc_check_amount(op->filter_eps, "logits->filter_eps", error));
    LLMC_REQUIRE(op->counted_rows_bound >= 0, error,
                 "logits->counted_rows_bound is %" PRId64 ": it must not be negative",
                 op->counted_rows_bound);
    bool gradients = op->dx || op->dweight || op->dbias;
    op->workspace_limit = llmc_head_workspace_limit(op->workspace_limit, op->mode, gradients);
    return LLMC_OK;
}

static llmc_status import_call(linear_call *call, const llmc_device *device,
                               const llmc_linear_logits *logits, const llmc_loss *loss,
                               llmc_error *error) {
    llmc_linear_logits *op = &call->logits;
    const llmc_loss *ours = &call->imported.loss;
    LLMC_REQUIRE(logits, error, "logits is NULL");
    LLMC_TRY(LLMC_IMPORT(op, logits, error));
    LLMC_TRY(llmc_import_loss(&call->imported, loss, op->vocabulary, false, error));
    LLMC_TRY(complete_dtypes(op, error));
    LLMC_TRY(complete_strides(op, ours->rows, error));
    LLMC_TRY(complete_options(op, error));
    call->workspace_bytes =
        llmc_sizing_for(&device->info)->linear_cross_entropy(&device->info, op, ours);
    LLMC_REQUIRE(op->mode == LLMC_HEAD_FULL || call->workspace_bytes <= op->workspace_limit, error,
                 "logits->workspace_limit is %zu bytes, but the smallest tiles need %zu",
                 op->workspace_limit, call->workspace_bytes);
    return LLMC_OK;
}

llmc_status llmc_linear_cross_entropy_workspace(llmc_device *device,
                                                const llmc_linear_logits *logits,
                                                const llmc_loss *loss, size_t *bytes,
                                                llmc_error *error) {
    linear_call call;
    LLMC_TRY(llmc_check_sizing_call(device, bytes, error));
    LLMC_TRY(import_call(&call, device, logits, loss, error));
    *bytes = call.workspace_bytes;
    return LLMC_OK;
}

llmc_status llmc_linear_cross_entropy(const llmc_context *context, const llmc_linear_logits *logits,
                                      const llmc_loss *loss, llmc_error *error) {
    llmc_context where;
    linear_call call;
    LLMC_TRY(llmc_import_context(&where, context, error));
    LLMC_TRY(import_call(&call, where.device, logits, loss, error));
    const llmc_linear_logits *op = &call.logits;
    size_t element = llmc_dtype_bytes(op->dtype);
    const llmc_pointer pointers[] = {
        {"logits->x", op->x, element, call.imported.loss.rows > 0},
        {"logits->weight", op->weight, element, true},
        {"logits->bias", op->bias, element, false},
        {"logits->dx", op->dx, llmc_dtype_bytes(op->dx_dtype), false},
        {"logits->dweight", op->dweight, llmc_dtype_bytes(op->dweight_dtype), false},
        {"logits->dbias", op->dbias, sizeof(float), false},
    };
    LLMC_TRY(llmc_check_pointers(pointers, LLMC_COUNT(pointers), error));
    LLMC_TRY(llmc_check_loss_pointers(&call.imported, error));
    LLMC_TRY(llmc_check_workspace(&where, call.workspace_bytes, error));
    return where.device->backend->linear_cross_entropy(&where, op, &call.imported.loss, error);
}

llmc_status llmc_scale_gradient(const llmc_context *context, const llmc_scaling *scaling,
                                llmc_error *error) {
    llmc_context where;
    LLMC_TRY(llmc_import_context(&where, context, error));
    LLMC_REQUIRE(scaling, error, "scaling is NULL");
    LLMC_TRY(LLMC_CHECK_SIZE(scaling, error));
    llmc_convert op = {.count = scaling->count,
                       .from_dtype = scaling->gradient_dtype,
                       .to_dtype = scaling->out_dtype,
                       .from = scaling->gradient,
                       .to = scaling->out,
                       .factor = scaling->upstream};
    LLMC_TRY(llmc_check_dtype(op.from_dtype, "scaling->gradient_dtype", error));
    LLMC_TRY(llmc_check_dtype(op.to_dtype, "scaling->out_dtype", error));
    LLMC_REQUIRE(op.count >= 0, error, "scaling->count is %" PRId64 ": it must not be negative",
                 op.count);
    if (op.count == 0) return LLMC_OK;
    const llmc_pointer pointers[] = {
        {"scaling->gradient", op.from, llmc_dtype_bytes(op.from_dtype), true},
        {"scaling->upstream", op.factor, sizeof(float), true},
        {"scaling->out", op.to, llmc_dtype_bytes(op.to_dtype), true},
    };
    LLMC_TRY(llmc_check_pointers(pointers, LLMC_COUNT(pointers), error));
    LLMC_REQUIRE(op.to != op.from || op.to_dtype == op.from_dtype, error,
                 "scaling->out is the gradient itself, so out_dtype must be gradient_dtype");
    return where.device->backend->convert(&where, &op, error);
}
