// Cases for linear layers in FP8: the forward and the backward pass of one layer.
#include "dev/tests/ops/reference.h"

// Rounding errs by 2.65% in E4M3 and 5.3% in E5M2, root mean square, and a product's two operands
// add their squares: 3.75% forward and 5.9% backward. A wrong scale errs by 50% or more.
#define FORWARD_TOLERANCE 0.045
#define BACKWARD_TOLERANCE 0.07
// Scales are powers of two, so only subnormals, the sums and the result's own rounding set a
// product apart from that of the operands rounded to these bits.
#define ROUNDED_TOLERANCE 0.01
enum { E4M3_BITS = 4, E5M2_BITS = 3, FEWEST_KEPT_ROWS = 64 };

typedef enum operand { NOWHERE, IN, WEIGHT, DOUT } operand;

typedef struct fp8_spec {
    int64_t rows, inputs, outputs;
    llmc_activation before, after;
    double magnitude; // of in and dout; 0: 1
    double spike;     // in deviations: one element of the spiked operand
    operand spiked;
    bool bias, accumulate, zero_dout;
    bool frozen; // the layer is run again, with no dweight
} fp8_spec;

typedef struct fp8_case {
    const fp8_spec *spec;
    double magnitude;
    op_tensor *in, *weight, *bias, *dout;
    op_tensor activated; // what the products take in place of `in`
} fp8_case;

typedef struct fp8_results {
    op_tensor *kept, *out, *din, *dweight, *dbias;
} fp8_results;

static op_tensor *make_operand(op_suite *suite, const fp8_spec *spec, operand which, int64_t rows,
                               int64_t columns, double deviation) {
    static const char *const NAMES[] = {[IN] = "in", [WEIGHT] = "weight", [DOUT] = "dout"};
    op_tensor *tensor = op_input(suite, NAMES[which], LLMC_BF16, rows, columns, deviation);
    if (spec->spiked != which) return tensor;
    tensor->values[op_between(&suite->now.dice, 0, rows * columns - 1)] = spec->spike * deviation;
    op_store(suite, tensor);
    return tensor;
}

static fp8_case make_case(op_suite *suite, const fp8_spec *spec) {
    fp8_case c = {spec, .magnitude = spec->magnitude ? spec->magnitude : 1};
    c.in = make_operand(suite, spec, IN, spec->rows,
                        op_preactivation_width(spec->before, spec->inputs), c.magnitude);
    c.weight = make_operand(suite, spec, WEIGHT, spec->outputs, spec->inputs,
                            1.5 / sqrt((double)spec->inputs));
    c.dout = make_operand(suite, spec, DOUT, spec->rows,
                          spec->outputs / op_preactivation_width(spec->after, 1),
                          spec->zero_dout ? 0 : c.magnitude);
    if (spec->bias) c.bias = op_input(suite, "bias", LLMC_BF16, 1, spec->outputs, c.magnitude / 2);
    c.activated = (op_tensor){.rows = spec->rows, .columns = spec->inputs};
    c.activated.values = spec->before ? op_activate(suite, spec->before, c.in) : c.in->values;
    return c;
}

static fp8_results place_results(op_suite *suite, const fp8_case *c) {
    const fp8_spec *spec = c->spec;
    fp8_results results = {.out = op_output(suite, "out", LLMC_BF16, spec->rows, spec->outputs)};
    results.din = op_output(suite, "din", LLMC_BF16, spec->rows, spec->inputs);
    results.dweight = op_output(suite, "dweight", LLMC_F32, spec->outputs, spec->inputs);
    // As large as what is added, so that rounding cannot hide its loss.
    if (spec->accumulate) op_randomize(suite, results.dweight, 0, sqrt((double)spec->rows) / 2);
    if (spec->bias) results.dbias = op_gradient(suite, "dbias", spec->outputs, 1, spec->accumulate);
    return results;
}

static void run_layer(op_suite *suite, const fp8_case *c, fp8_results into) {
    const fp8_spec *spec = c->spec;
    llmc_fp8_linear op = {spec->rows,
                          spec->inputs,
                          spec->outputs,
                          .in = c->in->data,
                          .before = spec->before,
                          .kept = op_data(into.kept),
                          .weight = c->weight->data,
                          .bias = op_data(c->bias),
                          .out = into.out->data,
                          .after = spec->after,
                          .dout = c->dout->data,
                          .din = into.din->data,
                          .dweight = op_data(into.dweight),
                          .dbias = op_data(into.dbias),
                          .accumulate = spec->accumulate};
    op_reserve_workspaces(suite, llmc_cuda_sizing.fp8_linear(&op), 1);
    OP_RUN_SLOT(suite, fp8_forward, &op, into.out, into.kept);
    if (into.kept) op.in = op_output(suite, "unread", LLMC_BF16, spec->rows, c->in->columns)->data;
    OP_RUN_SLOT(suite, fp8_backward, &op, into.din, into.dweight, into.dbias);
}

// Where float64 is not finite the result must not be, and the rest of it may be anything.
static void expect(op_suite *suite, const op_tensor *tensor, const double *wanted,
                   op_limits limits) {
    if (suite->now.stopped) return;
    const double *got = op_fetch(suite, tensor);
    int64_t infinite = 0, hidden = 0;
    for (int64_t i = 0; i < tensor->rows * tensor->columns; i++) {
        infinite += !isfinite(wanted[i]);
        hidden += !isfinite(wanted[i]) && isfinite(got[i]);
    }
    if (hidden) op_fail(suite, "%s hides %lld infinities", tensor->name, (long long)hidden);
    if (!infinite) op_compare(suite, tensor, got, wanted, limits);
}

static void expect_products(op_suite *suite, const op_tensor operands[3], const op_tensor *bias,
                            fp8_results got, op_limits forward, op_limits backward) {
    const op_tensor *in = &operands[0], *weight = &operands[1], *dout = &operands[2];
    expect(suite, got.out, op_project(suite, in, weight, bias), forward);
    double *din = op_doubles(suite, in->rows * in->columns);
    op_add_product(din, dout->values, weight->values, in->rows, in->columns, weight->rows);
    expect(suite, got.din, din, backward);
    double *dweight = op_initial(suite, got.dweight);
    op_add_transposed_product(dweight, dout->values, in->values, weight->rows, in->columns,
                              in->rows);
    expect(suite, got.dweight, dweight, backward);
}

static op_tensor rounded(op_suite *suite, op_tensor tensor, int bits) {
    tensor.values = op_initial(suite, &tensor);
    for (int64_t i = 0; i < tensor.rows * tensor.columns; i++) {
        int exponent;
        double whole = nearbyint(ldexp(frexp(tensor.values[i], &exponent), bits));
        tensor.values[i] = ldexp(whole, exponent - bits);
    }
    return tensor;
}

static void expect_results(op_suite *suite, const fp8_case *c, fp8_results got) {
    const fp8_spec *spec = c->spec;
    op_tensor dout = *c->dout, out = *got.out;
    if (spec->after) {
        out.values = op_fetch(suite, &out);
        dout.values = op_activate_backward(suite, spec->after, &out, dout.values);
        dout.columns = spec->outputs;
    }
    suite->now.step = "against float64";
    op_limits backward = {.tolerance = spec->zero_dout ? 0 : BACKWARD_TOLERANCE};
    expect_products(suite, (op_tensor[]){c->activated, *c->weight, dout}, c->bias, got,
                    (op_limits){.tolerance = FORWARD_TOLERANCE}, backward);
    if (got.dbias) {
        double *dbias = op_initial(suite, got.dbias);
        op_add_column_sums(dbias, dout.values, spec->rows, spec->outputs);
        // A slope comes from the GPU's approximate tanh.
        double tolerance = op_summing(suite, spec->rows) + (spec->after ? 3e-3 : 0);
        expect(suite, got.dbias, dbias,
               (op_limits){tolerance, .floor = c->magnitude * sqrt((double)spec->rows) / 2});
    }
    if (spec->spiked == IN && isfinite(spec->spike)) {
        // The other rows are subnormal in E4M3 now, in steps of half a deviation, but not lost.
        suite->now.step = "beside the spike";
        expect(suite, got.out, op_project(suite, &c->activated, c->weight, c->bias),
               (op_limits){0.08, .typical_share = 1e-9});
    }
    if (spec->before || spec->after || spec->spiked) return;
    suite->now.step = "against rounded operands";
    op_tensor operands[] = {rounded(suite, *c->in, E4M3_BITS),
                            rounded(suite, *c->weight, E4M3_BITS), rounded(suite, dout, E5M2_BITS)};
    op_limits tight = {.tolerance = ROUNDED_TOLERANCE};
    expect_products(suite, operands, c->bias, got, tight, tight);
}

static void check_keeping(op_suite *suite, const fp8_case *c, fp8_results recast) {
    fp8_results again = {.kept =
                             op_output(suite, "kept", LLMC_BF16, c->spec->rows, c->spec->inputs)};
    again.out = op_place_like(suite, recast.out);
    again.din = op_place_like(suite, recast.din);
    again.dweight = op_place_like(suite, recast.dweight);
    again.dbias = op_place_like(suite, recast.dbias);
    run_layer(suite, c, again);
    suite->now.step = "kept";
    op_expect(suite, again.out, op_fetch(suite, recast.out), (op_limits){0});
    op_expect(suite, again.din, op_fetch(suite, recast.din), (op_limits){0});
    op_expect(suite, again.dweight, op_fetch(suite, recast.dweight), (op_limits){0});
    if (recast.dbias) op_expect(suite, again.dbias, op_fetch(suite, recast.dbias), (op_limits){0});
}

static void check_frozen(op_suite *suite, const fp8_case *c, fp8_results trained) {
    fp8_results frozen = {.out = op_place_like(suite, trained.out)};
    frozen.din = op_place_like(suite, trained.din);
    frozen.dbias = op_place_like(suite, trained.dbias);
    run_layer(suite, c, frozen);
    suite->now.step = "no dweight";
    op_expect(suite, frozen.din, op_fetch(suite, trained.din), (op_limits){0});
    if (frozen.dbias)
        op_expect(suite, frozen.dbias, op_fetch(suite, trained.dbias), (op_limits){0});
}

static bool has_fp8(const op_suite *suite) {
    return suite->device->backend->fp8_forward && suite->device->info.compute_capability >= 89;
}

static void check_fp8_linear(op_suite *suite, const void *spec) {
    if (!has_fp8(suite)) return; // a CPU that follows
    fp8_case c = make_case(suite, spec);
    fp8_results results = place_results(suite, &c);
    run_layer(suite, &c, results);
    expect_results(suite, &c, results);
    if (c.spec->frozen) check_frozen(suite, &c, results);
    if (c.spec->rows >= FEWEST_KEPT_ROWS) check_keeping(suite, &c, results);
}

static void add_case(op_suite *suite, op_tier tier, const fp8_spec *spec) {
    static const char *const SPIKES[] = {"", "spike_in", "spike_weight", "spike_dout"};
    op_text text = {{0}};
    op_append(&text, "before=%s after=%s rows=%lld inputs=%lld outputs=%lld",
              op_activation_name(spec->before), op_activation_name(spec->after),
              (long long)spec->rows, (long long)spec->inputs, (long long)spec->outputs);
    op_flag(&text, "bias", spec->bias);
    op_flag(&text, "accumulate", spec->accumulate);
    op_flag(&text, "frozen", spec->frozen);
    op_flag(&text, "zero_dout", spec->zero_dout);
    op_number(&text, "magnitude", spec->magnitude);
    op_number(&text, SPIKES[spec->spiked], spec->spike);
    op_case(suite, tier, LLMC_BF16, check_fp8_linear, spec, &text);
}

void op_fp8_linear_cases(op_suite *suite) {
    static const struct {
        op_tier tier;
        int64_t rows, inputs, outputs;
        size_t variants;
    } SHAPES[] = {
        {OP_SMALL, 131, 144, 176, 23},
        {OP_USUAL, 7, 48, 64, 6},
        {OP_USUAL, 64, 16, 32, 6},
        {OP_USUAL, 65, 272, 48, 8},
        {OP_USUAL, 256, 128, 256, 8},
        {OP_USUAL, 128, 128, 128, 2}, // a missing transposition would still fit
        {OP_GPU, 400, 768, 1040, 6},
        {OP_GPU, 17001, 144, 160, 2}, // more tiles than blocks
    };
    enum { SMALL_VARIANTS = 6 };
    static const fp8_spec VARIANTS[] = {
        {.bias = true, .accumulate = true},
        {.bias = true, .spiked = IN, .spike = 0x1.8p16},
        {.before = LLMC_ACTIVATION_GELU, .bias = true},
        {.before = LLMC_ACTIVATION_SWIGLU, .accumulate = true},
        {.after = LLMC_ACTIVATION_GELU, .bias = true, .accumulate = true},
        {.after = LLMC_ACTIVATION_SWIGLU, .bias = true},
        {0},
        {.before = LLMC_ACTIVATION_GEGLU},
        {.after = LLMC_ACTIVATION_GEGLU, .accumulate = true},
        {.after = LLMC_ACTIVATION_SWIGLU},
        {.magnitude = 1e-8, .bias = true},
        {.magnitude = 1e4, .bias = true},
        {.magnitude = 1e-8, .before = LLMC_ACTIVATION_GELU},
        {.magnitude = 1e4, .before = LLMC_ACTIVATION_SWIGLU},
        {.spiked = IN, .spike = -0x1.8p16},
        {.spiked = WEIGHT, .spike = 0x1.8p16},
        {.spiked = DOUT, .spike = 0x1.8p16},
        {.spiked = DOUT, .spike = -0x1p23, .bias = true}, // beyond E5M2's headroom too
        {.zero_dout = true, .bias = true},
        {.zero_dout = true, .after = LLMC_ACTIVATION_SWIGLU, .accumulate = true},
        {.spiked = IN, .spike = INFINITY},
        {.spiked = IN, .spike = NAN, .before = LLMC_ACTIVATION_GELU},
        {.spiked = WEIGHT, .spike = -INFINITY},
        {.spiked = DOUT, .spike = INFINITY, .bias = true},
        {.spiked = DOUT, .spike = INFINITY, .after = LLMC_ACTIVATION_SWIGLU},
    };
    for (size_t i = 0; has_fp8(suite) && i < LLMC_COUNT(SHAPES); i++) {
        for (size_t j = 0; j < SHAPES[i].variants; j++) {
            fp8_spec spec = VARIANTS[j];
            spec.rows = SHAPES[i].rows;
            spec.inputs = SHAPES[i].inputs;
            spec.outputs = SHAPES[i].outputs;
            // Over so few columns, the rounding beside a spike does not average out.
            if (spec.spiked && spec.outputs < 128) continue;
            add_case(suite, j < SMALL_VARIANTS ? SHAPES[i].tier : OP_USUAL, &spec);
            spec.frozen = true;
            if (i == 0 && j < SMALL_VARIANTS) add_case(suite, OP_SMALL, &spec);
        }
    }
}
