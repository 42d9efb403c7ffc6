// The attention cases. A spec starts: name, batch, length, heads, KV heads, head size.
#include "dev/tests/ops/attention.h"

// With one field named, compilers do not warn of those left out.
#define ADD(tier, dtype, title, ...)                                                               \
    op_add_attention(suite, tier, dtype, (attention_spec){.name = (title), __VA_ARGS__})

// The head sizes that have kernels of their own on every GPU.
static const int64_t MAIN_SIZES[] = {64, 128, 256};
static const int64_t OTHER_SIZES[] = {80, 96, 1, 7, 16, 32, 33, 48, 72, 100, 160, 256};

static void add_each_kernel(op_suite *suite) {
    static const int64_t SIZES[] = {64, 128, 256, 80, 20};
    for (size_t i = 0; i < LLMC_COUNT(SIZES); i++) {
        for (llmc_dtype dtype = LLMC_F32; dtype <= LLMC_F16; dtype++) {
            bool plain_path = dtype == LLMC_F32 || SIZES[i] == 20;
            op_tier tier = dtype == LLMC_F32 && i > 0 ? OP_USUAL : OP_SMALL;
            int64_t length = plain_path ? 37 : dtype == LLMC_BF16 && i < 2 ? 260 : 133;
            ADD(tier, dtype, "basic", 1, length, 2, 1 + (dtype == LLMC_F16), SIZES[i]);
            ADD(tier, dtype, "basic", 1, length, 2, 1 + (dtype != LLMC_F16), SIZES[i],
                .mask = MASK_HOLES, .document_length = length / 2);
            if (dtype == LLMC_BF16)
                ADD(tier, dtype, "window", 1, length, 2, 1, SIZES[i], .window = 30);
        }
    }
    // Few queries take the portable tilings of cards with little shared memory.
    ADD(OP_SMALL, LLMC_BF16, "basic", 1, 64, 2, 1, 128, .earlier_keys = 70, .mask = MASK_HOLES);
}

static void add_lengths(op_suite *suite) {
    static const int64_t TILE_EDGES[] = {192, 256, 320, 384, 512, 640, 768, 1024};
    for (int64_t length = 1; length <= 130; length++) {
        int64_t other = OTHER_SIZES[length % 2];
        ADD(OP_USUAL, LLMC_BF16, "short_lengths", 2, length, 1, 1, 64);
        ADD(OP_GPU, LLMC_BF16, "short_lengths", 1, length, 2, 1, 128);
        ADD(OP_GPU, LLMC_BF16, "short_lengths", 1, length, 2, 1, 256);
        ADD(OP_GPU, LLMC_F16, "short_lengths", 1, length, 1, 1, length % 3 ? other : 64);
        ADD(OP_USUAL, LLMC_F32, "short_lengths", 1, length, 2, 1, 8 + length % 5);
    }
    for (size_t i = 0; i < 3 * LLMC_COUNT(TILE_EDGES); i++) {
        int64_t length = TILE_EDGES[i / 3] + (int64_t)(i % 3) - 1;
        ADD(length < 300 ? OP_USUAL : OP_GPU, LLMC_BF16, "tile_edges", 2, length, 1, 1, 64);
        ADD(OP_GPU, LLMC_BF16, "tile_edges", 1, length, 2, 1, 128);
        ADD(OP_GPU, LLMC_BF16, "tile_edges", 1, length, 1, 1, 256);
        ADD(OP_GPU, i % 2 ? LLMC_F16 : LLMC_BF16, "tile_edges", 1, length, 1, 1,
            OTHER_SIZES[i / 2 % 2]);
        ADD(OP_USUAL, LLMC_F32, "tile_edges", 1, length, 1, 1, 8);
    }
}

static void add_shapes(op_suite *suite) {
    static const int64_t GROUPS[][2] = {{14, 2}, {9, 3}, {32, 4}, {12, 12}, {8, 1}};
    for (llmc_dtype dtype = LLMC_F32; dtype <= LLMC_F16; dtype++) {
        for (size_t i = 0; i < LLMC_COUNT(OTHER_SIZES); i++) {
            ADD(OP_USUAL, dtype, "head_sizes", 2, 70, 2, 1, OTHER_SIZES[i]);
        }
        for (attention_layout layout = LAYOUT_PACKED; layout < LAYOUT_KINDS; layout++) {
            ADD(OP_USUAL, dtype, "layouts", 2, 67, 4, 2, 64, .layout = layout, .scale = 0.2f);
            ADD(OP_GPU, dtype, "layouts", 2, 140, 2, 2, 128, .layout = layout);
            ADD(OP_USUAL, dtype, "no_queries", 3, 1, 4, 2, 8, .layout = layout, .earlier_keys = 4,
                .no_queries = true);
        }
    }
    for (int64_t size = 8; size <= 264; size += 8) {
        ADD(OP_GPU, size % 16 ? LLMC_BF16 : LLMC_F16, "padded_heads", 2, 150, 2, 1, size,
            .layout = size % 24 ? LAYOUT_GAPS : LAYOUT_PACKED);
    }
    for (size_t i = 0; i < LLMC_COUNT(GROUPS); i++) {
        const int64_t *group = GROUPS[i];
        ADD(OP_USUAL, LLMC_F32, "groups", 2, 19, group[0], group[1], 16);
        ADD(OP_USUAL, LLMC_F16, "groups", 2, 33, group[0], group[1], 64);
        ADD(OP_GPU, LLMC_BF16, "groups", 2, 200, group[0], group[1], 64);
        ADD(OP_GPU, LLMC_BF16, "groups", 1, 150, group[0], group[1], 128);
    }
}

static void add_masks(op_suite *suite, op_tier tier, llmc_dtype dtype, int64_t size) {
    static const int64_t FEWER[][2] = {{1, 1},   {1, 127},  {1, 700},   {5, 64},
                                       {64, 64}, {130, 37}, {129, 256}, {200, 1}};
    static const int64_t DOCUMENTS[] = {1, 5, 60, 200};
    int64_t length = tier == OP_GPU ? 530 : 270;
    for (size_t i = 0; i < LLMC_COUNT(FEWER); i++) {
        ADD(tier, dtype, "fewer_queries", 2, FEWER[i][0], 2, 1, size, .earlier_keys = FEWER[i][1],
            .layout = i % 2 ? LAYOUT_DENSE : LAYOUT_PACKED);
    }
    for (attention_mask mask = MASK_LEFT; mask < MASK_KINDS; mask++) {
        const char *name = mask == MASK_LEFT       ? "padding_mask_kept"
                           : mask == MASK_SEQUENCE ? "fully_masked_row"
                                                   : "key_mask";
        ADD(tier, dtype, name, 2, length, 1, 1, size, .mask = mask);
        ADD(tier, dtype, "both_masks", 2, length - 14, 2, 1, size, .mask = mask,
            .document_length = 90, .earlier_keys = mask % 2 ? 0 : 45);
    }
    for (size_t i = 0; i < LLMC_COUNT(DOCUMENTS); i++) {
        ADD(tier, dtype, "documents", 2, length, 2, 2, size, .document_length = DOCUMENTS[i]);
    }
    ADD(tier, dtype, "large_scores", 1, 200, 2, 1, size, .score_mean = 1e4);
    ADD(tier, dtype, "large_scores", 1, 200, 2, 1, size, .score_deviation = 3000);
    ADD(tier, dtype, "large_scores", 1, 200, 2, 1, size, .score_deviation = 8);
    ADD(tier, dtype, "scores_below_minus_10000", 2, 140, 1, 1, size, .score_mean = -1.2e4,
        .mask = MASK_LEFT);
}

static void add_windows(op_suite *suite, op_tier tier, llmc_dtype dtype, int64_t size) {
    static const int64_t WINDOWS[] = {1, 2, 63, 64, 65, 129, 200, INT64_MAX};
    int64_t length = tier == OP_GPU ? 530 : 270;
    for (size_t i = 0; i < LLMC_COUNT(WINDOWS); i++) {
        int64_t window = WINDOWS[i];
        ADD(tier, dtype, "window", 1, length, 2, 1, size, .window = window);
        ADD(tier, dtype, "window", 2, i % 2 ? 1 : 100, 2, 1, size, .window = window,
            .earlier_keys = 333);
        ADD(tier, dtype, "window", 2, length, 1, 1, size, .window = window, .document_length = 150,
            .mask = (attention_mask)(i % MASK_KINDS));
    }
}

// Hopper's fused backward pass takes heads of 72 to 128 and lengths over 1024, with at least 64
// blocks of 64 queries in a GQA group. An odd group moves a head's terms of dq between warpgroups.
static void add_fused_backward(op_suite *suite) {
    static const int64_t LENGTHS[] = {1025, 1088, 1089, 1151, 1152, 1153};
    static const int64_t DOCUMENTS[] = {5, 150, 700};
    for (int64_t i = 0; i < (int64_t)LLMC_COUNT(LENGTHS); i++) {
        int64_t length = LENGTHS[i], group = 4 + i % 2;
        ADD(OP_GPU, LLMC_BF16, "fused_backward", 1, length, group, 1, 128);
        ADD(OP_GPU, LLMC_F16, "fused_backward", 1, length, 2 * group, 2, 72 + 8 * i,
            .layout = LAYOUT_GAPS, .earlier_keys = 57 * i + 14);
        ADD(OP_GPU, LLMC_BF16, "fused_backward", 2, length, group, 1, 128,
            .document_length = DOCUMENTS[i % 3], .earlier_keys = i % 2 ? 300 : 0, .runs = 5);
    }
    ADD(OP_GPU, LLMC_BF16, "fused_backward", 1, 4100, 1, 1, 72);
    ADD(OP_GPU, LLMC_BF16, "fused_backward", 1, 1100, 4, 1, 128, .lead = 60, .runs = 20);
    ADD(OP_GPU, LLMC_BF16, "fused_backward", 1, 1100, 4, 1, 128, .score_deviation = 3000);
    ADD(OP_SMALL, LLMC_BF16, "fused_backward", 1, 1025, 4, 1, 72, .document_length = 400);
}

// Hopper's kernels turn dq and dk back at head sizes 64 and 128, and a second pass does at others.
static void add_rope(op_suite *suite) {
    ADD(OP_SMALL, LLMC_BF16, "through_rope", 2, 70, 2, 1, 64, .document_length = 30, .rope = true);
    ADD(OP_GPU, LLMC_BF16, "through_rope", 2, 450, 7, 1, 64, .rope = true);
    ADD(OP_GPU, LLMC_BF16, "through_rope", 2, 300, 2, 2, 128, .window = 100, .rope = true);
    ADD(OP_GPU, LLMC_BF16, "through_rope", 2, 1100, 4, 1, 128, .document_length = 700,
        .rope = true);
    ADD(OP_GPU, LLMC_BF16, "through_rope", 1, 130, 2, 1, 80, .rope = true);
}

static void add_random(op_suite *suite) {
    static const int64_t SIZES[] = {64, 64, 128, 128, 80, 96, 24, 256, 192};
    op_dice dice = {.key = 4};
    for (int i = 0; i < 80; i++) {
        attention_spec spec = {.name = "random"};
        spec.batch = op_between(&dice, 1, 3);
        spec.length = op_between(&dice, 1, i < 24 ? 100 : 420);
        spec.kv_heads = op_between(&dice, 1, 2);
        spec.heads = spec.kv_heads * op_between(&dice, 1, 3);
        spec.head_size = OP_PICK(&dice, SIZES);
        spec.layout = (attention_layout)op_between(&dice, LAYOUT_PACKED, LAYOUT_GAPS);
        if (op_chance(&dice, 0.3)) spec.earlier_keys = op_between(&dice, 1, 200);
        if (op_chance(&dice, 0.4)) spec.mask = (attention_mask)op_between(&dice, 1, MASK_KINDS - 1);
        if (op_chance(&dice, 0.4)) spec.document_length = op_between(&dice, 2, 200);
        if (op_chance(&dice, 0.3)) spec.window = op_between(&dice, 1, 300);
        llmc_dtype dtype = i % 8 == 0 ? LLMC_F32 : i % 4 == 1 ? LLMC_F16 : LLMC_BF16;
        op_add_attention(suite, i < 24 ? OP_USUAL : OP_GPU, dtype, spec);
    }
}

void op_attention_cases(op_suite *suite) {
    add_each_kernel(suite);
    add_lengths(suite);
    add_shapes(suite);
    add_masks(suite, OP_USUAL, LLMC_F32, 12);
    add_masks(suite, OP_USUAL, LLMC_F16, 64);
    add_windows(suite, OP_USUAL, LLMC_F32, 12);
    add_windows(suite, OP_USUAL, LLMC_F16, 64);
    for (size_t i = 0; i < LLMC_COUNT(MAIN_SIZES); i++) {
        int64_t size = MAIN_SIZES[i];
        add_masks(suite, OP_GPU, LLMC_BF16, size);
        add_windows(suite, OP_GPU, LLMC_BF16, size);
        // More tiles than processors, so that a persistent kernel's blocks each take several.
        ADD(OP_GPU, LLMC_BF16, "many_tiles", 23, 130, 1024 / size, 1024 / size, size);
        ADD(OP_GPU, LLMC_BF16, "many_tiles", size < 256 ? 17 : 9, 390, 6, 3, size,
            .document_length = 250);
        ADD(OP_GPU, LLMC_BF16, "long", 1, 2100, 2, 1, size);
        ADD(OP_LARGE, LLMC_BF16, "repeats_with_groups", 1, 2048, 1024 / size, 2, size,
            .runs = i ? 20 : 200);
        ADD(OP_LARGE, LLMC_BF16, "offsets_past_int32", 1, 1024, 768 / size, 768 / size, size,
            .lead = 920);
    }
    add_fused_backward(suite);
    add_rope(suite);
    add_random(suite);
}
