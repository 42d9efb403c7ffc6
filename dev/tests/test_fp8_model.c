// Models in FP8, on batches large enough to keep casts for the backward pass, and for an FP8 head.
#include <math.h>

#include "dev/tests/check.h"
#include "llmc/base/common.h"
#include "llmc/base/random.h"
#include "llmc/llmc.h"

enum { ROWS = 1024, WIDTH = 128, MLP_WIDTH = 512, VOCABULARY = 2001, MAX_TENSORS = 64 };
enum { MAX_VALUES = ROWS * MLP_WIDTH };

static llmc_error error;
static llmc_device *gpu;
static int32_t text[ROWS + 1];
static const llmc_batch BATCH = {sizeof BATCH, .sequences = 4, .length = ROWS / 4, .tokens = text,
                                 .targets = text + 1};
static float got[MAX_VALUES], wanted[MAX_VALUES];

static double distance(int64_t count) {
    double off = 0, size = 0;
    for (int64_t i = 0; i < count; i++) {
        off += ((double)got[i] - wanted[i]) * ((double)got[i] - wanted[i]);
        size += (double)wanted[i] * wanted[i];
    }
    return sqrt(off / size);
}

// It has taken the gradients of two micro-batches. NULL after a failure.
static llmc_model *trained(llmc_family family, llmc_model_options options) {
    llmc_config config = {sizeof config,         family, VOCABULARY, ROWS, 2, WIDTH, 2,
                          .mlp_width = MLP_WIDTH};
    options.size = sizeof options;
    options.batch = BATCH.sequences;
    options.length = BATCH.length;
    llmc_model *model = NULL;
    llmc_status status = llmc_model_create(gpu, &config, &options, &model, &error);
    if (status == LLMC_OK) status = llmc_model_randomize(model, 1, &error);
    for (int i = 0; i < 2 && status == LLMC_OK; i++)
        status = llmc_model_accumulate(model, &BATCH, 2 * (int64_t)ROWS, &error);
    if (check_status(status, LLMC_OK, &error, NULL)) return model;
    llmc_model_destroy(model);
    return NULL;
}

static bool gradients_are_within(llmc_model *model, llmc_model *other, const bool *frozen,
                                 double limit) {
    CHECK(model && other);
    const llmc_config *config = llmc_model_config(model);
    for (int64_t t = 0; t < llmc_tensor_count(config); t++) {
        llmc_tensor_info info = {.size = sizeof info};
        CHECK_OK(llmc_tensor_describe(config, t, &info, &error));
        int64_t count = info.rows * info.columns;
        CHECK_OK(llmc_model_read(model, LLMC_STATE_GRADIENT, t, 0, count, got, &error));
        CHECK_OK(llmc_model_read(other, LLMC_STATE_GRADIENT, t, 0, count, wanted, &error));
        CHECK(frozen[t] || distance(count) <= limit);
    }
    return true;
}

static bool probes_read_fp8(llmc_model *model, llmc_model *in_bf16) {
    static const llmc_probe PROBES[] = {LLMC_PROBE_ATTENTION_NORM, LLMC_PROBE_MLP_NORM,
                                        LLMC_PROBE_MLP_UP, LLMC_PROBE_MLP_ACTIVATED};
    for (size_t i = 0; i < LLMC_COUNT(PROBES); i++) {
        CHECK_OK(llmc_model_read_activations(model, PROBES[i], 1, 1000, 24, got, &error));
        CHECK_OK(llmc_model_read_activations(in_bf16, PROBES[i], 1, 1000, 24, wanted, &error));
        CHECK(distance(24 * llmc_probe_width(llmc_model_config(model), PROBES[i])) < 0.2);
    }
    return true;
}

// Recomputing and freezing change no bit of the other gradients. The embedding is left to train,
// since a frozen head stays in bf16.
static bool family_trains(llmc_family family) {
    bool frozen[MAX_TENSORS] = {0};
    llmc_model_options options = {.precision = LLMC_PRECISION_FP8};
    llmc_model *keeping = trained(family, options);
    llmc_model *in_bf16 = trained(family, (llmc_model_options){.precision = LLMC_PRECISION_BF16});
    bool passed =
        gradients_are_within(keeping, in_bf16, frozen, 0.3) && probes_read_fp8(keeping, in_bf16);
    llmc_model_destroy(in_bf16);

    options.frozen = frozen;
    for (options.recompute = 0; passed && options.recompute <= 3; options.recompute++) {
        int64_t head = llmc_tensor_find(llmc_model_config(keeping), LLMC_TENSOR_TOKEN_EMBEDDING, 0);
        for (int t = 0; t < MAX_TENSORS; t++) frozen[t] = t != head && t % 4 == options.recompute;
        llmc_model *other = trained(family, options);
        passed = gradients_are_within(other, keeping, frozen, 0);
        llmc_model_destroy(other);
    }
    llmc_model_destroy(keeping);
    return passed;
}

static bool families_train_in_fp8(void) {
    for (int i = 0; i <= ROWS; i++) text[i] = (int32_t)(llmc_random(1, (uint64_t)i) % VOCABULARY);
    return family_trains(LLMC_FAMILY_GPT2) && family_trains(LLMC_FAMILY_QWEN2) &&
           family_trains(LLMC_FAMILY_GEMMA3);
}

static bool fp8_takes_little_more_memory_than_bf16(void) {
    static const llmc_device_info H100 = {sizeof H100, LLMC_DEVICE_CUDA, 90,
                                          .hopper_kernels = true};
    llmc_config gpt2 = {sizeof gpt2, LLMC_FAMILY_GPT2, 50257, 1024, 12, 768, .heads = 12};
    llmc_model_options options = {sizeof options, .batch = 64, .length = 1024};
    llmc_memory_plan in_bf16 = {.size = sizeof in_bf16}, in_fp8 = in_bf16;
    CHECK_OK(llmc_plan_memory(&H100, &gpt2, &options, &in_bf16, &error));
    options.precision = LLMC_PRECISION_FP8;
    CHECK_OK(llmc_plan_memory(&H100, &gpt2, &options, &in_fp8, &error));
    CHECK(in_fp8.total <= in_bf16.total + 256 * LLMC_MIB);
    return true;
}

int main(void) {
    int failed = RUN(fp8_takes_little_more_memory_than_bf16);
    llmc_device_info info = {.size = sizeof info};
    if (llmc_cuda_open(NULL, &gpu, &error) == LLMC_OK &&
        llmc_device_describe(gpu, &info, &error) == LLMC_OK && info.compute_capability >= 89) {
        failed += RUN(families_train_in_fp8);
    } else {
        report_skip("families_train_in_fp8", "it needs a GPU of compute capability 8.9 or more");
    }
    llmc_device_close(gpu);
    return failed != 0;
}
