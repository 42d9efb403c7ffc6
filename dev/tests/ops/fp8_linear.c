// Cases for linear layers in FP8: the forward and the backward pass of one layer.
#include "dev/tests/ops/fp8.h"
#include "dev/tests/ops/reference.h"

// Scales are powers of two, so only subnormals, the sums and the result's own rounding set a
// product apart from that of the operands rounded to these bits.
#define ROUNDED_TOLERANCE 0.01
enum { E4M3_BITS = 4, E5M2_BITS = 3 };

// ---- FP8 matrices

op_fp8 op_place_fp8(op_suite *suite, const char *name, int64_t rows, int64_t columns,
                    bool is_gradient, op_tensor *within) {
    op_fp8 fp8 = {within, .shape = {.name = name, .rows = rows, .columns = columns}, is_gradient};
    if (!within) fp8.values = op_bytes(suite, name, NULL, (size_t)(rows * columns));
    fp8.unscale = op_output(suite, "unscale", LLMC_F32, 1, 1);
    int64_t stride = within ? columns * (int64_t)within->element_bytes : columns;
    fp8.matrix = (llmc_fp8_matrix){fp8.values->data, stride, fp8.unscale->data};
    return fp8;
}

static double decode(uint8_t byte, bool is_gradient) {
    int bits = (is_gradient ? E5M2_BITS : E4M3_BITS) - 1, bias = is_gradient ? 15 : 7;
    int exponent = (byte & 0x7f) >> bits, mantissa = byte & ((1 << bits) - 1);
    if ((byte & 0x7f) >= (is_gradient ? 0x7c : 0x7f)) return NAN;
    double value = exponent ? ldexp(mantissa + (1 << bits), exponent - 1) : mantissa;
    return ldexp(byte & 0x80 ? -value : value, 1 - bias - bits);
}

// What it holds now, unscaled.
static double *fetch_fp8(op_suite *suite, const op_fp8 *fp8) {
    int64_t rows = fp8->shape.rows, columns = fp8->shape.columns;
    double *values = op_doubles(suite, rows * columns), table[256];
    double unscale = op_fetch(suite, fp8->unscale)[0];
    for (int byte = 0; byte < 256; byte++)
        table[byte] = unscale * decode((uint8_t)byte, fp8->is_gradient);
    const uint8_t *bytes = (const uint8_t *)suite->image + fp8->values->start;
    for (int64_t i = 0; i < rows * columns; i++)
        values[i] = table[bytes[i / columns * fp8->matrix.stride + i % columns]];
    return values;
}

// Where `wanted` is not finite, `got` must not be, and the rest of it may be anything.
static void expect_unhidden(op_suite *suite, const op_tensor *shape, const double *got,
                            const double *wanted, op_limits limits) {
    if (suite->now.stopped) return;
    int64_t infinite = 0, hidden = 0;
    for (int64_t i = 0; i < shape->rows * shape->columns; i++) {
        infinite += !isfinite(wanted[i]);
        hidden += !isfinite(wanted[i]) && isfinite(got[i]);
    }
    if (hidden) op_fail(suite, "%s hides %lld infinities", shape->name, (long long)hidden);
    if (!infinite) op_compare(suite, shape, got, wanted, limits);
}

void op_expect_fp8(op_suite *suite, const op_fp8 *fp8, const double *wanted) {
    op_limits limits = {.tolerance = fp8->is_gradient ? OP_E5M2_TOLERANCE : OP_E4M3_TOLERANCE};
    expect_unhidden(suite, &fp8->shape, fetch_fp8(suite, fp8), wanted, limits);
}

// ---- The layer

typedef enum operand { NOWHERE, IN, WEIGHT, DOUT } operand;

typedef struct fp8_spec {
    int64_t rows, inputs, outputs;
    llmc_activation before, after;
    double magnitude; // of in and dout; 0: 1
    double spike;     // in deviations: one element of the spiked operand
    double mean;      // of all three operands, in deviations: their products then share a sign
    operand spiked;
    bool bias, accumulate, zero_dout;
} fp8_spec;

typedef struct fp8_case {
    const fp8_spec *spec;
    double magnitude;
    op_tensor *in, *weight, *bias, *dout, *preactivation;
    op_fp8 cast_in, cast_dout;
    op_tensor *dbias;
} fp8_case;

// NULL where a run leaves something out.
typedef struct fp8_results {
    op_tensor *kept_weight, *out, *din, *dweight, *dpreactivation_sums;
    op_fp8 activated, dpreactivation;
} fp8_results;

static op_tensor *make_operand(op_suite *suite, const fp8_spec *spec, operand which, int64_t rows,
                               int64_t columns, double deviation) {
    static const char *const NAMES[] = {[IN] = "in", [WEIGHT] = "weight", [DOUT] = "dout"};
    op_tensor *tensor = op_output(suite, NAMES[which], LLMC_BF16, rows, columns);
    op_randomize(suite, tensor, spec->mean * deviation, deviation);
    if (spec->spiked != which) return tensor;
    tensor->values[op_between(&suite->now.dice, 0, rows * columns - 1)] = spec->spike * deviation;
    op_store(suite, tensor);
    return tensor;
}

static void reserve_workspace(op_suite *suite, const llmc_fp8_linear *op) {
    op_reserve_workspaces(suite, llmc_cuda_sizing.fp8_linear(&suite->device->info, op), 1);
}

static op_fp8 cast_operand(op_suite *suite, const op_tensor *x, bool is_gradient, op_tensor *sums,
                           bool accumulate) {
    op_fp8 out = op_place_fp8(suite, x->name, x->rows, x->columns, is_gradient, NULL);
    llmc_fp8_cast op = {x->rows,     x->columns, x->data,
                        is_gradient, out.matrix, .column_sums = op_data(sums),
                        accumulate};
    OP_RUN_SLOT(suite, fp8_cast, &op, out.values, out.unscale, sums);
    return out;
}

static fp8_case make_case(op_suite *suite, const fp8_spec *spec) {
    fp8_case c = {spec, .magnitude = spec->magnitude ? spec->magnitude : 1};
    c.in = make_operand(suite, spec, IN, spec->rows, spec->inputs, c.magnitude);
    c.weight = make_operand(suite, spec, WEIGHT, spec->outputs, spec->inputs,
                            1.5 / sqrt((double)spec->inputs));
    c.dout = make_operand(suite, spec, DOUT, spec->rows, spec->outputs,
                          spec->zero_dout ? 0 : c.magnitude);
    if (spec->bias) {
        c.bias = op_input(suite, "bias", LLMC_BF16, 1, spec->outputs, c.magnitude / 2);
        c.dbias = op_gradient(suite, "dbias", spec->outputs, 1, spec->accumulate);
    }
    if (spec->before) {
        c.preactivation = op_input(suite, "preactivation", LLMC_BF16, spec->rows,
                                   op_preactivation_width(spec->before, spec->inputs), c.magnitude);
    }
    reserve_workspace(suite,
                      &(llmc_fp8_linear){spec->rows, spec->inputs, spec->outputs, .in = {0}});
    c.cast_in = cast_operand(suite, c.in, false, NULL, false);
    c.cast_dout = cast_operand(suite, c.dout, true, c.dbias, spec->accumulate);
    return c;
}

static op_tensor *place_dweight(op_suite *suite, const fp8_spec *spec) {
    op_tensor *dweight = op_output(suite, "dweight", LLMC_F32, spec->outputs, spec->inputs);
    // As large as what is added, so that rounding cannot hide its loss.
    if (spec->accumulate) op_randomize(suite, dweight, 0, sqrt((double)spec->rows) / 2);
    return dweight;
}

static void run_layer(op_suite *suite, const fp8_case *c, fp8_results into) {
    const fp8_spec *spec = c->spec;
    op_tensor *weight_unscale = op_output(suite, "weight_unscale", LLMC_F32, 1, 1);
    llmc_fp8_linear op = {spec->rows,
                          spec->inputs,
                          spec->outputs,
                          .in = c->cast_in.matrix,
                          .weight = c->weight->data,
                          .weight_unscale = weight_unscale->data,
                          .kept_weight = op_data(into.kept_weight),
                          .bias = op_data(c->bias),
                          .out = into.out->data,
                          .after = into.activated.values ? spec->after : LLMC_ACTIVATION_NONE,
                          .activated = into.activated.matrix,
                          .dout = c->cast_dout.matrix,
                          .din = op_data(into.din),
                          .dweight = op_data(into.dweight),
                          .before = into.din ? LLMC_ACTIVATION_NONE : spec->before,
                          .preactivation = op_data(c->preactivation),
                          .dpreactivation = into.dpreactivation.matrix,
                          .dpreactivation_sums = op_data(into.dpreactivation_sums),
                          .accumulate = spec->accumulate};
    reserve_workspace(suite, &op);
    OP_RUN_SLOT(suite, fp8_forward, &op, into.out, into.kept_weight, weight_unscale,
                into.activated.values, into.activated.unscale);
    if (into.kept_weight)
        op.weight = op_output(suite, "unread", LLMC_BF16, spec->outputs, spec->inputs)->data;
    OP_RUN_SLOT(suite, fp8_backward, &op, into.din, into.dweight, weight_unscale,
                into.dpreactivation.values, into.dpreactivation.unscale, into.dpreactivation_sums);
}

static void expect(op_suite *suite, const op_tensor *tensor, const double *wanted,
                   op_limits limits) {
    expect_unhidden(suite, tensor, op_fetch(suite, tensor), wanted, limits);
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

static void expect_column_sums(op_suite *suite, const op_tensor *sums, const double *values,
                               int64_t rows, op_limits limits) {
    double *wanted = op_initial(suite, sums);
    op_add_column_sums(wanted, values, rows, sums->rows);
    limits.tolerance += op_summing(suite, rows);
    limits.floor *= sqrt((double)rows) / 2;
    expect(suite, sums, wanted, limits);
}

static void expect_results(op_suite *suite, const fp8_case *c, fp8_results got) {
    const fp8_spec *spec = c->spec;
    suite->now.step = "against float64";
    op_limits backward = {.tolerance = spec->zero_dout ? 0 : OP_FP8_BACKWARD_TOLERANCE};
    expect_products(suite, (op_tensor[]){*c->in, *c->weight, *c->dout}, c->bias, got,
                    (op_limits){.tolerance = OP_FP8_FORWARD_TOLERANCE}, backward);
    if (c->dbias) {
        expect_column_sums(suite, c->dbias, c->dout->values, spec->rows,
                           (op_limits){.floor = c->magnitude});
    }
    if (spec->spiked == IN && isfinite(spec->spike)) {
        // The other rows are subnormal in E4M3 now, in steps of half a deviation, but not lost.
        suite->now.step = "beside the spike";
        expect(suite, got.out, op_project(suite, c->in, c->weight, c->bias),
               (op_limits){0.08, .typical_share = 1e-9});
    }
    if (spec->spiked) return;
    suite->now.step = "against rounded operands";
    op_tensor operands[] = {rounded(suite, *c->in, E4M3_BITS),
                            rounded(suite, *c->weight, E4M3_BITS),
                            rounded(suite, *c->dout, E5M2_BITS)};
    op_limits tight = {.tolerance = ROUNDED_TOLERANCE};
    expect_products(suite, operands, c->bias, got, tight, tight);
}

// Activation checkpointing casts it again, and needs the same bits.
static void expect_activation(op_suite *suite, const fp8_case *c, fp8_results got) {
    op_tensor out = *got.out, shape = got.activated.shape;
    out.values = op_fetch(suite, &out);
    suite->now.step = "activated";
    op_expect_fp8(suite, &got.activated, op_activate(suite, c->spec->after, &out));

    op_fp8 again = op_place_fp8(suite, "recomputed", shape.rows, shape.columns, false, NULL);
    again.unscale = got.activated.unscale;
    again.matrix.unscale = got.activated.matrix.unscale;
    llmc_fp8_cast op = {shape.rows, shape.columns, out.data, .out = again.matrix, c->spec->after};
    OP_RUN_SLOT(suite, fp8_cast, &op, again.values);
    expect_unhidden(suite, &again.shape, fetch_fp8(suite, &again), fetch_fp8(suite, &got.activated),
                    (op_limits){0});
}

static void expect_activation_gradient(op_suite *suite, const fp8_case *c, fp8_results got,
                                       const op_tensor *din) {
    const fp8_spec *spec = c->spec;
    double *wanted =
        op_activate_backward(suite, spec->before, c->preactivation, op_fetch(suite, din));
    suite->now.step = "dpreactivation";
    op_expect_fp8(suite, &got.dpreactivation, wanted);
    if (!got.dpreactivation_sums) return;
    // A slope comes from the GPU's approximate tanh.
    expect_column_sums(suite, got.dpreactivation_sums, wanted, spec->rows,
                       (op_limits){3e-3, .floor = c->magnitude});
}

// Keeping the weight's cast, and folding in an activation, change no bit of the products.
static void check_as_in_a_model(op_suite *suite, const fp8_case *c, fp8_results plain) {
    const fp8_spec *spec = c->spec;
    fp8_results again = {op_bytes(suite, "kept", NULL, (size_t)(spec->outputs * spec->inputs)),
                         .out = op_place_like(suite, plain.out),
                         .dweight = op_place_like(suite, plain.dweight)};
    if (spec->after) {
        int64_t width = spec->outputs / op_preactivation_width(spec->after, 1);
        again.activated = op_place_fp8(suite, "activated", spec->rows, width, false, NULL);
    }
    if (spec->before) {
        int64_t width = op_preactivation_width(spec->before, spec->inputs);
        again.dpreactivation = op_place_fp8(suite, "dpreactivation", spec->rows, width, true, NULL);
        if (spec->bias)
            again.dpreactivation_sums = op_gradient(suite, "sums", width, 1, spec->accumulate);
    } else {
        again.din = op_place_like(suite, plain.din);
    }
    run_layer(suite, c, again);
    suite->now.step = "kept";
    bool same_kernel = !(llmc_is_gated(spec->after) && spec->bias); // Hopper has none for that
    op_expect(suite, again.out, op_fetch(suite, plain.out),
              (op_limits){.tolerance = same_kernel ? 0 : ROUNDED_TOLERANCE});
    op_expect(suite, again.din, op_fetch(suite, plain.din), (op_limits){0});
    op_expect(suite, again.dweight, op_fetch(suite, plain.dweight), (op_limits){0});
    if (spec->after) expect_activation(suite, c, again);
    if (spec->before) expect_activation_gradient(suite, c, again, plain.din);
}

static void check_frozen(op_suite *suite, const fp8_case *c, fp8_results trained) {
    fp8_results frozen = {.out = op_place_like(suite, trained.out),
                          .din = op_place_like(suite, trained.din)};
    run_layer(suite, c, frozen);
    suite->now.step = "no dweight";
    op_expect(suite, frozen.din, op_fetch(suite, trained.din), (op_limits){0});
}

static void check_fp8_linear(op_suite *suite, const void *untyped) {
    if (!op_has_fp8(suite)) return; // a CPU that follows
    const fp8_spec *spec = untyped;
    fp8_case c = make_case(suite, spec);
    fp8_results plain = {.out = op_output(suite, "out", LLMC_BF16, spec->rows, spec->outputs),
                         .din = op_output(suite, "din", LLMC_BF16, spec->rows, spec->inputs),
                         .dweight = place_dweight(suite, spec)};
    run_layer(suite, &c, plain);
    expect_results(suite, &c, plain);
    check_as_in_a_model(suite, &c, plain);
    if (spec->accumulate) check_frozen(suite, &c, plain);
}

static void add_case(op_suite *suite, op_tier tier, fp8_spec spec) {
    static const char *const SPIKES[] = {"", "spike_in", "spike_weight", "spike_dout"};
    if (llmc_is_gated(spec.after)) spec.outputs = llmc_round_up(spec.outputs, 32);
    op_text text = {{0}};
    op_append(&text, "before=%s after=%s rows=%lld inputs=%lld outputs=%lld",
              op_activation_name(spec.before), op_activation_name(spec.after), (long long)spec.rows,
              (long long)spec.inputs, (long long)spec.outputs);
    op_flag(&text, "bias", spec.bias);
    op_flag(&text, "accumulate", spec.accumulate);
    op_flag(&text, "zero_dout", spec.zero_dout);
    op_number(&text, "magnitude", spec.magnitude);
    op_number(&text, "mean", spec.mean);
    op_number(&text, SPIKES[spec.spiked], spec.spike);
    op_case(suite, tier, LLMC_BF16, check_fp8_linear, &spec, &text);
}

// The tensor cores truncate their sums. Left to themselves, they lose 1% in 2,000 such terms.
static void add_long_sums(op_suite *suite) {
    add_case(suite, OP_GPU, (fp8_spec){48, 64, 14336, .before = LLMC_ACTIVATION_GELU, .mean = 1});
    add_case(suite, OP_GPU, (fp8_spec){48, 64, 1664, .mean = 1});
    add_case(suite, OP_GPU, (fp8_spec){48, 64, 2048, .mean = 1});
    add_case(suite, OP_GPU, (fp8_spec){60000, 32, 48, .mean = 1});
    if (suite->device->info.hopper_kernels)
        add_case(suite, OP_GPU,
                 (fp8_spec){48, 14336, 64, .after = LLMC_ACTIVATION_GELU, .mean = 1});
}

void op_fp8_linear_cases(op_suite *suite) {
    static const struct {
        op_tier tier;
        int64_t rows, inputs, outputs;
        size_t variants;
    } SHAPES[] = {
        {OP_SMALL, 131, 144, 176, SIZE_MAX},
        {OP_USUAL, 7, 48, 64, 6},
        {OP_USUAL, 64, 16, 32, 6},
        {OP_USUAL, 65, 272, 48, 8},
        {OP_USUAL, 256, 128, 256, 8},
        {OP_USUAL, 128, 128, 128, 2}, // a missing transposition would still fit
        {OP_GPU, 400, 768, 1040, 6},
        {OP_GPU, 17001, 144, 160, 4}, // more tiles than blocks, and a dweight in many parts
        {OP_GPU, 12001, 400, 288, 2}, // several tiles for each of Hopper's clusters
        {OP_GPU, 130, 1600, 2368, 2}, // half a last step, and carries
        {OP_GPU, 9000, 1344, 32, 2},
        {OP_GPU, 2200, 1792, 1536, 1}, // dweight's tiles are cut unevenly
    };
    enum { SMALL_VARIANTS = 6 };
    const llmc_activation GELU = LLMC_ACTIVATION_GELU, SWIGLU = LLMC_ACTIVATION_SWIGLU,
                          GEGLU = LLMC_ACTIVATION_GEGLU;
    const fp8_spec VARIANTS[] = {
        {.before = GELU, .after = GELU, .bias = true, .accumulate = true},
        {.before = SWIGLU, .after = SWIGLU},
        {.bias = true, .spiked = IN, .spike = 0x1.8p16, .after = GELU},
        {.bias = true, .spiked = DOUT, .spike = -0x1p26, .before = GELU}, // beyond E5M2's headroom
        {.before = GEGLU, .after = GEGLU, .accumulate = true},
        {.before = SWIGLU, .after = SWIGLU, .bias = true},
        {0},
        {.before = GELU, .after = GELU},
        {.magnitude = 1e-8, .bias = true},
        {.magnitude = 1e4, .bias = true},
        {.magnitude = 1e-8, .before = GELU, .after = GELU},
        {.magnitude = 1e4, .before = SWIGLU, .after = SWIGLU},
        {.spiked = IN, .spike = -0x1.8p16, .after = SWIGLU},
        {.spiked = WEIGHT, .spike = 0x1.8p16},
        {.spiked = DOUT, .spike = 0x1.8p16},
        {.spiked = DOUT, .spike = -0x1p23, .bias = true},
        {.spiked = DOUT, .spike = 0x1p26, .before = SWIGLU},
        {.zero_dout = true, .bias = true},
        {.zero_dout = true, .before = SWIGLU, .accumulate = true},
        {.spiked = IN, .spike = INFINITY},
        {.spiked = IN, .spike = NAN, .after = GELU},
        {.spiked = WEIGHT, .spike = -INFINITY},
        {.spiked = DOUT, .spike = INFINITY, .bias = true},
        {.spiked = DOUT, .spike = INFINITY, .before = SWIGLU},
    };
    if (!op_has_fp8(suite)) return;
    for (size_t i = 0; i < LLMC_COUNT(SHAPES); i++) {
        for (size_t j = 0; j < SHAPES[i].variants && j < LLMC_COUNT(VARIANTS); j++) {
            fp8_spec spec = VARIANTS[j];
            spec.rows = SHAPES[i].rows;
            spec.inputs = SHAPES[i].inputs;
            spec.outputs = SHAPES[i].outputs;
            // Over so few columns, the rounding beside a spike does not average out.
            if (spec.spiked && spec.outputs < 128) continue;
            add_case(suite, j < SMALL_VARIANTS ? SHAPES[i].tier : OP_USUAL, spec);
        }
    }
    add_long_sums(suite);
}
