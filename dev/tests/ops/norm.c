// Cases for the residual sum with LayerNorm or RMSNorm.
#include "dev/tests/ops/fp8.h"
#include "dev/tests/ops/reference.h"

#define EPSILON 1e-5f

typedef enum dx_place { DX_APART, DX_OVER_DRESIDUAL, DX_OVER_DOUT } dx_place;

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): fields are in reading order
typedef struct norm_spec {
    int64_t rows, width;
    double mean, deviation;
    bool layer_norm, bias, branch, in_place, dresidual, accumulate;
    dx_place dx;
    float offset;
    bool fp8;
    double dresidual_size; // its deviation; 0: 1
    bool frozen;           // no dweight
} norm_spec;

typedef struct norm_case {
    const norm_spec *spec;
    llmc_norm norm;
    double *gains;      // offset + weight
    double *normalized; // the values that were, [rows, width]
    op_moments *moments;
    double tolerance;
} norm_case;

static void expect_forward(op_suite *suite, norm_case *c, const op_tensor *bias,
                           const op_tensor *out, const op_fp8 *out_fp8,
                           const op_tensor *statistics) {
    int64_t rows = c->spec->rows, width = c->spec->width;
    double *wanted = op_doubles(suite, rows * width), *pairs = op_doubles(suite, 2 * rows);
    c->moments = op_allocate(suite, rows, sizeof *c->moments);
    for (int64_t row = 0; row < rows; row++) {
        c->moments[row] = op_normalize(wanted + row * width, c->normalized + row * width, c->gains,
                                       width, c->spec->layer_norm, EPSILON);
        if (bias) op_add_scaled(wanted + row * width, 1, bias->values, width);
        pairs[2 * row] = c->moments[row].mean;
        pairs[2 * row + 1] = c->moments[row].inverse_deviation;
    }
    if (out_fp8->values) {
        op_expect_fp8(suite, out_fp8, wanted);
    } else {
        op_expect(suite, out, wanted,
                  (op_limits){.tolerance = c->tolerance + op_rounding(out->dtype), .floor = 0.5});
    }
    op_expect(suite, statistics, pairs, (op_limits){.tolerance = c->tolerance});
}

static void check_forward(op_suite *suite, norm_case *c) {
    const norm_spec *spec = c->spec;
    llmc_dtype dtype = suite->now.dtype;
    int64_t rows = spec->rows, width = spec->width;
    op_tensor *x = op_output(suite, "x", dtype, rows, width), *branch = NULL, *sum = NULL;
    c->normalized = op_initial(suite, op_randomize(suite, x, spec->mean, spec->deviation));
    if (spec->branch) {
        branch = op_input(suite, "branch", dtype, rows, width, spec->deviation);
        sum = spec->in_place ? x : op_output(suite, "sum", dtype, rows, width);
        for (int64_t i = 0; i < rows * width; i++) {
            c->normalized[i] = op_round(dtype, x->values[i] + branch->values[i]);
        }
    }
    op_tensor *out =
        branch && spec->in_place ? branch : op_output(suite, "out", dtype, rows, width);
    out->name = "out";
    op_tensor *bias = spec->bias ? op_input(suite, "bias", dtype, 1, width, 0.5) : NULL;
    op_tensor *statistics = op_output(suite, "statistics", LLMC_F32, rows, 2);
    op_tensor *weight = op_output(suite, "weight", dtype, 1, width);
    c->gains = op_initial(suite, op_randomize(suite, weight, 1 - spec->offset, 0.3));
    for (int64_t i = 0; i < width; i++) c->gains[i] += spec->offset;
    c->norm = (llmc_norm){dtype,
                          spec->layer_norm,
                          rows,
                          width,
                          EPSILON,
                          .x = x->data,
                          .branch = op_data(branch),
                          .sum = op_data(sum),
                          .weight = weight->data,
                          .weight_offset = spec->offset,
                          .bias = op_data(bias),
                          .out = out->data,
                          .statistics = statistics->data};
    op_fp8 out_fp8 = spec->fp8 ? op_place_fp8(suite, "out", rows, width, false, out) : (op_fp8){0};
    c->norm.out_fp8 = out_fp8.matrix;
    OP_RUN_SLOT(suite, norm_forward, &c->norm, sum, out, out_fp8.unscale, statistics);
    op_expect(suite, sum, c->normalized, (op_limits){0});
    expect_forward(suite, c, bias, out, &out_fp8, statistics);
    if (sum) c->norm.x = sum->data;
    c->norm.branch = c->norm.sum = c->norm.out = NULL;
}

static void check_backward(op_suite *suite, norm_case *c) {
    const norm_spec *spec = c->spec;
    llmc_dtype dtype = suite->now.dtype;
    int64_t rows = spec->rows, width = spec->width;
    op_tensor *dout = op_input(suite, "dout", dtype, rows, width, 1);
    double size = spec->dresidual_size ? spec->dresidual_size : 1;
    op_tensor *dresidual =
        spec->dresidual ? op_input(suite, "dresidual", dtype, rows, width, size) : NULL;
    op_tensor *dx = dresidual && spec->dx == DX_OVER_DRESIDUAL ? dresidual : dout;
    if (spec->dx == DX_APART) dx = op_output(suite, "dx", dtype, rows, width);
    dx->name = "dx";
    op_tensor *dweight =
        spec->frozen ? NULL : op_gradient(suite, "dweight", width, 1, spec->accumulate);
    op_tensor *dbias = spec->bias ? op_gradient(suite, "dbias", width, 1, spec->accumulate) : NULL;
    c->norm.dout = dout->data;
    c->norm.dresidual = op_data(dresidual);
    c->norm.dx = dx->data;
    c->norm.dweight = op_data(dweight);
    c->norm.dbias = op_data(dbias);
    c->norm.accumulate = spec->accumulate;
    op_fp8 dx_fp8 =
        spec->fp8 ? op_place_fp8(suite, "dx_fp8", rows, width, true, NULL) : (op_fp8){0};
    op_tensor *dx_sums =
        spec->fp8 && spec->bias ? op_gradient(suite, "dx_sums", width, 1, spec->accumulate) : NULL;
    c->norm.dx_fp8 = dx_fp8.matrix;
    c->norm.dx_sums = op_data(dx_sums);
    OP_RUN_SLOT(suite, norm_backward, &c->norm, dx, dweight, dbias, dx_fp8.values, dx_fp8.unscale,
                dx_sums);

    double *wanted_dx = dresidual ? op_initial(suite, dresidual) : op_doubles(suite, rows * width);
    double *wanted_dweight = dweight ? op_initial(suite, dweight) : op_doubles(suite, width);
    double *floors = op_doubles(suite, rows);
    for (int64_t row = 0; row < rows; row++) {
        floors[row] = op_normalize_backward(wanted_dx + row * width, wanted_dweight,
                                            dout->values + row * width, c->normalized + row * width,
                                            c->gains, width, spec->layer_norm, c->moments[row]);
    }
    op_expect(suite, dx, wanted_dx,
              (op_limits){.tolerance = c->tolerance + op_rounding(dtype), .row_floors = floors});
    op_limits sums = {.tolerance = c->tolerance + 5e-8 * sqrt((double)rows),
                      .floor = sqrt((double)rows)};
    op_expect(suite, dweight, wanted_dweight, sums);
    if (spec->fp8) op_expect_fp8(suite, &dx_fp8, wanted_dx);
    if (dx_sums) {
        double *wanted_sums = op_initial(suite, dx_sums);
        op_add_column_sums(wanted_sums, wanted_dx, rows, width);
        op_expect(suite, dx_sums, wanted_sums, sums);
    }
    if (!dbias) return;
    double *wanted_dbias = op_initial(suite, dbias);
    op_add_column_sums(wanted_dbias, dout->values, rows, width);
    op_expect(suite, dbias, wanted_dbias, sums);
}

static void check_norm(op_suite *suite, const void *untyped) {
    const norm_spec *spec = untyped;
    if (spec->fp8 && !op_has_fp8(suite)) return; // a CPU that follows
    norm_case c = {.spec = spec, .tolerance = 2e-6 * (1 + fabs(spec->mean) / spec->deviation / 4)};
    op_reserve_layer_workspace(suite, (llmc_layer_shape){.rows = spec->rows, .width = spec->width});
    check_forward(suite, &c);
    check_backward(suite, &c);
}

static void add_case(op_suite *suite, op_tier tier, const norm_spec *spec) {
    op_text text = {{0}};
    op_append(&text, "%s rows=%lld D=%lld x=%g+-%g", spec->layer_norm ? "layer" : "rms",
              (long long)spec->rows, (long long)spec->width, spec->mean, spec->deviation);
    op_flag(&text, "bias", spec->bias);
    op_flag(&text, "branch", spec->branch);
    op_flag(&text, "in_place", spec->in_place);
    op_flag(&text, "dresidual", spec->dresidual);
    op_flag(&text, "dx=dresidual", spec->dx == DX_OVER_DRESIDUAL);
    op_flag(&text, "dx=dout", spec->dx == DX_OVER_DOUT);
    op_flag(&text, "accumulate", spec->accumulate);
    op_number(&text, "offset", spec->offset);
    op_flag(&text, "frozen", spec->frozen);
    op_flag(&text, "fp8", spec->fp8);
    op_number(&text, "dresidual_size", spec->dresidual_size);
    if (spec->fp8) {
        op_case(suite, tier, LLMC_BF16, check_norm, spec, &text);
    } else {
        op_layer_case(suite, tier, check_norm, spec, &text);
    }
}

static void add_fp8_cases(op_suite *suite, op_tier tier, norm_spec spec) {
    spec.fp8 = true;
    if (spec.dx == DX_OVER_DOUT) spec.dx = DX_APART;
    add_case(suite, tier, &spec);
    spec.dresidual_size = 1e7; // far beyond the scale that the kernel guesses
    if (spec.dresidual) add_case(suite, tier, &spec);
}

void op_norm_cases(op_suite *suite) {
    static const struct {
        op_tier tier;
        int64_t rows, width;
    } SHAPES[] = {
        {OP_USUAL, 1, 1},     {OP_USUAL, 3, 7},    {OP_SMALL, 9, 13},    {OP_SMALL, 37, 64},
        {OP_USUAL, 130, 100}, {OP_USUAL, 33, 576}, {OP_SMALL, 19, 768},  {OP_USUAL, 1, 896},
        {OP_USUAL, 11, 1027}, {OP_SMALL, 9, 1600}, {OP_USUAL, 17, 2048}, {OP_SMALL, 5, 4096},
        {OP_USUAL, 3, 5001},  {OP_USUAL, 4, 8192}, {OP_SMALL, 3, 12288}, {OP_USUAL, 2, 16384},
        {OP_GPU, 9001, 40},   {OP_GPU, 1100, 768}, {OP_GPU, 300, 2048},
    };
    static const norm_spec VARIANTS[] = {
        {.mean = 0.5,
         .deviation = 1,
         .layer_norm = true,
         .bias = true,
         .branch = true,
         .in_place = true,
         .dresidual = true,
         .dx = DX_OVER_DRESIDUAL,
         .accumulate = true},
        {.mean = 0.5, .deviation = 2, .dx = DX_OVER_DOUT, .offset = 1},
        {.deviation = 0.003, .branch = true, .dresidual = true, .accumulate = true},
        {.mean = 0.001, .deviation = 0.003, .layer_norm = true, .bias = true, .offset = 1},
        // A variance found as a difference of squares is lost here.
        {.mean = 60, .deviation = 1, .layer_norm = true, .dresidual = true, .dx = DX_OVER_DOUT},
        {.deviation = 1,
         .bias = true,
         .branch = true,
         .in_place = true,
         .dresidual = true,
         .dx = DX_OVER_DRESIDUAL},
    };
    for (size_t i = 0; i < LLMC_COUNT(SHAPES); i++) {
        for (size_t j = 0; j < (SHAPES[i].tier == OP_GPU ? 2 : LLMC_COUNT(VARIANTS)); j++) {
            norm_spec spec = VARIANTS[j];
            spec.rows = SHAPES[i].rows;
            spec.width = SHAPES[i].width;
            add_case(suite, j < 2 ? SHAPES[i].tier : OP_USUAL, &spec);
            if (op_has_fp8(suite) && spec.width % 16 == 0 && j < 2)
                add_fp8_cases(suite, SHAPES[i].tier, spec);
            spec.frozen = true;
            if (SHAPES[i].tier == OP_SMALL && j < 2) add_case(suite, OP_SMALL, &spec);
        }
    }
}
