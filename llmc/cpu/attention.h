// What attention's two directions share: tiles of queries by keys, and their masked scores.
#ifndef LLMC_CPU_ATTENTION_H
#define LLMC_CPU_ATTENTION_H

#include "llmc/cpu/gemm.h"

enum {
    LLMC_TILE_TOKENS = 64, // queries, and keys; tiles start at multiples of it
    // Sums over tiles are kept for this many of a head's columns. Wider heads take several passes.
    LLMC_SLICE_COLUMNS = 128,
};

typedef struct llmc_attention_tile {
    const llmc_cpu_kernels *kernels;
    const llmc_attention *op;
    int64_t batch, head, kv_head;
    int64_t first_query, queries;
    int64_t first_key, keys;
    int64_t first_column, columns; // the slice
} llmc_attention_tile;

// Tile number `index` of all batches, heads and queries, with no keys yet. Within a head, the
// queries that see the most keys come first, which balances the threads.
llmc_attention_tile llmc_query_tile(const llmc_context *context, const llmc_attention *op,
                                    int64_t index);

static inline int64_t llmc_query_tile_count(const llmc_attention *op) {
    return op->batch * op->heads * llmc_ceil_div(op->query_length, LLMC_TILE_TOKENS);
}

static inline bool llmc_attention_is_large(const llmc_attention *op) {
    return op->batch * op->heads * op->query_length * op->head_size >
           4 * LLMC_PARALLEL_ELEMENTS / op->key_length;
}

// Each of these moves the tile, and says whether anything is left there.
bool llmc_select_slice(llmc_attention_tile *tile, int64_t first_column);
bool llmc_select_queries(llmc_attention_tile *tile, int64_t first_query);
// Leaves out the keys after the last that any of the tile's queries sees.
bool llmc_select_keys(llmc_attention_tile *tile, int64_t first_key);
// Where the first tile of keys starts that any of the tile's queries sees.
int64_t llmc_first_key_tile(const llmc_attention_tile *tile);

// The tile's rows, [queries or keys, head_size], of a tensor shaped like q or like k.
llmc_matrix llmc_query_rows(const llmc_attention_tile *tile, const llmc_heads *tensor);
llmc_matrix llmc_key_rows(const llmc_attention_tile *tile, const llmc_heads *tensor);

// The tile's first query in a [batch, heads, query_length] tensor.
static inline int64_t llmc_query_index(const llmc_attention_tile *tile) {
    return (tile->batch * tile->op->heads + tile->head) * tile->op->query_length +
           tile->first_query;
}

// A tile's products, scores and weights are [queries, keys], in rows of LLMC_TILE_TOKENS.
static inline llmc_matrix llmc_tile_matrix(const float *values) {
    return llmc_rows_of(values, LLMC_F32, LLMC_TILE_TOKENS);
}

// products = by_query * by_key^T
void llmc_tile_products(const llmc_attention_tile *tile, const llmc_heads *by_query,
                        const llmc_heads *by_key, float *products);
// scale * q * k^T, with -inf where a key is hidden, up to the end of each row
void llmc_tile_scores(const llmc_attention_tile *tile, float *scores);
// sums, [queries, slice] += weights * by_key
void llmc_add_by_query(const llmc_attention_tile *tile, const float *weights,
                       const llmc_heads *by_key, float *sums, int64_t sums_stride);
// Rounds sums, in rows of the slice's width, into that slice of `count` rows.
void llmc_store_slice(const llmc_attention_tile *tile, const float *sums, int64_t count,
                      llmc_matrix rows);

#endif
