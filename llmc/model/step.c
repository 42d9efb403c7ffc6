// A training step: forward and backward for each micro-batch, then the gradient's norm and the
// update.
#include "llmc/model/internal.h"

enum { MIN_FP8_ROWS = 64 }; // a smaller micro-batch runs in bf16

static llmc_status count_over_ranks(llmc_model *model, int64_t *targets, llmc_error *error) {
    double counted = (double)model->pass.counted;
    LLMC_TRY(llmc_group_sum(model->group, &counted, 1, error));
    *targets = (int64_t)counted;
    return LLMC_OK;
}

llmc_status llmc_model_forward(llmc_model *model, const llmc_batch *batch, int64_t step_tokens,
                               llmc_error *error) {
    LLMC_TRY(llmc_take_batch(model, batch, error));
    LLMC_REQUIRE(model->gradients, error, "this model was made for inference only");
    LLMC_REQUIRE(model->has_weights, error,
                 "this model has no weights yet: call llmc_model_load or llmc_model_randomize");
    LLMC_REQUIRE(step_tokens == 0 || step_tokens >= model->pass.counted, error,
                 "step_tokens is %lld, but this batch alone counts %lld", (long long)step_tokens,
                 (long long)model->pass.counted);
    LLMC_REQUIRE(!model->reduced, error,
                 "this step's gradients are summed over the ranks already: end it first");
    if (model->group && step_tokens == 0) LLMC_TRY(count_over_ranks(model, &step_tokens, error));
    model->pass.fp8 =
        model->options.precision == LLMC_PRECISION_FP8 && model->pass.rows >= MIN_FP8_ROWS;

    LLMC_TRY(llmc_run_pass(model, LLMC_FORWARD, error));  // (B, T) -> (B, T, C)
    LLMC_TRY(llmc_head_train(model, step_tokens, error)); // (B, T, C) -> the loss, and its gradient
    llmc_totals *totals = model->totals;
    llmc_sum loss = {.count = model->pass.loss_terms,
                     .values = model->losses,
                     .accumulate = model->micro_batches > 0,
                     .out = &totals->loss};
    LLMC_TRY(model->backend->sum(&model->context, &loss, error));
    model->awaits_backward = true;
    return LLMC_OK;
}

llmc_status llmc_model_backward(llmc_model *model, llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    LLMC_REQUIRE(model->awaits_backward, error, "call llmc_model_forward first");
    model->awaits_backward = false;
    LLMC_TRY(llmc_run_pass(model, LLMC_BACKWARD, error));
    model->micro_batches++;
    model->summarized = false;
    return LLMC_OK;
}

llmc_status llmc_model_accumulate(llmc_model *model, const llmc_batch *batch, int64_t step_tokens,
                                  llmc_error *error) {
    LLMC_TRY(llmc_model_forward(model, batch, step_tokens, error));
    return llmc_model_backward(model, error);
}

static llmc_status summarize_one_process(llmc_model *model, llmc_error *error) {
    llmc_totals *totals = model->totals, host;
    llmc_sum squares = {.count = model->gradient_elements,
                        .values = model->gradients,
                        .squares = true,
                        .out = &totals->squares};
    LLMC_TRY(model->backend->sum(&model->context, &squares, error));
    LLMC_TRY(model->backend->download(&model->context, &host, totals, sizeof host, error));
    model->summary.loss = host.loss;
    model->summary.gradient_norm = sqrt(host.squares);
    return LLMC_OK;
}

llmc_status llmc_model_summarize_step(llmc_model *model, llmc_step_summary *summary,
                                      llmc_error *error) {
    LLMC_TRY(llmc_check_between_passes(model, error));
    LLMC_TRY(LLMC_CHECK_SIZE(summary, error));
    LLMC_REQUIRE(model->micro_batches > 0, error,
                 "no step is under way: call llmc_model_accumulate, or its two halves, first");
    if (!model->summarized) {
        LLMC_TRY(model->group ? llmc_summarize_ranks(model, error)
                              : summarize_one_process(model, error));
        model->summary.size = sizeof model->summary;
        model->summarized = true;
    }
    if (summary) *summary = model->summary;
    return LLMC_OK;
}

llmc_status llmc_model_update(llmc_model *model, const llmc_update *update, llmc_error *error) {
    llmc_update own;
    LLMC_TRY(LLMC_IMPORT(&own, update, error));
    LLMC_TRY(llmc_complete_update(&own, error));
    LLMC_TRY(llmc_model_summarize_step(model, NULL, error));
    llmc_model_discard_step(model);

    // Unclipped, a gradient whose square overflows fp32 would leave an infinite second moment.
    double loss = model->summary.loss, norm = model->summary.gradient_norm;
    double applied = own.gradient_clip > 0 ? fmin(norm, own.gradient_clip) : norm;
    if (!isfinite(loss) || !isfinite(norm) || !isfinite((float)(applied * applied))) {
        return LLMC_FAIL(error, LLMC_ERROR_NUMERIC,
                         "the loss is %g and the gradient's norm %g: no update was made", loss,
                         norm);
    }
    model->cached_tokens = 0;
    LLMC_TRY(llmc_optimizer_step(&model->update_context, &own, norm, model->dtype, model->updated,
                                 model->parameter_count, error));
    return model->group ? llmc_all_gather_weights(model, error) : LLMC_OK;
}

void llmc_model_discard_step(llmc_model *model) {
    if (!model) return;
    model->micro_batches = 0;
    model->awaits_backward = model->summarized = model->reduced = false;
}
