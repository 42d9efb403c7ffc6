// Layouts of the CUDA back end's workspaces, in plain C. The losses' are in loss/plan.h.
#ifndef LLMC_CUDA_SIZING_H
#define LLMC_CUDA_SIZING_H

#include "llmc/backend.h"
#include "llmc/base/common.h"

// What cuBLASLt wants on Hopper. Between matmuls, kernels keep partial sums in the same bytes.
#define LLMC_MATMUL_WORKSPACE (32 * LLMC_MIB)

// The embedding's backward pass sorts the rows by the table row that they add to.
typedef struct llmc_sort_space {
    int32_t *keys[2], *rows[2];
    void *temporary;
    size_t temporary_bytes;
} llmc_sort_space;

static inline llmc_sort_space llmc_sort_space_in(llmc_carver *carver, int64_t rows) {
    llmc_sort_space space;
    for (int i = 0; i < 2; i++) {
        space.keys[i] = (int32_t *)llmc_carve(carver, rows, sizeof(int32_t));
        space.rows[i] = (int32_t *)llmc_carve(carver, rows, sizeof(int32_t));
    }
    space.temporary_bytes = 4 * LLMC_MIB + 4 * (size_t)rows;
    space.temporary = llmc_carve(carver, (int64_t)space.temporary_bytes, 1);
    return space;
}

typedef struct llmc_attention_space {
    float *delta; // [batch, heads, queries]: each row's sum of dout * out
    // Hopper. [batch, heads, padded queries / 64, 2, 64]: log-sum-exp in base 2, then delta
    float *row_terms;
    uint32_t *visible_keys; // Hopper. [batch, padded keys / 32]: a bit for each key not masked
} llmc_attention_space;

enum { LLMC_ATTENTION_PADDING = 384 }; // a multiple of every tile's length

static inline llmc_attention_space llmc_attention_space_in(llmc_carver *carver,
                                                           const llmc_attention *attention) {
    int64_t queries = llmc_round_up(attention->query_length, LLMC_ATTENTION_PADDING);
    int64_t keys = llmc_round_up(attention->key_length, LLMC_ATTENTION_PADDING);
    llmc_attention_space space;
    space.delta = space.row_terms =
        (float *)llmc_carve(carver, attention->batch * attention->heads * queries * 2, 4);
    space.visible_keys = (uint32_t *)llmc_carve(carver, attention->batch * keys / 32, 4);
    return space;
}

#endif
