// Adapters on the two matrices that span the vocabulary: the token embedding and the LM head. For
// either, A is (rank, C) and B is (V, rank), so a tied head can share the embedding's.
#include "llmc/model/internal.h"

// ---- The embedding's adapter adds B[token] A

static llmc_embedding rows_of_b(const llmc_model *model, const llmc_lora *lora) {
    return (llmc_embedding){
        .dtype = model->dtype,
        .rows = model->pass.rows,
        .width = lora->rank,
        .vocabulary = model->config.vocabulary,
        .tokens = model->tokens,
        .positions = llmc_positions_of(model),
        .token_table = lora->part[0].b,
        .token_scale = lora->scale * llmc_token_scale(model),
        .out = lora->hidden,
        .dout = lora->dhidden,
        .dtoken_table = lora->part[0].db,
    };
}

// A is the weight of a linear layer from C to rank, and the embedding goes through it the other
// way. So here that layer's backward operation serves the forward pass, and its forward one the
// backward pass.
static llmc_linear_backward hidden_times_a(const llmc_model *model, const llmc_lora *lora,
                                           void *out) {
    return (llmc_linear_backward){.dtype = model->dtype,
                                  .rows = model->pass.rows,
                                  .inputs = model->config.width,
                                  .outputs = lora->rank,
                                  .dout = lora->hidden,
                                  .weight = lora->a,
                                  .din = out};
}

llmc_status llmc_embedding_lora_forward(llmc_model *model, void *out, llmc_error *error) {
    llmc_lora lora = llmc_lora_at(model, LLMC_EMBEDDING_LAYER, -1);
    llmc_embedding look_up = rows_of_b(model, &lora); // (B, T) -> (B, T, rank)
    LLMC_TRY(model->backend->embedding_forward(&model->context, &look_up, error));
    llmc_linear_backward widen = hidden_times_a(model, &lora, out); // -> (B, T, C)
    return model->backend->linear_backward(&model->context, &widen, error);
}

llmc_status llmc_embedding_lora_backward(llmc_model *model, void *dout, llmc_error *error) {
    llmc_lora lora = llmc_lora_at(model, LLMC_EMBEDDING_LAYER, -1);
    // A head that shares the adapter has begun its gradients.
    bool accumulate =
        model->micro_batches > 0 || (model->config.lora_targets & LLMC_LORA_TIED_HEAD);
    llmc_linear_backward da = hidden_times_a(model, &lora, model->dhidden); // which is not read
    da.in = dout;
    da.dweight = lora.da;
    da.accumulate = accumulate;
    LLMC_TRY(model->backend->linear_backward(&model->context, &da, error));

    // (B, T, C) -> (B, T, rank) -> the tokens' rows of B
    llmc_linear_forward narrow = {.dtype = model->dtype,
                                  .rows = model->pass.rows,
                                  .inputs = model->config.width,
                                  .outputs = lora.rank,
                                  .in = dout,
                                  .weight = lora.a,
                                  .out = lora.dhidden};
    LLMC_TRY(model->backend->linear_forward(&model->context, &narrow, error));
    llmc_embedding db = rows_of_b(model, &lora);
    if (!accumulate) {
        size_t bytes = (size_t)(db.vocabulary * db.width) * sizeof(float);
        LLMC_TRY(model->backend->set_bytes(&model->context, db.dtoken_table, 0, bytes, error));
    }
    return model->backend->embedding_backward(&model->context, &db, error);
}

// ---- The head's. The fused loss could give B's gradient only as part of a whole dW. So an adapted
// head is a linear layer like any other, run on as many rows at a time as its workspace has logits
// for. Their gradient replaces them, and goes back through the layer before the next rows come.

llmc_lora llmc_head_lora(const llmc_model *model) {
    bool is_shared = model->config.lora_targets & LLMC_LORA_TIED_HEAD;
    llmc_lora lora = llmc_lora_at(model, is_shared ? LLMC_EMBEDDING_LAYER : LLMC_HEAD_LAYER, -1);
    lora.hidden = model->head_lora_hidden;
    return lora;
}

static llmc_stored_logits logits_at(const llmc_model *model, void *values, bool gradients) {
    int64_t V = model->config.vocabulary;
    return (llmc_stored_logits){.size = sizeof(llmc_stored_logits),
                                .dtype = model->dtype,
                                .vocabulary = V,
                                .logits = values,
                                .dlogits = gradients ? values : NULL,
                                .logits_stride = V,
                                .dlogits_stride = V,
                                .soft_labels_stride = V};
}

// The workspace starts with the operations' own bytes, and the logits have the rest.
static int64_t operation_bytes(const llmc_model *model, const llmc_device_info *target,
                               llmc_loss loss) {
    const llmc_sizing *sizing = llmc_sizing_for(target);
    loss.rows = model->options.batch * model->options.length;
    llmc_layer_shape shape = {model->dtype, .rows = loss.rows, .width = model->config.width};
    llmc_stored_logits logits = logits_at(model, NULL, false);
    return llmc_round_up(llmc_max((int64_t)sizing->layers(target, &shape),
                                  (int64_t)sizing->cross_entropy(target, &logits, &loss)),
                         LLMC_ALIGNMENT);
}

static int64_t row_bytes(const llmc_model *model) {
    return model->config.vocabulary * (int64_t)llmc_dtype_bytes(model->dtype);
}

size_t llmc_head_lora_workspace(const llmc_model *model, const llmc_device_info *target,
                                const llmc_linear_logits *logits, const llmc_loss *loss) {
    enum { TILE = 128 };
    int64_t own = operation_bytes(model, target, *loss);
    int64_t rows = llmc_max(1, ((int64_t)logits->workspace_limit - own) / row_bytes(model));
    if (rows > TILE) rows -= rows % TILE;
    if (rows > loss->rows || logits->mode == LLMC_HEAD_FULL) rows = loss->rows;
    return (size_t)(own + rows * row_bytes(model));
}

static llmc_status run_rows(llmc_model *model, const llmc_context *context, int64_t first,
                            const llmc_stored_logits *logits, const llmc_loss *loss,
                            llmc_error *error) {
    int64_t C = model->config.width;
    // (rows, C) -> (rows, V)
    llmc_linear_forward forward = {.dtype = model->dtype,
                                   .rows = loss->rows,
                                   .inputs = C,
                                   .outputs = logits->vocabulary,
                                   .in =
                                       llmc_element(model->final_norm.out, model->dtype, first * C),
                                   .weight = llmc_head_parameter(model)->weight,
                                   .out = (void *)logits->logits,
                                   .lora = llmc_head_lora(model)};
    LLMC_TRY(model->backend->linear_forward(context, &forward, error));
    LLMC_TRY(model->backend->cross_entropy(context, logits, loss, error));
    if (!logits->dlogits) return LLMC_OK;
    llmc_linear_backward backward = {.dtype = model->dtype,
                                     .rows = loss->rows,
                                     .inputs = C,
                                     .outputs = logits->vocabulary,
                                     .dout = logits->dlogits,
                                     .in = (void *)forward.in,
                                     .weight = forward.weight,
                                     .din = llmc_element(model->dresidual, model->dtype, first * C),
                                     .accumulate = model->micro_batches > 0 || first > 0,
                                     .lora = forward.lora};
    return model->backend->linear_backward(context, &backward, error);
}

llmc_status llmc_head_lora_run(llmc_model *model, const llmc_loss *loss, llmc_error *error) {
    bool trains = loss->reduction == LLMC_REDUCTION_MEAN;
    llmc_context context = model->head_context;
    context.workspace_bytes = (size_t)operation_bytes(model, &context.device->info, *loss);
    llmc_stored_logits logits =
        logits_at(model, (char *)context.workspace + context.workspace_bytes, trains);
    int64_t most =
        (int64_t)(model->head_context.workspace_bytes - context.workspace_bytes) / row_bytes(model);

    model->pass.loss_terms = llmc_ceil_div(loss->rows, most);
    for (int64_t first = 0; first < loss->rows; first += most) {
        llmc_loss chunk = *loss;
        chunk.rows = chunk.sequence_length = llmc_min(most, loss->rows - first);
        chunk.labels += first;
        if (chunk.token_weights) chunk.token_weights += first;
        chunk.loss += trains ? first / most : first;
        if (trains && chunk.denominator == 0) chunk.denominator = (float)model->pass.counted;
        LLMC_TRY(run_rows(model, &context, first, &logits, &chunk, error));
    }
    return LLMC_OK;
}
