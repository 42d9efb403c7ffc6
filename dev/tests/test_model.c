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
    static const double TARGETS[] = {22500, 17900, 15600, 6050};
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
    IS_WRONG(config.family = (llmc_family)99, "unknown model family 99");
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
    IS_WRONG(config.window = -1, "window is -1");
    IS_WRONG(config.query_scalar = -1, "query scalar is -1");
    IS_WRONG(config.window_pattern[0] = 'S', "window_pattern must be");
    IS_WRONG(memset(config.rope_pattern, '1', sizeof config.rope_pattern), "rope_pattern must be");
    IS_WRONG((config.qk_norm = true, config.rope_pattern[0] = '0'), "RoPE in every layer");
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
    IS_WRONG(options.optimizer = (llmc_optimizer)3, "LLMC_OPTIMIZER_ADAMW");
    IS_WRONG(options.recipe = (llmc_recipe)2, "LLMC_RECIPE_NONE");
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
    const float infinite[] = {1, INFINITY};
    REFUSES_BATCH(batch.token_weights = infinite, LLMC_ERROR_DATA, "token_weights[1] is inf");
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

static bool the_two_passes_come_in_turn(llmc_model *model) {
    llmc_batch batch = part_of_text(0, LENGTH);
    llmc_step_summary apart, together;
    CHECK_FAILS(llmc_model_backward(model, &error), LLMC_ERROR_ARGUMENT,
                "llmc_model_forward first");
    CHECK_OK(llmc_model_forward(model, &batch, 0, &error));
    llmc_model_discard_step(model);
    CHECK_OK(llmc_model_forward(model, &batch, 0, &error));
    const char *words = "must follow llmc_model_forward";
    CHECK_FAILS(llmc_model_forward(model, &batch, 0, &error), LLMC_ERROR_ARGUMENT, words);
    CHECK_FAILS(llmc_model_evaluate(model, &batch, NULL, NULL, &error), LLMC_ERROR_ARGUMENT, words);
    CHECK_FAILS(llmc_model_summarize_step(model, NULL, &error), LLMC_ERROR_ARGUMENT, words);
    float logits[50];
    CHECK_OK(llmc_model_read_activations(model, LLMC_PROBE_LOGITS, 0, 3, 1, logits, &error));
    CHECK_FAILS(llmc_model_read_activations(model, LLMC_PROBE_MLP_NORM, 2, 0, 1, logits, &error),
                LLMC_ERROR_ARGUMENT, "no layer 2");
    CHECK_FAILS(llmc_model_read_activations(model, LLMC_PROBE_LOGITS, 0, LENGTH, 1, logits, &error),
                LLMC_ERROR_ARGUMENT, "the last batch has 12");
    CHECK_OK(llmc_model_backward(model, &error));
    CHECK(take_step(model, &apart));
    CHECK_OK(llmc_model_accumulate(model, &batch, 0, &error));
    CHECK(take_step(model, &together));
    CHECK(apart.loss == together.loss && apart.gradient_norm == together.gradient_norm);
    return true;
}

enum { MAX_ELEMENTS = 2 * 96 * 24, MAX_TENSORS = 32 };

typedef struct tensor_values {
    int64_t count;
    float at[MAX_ELEMENTS];
} tensor_values;

static bool read_tensor(llmc_model *model, llmc_tensor_state state, int64_t tensor,
                        tensor_values *values) {
    llmc_tensor_info info = {.size = sizeof info};
    CHECK_OK(llmc_tensor_describe(llmc_model_config(model), tensor, &info, &error));
    values->count = info.rows * info.columns;
    CHECK(values->count <= MAX_ELEMENTS);
    CHECK_OK(llmc_model_read(model, state, tensor, 0, values->count, values->at, &error));
    return true;
}

// The gradient of the embedding, which has been through every layer, is the weighted sum of those
// of the tokens taken alone.
static bool token_weights_scale_losses_and_gradients(llmc_model *model) {
    static const float WEIGHTS[LENGTH] = {1, 0, 2.5f, -1, 0.25f, 1, 1, 0, 3, -0.5f, 1, 2};
    llmc_batch batch = part_of_text(0, LENGTH), alone = batch;
    tensor_values gradient, wanted = {0};
    llmc_step_summary summary;
    double loss = 0;
    for (int token = 0; token < LENGTH; token++) {
        int32_t targets[LENGTH];
        for (int i = 0; i < LENGTH; i++) targets[i] = i == token ? TEXT[i + 1] : LLMC_IGNORE_INDEX;
        alone.targets = targets;
        CHECK_OK(llmc_model_accumulate(model, &alone, LENGTH, &error));
        CHECK(read_tensor(model, LLMC_STATE_GRADIENT, 0, &gradient) && take_step(model, &summary));
        loss += WEIGHTS[token] * summary.loss;
        for (int i = 0; i < gradient.count; i++) wanted.at[i] += WEIGHTS[token] * gradient.at[i];
    }
    batch.token_weights = WEIGHTS;
    CHECK_OK(llmc_model_accumulate(model, &batch, 0, &error));
    CHECK(read_tensor(model, LLMC_STATE_GRADIENT, 0, &gradient) && take_step(model, &summary));
    CHECK(fabs(summary.loss - loss) < 1e-5);
    for (int i = 0; i < gradient.count; i++) CHECK(fabsf(gradient.at[i] - wanted.at[i]) < 1e-5f);
    llmc_score score = {.size = sizeof score};
    CHECK_OK(llmc_model_evaluate(model, &batch, &score, NULL, &error));
    CHECK(score.counted_tokens == LENGTH && fabs(score.loss_sum / LENGTH - loss) < 1e-5);
    return true;
}

static bool same_values(const tensor_values *a, const tensor_values *b) {
    return a->count == b->count && memcmp(a->at, b->at, (size_t)a->count * sizeof(float)) == 0;
}

// With no clipping, a first step moves each tensor that trains as if none were frozen.
static bool frozen_step_matches(llmc_model *partly, llmc_model *wholly, const bool *frozen) {
    static tensor_values before[MAX_TENSORS];
    int64_t tensors = llmc_tensor_count(llmc_model_config(partly));
    llmc_batch batch = part_of_text(0, LENGTH);
    llmc_update update = {sizeof update, 1, .learning_rate = 1e-2f, .weight_decay = 0.1f};
    llmc_model *both[] = {wholly, partly};
    llmc_step_summary summary = {.size = sizeof summary};
    for (int i = 0; i < 2; i++) {
        CHECK_OK(llmc_model_randomize(both[i], 1, &error));
        for (int64_t t = 0; t < tensors; t++) {
            CHECK(read_tensor(both[i], LLMC_STATE_WEIGHT, t, &before[t]));
        }
        CHECK_OK(llmc_model_accumulate(both[i], &batch, 2 * LENGTH, &error));
        CHECK_OK(llmc_model_accumulate(both[i], &batch, 2 * LENGTH, &error));
        CHECK_OK(llmc_model_summarize_step(both[i], &summary, &error));
        CHECK_OK(llmc_model_update(both[i], &update, &error));
    }
    double squares = 0;
    for (int64_t t = 0; t < tensors; t++) {
        for (int state = LLMC_STATE_WEIGHT; state <= LLMC_STATE_SECOND_MOMENT; state++) {
            tensor_values got, wanted = {.count = before[t].count};
            if (!frozen[t]) CHECK(read_tensor(wholly, state, t, &wanted));
            if (frozen[t] && state == LLMC_STATE_WEIGHT) wanted = before[t];
            CHECK(read_tensor(partly, state, t, &got) && same_values(&got, &wanted));
            if (state != LLMC_STATE_GRADIENT) continue;
            for (int i = 0; i < got.count; i++) squares += (double)got.at[i] * got.at[i];
        }
    }
    CHECK(squares > 0 && fabs(summary.gradient_norm / sqrt(squares) - 1) < 1e-6);
    return true;
}

// Each tensor is frozen in one of the patterns, with and without its neighbours.
static bool frozen_tensors_stay_on(llmc_device *device) {
    bool passed = true;
    for (int pattern = 0; passed && pattern < 18; pattern++) {
        llmc_config config = TINY;
        config.family = pattern % 2 ? LLMC_FAMILY_QWEN3 : LLMC_FAMILY_GPT2;
        config.untied_head = pattern >= 6;
        bool frozen[MAX_TENSORS];
        for (int t = 0; t < MAX_TENSORS; t++) frozen[t] = t % 3 != pattern % 3;
        llmc_model_options options = {sizeof options, .recompute = pattern / 3 % 4};
        if (pattern >= 12) options.optimizer = LLMC_OPTIMIZER_MUON; // its batches then differ too
        llmc_model *partly = NULL, *wholly = NULL;
        passed = llmc_model_create(device, &config, &options, &wholly, &error) == LLMC_OK;
        options.frozen = frozen;
        passed = passed &&
                 llmc_model_create(device, &config, &options, &partly, &error) == LLMC_OK &&
                 frozen_step_matches(partly, wholly, frozen);
        llmc_model_destroy(partly);
        llmc_model_destroy(wholly);
    }
    llmc_device_close(device);
    return passed;
}

static bool frozen_tensors_stay_and_the_rest_train(void) {
    llmc_device *cpu;
    CHECK_OK(llmc_cpu_open(NULL, &cpu, &error));
    return frozen_tensors_stay_on(cpu);
}

static int run_frozen_on_the_gpu(void) {
    const char *name = "frozen_tensors_stay_on_the_gpu";
    llmc_device *gpu;
    if (llmc_cuda_open(NULL, &gpu, &error) == LLMC_OK) {
        return report_test(name, frozen_tensors_stay_on(gpu));
    }
    printf("skip %s: %s\n", name, error.message);
    return 0;
}

static bool frozen_tensors_take_no_training_memory(void) {
    llmc_config config = GPT2;
    CHECK_OK(llmc_config_complete(&config, &error));
    bool frozen[256];
    memset(frozen, true, sizeof frozen);
    llmc_model_options options = {sizeof options, .frozen = frozen};
    llmc_memory_plan plan = {.size = sizeof plan};
    CHECK_FAILS(llmc_plan_memory(&H100, &config, &options, &plan, &error), LLMC_ERROR_ARGUMENT,
                "every tensor is frozen");
    frozen[llmc_tensor_find(&config, LLMC_TENSOR_ATTENTION_OUT_WEIGHT, 5)] = false;
    CHECK_OK(llmc_plan_memory(&H100, &config, &options, &plan, &error));
    uint64_t bytes = 768 * 768 * sizeof(float);
    CHECK(plan.gradients == bytes && plan.master_weights == bytes && plan.moments == 2 * bytes);
    return true;
}

static bool muon_saves_a_moment_of_each_block_matrix(void) {
    const uint64_t matrices = 16 * (uint64_t)2048 * (2 * 2048 + 2 * 512 + 3 * 8192);
    for (int32_t ranks = 1; ranks <= 4; ranks *= 4) {
        llmc_model_options options = {sizeof options, .batch = 8, .length = 2048, .ranks = ranks,
                                      .shard_optimizer = true};
        llmc_memory_plan adamw = {.size = sizeof adamw}, muon = adamw;
        CHECK_OK(llmc_plan_memory(&H100, &LLAMA, &options, &adamw, &error));
        options.optimizer = LLMC_OPTIMIZER_MUON;
        CHECK_OK(llmc_plan_memory(&H100, &LLAMA, &options, &muon, &error));
        uint64_t saved = sizeof(float) * matrices / (uint64_t)ranks;
        CHECK(adamw.moments - muon.moments == saved && adamw.total - muon.total == saved);
    }
    return true;
}

static bool a_model_with_no_weights_does_not_train(void) {
    llmc_device *cpu;
    llmc_model *model;
    CHECK_OK(llmc_cpu_open(NULL, &cpu, &error));
    CHECK_OK(llmc_model_create(cpu, &TINY, NULL, &model, &error));
    llmc_batch batch = part_of_text(0, LENGTH);
    CHECK_FAILS(llmc_model_accumulate(model, &batch, 0, &error), LLMC_ERROR_ARGUMENT,
                "llmc_model_load or llmc_model_randomize");
    CHECK_OK(llmc_model_write(model, LLMC_STATE_WEIGHT, 0, 0, 1, &(float){1}, &error));
    CHECK_OK(llmc_model_accumulate(model, &batch, 0, &error));
    llmc_model_destroy(model);
    llmc_device_close(cpu);
    return true;
}

static bool holds_for_every_family(bool (*test)(llmc_model *)) {
    llmc_device *cpu;
    CHECK_OK(llmc_cpu_open(NULL, &cpu, &error));
    bool passed = true;
    for (int family = LLMC_FAMILY_GPT2; passed && family <= LLMC_FAMILY_GEMMA3; family++) {
        llmc_config config = TINY;
        if (family >= LLMC_FAMILY_MISTRAL) config.window = 3;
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
    failed += RUN_ON_MODELS(the_two_passes_come_in_turn);
    failed += RUN_ON_MODELS(token_weights_scale_losses_and_gradients);
    failed += RUN(frozen_tensors_stay_and_the_rest_train) + run_frozen_on_the_gpu();
    failed += RUN(frozen_tensors_take_no_training_memory);
    failed += RUN(muon_saves_a_moment_of_each_block_matrix);
    failed += RUN(a_model_with_no_weights_does_not_train);
    return failed != 0;
}
