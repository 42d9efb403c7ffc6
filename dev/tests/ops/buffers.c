// Cases for the operations on plain buffers: memory, fill, convert, copy_rows and sum.
#include "dev/tests/ops/suite.h"

// Lengths around the vector widths, at aligned and misaligned addresses.
typedef struct span {
    op_tier tier;
    int64_t count, offset;
} span;

static const span SPANS[] = {
    {OP_SMALL, 1, 0},    {OP_USUAL, 7, 0},     {OP_USUAL, 8, 1},     {OP_SMALL, 4099, 0},
    {OP_SMALL, 1025, 1}, {OP_USUAL, 65536, 0}, {OP_USUAL, 70001, 3}, {OP_GPU, 1200007, 0},
};

static op_text describe(const span *extent) {
    op_text text = {{0}};
    op_append(&text, "count=%lld", (long long)extent->count);
    op_number(&text, "offset", (double)extent->offset);
    return text;
}

static op_tensor *place(op_suite *suite, const char *name, llmc_dtype dtype, const span *extent) {
    return op_place(suite, name, dtype, op_matrix(extent->count, 1, 0, extent->offset));
}

// ---- Memory

static void check_host_memory(op_suite *suite, const op_tensor *from) {
    size_t bytes = from->end - from->start;
    void *host = NULL;
    llmc_status status = suite->backend->allocate_host(suite->device, bytes, &host, &suite->error);
    if (!op_succeeded(suite, status)) return;
    op_tensor *to = op_output(suite, "uploaded", LLMC_F32, from->rows, 1);
    if (op_succeeded(suite,
                     llmc_download(&suite->context, host, from->data, bytes, &suite->error))) {
        OP_RUN(suite, "upload", llmc_upload(&suite->context, to->data, host, bytes, &suite->error),
               to);
        op_expect(suite, to, from->values, (op_limits){0});
    }
    suite->backend->free_host(suite->device, host);
}

static void check_memory(op_suite *suite, const void *spec) {
    const span *extent = spec;
    op_tensor *kept = op_randomize(suite, place(suite, "kept", LLMC_F32, extent), 0, 1);
    op_tensor *set = place(suite, "set", LLMC_F32, extent);
    OP_RUN(suite, "set_bytes",
           suite->backend->set_bytes(&suite->context, set->data, 0x41, set->end - set->start,
                                     &suite->error),
           set);
    double *wanted = op_doubles(suite, extent->count);
    for (int64_t i = 0; i < extent->count; i++) wanted[i] = llmc_bits_float(0x41414141);
    op_expect(suite, set, wanted, (op_limits){0});
    check_host_memory(suite, kept);
}

static void check_device(op_suite *suite, const void *spec) {
    (void)spec;
    if ((uintptr_t)suite->arena % LLMC_ALIGNMENT) op_fail(suite, "an allocation is not aligned");
    llmc_device_info info = {.size = sizeof info};
    if (!op_succeeded(suite, llmc_device_describe(suite->device, &info, &suite->error))) return;
    if (!info.free_bytes || info.free_bytes > info.total_bytes || info.processors < 1) {
        op_fail(suite, "%llu of %llu bytes free, %d processors",
                (unsigned long long)info.free_bytes, (unsigned long long)info.total_bytes,
                info.processors);
    }
    op_succeeded(suite, llmc_device_check(suite->device, &suite->error));
}

void op_memory_cases(op_suite *suite) {
    op_case(suite, OP_SMALL, LLMC_F32, check_device, NULL, &(op_text){"device"});
    for (size_t i = 0; i < LLMC_COUNT(SPANS); i++) {
        op_text text = describe(&SPANS[i]);
        op_case(suite, SPANS[i].tier, LLMC_F32, check_memory, &SPANS[i], &text);
    }
}

// ---- Fill

static void check_fill(op_suite *suite, const void *spec) {
    const span *extent = spec;
    static const float MOMENTS[][2] = {{0.3f, 0.02f}, {1, 0}};
    op_reserve_layer_workspace(suite, (llmc_layer_shape){0});
    for (size_t i = 0; i < LLMC_COUNT(MOMENTS); i++) {
        op_tensor *out = place(suite, "out", suite->now.dtype, extent);
        llmc_fill fill = {.dtype = out->dtype,
                          .count = extent->count,
                          .out = out->data,
                          .mean = MOMENTS[i][0],
                          .deviation = MOMENTS[i][1],
                          .key = op_draw(&suite->now.dice),
                          .first_index = extent->count % 2 ? (1LL << 32) + 5 : 0};
        OP_RUN_SLOT(suite, fill, &fill, out);
        double *wanted = op_doubles(suite, fill.count);
#pragma omp parallel for if (fill.count > OP_PARALLEL_WORK)
        for (int64_t j = 0; j < fill.count; j++) {
            float normal = llmc_random_normal(fill.key, (uint64_t)(fill.first_index + j));
            wanted[j] = op_round(fill.dtype, fmaf(fill.deviation, normal, fill.mean));
        }
        op_expect(suite, out, wanted, (op_limits){0});
    }
}

void op_fill_cases(op_suite *suite) {
    for (size_t i = 0; i < LLMC_COUNT(SPANS); i++) {
        op_text text = describe(&SPANS[i]);
        op_layer_case(suite, SPANS[i].tier, check_fill, &SPANS[i], &text);
    }
}

// ---- Convert

static void convert(op_suite *suite, const span *extent, llmc_dtype from_dtype,
                    llmc_dtype to_dtype) {
    // Ties in both directions, the edges of the range, and what is not a number.
    static const double EDGES[] = {1 + 0x1p-8, 1 + 0x3p-8, -1 - 0x1p-8, 1 + 0x1p-8 + 0x1p-23,
                                   0,          3.4e38,     1e-30,       INFINITY,
                                   -INFINITY,  NAN};
    op_tensor *from = op_randomize(suite, place(suite, "from", from_dtype, extent), 0, 1);
    memcpy(from->values, EDGES, (size_t)llmc_min(extent->count, LLMC_COUNT(EDGES)) * sizeof *EDGES);
    op_store(suite, from);
    op_tensor *to = place(suite, "to", to_dtype, extent);
    llmc_convert arguments = {extent->count, from_dtype, to_dtype, from->data, to->data, NULL};
    OP_RUN_SLOT(suite, convert, &arguments, to);
    double *wanted = op_doubles(suite, extent->count);
    for (int64_t i = 0; i < extent->count; i++) wanted[i] = op_round(to_dtype, from->values[i]);
    op_expect(suite, to, wanted, (op_limits){0});
}

static void check_convert(op_suite *suite, const void *spec) {
    llmc_dtype dtype = suite->now.dtype;
    op_reserve_layer_workspace(suite, (llmc_layer_shape){0});
    convert(suite, spec, dtype, dtype);
    if (dtype == LLMC_F32) return;
    convert(suite, spec, LLMC_F32, dtype);
    convert(suite, spec, dtype, LLMC_F32);
}

void op_convert_cases(op_suite *suite) {
    for (size_t i = 0; i < LLMC_COUNT(SPANS); i++) {
        op_text text = describe(&SPANS[i]);
        op_case(suite, SPANS[i].tier, LLMC_F32, check_convert, &SPANS[i], &text);
        op_case(suite, SPANS[i].tier, LLMC_BF16, check_convert, &SPANS[i], &text);
    }
}

// ---- Copy rows

typedef struct copy_spec {
    int64_t rows, columns, from_gap, to_gap, offset;
} copy_spec;

static void check_copy_rows(op_suite *suite, const void *untyped) {
    const copy_spec *spec = untyped;
    llmc_dtype dtype = suite->now.dtype;
    op_tensor *from = op_place(suite, "from", dtype,
                               op_matrix(spec->rows, spec->columns, spec->from_gap, spec->offset));
    op_tensor *to =
        op_place(suite, "to", dtype, op_matrix(spec->rows, spec->columns, spec->to_gap, 0));
    op_randomize(suite, from, 0, 1);
    llmc_copy_rows copy = {.rows = spec->rows,
                           .row_bytes = (size_t)spec->columns * from->element_bytes,
                           .from_pitch = (size_t)from->layout.strides[0] * from->element_bytes,
                           .to_pitch = (size_t)to->layout.strides[0] * to->element_bytes,
                           .from = from->data,
                           .to = to->data};
    op_reserve_layer_workspace(suite, (llmc_layer_shape){0});
    OP_RUN_SLOT(suite, copy_rows, &copy, to);
    op_expect(suite, to, from->values, (op_limits){0});
}

void op_copy_rows_cases(op_suite *suite) {
    static const copy_spec SPECS[] = {
        {1, 1, 0, 0, 0},   {5, 7, 3, 0, 1},   {33, 128, 256, 0, 0},
        {300, 9, 0, 5, 0}, {4, 768, 0, 0, 0},
    };
    for (size_t i = 0; i < LLMC_COUNT(SPECS); i++) {
        op_text text = {{0}};
        op_append(&text, "%lldx%lld", (long long)SPECS[i].rows, (long long)SPECS[i].columns);
        op_layer_case(suite, OP_SMALL, check_copy_rows, &SPECS[i], &text);
    }
}

// ---- Sum

static void check_sum(op_suite *suite, const void *spec) {
    const span *extent = spec;
    op_tensor *values = op_randomize(suite, place(suite, "values", LLMC_F32, extent), 1, 1);
    // Squares of these are exact in fp32, so that only the accumulator can err.
    for (int64_t i = 0; i < extent->count; i++) {
        values->values[i] = op_round(LLMC_BF16, values->values[i]);
    }
    op_store(suite, values);
    op_reserve_layer_workspace(suite, (llmc_layer_shape){0});
    for (int options = 0; options < 4; options++) {
        llmc_sum sum = {extent->count, values->data, options & 1, options & 2, NULL};
        double wanted = sum.accumulate ? 1000.1 : 0, got;
        op_tensor *out = op_bytes(suite, "out", sum.accumulate ? &wanted : NULL, sizeof wanted);
        sum.out = out->data;
        OP_RUN_SLOT(suite, sum, &sum, out);
        for (int64_t i = 0; i < sum.count; i++) {
            wanted += values->values[i] * (sum.squares ? values->values[i] : 1);
        }
        memcpy(&got, suite->image + out->start, sizeof got);
        op_tensor shape = {.name = sum.squares ? "squares" : "total", .rows = 1, .columns = 1};
        double *kept = memcpy(op_doubles(suite, 1), &got, sizeof got);
        op_compare(suite, &shape, kept, &wanted, (op_limits){.tolerance = 1e-11});
    }
}

void op_sum_cases(op_suite *suite) {
    for (size_t i = 0; i < LLMC_COUNT(SPANS); i++) {
        op_text text = describe(&SPANS[i]);
        op_case(suite, SPANS[i].tier, LLMC_F32, check_sum, &SPANS[i], &text);
    }
}
