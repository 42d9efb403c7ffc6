// Runs one loss case through the public functions.
#include "dev/tests/ops/loss.h"
#include "dev/tests/ops/ranks.h"
#include "llmc/base/error.h"

// One call, as every rank makes it.
typedef struct loss_call {
    const loss_case *c;
    bool outputs, gradients;
    size_t limit;
    size_t *workspace_bytes; // asks for the workspace instead of running
} loss_call;

static void *element_of(const op_tensor *tensor, int64_t row, int64_t column) {
    if (!tensor) return NULL;
    return llmc_element(tensor->data, tensor->dtype, row * tensor->layout.strides[0] + column);
}

static int64_t stride_of(const op_tensor *tensor, int64_t dense) {
    return !tensor || tensor->layout.strides[0] == dense ? 0 : tensor->layout.strides[0];
}

static llmc_upstream upstream_of(const loss_call *call, int output) {
    const op_tensor *upstream = call->gradients ? call->c->upstreams[output] : NULL;
    if (!upstream) return (llmc_upstream){0};
    // A reduced loss must not follow the stride.
    bool unused = output == LOSS && call->c->spec->reduction != LLMC_REDUCTION_NONE;
    return (llmc_upstream){upstream->data,
                           upstream->rows > 1 || unused ? upstream->layout.strides[0] : 0};
}

static llmc_loss make_loss(const loss_call *call, int rank) {
    const loss_case *c = call->c;
    const loss_spec *spec = c->spec;
    llmc_loss loss = {.size = sizeof loss,
                      .rows = spec->rows + spec->lead_rows,
                      .labels = op_data(c->labels),
                      .shift = spec->shift,
                      .sequence_length = spec->sequence_length,
                      .ignore_index = OWN_IGNORE_INDEX,
                      .has_ignore_index = spec->own_ignore_index,
                      .reduction = spec->reduction,
                      .denominator = spec->calls ? (float)c->counted : spec->denominator,
                      .label_smoothing = spec->label_smoothing,
                      .z_loss = spec->z_loss,
                      .softcap = spec->softcap,
                      .temperature = spec->temperature,
                      .class_weights = op_data(c->class_weights),
                      .loss_upstream = upstream_of(call, LOSS),
                      .log_probability_upstream = upstream_of(call, LOG_PROBABILITY),
                      .entropy_upstream = upstream_of(call, ENTROPY),
                      .log_sum_exp_upstream = upstream_of(call, LOG_SUM_EXP),
                      .saved = op_data(c->saved[rank]),
                      .reuse_saved = !call->outputs,
                      .token_weights = op_data(c->token_weights),
                      .token_scaling = spec->token_scaling};
    if (!call->outputs) return loss;
    op_tensor *const *outputs = c->outputs[rank];
    loss.loss = op_data(outputs[LOSS]);
    loss.log_probability = op_data(outputs[LOG_PROBABILITY]);
    loss.entropy = op_data(outputs[ENTROPY]);
    loss.log_sum_exp = op_data(outputs[LOG_SUM_EXP]);
    loss.predicted = op_data(outputs[PREDICTED]);
    loss.accuracy = op_data(outputs[ACCURACY]);
    return loss;
}

static llmc_status call_stored(const loss_call *call, const llmc_context *context, int rank,
                               const llmc_loss *loss, llmc_error *error) {
    const loss_case *c = call->c;
    int64_t first = c->bounds[rank], columns = c->bounds[rank + 1] - first;
    llmc_stored_logits logits = {.size = sizeof logits,
                                 .dtype = c->x->dtype,
                                 .vocabulary = columns,
                                 .logits = element_of(c->x, 0, first),
                                 .dlogits = call->gradients ? element_of(c->dx[0], 0, first) : NULL,
                                 .soft_labels = element_of(c->soft_labels, 0, first),
                                 .logits_stride = stride_of(c->x, columns),
                                 .dlogits_stride = stride_of(c->dx[0], columns),
                                 .soft_labels_stride = stride_of(c->soft_labels, columns),
                                 .probabilities = c->spec->probabilities};
    if (!call->workspace_bytes) return llmc_cross_entropy(context, &logits, loss, error);
    return llmc_cross_entropy_workspace(context->device, &logits, loss, call->workspace_bytes,
                                        error);
}

static llmc_linear_logits make_linear_logits(const loss_call *call, int rank, int64_t first_row) {
    const loss_case *c = call->c;
    const loss_spec *spec = c->spec;
    int64_t first = c->bounds[rank], width = spec->width;
    llmc_linear_logits logits = {.size = sizeof logits,
                                 .dtype = c->x->dtype,
                                 .mode = spec->mode,
                                 .vocabulary = c->bounds[rank + 1] - first + spec->lead_classes,
                                 .width = width,
                                 .x = element_of(c->x, first_row, 0),
                                 .weight = element_of(c->weight, first, 0),
                                 .bias = element_of(c->bias, 0, first),
                                 .x_stride = stride_of(c->x, width),
                                 .weight_stride = stride_of(c->weight, width),
                                 .filter_eps = spec->filter_eps,
                                 .workspace_limit = call->limit};
    if (spec->counted_rows_bound) {
        logits.counted_rows_bound = llmc_min(c->counted + c->counted % 3, spec->rows);
    }
    if (!call->gradients) return logits;
    logits.dx = element_of(c->dx[rank], first_row, 0);
    logits.dweight = element_of(c->dweight, first, 0);
    logits.dbias = element_of(c->dbias, first, 0);
    logits.dx_dtype = spec->narrow_dx ? logits.dtype : LLMC_F32;
    logits.dweight_dtype = spec->narrow_dweight ? logits.dtype : LLMC_F32;
    logits.dx_stride = stride_of(c->dx[rank], width);
    logits.dweight_stride = stride_of(c->dweight, width);
    logits.accumulate = spec->accumulate || first_row > 0;
    return logits;
}

// The public function fills in the call's defaults, so it runs with the FP8 entry in its slot.
static llmc_status call_in_fp8(const llmc_context *context, const llmc_linear_logits *logits,
                               const llmc_loss *loss, llmc_error *error) {
    const llmc_backend *own = context->device->backend;
    llmc_backend table = *own;
    if (own->fp8_linear_cross_entropy) table.linear_cross_entropy = own->fp8_linear_cross_entropy;
    context->device->backend = &table;
    llmc_status status = llmc_linear_cross_entropy(context, logits, loss, error);
    context->device->backend = own;
    return status;
}

static llmc_status call_linear(const loss_call *call, const llmc_context *context, int rank,
                               llmc_loss loss, llmc_error *error) {
    int64_t calls = llmc_max(call->c->spec->calls, 1);
    loss.rows /= calls;
    for (int64_t i = 0; i < calls; i++) {
        llmc_linear_logits logits = make_linear_logits(call, rank, i * loss.rows);
        if (call->workspace_bytes) {
            return llmc_linear_cross_entropy_workspace(context->device, &logits, &loss,
                                                       call->workspace_bytes, error);
        }
        LLMC_TRY((call->c->spec->fp8 ? call_in_fp8 : llmc_linear_cross_entropy)(context, &logits,
                                                                                &loss, error));
        loss.labels += loss.rows;
        if (loss.token_weights) loss.token_weights += loss.rows;
        if (loss.loss) loss.loss++;
    }
    return LLMC_OK;
}

static llmc_status call_rank(const void *user, const llmc_context *context,
                             llmc_vocabulary_shards shards, llmc_error *error) {
    const loss_call *call = user;
    llmc_loss loss = make_loss(call, shards.rank);
    shards.bounds = call->c->bounds;
    if (shards.ranks) loss.shards = &shards;
    if (call->c->spec->width) return call_linear(call, context, shards.rank, loss, error);
    return call_stored(call, context, shards.rank, &loss, error);
}

static int never_gather(void *user, const void *send, void *receive, size_t bytes, void *stream) {
    (void)user, (void)send, (void)receive, (void)bytes, (void)stream;
    return 1;
}

// The most that any rank needs.
static llmc_status find_workspace(op_suite *suite, loss_call call, size_t *most) {
    size_t bytes = *most = 0;
    call.workspace_bytes = &bytes;
    for (int rank = 0; rank < call.c->ranks; rank++) {
        llmc_vocabulary_shards shards = {sizeof shards, rank, call.c->spec->ranks,
                                         .all_gather = never_gather};
        LLMC_TRY(call_rank(&call, &suite->context, shards, &suite->error));
        if (bytes > *most) *most = bytes;
    }
    return LLMC_OK;
}

static void reserve_workspaces(op_suite *suite, loss_call *call) {
    const loss_spec *spec = call->c->spec;
    size_t bytes;
    llmc_status status = find_workspace(suite, *call, &bytes);
    while (status != LLMC_OK && call->limit && call->limit < 64 * LLMC_MIB) {
        call->limit *= 2;
        status = find_workspace(suite, *call, &bytes);
    }
    if (!op_succeeded(suite, status)) return;
    size_t limit =
        call->limit ? call->limit : (spec->mode == LLMC_HEAD_FUSED ? 1024 : 128) * LLMC_MIB;
    if (spec->width && spec->mode != LLMC_HEAD_FULL && bytes > limit) {
        op_fail(suite, "a workspace of %zu bytes, with a limit of %zu", bytes, limit);
    }
    op_reserve_workspaces(suite, bytes, call->c->ranks);
}

// A CPU refuses a bad label at once. A GPU computes the other rows, and reports it once, later.
static llmc_status call_with_bad_label(op_suite *suite, const loss_call *call) {
    llmc_status status =
        call_rank(call, &suite->context, (llmc_vocabulary_shards){0}, &suite->error);
    if (suite->device->info.kind == LLMC_DEVICE_CPU) {
        suite->now.stopped = true;
    } else {
        LLMC_TRY(status);
        status = llmc_synchronize(&suite->context, &suite->error);
    }
    op_text label = {{0}};
    op_append(&label, "%lld", (long long)call->c->spec->bad_label);
    if (status == LLMC_OK) op_fail(suite, "a label out of range was not reported");
    return status == LLMC_OK || strstr(suite->error.message, label.text) ? LLMC_OK : status;
}

static llmc_status launch(op_suite *suite, const loss_call *call) {
    const loss_spec *spec = call->c->spec;
    if (spec->bad_label) return call_with_bad_label(suite, call);
    if (!spec->ranks) {
        return call_rank(call, &suite->context, (llmc_vocabulary_shards){0}, &suite->error);
    }
    int gathers = 0;
    LLMC_TRY(op_call_ranks(suite, spec->ranks, call_rank, call, &gathers));
    if (gathers && !call->outputs) op_fail(suite, "%d all_gathers with reuse_saved", gathers);
    return LLMC_OK;
}

static void run_call(op_suite *suite, const char *step, loss_call call) {
    const loss_case *c = call.c;
    const op_tensor *written[OP_MAX_RANKS * (LOSS_OUTPUTS + 2) + 2] = {0};
    size_t count = 0;
    for (int rank = 0; rank < c->ranks; rank++) {
        for (int i = 0; call.outputs && i < LOSS_OUTPUTS; i++)
            written[count++] = c->outputs[rank][i];
        if (call.outputs) written[count++] = c->saved[rank];
        if (call.gradients) written[count++] = c->dx[rank];
    }
    if (call.gradients) written[count++] = c->dweight;
    if (call.gradients) written[count++] = c->dbias;
    call.limit = c->spec->limit;
    reserve_workspaces(suite, &call);
    suite->now.runs = 2 + c->spec->runs;
    for (int run = 0; op_prepare_run(suite, step, run); run++) {
        op_finish_run(suite, run, launch(suite, &call), written, count);
    }
}

// The limits of FP8 would also pass a call that fell back to bf16.
static void expect_fp8_was_used(op_suite *suite, loss_case c) {
    const double *in_fp8 = op_fetch(suite, c.dx[0]);
    loss_spec in_bf16 = *c.spec;
    in_bf16.fp8 = false;
    c.spec = &in_bf16;
    run_call(suite, "in bf16", (loss_call){&c, .outputs = true, .gradients = true});
    size_t bytes = (size_t)(in_bf16.rows * in_bf16.width) * sizeof *in_fp8;
    if (memcmp(in_fp8, op_fetch(suite, c.dx[0]), bytes) == 0) op_fail(suite, "FP8 was not used");
}

static void check_loss(op_suite *suite, const void *spec) {
    loss_case c = {.spec = spec};
    op_make_loss_tensors(suite, &c);
    run_call(suite, "call", (loss_call){&c, .outputs = true, .gradients = !c.spec->saved});
    if (c.spec->saved) run_call(suite, "reuse_saved", (loss_call){&c, .gradients = true});
    suite->now.step = "result";
    op_expect_loss(suite, &c);
    if (c.spec->fp8 && c.counted && suite->backend->fp8_linear_cross_entropy)
        expect_fp8_was_used(suite, c);
}

void op_add_loss(op_suite *suite, op_tier tier, llmc_dtype dtype, loss_spec spec) {
    op_text name = op_name_loss(&spec);
    op_case(suite, tier, dtype, check_loss, &spec, &name);
}
