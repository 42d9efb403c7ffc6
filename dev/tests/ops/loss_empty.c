// Losses over no rows, which are 0 with zero gradients, and over no classes, which are refused.
#include "dev/tests/ops/loss.h"

enum { CLASSES = 300, WIDTH = 64 };

typedef struct empty_call {
    bool linear;
    llmc_linear_logits projected;
    llmc_stored_logits stored;
    llmc_loss loss;
} empty_call;

static llmc_status find_workspace(op_suite *suite, const empty_call *call, size_t *bytes) {
    llmc_device *device = suite->device;
    llmc_error *error = &suite->error;
    if (!call->linear)
        return llmc_cross_entropy_workspace(device, &call->stored, &call->loss, bytes, error);
    return llmc_linear_cross_entropy_workspace(device, &call->projected, &call->loss, bytes, error);
}

static llmc_status launch(op_suite *suite, const empty_call *call) {
    if (!call->linear)
        return llmc_cross_entropy(&suite->context, &call->stored, &call->loss, &suite->error);
    return llmc_linear_cross_entropy(&suite->context, &call->projected, &call->loss, &suite->error);
}

static void check_empty(op_suite *suite, const void *untyped) {
    const loss_spec *spec = untyped;
    llmc_dtype dtype = suite->now.dtype;
    op_tensor *loss = op_output(suite, "loss", LLMC_F32, 1, 1);
    op_tensor *weight = op_input(suite, "weight", dtype, CLASSES, WIDTH, 1);
    op_tensor *dweight =
        spec->width
            ? op_output(suite, "dweight", spec->narrow_dweight ? dtype : LLMC_F32, CLASSES, WIDTH)
            : NULL;
    empty_call call = {.linear = spec->width > 0,
                       .projected = {sizeof call.projected, dtype, spec->mode, CLASSES, WIDTH,
                                     .weight = weight->data, .dweight = op_data(dweight),
                                     .dweight_dtype = dweight ? dweight->dtype : dtype},
                       .stored = {sizeof call.stored, dtype, .vocabulary = CLASSES},
                       .loss = {sizeof call.loss, .loss = loss->data}};
    size_t bytes = 0;
    op_succeeded(suite, find_workspace(suite, &call, &bytes));
    op_reserve_workspaces(suite, bytes, 1);
    OP_RUN(suite, "no rows", launch(suite, &call), loss, dweight);
    const double *zeros = op_doubles(suite, (int64_t)CLASSES * WIDTH);
    op_expect(suite, loss, zeros, (op_limits){0});
    op_expect(suite, dweight, zeros, (op_limits){0});

    suite->now.step = "no classes";
    call.projected.vocabulary = call.stored.vocabulary = 0;
    if (launch(suite, &call) != LLMC_ERROR_ARGUMENT ||
        !strstr(suite->error.message, "vocabulary")) {
        op_fail(suite, "not refused by name");
    }
}

void op_add_empty_losses(op_suite *suite, llmc_dtype dtype, bool linear) {
    for (llmc_head_mode mode = LLMC_HEAD_FUSED; mode <= (linear ? LLMC_HEAD_FULL : 0); mode++) {
        loss_spec spec = {
            .width = linear ? WIDTH : 0, .mode = mode, .narrow_dweight = mode == LLMC_HEAD_LEAN};
        op_text text = {"empty"};
        op_number(&text, "mode", mode);
        op_case(suite, OP_USUAL, dtype, check_empty, &spec, &text);
    }
}
