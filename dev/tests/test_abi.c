// Pins the public structs and enums, on which programs built against an older header rely.
//
// A struct that starts with `size` may grow at its end, beyond its old size. Its importers must
// then pass the old size as `first_size` (see llmc/base/error.h), and its line here changes.
#include "dev/tests/check.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/llmc.h"

typedef struct pin {
    const char *name;
    long long got, wanted;
} pin;

#define VALUE(expression, wanted)                                                                  \
    { #expression, (long long)(expression), (wanted) }
#define LAYOUT(type, bytes, last_field, offset)                                                    \
    VALUE(sizeof(type), bytes), VALUE(offsetof(type, last_field), offset)

static bool all_hold(const pin *pins, size_t count) {
    bool held = true;
    for (size_t i = 0; i < count; i++) {
        if (pins[i].got == pins[i].wanted) continue;
        printf("  %s is %lld, and was released as %lld\n", pins[i].name, pins[i].got,
               pins[i].wanted);
        held = false;
    }
    return held;
}

static bool structs_keep_their_layout(void) {
    static const pin PINS[] = {
        LAYOUT(llmc_error, 1024, message, 0),
        LAYOUT(llmc_device_options, 16, tf32, 13),
        LAYOUT(llmc_device_info, 168, free_bytes, 160),
        LAYOUT(llmc_context, 40, workspace_bytes, 32),
        LAYOUT(llmc_upstream, 16, stride, 8),
        LAYOUT(llmc_vocabulary_shards, 40, user, 32),
        LAYOUT(llmc_loss, 240, token_scaling, 232),
        LAYOUT(llmc_linear_logits, 144, counted_rows_bound, 136),
        LAYOUT(llmc_stored_logits, 80, probabilities, 72),
        LAYOUT(llmc_softmax, 120, dscores, 112),
        LAYOUT(llmc_heads, 32, head_stride, 24),
        LAYOUT(llmc_attention, 352, dv, 320),
        LAYOUT(llmc_config, 136, qk_norm, 131),
        LAYOUT(llmc_tensor_info, 112, name, 41),
        LAYOUT(llmc_group_options, 56, user, 48),
        LAYOUT(llmc_model_options, 96, vocabulary_parallel, 93),
        LAYOUT(llmc_memory_plan, 88, sent_per_micro_batch, 80),
        LAYOUT(llmc_batch, 56, ends_step, 48),
        LAYOUT(llmc_score, 24, counted_tokens, 16),
        LAYOUT(llmc_step_summary, 24, gradient_norm, 16),
        LAYOUT(llmc_update, 56, seed, 48),
        LAYOUT(llmc_generation, 80, user, 72),
        LAYOUT(llmc_bundle_options, 24, notice, 16),
        LAYOUT(llmc_bundle_info, 40, has_weights, 36),
        LAYOUT(llmc_run_position, 32, next_sequence, 24),
    };
    return all_hold(PINS, LLMC_COUNT(PINS));
}

static bool constants_keep_their_values(void) {
    static const pin PINS[] = {
        VALUE(LLMC_OK, 0),
        VALUE(LLMC_ERROR_ARGUMENT, 1),
        VALUE(LLMC_ERROR_FILE, 2),
        VALUE(LLMC_ERROR_DATA, 3),
        VALUE(LLMC_ERROR_MEMORY, 4),
        VALUE(LLMC_ERROR_DEVICE, 5),
        VALUE(LLMC_ERROR_UNSUPPORTED, 6),
        VALUE(LLMC_ERROR_NUMERIC, 7),
        VALUE(LLMC_F32, 0),
        VALUE(LLMC_BF16, 1),
        VALUE(LLMC_F16, 2),
        VALUE(LLMC_DEVICE_CPU, 0),
        VALUE(LLMC_DEVICE_CUDA, 1),
        VALUE(LLMC_REDUCTION_MEAN, 0),
        VALUE(LLMC_REDUCTION_SUM, 1),
        VALUE(LLMC_REDUCTION_NONE, 2),
        VALUE(LLMC_HEAD_FUSED, 0),
        VALUE(LLMC_HEAD_LEAN, 1),
        VALUE(LLMC_HEAD_FULL, 2),
        VALUE(LLMC_FAMILY_GPT2, 0),
        VALUE(LLMC_FAMILY_LLAMA, 1),
        VALUE(LLMC_FAMILY_QWEN2, 2),
        VALUE(LLMC_FAMILY_QWEN3, 3),
        VALUE(LLMC_TENSOR_TOKEN_EMBEDDING, 0),
        VALUE(LLMC_TENSOR_POSITION_EMBEDDING, 1),
        VALUE(LLMC_TENSOR_HEAD, 2),
        VALUE(LLMC_TENSOR_FINAL_NORM_WEIGHT, 3),
        VALUE(LLMC_TENSOR_FINAL_NORM_BIAS, 4),
        VALUE(LLMC_TENSOR_ATTENTION_NORM_WEIGHT, 5),
        VALUE(LLMC_TENSOR_ATTENTION_NORM_BIAS, 6),
        VALUE(LLMC_TENSOR_QKV_WEIGHT, 7),
        VALUE(LLMC_TENSOR_QKV_BIAS, 8),
        VALUE(LLMC_TENSOR_Q_NORM_WEIGHT, 9),
        VALUE(LLMC_TENSOR_K_NORM_WEIGHT, 10),
        VALUE(LLMC_TENSOR_ATTENTION_OUT_WEIGHT, 11),
        VALUE(LLMC_TENSOR_ATTENTION_OUT_BIAS, 12),
        VALUE(LLMC_TENSOR_MLP_NORM_WEIGHT, 13),
        VALUE(LLMC_TENSOR_MLP_NORM_BIAS, 14),
        VALUE(LLMC_TENSOR_MLP_UP_WEIGHT, 15),
        VALUE(LLMC_TENSOR_MLP_UP_BIAS, 16),
        VALUE(LLMC_TENSOR_MLP_DOWN_WEIGHT, 17),
        VALUE(LLMC_TENSOR_MLP_DOWN_BIAS, 18),
        VALUE(LLMC_MEET_BY_MPI, 0),
        VALUE(LLMC_MEET_BY_TCP, 1),
        VALUE(LLMC_MEET_IN_FOLDER, 2),
        VALUE(LLMC_PRECISION_DEFAULT, 0),
        VALUE(LLMC_PRECISION_FP32, 1),
        VALUE(LLMC_PRECISION_BF16, 2),
        VALUE(LLMC_PRECISION_FP8, 3),
        VALUE(LLMC_STATE_WEIGHT, 0),
        VALUE(LLMC_STATE_GRADIENT, 1),
        VALUE(LLMC_STATE_FIRST_MOMENT, 2),
        VALUE(LLMC_STATE_SECOND_MOMENT, 3),
        VALUE(LLMC_IGNORE_INDEX, -100),
        VALUE(LLMC_SAVED_ROW_BYTES, 32),
    };
    return all_hold(PINS, LLMC_COUNT(PINS));
}

// One struct as three releases know it. The library is the second.
typedef struct first_release {
    size_t size;
    int64_t a;
} first_release;
typedef struct second_release {
    size_t size;
    int64_t a, b;
} second_release;
typedef struct third_release {
    size_t size;
    int64_t a, b, c;
} third_release;

static llmc_status import(second_release *ours, const void *theirs, llmc_error *error) {
    memset(ours, 0x55, sizeof *ours);
    return llmc_import_sized(ours, sizeof *ours, sizeof(first_release), theirs, "options", error);
}

static bool shorter_structs_gain_zeros(void) {
    llmc_error error;
    second_release ours;
    third_release theirs = {sizeof(first_release), 1, 2, 3};
    CHECK_OK(import(&ours, &theirs, &error));
    CHECK(ours.size == sizeof ours && ours.a == 1 && ours.b == 0);
    theirs.size = 0;
    CHECK_OK(import(&ours, &theirs, &error));
    CHECK(ours.size == sizeof ours && ours.a == 1 && ours.b == 0);
    CHECK_OK(import(&ours, NULL, &error));
    CHECK(ours.size == sizeof ours && ours.a == 0 && ours.b == 0);
    return true;
}

static bool longer_structs_pass_while_new_fields_are_zero(void) {
    llmc_error error;
    second_release ours;
    third_release theirs = {sizeof theirs, 1, 2, 0};
    CHECK_OK(import(&ours, &theirs, &error));
    CHECK(ours.size == sizeof ours && ours.a == 1 && ours.b == 2);
    theirs.c = INT64_MIN;
    CHECK_FAILS(import(&ours, &theirs, &error), LLMC_ERROR_ARGUMENT, "options sets a field");
    return true;
}

static bool impossible_sizes_are_refused(void) {
    llmc_error error;
    second_release ours, theirs = {.size = 3};
    CHECK_FAILS(import(&ours, &theirs, &error), LLMC_ERROR_ARGUMENT, "options->size is 3");
    theirs.size = SIZE_MAX;
    CHECK_FAILS(import(&ours, &theirs, &error), LLMC_ERROR_ARGUMENT, "options->size");
    CHECK(import(&ours, &theirs, NULL) == LLMC_ERROR_ARGUMENT);
    return true;
}

static bool exports_fill_only_what_both_sides_know(void) {
    const second_release ours = {sizeof ours, 1, 2};
    const size_t sizes[] = {0, sizeof(first_release), sizeof ours, sizeof(third_release)};
    for (size_t i = 0; i < LLMC_COUNT(sizes); i++) {
        third_release theirs = {sizes[i], -1, -1, -1};
        llmc_export_sized(&theirs, &ours, sizeof ours, sizeof(first_release));
        CHECK(theirs.size == sizes[i] && theirs.a == 1 && theirs.c == -1);
        CHECK(theirs.b == (sizes[i] >= sizeof ours ? 2 : -1));
    }
    return true;
}

static bool public_functions_take_a_newer_struct(void) {
    llmc_error error;
    llmc_device *device = NULL;
    struct {
        llmc_device_options known;
        int64_t newer;
    } options = {{.size = sizeof options}, 0};
    CHECK_OK(llmc_cpu_open(&options.known, &device, &error));
    llmc_device_close(device);
    options.newer = 1;
    CHECK_FAILS(llmc_cpu_open(&options.known, &device, &error), LLMC_ERROR_ARGUMENT,
                "does not know");
    return true;
}

int main(void) {
    int failed = RUN(structs_keep_their_layout);
    failed += RUN(constants_keep_their_values);
    failed += RUN(shorter_structs_gain_zeros);
    failed += RUN(longer_structs_pass_while_new_fields_are_zero);
    failed += RUN(impossible_sizes_are_refused);
    failed += RUN(exports_fill_only_what_both_sides_know);
    failed += RUN(public_functions_take_a_newer_struct);
    return failed != 0;
}
