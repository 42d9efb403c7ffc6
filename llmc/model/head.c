// The language-model head: the fused loss for training and scoring, and plain logits for decoding.
#include "llmc/model/model.h"

static const void *final_norm_of(const llmc_model *model) {
    return model->blocks[model->config.layers].attention_norm;
}

static llmc_head_call scoring_call(const llmc_model *model) {
    return (llmc_head_call){
        .logits = {.size = sizeof(llmc_linear_logits),
                   .dtype = model->dtype,
                   .mode = model->options.head,
                   .vocabulary = llmc_held_classes(model),
                   .width = model->config.width,
                   .x = final_norm_of(model),
                   .weight = llmc_weight(model, llmc_head_role(model), 0),
                   .workspace_limit = model->options.head_workspace_limit,
                   .counted_rows_bound = llmc_max(1, model->pass.counted)},
        .loss = {.size = sizeof(llmc_loss),
                 .rows = model->pass.rows,
                 .labels = model->labels,
                 .reduction = LLMC_REDUCTION_NONE,
                 .softcap = model->options.softcap,
                 .shards = model->bounds ? &model->shards : NULL,
                 .loss = model->losses},
    };
}

static llmc_head_call training_call(const llmc_model *model, int64_t step_tokens) {
    llmc_head_call call = scoring_call(model);
    call.logits.dx = model->bounds ? model->dx_share : model->dresidual;
    call.logits.dx_dtype = model->bounds ? LLMC_F32 : model->dtype;
    call.logits.dweight = llmc_gradient(model, llmc_head_role(model), 0);
    call.logits.accumulate = model->micro_batches > 0;
    call.loss.reduction = LLMC_REDUCTION_MEAN;
    call.loss.denominator = (float)step_tokens;
    call.loss.label_smoothing = model->options.label_smoothing;
    call.loss.z_loss = model->options.z_loss;
    return call;
}

static llmc_status workspace_of(llmc_device *device, const llmc_head_call *call, size_t *bytes,
                                llmc_error *error) {
    return llmc_linear_cross_entropy_workspace(device, &call->logits, &call->loss, bytes, error);
}

llmc_status llmc_head_workspace(const llmc_model *model, llmc_device *device, size_t *bytes,
                                llmc_error *error) {
    // Nothing is allocated yet, and sizing looks only at which pointers are set and aligned.
    static const _Alignas(LLMC_ALIGNMENT) char placeholder;
    void *any = (void *)&placeholder;
    llmc_head_call calls[] = {scoring_call(model), training_call(model, 0)};
    calls[1].logits.dx = calls[1].logits.dweight = any;

    *bytes = 0;
    for (int i = 0; i < (model->options.inference_only ? 1 : 2); i++) {
        calls[i].logits.x = calls[i].logits.weight = calls[i].loss.labels = any;
        calls[i].loss.loss = any;
        size_t needed;
        LLMC_TRY(workspace_of(device, &calls[i], &needed, error));
        if (needed > *bytes) *bytes = needed;
    }
    return LLMC_OK;
}

llmc_status llmc_head_run(llmc_model *model, llmc_head_call call, llmc_error *error) {
    // Fewer rows than planned can split into fewer, larger chunks.
    size_t needed;
    LLMC_TRY(workspace_of(model->head.device, &call, &needed, error));
    if (needed > model->head.workspace_bytes) {
        call.logits.workspace_limit = model->head.workspace_bytes;
    }
    return llmc_linear_cross_entropy(&model->head, &call.logits, &call.loss, error);
}

static llmc_status run(llmc_model *model, llmc_head_call call, llmc_error *error) {
    return (model->bounds ? llmc_split_head : llmc_head_run)(model, call, error);
}

llmc_status llmc_head_train(llmc_model *model, int64_t step_tokens, llmc_error *error) {
    return run(model, training_call(model, step_tokens), error);
}

llmc_status llmc_head_score(llmc_model *model, llmc_error *error) {
    return run(model, scoring_call(model), error);
}

llmc_status llmc_head_logits(llmc_model *model, int64_t first_row, int64_t rows, void *staging,
                             float *logits, llmc_error *error) {
    const llmc_config *config = &model->config;
    llmc_linear_forward op = {
        .dtype = model->dtype,
        .rows = rows,
        .inputs = config->width,
        .outputs = llmc_held_classes(model),
        .in = llmc_element(final_norm_of(model), model->dtype, first_row * config->width),
        .weight = llmc_weight(model, llmc_head_role(model), 0),
        .out = staging,
        .out_is_f32 = true,
    };
    LLMC_REQUIRE(rows == 1 || !model->bounds, error, "a split head gives logits a row at a time");
    int64_t count = rows * config->vocabulary;
    LLMC_TRY(model->backend->linear_forward(&model->layers, &op, error));
    float *own = model->bounds ? logits + model->bounds[model->rank] : logits;
    LLMC_TRY(llmc_model_download(model, staging, LLMC_F32, rows * op.outputs, own, error));
    if (model->bounds) LLMC_TRY(llmc_exchange_logits(model, logits, error));
    float cap = model->options.softcap;
    for (int64_t i = 0; cap > 0 && i < count; i++) logits[i] = cap * tanhf(logits[i] / cap);
    return LLMC_OK;
}
