// The cases that both losses have.
#include "dev/tests/ops/loss.h"

static void draw_outputs(op_dice *dice, loss_spec *spec) {
    if (op_chance(dice, 0.6)) spec->outputs = (unsigned)op_draw(dice) & ALL_OUTPUTS;
    if (op_chance(dice, 0.6)) spec->upstreams = (unsigned)op_draw(dice) & ALL_UPSTREAMS;
    if (spec->upstreams) spec->upstream_gap = op_between(dice, -1, 2);
    spec->saved = op_chance(dice, 0.25);
    if (spec->saved) spec->outputs |= spec->upstreams & BIT(ENTROPY);
}

void op_draw_loss_options(op_dice *dice, loss_spec *spec) {
    static const double IGNORED[] = {0, 0, 0.1, 0.5, 0.9};
    static const float SMOOTHING[] = {0, 0, 0, 0.1f, 0.1f, 1};
    spec->reduction = (llmc_reduction)op_between(dice, 0, 2);
    if (spec->reduction == LLMC_REDUCTION_MEAN && op_chance(dice, 0.3)) spec->denominator = 777;
    spec->label_smoothing = OP_PICK(dice, SMOOTHING);
    if (op_chance(dice, 0.3)) spec->z_loss = 0.01f;
    if (op_chance(dice, 0.3)) spec->softcap = op_chance(dice, 0.5) ? 3 : 30;
    if (op_chance(dice, 0.3)) spec->temperature = op_chance(dice, 0.5) ? 0.7f : 2;
    spec->class_weights = op_chance(dice, 0.3);
    spec->own_ignore_index = op_chance(dice, 0.15);
    spec->ignored = OP_PICK(dice, IGNORED);
    if (spec->rows > 8 && op_chance(dice, 0.25)) {
        spec->shift = op_between(dice, 1, 2);
        if (spec->rows % 2 == 0) spec->sequence_length = spec->rows / 2;
    }
    if (spec->vocabulary >= 16 && (!spec->width || spec->width >= 32) && op_chance(dice, 0.3)) {
        spec->label_loss = 0.3;
        spec->planted_every = 3;
    }
    draw_outputs(dice, spec);
    if (spec->vocabulary >= 8 && op_chance(dice, 0.15)) {
        spec->ranks = (int)op_between(dice, 1, 4);
        spec->uneven = op_chance(dice, 0.5);
    }
}

// Each spec starts: name, rows, vocabulary.
static const loss_spec OPTIONS[] = {
    {"plain", 70, 301, .reduction = LLMC_REDUCTION_MEAN},
    {"loss_only", 70, 301, .no_dx = true, .no_dweight = true, .ignored = 0.2},
    {"every_option", 70, 301, .reduction = LLMC_REDUCTION_NONE, .label_smoothing = 0.1f,
     .z_loss = 0.01f, .softcap = 5, .temperature = 0.7f, .shift = 1, .sequence_length = 35,
     .class_weights = true, .outputs = ALL_OUTPUTS, .upstreams = ALL_UPSTREAMS, .ignored = 0.2,
     .label_loss = 0.3, .planted_every = 3},
    {"shards", 40, 301, .outputs = ALL_OUTPUTS, .upstreams = ALL_UPSTREAMS, .saved = true,
     .ranks = 2, .label_smoothing = 0.1f, .ignored = 0.2},
    {"smoothing", 40, 130, .label_smoothing = 0.1f},
    {"class_weights", 40, 130, .class_weights = true, .ignored = 0.2},
    {"class_weights", 40, 130, .class_weights = true, .label_smoothing = 0.2f, .z_loss = 0.01f},
    {"token_weights", 40, 130, .token_weights = 1, .ignored = 0.2},
    {"token_weights", 40, 130, .token_weights = 1, .reduction = LLMC_REDUCTION_NONE, .shift = 1,
     .sequence_length = 8, .label_smoothing = 0.1f, .z_loss = 0.01f, .class_weights = true,
     .outputs = ALL_OUTPUTS, .upstreams = ALL_UPSTREAMS, .saved = true},
    {"token_weights", 40, 130, .token_weights = 1000, .denominator = 40000},
    {"token_scaling", 40, 130, .token_scaling = true, .label_loss = 0.7, .planted_every = 2},
    {"token_scaling", 40, 130, .token_scaling = true, .token_weights = 1, .softcap = 5,
     .temperature = 0.7f, .z_loss = 0.01f, .reduction = LLMC_REDUCTION_SUM, .ranks = 2},
    {"z_loss", 40, 130, .z_loss = 0.05f, .reduction = LLMC_REDUCTION_SUM},
    {"softcap", 40, 130, .softcap = 2},
    {"temperature", 40, 130, .temperature = 0.6f},
    {"shift", 40, 130, .shift = 1, .sequence_length = 8},
    {"shift", 40, 130, .shift = 3, .reduction = LLMC_REDUCTION_NONE},
    {"ignore_index", 40, 5, .own_ignore_index = true, .ignored = 0.2},
    {"denominator", 40, 130, .denominator = 100, .z_loss = 0.01f, .class_weights = true},
    {"accuracy", 40, 130, .outputs = BIT(ACCURACY), .ignored = 0.3, .label_loss = 0.3,
     .planted_every = 2},
    {"policy", 40, 130, .outputs = BIT(LOG_PROBABILITY) | BIT(ENTROPY),
     .upstreams = BIT(LOG_PROBABILITY) | BIT(ENTROPY), .temperature = 1.3f},
    {"entropy", 40, 130, .outputs = BIT(ENTROPY), .upstreams = BIT(ENTROPY), .saved = true},
    {"log_sum_exp", 40, 130, .outputs = BIT(LOG_SUM_EXP), .upstreams = BIT(LOG_SUM_EXP)},
    {"one_class", 9, 1, .outputs = ALL_OUTPUTS},
    {"one_row", 1, 130, .outputs = ALL_OUTPUTS},
    {"very_negative", 20, 130, .logit_mean = -200, .outputs = ALL_UPSTREAMS},
    {"very_positive", 20, 130, .logit_mean = 200, .outputs = ALL_UPSTREAMS},
};
enum { SMALL_OPTIONS = 4 };

// Inputs on which other projects' kernels have gone wrong.
static const loss_spec KNOWN_FAULTS[] = {
    {"padded_tail", 20, 257, .logit_mean = -20, .outputs = BIT(LOSS) | BIT(LOG_PROBABILITY)},
    {"padded_tail", 20, 257, .logit_mean = -20, .outputs = ALL_OUTPUTS, .softcap = 30},
    {"strides", 33, 200, .gap = 8, .reduction = LLMC_REDUCTION_NONE, .upstreams = BIT(LOSS),
     .upstream_gap = -1},
    {"strides", 33, 200, .gap = 3, .offset = 1, .reduction = LLMC_REDUCTION_NONE,
     .upstreams = ALL_UPSTREAMS, .upstream_gap = 2},
    {"label_out_of_range", 20, 250, .reduction = LLMC_REDUCTION_NONE, .bad_label = 250},
    {"label_out_of_range", 20, 250, .reduction = LLMC_REDUCTION_NONE, .bad_label = 255},
    {"label_out_of_range", 20, 250, .reduction = LLMC_REDUCTION_NONE, .bad_label = -1},
    {"label_out_of_range", 20, 250, .reduction = LLMC_REDUCTION_NONE, .bad_label = (1LL << 32) + 7},
    {"all_ignored", 70, 130, .ignored = 1},
    {"all_ignored", 70, 130, .ignored = 1, .outputs = ALL_OUTPUTS, .class_weights = true,
     .z_loss = 0.1f},
    {"chunk_ignored", 600, 70, .ignored = 0.9, .ignoring = IGNORE_FIRST_ROWS, .limit = 4096},
    {"mean_count", 600, 70, .ignored = 0.9, .ignoring = IGNORE_UNEVENLY, .limit = 4096},
    {"unreduced_upstream", 50, 130, .reduction = LLMC_REDUCTION_NONE, .upstreams = BIT(LOSS),
     .bias_deviation = 1},
    {"unreduced_upstream", 50, 130, .reduction = LLMC_REDUCTION_NONE, .upstreams = BIT(LOSS)},
    {"unreduced_scale", 50, 130, .reduction = LLMC_REDUCTION_NONE},
    {"unreduced_scale", 50, 130, .reduction = LLMC_REDUCTION_SUM},
    {"unreduced_scale", 50, 130, .loss_scale = 50},
    {"confident_label", 48, 300, .label_loss = 0.105, .planted_every = 1, .loss_scale = 48},
    {"confident_label", 48, 300, .label_loss = 0.01, .planted_every = 1, .loss_scale = 48},
    {"confident_label", 48, 300, .label_loss = 0.001, .planted_every = 1, .loss_scale = 48},
    {"gradient_row_sums", 48, 300, .label_loss = 0.01, .planted_every = 1,
     .reduction = LLMC_REDUCTION_SUM, .loss_scale = 1.0f / 3},
    {"negative_loss", 60, 200, .bias_deviation = 5, .shift = 1, .sequence_length = 20,
     .ignored = 0.3, .reduction = LLMC_REDUCTION_NONE},
    {"sharded_smoothing", 20, 8, .label_smoothing = 0.1f, .ranks = 1},
    {"sharded_smoothing", 20, 8, .label_smoothing = 0.1f, .ranks = 2},
    {"smoothing_underflow", 20, 130, .label_smoothing = 0.1f, .label_loss = 1e-87,
     .planted_every = 1},
    {"shard_edges", 24, 391, .ranks = 3},
    {"shard_edges", 24, 391, .ranks = 8, .uneven = true},
};

// The same, with real vocabularies.
static const loss_spec WIDE_FAULTS[] = {
    {"padded_tail", 4, 50257, .logit_mean = -20, .outputs = BIT(LOSS) | BIT(LOG_PROBABILITY)},
    {"padded_tail", 3, 129920, .logit_mean = -20, .outputs = ALL_UPSTREAMS},
    {"undefined_lanes", 3, 151936, .reduction = LLMC_REDUCTION_NONE},
    {"near_uniform", 5, 128256, .logit_deviation = 0.1},
};

static void add_at_width(op_suite *suite, op_tier tier, llmc_dtype dtype, loss_spec spec,
                         int64_t width) {
    spec.width = width;
    if (!width) spec.limit = 0, spec.bias_deviation = 0, spec.no_dweight = false;
    op_add_loss(suite, tier, dtype, spec);
    if (!width || (tier == OP_GPU && dtype != LLMC_BF16)) return;
    spec.mode = LLMC_HEAD_LEAN;
    spec.narrow_dx = dtype != LLMC_F32;
    op_add_loss(suite, tier, dtype, spec);
}

static void add_shards(op_suite *suite, llmc_dtype dtype, int64_t width) {
    static const int RANKS[] = {1, 2, 3, 8};
    for (size_t i = 0; i < 2 * LLMC_COUNT(RANKS); i++) {
        loss_spec spec = {"shards",
                          37,
                          528,
                          .ranks = RANKS[i / 2],
                          .uneven = i % 2,
                          .label_smoothing = 0.1f,
                          .class_weights = i % 3,
                          .outputs = ALL_OUTPUTS,
                          .upstreams = ALL_UPSTREAMS,
                          .ignored = 0.2,
                          .bias_deviation = i % 2 ? 1 : 0,
                          .label_loss = 0.3,
                          .planted_every = 4};
        add_at_width(suite, OP_USUAL, dtype, spec, width);
    }
}

void op_add_common_losses(op_suite *suite, int64_t width) {
    for (llmc_dtype dtype = LLMC_F32; dtype <= LLMC_F16; dtype++) {
        for (size_t i = 0; i < LLMC_COUNT(OPTIONS); i++) {
            bool small = i < SMALL_OPTIONS && (dtype == LLMC_BF16 || i == 2);
            add_at_width(suite, small ? OP_SMALL : OP_USUAL, dtype, OPTIONS[i], width);
        }
        for (size_t i = 0; i < LLMC_COUNT(KNOWN_FAULTS); i++) {
            add_at_width(suite, OP_USUAL, dtype, KNOWN_FAULTS[i], width);
        }
        for (size_t i = 0; i < LLMC_COUNT(WIDE_FAULTS); i++) {
            op_tier tier = dtype == LLMC_BF16 || !width ? OP_USUAL : OP_GPU;
            add_at_width(suite, tier, dtype, WIDE_FAULTS[i], width ? 8 : 0);
        }
        add_shards(suite, dtype, width);
        op_add_empty_losses(suite, dtype, width > 0);
    }
}
