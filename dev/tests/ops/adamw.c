// Cases for the optimizer's update.
#include "dev/tests/ops/suite.h"

typedef struct adamw_spec {
    op_tier tier;
    int64_t count, offset;
    double gradient_size; // near epsilon, the update depends on where that is added
    float weight_decay;
    bool master;
} adamw_spec;

typedef struct adamw_state {
    op_tensor *weights, *master, *gradients, *first_moment, *second_moment;
} adamw_state;

static op_tensor *state_tensor(op_suite *suite, const adamw_spec *spec, const char *name,
                               llmc_dtype dtype, double deviation) {
    op_layout layout = op_matrix(spec->count, 1, 0, spec->offset);
    return op_randomize(suite, op_place(suite, name, dtype, layout), 0, deviation);
}

static adamw_state make_state(op_suite *suite, const adamw_spec *spec) {
    adamw_state state = {0};
    double size = spec->gradient_size;
    state.weights = state_tensor(suite, spec, "weights", suite->now.dtype, 0.05);
    state.gradients = state_tensor(suite, spec, "gradients", LLMC_F32, size);
    state.first_moment = state_tensor(suite, spec, "first_moment", LLMC_F32, size / 2);
    state.second_moment = state_tensor(suite, spec, "second_moment", LLMC_F32, size);
    for (int64_t i = 0; i < spec->count; i++) {
        double *second = &state.second_moment->values[i];
        *second = *second * *second + size * size / 10;
        if (i % 11 == 5) *second = state.first_moment->values[i] = state.gradients->values[i] = 0;
    }
    op_store(suite, state.gradients);
    op_store(suite, state.first_moment);
    op_store(suite, state.second_moment);
    if (spec->master) state.master = state_tensor(suite, spec, "master", LLMC_F32, 0.05);
    return state;
}

// An fp32 weight that is off in its last bits may round the other way.
static void expect_stochastic(op_suite *suite, const llmc_adamw *update, const op_tensor *weights,
                              double *wanted) {
    const double *got = op_fetch(suite, weights);
    for (int64_t i = 0; i < update->count; i++) {
        uint64_t random = llmc_random(update->rounding_key, (uint64_t)(update->first_index + i));
        double slack = 1e-6 * (fabs(wanted[i]) + fabs(weights->values[i]) + update->learning_rate);
        double low = llmc_from_bf16(llmc_round_stochastically((float)(wanted[i] - slack), random));
        double high = llmc_from_bf16(llmc_round_stochastically((float)(wanted[i] + slack), random));
        wanted[i] = fmin(fmax(got[i], low), high);
    }
    op_compare(suite, weights, got, wanted, (op_limits){0});
}

static void expect_update(op_suite *suite, const llmc_adamw *update, const adamw_state *state) {
    double *w = op_initial(suite, state->master ? state->master : state->weights);
    double *m = op_initial(suite, state->first_moment),
           *v = op_initial(suite, state->second_moment);
    for (int64_t i = 0; i < update->count; i++) {
        double g = state->gradients->values[i] * update->gradient_scale;
        m[i] = update->beta1 * m[i] + (1.0 - update->beta1) * g;
        v[i] = update->beta2 * v[i] + (1.0 - update->beta2) * g * g;
        double denominator = sqrt(v[i] / update->correction2) + update->epsilon;
        w[i] -= update->learning_rate *
                (m[i] / update->correction1 / denominator + update->weight_decay * w[i]);
    }
    op_limits limits = {.tolerance = 1e-6};
    op_expect(suite, state->first_moment, m, limits);
    op_expect(suite, state->second_moment, v, limits);
    if (state->master) {
        op_expect(suite, state->master, w, limits);
        double *nearest = op_fetch(suite, state->master);
        for (int64_t i = 0; i < update->count; i++)
            nearest[i] = op_round(update->dtype, nearest[i]);
        op_expect(suite, state->weights, nearest, (op_limits){0});
    } else if (update->dtype == LLMC_BF16) {
        expect_stochastic(suite, update, state->weights, w);
    } else {
        op_expect(suite, state->weights, w, limits);
    }
}

static void check_adamw(op_suite *suite, const void *untyped) {
    const adamw_spec *spec = untyped;
    adamw_state state = make_state(suite, spec);
    llmc_adamw update = {.dtype = suite->now.dtype,
                         .count = spec->count,
                         .weights = state.weights->data,
                         .master = op_data(state.master),
                         .gradients = state.gradients->data,
                         .first_moment = state.first_moment->data,
                         .second_moment = state.second_moment->data,
                         .learning_rate = 0.01f,
                         .beta1 = 0.9f,
                         .beta2 = 0.95f,
                         .correction1 = 0.271f,
                         .correction2 = 0.142625f,
                         .epsilon = 1e-8f,
                         .weight_decay = spec->weight_decay,
                         .gradient_scale = 0.37f,
                         .rounding_key = op_draw(&suite->now.dice),
                         .first_index = ((int64_t)1 << 33) + 5};
    op_reserve_layer_workspace(suite, (llmc_layer_shape){0});
    OP_RUN_SLOT(suite, adamw, &update, state.weights, state.master, state.first_moment,
                state.second_moment);
    expect_update(suite, &update, &state);
}

void op_adamw_cases(op_suite *suite) {
    static const adamw_spec SPECS[] = {
        {OP_SMALL, 1, 0, 1, 0.1f, false},       {OP_USUAL, 7, 0, 1, 0, false},
        {OP_SMALL, 4099, 0, 1e-3, 0.1f, false}, {OP_SMALL, 1030, 1, 1, 0.1f, false},
        {OP_USUAL, 65536, 0, 1e-8, 0, false},   {OP_GPU, 1200007, 0, 1e-2, 0.1f, false},
    };
    for (size_t i = 0; i < 2 * LLMC_COUNT(SPECS); i++) {
        adamw_spec spec = SPECS[i / 2];
        spec.master = i % 2;
        op_text text = {{0}};
        op_append(&text, "count=%lld gradients=%g", (long long)spec.count, spec.gradient_size);
        op_number(&text, "offset", (double)spec.offset);
        op_number(&text, "decay", spec.weight_decay);
        op_flag(&text, "master", spec.master);
        op_layer_case(suite, spec.tier, check_adamw, &spec, &text);
    }
}
