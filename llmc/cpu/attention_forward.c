// out = softmax(scale * q * k^T + mask) * v, as in FlashAttention (Dao et al., 2022): a tile of
// queries takes the tiles of keys in turn, and its output is rescaled whenever a row's max rises.
#include "llmc/cpu/attention.h"

typedef struct online_softmax {
    float row_max[LLMC_TILE_TOKENS], row_sum[LLMC_TILE_TOKENS];
    _Alignas(64) float out[LLMC_TILE_TOKENS * LLMC_SLICE_COLUMNS];
} online_softmax;

static void add_keys(const llmc_attention_tile *tile, online_softmax *running) {
    _Alignas(64) float scores[LLMC_TILE_TOKENS * LLMC_TILE_TOKENS];
    llmc_tile_scores(tile, scores);
    for (int64_t i = 0; i < tile->queries; i++) {
        float *row = scores + i * LLMC_TILE_TOKENS;
        float new_max = tile->kernels->maximum(row, LLMC_TILE_TOKENS);
        if (new_max > running->row_max[i]) {
            if (running->row_sum[i] != 0) {
                float rescale = expf(running->row_max[i] - new_max);
                running->row_sum[i] *= rescale;
                llmc_scale(running->out + i * tile->columns, tile->columns, rescale);
            }
            running->row_max[i] = new_max;
        }
        running->row_sum[i] +=
            tile->kernels->exponentiate(row, LLMC_TILE_TOKENS, running->row_max[i], NULL);
    }
    llmc_add_by_query(tile, scores, &tile->op->v, running->out, tile->columns);
}

static void attend(llmc_attention_tile tile) {
    online_softmax running;
    for (int i = 0; i < LLMC_TILE_TOKENS; i++)
        running.row_max[i] = -INFINITY, running.row_sum[i] = 0;
    llmc_zero(running.out, LLMC_F32, tile.queries * tile.columns);
    for (int64_t key = llmc_first_key_tile(&tile); llmc_select_keys(&tile, key); key += tile.keys) {
        add_keys(&tile, &running);
    }
    float *log_sum_exp = tile.op->log_sum_exp;
    for (int64_t i = 0; i < tile.queries; i++) {
        float sum = running.row_sum[i];
        if (sum != 0) llmc_scale(running.out + i * tile.columns, tile.columns, 1 / sum);
        if (log_sum_exp) log_sum_exp[llmc_query_index(&tile) + i] = running.row_max[i] + logf(sum);
    }
    llmc_store_slice(&tile, running.out, tile.queries, llmc_query_rows(&tile, &tile.op->out));
}

llmc_status llmc_cpu_attention_forward(const llmc_context *context, const llmc_attention *op,
                                       llmc_error *error) {
    (void)error;
    int64_t tiles = llmc_query_tile_count(op);
#pragma omp parallel for schedule(dynamic) if (llmc_attention_is_large(op))
    for (int64_t index = 0; index < tiles; index++) {
        llmc_attention_tile tile = llmc_query_tile(context, op, index);
        for (int64_t column = 0; llmc_select_slice(&tile, column); column += tile.columns) {
            attend(tile);
        }
    }
    return LLMC_OK;
}
