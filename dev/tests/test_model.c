// A model's memory plan, its checks of what it is given, and packed documents.
#include <math.h>

#include "dev/tests/check.h"
#include "llmc/base/common.h"
#include "llmc/llmc.h"

enum { CUDA_CONTEXT_MIB = 600, LENGTH = 12 };

static const llmc_device_info H100 = {sizeof H100, LLMC_DEVICE_CUDA, 90, .hopper_kernels = true};
static const llmc_device_info A100 = {sizeof A100, LLMC_DEVICE_CUDA, 80, .name = "A100"};
static const llmc_device_info CPU = {sizeof CPU, LLMC_DEVICE_CPU, .processors = 2};

static const llmc_config GPT2 = {sizeof GPT2, LLMC_FAMILY_GPT2, 50257, 1024, 12, 768, .heads = 12};
static const llmc_config LLAMA = {sizeof LLAMA,  LLMC_FAMILY_LLAMA, 128256, 131072, 16, 2048, 32,
                                  .kv_heads = 8, .mlp_width = 8192};
static const llmc_config TINY = {sizeof TINY, LLMC_FAMILY_LLAMA, 50, 16, 2, 24, .heads = 4};

static llmc_error error;

// Not a number if there is no plan.
static double planned_mib(const llmc_device_info *target, llmc_config config, int64_t batch,
                          int64_t length, int recompute) {
    llmc_model_options options = {sizeof options, .batch = batch, .length = length,
                                  .recompute = recompute};
    llmc_memory_plan plan = {.size = sizeof plan};
    if (llmc_plan_memory(target, &config, &options, &plan, &error) != LLMC_OK) return NAN;
    return (double)plan.total / LLMC_MIB;
}

static bool gpt2_meets_its_memory_targets(void) {
    static const double TARGETS[] = {23000, 18800, 16500, 7200};
    double before = INFINITY;
    for (int recompute = 0; recompute < 4; recompute++) {
        double mib = planned_mib(&H100, GPT2, 64, 1024, recompute);
        CHECK(mib <= TARGETS[recompute] - CUDA_CONTEXT_MIB && mib < before);
        before = mib;
    }
    return true;
}

static bool llama_trains_on_its_longest_sequence_on_one_card(void) {
    CHECK(planned_mib(&H100, LLAMA, 1, 131072, 3) <= 78 * 1024 - CUDA_CONTEXT_MIB);
    return true;
}

static bool nothing_grows_with_rows_times_vocabulary_or_length_squared(void) {
    const llmc_device_info *targets[] = {&H100, &A100, &CPU};
    llmc_config wordy = GPT2;
    wordy.vocabulary = 1 << 20;
    for (size_t i = 0; i < LLMC_COUNT(targets); i++) {
        const llmc_device_info *target = targets[i];
        double more_rows =
            planned_mib(target, GPT2, 128, 1024, 0) - planned_mib(target, GPT2, 64, 1024, 0);
        double more_wordy_rows =
            planned_mib(target, wordy, 128, 1024, 0) - planned_mib(target, wordy, 64, 1024, 0);
        CHECK(more_wordy_rows <= more_rows + 1024); // their logits would take 128 GiB
        double rotations = 131072.0 * 64 * 4 / LLMC_MIB;
        CHECK(planned_mib(target, LLAMA, 1, 131072, 3) <=
              planned_mib(target, LLAMA, 128, 1024, 3) + rotations + 64);
    }
    return true;
}

// `config` and `options` are sound until `change` is made.
#define REFUSES(change, target, status, words)                                                     \
    do {                                                                                           \
        llmc_config config = TINY;                                                                 \
        llmc_model_options options = {.size = sizeof options};                                     \
        llmc_memory_plan plan = {.size = sizeof plan};                                             \
        change;                                                                                    \
        CHECK_FAILS(llmc_plan_memory(&(target), &config, &options, &plan, &error), status, words); \
    } while (0)
#define IS_WRONG(change, words) REFUSES(change, H100, LLMC_ERROR_ARGUMENT, words)

static bool refuses_bad_configs(void) {
    IS_WRONG(config.family = (llmc_family)9, "unknown model family 9");
    IS_WRONG(config.vocabulary = 0, "vocabulary is 0");
    IS_WRONG(config.max_length = -1, "longest sequence is -1");
    IS_WRONG(config.layers = INT64_MAX, "number of layers");
    IS_WRONG(config.width = 26, "not a multiple of its 4 heads");
    IS_WRONG(config.heads = 0, "number of heads is 0");
    IS_WRONG(config.kv_heads = 3, "not a multiple of its 3 KV heads");
    IS_WRONG(config.kv_heads = 8, "number of KV heads is 8");
    IS_WRONG(config.head_size = 7, "even head size");
    IS_WRONG(config.mlp_width = -4, "MLP width is -4");
    IS_WRONG(config.norm_epsilon = NAN, "epsilon");
    IS_WRONG(config.rope_theta = -1, "theta is -1");
    IS_WRONG(config.rope_factor = 8, "RoPE scaling needs");
    IS_WRONG((config.family = LLMC_FAMILY_GPT2, config.qk_norm = true), "no q/k norm");
    return true;
}

static bool refuses_bad_options(void) {
    IS_WRONG(options.precision = (llmc_precision)7, "unknown precision 7");
    IS_WRONG(options.length = 17, "takes 1 to 16 tokens");
    IS_WRONG(options.decode_length = 17, "decode_length is 17");
    IS_WRONG(options.batch = -1, "a batch of -1 x 16");
    IS_WRONG(options.batch = INT64_MAX, "outside 1 to 2^31 - 1");
    IS_WRONG(options.recompute = 4, "recompute level is 4");
    IS_WRONG(options.head = (llmc_head_mode)3, "LLMC_HEAD_FUSED");
    IS_WRONG(options.head_workspace_limit = 1, "smallest tiles");
    IS_WRONG(options.label_smoothing = 2, "label_smoothing");
    IS_WRONG(options.z_loss = -1, "z_loss");
    IS_WRONG(options.softcap = NAN, "softcap");
    REFUSES(options.precision = LLMC_PRECISION_BF16, CPU, LLMC_ERROR_UNSUPPORTED, "fp32 only");
    REFUSES(options.precision = LLMC_PRECISION_FP8, A100, LLMC_ERROR_UNSUPPORTED, "A100 has 8.0");
    REFUSES(options.precision = LLMC_PRECISION_FP8, H100, LLMC_ERROR_UNSUPPORTED, "of 16");
    REFUSES((config.layers = 4096, config.width = 1 << 19, config.heads = 1024,
             options.batch = 1 << 26),
            H100, LLMC_ERROR_MEMORY, "petabytes");
    return true;
}

static const int32_t TEXT[LENGTH + 1] = {3, 14, 15, 9, 26, 5, 35, 8, 9, 7, 49, 0, 32};
static const int32_t STARTS[LENGTH] = {0, 0, 0, 0, 0, 5, 6, 6, 6, 6, 6, 6};

static llmc_batch part_of_text(int first, int end) {
    return (llmc_batch){sizeof(llmc_batch), 1, end - first, .tokens = TEXT + first,
                        .targets = TEXT + first + 1};
}

#define REFUSES_BATCH(change, status, words)                                                       \
    do {                                                                                           \
        llmc_batch batch = part_of_text(0, 2);                                                     \
        change;                                                                                    \
        CHECK_FAILS(llmc_model_accumulate(model, &batch, 0, &error), status, words);               \
    } while (0)

static bool refuses_bad_batches(llmc_model *model) {
    const int32_t outside[] = {1, 50}, negative[] = {-1, 0}, ahead[] = {0, 2}, late[] = {1, 1};
    REFUSES_BATCH(batch.tokens = NULL, LLMC_ERROR_ARGUMENT, "needs tokens and targets");
    REFUSES_BATCH(batch.length = 0, LLMC_ERROR_ARGUMENT, "1 x 0 tokens does not fit");
    REFUSES_BATCH(batch.length = 17, LLMC_ERROR_ARGUMENT, "made for 1 x 16");
    REFUSES_BATCH(batch.sequences = INT64_MAX, LLMC_ERROR_ARGUMENT, "does not fit");
    REFUSES_BATCH(batch.tokens = outside, LLMC_ERROR_DATA, "token 1 is id 50");
    REFUSES_BATCH(batch.targets = negative, LLMC_ERROR_DATA, "target 0 is id -1");
    REFUSES_BATCH(batch.document_starts = ahead, LLMC_ERROR_ARGUMENT, "document_starts[1] is 2");
    REFUSES_BATCH(batch.document_starts = late, LLMC_ERROR_ARGUMENT, "document_starts[0] is 1");
    return true;
}

static bool take_step(llmc_model *model, llmc_step_summary *summary) {
    *summary = (llmc_step_summary){.size = sizeof *summary};
    CHECK_OK(llmc_model_summarize_step(model, summary, &error));
    llmc_model_discard_step(model);
    return true;
}

static bool packed_documents_are_as_if_alone(llmc_model *model) {
    static const int BOUNDS[] = {0, 5, 6, LENGTH};
    float alone[LENGTH], packed[LENGTH], joined[LENGTH];
    llmc_score score = {.size = sizeof score};
    llmc_step_summary apart, together;
    for (int i = 0; i < 3; i++) {
        llmc_batch document = part_of_text(BOUNDS[i], BOUNDS[i + 1]);
        CHECK_OK(llmc_model_evaluate(model, &document, &score, alone + BOUNDS[i], &error));
        CHECK_OK(llmc_model_accumulate(model, &document, LENGTH, &error));
    }
    CHECK(take_step(model, &apart));
    llmc_batch batch = part_of_text(0, LENGTH);
    CHECK_OK(llmc_model_evaluate(model, &batch, &score, joined, &error));
    batch.document_starts = STARTS;
    CHECK_OK(llmc_model_evaluate(model, &batch, &score, packed, &error));
    CHECK_OK(llmc_model_accumulate(model, &batch, 0, &error));
    CHECK(take_step(model, &together));
    for (int i = 0; i < LENGTH; i++) CHECK(fabsf(packed[i] - alone[i]) < 2e-6f);
    CHECK(fabsf(joined[5] - alone[5]) > 1e-4f);
    CHECK(fabs(together.gradient_norm / apart.gradient_norm - 1) < 1e-6);
    return true;
}

static bool holds_for_every_family(bool (*test)(llmc_model *)) {
    llmc_device *cpu;
    CHECK_OK(llmc_cpu_open(NULL, &cpu, &error));
    bool passed = true;
    for (int family = LLMC_FAMILY_GPT2; passed && family <= LLMC_FAMILY_QWEN3; family++) {
        llmc_config config = TINY;
        config.family = (llmc_family)family;
        llmc_model *model;
        passed = llmc_model_create(cpu, &config, NULL, &model, &error) == LLMC_OK &&
                 llmc_model_randomize(model, 1, &error) == LLMC_OK && test(model);
        llmc_model_destroy(model);
    }
    llmc_device_close(cpu);
    return passed;
}

#define RUN_ON_MODELS(test) report_test(#test, holds_for_every_family(test))

int main(void) {
    int failed = RUN(gpt2_meets_its_memory_targets);
    failed += RUN(llama_trains_on_its_longest_sequence_on_one_card);
    failed += RUN(nothing_grows_with_rows_times_vocabulary_or_length_squared);
    failed += RUN(refuses_bad_configs) + RUN(refuses_bad_options);
    failed += RUN_ON_MODELS(refuses_bad_batches) + RUN_ON_MODELS(packed_documents_are_as_if_alone);
    return failed != 0;
}
