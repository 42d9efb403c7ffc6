// Cases for rotary positions, with and without the norm of each q and k head.
#include "dev/tests/ops/reference.h"

#define EPSILON 1e-6f

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): fields are in reading order
typedef struct rope_spec {
    op_tier tier;
    int64_t sequences, length, heads, kv_heads, head_size;
    int64_t first, document_length;
    bool norm, accumulate;
    bool frozen[2]; // no gradient for the weight of q, of k
    float offset;
} rope_spec;

typedef struct rope_case {
    const rope_spec *spec;
    llmc_rope rope;
    int64_t turned; // heads in a row: q's and k's
    const int64_t *positions;
    op_tensor *rotations, *weights[2];
    double *gains[2]; // offset + weight
    const double *unnormed;
    op_moments *moments;
} rope_case;

// A packed projection, of which the returned q and k heads alone may change.
static op_tensor *make_heads(op_suite *suite, rope_case *c, const char *name, double deviation) {
    int64_t size = c->spec->head_size, width = (c->turned + c->spec->kv_heads) * size;
    op_tensor *qkv = op_input(suite, name, suite->now.dtype, c->rope.rows, width, deviation);
    op_tensor *heads =
        op_view(suite, name, qkv, (op_layout){{c->rope.rows, c->turned}, {width, size}, size, 0});
    heads->values = op_fetch(suite, heads);
    c->rope.qkv = qkv->data;
    return heads;
}

static void rotate(const rope_case *c, double *head, int64_t index, double direction) {
    int64_t half = c->spec->head_size / 2;
    const double *rotation = c->rotations->values + c->positions[index / c->turned] * 2 * half;
    op_rotate(head, half, rotation, direction);
}

static void check_forward(op_suite *suite, rope_case *c) {
    llmc_dtype dtype = suite->now.dtype;
    int64_t size = c->spec->head_size;
    op_tensor *heads = make_heads(suite, c, "qkv", c->spec->accumulate ? 0.002 : 1);
    op_tensor *unnormed =
        c->spec->norm ? op_output(suite, "unnormed", dtype, heads->rows, size) : NULL;
    c->rope.unnormed = op_data(unnormed);
    OP_RUN_SLOT(suite, rope_forward, &c->rope, heads, unnormed);

    double *wanted = op_initial(suite, heads);
    c->unnormed = heads->values;
    c->moments = op_allocate(suite, heads->rows, sizeof *c->moments);
    for (int64_t i = 0; i < heads->rows; i++) {
        if (unnormed) {
            const double *gains = c->gains[i % c->turned >= c->spec->heads];
            c->moments[i] = op_normalize(wanted + i * size, heads->values + i * size, gains, size,
                                         false, EPSILON);
        }
        rotate(c, wanted + i * size, i, 1);
    }
    op_expect(suite, heads, wanted, (op_limits){.tolerance = 1e-6 + op_rounding(dtype)});
    op_expect(suite, unnormed, heads->values, (op_limits){0});
}

static void check_backward(op_suite *suite, rope_case *c) {
    const rope_spec *spec = c->spec;
    int64_t size = spec->head_size;
    op_tensor *heads = make_heads(suite, c, "dqkv", 1), *dweights[2] = {NULL, NULL};
    double *sums[2] = {NULL, NULL};
    for (int k = 0; spec->norm && k < 2; k++) {
        sums[k] = op_doubles(suite, size);
        if (spec->frozen[k]) continue;
        dweights[k] = op_gradient(suite, k ? "dk_weight" : "dq_weight", size, 1, spec->accumulate);
        sums[k] = op_initial(suite, dweights[k]);
    }
    c->rope.dq_weight = op_data(dweights[0]);
    c->rope.dk_weight = op_data(dweights[1]);
    OP_RUN_SLOT(suite, rope_backward, &c->rope, heads, dweights[0], dweights[1]);

    double *unturned = op_initial(suite, heads), *floors = op_doubles(suite, heads->rows);
    double *wanted = spec->norm ? op_doubles(suite, heads->rows * size) : unturned;
    for (int64_t i = 0; i < heads->rows; i++) {
        rotate(c, unturned + i * size, i, -1);
        if (!spec->norm) continue;
        int k = i % c->turned >= spec->heads;
        floors[i] =
            op_normalize_backward(wanted + i * size, sums[k], unturned + i * size,
                                  c->unnormed + i * size, c->gains[k], size, false, c->moments[i]);
    }
    op_expect(suite, heads, wanted,
              (op_limits){.tolerance = 1e-6 + op_rounding(heads->dtype), .row_floors = floors});
    for (int k = 0; k < 2; k++) {
        double terms = (double)(c->rope.rows * (k ? spec->kv_heads : spec->heads));
        op_expect(suite, dweights[k], sums[k],
                  (op_limits){.tolerance = 2e-6 + 5e-8 * sqrt(terms), .floor = sqrt(terms)});
    }
}

static void check_rope(op_suite *suite, const void *untyped) {
    const rope_spec *spec = untyped;
    llmc_dtype dtype = suite->now.dtype;
    int64_t rows = spec->sequences * spec->length, size = spec->head_size;
    rope_case c = {.spec = spec, .turned = spec->heads + spec->kv_heads};
    c.rope = (llmc_rope){dtype,
                         rows,
                         spec->heads,
                         spec->kv_heads,
                         size,
                         .positions = {spec->length, spec->first, NULL},
                         .weight_offset = spec->offset,
                         .epsilon = EPSILON,
                         .accumulate = spec->accumulate};
    c.positions = op_positions(suite, &c.rope.positions, rows, spec->document_length);
    c.rotations = op_rotations(suite, spec->first + spec->length, size);
    c.rope.rotations = c.rotations->data;
    for (int k = 0; spec->norm && k < 2; k++) {
        op_tensor *weight = op_output(suite, k ? "k_weight" : "q_weight", dtype, 1, size);
        c.weights[k] = op_randomize(suite, weight, 1 - spec->offset, 0.3);
        c.gains[k] = op_initial(suite, weight);
        for (int64_t i = 0; i < size; i++) c.gains[k][i] += spec->offset;
    }
    c.rope.q_weight = op_data(c.weights[0]);
    c.rope.k_weight = op_data(c.weights[1]);
    op_reserve_layer_workspace(
        suite, (llmc_layer_shape){.rows = rows, .width = spec->heads * size, .head_size = size});
    check_forward(suite, &c);
    check_backward(suite, &c);
}

void op_rope_cases(op_suite *suite) {
    static const rope_spec SPECS[] = {
        {OP_USUAL, 1, 1, 1, 1, 2, .first = 0},
        {OP_SMALL, 2, 7, 3, 1, 6, .first = 0},
        {OP_SMALL, 2, 19, 14, 2, 64, .document_length = 5},
        {OP_SMALL, 1, 9, 4, 2, 128, .first = 0},
        {OP_USUAL, 1, 1, 9, 3, 64, .first = 511},
        {OP_USUAL, 3, 33, 32, 4, 16, .first = 4},
        {OP_USUAL, 2, 21, 4, 4, 80, .document_length = 3},
        {OP_USUAL, 2, 11, 6, 2, 96, .first = 0},
        {OP_USUAL, 1, 13, 2, 1, 256, .first = 0},
        {OP_USUAL, 2, 5, 2, 2, 100, .first = 0},
        {OP_GPU, 2, 515, 8, 2, 64, .document_length = 150},
    };
    enum { PLAIN, NORM, ACCUMULATE, FROZEN_Q, FROZEN_K, VARIANTS };
    for (size_t i = 0; i < VARIANTS * LLMC_COUNT(SPECS); i++) {
        rope_spec spec = SPECS[i / VARIANTS];
        size_t variant = i % VARIANTS;
        if (variant >= FROZEN_Q && spec.tier != OP_SMALL) continue;
        spec.norm = variant != PLAIN;
        spec.accumulate = variant == ACCUMULATE;
        spec.offset = variant == ACCUMULATE || variant == FROZEN_K ? 1 : 0;
        spec.frozen[0] = variant == FROZEN_Q;
        spec.frozen[1] = variant == FROZEN_K;
        op_text text = {{0}};
        op_append(&text, "B=%lld T=%lld heads=%lld:%lld size=%lld", (long long)spec.sequences,
                  (long long)spec.length, (long long)spec.heads, (long long)spec.kv_heads,
                  (long long)spec.head_size);
        op_number(&text, "first", (double)spec.first);
        op_number(&text, "documents", (double)spec.document_length);
        op_flag(&text, "qk_norm", spec.norm);
        op_number(&text, "offset", spec.offset);
        op_flag(&text, "accumulate", spec.accumulate);
        op_flag(&text, "frozen_q", spec.frozen[0]);
        op_flag(&text, "frozen_k", spec.frozen[1]);
        op_layer_case(suite, spec.tier, check_rope, &spec, &text);
    }
}
