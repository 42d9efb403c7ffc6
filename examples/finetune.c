// Trains a model on a text file with a loop of its own, saves it, and continues the text's start.
// Run again with more steps, it goes on from its last checkpoint.
//
//     finetune MODEL TEXT_FILE RUN_FOLDER STEPS
#include <ctype.h>
#include <llmc/llmc.h>
#include <stdio.h>
#include <stdlib.h>

enum { SEQUENCES = 4, LENGTH = 64, BATCH = SEQUENCES * LENGTH, PROMPT = 8, SAMPLE = 48 };

static llmc_error error;

static void check(llmc_status status) {
    if (status == LLMC_OK) return;
    fprintf(stderr, "finetune: %s\n", error.message);
    exit(1);
}

// The ids of the file's first MiB.
static int32_t *read_ids(const char *path, const llmc_tokenizer *tokenizer, int64_t *count) {
    static char text[1 << 20];
    FILE *file = fopen(path, "rb");
    if (!file) return NULL;
    size_t length = fread(text, 1, sizeof text, file);
    fclose(file);
    check(llmc_tokenize(tokenizer, text, length, NULL, 0, count, &error));
    int32_t *ids = malloc((size_t)*count * sizeof *ids);
    if (ids) check(llmc_tokenize(tokenizer, text, length, ids, *count, count, &error));
    return ids;
}

// Each token's target is the next.
static llmc_batch batch_at(const int32_t *ids, int64_t index) {
    const int32_t *tokens = ids + index * BATCH;
    return (llmc_batch){.size = sizeof(llmc_batch),
                        .sequences = SEQUENCES,
                        .length = LENGTH,
                        .tokens = tokens,
                        .targets = tokens + 1};
}

static void take_step(llmc_model *model, llmc_batch batch, llmc_run_position *at, float rate) {
    llmc_step_summary summary = {.size = sizeof summary};
    llmc_update update = {
        .size = sizeof update, .step = ++at->step, .learning_rate = rate, .gradient_clip = 1};
    check(llmc_model_accumulate(model, &batch, 0, &error));
    check(llmc_model_summarize_step(model, &summary, &error));
    check(llmc_model_update(model, &update, &error));
    at->tokens += BATCH;
    if (at->step % 10 == 0) printf("step %lld: loss %.4f\n", (long long)at->step, summary.loss);
}

typedef struct sample {
    const llmc_bundle *bundle;
    int32_t ids[PROMPT + SAMPLE];
    int64_t count;
} sample;

static bool keep(void *user, int32_t token) {
    sample *made = user;
    if (llmc_bundle_is_end(made->bundle, token)) return false;
    made->ids[made->count++] = token;
    return true;
}

static void print_sample(llmc_model *model, const llmc_bundle *bundle,
                         const llmc_tokenizer *tokenizer, const int32_t *prompt) {
    sample made = {.bundle = bundle, .count = PROMPT};
    for (int i = 0; i < PROMPT; i++) made.ids[i] = prompt[i];
    llmc_generation generation = {.size = sizeof generation,
                                  .prompt = prompt,
                                  .prompt_length = PROMPT,
                                  .most_tokens = SAMPLE,
                                  .temperature = 0.8,
                                  .emit = keep,
                                  .user = &made};
    check(llmc_generate(model, &generation, &error));
    char text[4096];
    size_t length;
    check(llmc_detokenize(tokenizer, made.ids, made.count, text, sizeof text, &length, &error));
    // A model can write control codes, which a terminal would obey: C0 and DEL, and UTF-8's C1.
    for (unsigned char *c = (unsigned char *)text; *c; c++) {
        if (c[0] == 0xc2 && c[1] >= 0x80 && c[1] < 0xa0) c[0] = c[1] = ' ';
        if (iscntrl(*c) && *c != '\n') *c = ' ';
    }
    printf("sample: %s\n", text);
}

int main(int argc, char **argv) {
    if (argc != 5) return fputs("usage: finetune MODEL TEXT_FILE RUN_FOLDER STEPS\n", stderr), 2;
    llmc_bundle *bundle;
    llmc_bundle_info info = {.size = sizeof info};
    check(llmc_bundle_open(argv[1], NULL, &bundle, &error));
    check(llmc_bundle_describe(bundle, &info, &error));
    int64_t count = 0;
    int32_t *ids = read_ids(argv[2], info.tokenizer, &count);
    int64_t batches = (count - 1) / BATCH - 1; // one more is held out
    if (!ids || batches < 1) {
        fprintf(stderr, "finetune: %s is unreadable or too short\n", argv[2]);
        exit(1);
    }

    llmc_device *device;
    llmc_model *model;
    llmc_model_options options = {.size = sizeof options,
                                  .batch = SEQUENCES,
                                  .length = LENGTH,
                                  .decode_length = PROMPT + SAMPLE};
    if (llmc_cuda_open(NULL, &device, NULL) != LLMC_OK) check(llmc_cpu_open(NULL, &device, &error));
    check(llmc_model_create(device, info.config, &options, &model, &error));
    check(info.has_weights ? llmc_model_load(model, bundle, &error)
                           : llmc_model_randomize(model, 1, &error));

    llmc_run_position at = {.size = sizeof at};
    check(llmc_model_resume(model, argv[3], &at, &error));
    for (int64_t steps = strtoll(argv[4], NULL, 10); at.step < steps;) {
        take_step(model, batch_at(ids, at.step % batches), &at, info.has_weights ? 3e-5f : 2e-3f);
        if (at.step == steps) check(llmc_model_save(model, bundle, argv[3], &at, &error));
    }

    llmc_batch held_out = batch_at(ids, batches);
    llmc_score score = {.size = sizeof score};
    check(llmc_model_evaluate(model, &held_out, &score, NULL, &error));
    printf("held-out loss %.4f\n", score.loss_sum / (double)score.counted_tokens);
    print_sample(model, bundle, info.tokenizer, ids);

    free(ids);
    llmc_model_destroy(model);
    llmc_device_close(device);
    llmc_bundle_close(bundle);
    return 0;
}
