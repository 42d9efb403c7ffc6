// The parity check fails, and names the right tensor, when one slot of a device's table is wrong.
#include "dev/parity/trace.h"
#include "dev/tests/check.h"
#include "llmc/backend.h"
#include "llmc/base/dtype.h"
#include "llmc/base/error.h"

// The table's functions have no argument in which to pass these.
static const llmc_backend *sound;
static float factor;

static llmc_status spoil(const llmc_context *context, float *gradient, int64_t count,
                         llmc_error *error) {
    float values[64];
    for (int64_t at = 0; at < count; at += LLMC_COUNT(values)) {
        size_t piece = (size_t)llmc_min(LLMC_COUNT(values), count - at);
        LLMC_TRY(sound->download(context, values, gradient + at, piece * sizeof(float), error));
        for (size_t i = 0; i < piece; i++) values[i] *= factor;
        LLMC_TRY(sound->upload(context, gradient + at, values, piece * sizeof(float), error));
    }
    return LLMC_OK;
}

static llmc_status last_row_is_off(const llmc_context *context, const llmc_linear_backward *op,
                                   llmc_error *error) {
    LLMC_TRY(sound->linear_backward(context, op, error));
    return spoil(context, op->dweight + (op->outputs - 1) * op->inputs, op->inputs, error);
}

static llmc_status norm_bias_is_off(const llmc_context *context, const llmc_norm *op,
                                    llmc_error *error) {
    LLMC_TRY(sound->norm_backward(context, op, error));
    return spoil(context, op->dbias, op->width, error);
}

static llmc_status dk_and_dv_are_swapped(const llmc_context *context, const llmc_attention *op,
                                         llmc_error *error) {
    llmc_attention swapped = *op;
    swapped.dk = op->dv;
    swapped.dv = op->dk;
    return sound->attention_backward(context, &swapped, error);
}

static llmc_status a_sequence_is_dropped(const llmc_context *context, const llmc_embedding *op,
                                         llmc_error *error) {
    llmc_embedding shorter = *op;
    shorter.rows -= op->positions.length;
    return sound->embedding_backward(context, &shorter, error);
}

static llmc_status weights_never_decay(const llmc_context *context, const llmc_adamw *op,
                                       llmc_error *error) {
    llmc_adamw changed = *op;
    changed.weight_decay = 0;
    return sound->adamw(context, &changed, error);
}

// `culprit` starts the name of the first entry to depart; NULL expects none.
static bool departs_at(trace_run run, const llmc_backend *table, const char *family, int64_t steps,
                       const char *culprit) {
    char folder[128], path[160];
    snprintf(folder, sizeof folder, "dev/reference/checkpoints/%s", family);
    snprintf(path, sizeof path, "%s/reference.safetensors", folder);
    llmc_error error;
    llmc_model_source source;
    trace reference = {0}, got = {0};
    CHECK_OK(llmc_source_open(&source, folder, &error));
    CHECK_OK(trace_load(&reference, path, &source.config, &error));
    reference.task.steps = llmc_min(steps, reference.task.steps);
    run.device->backend = table;
    llmc_status status = trace_record(&got, &reference.task, &source, &run, &error);
    run.device->backend = sound;
    CHECK_OK(status);
    trace_comparison comparison = {
        .reference = &reference, .runs = &run, .traces = &got, .tight = true};
    const trace_entry *first = trace_first_departure(&comparison, 0);
    bool as_expected = culprit ? first && strstr(first->name, culprit) == first->name : !first;
    if (!as_expected) printf("  the first to depart is %s\n", first ? first->name : "none");
    llmc_source_close(&source);
    trace_free(&reference);
    trace_free(&got);
    return as_expected;
}

static bool faults_are_found(trace_run run) {
    bool is_bf16 = run.options.precision == LLMC_PRECISION_BF16;
    sound = run.device->backend;
    llmc_backend table = *sound;
    CHECK(departs_at(run, &table, "llama", 10, NULL));

    factor = is_bf16 ? -1 : 1.001f;
    table.linear_backward = last_row_is_off;
    CHECK(departs_at(run, &table, "llama", 0, "gradient.block.1.mlp_down.weight"));

    table = *sound;
    factor = is_bf16 ? 1.05f : 1.00002f;
    table.norm_backward = norm_bias_is_off;
    CHECK(departs_at(run, &table, "gpt2", 0, "gradient.final_norm.bias"));
    factor = NAN;
    CHECK(departs_at(run, &table, "gpt2", 1, "gradient.final_norm.bias"));

    table = *sound;
    table.attention_backward = dk_and_dv_are_swapped;
    table.attention_rope_backward = NULL; // Hopper would take it in place of the one above
    CHECK(departs_at(run, &table, "llama", 0, "gradient.block.1.qkv.weight"));

    table = *sound;
    table.embedding_backward = a_sequence_is_dropped;
    CHECK(departs_at(run, &table, "qwen3", 0, "gradient.token_embedding"));

    table = *sound;
    table.adamw = weights_never_decay;
    CHECK(is_bf16 || departs_at(run, &table, "llama", 10, "loss.step."));
    return true;
}

int main(void) {
    llmc_error error;
    trace_run run = {.options.precision = LLMC_PRECISION_FP32};
    if (llmc_cpu_open(NULL, &run.device, &error) != LLMC_OK) return 1;
    int failed = report_test("planted_faults.cpu", faults_are_found(run));
    llmc_device_close(run.device);
    if (llmc_cuda_open(NULL, &run.device, &error) != LLMC_OK) {
        report_skip("planted_faults.gpu", error.message);
        return failed;
    }
    failed += report_test("planted_faults.gpu.fp32", faults_are_found(run));
    run.options.precision = LLMC_PRECISION_BF16;
    failed += report_test("planted_faults.gpu.bf16", faults_are_found(run));
    llmc_device_close(run.device);
    return failed != 0;
}
