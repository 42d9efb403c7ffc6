// Cases for linear layers. Each is an MLP: the forward pass of its first layer, then the backward
// pass of its second, which goes on through the first one's activation.
#include "dev/tests/ops/reference.h"

typedef struct linear_spec {
    int64_t rows, width, hidden;
    llmc_activation activation;
    bool bias, accumulate, out_is_f32;
    bool extreme; // the bias takes preactivations to +-10, +-50 and +-1e4
    bool frozen;  // the backward pass is run again, with no dweight
} linear_spec;

typedef struct linear_case {
    const linear_spec *spec;
    op_tensor *preactivation, *activated;
    op_tensor *dout, *weight; // of the second layer
} linear_case;

static int64_t first_outputs(const linear_spec *spec) {
    return op_preactivation_width(spec->activation, spec->hidden);
}

static op_tensor *make_bias(op_suite *suite, const linear_spec *spec) {
    static const double EXTREMES[] = {10, -10, 50, -50, 1e4, -1e4, 0};
    if (!spec->bias) return NULL;
    op_tensor *bias = op_input(suite, "bias", suite->now.dtype, 1, first_outputs(spec), 0.5);
    for (int64_t i = 0; spec->extreme && i < bias->columns; i++) {
        bias->values[i] = EXTREMES[(size_t)i % LLMC_COUNT(EXTREMES)];
    }
    op_store(suite, bias);
    return bias;
}

static void check_forward(op_suite *suite, linear_case *c) {
    const linear_spec *spec = c->spec;
    llmc_dtype dtype = suite->now.dtype;
    int64_t rows = spec->rows, width = spec->width, wide = first_outputs(spec);
    op_tensor *in = op_input(suite, "in", dtype, rows, width, 1);
    op_tensor *weight = op_input(suite, "weight", dtype, wide, width, 1.5 / sqrt((double)width));
    op_tensor *bias = make_bias(suite, spec);
    op_tensor *out = op_output(suite, "out", spec->out_is_f32 ? LLMC_F32 : dtype, rows, wide);
    op_tensor *activated =
        spec->activation ? op_output(suite, "activated", dtype, rows, spec->hidden) : NULL;
    llmc_linear_forward forward = {dtype,
                                   rows,
                                   width,
                                   wide,
                                   .in = in->data,
                                   .weight = weight->data,
                                   .bias = op_data(bias),
                                   .out = out->data,
                                   .out_is_f32 = spec->out_is_f32,
                                   .activation = spec->activation,
                                   .activated = op_data(activated)};
    OP_RUN_SLOT(suite, linear_forward, &forward, out, activated);
    op_expect(
        suite, out, op_project(suite, in, weight, bias),
        (op_limits){.tolerance = op_summing(suite, width) + op_rounding(out->dtype), .floor = 1});
    out->values = op_fetch(suite, out);
    c->preactivation = activated ? out : NULL;
    c->activated = activated ? activated : out;
    if (!activated) return;
    activated->values = op_fetch(suite, activated);
    op_compare(suite, activated, activated->values, op_activate(suite, spec->activation, out),
               (op_limits){.tolerance = 2e-6 + op_rounding(dtype), .floor = 0.3});
}

typedef struct gradients {
    op_tensor *din, *dweight, *dbias;
} gradients;

static void run_backward(op_suite *suite, const linear_case *c, const op_tensor *in,
                         gradients into) {
    const linear_spec *spec = c->spec;
    llmc_linear_backward backward = {suite->now.dtype,
                                     spec->rows,
                                     spec->hidden,
                                     spec->width,
                                     .dout = c->dout->data,
                                     .in = in->data,
                                     .weight = c->weight->data,
                                     .activation = spec->activation,
                                     .preactivation = op_data(c->preactivation),
                                     .recompute_in = in != c->activated,
                                     .din = into.din->data,
                                     .dweight = op_data(into.dweight),
                                     .dbias = op_data(into.dbias),
                                     .accumulate = spec->accumulate};
    OP_RUN_SLOT(suite, linear_backward, &backward, backward.recompute_in ? in : NULL, into.din,
                into.dweight, into.dbias);
}

static void expect_backward(op_suite *suite, const linear_case *c, gradients got) {
    const linear_spec *spec = c->spec;
    int64_t rows = spec->rows, width = spec->width, hidden = spec->hidden;
    double *din = op_doubles(suite, rows * hidden);
    op_add_product(din, c->dout->values, c->weight->values, rows, hidden, width);
    if (c->preactivation)
        din = op_activate_backward(suite, spec->activation, c->preactivation, din);
    // The gradient may be rounded before the activation's slope too.
    double rounding = op_rounding(suite->now.dtype) * (spec->activation ? 1.4 : 1);
    op_expect(suite, got.din, din,
              (op_limits){.tolerance = 1e-6 + op_summing(suite, width) + rounding, .floor = 0.5});

    double *dweight = op_initial(suite, got.dweight);
    op_add_transposed_product(dweight, c->dout->values, c->activated->values, width, hidden, rows);
    op_limits sums = {.tolerance = op_summing(suite, rows), .floor = sqrt((double)rows)};
    op_expect(suite, got.dweight, dweight, sums);
    if (!got.dbias) return;
    double *dbias = op_initial(suite, got.dbias);
    op_add_column_sums(dbias, c->dout->values, rows, width);
    op_expect(suite, got.dbias, dbias, sums);
}

static void check_recomputation(op_suite *suite, const linear_case *c, gradients kept) {
    op_tensor *in =
        op_output(suite, "recomputed", suite->now.dtype, c->spec->rows, c->spec->hidden);
    gradients again;
    again.din = op_place_like(suite, kept.din);
    again.dweight = op_place_like(suite, kept.dweight);
    again.dbias = op_place_like(suite, kept.dbias);
    run_backward(suite, c, in, again);
    suite->now.step = "recompute_in";
    op_expect(suite, in, c->activated->values, (op_limits){0});
    op_expect(suite, again.din, op_fetch(suite, kept.din), (op_limits){0});
    op_expect(suite, again.dweight, op_fetch(suite, kept.dweight), (op_limits){0});
    if (kept.dbias) op_expect(suite, again.dbias, op_fetch(suite, kept.dbias), (op_limits){0});
}

static void check_frozen(op_suite *suite, const linear_case *c, gradients trained) {
    gradients frozen = {.din = op_place_like(suite, trained.din)};
    frozen.dbias = op_place_like(suite, trained.dbias);
    run_backward(suite, c, c->activated, frozen);
    suite->now.step = "no dweight";
    op_expect(suite, frozen.din, op_fetch(suite, trained.din), (op_limits){0});
    if (frozen.dbias)
        op_expect(suite, frozen.dbias, op_fetch(suite, trained.dbias), (op_limits){0});
}

static void check_linear(op_suite *suite, const void *untyped) {
    const linear_spec *spec = untyped;
    llmc_dtype dtype = suite->now.dtype;
    int64_t rows = spec->rows, width = spec->width;
    linear_case c = {.spec = spec};
    op_reserve_layer_workspace(suite, (llmc_layer_shape){.rows = rows, .width = width});
    check_forward(suite, &c);
    if (spec->out_is_f32 || suite->now.failure[0]) return;

    // These change nothing, unless this is a CPU that follows a bf16 case.
    op_store(suite, c.activated);
    if (c.preactivation) op_store(suite, c.preactivation);
    bool follows = suite->now.input_dtype != LLMC_F32 && dtype == LLMC_F32;
    c.dout = op_input(suite, "dout", dtype, rows, width, 1);
    c.weight = op_input(suite, "weight2", dtype, width, spec->hidden, 1 / sqrt((double)width));
    gradients kept = {.din = op_output(suite, "din", dtype, rows, first_outputs(spec))};
    kept.dweight = op_gradient(suite, "dweight", width, spec->hidden, spec->accumulate);
    if (spec->bias) kept.dbias = op_gradient(suite, "dbias", width, 1, spec->accumulate);
    run_backward(suite, &c, c.activated, kept);
    expect_backward(suite, &c, kept);
    if (spec->frozen) check_frozen(suite, &c, kept);
    if (spec->activation && !follows) check_recomputation(suite, &c, kept);
}

// ---- The forward pass with a residual to add, or with RoPE

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): fields are in reading order
typedef struct fused_spec {
    op_tier tier;
    int64_t sequences, length, inputs;
    int64_t heads, kv_heads, head_size; // they give the outputs
    int64_t document_length;
    bool bias, rope;
} fused_spec;

// Fills in the positions and angles, and turns the q and k heads of `wanted` by them.
static void expect_rope(op_suite *suite, const fused_spec *spec, llmc_rope *rope, double *wanted) {
    int64_t size = spec->head_size, turned = spec->heads + spec->kv_heads;
    const int64_t *positions =
        op_positions(suite, &rope->positions, rope->rows, spec->document_length);
    op_tensor *rotations = op_rotations(suite, spec->length, size);
    rope->rotations = rotations->data;
    for (int64_t at = 0; at < rope->rows * turned; at++) {
        int64_t row = at / turned, head = row * (turned + spec->kv_heads) + at % turned;
        op_rotate(wanted + head * size, size / 2, rotations->values + positions[row] * size, 1);
    }
}

static void check_fused(op_suite *suite, const void *untyped) {
    const fused_spec *spec = untyped;
    llmc_dtype dtype = suite->now.dtype;
    int64_t rows = spec->sequences * spec->length, inputs = spec->inputs;
    int64_t wide = (spec->heads + 2 * spec->kv_heads) * spec->head_size;
    op_reserve_layer_workspace(suite, (llmc_layer_shape){.rows = rows, .width = inputs});
    op_tensor *in = op_input(suite, "in", dtype, rows, inputs, 1);
    op_tensor *weight = op_input(suite, "weight", dtype, wide, inputs, 1 / sqrt((double)inputs));
    op_tensor *bias = spec->bias ? op_input(suite, "bias", dtype, 1, wide, 0.5) : NULL;
    op_tensor *residual = spec->rope ? NULL : op_input(suite, "residual", dtype, rows, wide, 1);
    op_tensor *out = op_output(suite, "out", dtype, rows, wide);

    double *wanted = op_project(suite, in, weight, bias);
    for (int64_t i = 0; residual && i < rows * wide; i++) wanted[i] += residual->values[i];
    llmc_rope rope = {dtype,           rows,
                      spec->heads,     spec->kv_heads,
                      spec->head_size, .positions = {spec->length, 0, NULL},
                      .qkv = out->data};
    if (spec->rope) expect_rope(suite, spec, &rope, wanted);
    llmc_linear_forward forward = {dtype,
                                   rows,
                                   inputs,
                                   wide,
                                   .in = in->data,
                                   .weight = weight->data,
                                   .bias = op_data(bias),
                                   .out = out->data,
                                   .residual = op_data(residual),
                                   .rope = spec->rope ? &rope : NULL};
    OP_RUN_SLOT(suite, linear_forward, &forward, out);
    // The product may be rounded before the addition or the rotation too.
    double tolerance = 1e-6 + op_summing(suite, inputs) + 1.4 * op_rounding(dtype);
    op_expect(suite, out, wanted, (op_limits){.tolerance = tolerance, .floor = 1});
}

static void add_fused_cases(op_suite *suite) {
    static const fused_spec SPECS[] = {
        {OP_SMALL, 2, 7, 13, 3, 1, 6, .bias = true},
        {OP_USUAL, 1, 1, 96, 4, 2, 64, .bias = true},
        {OP_USUAL, 3, 43, 72, 2, 2, 32, .document_length = 9},
        // Hopper's own products: ragged tiles, half a tile, and several tiles for each processor
        {OP_SMALL, 2, 130, 712, 4, 1, 64, .document_length = 50, .bias = true},
        {OP_GPU, 1, 300, 704, 3, 2, 128, .document_length = 100},
        {OP_GPU, 1, 260, 704, 3, 1, 40, .bias = true},
        {OP_GPU, 5, 790, 704, 14, 2, 64, .bias = true},
        {OP_GPU, 3, 1100, 768, 8, 1, 128, .bias = false},
    };
    for (size_t i = 0; i < 2 * LLMC_COUNT(SPECS); i++) {
        fused_spec spec = SPECS[i / 2];
        spec.rope = i % 2;
        op_text text = {{0}};
        op_append(&text, "%s rows=%lld inputs=%lld heads=%lld:%lld size=%lld",
                  spec.rope ? "then RoPE" : "residual", (long long)spec.sequences * spec.length,
                  (long long)spec.inputs, (long long)spec.heads, (long long)spec.kv_heads,
                  (long long)spec.head_size);
        op_number(&text, "documents", (double)spec.document_length);
        op_flag(&text, "bias", spec.bias);
        op_layer_case(suite, spec.tier, check_fused, &spec, &text);
    }
}

// ---- The list

static void add_case(op_suite *suite, op_tier tier, const linear_spec *spec) {
    op_text text = {{0}};
    op_append(&text, "%s rows=%lld width=%lld hidden=%lld", op_activation_name(spec->activation),
              (long long)spec->rows, (long long)spec->width, (long long)spec->hidden);
    op_flag(&text, "bias", spec->bias);
    op_flag(&text, "accumulate", spec->accumulate);
    op_flag(&text, "out_is_f32", spec->out_is_f32);
    op_flag(&text, "frozen", spec->frozen);
    op_flag(&text, "extreme", spec->extreme);
    op_layer_case(suite, tier, check_linear, spec, &text);
}

void op_linear_cases(op_suite *suite) {
    static const struct {
        op_tier tier;
        int64_t rows, width, hidden;
        size_t variants;
    } SHAPES[] = {
        {OP_USUAL, 1, 1, 1, 7},
        {OP_SMALL, 5, 7, 13, 7},
        {OP_SMALL, 130, 64, 136, 7},
        {OP_USUAL, 67, 100, 36, 7},
        {OP_USUAL, 1, 768, 257, 4},
        {OP_USUAL, 129, 72, 264, 7},
        {OP_USUAL, 256, 128, 256, 7},
        {OP_USUAL, 9, 1600, 64, 3},
        {OP_USUAL, 7, 24, 4096, 3},
        {OP_USUAL, 3, 12288, 16, 3},
        {OP_USUAL, 3, 16, 12288, 3},
        {OP_USUAL, 1031, 33, 31, 3},
        {OP_GPU, 300, 768, 1024, 3},
        {OP_GPU, 129, 2048, 320, 3},
        {OP_GPU, 2500, 64, 1088, 3},
        {OP_GPU, 8200, 64, 64, 3},
        // Hopper's own products: ragged tiles, and several tiles for each processor
        {OP_SMALL, 260, 712, 264, 2},
        {OP_GPU, 3400, 704, 1288, 1},
        {OP_GPU, 2000, 704, 1096, 2},
        {OP_GPU, 5600, 704, 632, 3},
        // And its weight gradient: in parts, whole, and whole but transposed
        {OP_GPU, 8200, 720, 248, 3},
        {OP_LARGE, 8200, 2296, 888, 1},
        {OP_LARGE, 8200, 888, 2296, 1},
    };
    static const linear_spec VARIANTS[] = {
        {.activation = LLMC_ACTIVATION_GELU, .bias = true, .accumulate = true},
        {.activation = LLMC_ACTIVATION_SWIGLU},
        {.bias = true},
        {.out_is_f32 = true},
        {.accumulate = true},
        {.activation = LLMC_ACTIVATION_GELU},
        {.activation = LLMC_ACTIVATION_SWIGLU, .bias = true, .accumulate = true},
    };
    for (size_t i = 0; i < LLMC_COUNT(SHAPES); i++) {
        for (size_t j = 0; j < SHAPES[i].variants; j++) {
            linear_spec spec = VARIANTS[j];
            spec.rows = SHAPES[i].rows;
            spec.width = SHAPES[i].width;
            spec.hidden = SHAPES[i].hidden;
            add_case(suite, j < 4 ? SHAPES[i].tier : OP_USUAL, &spec);
            linear_spec geglu = spec;
            geglu.activation = LLMC_ACTIVATION_GEGLU;
            if (j == 1) add_case(suite, SHAPES[i].tier, &geglu);
            spec.frozen = true;
            if (SHAPES[i].tier == OP_SMALL && j < 3) add_case(suite, OP_SMALL, &spec);
        }
    }
    for (int activation = LLMC_ACTIVATION_GELU; activation <= LLMC_ACTIVATION_GEGLU; activation++) {
        linear_spec spec = {6, 64, 128, (llmc_activation)activation, .bias = true, .extreme = true};
        add_case(suite, OP_USUAL, &spec);
    }
    add_fused_cases(suite);
}
