// The embedding: a gather forward, and a scatter-add backward.
#include "llmc/cpu/cpu.h"

enum { COLUMN_TILE = 64 };

static void add_to(float *sums, float scale, const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) sums[i] += scale * values[i];
}

llmc_status llmc_cpu_embedding_forward(const llmc_context *context, const llmc_embedding *op,
                                       llmc_error *error) {
    (void)context;
    LLMC_TRY(llmc_require_f32(op->dtype, error));
    const float *tokens = op->token_table, *positions = op->position_table;
    int64_t width = op->width;
#pragma omp parallel for if (op->rows * width > LLMC_PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < op->rows; row++) {
        float *out = (float *)op->out + row * width;
        const float *token = tokens + op->tokens[row] * width;
        for (int64_t i = 0; i < width; i++) out[i] = op->token_scale * token[i];
        if (positions) {
            add_to(out, 1, positions + llmc_position_of(&op->positions, row) * width, width);
        }
    }
    return LLMC_OK;
}

// Threads split the columns, since many rows may add to the same token.
llmc_status llmc_cpu_embedding_backward(const llmc_context *context, const llmc_embedding *op,
                                        llmc_error *error) {
    (void)context;
    LLMC_TRY(llmc_require_f32(op->dtype, error));
    int64_t width = op->width;
#pragma omp parallel for if (op->rows * width > LLMC_PARALLEL_ELEMENTS)
    for (int64_t first = 0; first < width; first += COLUMN_TILE) {
        int64_t count = llmc_min(COLUMN_TILE, width - first);
        for (int64_t row = 0; row < op->rows; row++) {
            const float *dout = (const float *)op->dout + row * width + first;
            if (op->dtoken_table) {
                add_to(op->dtoken_table + op->tokens[row] * width + first, op->token_scale, dout,
                       count);
            }
            if (!op->dposition_table) continue;
            int64_t position = llmc_position_of(&op->positions, row);
            add_to(op->dposition_table + position * width + first, 1, dout, count);
        }
    }
    return LLMC_OK;
}
