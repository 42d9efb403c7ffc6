// The LM head. Training and scoring use the fused linear cross-entropy, which goes from the hidden
// states (B, T, C) to the loss and its gradients, and never holds the (B, T, V) logits.
//
// A vocabulary-parallel head, as in Megatron-LM, gives each rank some rows of the weight. The ranks
// take each one's micro-batch in turn: its rank, the root, broadcasts the hidden states, all work
// on their own classes, and the gradient is summed at the root. Buffers thus hold one micro-batch,
// however many ranks there are, and micro-batches may differ in shape.
#include "llmc/model/internal.h"

typedef struct head_call {
    llmc_linear_logits logits;
    llmc_loss loss;
} head_call;

static llmc_rows held_classes(const llmc_model *model, int32_t rank) {
    return llmc_held_rows(model, llmc_head_parameter(model), rank);
}

// A back end fills in no defaults, so every field is given.
static head_call scoring_call(const llmc_model *model) {
    const llmc_model_options *options = &model->options;
    int64_t C = model->config.width;
    return (head_call){
        .logits = {.size = sizeof(llmc_linear_logits),
                   .dtype = model->dtype,
                   .mode = options->head,
                   .vocabulary = held_classes(model, model->rank).count,
                   .width = C,
                   .x = model->final_norm.out,
                   .weight = llmc_head_parameter(model)->weight,
                   .x_stride = C,
                   .weight_stride = C,
                   .dx_stride = C,
                   .dweight_stride = C,
                   .workspace_limit = llmc_head_workspace_limit(options->head_workspace_limit,
                                                                options->head, false),
                   .counted_rows_bound = llmc_max(1, model->pass.counted)},
        .loss = {.size = sizeof(llmc_loss),
                 .rows = model->pass.rows,
                 .labels = model->labels,
                 .sequence_length = model->pass.rows,
                 .ignore_index = LLMC_IGNORE_INDEX,
                 .has_ignore_index = true,
                 .reduction = LLMC_REDUCTION_NONE,
                 .softcap = options->softcap,
                 .temperature = 1,
                 .shards = model->vocab_parallel.bounds ? &model->vocab_parallel.shards : NULL,
                 .loss = model->losses},
    };
}

static head_call training_call(const llmc_model *model, int64_t step_tokens) {
    const llmc_model_options *options = &model->options;
    head_call call = scoring_call(model);
    call.logits.dx = call.loss.shards ? model->vocab_parallel.partial_dx : model->dresidual;
    call.logits.dx_dtype = call.loss.shards ? LLMC_F32 : model->dtype;
    call.logits.dweight = llmc_head_parameter(model)->gradient;
    call.logits.accumulate = call.logits.dweight && model->micro_batches > 0;
    call.logits.workspace_limit =
        llmc_head_workspace_limit(options->head_workspace_limit, options->head, true);
    call.loss.reduction = LLMC_REDUCTION_MEAN;
    call.loss.denominator = (float)step_tokens;
    call.loss.label_smoothing = options->label_smoothing;
    call.loss.z_loss = options->z_loss;
    return call;
}

static size_t workspace_of(const llmc_device_info *target, const head_call *call) {
    return llmc_sizing_for(target)->linear_cross_entropy(target, &call->logits, &call->loss);
}

llmc_status llmc_head_workspace(const llmc_model *model, const llmc_device_info *target,
                                size_t *bytes, llmc_error *error) {
    // Nothing is allocated yet, and sizing looks only at which pointers are set and aligned.
    static const _Alignas(LLMC_ALIGNMENT) char placeholder;
    void *any = (void *)&placeholder;
    head_call calls[] = {scoring_call(model), training_call(model, 0)};
    calls[1].logits.dx = any;
    calls[1].logits.dweight = llmc_head_parameter(model)->frozen ? NULL : any;

    *bytes = 0;
    for (int i = 0; i < (model->options.inference_only ? 1 : 2); i++) {
        head_call *call = &calls[i];
        call->logits.x = call->logits.weight = call->loss.labels = any;
        call->loss.loss = any;
        size_t needed = llmc_head_has_lora(&model->config)
                            ? llmc_head_lora_workspace(model, target, &call->logits, &call->loss)
                            : workspace_of(target, call);
        LLMC_REQUIRE(call->logits.mode == LLMC_HEAD_FULL || needed <= call->logits.workspace_limit,
                     error, "the LM head may take %zu bytes, but its smallest tiles need %zu",
                     call->logits.workspace_limit, needed);
        if (needed > *bytes) *bytes = needed;
    }
    return LLMC_OK;
}

// On a rank's micro-batch, whose targets are on the device.
static llmc_status linear_cross_entropy(llmc_model *model, head_call call, int32_t rank,
                                        llmc_error *error) {
    if (llmc_batch_of_rank(model, rank)->is_weighted)
        call.loss.token_weights = model->token_weights;
    if (llmc_head_has_lora(&model->config)) return llmc_head_lora_run(model, &call.loss, error);
    const llmc_context *context = &model->head_context;
    // Fewer rows than planned can split into fewer, larger chunks.
    if (workspace_of(&context->device->info, &call) > context->workspace_bytes) {
        call.logits.workspace_limit = context->workspace_bytes;
    }
    size_t needed = workspace_of(&context->device->info, &call);
    LLMC_REQUIRE(needed <= context->workspace_bytes, error,
                 "the LM head needs %zu bytes for this batch, but %zu were planned", needed,
                 context->workspace_bytes);
    const llmc_backend *backend = model->backend;
    if (model->pass.fp8 && backend->fp8_linear_cross_entropy)
        return backend->fp8_linear_cross_entropy(context, &call.logits, &call.loss, error);
    return backend->linear_cross_entropy(context, &call.logits, &call.loss, error);
}

// The loss calls this with each token's row max and sum of exponentials over the rank's classes.
static int all_gather_statistics(void *user, const void *send, void *receive, size_t bytes,
                                 void *stream) {
    llmc_model *model = user;
    llmc_copy_rows own = {.rows = 1,
                          .row_bytes = bytes,
                          .from_pitch = bytes,
                          .to_pitch = bytes,
                          .from = send,
                          .to = (char *)receive + model->rank * bytes};
    LLMC_TRY(model->backend->copy_rows(&model->head_context, &own, NULL));
    llmc_collective op = {LLMC_ALL_GATHER, receive, (int64_t)bytes, .element_bytes = 1};
    return llmc_group_run(model->group, op, stream, NULL);
}

static llmc_status vocab_parallel_turn(llmc_model *model, int32_t root, head_call call,
                                       llmc_error *error) {
    const llmc_rank_batch *batch = llmc_batch_of_rank(model, root);
    llmc_vocabulary_shards shards = *call.loss.shards;
    shards.all_gather = all_gather_statistics;
    shards.user = model;
    call.loss.shards = &shards;
    call.loss.rows = call.loss.sequence_length = batch->rows;
    call.logits.counted_rows_bound = llmc_max(1, batch->counted);
    call.logits.accumulate |= call.logits.dweight && root > 0;
    if (root != model->rank) {
        call.logits.x = model->vocab_parallel.peer_rows;
        call.loss.loss = model->vocab_parallel.peer_losses;
    }
    LLMC_TRY(llmc_upload_targets(model, batch, error));
    LLMC_TRY(llmc_exchange_rows(model, LLMC_BROADCAST, root, call.logits.x, model->dtype, error));
    llmc_status status = linear_cross_entropy(model, call, root, error);
    // If the all-gather failed, the group's message names the link, and the loss's does not.
    if (status != LLMC_OK) LLMC_TRY(llmc_group_join(model->group, model->context.stream, error));
    if (status != LLMC_OK || !call.logits.dx) return status;

    LLMC_TRY(llmc_exchange_rows(model, LLMC_REDUCE, root, call.logits.dx, LLMC_F32, error));
    if (root != model->rank) return LLMC_OK;
    llmc_convert round = {.count = batch->rows * model->config.width,
                          .from_dtype = LLMC_F32,
                          .to_dtype = model->dtype,
                          .from = call.logits.dx,
                          .to = model->dresidual};
    return model->backend->convert(&model->context, &round, error);
}

static llmc_status run(llmc_model *model, head_call call, llmc_error *error) {
    if (!call.loss.shards) return linear_cross_entropy(model, call, model->rank, error);
    for (int32_t root = 0; root < model->ranks; root++) {
        LLMC_TRY(vocab_parallel_turn(model, root, call, error));
    }
    return LLMC_OK;
}

llmc_status llmc_head_train(llmc_model *model, int64_t step_tokens, llmc_error *error) {
    model->pass.loss_terms = 1;
    return run(model, training_call(model, step_tokens), error);
}

llmc_status llmc_head_score(llmc_model *model, llmc_error *error) {
    return run(model, scoring_call(model), error);
}

llmc_status llmc_head_logits(llmc_model *model, int64_t first_row, int64_t rows, void *staging,
                             float *logits, llmc_error *error) {
    int64_t C = model->config.width, V = model->config.vocabulary;
    llmc_rows own = held_classes(model, model->rank);
    llmc_linear_forward op = {
        // (rows, C) -> (rows, V)
        .dtype = model->dtype,
        .rows = rows,
        .inputs = C,
        .outputs = own.count,
        .in = llmc_element(model->final_norm.out, model->dtype, first_row * C),
        .weight = llmc_head_parameter(model)->weight,
        .out = staging,
        .out_is_f32 = true,
        .lora = llmc_head_lora(model),
    };
    LLMC_TRY(model->backend->linear_forward(&model->context, &op, error));
    LLMC_TRY(
        llmc_model_download(model, staging, LLMC_F32, rows * own.count, logits + own.first, error));
    if (model->vocab_parallel.bounds) { // of one row, which all ranks are decoding
        for (int32_t rank = 0; rank < model->ranks; rank++) {
            llmc_rows theirs = held_classes(model, rank);
            LLMC_TRY(llmc_group_broadcast(model->group, rank, logits + theirs.first,
                                          (size_t)theirs.count * sizeof *logits, error));
        }
    }
    float cap = model->options.softcap;
    if (cap == 0) return LLMC_OK;
    for (int64_t i = 0; i < rows * V; i++) logits[i] = cap * tanhf(logits[i] / cap);
    return LLMC_OK;
}
