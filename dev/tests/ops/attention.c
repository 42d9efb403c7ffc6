// Runs one attention case, forward and backward.
#include "dev/tests/ops/attention.h"
#include "dev/tests/ops/reference.h"

static op_layout heads_layout(const attention_spec *spec, int64_t length, int64_t heads) {
    int64_t size = spec->head_size;
    int64_t gap = spec->layout == LAYOUT_GAPS ? 8 : spec->layout == LAYOUT_MISALIGNED ? 1 : 0;
    int64_t token_stride = heads * (size + gap) + 2 * gap;
    op_layout layout = {{spec->batch, length, heads},
                        {length * token_stride + 3 * gap, token_stride, size + gap},
                        size,
                        gap};
    if (spec->layout == LAYOUT_HEADS_FIRST) {
        layout.strides[1] = size;
        layout.strides[2] = length * size;
    }
    return layout;
}

// Places q, k, v and out, or their gradients.
static void place_heads(op_suite *suite, const attention_spec *spec, op_tensor **tensors,
                        const char *const *names) {
    int64_t key_length = spec->length + spec->earlier_keys;
    op_layout all = heads_layout(spec, key_length, spec->heads + 2 * spec->kv_heads);
    op_tensor *packed = NULL;
    if (spec->layout == LAYOUT_PACKED) {
        packed = op_extend(suite, op_place(suite, names[ATTENTION_TENSORS], suite->now.dtype, all),
                           spec->lead, 0, 1);
    }
    for (int i = 0; i < ATTENTION_TENSORS; i++) {
        bool of_keys = i == ATTENTION_K || i == ATTENTION_V;
        op_layout layout = heads_layout(spec, of_keys ? key_length : spec->length,
                                        of_keys ? spec->kv_heads : spec->heads);
        if (packed && i != ATTENTION_OUT) {
            memcpy(layout.strides, all.strides, sizeof all.strides);
            layout.offset = of_keys ? (spec->heads + (i - 1) * spec->kv_heads) * spec->head_size
                                    : spec->earlier_keys * all.strides[1];
            tensors[i] = op_view(suite, names[i], packed, layout);
        } else {
            tensors[i] = op_place(suite, names[i], suite->now.dtype, layout);
            op_extend(suite, tensors[i], spec->lead, 0, 1);
        }
    }
}

static uint8_t *make_key_mask(op_suite *suite, const attention_spec *spec, int64_t length) {
    uint8_t *mask = op_allocate(suite, spec->batch * length, 1);
    for (int64_t sequence = 0; sequence < spec->batch; sequence++) {
        int64_t padding = op_between(&suite->now.dice, length / 4, 3 * length / 4);
        for (int64_t key = 0; key < length; key++) {
            bool hidden[MASK_KINDS] = {[MASK_LEFT] = key < padding,
                                       [MASK_RIGHT] = key >= length - padding,
                                       [MASK_HOLES] = op_chance(&suite->now.dice, 0.3),
                                       [MASK_BLOCKS] = (key / 128 + sequence) % 2,
                                       [MASK_SEQUENCE] = sequence == 0};
            mask[sequence * length + key] = hidden[spec->mask] ? (uint8_t)(1 << key % 8) : 0;
        }
    }
    return mask;
}

// The queries are the last of the keys' tokens.
static int32_t *make_document_starts(op_suite *suite, const attention_spec *spec, int64_t length) {
    int32_t *starts =
        op_document_starts(suite, spec->batch * length, length, spec->document_length);
    for (int64_t i = 0; i < spec->batch * spec->length; i++) {
        starts[i] = starts[i + (i / spec->length + 1) * spec->earlier_keys];
    }
    return starts;
}

static void make_inputs(op_suite *suite, attention_case *c) {
    const attention_spec *spec = c->spec;
    double deviation = spec->score_deviation ? sqrt(spec->score_deviation) : 1;
    for (int i = ATTENTION_Q; i <= ATTENTION_K; i++) {
        op_tensor *tensor = op_randomize(suite, c->values[i], 0, deviation);
        if (spec->score_mean == 0) continue;
        double shared = sqrt(fabs(spec->score_mean) / c->scale);
        for (int64_t row = 0; row < tensor->rows; row++) {
            tensor->values[row * spec->head_size] =
                i == ATTENTION_Q ? copysign(shared, spec->score_mean) : shared;
        }
        op_store(suite, tensor);
    }
    op_randomize(suite, c->values[ATTENTION_V], 0, 1);
    op_randomize(suite, c->gradients[ATTENTION_OUT], 0, 1);
}

static llmc_heads heads_of(const attention_spec *spec, const op_tensor *tensor) {
    const int64_t *strides = tensor->layout.strides;
    if (spec->layout == LAYOUT_DENSE) return (llmc_heads){.data = tensor->data};
    return (llmc_heads){tensor->data, strides[0], strides[1], strides[2]};
}

static llmc_attention make_arguments(op_suite *suite, const attention_case *c) {
    const attention_spec *spec = c->spec;
    llmc_attention attention = {.size = sizeof attention,
                                .dtype = suite->now.dtype,
                                .batch = spec->batch + spec->lead,
                                .query_length = spec->length,
                                .key_length = spec->earlier_keys ? c->key_length : 0,
                                .heads = spec->heads,
                                .kv_heads = spec->kv_heads == spec->heads ? 0 : spec->kv_heads,
                                .head_size = spec->head_size,
                                .scale = spec->scale,
                                .window = spec->window,
                                .log_sum_exp = c->log_sum_exp->data};
    llmc_heads *values[] = {&attention.q, &attention.k, &attention.v, &attention.out};
    llmc_heads *gradients[] = {&attention.dq, &attention.dk, &attention.dv, &attention.dout};
    for (int i = 0; i < ATTENTION_TENSORS; i++) {
        *values[i] = heads_of(spec, c->values[i]);
        *gradients[i] = heads_of(spec, c->gradients[i]);
    }
    if (c->key_mask) {
        size_t bytes = (size_t)(spec->batch * c->key_length);
        attention.key_mask = op_bytes(suite, "key_mask", c->key_mask, bytes)->data;
    }
    if (c->document_starts) {
        size_t bytes = (size_t)(spec->batch * spec->length) * sizeof(int32_t);
        attention.document_starts = op_bytes(suite, "starts", c->document_starts, bytes)->data;
    }
    return attention;
}

static void run_both_ways(op_suite *suite, const attention_case *c,
                          const llmc_attention *attention) {
    suite->now.runs = 2;
    OP_RUN(suite, "forward", llmc_attention_forward(&suite->context, attention, &suite->error),
           c->values[ATTENTION_OUT], c->log_sum_exp);
    suite->now.runs += c->spec->runs;
    OP_RUN(suite, "backward", llmc_attention_backward(&suite->context, attention, &suite->error),
           c->gradients[ATTENTION_Q], c->gradients[ATTENTION_K], c->gradients[ATTENTION_V]);
}

// A row that nothing adds to must be exactly zero.
static void expect_rows(op_suite *suite, const op_tensor *tensor, attention_rows wanted,
                        double tolerance) {
    bool *zeros = op_allocate(suite, tensor->rows * tensor->columns, sizeof *zeros);
    for (int64_t row = 0; row < tensor->rows; row++) {
        if (wanted.floors[row] != 0) continue;
        for (int64_t i = row * tensor->columns; i < (row + 1) * tensor->columns; i++)
            zeros[i] = wanted.values[i] == 0;
    }
    op_expect(suite, tensor, wanted.values,
              (op_limits){tolerance, .row_floors = wanted.floors, .typical_share = 0.01, zeros});
}

// Probabilities and their gradients are rounded to the dtype on their way, and so is each result.
static void expect_results(op_suite *suite, const attention_case *c) {
    const attention_spec *spec = c->spec;
    if (suite->now.stopped) return;
    attention_results wanted = op_attention_reference(suite, c);
    double rounding = op_rounding(suite->now.dtype);
    double scores = fabs(spec->score_mean) + 4 * spec->score_deviation;
    double base = 4e-6 + 8e-7 * scores + 5e-8 * sqrt((double)c->key_length);
    suite->now.step = "forward";
    expect_rows(suite, c->values[ATTENTION_OUT], wanted.out, base + 1.2 * rounding);
    op_expect(suite, c->log_sum_exp, wanted.log_sum_exp,
              (op_limits){.tolerance = rounding ? 5e-5 : 2e-6, .floor = 1 + spec->score_deviation});
    suite->now.step = "backward";
    expect_rows(suite, c->gradients[ATTENTION_Q], wanted.dq, base + 2.1 * rounding);
    expect_rows(suite, c->gradients[ATTENTION_K], wanted.dk, base + 2.1 * rounding);
    expect_rows(suite, c->gradients[ATTENTION_V], wanted.dv, base + 1.4 * rounding);
}

static void check_hidden_keys_do_not_matter(op_suite *suite, const attention_case *c,
                                            const llmc_attention *attention) {
    const op_tensor *results[] = {c->values[ATTENTION_OUT], c->gradients[ATTENTION_Q],
                                  c->gradients[ATTENTION_K], c->gradients[ATTENTION_V]};
    const double *before[LLMC_COUNT(results)];
    for (size_t i = 0; i < LLMC_COUNT(results); i++) before[i] = op_fetch(suite, results[i]);
    int64_t token_width = c->spec->kv_heads * c->spec->head_size;
    for (int i = ATTENTION_K; i <= ATTENTION_V; i++) {
        op_tensor *tensor = c->values[i];
        for (int64_t j = 0; j < tensor->rows * tensor->columns; j++) {
            if (c->key_mask[j / token_width]) tensor->values[j] = 300 * tanh(tensor->values[j]);
        }
        op_store(suite, tensor);
    }
    run_both_ways(suite, c, attention);
    suite->now.step = "with other hidden keys";
    for (size_t i = 0; i < LLMC_COUNT(results); i++) {
        op_expect(suite, results[i], before[i], (op_limits){0});
    }
}

// Against the backward pass alone, whose dq and dk are turned back here.
static void check_rope(op_suite *suite, const attention_case *c, llmc_attention attention) {
    const attention_spec *spec = c->spec;
    int64_t size = spec->head_size, half = size / 2;
    op_tensor *rotations = op_rotations(suite, spec->length, size);
    op_tensor *dq = c->gradients[ATTENTION_Q], *dk = c->gradients[ATTENTION_K];
    op_tensor *dv = c->gradients[ATTENTION_V], *results[] = {dq, dk, dv};
    double *wanted[] = {op_fetch(suite, dq), op_fetch(suite, dk), op_fetch(suite, dv)};
    for (int i = 0; i < 2; i++) {
        for (int64_t row = 0; row < results[i]->rows; row++) {
            int64_t token = row / (i ? spec->kv_heads : spec->heads);
            int64_t start = c->document_starts ? c->document_starts[token] : 0;
            op_rotate(wanted[i] + row * size, half,
                      rotations->values + (token % spec->length - start) * size, -1);
        }
    }

    attention.key_length = spec->length; // a back end fills in no defaults
    attention.kv_heads = spec->kv_heads;
    attention.scale = (float)c->scale;
    llmc_rope rope = {attention.dtype,
                      spec->batch * spec->length,
                      spec->heads,
                      spec->kv_heads,
                      size,
                      .positions = {spec->length, 0, attention.document_starts},
                      .rotations = rotations->data,
                      .qkv = dq->data};
    OP_RUN(
        suite, "with RoPE",
        suite->backend->attention_rope_backward(&suite->context, &attention, &rope, &suite->error),
        dq, dk, dv);
    op_limits two_roundings = {.tolerance = 1.5 * op_rounding(attention.dtype)};
    for (int i = 0; i < 3; i++)
        op_expect(suite, results[i], wanted[i], i < 2 ? two_roundings : (op_limits){0});
}

static void check_no_queries(op_suite *suite, const attention_case *c, llmc_attention attention) {
    op_tensor *dk = c->gradients[ATTENTION_K], *dv = c->gradients[ATTENTION_V];
    const double *zeros = op_doubles(suite, dk->rows * dk->columns);
    llmc_attention calls[] = {attention, attention};
    calls[0].query_length = calls[1].heads = 0;
    for (size_t i = 0; i < LLMC_COUNT(calls); i++) {
        op_randomize(suite, dk, 0, 1);
        op_randomize(suite, dv, 0, 1);
        OP_RUN(suite, i ? "no heads" : "no tokens",
               llmc_attention_backward(&suite->context, &calls[i], &suite->error), dk, dv);
        op_expect(suite, dk, zeros, (op_limits){0});
        op_expect(suite, dv, zeros, (op_limits){0});
    }
}

static void check_attention(op_suite *suite, const void *untyped) {
    static const char *const VALUES[] = {"q", "k", "v", "out", "qkv"};
    static const char *const GRADIENTS[] = {"dq", "dk", "dv", "dout", "dqkv"};
    const attention_spec *spec = untyped;
    attention_case c = {spec, spec->length + spec->earlier_keys,
                        .scale = spec->scale ? spec->scale : 1 / sqrt((double)spec->head_size)};
    place_heads(suite, spec, c.values, VALUES);
    place_heads(suite, spec, c.gradients, GRADIENTS);
    op_layout by_head = {{spec->batch, spec->heads, spec->length},
                         {spec->heads * spec->length, spec->length, 1},
                         .columns = 1};
    c.log_sum_exp = op_place(suite, "log_sum_exp", LLMC_F32, by_head);
    op_extend(suite, c.log_sum_exp, spec->lead, 0, 0);
    if (spec->mask) c.key_mask = make_key_mask(suite, spec, c.key_length);
    if (spec->document_length) c.document_starts = make_document_starts(suite, spec, c.key_length);
    make_inputs(suite, &c);

    llmc_attention attention = make_arguments(suite, &c);
    size_t bytes = 0;
    op_succeeded(suite, llmc_attention_workspace(suite->device, &attention, &bytes, &suite->error));
    op_reserve_workspaces(suite, bytes, 1);
    if (spec->no_queries) {
        check_no_queries(suite, &c, attention);
        return;
    }
    run_both_ways(suite, &c, &attention);
    expect_results(suite, &c);
    if (spec->rope && suite->backend->attention_rope_backward) check_rope(suite, &c, attention);
    if (spec->mask && !suite->now.failure[0])
        check_hidden_keys_do_not_matter(suite, &c, &attention);
}

void op_add_attention(op_suite *suite, op_tier tier, llmc_dtype dtype, attention_spec spec) {
    static const char *const LAYOUTS[] = {"packed", "dense", "heads_first", "gaps", "misaligned"};
    static const char *const MASKS[] = {"", "left", "right", "holes", "blocks", "sequence"};
    op_text text = {{0}};
    op_append(&text, "%s B=%lld T=%lld heads=%lld:%lld size=%lld %s", spec.name,
              (long long)spec.batch + spec.lead, (long long)spec.length, (long long)spec.heads,
              (long long)spec.kv_heads, (long long)spec.head_size, LAYOUTS[spec.layout]);
    op_number(&text, "earlier_keys", (double)spec.earlier_keys);
    if (spec.mask) op_append(&text, " mask=%s", MASKS[spec.mask]);
    op_number(&text, "documents", (double)spec.document_length);
    op_number(&text, "window", (double)spec.window);
    op_flag(&text, "rope", spec.rope);
    op_number(&text, "scale", spec.scale);
    op_number(&text, "score_mean", spec.score_mean);
    op_number(&text, "score_deviation", spec.score_deviation);
    op_case(suite, tier, dtype, check_attention, &spec, &text);
}
