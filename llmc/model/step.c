// A training step, and scoring, which is its first half.
#include "llmc/base/random.h"
#include "llmc/model/model.h"

enum { FEWEST_FP8_ROWS = 64 };

static double *total_at(const llmc_model *model, int total) {
    return (double *)model->totals + total;
}

llmc_status llmc_model_evaluate(llmc_model *model, const llmc_batch *batch, llmc_score *score,
                                float *token_losses, llmc_error *error) {
    LLMC_TRY(LLMC_CHECK_SIZE(score, error));
    LLMC_TRY(llmc_model_take_batch(model, batch, error));
    LLMC_TRY(llmc_transformer_forward(model, error));
    LLMC_TRY(llmc_head_score(model, error));

    llmc_score own = {.size = sizeof own, .counted_tokens = model->pass.counted};
    llmc_sum sum = {model->pass.rows, model->losses, .out = total_at(model, LLMC_TOTAL_EVALUATED)};
    LLMC_TRY(model->backend->sum(&model->layers, &sum, error));
    LLMC_TRY(
        model->backend->download(&model->layers, &own.loss_sum, sum.out, sizeof(double), error));
    if (score) *score = own;
    if (!token_losses) return LLMC_OK;
    return llmc_model_download(model, model->losses, LLMC_F32, sum.count, token_losses, error);
}

static llmc_status count_over_ranks(llmc_model *model, int64_t *targets, llmc_error *error) {
    double counted = (double)model->pass.counted;
    LLMC_TRY(llmc_group_sum(model->group, &counted, 1, error));
    *targets = (int64_t)counted;
    return LLMC_OK;
}

llmc_status llmc_model_forward(llmc_model *model, const llmc_batch *batch, int64_t step_tokens,
                               llmc_error *error) {
    LLMC_TRY(llmc_model_take_batch(model, batch, error));
    LLMC_REQUIRE(model->gradients, error, "this model was made for inference only");
    LLMC_REQUIRE(step_tokens == 0 || step_tokens >= model->pass.counted, error,
                 "step_tokens is %lld, but this batch alone counts %lld", (long long)step_tokens,
                 (long long)model->pass.counted);
    LLMC_REQUIRE(!model->reduced, error,
                 "this step's gradients are summed over the ranks already: end it first");
    if (model->group && step_tokens == 0) LLMC_TRY(count_over_ranks(model, &step_tokens, error));
    model->pass.fp8 =
        model->options.precision == LLMC_PRECISION_FP8 && model->pass.rows >= FEWEST_FP8_ROWS;
    LLMC_TRY(llmc_transformer_forward(model, error));
    LLMC_TRY(llmc_head_train(model, step_tokens, error));
    llmc_sum loss = {1, model->losses, .accumulate = model->micro_batches > 0,
                     .out = total_at(model, LLMC_TOTAL_LOSS)};
    LLMC_TRY(model->backend->sum(&model->layers, &loss, error));
    model->awaits_backward = true;
    return LLMC_OK;
}

llmc_status llmc_model_backward(llmc_model *model, llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    LLMC_REQUIRE(model->awaits_backward, error, "call llmc_model_forward first");
    model->awaits_backward = false;
    LLMC_TRY(llmc_transformer_backward(model, error));
    model->micro_batches++;
    model->summarized = false;
    return LLMC_OK;
}

llmc_status llmc_model_accumulate(llmc_model *model, const llmc_batch *batch, int64_t step_tokens,
                                  llmc_error *error) {
    LLMC_TRY(llmc_model_forward(model, batch, step_tokens, error));
    return llmc_model_backward(model, error);
}

static llmc_status total_alone(llmc_model *model, double totals[LLMC_STEP_TOTALS],
                               llmc_error *error) {
    llmc_sum squares = {model->layout.elements, model->gradients, .squares = true,
                        .out = total_at(model, LLMC_TOTAL_SQUARED_GRADIENT)};
    LLMC_TRY(model->backend->sum(&model->layers, &squares, error));
    return model->backend->download(&model->layers, totals, model->totals,
                                    LLMC_TOTAL_SQUARED_PIECES * sizeof *totals, error);
}

llmc_status llmc_model_summarize_step(llmc_model *model, llmc_step_summary *summary,
                                      llmc_error *error) {
    LLMC_TRY(llmc_check_between_passes(model, error));
    LLMC_TRY(LLMC_CHECK_SIZE(summary, error));
    LLMC_REQUIRE(model->micro_batches > 0, error,
                 "no step is under way: call llmc_model_accumulate first");
    if (!model->summarized) {
        double totals[LLMC_STEP_TOTALS];
        LLMC_TRY((model->group ? llmc_total_over_ranks : total_alone)(model, totals, error));
        model->summary = (llmc_step_summary){sizeof model->summary, totals[LLMC_TOTAL_LOSS],
                                             sqrt(totals[LLMC_TOTAL_SQUARED_GRADIENT])};
        model->summarized = true;
    }
    if (summary) *summary = model->summary;
    return LLMC_OK;
}

static llmc_status complete_update(llmc_update *update, llmc_error *error) {
    if (!update->has_betas) {
        update->beta1 = 0.9f;
        update->beta2 = 0.95f;
    }
    if (update->epsilon == 0) update->epsilon = 1e-8f;
    LLMC_REQUIRE(update->step >= 1, error, "update->step is %lld; steps count from 1",
                 (long long)update->step);
    LLMC_REQUIRE(update->beta1 >= 0 && update->beta1 < 1 && update->beta2 >= 0 && update->beta2 < 1,
                 error, "the betas are %g and %g; each must be in [0, 1)", update->beta1,
                 update->beta2);
    const struct {
        const char *name;
        float value;
    } amounts[] = {{"learning_rate", update->learning_rate},
                   {"weight_decay", update->weight_decay},
                   {"epsilon", update->epsilon},
                   {"gradient_clip", update->gradient_clip}};
    for (size_t i = 0; i < LLMC_COUNT(amounts); i++) {
        LLMC_REQUIRE(amounts[i].value >= 0 && isfinite(amounts[i].value), error,
                     "update->%s is %g; it must be finite and at least 0", amounts[i].name,
                     amounts[i].value);
    }
    return LLMC_OK;
}

static llmc_status adamw(llmc_model *model, const llmc_update *update, const llmc_segment *segment,
                         llmc_error *error) {
    int64_t first = llmc_piece_first(segment, model->rank), state = segment->state_first;
    double norm = model->summary.gradient_norm, clip = update->gradient_clip;
    llmc_adamw op = {
        .dtype = model->dtype,
        .count = segment->piece,
        .weights = llmc_element(model->weights, model->dtype, first),
        .master = model->master ? (float *)model->master + state : NULL,
        .gradients = (float *)model->gradients + first,
        .first_moment = (float *)model->first_moment + state,
        .second_moment = (float *)model->second_moment + state,
        .learning_rate = update->learning_rate,
        .beta1 = update->beta1,
        .beta2 = update->beta2,
        .correction1 = (float)(1 - pow(update->beta1, (double)update->step)),
        .correction2 = (float)(1 - pow(update->beta2, (double)update->step)),
        .epsilon = update->epsilon,
        .weight_decay = segment->decays ? update->weight_decay : 0,
        .gradient_scale = clip > 0 && norm > clip ? (float)(clip / norm) : 1,
        .rounding_key =
            llmc_random(llmc_random(update->seed, LLMC_KEY_ROUNDING), (uint64_t)update->step),
        .first_index = first,
    };
    return model->backend->adamw(&model->layers, &op, error);
}

llmc_status llmc_model_update(llmc_model *model, const llmc_update *update, llmc_error *error) {
    llmc_update own;
    LLMC_TRY(LLMC_IMPORT(&own, update, error));
    LLMC_TRY(complete_update(&own, error));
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
    for (int64_t i = 0; i < model->segment_count; i++) {
        if (model->segments[i].piece == 0) continue;
        LLMC_TRY(adamw(model, &own, &model->segments[i], error));
        LLMC_TRY(llmc_start_spreading(model, &model->segments[i], error));
    }
    return model->group ? llmc_group_join(model->group, model->layers.stream, error) : LLMC_OK;
}

void llmc_model_discard_step(llmc_model *model) {
    if (!model) return;
    model->micro_batches = 0;
    model->awaits_backward = model->summarized = model->reduced = false;
}
