// Cases for the scaled masked softmax.
#include "dev/tests/ops/reference.h"

typedef enum mask_shape {
    NO_MASK,
    MASK_OF_EACH_ROW,
    MASK_SHARED_BY_HEADS,
    MASK_SHARED_BY_BATCH,
    MASK_OF_KEYS, // left padding, for each sequence
    MASK_SHAPES,
} mask_shape;

typedef struct softmax_spec {
    const char *name;
    int64_t batch, heads, queries, keys;
    bool causal, in_place;
    mask_shape mask;
    float scale;
    int64_t shift; // of every tensor from an aligned address
    double mean;
    double offset_deviation; // 0: no offset
    int64_t lead;            // more batches, which are not checked
} softmax_spec;

// Some rows of the mask are all hidden, and its rows lie an odd distance apart unless keys are a
// multiple of 16.
static const uint8_t *make_mask(op_suite *suite, const softmax_spec *spec, llmc_softmax *softmax) {
    int64_t queries = spec->mask == MASK_OF_KEYS ? 1 : spec->queries;
    int64_t heads =
        spec->mask == MASK_OF_EACH_ROW || spec->mask == MASK_SHARED_BY_BATCH ? spec->heads : 1;
    int64_t batch = spec->mask == MASK_SHARED_BY_BATCH ? 1 : spec->batch;
    int64_t stride = spec->keys % 16 ? spec->keys + 3 : spec->keys, rows = batch * heads * queries;
    uint8_t *mask = op_allocate(suite, rows * stride + spec->shift, 1);
    for (int64_t row = 0; row < rows; row++) {
        int64_t padding = op_between(&suite->now.dice, 0, spec->keys);
        for (int64_t key = 0; key < spec->keys; key++) {
            bool hidden = spec->mask == MASK_OF_KEYS
                              ? key < padding
                              : row % 5 == 2 || op_chance(&suite->now.dice, 0.3);
            mask[spec->shift + row * stride + key] = hidden ? (uint8_t)(1 << key % 8) : 0;
        }
    }
    op_tensor *stored = op_bytes(suite, "mask", mask, (size_t)(rows * stride + spec->shift));
    softmax->mask = (const uint8_t *)stored->data + spec->shift;
    softmax->mask_query_stride = queries > 1 ? stride : 0;
    softmax->mask_head_stride = heads > 1 ? queries * stride : 0;
    softmax->mask_batch_stride = batch > 1 ? heads * queries * stride : 0;
    return mask + spec->shift;
}

static bool *find_hidden(op_suite *suite, const softmax_spec *spec, llmc_softmax *softmax) {
    const uint8_t *mask = spec->mask ? make_mask(suite, spec, softmax) : NULL;
    int64_t rows = spec->batch * spec->heads * spec->queries;
    bool *hidden = op_allocate(suite, rows * spec->keys, sizeof *hidden);
    for (int64_t row = 0; row < rows; row++) {
        int64_t query = row % spec->queries, head = row / spec->queries % spec->heads;
        int64_t start = row / spec->queries / spec->heads * softmax->mask_batch_stride +
                        head * softmax->mask_head_stride + query * softmax->mask_query_stride;
        int64_t last = spec->causal ? query + spec->keys - spec->queries : spec->keys;
        for (int64_t key = 0; key < spec->keys; key++) {
            hidden[row * spec->keys + key] = key > last || (mask && mask[start + key]);
        }
    }
    return hidden;
}

static op_tensor *place(op_suite *suite, const softmax_spec *spec, const char *name) {
    int64_t keys = spec->keys, matrix = spec->queries * keys;
    op_layout layout = {{spec->batch, spec->heads, spec->queries},
                        {spec->heads * matrix, matrix, keys},
                        keys,
                        spec->shift};
    return op_extend(suite, op_place(suite, name, suite->now.dtype, layout), spec->lead, 0, 1);
}

static void poison_hidden(op_suite *suite, op_tensor *tensor, const bool *hidden) {
    for (int64_t i = 0; i < tensor->rows * tensor->columns; i++) {
        if (hidden[i]) tensor->values[i] = i % 3 ? NAN : INFINITY;
    }
    op_store(suite, tensor);
}

// Returns the offset's probability.
static double softmax_row(double *p, const double *scores, const bool *hidden, int64_t keys,
                          double scale, double offset) {
    double row_max = offset, sum = 0;
    for (int64_t j = 0; j < keys; j++) {
        if (!hidden[j] && scale * scores[j] > row_max) row_max = scale * scores[j];
    }
    for (int64_t j = 0; j < keys; j++)
        sum += p[j] = hidden[j] ? 0 : exp(scale * scores[j] - row_max);
    double offset_term = offset == -INFINITY ? 0 : exp(offset - row_max);
    sum += offset_term;
    for (int64_t j = 0; sum > 0 && j < keys; j++) p[j] /= sum;
    return sum > 0 ? offset_term / sum : 0;
}

// Returns the norm that the row would have if nothing in it cancelled.
static double gradient_row(double *dscores, const double *p, const double *dp, const bool *hidden,
                           int64_t keys, double scale) {
    double dot = 0, squares = 0;
    for (int64_t j = 0; j < keys; j++) dot += hidden[j] ? 0 : p[j] * dp[j];
    for (int64_t j = 0; j < keys; j++) {
        if (hidden[j]) continue;
        dscores[j] = scale * p[j] * (dp[j] - dot);
        squares += p[j] * p[j] * dp[j] * dp[j];
    }
    return fabs(scale) * sqrt(squares);
}

// The last head's is -inf, which is as good as none.
static op_tensor *make_offset(op_suite *suite, const softmax_spec *spec) {
    if (spec->offset_deviation == 0) return NULL;
    op_tensor *offset = op_input(suite, "offset", LLMC_F32, 1, spec->heads, spec->offset_deviation);
    offset->values[spec->heads - 1] = -INFINITY;
    op_store(suite, offset);
    return offset;
}

static op_tensor *offset_rows(op_suite *suite, const softmax_spec *spec, const char *name) {
    if (spec->offset_deviation == 0) return NULL;
    return op_output(suite, name, LLMC_F32, spec->batch * spec->heads, spec->queries);
}

static void check_softmax(op_suite *suite, const void *untyped) {
    const softmax_spec *spec = untyped;
    int64_t keys = spec->keys, rows = spec->batch * spec->heads * spec->queries;
    double scale = spec->scale != 0 ? spec->scale : 1;
    llmc_softmax softmax = {sizeof softmax, suite->now.dtype,      spec->batch + spec->lead,
                            spec->heads,    spec->queries,         keys,
                            spec->scale,    .causal = spec->causal};
    const bool *hidden = find_hidden(suite, spec, &softmax);
    op_tensor *scores = op_randomize(suite, place(suite, spec, "scores"), spec->mean, 2 / scale);
    op_tensor *p = spec->in_place ? scores : place(suite, spec, "probabilities");
    p->name = "probabilities";
    poison_hidden(suite, scores, hidden);
    softmax.scores = scores->data;
    softmax.probabilities = p->data;
    op_tensor *offset = make_offset(suite, spec), *doffset = offset_rows(suite, spec, "doffset");
    op_tensor *offset_p = offset_rows(suite, spec, "offset_probabilities");
    softmax.offset = op_data(offset);
    softmax.offset_probabilities = op_data(offset_p);
    softmax.doffset = op_data(doffset);
    OP_RUN(suite, "forward", llmc_softmax_forward(&suite->context, &softmax, &suite->error), p,
           offset_p);

    double *wanted = op_doubles(suite, rows * keys), *floors = op_doubles(suite, rows);
    double *wanted_offset = op_doubles(suite, rows);
#pragma omp parallel for if (rows * keys > OP_PARALLEL_WORK / 4)
    for (int64_t first = 0; first < rows * keys; first += keys) {
        double logit =
            offset ? offset->values[first / keys / spec->queries % spec->heads] : -INFINITY;
        wanted_offset[first / keys] =
            softmax_row(wanted + first, scores->values + first, hidden + first, keys, scale, logit);
    }
    op_expect(suite, offset_p, wanted_offset, (op_limits){.tolerance = 2e-6});
    double tolerance = 2e-6 + 1.1 * op_rounding(p->dtype); // a few entries are most of a row
    p->values = op_fetch(suite, p);
    op_compare(suite, p, p->values, wanted,
               (op_limits){tolerance + 1e-7 * fabs(spec->mean * scale), .row_floors = floors,
                           .zeros = hidden});

    op_tensor *dp = op_randomize(suite, place(suite, spec, "dprobabilities"), 0.5, 1);
    op_tensor *dscores = spec->in_place ? dp : place(suite, spec, "dscores");
    dscores->name = "dscores";
    op_tensor kept = *p;
    kept.values = op_initial(suite, p);
    poison_hidden(suite, &kept, hidden);
    poison_hidden(suite, dp, hidden);
    softmax.scores = NULL;
    softmax.dprobabilities = dp->data;
    softmax.dscores = dscores->data;
    OP_RUN(suite, "backward", llmc_softmax_backward(&suite->context, &softmax, &suite->error),
           dscores, doffset);
#pragma omp parallel for if (rows * keys > OP_PARALLEL_WORK)
    for (int64_t first = 0; first < rows * keys; first += keys) {
        floors[first / keys] = gradient_row(wanted + first, p->values + first, dp->values + first,
                                            hidden + first, keys, scale);
    }
    op_expect(suite, dscores, wanted,
              (op_limits){tolerance, .row_floors = floors, .zeros = hidden});
    for (int64_t row = 0; row < rows; row++) {
        double dot = 0;
        for (int64_t i = row * keys; i < (row + 1) * keys; i++)
            dot += hidden[i] ? 0 : p->values[i] * dp->values[i];
        wanted_offset[row] *= -dot;
    }
    op_expect(suite, doffset, wanted_offset, (op_limits){.tolerance = 4e-6});
}

static void add_case(op_suite *suite, op_tier tier, llmc_dtype dtype, softmax_spec spec) {
    static const char *const MASKS[] = {"", "rows", "shared_by_heads", "shared_by_batch", "keys"};
    op_text text = {{0}};
    op_append(&text, "%s %lldx%lldx%lldx%lld", spec.name, (long long)spec.batch + spec.lead,
              (long long)spec.heads, (long long)spec.queries, (long long)spec.keys);
    op_flag(&text, "causal", spec.causal);
    if (spec.mask) op_append(&text, " mask=%s", MASKS[spec.mask]);
    op_flag(&text, "in_place", spec.in_place);
    op_number(&text, "scale", spec.scale);
    op_number(&text, "shift", (double)spec.shift);
    op_number(&text, "mean", spec.mean);
    op_number(&text, "offset_deviation", spec.offset_deviation);
    op_case(suite, tier, dtype, check_softmax, &spec, &text);
}

#define ADD(tier, dtype, ...) add_case(suite, tier, dtype, (softmax_spec){__VA_ARGS__})

static void add_long_rows(op_suite *suite, llmc_dtype dtype) {
    static const int64_t EDGES[] = {256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072};
    for (size_t i = 0; i < 3 * LLMC_COUNT(EDGES); i++) {
        int64_t keys = EDGES[i / 3] + (int64_t)(i % 3) - 1;
        bool long_row = keys > 5000, both = (i + dtype) % 2;
        op_tier tier = long_row && i / 3 % 3 != dtype ? OP_GPU : OP_USUAL;
        if (dtype == LLMC_BF16 && i % 3 == 1) tier = OP_SMALL;
        ADD(tier, dtype, "long_rows", 1, long_row ? 1 : 3, 3, keys, .causal = both,
            .mask = both ? MASK_OF_EACH_ROW : NO_MASK, .in_place = i / 2 % 2, .scale = 0.125f);
    }
    ADD(OP_USUAL, dtype, "long_rows", 1, 1, 2, 200003, .causal = true, .shift = 1);
}

static void add_options(op_suite *suite, llmc_dtype dtype) {
    static const int64_t SHAPES[][2] = {{9, 9}, {5, 64}, {7, 333}, {3, 2056}};
    for (size_t i = 0; i < LLMC_COUNT(SHAPES); i++) {
        for (int options = 0; options < 2 * MASK_SHAPES; options++) {
            bool reaches_kernel = options < 4 && i % 3 != 0;
            ADD(reaches_kernel ? OP_SMALL : OP_USUAL, dtype, "options", 2, 3, SHAPES[i][0],
                SHAPES[i][1], .causal = options % 2, .mask = (mask_shape)(options / 2),
                .in_place = options % 3 == 0, .scale = options % 4 == 3 ? -0.5f : 0.3f);
        }
        for (int masked = 0; masked < 2; masked++) {
            ADD(i == 2 ? OP_SMALL : OP_USUAL, dtype, "offset", 2, 4, SHAPES[i][0], SHAPES[i][1],
                .causal = true, .mask = masked ? MASK_OF_EACH_ROW : NO_MASK,
                .scale = masked ? -0.5f : 0.3f, .offset_deviation = 3);
        }
        for (int64_t shift = 1; shift < 8; shift += 3) {
            ADD(shift == 1 && i > 1 ? OP_SMALL : OP_USUAL, dtype, "misaligned_address", 2, 1,
                SHAPES[i][0], SHAPES[i][1], .causal = shift > 1, .shift = shift,
                .mask = shift > 4 ? MASK_OF_EACH_ROW : NO_MASK);
        }
    }
}

void op_softmax_cases(op_suite *suite) {
    for (int64_t keys = 1; keys <= 130; keys++) {
        ADD(OP_USUAL, (llmc_dtype)(keys % 3), "short_lengths", 1, 2, keys, keys, .causal = true);
        ADD(OP_USUAL, (llmc_dtype)((keys + 1) % 3), "short_lengths", 3, 1, 3, keys,
            .mask = keys % 2 ? MASK_SHARED_BY_HEADS : NO_MASK, .in_place = true);
    }
    for (llmc_dtype dtype = LLMC_F32; dtype <= LLMC_F16; dtype++) {
        add_long_rows(suite, dtype);
        add_options(suite, dtype);
        ADD(OP_USUAL, dtype, "padding_mask_kept", 3, 2, 70, 70, .causal = true,
            .mask = MASK_OF_KEYS);
        ADD(OP_USUAL, dtype, "fully_masked_row", 1, 2, 16, 48, .mask = MASK_OF_EACH_ROW);
        ADD(OP_USUAL, dtype, "scores_below_minus_10000", 1, 2, 16, 48, .mask = MASK_OF_EACH_ROW,
            .mean = -12000);
        ADD(OP_USUAL, dtype, "offset", 1, 3, 2, 40000, .offset_deviation = 8);
        ADD(OP_USUAL, dtype, "offset_far_from_scores", 1, 8, 4, 48, .offset_deviation = 1e4);
        ADD(OP_USUAL, dtype, "many_rows", 70001, 1, 1, 3, .scale = 2);
        ADD(OP_GPU, dtype, "square", 1, 1, 1023 + dtype, 1023 + dtype, .causal = true);
    }
    ADD(OP_GPU, LLMC_BF16, "many_rows", 1, 70001, 2, 8, .causal = true);
    ADD(OP_LARGE, LLMC_BF16, "offsets_past_int32", 1, 2, 1024, 1024, .causal = true,
        .in_place = true, .lead = 1030);
}
