// Cases for the cross-entropy of stored logits. A spec starts: name, rows, vocabulary.
#include "dev/tests/ops/loss.h"

#define ADD(tier, ...) op_add_loss(suite, tier, dtype, (loss_spec){__VA_ARGS__})

static void add_kinds(op_suite *suite, llmc_dtype dtype) {
    static const int64_t VOCABULARIES[] = {2, 7, 64, 1023, 1024, 4097, 8200, 32768, 50304};
    for (size_t i = 0; i < LLMC_COUNT(VOCABULARIES); i++) {
        op_tier tier = dtype == LLMC_BF16 && i % 2 ? OP_SMALL : OP_USUAL;
        ADD(tier, "in_place", 3, VOCABULARIES[i], .in_place = true, .offset = i == 6);
    }
    ADD(OP_SMALL, "soft", 20, 133, .soft_labels = true, .outputs = BIT(LOSS) | BIT(PREDICTED));
    ADD(OP_USUAL, "soft", 20, 256, .soft_labels = true, .class_weights = true, .gap = 8,
        .label_smoothing = 0.1f, .z_loss = 0.01f, .ranks = 3, .uneven = true, .in_place = true);
    ADD(OP_USUAL, "soft", 20, 133, .soft_labels = true, .token_weights = 1);
    ADD(OP_USUAL, "given", 20, 133, .probabilities = true, .token_scaling = true,
        .reduction = LLMC_REDUCTION_SUM);
    ADD(OP_SMALL, "given", 20, 133, .probabilities = true, .ignored = 0.2);
    ADD(OP_USUAL, "given", 20, 133, .probabilities = true, .soft_labels = true, .ranks = 2);
    ADD(OP_USUAL, "given", 20, 128, .probabilities = true, .label_smoothing = 0.1f,
        .class_weights = true, .in_place = true, .reduction = LLMC_REDUCTION_NONE,
        .outputs = ALL_OUTPUTS & ~(BIT(ENTROPY) | BIT(LOG_SUM_EXP)),
        .upstreams = BIT(LOSS) | BIT(LOG_PROBABILITY));
    ADD(OP_USUAL, "infinite", 12, 3000, .infinite = true);
    ADD(OP_USUAL, "infinite", 12, 3000, .infinite = true, .ranks = 8, .outputs = ALL_OUTPUTS,
        .upstreams = ALL_UPSTREAMS);
    ADD(OP_USUAL, "ties", 40, 3000, .ties = true, .logit_deviation = 0.4, .outputs = ALL_OUTPUTS);
    ADD(OP_USUAL, "ties", 200, 9, .ties = true, .outputs = ALL_OUTPUTS, .ranks = 3);
    ADD(OP_USUAL, "hard_tokens", 20, 500, .label_loss = 1000, .planted_every = 3);
    ADD(OP_USUAL, "many_rows", 70001, 5, .ignored = 0.3, .loss_scale = 1024,
        .outputs = BIT(LOSS) | BIT(ACCURACY));
}

static void add_random(op_suite *suite) {
    op_dice dice = {.key = 2};
    for (int i = 0; i < 150; i++) {
        loss_spec spec = {.name = "random"};
        spec.rows = op_between(&dice, 1, 60);
        spec.vocabulary = op_between(&dice, 1, i % 5 ? 300 : 3000);
        op_draw_loss_options(&dice, &spec);
        spec.in_place = op_chance(&dice, 0.5);
        if (op_chance(&dice, 0.3)) spec.gap = op_between(&dice, 1, 8);
        if (op_chance(&dice, 0.2)) spec.offset = 1;
        op_add_loss(suite, OP_USUAL, (llmc_dtype)(i % 3), spec);
    }
}

void op_stored_loss_cases(op_suite *suite) {
    op_add_common_losses(suite, 0);
    for (llmc_dtype dtype = LLMC_F32; dtype <= LLMC_F16; dtype++) add_kinds(suite, dtype);
    add_random(suite);
    op_add_loss(suite, OP_LARGE, LLMC_BF16,
                (loss_spec){"offsets_past_int32", 16, 128256, .lead_rows = 16880, .in_place = true,
                            .reduction = LLMC_REDUCTION_NONE});
}
