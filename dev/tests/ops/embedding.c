// Cases for the token and position embeddings.
#include "dev/tests/ops/reference.h"

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): fields are in reading order
typedef struct embedding_spec {
    op_tier tier;
    int64_t sequences, length, width, vocabulary;
    bool positions;
    int64_t first, document_length;
    double repeated;                      // the share of tokens that are one of three
    bool frozen_tokens, frozen_positions; // no gradient for that table
    float scale;                          // 0: 1
} embedding_spec;

static int32_t *make_tokens(op_suite *suite, const embedding_spec *spec, int64_t rows) {
    int32_t *tokens = op_allocate(suite, rows, sizeof *tokens);
    int64_t last = spec->vocabulary - 1;
    for (int64_t row = 0; row < rows; row++) {
        op_dice *dice = &suite->now.dice;
        tokens[row] = (int32_t)(op_chance(dice, spec->repeated) ? op_between(dice, 0, 2) * last / 2
                                                                : op_between(dice, 0, last));
    }
    tokens[rows - 1] = (int32_t)last;
    return tokens;
}

static void expect_scattered(op_suite *suite, const op_tensor *dtable, double scale,
                             const op_tensor *dout, const int64_t *indices) {
    if (!dtable) return;
    int64_t width = dout->columns;
    double *wanted = op_initial(suite, dtable), *floors = op_doubles(suite, dtable->rows);
    for (int64_t row = 0; row < dout->rows; row++) {
        op_add_scaled(wanted + indices[row] * width, scale, dout->values + row * width, width);
        floors[indices[row]] += scale * scale * (double)width;
    }
    op_take_roots(floors, dtable->rows);
    op_expect(
        suite, dtable, wanted,
        (op_limits){.tolerance = 1e-6 + 5e-8 * sqrt((double)dout->rows), .row_floors = floors});
}

static void check_embedding(op_suite *suite, const void *untyped) {
    const embedding_spec *spec = untyped;
    llmc_dtype dtype = suite->now.dtype;
    int64_t rows = spec->sequences * spec->length, width = spec->width;
    int64_t places = spec->first + spec->length;
    llmc_embedding embedding = {dtype,
                                rows,
                                width,
                                spec->vocabulary,
                                .positions = {spec->length, spec->first, NULL},
                                .token_scale = spec->scale ? spec->scale : 1};
    const int64_t *positions =
        op_positions(suite, &embedding.positions, rows, spec->document_length);
    const int32_t *tokens = make_tokens(suite, spec, rows);
    op_tensor *table = op_input(suite, "token_table", dtype, spec->vocabulary, width, 1);
    op_tensor *position_table =
        spec->positions ? op_input(suite, "position_table", dtype, places, width, 1) : NULL;
    op_tensor *out = op_output(suite, "out", dtype, rows, width);
    embedding.tokens = op_bytes(suite, "tokens", tokens, (size_t)rows * sizeof *tokens)->data;
    embedding.token_table = table->data;
    embedding.position_table = op_data(position_table);
    embedding.out = out->data;
    op_reserve_layer_workspace(suite, (llmc_layer_shape){.rows = rows, .width = width});
    OP_RUN_SLOT(suite, embedding_forward, &embedding, out);

    double *wanted = op_doubles(suite, rows * width);
    int64_t *wide_tokens = op_allocate(suite, rows, sizeof *wide_tokens);
    for (int64_t row = 0; row < rows; row++) {
        wide_tokens[row] = tokens[row];
        for (int64_t i = 0; i < width; i++) {
            double place = position_table ? position_table->values[positions[row] * width + i] : 0;
            double token = embedding.token_scale * table->values[tokens[row] * width + i];
            wanted[row * width + i] = op_round(dtype, token + place);
        }
    }
    op_expect(suite, out, wanted, (op_limits){0});

    op_tensor *dout = op_input(suite, "dout", dtype, rows, width, 1);
    op_tensor *dtable = spec->frozen_tokens
                            ? NULL
                            : op_gradient(suite, "dtoken_table", spec->vocabulary, width, true);
    op_tensor *dpositions = spec->positions && !spec->frozen_positions
                                ? op_gradient(suite, "dposition_table", places, width, true)
                                : NULL;
    embedding.dout = dout->data;
    embedding.dtoken_table = op_data(dtable);
    embedding.dposition_table = op_data(dpositions);
    OP_RUN_SLOT(suite, embedding_backward, &embedding, dtable, dpositions);
    expect_scattered(suite, dtable, embedding.token_scale, dout, wide_tokens);
    expect_scattered(suite, dpositions, 1, dout, positions);
}

void op_embedding_cases(op_suite *suite) {
    static const embedding_spec SPECS[] = {
        {OP_SMALL, 1, 1, 1, 1, .positions = true},
        {OP_SMALL, 3, 17, 13, 257, .positions = true, .repeated = 0.3},
        {OP_SMALL, 2, 40, 64, 100, .positions = true, .document_length = 9},
        {OP_SMALL, 3, 200, 72, 50, .repeated = 0.9},
        {OP_SMALL, 3, 200, 72, 50, .repeated = 0.9, .scale = 34},
        {OP_SMALL, 3, 17, 24, 50, .positions = true, .frozen_tokens = true},
        {OP_SMALL, 3, 17, 24, 50, .positions = true, .frozen_positions = true},
        {OP_USUAL, 1, 1, 768, 300, .positions = true, .first = 37},
        {OP_USUAL, 2, 5, 100, 31, .positions = true, .first = 3},
        {OP_USUAL, 5, 33, 7, 11, .positions = true, .document_length = 2},
        {OP_USUAL, 4, 64, 768, 500, .positions = true, .repeated = 0.5},
        {OP_USUAL, 3, 21, 1600, 97, .positions = true, .document_length = 6},
        {OP_USUAL, 2, 19, 2048, 64, .repeated = 0.2},
        {OP_USUAL, 1, 30, 4096, 40, .document_length = 8},
        {OP_USUAL, 2, 6, 12288, 9, .positions = true},
        {OP_USUAL, 4, 1024, 16, 1, .positions = true},
        {OP_USUAL, 3, 1000, 8, 128256, .repeated = 0.1},
        {OP_GPU, 8, 1024, 128, 5000, .positions = true, .repeated = 0.6, .document_length = 200},
        {OP_GPU, 69, 1024, 8, 70000, .positions = true, .repeated = 0.3},
    };
    for (size_t i = 0; i < LLMC_COUNT(SPECS); i++) {
        const embedding_spec *spec = &SPECS[i];
        op_text text = {{0}};
        op_append(&text, "B=%lld T=%lld D=%lld V=%lld", (long long)spec->sequences,
                  (long long)spec->length, (long long)spec->width, (long long)spec->vocabulary);
        op_flag(&text, "positions", spec->positions);
        op_number(&text, "first", (double)spec->first);
        op_number(&text, "documents", (double)spec->document_length);
        op_number(&text, "repeated", spec->repeated);
        op_number(&text, "scale", spec->scale);
        op_flag(&text, "frozen_tokens", spec->frozen_tokens);
        op_flag(&text, "frozen_positions", spec->frozen_positions);
        op_layer_case(suite, spec->tier, check_embedding, spec, &text);
    }
}
