// Models in a group, through the public API. The ranks are threads that meet in a folder.
#include <math.h>
#include <pthread.h>

#include "dev/tests/scratch.h"
#include "llmc/llmc.h"

enum { RANKS = 3, VOCABULARY = 41, LENGTH = 6, BATCH = 2, MAX_ELEMENTS = 1024, STEPS = 2 };

static const llmc_config CONFIG = {sizeof CONFIG, LLMC_FAMILY_GPT2, VOCABULARY, LENGTH,
                                   .layers = 2,   .width = 12,      .heads = 2};

// Ranks differ in shape, one weighs its tokens, and the last counts no target.
static const int32_t TOKENS[] = {3, 40, 0, 13, 14, 27, 26, 3, 9, 33, 20, 1, 5};
static const int32_t IGNORED[] = {LLMC_IGNORE_INDEX, LLMC_IGNORE_INDEX};
static const float WEIGHTS[] = {0.5f, -1, 0, 2, 1};
static const llmc_batch BATCHES[RANKS] = {
    {sizeof(llmc_batch), BATCH, LENGTH, TOKENS, .targets = TOKENS + 1},
    {sizeof(llmc_batch), 1, 5, TOKENS + 4, .targets = TOKENS, .token_weights = WEIGHTS},
    {sizeof(llmc_batch), 1, 2, TOKENS, .targets = IGNORED},
};
enum { TARGETS = BATCH * LENGTH + 5 };

typedef struct rank {
    int32_t index;
    llmc_model_options options;
    llmc_device *device;
    llmc_model *shared, *whole; // the second takes every rank's batch by itself
    bool passed;
} rank;

static bool states_match(const rank *own, llmc_tensor_state state, float tolerance) {
    llmc_error error;
    const llmc_config *config = llmc_model_config(own->whole);
    for (int64_t tensor = 0; tensor < llmc_tensor_count(config); tensor++) {
        llmc_tensor_info info = {.size = sizeof info};
        CHECK_OK(llmc_tensor_describe(config, tensor, &info, &error));
        float got[MAX_ELEMENTS], wanted[MAX_ELEMENTS];
        int64_t count = info.rows * info.columns - 1;
        CHECK_OK(llmc_model_read(own->shared, state, tensor, 1, count, got, &error));
        CHECK_OK(llmc_model_read(own->whole, state, tensor, 1, count, wanted, &error));
        for (int64_t i = 0; i < count; i++) CHECK(fabsf(got[i] - wanted[i]) <= tolerance);
    }
    return true;
}

// The first step is reduced when it is summarized, and the second during its backward pass.
static bool step_matches(const rank *own, int64_t step) {
    llmc_error error;
    llmc_batch batch = BATCHES[own->index];
    batch.ends_step = step > 1;
    CHECK_OK(llmc_model_accumulate(own->shared, &batch, 0, &error));
    for (int i = 0; i < RANKS; i++) {
        CHECK_OK(llmc_model_accumulate(own->whole, &BATCHES[i], TARGETS, &error));
    }
    llmc_step_summary got = {.size = sizeof got}, wanted = got;
    CHECK_OK(llmc_model_summarize_step(own->shared, &got, &error));
    CHECK_OK(llmc_model_summarize_step(own->whole, &wanted, &error));
    CHECK(fabs(got.loss - wanted.loss) < 1e-5);
    CHECK(fabs(got.gradient_norm - wanted.gradient_norm) < 1e-5);
    CHECK(states_match(own, LLMC_STATE_GRADIENT, 1e-6f));
    CHECK_FAILS(llmc_model_accumulate(own->shared, &batch, 0, &error), LLMC_ERROR_ARGUMENT,
                "summed over the ranks already");

    // With a tiny epsilon, rounding would decide the update where a gradient is zero.
    llmc_update update = {sizeof update, step, 1e-2f, .weight_decay = 0.1f, .epsilon = 1e-3f};
    CHECK_OK(llmc_model_update(own->shared, &update, &error));
    CHECK_OK(llmc_model_update(own->whole, &update, &error));
    return states_match(own, LLMC_STATE_WEIGHT, 1e-5f) &&
           states_match(own, LLMC_STATE_FIRST_MOMENT, 1e-5f);
}

// One process resumes what the ranks saved, and so do they. One rank's failure reaches all.
static bool checkpoints_match(const rank *own) {
    llmc_error error;
    char folder[32];
    snprintf(folder, sizeof folder, "run%d%d%d", own->options.shard_optimizer,
             own->options.vocabulary_parallel, own->options.frozen != NULL);
    llmc_run_position at = {sizeof at, .step = own->index == 1 ? -1 : STEPS};
    CHECK_FAILS(llmc_model_save(own->shared, NULL, folder, &at, &error), LLMC_ERROR_ARGUMENT,
                "rank 1: a count");
    at.step = STEPS;
    CHECK_OK(llmc_model_save(own->shared, NULL, folder, &at, &error));
    CHECK_FAILS(llmc_model_save(own->shared, NULL, folder, &at, &error), LLMC_ERROR_FILE,
                "already holds step");
    CHECK_OK(llmc_model_resume(own->whole, folder, &at, &error));
    CHECK(states_match(own, LLMC_STATE_WEIGHT, 0));
    CHECK(step_matches(own, STEPS + 1));

    CHECK_FAILS(llmc_model_resume(own->shared, own->index == 2 ? "unseen" : folder, &at, &error),
                LLMC_ERROR_FILE, "rank 2: unseen");
    at.step = 0;
    CHECK_OK(llmc_model_resume(own->shared, folder, &at, &error));
    CHECK(at.step == STEPS);
    CHECK_OK(llmc_model_resume(own->whole, folder, &at, &error));
    return states_match(own, LLMC_STATE_WEIGHT, 0) &&
           states_match(own, LLMC_STATE_FIRST_MOMENT, 0) &&
           states_match(own, LLMC_STATE_SECOND_MOMENT, 0);
}

static bool train_rank(rank *own) {
    llmc_error error;
    llmc_group_options meeting = {sizeof meeting,      own->index, RANKS,
                                  LLMC_MEET_IN_FOLDER, "meeting",  .timeout_seconds = 30};
    CHECK_OK(llmc_cpu_open(NULL, &own->device, &error));
    CHECK_OK(llmc_model_create(own->device, &CONFIG, &own->options, &own->whole, &error));
    CHECK_OK(llmc_group_open(own->device, &meeting, &own->options.group, &error));
    CHECK_OK(llmc_model_create(own->device, &CONFIG, &own->options, &own->shared, &error));
    CHECK_OK(llmc_model_randomize(own->whole, 7, &error));
    CHECK_OK(llmc_model_randomize(own->shared, 7, &error));
    CHECK(states_match(own, LLMC_STATE_WEIGHT, 0));
    for (int64_t step = 1; step <= STEPS; step++) CHECK(step_matches(own, step));
    return checkpoints_match(own);
}

static void *run_rank(void *user) {
    rank *own = user;
    own->passed = train_rank(own);
    llmc_model_destroy(own->whole);
    llmc_model_destroy(own->shared);
    llmc_group_close(own->options.group);
    llmc_device_close(own->device);
    return NULL;
}

static bool every_mode_matches_one_process(void) {
    // The token embedding, a bias and a matrix of each block.
    static const bool FROZEN[28] = {[0] = true, [3] = true, [6] = true, [26] = true};
    for (int mode = 0; mode < 8; mode++) {
        rank ranks[RANKS];
        pthread_t threads[RANKS];
        for (int32_t i = 0; i < RANKS; i++) {
            ranks[i] =
                (rank){i, .options = {sizeof(llmc_model_options), .batch = BATCH,
                                      .shard_optimizer = mode & 1, .vocabulary_parallel = mode & 2,
                                      .frozen = mode & 4 ? FROZEN : NULL}};
            if (pthread_create(&threads[i], NULL, run_rank, &ranks[i]) != 0) abort();
        }
        for (int i = 0; i < RANKS; i++) pthread_join(threads[i], NULL);
        for (int i = 0; i < RANKS; i++) CHECK(ranks[i].passed);
    }
    return true;
}

static bool is_near(uint64_t bytes, double wanted) {
    return fabs((double)bytes / wanted - 1) < 0.01;
}

static bool plans_divide_memory_and_count_bytes(void) {
    llmc_error error;
    llmc_config config = {sizeof config, LLMC_FAMILY_GPT2, 50257, 1024, 12, 768, .heads = 12};
    llmc_device_info gpu = {sizeof gpu, LLMC_DEVICE_CUDA, .hopper_kernels = true};
    llmc_model_options options = {sizeof options, .ranks = 8};
    llmc_memory_plan plan = {.size = sizeof plan};
    double all = 124439808, blocks = all - 50257 * 768, others = 7.0 / 8;
    CHECK_OK(llmc_plan_memory(&gpu, &config, &options, &plan, &error));
    CHECK(is_near(plan.moments, 8 * all) && is_near(plan.sent_per_step, 8 * all * others));

    options.shard_optimizer = true;
    CHECK_OK(llmc_plan_memory(&gpu, &config, &options, &plan, &error));
    CHECK(is_near(plan.moments, all) && is_near(plan.master_weights, all / 2));
    CHECK(is_near(plan.sent_per_step, 6 * all * others) && plan.sent_per_micro_batch == 0);

    options.vocabulary_parallel = true;
    CHECK_OK(llmc_plan_memory(&gpu, &config, &options, &plan, &error));
    CHECK(is_near(plan.gradients, 4 * (blocks + (all - blocks) / 8)));
    CHECK(is_near(plan.sent_per_step, 6 * blocks * others));
    CHECK(is_near(plan.sent_per_micro_batch, 7 * 1024 * (10 * 768 + 8 * 32)));

    options.ranks = VOCABULARY + 1;
    CHECK_FAILS(llmc_plan_memory(&gpu, &CONFIG, &options, &plan, &error), LLMC_ERROR_ARGUMENT,
                "cannot be split");
    return true;
}

static bool wrong_groups_are_refused(void) {
    llmc_error error;
    llmc_device *device;
    llmc_group *group;
    llmc_model *model;
    CHECK_OK(llmc_cpu_open(NULL, &device, &error));
    llmc_group_options options = {sizeof options, 2, 2, .meeting = LLMC_MEET_IN_FOLDER};
    CHECK_FAILS(llmc_group_open(device, &options, &group, &error), LLMC_ERROR_ARGUMENT,
                "no rank 2 of 2");
    options.rank = 1;
    CHECK_FAILS(llmc_group_open(device, &options, &group, &error), LLMC_ERROR_ARGUMENT,
                "needs a place");
    llmc_model_options many = {sizeof many, .ranks = 2};
    CHECK_FAILS(llmc_model_create(device, &CONFIG, &many, &model, &error), LLMC_ERROR_ARGUMENT,
                "needs their group");
    llmc_device_close(device);
    return true;
}

static int tests(void) {
    return RUN(every_mode_matches_one_process) + RUN(plans_divide_memory_and_count_bytes) +
           RUN(wrong_groups_are_refused);
}

int main(void) { return run_in_scratch_folder(tests); }
