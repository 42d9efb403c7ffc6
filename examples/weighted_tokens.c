// Trains with a weight on each token's loss, as policy gradients and preference tuning do.
//
// After one prompt, a tiny model sees three replies equally often. Cross-entropy alone would make
// each a third likely. With weights, it learns probabilities in proportion to them.
#include <llmc/llmc.h>
#include <stdio.h>
#include <stdlib.h>

enum { REPLIES = 3, LENGTH = 2, VOCABULARY = 8, STEPS = 200, IGNORED = LLMC_IGNORE_INDEX };

// Each sequence is the prompt, 6 7. Its one counted target is a reply: 0, 1 or 2.
static const int32_t TOKENS[REPLIES * LENGTH] = {6, 7, 6, 7, 6, 7};
static const int32_t TARGETS[REPLIES * LENGTH] = {IGNORED, 0, IGNORED, 1, IGNORED, 2};
static const float WEIGHTS[REPLIES * LENGTH] = {0, 0.7f, 0, 0.2f, 0, 0.1f};

static llmc_error error;

static void check(llmc_status status) {
    if (status == LLMC_OK) return;
    fprintf(stderr, "weighted_tokens: %s\n", error.message);
    exit(1);
}

int main(void) {
    llmc_device *device;
    if (llmc_cuda_open(NULL, &device, NULL) != LLMC_OK) check(llmc_cpu_open(NULL, &device, &error));
    llmc_config config = {.size = sizeof config,
                          .family = LLMC_FAMILY_LLAMA,
                          .vocabulary = VOCABULARY,
                          .max_length = LENGTH,
                          .layers = 1,
                          .width = 64,
                          .heads = 1};
    llmc_model_options options = {.size = sizeof options, .batch = REPLIES};
    llmc_model *model;
    check(llmc_model_create(device, &config, &options, &model, &error));
    check(llmc_model_randomize(model, 1, &error));

    llmc_batch batch = {.size = sizeof batch,
                        .sequences = REPLIES,
                        .length = LENGTH,
                        .tokens = TOKENS,
                        .targets = TARGETS,
                        .token_weights = WEIGHTS};
    for (int step = 1; step <= STEPS; step++) {
        float rate = 3e-3f * (float)(STEPS + 1 - step) / STEPS;
        llmc_update update = {.size = sizeof update, .step = step, .learning_rate = rate};
        check(llmc_model_forward(model, &batch, 0, &error));
        check(llmc_model_backward(model, &error));
        check(llmc_model_update(model, &update, &error));
    }

    // With no weights, a token's loss is minus the logarithm of its probability.
    float losses[REPLIES * LENGTH];
    batch.token_weights = NULL;
    check(llmc_model_evaluate(model, &batch, NULL, losses, &error));
    for (int reply = 0; reply < REPLIES; reply++) {
        int last = reply * LENGTH + LENGTH - 1;
        printf("reply %d: weight %.1f, loss %.3f\n", reply, WEIGHTS[last], losses[last]);
    }
    llmc_model_destroy(model);
    llmc_device_close(device);
    return 0;
}
