// Attention's gradients, from probabilities that are made again tile by tile:
//     ds = scale * p * (dout * v^T - delta),  delta = dout . out for each query,
//     dv = p^T * dout,  dk = ds^T * q,  dq = ds * k.
// A thread that takes a whole KV head can add to an fp32 dq as it goes. Otherwise dq takes a pass
// of its own, with the same sums in the same order.
#include "llmc/cpu/attention.h"

enum { TILE_SCORES = LLMC_TILE_TOKENS * LLMC_TILE_TOKENS };
enum { TILE_SUMS = LLMC_TILE_TOKENS * LLMC_SLICE_COLUMNS };

// The workspace holds the deltas, [batch, heads, query_length].
size_t llmc_cpu_attention_bytes(const llmc_device_info *info, const llmc_attention *op) {
    (void)info;
    llmc_carver carver = {0};
    llmc_carve(&carver, op->batch * op->heads * op->query_length, sizeof(float));
    return carver.used;
}

static const void *slice_of(const llmc_attention_tile *tile, const llmc_heads *tensor, int64_t i) {
    return llmc_matrix_from(llmc_query_rows(tile, tensor), i, tile->first_column).data;
}

static void prepare_queries(llmc_attention_tile tile, float *deltas, bool zero_dq) {
    const llmc_attention *op = tile.op;
    for (int64_t i = 0; i < tile.queries; i++) {
        float out[LLMC_SLICE_COLUMNS], dout[LLMC_SLICE_COLUMNS], delta = 0;
        for (int64_t column = 0; llmc_select_slice(&tile, column); column += tile.columns) {
            llmc_widen(tile.kernels, slice_of(&tile, &op->out, i), op->dtype, tile.columns, out);
            llmc_widen(tile.kernels, slice_of(&tile, &op->dout, i), op->dtype, tile.columns, dout);
            delta += tile.kernels->dot(out, dout, tile.columns);
            if (zero_dq) llmc_zero((void *)slice_of(&tile, &op->dq, i), op->dtype, tile.columns);
        }
        deltas[llmc_query_index(&tile) + i] = delta;
    }
}

static void score_gradients(const llmc_attention_tile *tile, const float *deltas, float *restrict p,
                            float *restrict ds) {
    const llmc_attention *op = tile->op;
    llmc_tile_scores(tile, p);
    llmc_tile_products(tile, &op->dout, &op->v, ds);
    for (int64_t i = 0; i < tile->queries; i++) {
        int64_t index = llmc_query_index(tile) + i, row = i * LLMC_TILE_TOKENS;
        float delta = deltas[index], scale = op->scale;
        tile->kernels->exponentiate(p + row, LLMC_TILE_TOKENS, op->log_sum_exp[index], NULL);
        for (int64_t j = row; j < row + tile->keys; j++) ds[j] = scale * p[j] * (ds[j] - delta);
    }
}

// sums, [keys, slice] += weights^T * by_query
static void add_by_key(const llmc_attention_tile *tile, const float *weights,
                       const llmc_heads *by_query, float *sums) {
    llmc_gemm gemm = {.rows = tile->keys,
                      .columns = tile->columns,
                      .depth = tile->queries,
                      .a = llmc_transposed(llmc_tile_matrix(weights)),
                      .b = llmc_matrix_from(llmc_query_rows(tile, by_query), 0, tile->first_column),
                      .c = sums,
                      .c_stride = tile->columns,
                      .accumulate = true};
    llmc_gemm_serial(tile->kernels, &gemm);
}

static void key_gradients(llmc_attention_tile tile, const float *deltas, bool adds_to_dq) {
    _Alignas(64) float p[TILE_SCORES], ds[TILE_SCORES], dk[TILE_SUMS], dv[TILE_SUMS];
    const llmc_attention *op = tile.op;
    int64_t key = tile.first_key, keys = llmc_min(LLMC_TILE_TOKENS, op->key_length - key);
    int64_t group = op->heads / op->kv_heads;
    int64_t first_query = llmc_max(key - (op->key_length - op->query_length), 0);
    llmc_zero(dk, LLMC_F32, keys * tile.columns);
    llmc_zero(dv, LLMC_F32, keys * tile.columns);
    for (tile.head = tile.kv_head * group; tile.head < (tile.kv_head + 1) * group; tile.head++) {
        for (int64_t query = first_query / LLMC_TILE_TOKENS * LLMC_TILE_TOKENS;
             llmc_select_queries(&tile, query) && llmc_first_key_tile(&tile) <= key;
             query += tile.queries) {
            llmc_select_keys(&tile, key);
            score_gradients(&tile, deltas, p, ds);
            add_by_key(&tile, p, &op->dout, dv);
            add_by_key(&tile, ds, &op->q, dk);
            if (!adds_to_dq) continue;
            float *dq = (float *)slice_of(&tile, &op->dq, 0);
            llmc_add_by_query(&tile, ds, &op->k, dq, op->dq.token_stride);
        }
    }
    llmc_store_slice(&tile, dk, keys, llmc_key_rows(&tile, &op->dk));
    llmc_store_slice(&tile, dv, keys, llmc_key_rows(&tile, &op->dv));
}

static void query_gradients(llmc_attention_tile tile, const float *deltas) {
    _Alignas(64) float p[TILE_SCORES], ds[TILE_SCORES], dq[TILE_SUMS];
    for (int64_t column = 0; llmc_select_slice(&tile, column); column += tile.columns) {
        llmc_zero(dq, LLMC_F32, tile.queries * tile.columns);
        for (int64_t key = llmc_first_key_tile(&tile); llmc_select_keys(&tile, key);
             key += tile.keys) {
            score_gradients(&tile, deltas, p, ds);
            llmc_add_by_query(&tile, ds, &tile.op->k, dq, tile.columns);
        }
        llmc_store_slice(&tile, dq, tile.queries, llmc_query_rows(&tile, &tile.op->dq));
    }
}

// Task `index` of those that each take `span` keys of one KV head.
static void run_key_task(const llmc_context *context, const llmc_attention *op, int64_t index,
                         int64_t span, bool adds_to_dq) {
    int64_t per_head = llmc_ceil_div(op->key_length, span), first = index % per_head * span;
    llmc_attention_tile tile = {.kernels = llmc_kernels_of(context),
                                .op = op,
                                .batch = index / per_head / op->kv_heads,
                                .kv_head = index / per_head % op->kv_heads};
    for (tile.first_key = first; tile.first_key < first + span;
         tile.first_key += LLMC_TILE_TOKENS) {
        for (int64_t column = 0; llmc_select_slice(&tile, column); column += tile.columns) {
            key_gradients(tile, context->workspace, adds_to_dq);
        }
    }
}

// One pass takes five products to two passes' seven, unless it leaves too many threads idle.
static bool takes_one_pass(const llmc_attention *op) {
    int64_t tasks = op->batch * op->kv_heads;
    return op->dtype == LLMC_F32 && 5 * llmc_round_up(tasks, llmc_cpu_threads()) <= 7 * tasks;
}

llmc_status llmc_cpu_attention_backward(const llmc_context *context, const llmc_attention *op,
                                        llmc_error *error) {
    (void)error;
    bool one_pass = takes_one_pass(op);
    int64_t span = one_pass ? op->key_length : LLMC_TILE_TOKENS;
    int64_t key_tasks = op->batch * op->kv_heads * llmc_ceil_div(op->key_length, span);
    int64_t query_tiles = llmc_query_tile_count(op), query_tasks = one_pass ? 0 : query_tiles;
#pragma omp parallel if (llmc_attention_is_large(op))
    {
#pragma omp for
        for (int64_t index = 0; index < query_tiles; index++) {
            prepare_queries(llmc_query_tile(context, op, index), context->workspace, one_pass);
        }
#pragma omp for schedule(dynamic) nowait
        for (int64_t index = 0; index < key_tasks; index++) {
            run_key_task(context, op, index, span, one_pass);
        }
#pragma omp for schedule(dynamic) nowait
        for (int64_t index = 0; index < query_tasks; index++) {
            query_gradients(llmc_query_tile(context, op, index), context->workspace);
        }
    }
    return LLMC_OK;
}
