// Cases for linear layers with an adapter, forward and then backward; and for NF4.
#include "dev/tests/ops/reference.h"
#include "llmc/nf4.h"

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): fields are in reading order
typedef struct lora_spec {
    op_tier tier;
    int64_t rows, inputs, outputs, rank;
    int64_t parts[LLMC_MAX_LORA_PARTS][2]; // the first output, and how many
    llmc_activation after, before;         // in the forward pass, and in the backward pass
    bool bias, accumulate;
} lora_spec;

typedef struct lora_case {
    const lora_spec *spec;
    llmc_lora lora;
    op_tensor *in, *preactivation, *weight, *a, *hidden;
    op_tensor *b[LLMC_MAX_LORA_PARTS];
    op_tensor spread_b; // on the host alone: all parts' B as one [outputs, parts * rank]
} lora_case;

static void make_adapter(op_suite *suite, lora_case *c) {
    const lora_spec *spec = c->spec;
    llmc_dtype dtype = suite->now.dtype;
    llmc_lora *lora = &c->lora;
    *lora = (llmc_lora){.rank = spec->rank, .scale = 1.5f};
    while (lora->parts < LLMC_MAX_LORA_PARTS && spec->parts[lora->parts][1]) lora->parts++;
    int64_t r = spec->rank, R = llmc_lora_width(lora);
    c->spread_b = (op_tensor){
        .rows = spec->outputs, .columns = R, .values = op_doubles(suite, spec->outputs * R)};
    for (int i = 0; i < lora->parts; i++) {
        int64_t first = spec->parts[i][0], outputs = spec->parts[i][1];
        c->b[i] = op_input(suite, "b", dtype, outputs, r, 0.5 / sqrt((double)r));
        lora->part[i] = (llmc_lora_part){first, outputs, .b = c->b[i]->data};
        for (int64_t row = 0; row < outputs; row++) {
            op_add_scaled(c->spread_b.values + (first + row) * R + i * r, 1,
                          c->b[i]->values + row * r, r);
        }
    }
    c->a = op_input(suite, "a", dtype, R, spec->inputs, 1 / sqrt((double)spec->inputs));
    c->hidden = op_output(suite, "hidden", dtype, spec->rows, R);
    lora->a = c->a->data;
    lora->hidden = c->hidden->data;
}

static double *scaled(op_suite *suite, const double *values, int64_t count, double factor) {
    double *result = op_doubles(suite, count);
    op_add_scaled(result, factor, values, count);
    return result;
}

// The layer's own product may be rounded before the adapter's is added.
static op_limits limits_of(const op_suite *suite, int64_t terms, double roundings) {
    double rounding = roundings * op_rounding(suite->now.dtype);
    return (op_limits){.tolerance = 1e-6 + op_summing(suite, terms) + rounding, .floor = 0.5};
}

static void check_forward(op_suite *suite, lora_case *c) {
    const lora_spec *spec = c->spec;
    llmc_dtype dtype = suite->now.dtype;
    int64_t rows = spec->rows, width = spec->outputs;
    op_tensor *bias = spec->bias ? op_input(suite, "bias", dtype, 1, width, 0.5) : NULL;
    op_tensor *out = op_output(suite, "out", dtype, rows, width), *activated = NULL;
    if (spec->after) {
        activated = op_output(suite, "activated", dtype, rows,
                              width / op_preactivation_width(spec->after, 1));
    }
    llmc_linear_forward forward = {dtype,
                                   rows,
                                   spec->inputs,
                                   width,
                                   .in = c->in->data,
                                   .weight = c->weight->data,
                                   .bias = op_data(bias),
                                   .out = out->data,
                                   .activation = spec->after,
                                   .activated = op_data(activated),
                                   .lora = c->lora};
    OP_RUN_SLOT(suite, linear_forward, &forward, out, activated, c->hidden);
    double *hidden = scaled(suite, op_project(suite, c->in, c->a, NULL), rows * c->hidden->columns,
                            c->lora.scale);
    op_expect(suite, c->hidden, hidden, limits_of(suite, spec->inputs, 1));
    c->hidden->values = op_fetch(suite, c->hidden);
    double *wanted = op_project(suite, c->in, c->weight, bias);
    op_add_scaled(wanted, 1, op_project(suite, c->hidden, &c->spread_b, NULL), rows * width);
    op_expect(suite, out, wanted, limits_of(suite, spec->inputs, 1.4));
    if (!activated) return;
    out->values = op_fetch(suite, out);
    op_expect(suite, activated, op_activate(suite, spec->after, out), limits_of(suite, 1, 1));
}

static void expect_db(op_suite *suite, const lora_case *c, const op_tensor *dout,
                      op_tensor *const *db, op_limits limits) {
    int64_t r = c->lora.rank, R = llmc_lora_width(&c->lora);
    double *all = op_doubles(suite, dout->columns * R);
    op_add_transposed_product(all, dout->values, c->hidden->values, dout->columns, R, dout->rows);
    for (int i = 0; i < c->lora.parts; i++) {
        double *wanted = op_initial(suite, db[i]);
        for (int64_t row = 0; row < db[i]->rows; row++) {
            op_add_scaled(wanted + row * r, 1,
                          all + (c->lora.part[i].first_output + row) * R + i * r, r);
        }
        op_expect(suite, db[i], wanted, limits);
    }
}

static void check_backward(op_suite *suite, lora_case *c) {
    const lora_spec *spec = c->spec;
    llmc_dtype dtype = suite->now.dtype;
    int64_t rows = spec->rows, inputs = spec->inputs, R = llmc_lora_width(&c->lora);
    op_store(suite,
             c->hidden); // this changes nothing, unless this is a CPU that follows a bf16 case
    op_tensor *dout = op_input(suite, "dout", dtype, rows, spec->outputs, 1);
    op_tensor *din =
        op_output(suite, "din", dtype, rows, op_preactivation_width(spec->before, inputs));
    op_tensor *dhidden = op_output(suite, "dhidden", dtype, rows, R);
    op_tensor *da = op_gradient(suite, "da", R, inputs, spec->accumulate),
              *db[LLMC_MAX_LORA_PARTS] = {0};
    llmc_linear_backward backward = {dtype,
                                     rows,
                                     inputs,
                                     spec->outputs,
                                     .dout = dout->data,
                                     .in = c->in->data,
                                     .weight = c->weight->data,
                                     .activation = spec->before,
                                     .preactivation = op_data(c->preactivation),
                                     .din = din->data,
                                     .accumulate = spec->accumulate,
                                     .lora = c->lora};
    backward.lora.dhidden = dhidden->data;
    backward.lora.da = da->data;
    for (int i = 0; i < c->lora.parts; i++) {
        db[i] = op_gradient(suite, "db", c->b[i]->rows, spec->rank, spec->accumulate);
        backward.lora.part[i].db = db[i]->data;
    }
    OP_RUN_SLOT(suite, linear_backward, &backward, din, dhidden, da, db[0], db[1], db[2]);

    double *wanted = op_doubles(suite, rows * R);
    op_add_product(wanted, dout->values, c->spread_b.values, rows, R, spec->outputs);
    op_expect(suite, dhidden, scaled(suite, wanted, rows * R, c->lora.scale),
              limits_of(suite, spec->outputs, 1));
    dhidden->values = op_fetch(suite, dhidden);

    wanted = op_doubles(suite, rows * inputs);
    op_add_product(wanted, dout->values, c->weight->values, rows, inputs, spec->outputs);
    op_add_product(wanted, dhidden->values, c->a->values, rows, inputs, R);
    if (spec->before) wanted = op_activate_backward(suite, spec->before, c->preactivation, wanted);
    op_expect(suite, din, wanted, limits_of(suite, spec->outputs, spec->before ? 1.7 : 1.4));

    op_limits sums = {.tolerance = op_summing(suite, rows), .floor = sqrt((double)rows)};
    wanted = op_initial(suite, da);
    op_add_transposed_product(wanted, dhidden->values, c->in->values, R, inputs, rows);
    op_expect(suite, da, wanted, sums);
    expect_db(suite, c, dout, db, sums);
}

static void check_lora(op_suite *suite, const void *untyped) {
    const lora_spec *spec = untyped;
    llmc_dtype dtype = suite->now.dtype;
    lora_case c = {.spec = spec};
    op_reserve_layer_workspace(suite,
                               (llmc_layer_shape){.rows = spec->rows, .width = spec->inputs});
    c.in = op_input(suite, "in", dtype, spec->rows, spec->inputs, 1);
    c.weight = op_input(suite, "weight", dtype, spec->outputs, spec->inputs,
                        1 / sqrt((double)spec->inputs));
    if (spec->before) {
        c.preactivation = op_input(suite, "preactivation", dtype, spec->rows,
                                   op_preactivation_width(spec->before, spec->inputs), 1);
    }
    make_adapter(suite, &c);
    check_forward(suite, &c);
    if (!suite->now.failure[0]) check_backward(suite, &c);
}

void op_lora_cases(op_suite *suite) {
    const llmc_activation GELU = LLMC_ACTIVATION_GELU, SWIGLU = LLMC_ACTIVATION_SWIGLU;
    const lora_spec SPECS[] = {
        {OP_USUAL, 1, 7, 5, 1, {{0, 5}}, .bias = true},
        {OP_SMALL, 37, 30, 54, 3, {{0, 30}, {30, 12}, {42, 12}}, .bias = true, .accumulate = true},
        {OP_SMALL, 130, 64, 144, 8, {{72, 72}}, .after = SWIGLU, .before = SWIGLU},
        {OP_USUAL, 67, 40, 96, 20, {{0, 48}, {72, 24}}, .after = GELU, .before = GELU},
        // Hopper's own products, with the adapter as a tail of one step or of several
        {OP_SMALL, 260, 648, 656, 16, {{0, 328}, {328, 328}}, .after = SWIGLU, .before = SWIGLU},
        {OP_GPU, 520, 712, 776, 16, {{0, 520}, {520, 128}, {648, 128}}, .accumulate = true},
        {OP_GPU, 300, 704, 1096, 72, {{0, 776}, {936, 160}}, .bias = true},
        {OP_GPU, 3400, 704, 1288, 8, {{0, 1288}}, .after = GELU, .before = GELU, .bias = true},
        {OP_GPU,
         260,
         648,
         656,
         16,
         {{0, 328}, {328, 328}},
         .after = LLMC_ACTIVATION_GEGLU,
         .before = LLMC_ACTIVATION_GEGLU},
        {OP_GPU, 300, 704, 704, 4, {{0, 704}}, .before = SWIGLU},
        // One pass over dout: two groups of ranks; and so many rows that they take two turns
        {OP_GPU, 390, 40, 1160, 24, {{0, 520}, {640, 520}}, .accumulate = true},
        {OP_GPU, 43000, 8, 24, 32, {{0, 8}, {8, 8}, {16, 8}}, .bias = true},
    };
    for (const lora_spec *spec = SPECS; spec < SPECS + LLMC_COUNT(SPECS); spec++) {
        op_text text = {{0}};
        op_append(&text, "rows=%lld inputs=%lld outputs=%lld rank=%lld", (long long)spec->rows,
                  (long long)spec->inputs, (long long)spec->outputs, (long long)spec->rank);
        op_layer_case(suite, spec->tier, check_lora, spec, &text);
    }
}

// ---- NF4

static const uint8_t *bytes_of(const op_suite *suite, const op_tensor *tensor) {
    return (const uint8_t *)suite->image + tensor->start;
}

static int code_at(const uint8_t *packed, int64_t i) {
    return packed[i / 2] >> (i % 2 ? 0 : 4) & 15;
}

static void check_quantize(op_suite *suite, const void *untyped) {
    int64_t count = *(const int64_t *)untyped;
    llmc_nf4_layout layout = llmc_nf4_layout_of(count);
    op_tensor *values = op_input(suite, "values", suite->now.dtype, 1, count, 0.02);
    if (layout.blocks > 1) memset(values->values, 0, LLMC_NF4_BLOCK * sizeof *values->values);
    op_store(suite, values);
    op_tensor *codes = op_bytes(suite, "codes", NULL, (size_t)layout.block_bytes_at);
    op_tensor *absmax = op_output(suite, "absmax", LLMC_F32, 1, layout.blocks);
    llmc_nf4 op = {suite->now.dtype, count, values->data, codes->data, absmax->data};
    OP_RUN_SLOT(suite, nf4_quantize, &op, codes, absmax);

    double *largest = op_doubles(suite, layout.blocks);
    for (int64_t i = 0; i < count; i++) {
        largest[i / LLMC_NF4_BLOCK] = fmax(largest[i / LLMC_NF4_BLOCK], fabs(values->values[i]));
    }
    op_expect(suite, absmax, largest, (op_limits){0});
    for (int64_t i = 0; i < count && !suite->now.failure[0]; i++) {
        double value = values->values[i] / fmax(largest[i / LLMC_NF4_BLOCK], 1e-38);
        double error = fabs(llmc_nf4_value(code_at(bytes_of(suite, codes), i)) - value);
        for (int code = 0; code < LLMC_NF4_CODES; code++) {
            if (fabs(llmc_nf4_value(code) - value) > error - 1e-6) continue;
            op_fail(suite, "element %lld is nearer to code %d", (long long)i, code);
        }
    }
}

static void check_dequantize(op_suite *suite, const void *untyped) {
    int64_t count = *(const int64_t *)untyped;
    llmc_nf4_layout layout = llmc_nf4_layout_of(count);
    uint8_t *bytes = op_allocate(suite, layout.bytes, 1);
    llmc_nf4_scales *scales = (void *)(bytes + layout.scales_at);
    for (int64_t i = 0; i < layout.scales_at; i++) bytes[i] = (uint8_t)op_draw(&suite->now.dice);
    scales->mean = 3;
    for (int i = 0; i < 256; i++) scales->table[i] = (float)i / 128 - 1;
    for (int64_t i = 0; i < layout.groups; i++) scales->of_group[i] = 1 / (float)(1 + i % 3);
    op_tensor *packed = op_bytes(suite, "packed", bytes, (size_t)layout.bytes);
    op_tensor *values = op_output(suite, "values", suite->now.dtype, 1, count);
    llmc_nf4 op = {suite->now.dtype, count, values->data, .packed = packed->data};
    OP_RUN_SLOT(suite, nf4_dequantize, &op, values);

    double *wanted = op_doubles(suite, count);
    for (int64_t i = 0; i < count; i++) {
        int64_t block = i / LLMC_NF4_BLOCK;
        double absmax = (double)scales->table[bytes[layout.block_bytes_at + block]] *
                            scales->of_group[block / LLMC_NF4_GROUP] +
                        scales->mean;
        wanted[i] = absmax * llmc_nf4_value(code_at(bytes, i));
    }
    op_expect(suite, values, wanted,
              (op_limits){.tolerance = 1e-6 + op_rounding(suite->now.dtype)});
}

void op_nf4_cases(op_suite *suite) {
    static const int64_t COUNTS[] = {63, 200, 8193, 50000};
    for (size_t i = 0; i < 2 * LLMC_COUNT(COUNTS); i++) {
        op_text text = {{0}};
        op_append(&text, "%s count=%lld", i % 2 ? "dequantize" : "quantize",
                  (long long)COUNTS[i / 2]);
        op_layer_case(suite, OP_SMALL, i % 2 ? check_dequantize : check_quantize, &COUNTS[i / 2],
                      &text);
    }
}
