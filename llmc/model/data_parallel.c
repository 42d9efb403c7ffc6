// What data-parallel ranks exchange in a step: gradients, their norm and, with ZeRO, new weights.
//
//                    gradients        weights
//     replicated     all-reduce
//     owned          reduce           broadcast
//     row-sharded    reduce-scatter   all-gather
#include "llmc/loss_row.h"
#include "llmc/model/internal.h"

static llmc_status reduce_bucket(llmc_model *model, const llmc_bucket *bucket, llmc_error *error) {
    const llmc_parameter *first = bucket->first;
    llmc_collective op = {.data = first->gradient,
                          .count = bucket->elements,
                          .element_bytes = sizeof(float),
                          .root = first->owner};
    switch (first->placement) {
    case LLMC_REPLICATED: op.kind = LLMC_ALL_REDUCE; break;
    case LLMC_OWNED: op.kind = LLMC_REDUCE; break;
    case LLMC_ROW_SHARDED:
        op.kind = LLMC_REDUCE_SCATTER;
        op.count /= model->ranks;
        break;
    case LLMC_VOCAB_PARALLEL: return LLMC_OK; // its gradient has seen every rank's batch
    }
    return llmc_group_start(model->group, op, model->context.stream, error);
}

llmc_status llmc_start_reducing(llmc_model *model, int64_t stage, llmc_error *error) {
    if (!model->pass.ends_step) return LLMC_OK;
    for (int64_t i = 0; i < model->bucket_count; i++) {
        const llmc_bucket *bucket = &model->buckets[i];
        if (bucket->stage == stage) LLMC_TRY(reduce_bucket(model, bucket, error));
    }
    return LLMC_OK;
}

llmc_status llmc_finish_reducing(llmc_model *model, llmc_error *error) {
    if (!model->pass.ends_step) return LLMC_OK;
    model->reduced = true;
    return llmc_group_join(model->group, model->context.stream, error);
}

// For a step whose last micro-batch was not marked as such.
static llmc_status reduce_all(llmc_model *model, llmc_error *error) {
    for (int64_t i = 0; i < model->bucket_count; i++) {
        LLMC_TRY(reduce_bucket(model, &model->buckets[i], error));
    }
    model->reduced = true;
    return llmc_group_join(model->group, model->context.stream, error);
}

static llmc_status sum_squares(llmc_model *model, llmc_error *error) {
    llmc_totals *totals = model->totals;
    LLMC_TRY(
        model->backend->set_bytes(&model->context, &totals->squares, 0, 2 * sizeof(double), error));
    for (int64_t i = 0; i < model->bucket_count; i++) {
        const llmc_bucket *bucket = &model->buckets[i];
        const llmc_optimizer_tensor *shard = &model->updated[bucket->first - model->parameters];
        bool replicated = bucket->first->placement == LLMC_REPLICATED;
        llmc_sum op = {.count = replicated ? bucket->elements : shard->elements,
                       .values = shard->gradient,
                       .squares = true,
                       .accumulate = true,
                       .out = replicated ? &totals->squares : &totals->shard_squares};
        if (op.count > 0) LLMC_TRY(model->backend->sum(&model->context, &op, error));
    }
    return LLMC_OK;
}

llmc_status llmc_summarize_ranks(llmc_model *model, llmc_error *error) {
    if (!model->reduced) LLMC_TRY(reduce_all(model, error));
    LLMC_TRY(sum_squares(model, error));
    llmc_totals own;
    LLMC_TRY(model->backend->download(&model->context, &own, model->totals, sizeof own, error));
    // The replicated squares are averaged, so that a NaN on any one rank reaches all of them.
    double sums[] = {own.loss, own.squares, own.shard_squares};
    LLMC_TRY(llmc_group_sum(model->group, sums, LLMC_COUNT(sums), error));
    model->summary.loss = sums[0];
    model->summary.gradient_norm = sqrt(sums[1] / model->ranks + sums[2]);
    return LLMC_OK;
}

static bool is_zero_sharded(const llmc_bucket *bucket) {
    return bucket->first->placement == LLMC_OWNED || bucket->first->placement == LLMC_ROW_SHARDED;
}

llmc_status llmc_all_gather_weights(llmc_model *model, llmc_error *error) {
    for (int64_t i = 0; i < model->bucket_count; i++) {
        const llmc_bucket *bucket = &model->buckets[i];
        if (!is_zero_sharded(bucket)) continue;
        bool owned = bucket->first->placement == LLMC_OWNED;
        llmc_collective op = {.kind = owned ? LLMC_BROADCAST : LLMC_ALL_GATHER,
                              .data = bucket->first->weight,
                              .count = owned ? bucket->elements : bucket->elements / model->ranks,
                              .element_bytes = llmc_dtype_bytes(model->dtype),
                              .root = bucket->first->owner};
        LLMC_TRY(llmc_group_start(model->group, op, model->context.stream, error));
    }
    return llmc_group_join(model->group, model->context.stream, error);
}

// In a ring, a rank sends (ranks - 1) / ranks of a buffer for each collective, and twice that for
// an all-reduce.
void llmc_count_traffic(const llmc_model *model, llmc_memory_plan *plan) {
    uint64_t ranks = (uint64_t)model->ranks, bytes = llmc_dtype_bytes(model->dtype);
    if (model->options.inference_only) return;
    for (int64_t i = 0; i < model->bucket_count; i++) {
        const llmc_bucket *bucket = &model->buckets[i];
        if (bucket->first->placement == LLMC_VOCAB_PARALLEL) continue;
        uint64_t each = sizeof(float) + (is_zero_sharded(bucket) ? bytes : sizeof(float));
        plan->sent_per_step += (uint64_t)bucket->elements * each / ranks * (ranks - 1);
    }
    if (!model->vocab_parallel.bounds) return;
    // Hidden states go to the head, and their fp32 gradient comes back. A tied embedding adds its
    // output and that one's gradient.
    uint64_t hidden_states = model->config.untied_head ? 1 : 3;
    uint64_t row = (uint64_t)model->config.width * (hidden_states * bytes + sizeof(float)) +
                   ranks * sizeof(llmc_row_statistics) + 2 * sizeof(int32_t) + sizeof(float);
    plan->sent_per_micro_batch =
        (ranks - 1) * (uint64_t)(model->options.batch * model->options.length) * row;
}
