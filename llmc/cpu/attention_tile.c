// Tiles of queries by keys: where they lie, which keys they see, and their matmuls.
#include "llmc/cpu/attention.h"

// A query sees keys [first_key_of, end_key_of), less those in the key mask.
static int64_t end_key_of(const llmc_attention_tile *tile, int64_t query) {
    return query + tile->op->key_length - tile->op->query_length + 1;
}

static int64_t first_key_of(const llmc_attention_tile *tile, int64_t query) {
    const llmc_attention *op = tile->op;
    int64_t first = op->window ? llmc_max(end_key_of(tile, query) - op->window, 0) : 0;
    if (!op->document_starts) return first;
    return llmc_max(first, op->document_starts[tile->batch * op->query_length + query]);
}

llmc_attention_tile llmc_query_tile(const llmc_context *context, const llmc_attention *op,
                                    int64_t index) {
    int64_t per_head = llmc_ceil_div(op->query_length, LLMC_TILE_TOKENS);
    llmc_attention_tile tile = {.kernels = llmc_kernels_of(context),
                                .op = op,
                                .batch = index / per_head / op->heads,
                                .head = index / per_head % op->heads};
    tile.kv_head = tile.head / (op->heads / op->kv_heads);
    llmc_select_queries(&tile, (per_head - 1 - index % per_head) * LLMC_TILE_TOKENS);
    return tile;
}

bool llmc_select_slice(llmc_attention_tile *tile, int64_t first_column) {
    tile->first_column = first_column;
    tile->columns = llmc_min(LLMC_SLICE_COLUMNS, tile->op->head_size - first_column);
    return tile->columns > 0;
}

bool llmc_select_queries(llmc_attention_tile *tile, int64_t first_query) {
    tile->first_query = first_query;
    tile->queries = llmc_min(LLMC_TILE_TOKENS, tile->op->query_length - first_query);
    return tile->queries > 0;
}

bool llmc_select_keys(llmc_attention_tile *tile, int64_t first_key) {
    int64_t end = end_key_of(tile, tile->first_query + tile->queries - 1);
    tile->first_key = first_key;
    tile->keys = llmc_min(LLMC_TILE_TOKENS, end - first_key);
    return tile->keys > 0;
}

int64_t llmc_first_key_tile(const llmc_attention_tile *tile) {
    return first_key_of(tile, tile->first_query) / LLMC_TILE_TOKENS * LLMC_TILE_TOKENS;
}

static llmc_matrix rows_at(const llmc_attention_tile *tile, const llmc_heads *tensor, int64_t token,
                           int64_t head) {
    int64_t index = tile->batch * tensor->batch_stride + token * tensor->token_stride +
                    head * tensor->head_stride;
    llmc_dtype dtype = tile->op->dtype;
    return llmc_rows_of(llmc_element(tensor->data, dtype, index), dtype, tensor->token_stride);
}

llmc_matrix llmc_query_rows(const llmc_attention_tile *tile, const llmc_heads *tensor) {
    return rows_at(tile, tensor, tile->first_query, tile->head);
}

llmc_matrix llmc_key_rows(const llmc_attention_tile *tile, const llmc_heads *tensor) {
    return rows_at(tile, tensor, tile->first_key, tile->kv_head);
}

void llmc_tile_products(const llmc_attention_tile *tile, const llmc_heads *by_query,
                        const llmc_heads *by_key, float *products) {
    llmc_gemm gemm = {.rows = tile->queries,
                      .columns = tile->keys,
                      .depth = tile->op->head_size,
                      .a = llmc_query_rows(tile, by_query),
                      .b = llmc_transposed(llmc_key_rows(tile, by_key)),
                      .c = products,
                      .c_stride = LLMC_TILE_TOKENS};
    llmc_gemm_serial(tile->kernels, &gemm);
}

void llmc_tile_scores(const llmc_attention_tile *tile, float *scores) {
    const llmc_attention *op = tile->op;
    llmc_tile_products(tile, &op->q, &op->k, scores);
    for (int64_t i = 0; i < tile->queries; i++) {
        float *row = scores + i * LLMC_TILE_TOKENS;
        int64_t query = tile->first_query + i;
        int64_t end = llmc_min(llmc_max(end_key_of(tile, query) - tile->first_key, 0), tile->keys);
        int64_t first = llmc_min(first_key_of(tile, query) - tile->first_key, end);
        llmc_scale(row, end, op->scale);
        for (int64_t j = 0; j < first; j++) row[j] = -INFINITY;
        for (int64_t j = end; j < LLMC_TILE_TOKENS; j++) row[j] = -INFINITY;
        if (!op->key_mask) continue;
        const uint8_t *mask = op->key_mask + tile->batch * op->key_length + tile->first_key;
        for (int64_t j = 0; j < end; j++) row[j] = mask[j] ? -INFINITY : row[j];
    }
}

void llmc_add_by_query(const llmc_attention_tile *tile, const float *weights,
                       const llmc_heads *by_key, float *sums, int64_t sums_stride) {
    llmc_gemm gemm = {.rows = tile->queries,
                      .columns = tile->columns,
                      .depth = tile->keys,
                      .a = llmc_tile_matrix(weights),
                      .b = llmc_matrix_from(llmc_key_rows(tile, by_key), 0, tile->first_column),
                      .c = sums,
                      .c_stride = sums_stride,
                      .accumulate = true};
    llmc_gemm_serial(tile->kernels, &gemm);
}

void llmc_store_slice(const llmc_attention_tile *tile, const float *sums, int64_t count,
                      llmc_matrix rows) {
    for (int64_t i = 0; i < count; i++) {
        void *to = llmc_element(rows.data, rows.dtype, i * rows.stride + tile->first_column);
        llmc_narrow(sums + i * tile->columns, tile->columns, to, rows.dtype);
    }
}
