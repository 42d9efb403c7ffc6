// Reference traces from files: dev/reference/'s, and llm.c's debug state.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "dev/parity/trace.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/io/binary.h"
#include "llmc/io/legacy.h"
#include "llmc/io/safetensors.h"

enum { MAX_TOKENS = 1 << 24, MAX_STEPS = 1000, MAX_ENTRIES = 20000 };

// torch.optim.Muon iterates in bf16, even for fp32 weights, so all that follows an update is
// coarse.
static const double MUON_LIMITS[TRACE_KINDS] = {
    [TRACE_LOSS] = 5e-3, [TRACE_NORM] = 1e-2, [TRACE_UPDATE] = 6e-2};

// Inputs, then targets.
static llmc_status read_batch(trace *t, const llmc_file *file, uint64_t offset, int64_t sequences,
                              int64_t length, llmc_error *error) {
    if (sequences < 1 || length < 1 || sequences > MAX_TOKENS / length) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: its batch is %lld x %lld tokens", file->path,
                         (long long)sequences, (long long)length);
    }
    LLMC_TRY(trace_allocate_batch(t, sequences, length, error));
    size_t bytes = (size_t)(2 * sequences * length) * sizeof(int32_t);
    return llmc_file_read(file, offset, t->owned_tokens, bytes, error);
}

// ---------------------------------------------------------------------------------------------
// safetensors: a tensor for each entry's fold, "batch", and the settings as metadata

static double setting(const llmc_safetensors *file, const char *key) {
    const llmc_json *metadata = llmc_json_get(file->header.root, "__metadata__");
    const char *text = llmc_json_string(llmc_json_get(metadata, key), NULL);
    return text ? strtod(text, NULL) : 0;
}

static llmc_status read_task(trace *t, const llmc_safetensors *file, llmc_error *error) {
    const llmc_stored_tensor *batch = llmc_safetensors_find(file, "batch");
    double steps = setting(file, "steps"), buckets = setting(file, "buckets");
    if (!batch || batch->rank != 3 || strcmp(batch->type, "I32") != 0 ||
        !(steps >= 0 && steps <= MAX_STEPS && buckets >= 1 && buckets < TRACE_SIGN_PERIOD) ||
        file->count > MAX_ENTRIES || !llmc_safetensors_find(file, "loss.step.1")) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: is not a reference state from dev/reference/make_reference.py",
                         file->file.path);
    }
    t->task.steps = (int64_t)steps;
    t->task.buckets = (int64_t)buckets;
    t->task.optimizer = setting(file, "muon") != 0 ? LLMC_OPTIMIZER_MUON : LLMC_OPTIMIZER_ADAMW;
    t->task.update = (llmc_update){.size = sizeof(llmc_update),
                                   .learning_rate = (float)setting(file, "learning_rate"),
                                   .weight_decay = (float)setting(file, "weight_decay"),
                                   .epsilon = (float)setting(file, "epsilon"),
                                   .gradient_clip = (float)setting(file, "gradient_clip")};
    return read_batch(t, &file->file, batch->offset, batch->shape[1], batch->shape[2], error);
}

static bool is_muons(const char *tensor) {
    return strstr(tensor, "block.") && strstr(tensor, ".weight") && !strstr(tensor, "norm");
}

static llmc_status read_entry(trace *t, const llmc_safetensors *file,
                              const llmc_stored_tensor *tensor, trace_kind kind, const char *name,
                              llmc_error *error) {
    if (strcmp(tensor->type, "F32") != 0 || tensor->count < 1 || tensor->count > t->task.buckets) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: \"%.200s\" is not a fold", file->file.path,
                         tensor->name);
    }
    trace_entry *entry;
    LLMC_TRY(trace_add(t, kind, name, tensor->count, &entry, error));
    float fold[TRACE_SIGN_PERIOD];
    LLMC_TRY(llmc_safetensors_read(tensor, 0, tensor->count, fold, error));
    for (int64_t i = 0; i < tensor->count; i++) entry->fold[i] = fold[i];
    // The metadata under an entry's name is the error of transformers' bf16 autocast.
    entry->bf16_limit = 2 * setting(file, tensor->name);
    if (t->task.optimizer == LLMC_OPTIMIZER_MUON) {
        entry->fp32_limit = MUON_LIMITS[kind];
        if (kind == TRACE_UPDATE && is_muons(name)) entry->bf16_limit = MUON_LIMITS[kind];
    }
    return LLMC_OK;
}

static llmc_status read_folds(trace *t, const llmc_safetensors *file, llmc_error *error) {
    LLMC_TRY(read_task(t, file, error));
    for (const llmc_stored_tensor *tensor = file->tensors; tensor < file->tensors + file->count;
         tensor++) {
        for (int kind = 0; kind < TRACE_KINDS; kind++) {
            const char *prefix = trace_kind_name((trace_kind)kind);
            size_t length = strlen(prefix);
            if (strncmp(tensor->name, prefix, length) != 0 || tensor->name[length] != '.') continue;
            LLMC_TRY(
                read_entry(t, file, tensor, (trace_kind)kind, tensor->name + length + 1, error));
        }
    }
    return LLMC_OK;
}

// ---------------------------------------------------------------------------------------------
// llm.c's debug state: a header, the batch, the logits, the loss and the gradients

typedef struct file_floats {
    const llmc_file *file;
    uint64_t start;
} file_floats;

static llmc_status read_file_floats(void *user, int64_t tensor, int64_t first, int64_t count,
                                    float *values, llmc_error *error) {
    (void)tensor;
    const file_floats *floats = user;
    return llmc_read_floats(floats->file, floats->start + sizeof(float) * (uint64_t)first, LLMC_F32,
                            count, values, error);
}

// llm.c's test_gpt2.cu publishes ten steps of GPT-2 124M on its stock batch. They hold for no
// other model or batch, so the state's own first loss must vouch for them.
static llmc_status add_losses(trace *t, float first_loss, llmc_error *error) {
    static const double published[] = {5.270009, 4.060681, 3.320085, 2.717550, 2.181066,
                                       1.653923, 1.168050, 0.736873, 0.401021, 0.187493};
    LLMC_TRY(trace_add_step(t, TRACE_LOSS, 1, first_loss, error));
    bool is_stock = t->task.batch.sequences == 4 && t->task.batch.length == 64 &&
                    fabs(first_loss - published[0]) < 1e-4;
    if (!is_stock) return LLMC_OK;
    t->task.steps = LLMC_COUNT(published);
    t->task.update =
        (llmc_update){.size = sizeof(llmc_update), .learning_rate = 1e-4f, .gradient_clip = 1};
    for (int64_t step = 2; step <= t->task.steps; step++) {
        LLMC_TRY(trace_add_step(t, TRACE_LOSS, step, published[step - 1], error));
        t->entries[t->count - 1].fp32_limit = 5e-3;
    }
    return LLMC_OK;
}

static llmc_status read_debug_state(trace *t, llmc_file *file, const char *path,
                                    const llmc_config *config, llmc_error *error) {
    llmc_legacy_header header;
    LLMC_TRY(llmc_legacy_open(file, path, LLMC_LEGACY_DEBUG_MAGIC, "an llm.c debug state", &header,
                              error));
    if (header.words[1] != 2 || config->family != LLMC_FAMILY_GPT2 || config->untied_head) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: needs version 2, and a GPT-2 model", path);
    }
    t->task.buckets = TRACE_DEFAULT_BUCKETS;
    LLMC_TRY(read_batch(t, file, sizeof header, header.words[2], header.words[3], error));
    int64_t rows = t->task.batch.sequences * t->task.batch.length;
    int64_t logit_count = rows * config->vocabulary;
    file_floats logits = {file, sizeof header + 2 * (uint64_t)rows * sizeof(int32_t)};
    llmc_legacy_tensors gradients = {
        .config = *config,
        .padded_vocabulary = llmc_round_up(config->vocabulary, LLMC_LEGACY_VOCABULARY_MULTIPLE),
        .files = file,
        .parts = 1,
        .start = logits.start + sizeof(float) * (uint64_t)(logit_count + 1)};
    if (file->size != gradients.start + sizeof(float) * llmc_legacy_element_count(&gradients)) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: is cut short or belongs to another model",
                         path);
    }
    float loss;
    LLMC_TRY(read_file_floats(&logits, 0, logit_count, 1, &loss, error));
    LLMC_TRY(add_losses(t, loss, error));
    llmc_tensor_reader reader = {read_file_floats, &logits};
    LLMC_TRY(trace_add_tensor(t, TRACE_OUTPUT, "logits", reader, 0, logit_count, error));
    int64_t first = t->count;
    LLMC_TRY(trace_add_tensors(t, TRACE_GRADIENT, config, llmc_legacy_reader(&gradients), error));
    // These come through PyTorch's fp32 softmax, which moves GPT-2's by up to 2e-3.
    for (int64_t i = first; i < t->count; i++) t->entries[i].fp32_limit = 5e-3;
    return LLMC_OK;
}

llmc_status trace_load(trace *t, const char *path, const llmc_config *config, llmc_error *error) {
    llmc_safetensors file = {0};
    llmc_status status;
    if (llmc_ends_with(path, ".bin")) {
        status = read_debug_state(t, &file.file, path, config, error);
    } else {
        status = llmc_safetensors_open(&file, path, error);
        if (status == LLMC_OK) status = read_folds(t, &file, error);
    }
    llmc_safetensors_close(&file);
    return status;
}
