// What a program does through llmc.h alone: load, tokenize, train, generate, save and resume.
#include <math.h>
#include <pthread.h>

#include "dev/tests/check.h"
#include "dev/tests/scratch.h"
#include "llmc/llmc.h"

enum { LENGTH = 16, SAMPLE = 8 };

static const char TEXT[] = "na\xc3\xafve cats sat on mats, and then they sat on hats";

typedef struct learner {
    llmc_bundle *bundle;
    llmc_bundle_info info;
    llmc_device *device;
    llmc_model *model;
    llmc_run_position at;
    int32_t ids[sizeof TEXT], sample[SAMPLE];
    int sampled;
    double loss;
} learner;

static bool start(learner *l, const char *name) {
    llmc_error error;
    int64_t count;
    *l = (learner){.info.size = sizeof l->info, .at.size = sizeof l->at};
    llmc_model_options options = {
        .size = sizeof options, .length = LENGTH, .decode_length = LENGTH};
    CHECK_OK(llmc_bundle_open(name, NULL, &l->bundle, &error));
    CHECK_OK(llmc_bundle_describe(l->bundle, &l->info, &error));
    CHECK_OK(
        llmc_tokenize(l->info.tokenizer, TEXT, strlen(TEXT), l->ids, sizeof TEXT, &count, &error));
    CHECK_OK(llmc_cpu_open(NULL, &l->device, &error));
    CHECK_OK(llmc_model_create(l->device, l->info.config, &options, &l->model, &error));
    CHECK_OK(l->info.has_weights ? llmc_model_load(l->model, l->bundle, &error)
                                 : llmc_model_randomize(l->model, 7, &error));
    return true;
}

static void finish(learner *l) {
    llmc_model_destroy(l->model);
    llmc_device_close(l->device);
    llmc_bundle_close(l->bundle);
}

static bool keep(void *user, int32_t token) {
    learner *l = user;
    l->sample[l->sampled++] = token;
    return true;
}

static llmc_generation generation_for(learner *l) {
    return (llmc_generation){sizeof(llmc_generation), l->ids, 2, SAMPLE, .emit = keep, .user = l};
}

// Trains up to a step, then scores and samples.
static bool learn(learner *l, int64_t steps) {
    llmc_error error;
    llmc_batch batch = {sizeof batch, 1, LENGTH, l->ids, .targets = l->ids + 1};
    while (l->at.step < steps) {
        llmc_update update = {sizeof update, ++l->at.step, .learning_rate = 3e-3f};
        CHECK_OK(llmc_model_accumulate(l->model, &batch, 0, &error));
        CHECK_OK(llmc_model_update(l->model, &update, &error));
        l->at.tokens += LENGTH;
        l->at.next_sequence += 3;
    }
    llmc_score score = {.size = sizeof score};
    llmc_generation generation = generation_for(l);
    CHECK_OK(llmc_model_evaluate(l->model, &batch, &score, NULL, &error));
    l->loss = score.loss_sum / LENGTH;
    l->sampled = 0;
    CHECK_OK(llmc_generate(l->model, &generation, &error));
    return true;
}

static bool agree(const learner *a, const learner *b) {
    return a->loss == b->loss && memcmp(a->sample, b->sample, sizeof a->sample) == 0;
}

static bool text_makes_a_round_trip_in_buffers_of_any_size(void) {
    llmc_error error;
    learner l;
    CHECK(start(&l, "demo"));
    const llmc_tokenizer *bytes = l.info.tokenizer;
    int32_t two[3] = {0, 0, -1};
    int64_t count;
    CHECK_OK(llmc_tokenize(bytes, TEXT, strlen(TEXT), two, 2, &count, &error));
    CHECK(count == sizeof TEXT - 1 && two[0] == 'n' && two[1] == 'a' && two[2] == -1);
    char text[sizeof TEXT];
    size_t length;
    CHECK_OK(llmc_detokenize(bytes, l.ids, count, text, sizeof text, &length, &error));
    CHECK(length == strlen(TEXT) && strcmp(text, TEXT) == 0);
    CHECK_OK(llmc_detokenize(bytes, l.ids, count, text, 2, &length, &error));
    CHECK(length == strlen(TEXT) && strcmp(text, "n") == 0);
    CHECK_OK(llmc_detokenize(bytes, l.ids, 3, NULL, 0, &length, &error)); // half a character
    CHECK(length == 3);
    CHECK_OK(llmc_tokenize(bytes, NULL, 0, NULL, 0, &count, &error));
    CHECK(count == 0 && l.info.start_token == 256 && l.info.end_token == 256);
    CHECK(llmc_bundle_is_end(l.bundle, 256) && !llmc_bundle_is_end(l.bundle, 'a'));
    finish(&l);
    return true;
}

static bool a_resumed_loop_takes_the_same_steps(void) {
    llmc_error error;
    learner whole, first, second, loaded;
    const char *folder = "resumed/run";
    CHECK(start(&whole, "demo") && learn(&whole, 30));
    CHECK(whole.loss < 0.5 && memcmp(whole.sample, whole.ids + 2, sizeof whole.sample) == 0);

    CHECK(start(&first, "demo"));
    first.at.step = 99;
    CHECK_OK(llmc_model_resume(first.model, folder, &first.at, &error));
    CHECK(first.at.step == 0 && learn(&first, 10));
    CHECK_OK(llmc_model_save(first.model, first.bundle, folder, &first.at, &error));
    CHECK_FAILS(llmc_model_save(first.model, first.bundle, folder, &first.at, &error),
                LLMC_ERROR_FILE, "already holds step 10");

    CHECK(start(&second, "demo"));
    CHECK_OK(llmc_model_resume(second.model, folder, &second.at, &error));
    CHECK(second.at.step == 10 && second.at.tokens == 10 * LENGTH && second.at.next_sequence == 30);
    CHECK(learn(&second, 30) && agree(&second, &whole));
    CHECK_OK(llmc_model_save(second.model, second.bundle, folder, &second.at, &error));
    CHECK(start(&loaded, folder) && loaded.info.has_weights);
    CHECK(learn(&loaded, 0) && agree(&loaded, &whole));

    const char *moments = "resumed/run/latest/optimizer.safetensors";
    CHECK(remove(moments) == 0);
    CHECK_FAILS(llmc_model_resume(second.model, folder, &second.at, &error), LLMC_ERROR_FILE,
                "cannot go on from step 30");
    CHECK(put_text(moments, "damaged"));
    CHECK_OK(llmc_model_resume(second.model, folder, &second.at, &error));
    CHECK(second.at.step == 10 && learn(&second, 30) && agree(&second, &whole));
    CHECK_OK(llmc_model_save(second.model, NULL, folder, &second.at, &error));
    finish(&whole), finish(&first), finish(&second), finish(&loaded);
    return true;
}

// Replaces the learner's model by one with a new adapter on the same files.
static bool add_adapter(learner *l) {
    llmc_error error;
    llmc_config config = *l->info.config;
    llmc_model_options options = *llmc_model_settings(l->model);
    config.lora_rank = 8;
    config.lora_targets = LLMC_LORA_V | LLMC_LORA_UP | LLMC_LORA_DOWN;
    llmc_model_destroy(l->model);
    CHECK_OK(llmc_model_create(l->device, &config, &options, &l->model, &error));
    CHECK_OK(llmc_model_load(l->model, l->bundle, &error));
    return true;
}

static bool layers_may_skip_targets(void) {
    llmc_error error;
    const llmc_config asked = {
        sizeof asked,
        LLMC_FAMILY_GPT2,
        10,
        8,
        3,
        4,
        .heads = 1,
        .lora_rank = 2,
        .lora_targets = LLMC_LORA_ALL_LINEAR | LLMC_LORA_EMBEDDING | LLMC_LORA_TIED_HEAD,
        .lora_skipped = {LLMC_LORA_ALL_LINEAR, LLMC_LORA_UP, LLMC_LORA_UP | LLMC_LORA_DOWN}};
    llmc_config config = asked;
    CHECK_OK(llmc_config_complete(&config, &error));
    CHECK(!(config.lora_targets & LLMC_LORA_UP));
    CHECK(llmc_tensor_find(&config, LLMC_TENSOR_QKV_LORA_A, 0) == -1);
    CHECK(llmc_tensor_find(&config, LLMC_TENSOR_HEAD_LORA_A, -1) == -1);
    int64_t first = llmc_tensor_find(&config, LLMC_TENSOR_QKV_LORA_A, 1);
    CHECK(llmc_tensor_count(&config) == first + 12); // three pairs, two, and the embedding's
    CHECK(llmc_tensor_find(&config, LLMC_TENSOR_EMBEDDING_LORA_B, -1) == first + 11);

    config = asked;
    config.lora_skipped[1] = LLMC_LORA_K; // GPT-2 has one matrix for q, k and v
    CHECK_FAILS(llmc_config_complete(&config, &error), LLMC_ERROR_ARGUMENT, "lora_skipped");
    config = asked;
    config.untied_head = true;
    CHECK_FAILS(llmc_config_complete(&config, &error), LLMC_ERROR_ARGUMENT, "a tied head");
    return true;
}

static bool an_adapter_is_trained_saved_and_resumed(void) {
    llmc_error error;
    learner base, whole, resumed, loaded;
    CHECK(start(&base, "demo") && learn(&base, 1));
    CHECK_OK(llmc_model_save(base.model, base.bundle, "base", &base.at, &error));
    CHECK(start(&whole, "base") && add_adapter(&whole) && learn(&whole, 0) && agree(&whole, &base));
    CHECK(learn(&whole, 3));
    CHECK_OK(llmc_model_save(whole.model, whole.bundle, "adapter", &whole.at, &error));
    CHECK(start(&loaded, "adapter") && loaded.info.config->lora_alpha == 16);
    CHECK(learn(&loaded, 0) && agree(&loaded, &whole));

    CHECK(start(&resumed, "base") && add_adapter(&resumed));
    CHECK_OK(llmc_model_resume(resumed.model, "adapter", &resumed.at, &error));
    CHECK(learn(&resumed, 9) && learn(&whole, 9) && agree(&resumed, &whole));
    CHECK(whole.loss < base.loss - 0.2);

    CHECK_FAILS(llmc_model_load(base.model, loaded.bundle, &error), LLMC_ERROR_DATA, "its adapter");
    CHECK_OK(llmc_remove("base", &error)); // a save must not need the base's files
    CHECK_OK(llmc_model_save(whole.model, NULL, "adapter", &whole.at, &error));
    CHECK_OK(llmc_model_write(whole.model, LLMC_STATE_WEIGHT, 0, 0, 1, &(float){1}, &error));
    CHECK_FAILS(llmc_model_save(whole.model, NULL, "changed", &whole.at, &error),
                LLMC_ERROR_ARGUMENT, "base is in no file");
    finish(&base), finish(&whole), finish(&resumed), finish(&loaded);
    return true;
}

static bool a_quantized_matrix_is_written_whole(void) {
    enum { COUNT = 8 * 8 };
    llmc_error error;
    llmc_config config = {sizeof config, LLMC_FAMILY_LLAMA, 9, 4, 1, 8, .heads = 2};
    llmc_model_options options = {sizeof options, .quantize = LLMC_QUANTIZE_NF4};
    llmc_device *device;
    llmc_model *model;
    CHECK_OK(llmc_cpu_open(NULL, &device, &error));
    CHECK_FAILS(llmc_model_create(device, &config, &options, &model, &error), LLMC_ERROR_ARGUMENT,
                "both quantized and trained");
    options.inference_only = true;
    CHECK_OK(llmc_model_create(device, &config, &options, &model, &error));
    int64_t tensor =
        llmc_tensor_find(llmc_model_config(model), LLMC_TENSOR_ATTENTION_OUT_WEIGHT, 0);
    float values[COUNT] = {-2, 0.9f, 0.01f}, read[3];
    CHECK_OK(llmc_model_write(model, LLMC_STATE_WEIGHT, tensor, 0, 2, values, &error));
    CHECK_OK(llmc_model_write(model, LLMC_STATE_WEIGHT, tensor, 2, COUNT - 2, values + 2, &error));
    CHECK_FAILS(llmc_model_write(model, LLMC_STATE_WEIGHT, tensor, 1, 1, values, &error),
                LLMC_ERROR_ARGUMENT, "whole and in order");
    CHECK_OK(llmc_model_read(model, LLMC_STATE_WEIGHT, tensor, 0, 3, read, &error));
    CHECK(read[0] == -2 && read[1] == 2 * 0.440709829f && read[2] == 0);
    llmc_model_destroy(model);
    llmc_device_close(device);
    return true;
}

static bool resuming_drops_a_step_under_way(void) {
    llmc_error error;
    learner whole, rolled_back;
    CHECK(start(&whole, "demo") && learn(&whole, 4));
    CHECK(start(&rolled_back, "demo") && learn(&rolled_back, 2));
    CHECK_OK(llmc_model_save(rolled_back.model, NULL, "rolled", &rolled_back.at, &error));
    llmc_batch batch = {sizeof batch, 1, 4, whole.ids, .targets = whole.ids + 1};
    CHECK_OK(llmc_model_accumulate(rolled_back.model, &batch, 0, &error));
    CHECK_OK(llmc_model_resume(rolled_back.model, "rolled", &rolled_back.at, &error));
    CHECK(learn(&rolled_back, 4) && agree(&rolled_back, &whole));
    finish(&whole), finish(&rolled_back);
    return true;
}

// Each pair has tensors of the same shapes.
static bool resuming_compares_the_whole_shape(void) {
    llmc_error error;
    const llmc_config llama = {sizeof llama, LLMC_FAMILY_LLAMA, 9, 4, 1, 8, .heads = 2};
    llmc_config more_heads = llama, other_theta = llama, gpt2 = llama;
    more_heads.heads = 4;
    other_theta.rope_theta = gpt2.rope_theta = 500;
    gpt2.family = LLMC_FAMILY_GPT2;
    const struct {
        const llmc_config *saved, *resumed;
        const char *refusal;
    } cases[] = {{&llama, &more_heads, "its heads was 2, and is now 4"},
                 {&llama, &other_theta, "its rope_theta was 10000, and is now 500"},
                 {&gpt2, &gpt2, NULL}}; // it has no RoPE, so its theta is not saved
    llmc_device *device;
    CHECK_OK(llmc_cpu_open(NULL, &device, &error));
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        llmc_model *saved, *resumed;
        llmc_run_position at = {sizeof at, .step = 1};
        CHECK_OK(llmc_model_create(device, cases[i].saved, NULL, &saved, &error));
        CHECK_OK(llmc_model_create(device, cases[i].resumed, NULL, &resumed, &error));
        CHECK_OK(llmc_model_randomize(saved, 1, &error));
        CHECK_OK(llmc_remove("shapes", &error));
        CHECK_OK(llmc_model_save(saved, NULL, "shapes", &at, &error));
        CHECK_FAILS(llmc_model_resume(resumed, "shapes", &at, &error),
                    cases[i].refusal ? LLMC_ERROR_DATA : LLMC_OK, cases[i].refusal);
        llmc_model_destroy(saved), llmc_model_destroy(resumed);
    }
    llmc_device_close(device);
    return true;
}

static bool saving_changes_no_file_of_the_callers(void) {
    llmc_error error;
    learner l;
    CHECK(start(&l, "demo") && put_text("mine/step_00000000.tmp/notes", "mine"));
    CHECK_FAILS(llmc_model_save(l.model, NULL, "mine", &l.at, &error), LLMC_ERROR_FILE,
                "step_00000000.tmp that llmc did not write");
    CHECK(llmc_is_file("mine/step_00000000.tmp/notes"));
    CHECK_OK(llmc_model_save(l.model, NULL, "own", &l.at, &error));
    CHECK_FAILS(llmc_model_save(l.model, NULL, "own/latest", &l.at, &error), LLMC_ERROR_FILE,
                "is one checkpoint");
    CHECK_FAILS(llmc_model_resume(l.model, "own/latest", &l.at, &error), LLMC_ERROR_FILE,
                "is one checkpoint");
    finish(&l);
    return true;
}

static void *learn_alone(void *l) { return start(l, "demo") && learn(l, 12) ? l : NULL; }

static bool two_models_run_on_two_threads(void) {
    learner alone, pair[2];
    pthread_t threads[2];
    CHECK(learn_alone(&alone));
    for (int i = 0; i < 2; i++) {
        CHECK(pthread_create(&threads[i], NULL, learn_alone, &pair[i]) == 0);
    }
    void *results[2];
    for (int i = 0; i < 2; i++) CHECK(pthread_join(threads[i], &results[i]) == 0);
    CHECK(results[0] && results[1] && agree(&pair[0], &alone) && agree(&pair[1], &alone));
    finish(&alone), finish(&pair[0]), finish(&pair[1]);
    return true;
}

static bool wrong_calls_give_a_status_and_a_message(void) {
    llmc_error error;
    learner l;
    CHECK(start(&l, "demo"));
    llmc_bundle *other = l.bundle;
    CHECK_FAILS(llmc_bundle_open("./absent", NULL, &other, &error), LLMC_ERROR_FILE, "absent");
    CHECK(!other && llmc_bundle_open(NULL, NULL, &other, NULL) == LLMC_ERROR_ARGUMENT);
    llmc_bundle_options files = {sizeof files, .tokenizer = "absent.json"};
    CHECK_FAILS(llmc_bundle_open("demo", &files, &other, &error), LLMC_ERROR_FILE, "absent.json");
    CHECK_FAILS(llmc_model_load(l.model, l.bundle, &error), LLMC_ERROR_ARGUMENT, "no weights");
    CHECK_FAILS(llmc_tokenize(NULL, "", 0, NULL, 0, &(int64_t){0}, &error), LLMC_ERROR_ARGUMENT,
                "tokenizer is NULL");

    llmc_generation generation = generation_for(&l);
    generation.most_tokens = LENGTH;
    CHECK_FAILS(llmc_generate(l.model, &generation, &error), LLMC_ERROR_ARGUMENT, "decode_length");
    generation.temperature = NAN;
    CHECK_FAILS(llmc_generate(l.model, &generation, &error), LLMC_ERROR_ARGUMENT, "temperature");
    CHECK(l.sampled == 0);

    CHECK_OK(llmc_bundle_open("d12", NULL, &other, &error));
    CHECK_FAILS(llmc_model_save(l.model, other, "wrong", &l.at, &error), LLMC_ERROR_DATA, "d12");
    llmc_bundle_close(other);
    CHECK_OK(llmc_model_save(l.model, NULL, "wrong", &l.at, &error));
    CHECK_FAILS(llmc_model_resume(l.model, "wrong/DONE_00000000", &l.at, &error), LLMC_ERROR_FILE,
                "DONE_");
    llmc_config shallow = *l.info.config;
    llmc_model *model;
    shallow.layers = 1;
    CHECK_OK(llmc_model_create(l.device, &shallow, NULL, &model, &error));
    CHECK_FAILS(llmc_model_resume(model, "wrong", &l.at, &error), LLMC_ERROR_DATA, "wrong");
    llmc_model_destroy(model);
    l.at.tokens = -1;
    CHECK_FAILS(llmc_model_save(l.model, NULL, "wrong", &l.at, &error), LLMC_ERROR_ARGUMENT,
                "negative");
    CHECK(strcmp(llmc_version(), LLMC_VERSION) == 0);
    finish(&l);
    return true;
}

static bool a_recipe_gives_the_optimizer_and_each_update(void) {
    enum { STEPS = 20 };
    llmc_error error;
    learner l, plain;
    CHECK(start(&l, "demo") && start(&plain, "demo"));
    llmc_model_destroy(l.model);
    llmc_model_options options = {sizeof options, .length = LENGTH, .recipe = LLMC_RECIPE_FAST};
    CHECK_OK(llmc_model_create(l.device, l.info.config, &options, &l.model, &error));
    CHECK(llmc_model_settings(l.model)->optimizer == LLMC_OPTIMIZER_MUON);
    CHECK_OK(llmc_model_randomize(l.model, 7, &error));
    llmc_batch batch = {sizeof batch, 1, LENGTH, l.ids, .targets = l.ids + 1};
    llmc_update update = {.size = sizeof update};
    llmc_step_summary summary = {.size = sizeof summary};
    while (l.at.step < STEPS) {
        CHECK_OK(llmc_model_accumulate(l.model, &batch, 0, &error));
        CHECK_OK(llmc_model_summarize_step(l.model, &summary, &error));
        CHECK_OK(llmc_recipe_update(l.model, ++l.at.step, STEPS, LENGTH, &update, &error));
        CHECK_OK(llmc_model_update(l.model, &update, &error));
    }
    CHECK(summary.loss < 0.1);
    CHECK_FAILS(llmc_recipe_update(l.model, STEPS + 1, STEPS, LENGTH, &update, &error),
                LLMC_ERROR_ARGUMENT, "from 1 to 20");
    CHECK_FAILS(llmc_recipe_update(plain.model, 1, STEPS, LENGTH, &update, &error),
                LLMC_ERROR_ARGUMENT, "no recipe");

    CHECK_OK(llmc_model_save(l.model, l.bundle, "fast", &l.at, &error));
    CHECK_OK(llmc_model_resume(l.model, "fast", &l.at, &error));
    CHECK_FAILS(llmc_model_resume(plain.model, "fast", &plain.at, &error), LLMC_ERROR_ARGUMENT,
                "its recipe is fast");
    finish(&plain);
    CHECK(start(&plain, "fast"));
    CHECK_FAILS(llmc_model_load(l.model, plain.bundle, &error), LLMC_ERROR_ARGUMENT, "has weights");
    finish(&plain);
    finish(&l);
    return true;
}

static int tests(void) {
    int failed = RUN(text_makes_a_round_trip_in_buffers_of_any_size);
    failed += RUN(a_resumed_loop_takes_the_same_steps);
    failed += RUN(resuming_drops_a_step_under_way) + RUN(resuming_compares_the_whole_shape);
    failed += RUN(layers_may_skip_targets) + RUN(an_adapter_is_trained_saved_and_resumed) +
              RUN(a_quantized_matrix_is_written_whole);
    failed += RUN(saving_changes_no_file_of_the_callers);
    failed += RUN(a_recipe_gives_the_optimizer_and_each_update);
    failed += RUN(two_models_run_on_two_threads);
    failed += RUN(wrong_calls_give_a_status_and_a_message);
    return failed;
}

int main(void) { return run_in_scratch_folder(tests); }
