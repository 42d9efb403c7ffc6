// The token and position embeddings.
//
// A token table that is tied to a vocabulary-parallel head is split over the ranks. They then take
// each rank's micro-batch in turn: all look up the tokens whose rows they hold, and the results are
// summed at that rank, the root.
#include "llmc/model/internal.h"

static const llmc_parameter *token_table(const llmc_model *model) {
    return llmc_parameters_of(model, -1)[LLMC_TENSOR_TOKEN_EMBEDDING];
}

static const llmc_parameter *position_table(const llmc_model *model) {
    return llmc_parameters_of(model, -1)[LLMC_TENSOR_POSITION_EMBEDDING];
}

// Rounded to the weights' type, as Gemma's own code and transformers do: 34 for a width of 1152.
float llmc_token_scale(const llmc_model *model) {
    if (!llmc_family_of(&model->config)->scaled_embedding) return 1;
    float scale = (float)sqrt((double)model->config.width);
    return model->dtype == LLMC_BF16 ? llmc_from_bf16(llmc_to_bf16(scale)) : scale;
}

static llmc_embedding embedding_of(const llmc_model *model) {
    return (llmc_embedding){
        .dtype = model->dtype,
        .rows = model->pass.rows,
        .width = model->config.width,
        .vocabulary = token_table(model)->stored_rows,
        .tokens = model->tokens,
        .positions = llmc_positions_of(model),
        .token_table = token_table(model)->weight,
        .position_table = position_table(model)->weight,
        .token_scale = llmc_token_scale(model),
        .dtoken_table = token_table(model)->gradient,
        .dposition_table = position_table(model)->gradient,
    };
}

// Points `op` at the root's tokens. Those that other ranks hold go to the table's blank rows, whose
// weights stay zero and whose gradients are never read. There are many blank rows because the
// backward pass sums each row's gradient in sequence.
static llmc_status look_up_for(llmc_model *model, int32_t root, llmc_embedding *op,
                               llmc_error *error) {
    const llmc_rank_batch *batch = llmc_batch_of_rank(model, root);
    llmc_rows held = llmc_held_rows(model, token_table(model), model->rank);
    op->rows = batch->rows;
    if (root != model->rank) {
        op->positions = (llmc_positions){.length = op->rows};
        op->position_table = op->dposition_table = NULL;
        op->dout = op->out = model->vocab_parallel.peer_rows;
    }
    int32_t *rows = model->host_staging;
    for (int64_t i = 0; i < op->rows; i++) {
        int64_t row = batch->at[i].token - held.first;
        int64_t blank = op->vocabulary - 1 - i % LLMC_BLANK_ROWS;
        rows[i] = (int32_t)(row >= 0 && row < held.count ? row : blank);
    }
    return model->backend->upload(&model->context, model->tokens, rows,
                                  (size_t)op->rows * sizeof *rows, error);
}

llmc_status llmc_embed_forward(llmc_model *model, void *out, llmc_error *error) {
    llmc_embedding op = embedding_of(model);
    op.out = out;
    if (token_table(model)->placement != LLMC_VOCAB_PARALLEL) {
        return model->backend->embedding_forward(&model->context, &op, error);
    }
    // At most two terms of a sum over the ranks are not zero, so in bf16 too it is rounded once.
    if (model->pass.decoding) { // all ranks decode the same tokens
        LLMC_TRY(look_up_for(model, model->rank, &op, error));
        if (model->rank > 0) op.position_table = NULL;
        LLMC_TRY(model->backend->embedding_forward(&model->context, &op, error));
        return llmc_exchange_rows(model, LLMC_ALL_REDUCE, model->rank, out, model->dtype, error);
    }
    for (int32_t root = 0; root < model->ranks; root++) {
        llmc_embedding turn = op;
        LLMC_TRY(look_up_for(model, root, &turn, error));
        LLMC_TRY(model->backend->embedding_forward(&model->context, &turn, error));
        LLMC_TRY(llmc_exchange_rows(model, LLMC_REDUCE, root, turn.out, model->dtype, error));
    }
    return LLMC_OK;
}

static llmc_status zero_gradient(llmc_model *model, const llmc_parameter *table,
                                 llmc_error *error) {
    if (!table->gradient) return LLMC_OK;
    size_t bytes = (size_t)(table->info.rows * table->info.columns) * sizeof(float);
    return model->backend->set_bytes(&model->context, table->gradient, 0, bytes, error);
}

llmc_status llmc_embed_backward(llmc_model *model, const void *dout, llmc_error *error) {
    if (model->micro_batches == 0) { // a tied table already holds the LM head's gradient
        LLMC_TRY(zero_gradient(model, position_table(model), error));
        if (model->config.untied_head) LLMC_TRY(zero_gradient(model, token_table(model), error));
    }
    llmc_embedding op = embedding_of(model);
    op.dout = dout;
    if (!op.dtoken_table && !op.dposition_table) return LLMC_OK;
    if (!op.dtoken_table || token_table(model)->placement != LLMC_VOCAB_PARALLEL) {
        return model->backend->embedding_backward(&model->context, &op, error);
    }
    for (int32_t root = 0; root < model->ranks; root++) {
        llmc_embedding turn = op;
        LLMC_TRY(look_up_for(model, root, &turn, error));
        LLMC_TRY(llmc_exchange_rows(model, LLMC_BROADCAST, root, turn.dout, model->dtype, error));
        LLMC_TRY(model->backend->embedding_backward(&model->context, &turn, error));
    }
    return LLMC_OK;
}
