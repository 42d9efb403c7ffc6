// Cases for the linear cross-entropy. A spec starts: name, rows, vocabulary, width.
//
// Those named "fast" keep to what the GPU's exponent path takes: bf16, and a width and strides that
// are multiples of 8.
#include "dev/tests/ops/loss.h"

// Doubling from here finds the least workspace that a device accepts, so the most tiles.
#define LEAST 4096

#define ADD(tier, dtype, ...) op_add_loss(suite, tier, dtype, (loss_spec){__VA_ARGS__})

static void add_modes(op_suite *suite, op_tier tier, llmc_dtype dtype, loss_spec spec,
                      llmc_head_mode last) {
    for (spec.mode = LLMC_HEAD_FUSED; spec.mode <= last; spec.mode++) {
        op_add_loss(suite, tier, dtype, spec);
    }
}

#define ADD_TWO_MODES(tier, dtype, ...)                                                            \
    add_modes(suite, tier, dtype, (loss_spec){__VA_ARGS__}, LLMC_HEAD_LEAN)
#define ADD_ALL_MODES(tier, dtype, ...)                                                            \
    add_modes(suite, tier, dtype, (loss_spec){__VA_ARGS__}, LLMC_HEAD_FULL)

static void add_fast_kernels(op_suite *suite) {
    const llmc_dtype dtype = LLMC_BF16;
    ADD_ALL_MODES(OP_SMALL, dtype, "fast", 130, 300, 64, .narrow_dx = true);
    ADD_TWO_MODES(OP_SMALL, dtype, "fast", 300, 530, 72, .limit = LEAST, .ignored = 0.1,
                  .narrow_dweight = true);
    ADD_TWO_MODES(OP_SMALL, dtype, "fast", 70, 300, 136, .softcap = 10, .z_loss = 0.01f,
                  .accumulate = true, .saved = true);
    ADD_TWO_MODES(OP_SMALL, dtype, "fast_hard_tokens", 70, 300, 64, .label_loss = 100,
                  .planted_every = 7);
    ADD(OP_SMALL, dtype, "fast", 130, 300, 64, .no_dx = true, .no_dweight = true);
    ADD_TWO_MODES(OP_SMALL, dtype, "fast_options", 300, 530, 264, .limit = LEAST, .ignored = 0.1,
                  .bias_deviation = 1, .label_smoothing = 0.1f, .outputs = ALL_OUTPUTS);
    ADD(OP_SMALL, dtype, "fast_options", 70, 300, 64, .bias_deviation = 1, .label_smoothing = 0.1f,
        .outputs = ALL_OUTPUTS, .narrow_dx = true, .narrow_dweight = true);
    ADD(OP_SMALL, dtype, "fast_policy", 70, 300, 64, .outputs = ALL_UPSTREAMS,
        .upstreams = ALL_UPSTREAMS, .saved = true, .narrow_dweight = true);
    // In a lean sweep the last tile gives its dweight, and the other classes' rows hold buffers.
    ADD(OP_SMALL, dtype, "fast_kept_tile", 260, 2100, 232, .mode = LLMC_HEAD_LEAN,
        .limit = 3 * LLMC_MIB / 4, .narrow_dweight = true, .bias_deviation = 1);
    ADD(OP_SMALL, dtype, "fast_shards", 70, 600, 64, .ranks = 2);
    ADD(OP_SMALL, dtype, "fast_filtered", 70, 1024, 64, .mode = LLMC_HEAD_LEAN, .peaked = true,
        .filter_eps = 0x1p-12f);
}

static void add_fast_shapes(op_suite *suite) {
    static const int64_t SHAPES[][3] = {
        {1, 256, 64},      {127, 255, 8},    {128, 256, 128},   {129, 257, 200},  {256, 512, 256},
        {257, 1001, 320},  {700, 2049, 768}, {515, 1500, 896},  {300, 777, 1600}, {260, 600, 2048},
        {384, 1025, 2304}, {130, 300, 4096}, {2100, 3001, 128}, {4200, 520, 64},  {40, 20011, 64},
    };
    for (size_t i = 0; i < LLMC_COUNT(SHAPES); i++) {
        op_tier tier = i < 4 ? OP_USUAL : OP_GPU;
        loss_spec spec = {"fast_shapes", SHAPES[i][0],      SHAPES[i][1],
                          SHAPES[i][2],  .narrow_dx = true, .narrow_dweight = i % 2};
        add_modes(suite, tier, LLMC_BF16, spec, i % 3 ? LLMC_HEAD_LEAN : LLMC_HEAD_FULL);
        spec.mode = i % 2 ? LLMC_HEAD_LEAN : LLMC_HEAD_FUSED;
        spec.limit = i % 4 < 2 ? LEAST : 8 * LLMC_MIB;
        spec.narrow_dweight = !spec.narrow_dweight;
        spec.ignored = 0.3;
        op_add_loss(suite, tier, LLMC_BF16, spec);
    }
}

static void add_fast_options(op_suite *suite) {
    static const loss_spec SPECS[] = {
        {"fast_ignored", .ignored = 0.5, .counted_rows_bound = true},
        {"fast_ignored", .ignored = 0.95},
        {"fast_ignored", .ignored = 0.6, .ignoring = IGNORE_FIRST_ROWS, .accumulate = true},
        {"fast_ignored", .ignored = 1, .narrow_dweight = true},
        {"fast_ignored", .ignored = 1, .accumulate = true},
        {"fast_options", .class_weights = true, .z_loss = 0.01f},
        {"fast_token_weights", .token_weights = 1, .shift = 1, .ignored = 0.2},
        {"fast_token_scaling", .token_scaling = true, .label_loss = 0.7, .planted_every = 2},
        {"fast_options", .softcap = 3, .temperature = 0.7f},
        {"fast_options", .reduction = LLMC_REDUCTION_NONE, .shift = 1, .sequence_length = 100,
         .outputs = BIT(LOSS) | BIT(LOG_PROBABILITY) | BIT(LOG_SUM_EXP),
         .upstreams = BIT(LOSS) | BIT(LOG_PROBABILITY) | BIT(LOG_SUM_EXP), .saved = true, .gap = 8},
        {"fast_loss_only", .no_dx = true, .no_dweight = true, .ignored = 0.2},
        {"fast_frozen", .no_dweight = true, .narrow_dx = true},
        {"fast_frozen", .no_dx = true},
        {"fast_confident", .label_loss = 0.001, .planted_every = 1},
        {"fast_hard_tokens", .label_loss = 50, .planted_every = 7},
        {"fast_hard_tokens", .label_loss = 80, .planted_every = 7, .z_loss = 0.01f},
        {"fast_hard_tokens", .label_loss = 100, .planted_every = 650, .ignored = 0.001},
        {"fast_hard_tokens", .label_loss = 100, .planted_every = 1, .saved = true},
        {"fast_hard_tokens", .label_loss = 1000, .planted_every = 7, .ignored = 0.3},
        {"fast_hard_tokens", .label_loss = 1000, .planted_every = 7, .no_dx = true,
         .no_dweight = true, .reduction = LLMC_REDUCTION_NONE},
        {"fast_hard_tokens", .label_loss = 100, .planted_every = 7, .ranks = 2},
        {"fast_smoothing", .label_smoothing = 0.1f, .ignored = 0.3, .temperature = 0.7f},
        {"fast_smoothing", .label_smoothing = 1, .bias_deviation = 1, .narrow_dweight = true},
        {"fast_smoothing", .label_smoothing = 0.3f, .token_weights = 1, .accumulate = true,
         .reduction = LLMC_REDUCTION_NONE, .upstreams = BIT(LOSS), .x_mean = 1, .saved = true},
        {"fast_smoothing", .label_smoothing = 0.1f, .ranks = 3, .uneven = true,
         .bias_deviation = 1},
        {"fast_policy", .outputs = ALL_UPSTREAMS, .upstreams = ALL_UPSTREAMS, .saved = true,
         .narrow_dweight = true, .narrow_dx = true, .temperature = 1.3f},
        {"fast_policy", .outputs = ALL_OUTPUTS, .upstreams = ALL_UPSTREAMS, .softcap = 5,
         .narrow_dweight = true, .ignored = 0.2},
        {"fast_policy", .outputs = ALL_OUTPUTS, .label_loss = 100, .planted_every = 7},
        {"fast_policy", .outputs = ALL_OUTPUTS, .upstreams = BIT(ENTROPY), .label_loss = 30,
         .planted_every = 3},
        {"fast_bias", .bias_deviation = 3, .outputs = ALL_OUTPUTS, .softcap = 10},
        {"fast_bias", .bias_deviation = 1, .infinite = true, .outputs = ALL_OUTPUTS},
        {"fast_bias", .bias_deviation = 1, .infinite = true, .outputs = ALL_OUTPUTS, .ranks = 8,
         .upstreams = ALL_UPSTREAMS},
        {"fast_shards", .ranks = 1},
        {"fast_shards", .ranks = 2, .uneven = true, .z_loss = 0.01f, .ignored = 0.3},
        {"fast_shards", .ranks = 3, .saved = true, .softcap = 10},
        {"fast_shards", .ranks = 8, .uneven = true, .class_weights = true},
    };
    for (size_t i = 0; i < LLMC_COUNT(SPECS); i++) {
        loss_spec spec = SPECS[i];
        spec.rows = 700, spec.vocabulary = 1100, spec.width = 128;
        spec.limit = i % 2 ? 2 * LLMC_MIB : 0;
        add_modes(suite, OP_GPU, LLMC_BF16, spec, LLMC_HEAD_LEAN);
        spec.rows = 100, spec.vocabulary = 300, spec.width = 64, spec.limit = 0;
        op_add_loss(suite, OP_USUAL, LLMC_BF16, spec);
    }
    static const loss_spec KEPT[] = {
        {.narrow_dweight = true, .label_smoothing = 0.1f, .bias_deviation = 1, .ignored = 0.3},
        {.narrow_dweight = true, .logit_deviation = 12, .no_dx = true},
        {.narrow_dweight = true, .softcap = 10, .gap = 8},
        {.accumulate = true, .label_loss = 100, .planted_every = 7, .z_loss = 0.01f},
        {.ranks = 2, .uneven = true},
    };
    for (size_t i = 0; i < LLMC_COUNT(KEPT); i++) {
        loss_spec spec = KEPT[i];
        spec.name = "fast_kept_tile";
        spec.rows = 700, spec.vocabulary = 4099, spec.width = 232;
        spec.mode = LLMC_HEAD_LEAN, spec.limit = 2 * LLMC_MIB;
        op_add_loss(suite, OP_GPU, LLMC_BF16, spec);
    }
    // The first tiles' part of dx must follow an offset that a later tile raises.
    ADD(OP_GPU, LLMC_BF16, "fast_rising_offset", 300, 4099, 64, .mode = LLMC_HEAD_LEAN,
        .limit = LEAST, .logit_deviation = 12);
    // With the label's entry rounded to bf16, dx would err by 1.6e-3.
    ADD(OP_GPU, LLMC_BF16, "fast_label_term", 300, 4099, 72, .saved = true,
        .gpu_dx_tolerance = 4e-4);
    ADD_TWO_MODES(OP_GPU, LLMC_BF16, "fast_label_term", 300, 4099, 264, .ignored = 0.2,
                  .gpu_dx_tolerance = 4e-4);
    ADD(OP_GPU, LLMC_BF16, "fast_label_term", 300, 4099, 72, .ranks = 3, .softcap = 20, .gap = 8,
        .gpu_dx_tolerance = 4e-4);
    ADD_TWO_MODES(OP_GPU, LLMC_BF16, "fast_filtered", 700, 4096, 128, .peaked = true,
                  .filter_eps = 0x1p-12f);
    ADD(OP_GPU, LLMC_BF16, "fast_filtered", 700, 4096, 64, .mode = LLMC_HEAD_LEAN, .peaked = true,
        .filter_eps = 0x1p-12f, .limit = LEAST, .narrow_dweight = true, .ignored = 0.2);
}

// The loss keeps its usual tolerance.
static void add_fp8(op_suite *suite) {
    static const loss_spec SPECS[] = {
        {"fast_fp8", 500, 1100, 64, .narrow_dx = true},
        {"fast_fp8", 1300, 3001, 208, .ignored = 0.3, .accumulate = true,
         .counted_rows_bound = true},
        {"fast_fp8", 2000, 4000, 272, .ignored = 0.4, .narrow_dx = true},
        {"fast_fp8", 1000, 5000, 256, .softcap = 3, .temperature = 0.7f},
        {"fast_fp8", 4100, 2100, 64, .limit = 4 * LLMC_MIB, .token_weights = 1, .ignored = 0.1},
        {"fast_fp8", 700, 1100, 64, .label_smoothing = 0.1f, .z_loss = 0.01f},
        {"fast_fp8", 700, 1100, 64, .label_smoothing = 0.3f, .label_loss = 0.1, .planted_every = 2},
        {"fast_fp8", 700, 1100, 64, .ignored = 1},
        {"fast_fp8", 700, 4000, 64, .ranks = 2, .ignored = 0.1},
        {"fast_fp8_confident", 700, 1100, 64, .label_loss = 0.001, .planted_every = 1},
        {"fast_fp8_hard_tokens", 700, 1100, 64, .label_loss = 30, .planted_every = 7},
        {"fast_fp8_hard_tokens", 700, 1100, 64, .label_loss = 100, .planted_every = 7},
        // Most of each row's probability is in classes under 2^-12.
        {"fast_fp8_long_tail", 300, 40000, 64, .x_mean = 0.5},
        {"fast_fp8_peaked", 700, 4096, 128, .peaked = true},
    };
    for (size_t i = 0; suite->backend->fp8_linear_cross_entropy && i < LLMC_COUNT(SPECS); i++) {
        loss_spec spec = SPECS[i];
        spec.fp8 = true;
        op_add_loss(suite, i == 0 ? OP_SMALL : OP_GPU, LLMC_BF16, spec);
    }
}

static void add_general(op_suite *suite, llmc_dtype dtype) {
    bool narrow = dtype != LLMC_F32;
    ADD_ALL_MODES(OP_SMALL, dtype, "bias", 33, 131, 21, .bias_deviation = 1, .narrow_dx = narrow,
                  .narrow_dweight = narrow, .ignored = 0.2);
    ADD_ALL_MODES(OP_USUAL, dtype, "bias", 33, 131, 40, .bias_deviation = 1, .accumulate = true,
                  .counted_rows_bound = true, .ignored = 0.5);
    ADD_ALL_MODES(OP_USUAL, dtype, "tiny", 1, 2, 1, .bias_deviation = 1);
    ADD_TWO_MODES(OP_USUAL, dtype, "many_tiles", 530, 520, 20, .limit = LEAST, .bias_deviation = 1,
                  .label_smoothing = 0.1f, .outputs = ALL_OUTPUTS, .upstreams = ALL_UPSTREAMS,
                  .narrow_dx = narrow, .narrow_dweight = narrow, .ignored = 0.02);
    ADD_TWO_MODES(OP_GPU, dtype, "many_tiles", 800, 1300, 100, .limit = 3 * LLMC_MIB, .ranks = 3,
                  .uneven = true, .label_smoothing = 0.1f, .outputs = ALL_OUTPUTS);
    ADD_TWO_MODES(OP_USUAL, dtype, "hard_tokens", 40, 300, 36, .label_loss = 1000,
                  .planted_every = 5);
    ADD_TWO_MODES(OP_USUAL, dtype, "mean_count", 256, 100, 32, .calls = 8, .ignored = 0.9,
                  .ignoring = IGNORE_UNEVENLY);
    ADD(OP_USUAL, dtype, "micro_batch_ignored", 128, 100, 32, .calls = 4, .ignored = 0.5,
        .ignoring = IGNORE_FIRST_ROWS);
    ADD(OP_GPU, dtype, "real_width", 200, 700, 1600, .label_smoothing = 0.1f);
    ADD(OP_USUAL, dtype, "real_width", 5, 40, 12288, .narrow_dx = narrow);
}

// Sums over chunks stay in fp32, so the same tolerance holds however many there are.
static void add_drift(op_suite *suite) {
    static const int64_t CALLS[] = {1, 16, 1024};
    for (size_t i = 0; i < LLMC_COUNT(CALLS); i++) {
        ADD(OP_USUAL, LLMC_BF16, "dweight_drift", 2048, 64, 32, .x_mean = 1, .calls = CALLS[i]);
    }
    ADD_TWO_MODES(OP_GPU, LLMC_BF16, "dweight_drift", 8192, 256, 64, .x_mean = 1, .limit = LEAST,
                  .narrow_dweight = true);
    ADD(OP_GPU, LLMC_BF16, "dweight_drift", 8192, 256, 60, .x_mean = 1, .limit = LEAST,
        .narrow_dweight = true);
}

static void draw_gradients(op_dice *dice, loss_spec *spec, llmc_dtype dtype) {
    spec->mode = op_chance(dice, 0.15) ? LLMC_HEAD_FULL : (llmc_head_mode)op_between(dice, 0, 1);
    if (spec->mode != LLMC_HEAD_FULL && op_chance(dice, 0.5))
        spec->limit = LEAST << op_between(dice, 0, 10);
    spec->no_dx = op_chance(dice, 0.1);
    spec->no_dweight = !(spec->saved && spec->no_dx) && op_chance(dice, 0.15);
    spec->narrow_dx = dtype != LLMC_F32 && !spec->no_dx && op_chance(dice, 0.5);
    spec->narrow_dweight = dtype != LLMC_F32 && !spec->no_dweight && op_chance(dice, 0.4);
    spec->accumulate = !spec->narrow_dweight && !spec->no_dweight && op_chance(dice, 0.3);
    spec->counted_rows_bound = op_chance(dice, 0.3);
}

static void add_random(op_suite *suite, bool fast) {
    op_dice dice = {.key = fast};
    for (int i = 0; i < 140; i++) {
        bool big = i >= (fast ? 40 : 100);
        llmc_dtype dtype = fast ? LLMC_BF16 : (llmc_dtype)(i % 3);
        loss_spec spec = {.name = fast ? "fast_random" : "random"};
        spec.rows = op_between(&dice, 1, big ? 700 : 80);
        spec.vocabulary = op_between(&dice, 1, big ? 1300 : 400);
        spec.width = op_between(&dice, 1, big ? 200 : 70);
        if (op_chance(&dice, 0.3)) spec.gap = fast ? 8 : op_between(&dice, 1, 8);
        if (fast) spec.width = llmc_round_up(spec.width, 8);
        if (op_chance(&dice, 0.4)) spec.bias_deviation = 1;
        if (!fast && op_chance(&dice, 0.15)) spec.offset = 1;
        op_draw_loss_options(&dice, &spec);
        draw_gradients(&dice, &spec, dtype);
        op_add_loss(suite, big ? OP_GPU : OP_USUAL, dtype, spec);
    }
}

static void add_large(op_suite *suite) {
    ADD_ALL_MODES(OP_LARGE, LLMC_BF16, "offsets_past_int32", 24, 128256, 32, .lead_rows = 16872,
                  .limit = 16384 * LLMC_MIB, .reduction = LLMC_REDUCTION_NONE,
                  .upstreams = BIT(LOSS));
    ADD(OP_LARGE, LLMC_BF16, "offsets_past_int32", 24, 128256, 32, .lead_rows = 16872,
        .limit = 16384 * LLMC_MIB, .reduction = LLMC_REDUCTION_NONE, .upstreams = BIT(LOSS),
        .label_smoothing = 0.1f, .softcap = 30);
    ADD_TWO_MODES(OP_LARGE, LLMC_BF16, "weights_past_int32", 32, 300, 8192, .lead_classes = 262144,
                  .x_mean = 0.1);
    ADD_TWO_MODES(OP_LARGE, LLMC_F16, "loss_scale", 24, 128256, 32, .lead_rows = 32744,
                  .loss_scale = 65536, .narrow_dx = true);
    ADD_TWO_MODES(OP_LARGE, LLMC_BF16, "first_token_race", 300, 2100, 32,
                  .reduction = LLMC_REDUCTION_NONE, .runs = 1000);
}

void op_linear_loss_cases(op_suite *suite) {
    add_fast_kernels(suite);
    add_fast_shapes(suite);
    add_fast_options(suite);
    add_fp8(suite);
    add_random(suite, true);
    op_add_common_losses(suite, 40);
    for (llmc_dtype dtype = LLMC_F32; dtype <= LLMC_F16; dtype++) add_general(suite, dtype);
    add_drift(suite);
    add_random(suite, false);
    add_large(suite);
}
