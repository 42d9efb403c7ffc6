// A head, and a tied embedding, whose rows are split over the ranks.
//
// The ranks take turns as host. In its turn, a rank's hidden states go to all, each works on them
// with its own rows of the table, and the results are summed at the host. Buffers thus hold one
// batch, however many ranks there are, and batches may differ in shape.
#include "llmc/model/layers.h"

// Each rank's entry in model->batches: these, then the tokens, then the targets.
enum { ROWS, COUNTED, HEADER };

static int64_t most_rows(const llmc_model *model) {
    return model->options.batch * model->options.length;
}

size_t llmc_batch_entry_bytes(const llmc_model *model) {
    return (size_t)(HEADER + 2 * most_rows(model)) * sizeof *model->batches;
}

static int32_t *entry_of(const llmc_model *model, int32_t rank) {
    return model->batches + (size_t)rank * llmc_batch_entry_bytes(model) / sizeof *model->batches;
}

void llmc_keep_tokens(llmc_model *model, const int32_t *tokens, int64_t count) {
    int32_t *entry = entry_of(model, model->rank);
    entry[ROWS] = (int32_t)count;
    memcpy(entry + HEADER, tokens, (size_t)count * sizeof *tokens);
}

llmc_status llmc_exchange_batches(llmc_model *model, const int32_t *targets, llmc_error *error) {
    int32_t *entry = entry_of(model, model->rank);
    entry[COUNTED] = (int32_t)model->pass.counted;
    memcpy(entry + HEADER + most_rows(model), targets, (size_t)entry[ROWS] * sizeof *targets);
    return llmc_group_all_gather(model->group, model->batches, llmc_batch_entry_bytes(model),
                                 error);
}

static llmc_status move_rows(llmc_model *model, llmc_collective_kind kind, int32_t host,
                             const void *rows, llmc_dtype dtype, llmc_error *error) {
    llmc_collective op = {kind, (void *)rows, entry_of(model, host)[ROWS] * model->config.width,
                          llmc_dtype_bytes(dtype), host};
    return llmc_group_run(model->group, op, model->layers.stream, error);
}

// ---- The embedding

// Other ranks' tokens are sent to the table's blank rows, whose weights stay zero and whose
// gradients are never read. There are many, since the backward pass sums each row in sequence.
static llmc_status prepare_lookup(llmc_model *model, int32_t host, llmc_embedding *op,
                                  llmc_error *error) {
    const int32_t *entry = entry_of(model, host), *tokens = entry + HEADER;
    int64_t first = model->bounds[model->rank], stop = model->bounds[model->rank + 1];
    *op = llmc_embedding_of(model);
    op->rows = entry[ROWS];
    op->vocabulary = model->layout.of[LLMC_TENSOR_TOKEN_EMBEDDING].rows;
    if (host != model->rank) {
        op->positions = (llmc_positions){.length = op->rows};
        op->position_table = op->dposition_table = NULL;
        op->dout = op->out = model->guest_rows;
    }
    int32_t *own_tokens = (int32_t *)model->host_labels;
    for (int64_t i = 0; i < op->rows; i++) {
        bool is_own = tokens[i] >= first && tokens[i] < stop;
        own_tokens[i] =
            (int32_t)(is_own ? tokens[i] - first : op->vocabulary - 1 - i % LLMC_BLANK_ROWS);
    }
    return model->backend->upload(&model->layers, model->tokens, own_tokens,
                                  (size_t)op->rows * sizeof *own_tokens, error);
}

// All ranks decode the same tokens.
static llmc_status embed_together(llmc_model *model, llmc_error *error) {
    llmc_embedding op;
    LLMC_TRY(prepare_lookup(model, model->rank, &op, error));
    if (model->rank > 0) op.position_table = NULL;
    LLMC_TRY(model->backend->embedding_forward(&model->layers, &op, error));
    return move_rows(model, LLMC_ALL_REDUCE, model->rank, op.out, model->dtype, error);
}

// A sum has at most two terms that are not zero, so in bf16 too it is rounded only once.
llmc_status llmc_split_embedding_forward(llmc_model *model, llmc_error *error) {
    if (model->pass.decoding) return embed_together(model, error);
    for (int32_t host = 0; host < model->ranks; host++) {
        llmc_embedding op;
        LLMC_TRY(prepare_lookup(model, host, &op, error));
        LLMC_TRY(model->backend->embedding_forward(&model->layers, &op, error));
        LLMC_TRY(move_rows(model, LLMC_REDUCE, host, op.out, model->dtype, error));
    }
    return LLMC_OK;
}

llmc_status llmc_split_embedding_backward(llmc_model *model, llmc_error *error) {
    for (int32_t host = 0; host < model->ranks; host++) {
        llmc_embedding op;
        LLMC_TRY(prepare_lookup(model, host, &op, error));
        LLMC_TRY(move_rows(model, LLMC_BROADCAST, host, op.dout, model->dtype, error));
        LLMC_TRY(model->backend->embedding_backward(&model->layers, &op, error));
    }
    return LLMC_OK;
}

// ---- The head

int llmc_gather_statistics(void *user, const void *send, void *receive, size_t bytes,
                           void *stream) {
    llmc_model *model = user;
    llmc_copy_rows own = {1, bytes, bytes, bytes, send, (char *)receive + model->rank * bytes};
    llmc_status status = model->backend->copy_rows(&model->head, &own, NULL);
    if (status != LLMC_OK) return status;
    llmc_collective op = {LLMC_ALL_GATHER, receive, (int64_t)bytes, .element_bytes = 1};
    return llmc_group_run(model->group, op, stream, NULL);
}

static llmc_status take_turn(llmc_model *model, int32_t host, llmc_head_call call,
                             llmc_error *error) {
    const int32_t *entry = entry_of(model, host);
    int64_t rows = call.loss.rows = entry[ROWS];
    call.logits.counted_rows_bound = llmc_max(1, entry[COUNTED]);
    call.logits.accumulate |= call.logits.dweight && host > 0;
    if (host != model->rank) {
        call.logits.x = model->guest_rows;
        call.loss.loss = model->guest_losses;
    }
    LLMC_TRY(llmc_model_upload_labels(model, entry + HEADER + most_rows(model), rows, error));
    LLMC_TRY(move_rows(model, LLMC_BROADCAST, host, call.logits.x, model->dtype, error));
    llmc_status status = llmc_head_run(model, call, error);
    // A failed link has the better message.
    if (status != LLMC_OK) LLMC_TRY(llmc_group_join(model->group, model->layers.stream, error));
    if (status != LLMC_OK || !call.logits.dx) return status;

    LLMC_TRY(move_rows(model, LLMC_REDUCE, host, call.logits.dx, LLMC_F32, error));
    llmc_convert round = {rows * model->config.width, LLMC_F32, model->dtype, call.logits.dx,
                          model->dresidual};
    return host == model->rank ? model->backend->convert(&model->layers, &round, error) : LLMC_OK;
}

llmc_status llmc_split_head(llmc_model *model, llmc_head_call call, llmc_error *error) {
    for (int32_t host = 0; host < model->ranks; host++) {
        LLMC_TRY(take_turn(model, host, call, error));
    }
    return LLMC_OK;
}

llmc_status llmc_exchange_logits(llmc_model *model, float *logits, llmc_error *error) {
    for (int32_t rank = 0; rank < model->ranks; rank++) {
        size_t count = (size_t)(model->bounds[rank + 1] - model->bounds[rank]);
        LLMC_TRY(llmc_group_broadcast(model->group, rank, logits + model->bounds[rank],
                                      count * sizeof *logits, error));
    }
    return LLMC_OK;
}
