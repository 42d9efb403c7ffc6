// HellaSwag's batched scoring against one ending at a time, and files that it refuses.
#include "llmc/data/hellaswag.h"

#include "dev/tests/scratch.h"
#include "llmc/base/random.h"

enum { VOCABULARY = 50, LENGTH = 70, EXAMPLES = 24 };

static llmc_error error;
static llmc_device *cpu;
static uint16_t file[512 + EXAMPLES * 5 * LENGTH];
static size_t file_words;

static bool make_model(int64_t batch, llmc_model **model) {
    llmc_config config = {sizeof config,        .vocabulary = VOCABULARY,
                          .max_length = LENGTH, .layers = 1,
                          .width = 16,          .heads = 2};
    llmc_model_options options = {sizeof options, .batch = batch, .inference_only = true};
    CHECK_OK(llmc_model_create(cpu, &config, &options, model, &error));
    CHECK_OK(llmc_model_randomize(*model, 1, &error));
    return true;
}

// Appends a length and that many random tokens, which it copies to `ids`.
static void add_tokens(uint16_t count, int32_t *ids) {
    file[file_words++] = count;
    for (int i = 0; i < count; i++, file_words++) {
        ids[i] = file[file_words] = (uint16_t)(llmc_random(1, file_words) % VOCABULARY);
    }
}

// The label is the model's own choice in two examples of three.
static bool add_example(llmc_model *model, uint16_t index) {
    uint16_t *record = file + file_words, context = index == 5 ? 62 : 1 + index * 7 % 40, best = 0;
    int32_t ids[LENGTH + 1], targets[LENGTH];
    double least = 1e9;
    file_words += 5;
    add_tokens(context, ids);
    for (uint16_t ending = 0; ending < 4; ending++) {
        uint16_t count = 1 + (index + 3 * ending) % 9;
        add_tokens(count, ids + context);
        llmc_batch batch = {sizeof batch, 1, context + count - 1, ids, .targets = targets};
        for (int i = 0; i < batch.length; i++) {
            targets[i] = i + 1 < context ? LLMC_IGNORE_INDEX : ids[i + 1];
        }
        llmc_score score = {.size = sizeof score};
        CHECK_OK(llmc_model_evaluate(model, &batch, &score, NULL, &error));
        if (score.loss_sum / count >= least) continue;
        least = score.loss_sum / count;
        best = ending;
    }
    uint16_t bytes = (uint16_t)(2 * (file + file_words - record));
    memcpy(record, (uint16_t[]){65535, bytes, index, (best + (index % 3 == 0)) % 4, 4}, 10);
    return true;
}

static bool put_set(void) {
    llmc_model *model;
    CHECK(make_model(1, &model));
    memcpy(file, (int32_t[]){20240522, 1, EXAMPLES, 0}, 16);
    file_words = 512;
    for (int i = 0; i < EXAMPLES; i++) CHECK(add_example(model, (uint16_t)i));
    llmc_model_destroy(model);
    return put_bytes("set.bin", file, 2 * file_words);
}

static bool any_batch_size_gives_the_same_score(void) {
    llmc_hellaswag *set;
    CHECK(put_set());
    CHECK_OK(llmc_hellaswag_load("set.bin", VOCABULARY, LENGTH, &set, &error));
    for (int64_t batch = 1, correct; batch < 12; batch += 5) {
        llmc_model *model;
        CHECK(make_model(batch, &model));
        CHECK_OK(llmc_hellaswag_score(set, model, 0, llmc_hellaswag_count(set), &correct, &error));
        CHECK(correct == 16);
        CHECK_OK(llmc_hellaswag_score(set, model, 3, 4, &correct, &error));
        CHECK(correct == 2);
        llmc_model_destroy(model);
    }
    llmc_hellaswag_destroy(set);
    return true;
}

static bool bad_files_are_named(void) {
    llmc_hellaswag *set;
    CHECK(put_set());
    CHECK_FAILS(llmc_hellaswag_load("set.bin", VOCABULARY, 64, &set, &error), LLMC_ERROR_ARGUMENT,
                "needs -t 70");
    CHECK_FAILS(llmc_hellaswag_load("set.bin", 40, LENGTH, &set, &error), LLMC_ERROR_DATA,
                "beyond the model's vocabulary");
    CHECK(put_bytes("set.bin", file, 2 * file_words - 1));
    CHECK_FAILS(llmc_hellaswag_load("set.bin", VOCABULARY, LENGTH, &set, &error), LLMC_ERROR_DATA,
                "set.bin: example 23");
    CHECK(put_text("set.bin", "<html>"));
    CHECK_FAILS(llmc_hellaswag_load("set.bin", VOCABULARY, LENGTH, &set, &error), LLMC_ERROR_DATA,
                "expected llm.c's HellaSwag file");
    return true;
}

static int tests(void) {
    return RUN(any_batch_size_gives_the_same_score) + RUN(bad_files_are_named);
}

int main(void) {
    if (llmc_cpu_open(NULL, &cpu, &error) != LLMC_OK) return 1;
    int failed = run_in_scratch_folder(tests);
    llmc_device_close(cpu);
    return failed;
}
