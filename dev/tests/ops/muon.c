// Cases for Muon's update, against the iteration as torch.optim.Muon writes it.
#include "dev/tests/ops/reference.h"
#include "llmc/newton_schulz.h"

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): fields are in reading order
typedef struct muon_spec {
    op_tier tier;
    int64_t n, m, count; // every other matrix is tall
    double gradient_size;
    int64_t offset;
    bool skewed; // the rows' sizes fall as 1 / row, as real gradients' singular values do
} muon_spec;

// In each tensor, the matrices lie end to end.
typedef struct muon_state {
    op_tensor *weights, *master, *gradients, *momentum;
} muon_state;

static bool is_tall(const muon_spec *spec, int64_t matrix) {
    return spec->m > spec->n && matrix % 2;
}

// Where element `at` of a matrix's wide form is stored.
static int64_t stored_at(const muon_spec *spec, int64_t matrix, int64_t at) {
    int64_t within = is_tall(spec, matrix) ? at % spec->m * spec->n + at / spec->m : at;
    return matrix * spec->n * spec->m + within;
}

static op_tensor *state_tensor(op_suite *suite, const muon_spec *spec, const char *name,
                               llmc_dtype dtype, double deviation) {
    op_layout layout = op_matrix(spec->count * spec->n, spec->m, 0, spec->offset);
    return op_randomize(suite, op_place(suite, name, dtype, layout), 0, deviation);
}

static muon_state make_state(op_suite *suite, const muon_spec *spec) {
    muon_state state = {0};
    state.weights = state_tensor(suite, spec, "weights", suite->now.dtype, 0.02);
    state.master = state_tensor(suite, spec, "master", LLMC_F32, 1);
    state.gradients = state_tensor(suite, spec, "gradients", LLMC_F32, spec->gradient_size);
    state.momentum = state_tensor(suite, spec, "momentum", LLMC_F32, spec->gradient_size / 16);
    for (int64_t matrix = 0; matrix < spec->count; matrix++) {
        for (int64_t i = 0; i < spec->n * spec->m; i++) {
            int64_t at = stored_at(spec, matrix, i), row = i / spec->m;
            double size = (double)(1 + matrix % 3) / (double)(spec->skewed ? 1 + row : 1);
            state.gradients->values[at] *= size;
            state.momentum->values[at] *= size;
            state.master->values[at] = state.weights->values[at];
        }
    }
    op_store(suite, state.master);
    op_store(suite, state.gradients);
    op_store(suite, state.momentum);
    return state;
}

static void orthogonalize(op_suite *suite, double *x, int64_t n, int64_t m) {
    const double a = 3.4445, b = -4.7750, c = 2.0315;
    double *copy = op_doubles(suite, n * m), squares = 0;
    double *gram = op_doubles(suite, n * n), *polynomial = op_doubles(suite, n * n);
    for (int64_t i = 0; i < n * m; i++) squares += x[i] * x[i];
    for (int64_t i = 0; i < n * m; i++) x[i] /= fmax(sqrt(squares), 1e-7);
    for (int step = 0; step < 5; step++) {
        for (int64_t i = 0; i < n * m; i++) copy[i % m * n + i / m] = x[i];
        memset(gram, 0, (size_t)(n * n) * sizeof *gram);
        op_add_product(gram, x, copy, n, n, m);
        for (int64_t i = 0; i < n * n; i++) polynomial[i] = b / c * gram[i];
        op_add_product(polynomial, gram, gram, n, n, n);
        for (int64_t i = 0; i < n * m; i++) copy[i] = c * x[i], x[i] *= a;
        op_add_product(x, polynomial, copy, n, m, n);
    }
}

static void expect_update(op_suite *suite, const muon_spec *spec, const llmc_muon *op,
                          const muon_state *state) {
    int64_t elements = spec->n * spec->m;
    double *w = op_initial(suite, state->master), *m = op_initial(suite, state->momentum);
    double *x = op_doubles(suite, elements);
    for (int64_t matrix = 0; matrix < spec->count; matrix++) {
        for (int64_t i = 0; i < elements; i++) {
            int64_t at = stored_at(spec, matrix, i);
            double g = state->gradients->values[at] * op->gradient_scale;
            m[at] = op->beta * m[at] + (1.0 - op->beta) * g;
            x[i] = op->beta * m[at] + (1.0 - op->beta) * g;
        }
        orthogonalize(suite, x, spec->n, spec->m);
        for (int64_t i = 0; i < elements; i++) {
            double *weight = &w[stored_at(spec, matrix, i)];
            *weight -= op->learning_rate * (op->update_scale * x[i] + op->weight_decay * *weight);
        }
    }
    op_expect(suite, state->momentum, m, (op_limits){.tolerance = 1e-6});
    // PyTorch's iteration in bf16 errs by 1e-2.
    op_expect(suite, state->master, w,
              (op_limits){.tolerance = op->dtype == LLMC_F32 ? 1e-5 : 6e-3});
}

static void point_at(llmc_muon *op, const muon_spec *spec, const muon_state *state, bool master) {
    for (int64_t matrix = 0; matrix < spec->count; matrix++) {
        int64_t first = matrix * spec->n * spec->m;
        op->matrices[matrix] =
            (llmc_muon_matrix){.weights = llmc_element(state->weights->data, op->dtype, first),
                               .master = master ? (float *)state->master->data + first : NULL,
                               .gradients = (float *)state->gradients->data + first,
                               .momentum = (float *)state->momentum->data + first,
                               .first_index = ((int64_t)1 << 33) + first,
                               .tall = is_tall(spec, matrix)};
    }
}

// The master's result, which float64 has vouched for, gives the weights' bits with and without it.
static void expect_rounding(op_suite *suite, const llmc_muon *op, const muon_state *state) {
    double *wanted = op_fetch(suite, state->master);
    bool stochastic = op->dtype == LLMC_BF16 && !op->matrices[0].master;
    for (int64_t i = 0; i < op->count * op->rows * op->columns; i++) {
        uint64_t random =
            llmc_random(op->rounding_key, (uint64_t)(op->matrices[0].first_index + i));
        wanted[i] = stochastic ? llmc_from_bf16(llmc_round_stochastically((float)wanted[i], random))
                               : op_round(op->dtype, wanted[i]);
    }
    op_expect(suite, state->weights, wanted, (op_limits){.discrete = true});
}

static void check_muon(op_suite *suite, const void *untyped) {
    const muon_spec *spec = untyped;
    muon_state state = make_state(suite, spec);
    llmc_muon op = {.dtype = suite->now.dtype,
                    .rows = spec->n,
                    .columns = spec->m,
                    .count = spec->count,
                    .learning_rate = 0.1f,
                    .beta = 0.95f,
                    .update_scale = 0.2f * sqrtf((float)spec->m),
                    .weight_decay = 0.5f,
                    .gradient_scale = 0.37f,
                    .rounding_key = op_draw(&suite->now.dice)};
    op_reserve_workspaces(
        suite, llmc_plan_newton_schulz(op.dtype, op.count, op.rows, op.columns, NULL).bytes, 1);
    point_at(&op, spec, &state, true);
    OP_RUN_SLOT(suite, muon, &op, state.weights, state.master, state.momentum);
    expect_update(suite, spec, &op, &state);
    expect_rounding(suite, &op, &state);

    op_store(suite, state.weights);
    op_store(suite, state.momentum);
    point_at(&op, spec, &state, false);
    OP_RUN_SLOT(suite, muon, &op, state.weights, state.momentum);
    expect_rounding(suite, &op, &state);
}

void op_muon_cases(op_suite *suite) {
    static const muon_spec SPECS[] = {
        {OP_USUAL, 1, 9, 2, .gradient_size = 1},
        {OP_SMALL, 37, 70, 3, .gradient_size = 1},
        {OP_USUAL, 36, 108, 2, .gradient_size = 1e-3},
        {OP_USUAL, 48, 64, 2, .gradient_size = 1, .offset = 1},
        {OP_USUAL, 16, 64, LLMC_MAX_MUON_BATCH, .gradient_size = 1e12},
        {OP_USUAL, 24, 24, 2, .gradient_size = 0},
        {OP_USUAL, 24, 40, 2, .gradient_size = 1e-9}, // below the least norm
        {OP_USUAL, 136, 328, 2, .gradient_size = 1e-4, .skewed = true},
        {OP_SMALL, 264, 400, 2, .gradient_size = 1},
        {OP_GPU, 264, 400, 24, .gradient_size = 1}, // more tiles than clusters
        {OP_GPU, 520, 520, 2, .gradient_size = 1, .skewed = true},
        {OP_GPU, 768, 1280, 1, .gradient_size = 1e-5},
    };
    for (const muon_spec *spec = SPECS; spec < SPECS + LLMC_COUNT(SPECS); spec++) {
        op_text text = {{0}};
        op_append(&text, "%lldx%lld count=%lld gradients=%g", (long long)spec->n,
                  (long long)spec->m, (long long)spec->count, spec->gradient_size);
        op_number(&text, "offset", (double)spec->offset);
        op_flag(&text, "skewed", spec->skewed);
        op_layer_case(suite, spec->tier, check_muon, spec, &text);
    }
}
