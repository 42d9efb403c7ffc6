// Attention by online softmax: a tile of queries meets each tile of keys in turn, and its sums
// are scaled down whenever a higher score appears.
#include "llmc/cpu/attention.h"

typedef struct running_softmax {
    float peaks[LLMC_TILE_TOKENS], totals[LLMC_TILE_TOKENS];
    _Alignas(64) float sums[LLMC_TILE_TOKENS * LLMC_SLICE_COLUMNS];
} running_softmax;

static void add_keys(const llmc_attention_tile *tile, running_softmax *running) {
    _Alignas(64) float scores[LLMC_TILE_TOKENS * LLMC_TILE_TOKENS];
    llmc_tile_scores(tile, scores);
    for (int64_t i = 0; i < tile->queries; i++) {
        float *row = scores + i * LLMC_TILE_TOKENS;
        float highest = tile->kernels->maximum(row, LLMC_TILE_TOKENS);
        if (highest > running->peaks[i]) {
            if (running->totals[i] != 0) {
                float factor = expf(running->peaks[i] - highest);
                running->totals[i] *= factor;
                llmc_scale(running->sums + i * tile->columns, tile->columns, factor);
            }
            running->peaks[i] = highest;
        }
        running->totals[i] +=
            tile->kernels->exponentiate(row, LLMC_TILE_TOKENS, running->peaks[i], NULL);
    }
    llmc_add_by_query(tile, scores, &tile->op->v, running->sums, tile->columns);
}

static void attend(llmc_attention_tile tile) {
    running_softmax running;
    for (int i = 0; i < LLMC_TILE_TOKENS; i++) running.peaks[i] = -INFINITY, running.totals[i] = 0;
    llmc_zero(running.sums, LLMC_F32, tile.queries * tile.columns);
    for (int64_t key = llmc_first_key_tile(&tile); llmc_select_keys(&tile, key); key += tile.keys) {
        add_keys(&tile, &running);
    }
    float *log_sum_exp = tile.op->log_sum_exp;
    for (int64_t i = 0; i < tile.queries; i++) {
        float total = running.totals[i];
        if (total != 0) llmc_scale(running.sums + i * tile.columns, tile.columns, 1 / total);
        if (log_sum_exp) log_sum_exp[llmc_query_index(&tile) + i] = running.peaks[i] + logf(total);
    }
    llmc_store_slice(&tile, running.sums, tile.queries, llmc_query_rows(&tile, &tile.op->out));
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
