// CUDA graphs, and Muon's second stream, give the bits of plain launches on one stream.
#include "dev/tests/check.h"
#include "llmc/backend.h"
#include "llmc/base/random.h"
#include "llmc/llmc.h"

enum { SEQUENCES = 4, LENGTH = 128, TOKENS = SEQUENCES * LENGTH, VOCABULARY = 1000, STEPS = 8 };

static llmc_error error;
static llmc_device *gpu;
static const llmc_backend *own;
static int launches, forks;

static llmc_status counted_launch(const llmc_context *context, void *graph, llmc_error *why) {
    launches++;
    return own->launch_graph(context, graph, why);
}

static llmc_status counted_fork(const llmc_context *context, void **stream, llmc_error *why) {
    forks++;
    return own->fork(context, stream, why);
}

// Two micro-batches of new tokens. Odd steps have documents, and one batch of the fifth is short.
static bool take_step(llmc_model *model, int step, llmc_step_summary *summary) {
    for (int micro = 0; micro < 2; micro++) {
        int32_t text[TOKENS + 1], starts[TOKENS], border = 10 * step;
        for (int i = 0; i <= TOKENS; i++) {
            text[i] = (int32_t)(llmc_random(2 * step + micro, i) % VOCABULARY);
        }
        for (int i = 0; i < TOKENS; i++) starts[i] = i % LENGTH < border ? 0 : border;
        llmc_batch batch = {.size = sizeof batch,
                            .sequences = step == 5 && micro ? 1 : SEQUENCES,
                            .length = LENGTH,
                            .tokens = text,
                            .targets = text + 1,
                            .document_starts = step % 2 ? starts : NULL};
        CHECK_OK(llmc_model_accumulate(model, &batch, 2 * (int64_t)TOKENS, &error));
    }
    *summary = (llmc_step_summary){.size = sizeof *summary};
    CHECK_OK(llmc_model_summarize_step(model, summary, &error));
    llmc_update update = {sizeof update, step, .learning_rate = 1e-2f};
    CHECK_OK(llmc_model_update(model, &update, &error));
    return true;
}

static bool train(const llmc_config *config, const llmc_model_options *options, bool plainly,
                  llmc_step_summary summaries[STEPS]) {
    llmc_backend table = *own;
    table.launch_graph = counted_launch;
    table.fork = own->fork && !plainly ? counted_fork : NULL;
    if (plainly) table.begin_capture = NULL;
    gpu->backend = &table;
    launches = forks = 0;
    llmc_model *model = NULL;
    llmc_status status = llmc_model_create(gpu, config, options, &model, &error);
    if (status == LLMC_OK) status = llmc_model_randomize(model, 1, &error);
    bool passed = check_status(status, LLMC_OK, &error, NULL);
    for (int i = 0; passed && i < STEPS; i++) passed = take_step(model, i + 1, &summaries[i]);
    llmc_model_destroy(model);
    gpu->backend = own;
    return passed;
}

static bool steps_agree(llmc_family family, int64_t lora_rank, llmc_model_options options) {
    llmc_config config = {sizeof config,         family, VOCABULARY, LENGTH, 2, 768, 6,
                          .lora_rank = lora_rank};
    // Muon works in the head's workspace, which must hold a matrix for each stream.
    if (options.optimizer == LLMC_OPTIMIZER_MUON) config.vocabulary = 100000;
    options.size = sizeof options;
    options.batch = SEQUENCES;
    llmc_step_summary direct[STEPS], captured[STEPS];
    CHECK(train(&config, &options, true, direct) && launches == 0);
    // All passes but the first of each of the six kinds, and the short batch's two.
    CHECK(train(&config, &options, false, captured) && launches == 4 * STEPS - 6 - 2);
    for (int i = 0; i < STEPS; i++) {
        CHECK(captured[i].loss == direct[i].loss);
        CHECK(captured[i].gradient_norm == direct[i].gradient_norm);
    }
    return true;
}

static bool graphs_change_no_bit(void) {
    CHECK(steps_agree(LLMC_FAMILY_GPT2, 0, (llmc_model_options){0}));
    CHECK(steps_agree(LLMC_FAMILY_GEMMA3, 0, (llmc_model_options){.recompute = 3}));
    CHECK(
        steps_agree(LLMC_FAMILY_QWEN2, 0, (llmc_model_options){.precision = LLMC_PRECISION_FP32}));
    CHECK(steps_agree(LLMC_FAMILY_LLAMA, 8, (llmc_model_options){.quantize = LLMC_QUANTIZE_NF4}));
    if (gpu->info.compute_capability < 89) return true;
    return steps_agree(LLMC_FAMILY_QWEN3, 0, (llmc_model_options){.precision = LLMC_PRECISION_FP8});
}

static bool a_second_stream_changes_no_bit(void) {
    CHECK(
        steps_agree(LLMC_FAMILY_QWEN3, 0, (llmc_model_options){.optimizer = LLMC_OPTIMIZER_MUON}));
    CHECK(forks == (gpu->info.hopper_kernels ? STEPS : 0));
    return true;
}

int main(void) {
    if (llmc_cuda_open(NULL, &gpu, &error) != LLMC_OK) {
        report_skip("graphs_change_no_bit", error.message);
        report_skip("a_second_stream_changes_no_bit", error.message);
        return 0;
    }
    own = gpu->backend;
    int failed = RUN(graphs_change_no_bit) + RUN(a_second_stream_changes_no_bit);
    llmc_device_close(gpu);
    return failed;
}
