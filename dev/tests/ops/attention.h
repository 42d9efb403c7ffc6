// What the attention cases, their list and their reference share.
#ifndef LLMC_TESTS_OPS_ATTENTION_H
#define LLMC_TESTS_OPS_ATTENTION_H

#include "dev/tests/ops/suite.h"

typedef enum attention_layout {
    LAYOUT_PACKED,      // q, k and v side by side in each token's row, as a projection leaves them
    LAYOUT_DENSE,       // apart, with strides of 0
    LAYOUT_HEADS_FIRST, // [batch, heads, length, head_size]
    LAYOUT_GAPS,        // NaN between heads, tokens and sequences, in multiples of 8
    LAYOUT_MISALIGNED,  // odd gaps, and an odd start
    LAYOUT_KINDS,
} attention_layout;

typedef enum attention_mask {
    MASK_NONE,
    MASK_LEFT,
    MASK_RIGHT,
    MASK_HOLES,
    MASK_BLOCKS,   // runs of 128 keys
    MASK_SEQUENCE, // every key of the first sequence
    MASK_KINDS,
} attention_mask;

typedef struct attention_spec {
    const char *name;
    int64_t batch, length, heads, kv_heads, head_size;
    int64_t earlier_keys; // beyond the queries
    attention_layout layout;
    attention_mask mask;
    int64_t document_length, window;
    float scale;
    double score_mean, score_deviation; // 0: 0 and 1
    int64_t lead;                       // more sequences, which are not checked
    int runs;                           // of the backward pass, beyond the usual two
    bool no_queries;                    // calls leave out the queries, and then their heads
    bool rope;                          // the backward pass is run again, on through RoPE
} attention_spec;

enum { ATTENTION_Q, ATTENTION_K, ATTENTION_V, ATTENTION_OUT, ATTENTION_TENSORS };

typedef struct attention_case {
    const attention_spec *spec;
    int64_t key_length;
    double scale;
    const uint8_t *key_mask;
    const int32_t *document_starts;
    // Rows are (sequence, token, head).
    op_tensor *values[ATTENTION_TENSORS], *gradients[ATTENTION_TENSORS], *log_sum_exp;
} attention_case;

// Rows of a result, each with the norm that it would have if nothing in it cancelled.
typedef struct attention_rows {
    double *values, *floors;
} attention_rows;

typedef struct attention_results {
    attention_rows out, dq, dk, dv;
    double *log_sum_exp;
} attention_results;

attention_results op_attention_reference(op_suite *suite, const attention_case *c);
void op_add_attention(op_suite *suite, op_tier tier, llmc_dtype dtype, attention_spec spec);

#endif
