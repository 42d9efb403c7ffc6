// The entry points of the scaled masked softmax.
#include <inttypes.h>

#include "llmc/api/checks.h"

static llmc_status import_softmax(llmc_softmax *op, const llmc_softmax *softmax,
                                  llmc_error *error) {
    LLMC_REQUIRE(softmax, error, "softmax is NULL");
    LLMC_TRY(LLMC_IMPORT(op, softmax, error));
    LLMC_TRY(llmc_check_dtype(op->dtype, "softmax->dtype", error));
    const int64_t shape[] = {op->batch, op->heads, op->queries, op->keys};
    const char *const names[] = {"batch", "heads", "queries", "keys"};
    for (size_t i = 0; i < LLMC_COUNT(shape); i++) {
        LLMC_REQUIRE(shape[i] >= 0, error, "softmax->%s is %" PRId64 ": it must not be negative",
                     names[i], shape[i]);
    }
    LLMC_TRY(llmc_check_volume(shape, LLMC_COUNT(shape), "softmax->batch * heads * queries * keys",
                               error));
    LLMC_REQUIRE(isfinite(op->scale), error, "softmax->scale is %g: it must be finite", op->scale);
    if (op->scale == 0) op->scale = 1;
    if (!op->mask) return LLMC_OK;
    const llmc_axis axes[] = {{op->batch, op->mask_batch_stride},
                              {op->heads, op->mask_head_stride},
                              {op->queries, op->mask_query_stride}};
    return llmc_check_axes(axes, LLMC_COUNT(axes), "softmax->mask", error);
}

static llmc_status run_softmax(const llmc_context *context, const llmc_softmax *softmax,
                               bool backward, llmc_error *error) {
    llmc_context where;
    llmc_softmax op;
    LLMC_TRY(llmc_import_context(&where, context, error));
    LLMC_TRY(import_softmax(&op, softmax, error));
    if (op.batch * op.heads * op.queries == 0) return LLMC_OK;
    if (op.keys == 0) {
        LLMC_REQUIRE(!op.offset_probabilities && !op.doffset, error,
                     "softmax->keys is 0: offset_probabilities and doffset need at least 1");
        return LLMC_OK;
    }
    size_t element = llmc_dtype_bytes(op.dtype);
    const llmc_pointer pointers[] = {
        {"softmax->scores", op.scores, element, !backward},
        {"softmax->probabilities", op.probabilities, element, true},
        {"softmax->dprobabilities", op.dprobabilities, element, backward},
        {"softmax->dscores", op.dscores, element, backward},
        {"softmax->offset", op.offset, sizeof(float), !backward && op.offset_probabilities},
        {"softmax->offset_probabilities", op.offset_probabilities, sizeof(float),
         backward && op.doffset},
        {"softmax->doffset", op.doffset, sizeof(float), false},
    };
    LLMC_TRY(llmc_check_pointers(pointers, LLMC_COUNT(pointers), error));
    const llmc_backend *backend = where.device->backend;
    return (backward ? backend->softmax_backward : backend->softmax_forward)(&where, &op, error);
}

llmc_status llmc_softmax_forward(const llmc_context *context, const llmc_softmax *softmax,
                                 llmc_error *error) {
    return run_softmax(context, softmax, false, error);
}

llmc_status llmc_softmax_backward(const llmc_context *context, const llmc_softmax *softmax,
                                  llmc_error *error) {
    return run_softmax(context, softmax, true, error);
}
