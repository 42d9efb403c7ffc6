// Runs a model and traces it.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dev/parity/trace.h"
#include "llmc/base/error.h"
#include "llmc/base/random.h"
#include "llmc/model/recipe.h"

enum { DECODED_TOKENS = 4, PROBED_ROWS = 64, SEED = 2 };

typedef struct recorder {
    trace *trace;
    llmc_model *model;
    const llmc_config *config;
    const trace_run *run;
    float *values;       // room for PROBED_ROWS of the widest probe
    float *token_losses; // follows it
} recorder;

// A random model is the same whatever its optimizer. From Muon's own, larger start, the gradient on
// one batch grows with each step, and rounding to FP8 alone then moves its norm by up to 7%.
static llmc_status take_usual_scale(const recorder *r, int64_t tensor, const llmc_tensor_info *info,
                                    llmc_error *error) {
    llmc_model_options usual = {0}, own = {.optimizer = r->trace->task.optimizer};
    float scale = llmc_recipe_of(r->config, &usual, info).deviation /
                  llmc_recipe_of(r->config, &own, info).deviation;
    int64_t count = info->columns;
    for (int64_t at = 0; scale != 1 && at < info->rows * count; at += count) {
        LLMC_TRY(llmc_model_read(r->model, LLMC_STATE_WEIGHT, tensor, at, count, r->values, error));
        for (int64_t i = 0; i < count; i++) r->values[i] *= scale;
        LLMC_TRY(
            llmc_model_write(r->model, LLMC_STATE_WEIGHT, tensor, at, count, r->values, error));
    }
    return LLMC_OK;
}

// A bias of 0 or a norm weight of 1 would hide a mistake in its use.
static llmc_status randomize(const recorder *r, llmc_error *error) {
    LLMC_TRY(llmc_model_randomize(r->model, SEED, error));
    for (int64_t tensor = 0; tensor < llmc_tensor_count(r->config); tensor++) {
        llmc_tensor_info info = {0};
        LLMC_TRY(llmc_tensor_describe(r->config, tensor, &info, error));
        if (info.is_matrix) {
            LLMC_TRY(take_usual_scale(r, tensor, &info, error));
            continue;
        }
        float *values = r->values;
        LLMC_TRY(
            llmc_model_read(r->model, LLMC_STATE_WEIGHT, tensor, 0, info.columns, values, error));
        for (int64_t i = 0; i < info.columns; i++) {
            values[i] += (strstr(info.name, "bias") ? 0.02f : 0.1f) * llmc_random_normal(tensor, i);
        }
        LLMC_TRY(
            llmc_model_write(r->model, LLMC_STATE_WEIGHT, tensor, 0, info.columns, values, error));
    }
    return LLMC_OK;
}

static int64_t token_count(const recorder *r) {
    return r->trace->task.batch.sequences * r->trace->task.batch.length;
}

static llmc_status add_probe(const recorder *r, llmc_probe probe, int64_t layer, const char *name,
                             llmc_error *error) {
    int64_t rows = token_count(r), width = llmc_probe_width(r->config, probe);
    trace_kind kind = probe == LLMC_PROBE_LOGITS ? TRACE_OUTPUT : TRACE_ACTIVATION;
    trace_entry *entry;
    LLMC_TRY(trace_add(r->trace, kind, name, rows * width, &entry, error));
    for (int64_t row = 0; row < rows; row += PROBED_ROWS) {
        int64_t height = llmc_min(PROBED_ROWS, rows - row);
        LLMC_TRY(
            llmc_model_read_activations(r->model, probe, layer, row, height, r->values, error));
        trace_fold(r->trace, entry, r->values, row * width, height * width);
    }
    return LLMC_OK;
}

static llmc_status add_activations(const recorder *r, llmc_error *error) {
    static const char *const names[] = {"input",     "attention_norm", "qkv",    "attention",
                                        "mlp_input", "mlp_norm",       "mlp_up", "mlp_activated"};
    for (int64_t layer = 0; layer < r->config->layers; layer++) {
        for (size_t probe = 0; probe < LLMC_COUNT(names); probe++) {
            char name[64];
            snprintf(name, sizeof name, "block.%d.%s", (int)layer, names[probe]);
            LLMC_TRY(add_probe(r, (llmc_probe)probe, layer, name, error));
        }
    }
    LLMC_TRY(add_probe(r, LLMC_PROBE_BLOCK_INPUT, r->config->layers, "final_input", error));
    return add_probe(r, LLMC_PROBE_FINAL_NORM, 0, "final_norm", error);
}

// The first sequence's last few logits again, one token at a time through the KV cache.
static llmc_status add_decoded_logits(const recorder *r, llmc_error *error) {
    const llmc_batch *batch = &r->trace->task.batch;
    int64_t rows = llmc_min(DECODED_TOKENS, batch->length), width = r->config->vocabulary;
    trace_entry *entry;
    LLMC_TRY(trace_add(r->trace, TRACE_OUTPUT, "decoded_logits", rows * width, &entry, error));
    for (int64_t row = 0, cached = 0; row < rows; row++) {
        int64_t count = row == 0 ? batch->length - rows + 1 : 1;
        LLMC_TRY(
            llmc_model_decode(r->model, batch->tokens + cached, count, cached, r->values, error));
        trace_fold(r->trace, entry, r->values, row * width, width);
        cached += count;
    }
    return LLMC_OK;
}

static llmc_status add_forward_pass(const recorder *r, llmc_error *error) {
    llmc_score score = {0};
    LLMC_TRY(llmc_model_evaluate(r->model, &r->trace->task.batch, &score, r->token_losses, error));
    if (r->run->options.recompute == 0) LLMC_TRY(add_activations(r, error));
    LLMC_TRY(add_probe(r, LLMC_PROBE_LOGITS, 0, "logits", error));
    trace_entry *entry;
    LLMC_TRY(trace_add(r->trace, TRACE_OUTPUT, "token_losses", token_count(r), &entry, error));
    trace_fold(r->trace, entry, r->token_losses, 0, token_count(r));
    return add_decoded_logits(r, error);
}

static llmc_status accumulate(const recorder *r, llmc_error *error) {
    llmc_batch batch = r->trace->task.batch;
    if (!r->run->one_sequence_at_a_time) return llmc_model_accumulate(r->model, &batch, 0, error);
    int64_t counted = 0, sequences = batch.sequences;
    for (int64_t i = 0; i < token_count(r); i++) counted += batch.targets[i] != LLMC_IGNORE_INDEX;
    for (batch.sequences = 1; sequences-- > 0;) {
        LLMC_TRY(llmc_model_accumulate(r->model, &batch, counted, error));
        batch.tokens += batch.length;
        batch.targets += batch.length;
    }
    return LLMC_OK;
}

static llmc_status read_gradient(void *model, int64_t tensor, int64_t first, int64_t count,
                                 float *values, llmc_error *error) {
    return llmc_model_read(model, LLMC_STATE_GRADIENT, tensor, first, count, values, error);
}

static llmc_status add_steps(const recorder *r, llmc_error *error) {
    trace *t = r->trace;
    llmc_update update = t->task.update;
    for (update.step = 1; update.step <= llmc_max(t->task.steps, 1); update.step++) {
        llmc_step_summary summary = {0};
        LLMC_TRY(accumulate(r, error));
        LLMC_TRY(llmc_model_summarize_step(r->model, &summary, error));
        LLMC_TRY(trace_add_step(t, TRACE_LOSS, update.step, summary.loss, error));
        if (update.step == 1) {
            llmc_tensor_reader gradients = {read_gradient, r->model};
            LLMC_TRY(trace_add_tensors(t, TRACE_GRADIENT, r->config, gradients, error));
        }
        LLMC_TRY(trace_add_step(t, TRACE_NORM, update.step, summary.gradient_norm, error));
        if (t->task.steps == 0) break;
        // After a non-finite step the table says more than the error does.
        llmc_status status = llmc_model_update(r->model, &update, error);
        if (status != LLMC_ERROR_NUMERIC) LLMC_TRY(status);
    }
    return LLMC_OK;
}

static llmc_status add_training(const recorder *r, trace *before, llmc_error *error) {
    // Stochastic rounding moves a weight further than a few small steps do.
    if (r->trace->task.steps == 0 || r->run->options.no_master_weights) return add_steps(r, error);
    llmc_tensor_reader weights = llmc_model_weights(r->model);
    LLMC_TRY(trace_add_tensors(before, TRACE_UPDATE, r->config, weights, error));
    LLMC_TRY(add_steps(r, error));
    LLMC_TRY(trace_add_tensors(r->trace, TRACE_UPDATE, r->config, weights, error));
    trace_entry *after = r->trace->entries + r->trace->count - before->count;
    for (int64_t i = 0; i < before->count; i++) {
        for (int64_t j = 0; j < after[i].buckets; j++)
            after[i].fold[j] -= before->entries[i].fold[j];
    }
    return LLMC_OK;
}

static llmc_status record(const recorder *r, const llmc_model_source *source, llmc_error *error) {
    LLMC_TRY(source->has_weights ? llmc_source_load(source, r->model, error) : randomize(r, error));
    LLMC_TRY(add_forward_pass(r, error));
    trace before = {.task = r->trace->task};
    llmc_status status = add_training(r, &before, error);
    trace_free(&before);
    return status;
}

llmc_status trace_record(trace *t, const trace_task *task, const llmc_model_source *source,
                         const trace_run *run, llmc_error *error) {
    t->task = *task;
    llmc_model_options options = run->options;
    options.size = sizeof options;
    options.optimizer = task->optimizer;
    options.batch = task->batch.sequences;
    options.length = options.decode_length = task->batch.length;
    recorder r = {.trace = t, .config = &source->config, .run = run};
    LLMC_TRY(llmc_model_create(run->device, r.config, &options, &r.model, error));
    int64_t widest = 0;
    for (int probe = 0; probe <= LLMC_PROBE_LOGITS; probe++) {
        widest = llmc_max(widest, llmc_probe_width(r.config, (llmc_probe)probe));
    }
    r.values = malloc(sizeof(float) * (size_t)(PROBED_ROWS * widest + token_count(&r)));
    if (r.values) r.token_losses = r.values + PROBED_ROWS * widest;
    llmc_status status = r.values ? record(&r, source, error)
                                  : LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    free(r.values);
    llmc_model_destroy(r.model);
    return status;
}
