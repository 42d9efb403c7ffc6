// Training and decoding on the CPU give the same bits on any number of threads.
#include "dev/tests/check.h"
#include "llmc/base/random.h"
#include "llmc/cpu/cpu.h"
#include "llmc/llmc.h"

#ifdef _OPENMP
// Large enough for every loop to run in parallel. Two KV heads in all send attention's backward
// pass one way on up to two threads, and the other way on more.
enum { LENGTH = 330, VOCABULARY = 1100 };

static bool train_and_decode(llmc_model *model, uint64_t *digest) {
    llmc_error error;
    int32_t tokens[LENGTH + 1], starts[LENGTH];
    for (int i = 0; i <= LENGTH; i++)
        tokens[i] = (int32_t)(llmc_random(1, (uint64_t)i) % VOCABULARY);
    for (int i = 0; i < LENGTH; i++) starts[i] = i < 150 ? 0 : 150;
    llmc_batch batch = {.sequences = 1, .length = LENGTH, .tokens = tokens, .targets = tokens + 1};
    CHECK_OK(llmc_model_randomize(model, 1, &error));
    for (int64_t step = 1; step <= 2; step++) {
        llmc_update update = {.step = step, .learning_rate = 1e-2f, .gradient_clip = 0.1f};
        batch.document_starts = step == 2 ? starts : NULL;
        CHECK_OK(llmc_model_accumulate(model, &batch, 0, &error));
        CHECK_OK(llmc_model_update(model, &update, &error));
    }
    float logits[VOCABULARY];
    CHECK_OK(llmc_model_decode(model, tokens, 99, 0, logits, &error));
    CHECK_OK(llmc_model_decode(model, tokens + 99, 1, 99, logits, &error));
    for (int i = 0; i < VOCABULARY; i++) *digest = llmc_random(*digest, llmc_float_bits(logits[i]));
    return true;
}

static bool run_on(int threads, llmc_family family, llmc_head_mode head, uint64_t *digest) {
    llmc_config config = {.family = family,
                          .vocabulary = VOCABULARY,
                          .max_length = LENGTH,
                          .layers = 1,
                          .width = 160,
                          .heads = family == LLMC_FAMILY_GPT2 ? 2 : 4,
                          .kv_heads = 2};
    llmc_model_options options = {.head = head, .decode_length = 100};
    if (head == LLMC_HEAD_LEAN) options.head_workspace_limit = LLMC_MIB;
    llmc_error error;
    llmc_device *device;
    llmc_model *model = NULL;
    omp_set_num_threads(threads);
    CHECK_OK(llmc_cpu_open(NULL, &device, &error));
    llmc_status status = llmc_model_create(device, &config, &options, &model, &error);
    bool ran = check_status(status, LLMC_OK, &error, NULL) && train_and_decode(model, digest);
    llmc_model_destroy(model);
    llmc_device_close(device);
    return ran;
}

static bool repeats(llmc_family family, llmc_head_mode head) {
    static const int teams[] = {2, 3, 7};
    uint64_t alone = 0;
    CHECK(run_on(1, family, head, &alone));
    for (size_t i = 0; i < LLMC_COUNT(teams); i++) {
        uint64_t together = 0;
        CHECK(run_on(teams[i], family, head, &together));
        CHECK(together == alone);
    }
    return true;
}

static bool gpt2_repeats_on_any_threads(void) { return repeats(LLMC_FAMILY_GPT2, LLMC_HEAD_FUSED); }
static bool qwen3_repeats_on_any_threads(void) {
    return repeats(LLMC_FAMILY_QWEN3, LLMC_HEAD_LEAN);
}

int main(void) {
    int failed = RUN(gpt2_repeats_on_any_threads) + RUN(qwen3_repeats_on_any_threads);
    return failed != 0;
}
#else
int main(void) {
    report_skip("repeats_on_any_threads", "this build has no OpenMP");
    return 0;
}
#endif
