// Plants faults in the CPU back end, one at a time, and checks that the operation cases catch each.
#include "dev/tests/check.h"
#include "dev/tests/ops/suite.h"
#include "llmc/base/error.h"

static const llmc_backend *sound;

static void scale(void *values, llmc_dtype dtype, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i++)
        llmc_store(values, dtype, i, factor * llmc_load(values, dtype, i));
}

// Each defines a faulty slot. The first changes `op`, a copy of the arguments, before the sound
// slot runs, and the second changes the results after it.
#define FAULT_BEFORE(name, slot, type, change)                                                     \
    static llmc_status name(const llmc_context *context, const type *given, llmc_error *error) {   \
        type op = *given;                                                                          \
        change;                                                                                    \
        return sound->slot(context, &op, error);                                                   \
    }
#define FAULT_AFTER(name, slot, type, change)                                                      \
    static llmc_status name(const llmc_context *context, const type *given, llmc_error *error) {   \
        const type op = *given;                                                                    \
        LLMC_TRY(sound->slot(context, &op, error));                                                \
        change;                                                                                    \
        return LLMC_OK;                                                                            \
    }

FAULT_BEFORE(one_ulp_off, fill, llmc_fill, op.mean = nextafterf(op.mean, 2))
FAULT_BEFORE(skips_last, convert, llmc_convert, op.count -= op.count > 1)
FAULT_BEFORE(ignores_pitch, copy_rows, llmc_copy_rows, op.from_pitch = op.row_bytes)
FAULT_AFTER(float_total, sum, llmc_sum, *op.out = (float)*op.out)
FAULT_BEFORE(decay_off, adamw, llmc_adamw, op.weight_decay *= 1.01f)
FAULT_BEFORE(no_documents, embedding_backward, llmc_embedding, op.positions.document_starts = NULL)
FAULT_BEFORE(epsilon_off, norm_forward, llmc_norm, op.epsilon *= 1.001f)
FAULT_BEFORE(overwrites, norm_backward, llmc_norm, op.accumulate = false)
FAULT_AFTER(last_row_off, linear_backward, llmc_linear_backward,
            if (op.dweight)
                scale(op.dweight + (op.outputs - 1) * op.inputs, LLMC_F32, op.inputs, 1.0001f))
FAULT_AFTER(other_recomputed_bits, linear_backward, llmc_linear_backward,
            scale(op.in, op.dtype, op.recompute_in, 1 + 0x1p-23f))
FAULT_BEFORE(adapter_scale_off, linear_backward, llmc_linear_backward, op.lora.scale *= 1.001f)
FAULT_BEFORE(one_weight_for_both, rope_backward, llmc_rope, op.k_weight = op.q_weight)
FAULT_BEFORE(softmax_scale_off, softmax_forward, llmc_softmax, op.scale *= 1.003f)
FAULT_BEFORE(softmax_unmasked, softmax_backward, llmc_softmax, op.mask = NULL)
FAULT_BEFORE(attention_scale_off, attention_forward, llmc_attention, op.scale *= 1.005f)
FAULT_BEFORE(attention_unmasked, attention_backward, llmc_attention, op.key_mask = NULL)
FAULT_AFTER(last_key_off, attention_backward, llmc_attention,
            scale(llmc_element(op.dv.data, op.dtype, (op.key_length - 1) * op.dv.token_stride),
                  op.dtype, op.head_size, 1.05f))

static float calls;
FAULT_AFTER(writes_past_output, fill, llmc_fill, llmc_store(op.out, op.dtype, op.count, 0))
FAULT_AFTER(writes_before_output, fill, llmc_fill, llmc_store(op.out, op.dtype, -1, 0))
FAULT_AFTER(writes_gap, copy_rows, llmc_copy_rows,
            if (op.to_pitch > op.row_bytes) memset((char *)op.to + op.row_bytes, 0, 1))
FAULT_AFTER(writes_input, rope_forward, llmc_rope, scale((void *)op.rotations, LLMC_F32, 1, -1))
FAULT_AFTER(writes_past_workspace, fill, llmc_fill,
            memset((char *)context->workspace + context->workspace_bytes, 0, 1))
FAULT_AFTER(reads_workspace, linear_forward, llmc_linear_forward,
            scale(op.out, op.dtype, 1,
                  1 + 0 * ((const float *)context->workspace)[context->workspace_bytes / 4 - 1]))
FAULT_AFTER(does_not_repeat, norm_backward, llmc_norm,
            if (op.dweight) scale(op.dweight, LLMC_F32, 1, 1 + fmodf(calls++, 2) * 0x1p-23f))

static llmc_status smoothing_off(const llmc_context *context, const llmc_stored_logits *logits,
                                 const llmc_loss *given, llmc_error *error) {
    llmc_loss loss = *given;
    loss.label_smoothing *= 1.001f;
    return sound->cross_entropy(context, logits, &loss, error);
}

static llmc_status dx_off(const llmc_context *context, const llmc_linear_logits *op,
                          const llmc_loss *loss, llmc_error *error) {
    LLMC_TRY(sound->linear_cross_entropy(context, op, loss, error));
    if (op->dx) scale(op->dx, op->dx_dtype, loss->rows * op->width, 1.005f);
    return LLMC_OK;
}

// As gradient filtering does: what is lost hardly shows in the norm of the whole.
static llmc_status drops_small_rows(const llmc_context *context, const llmc_linear_logits *op,
                                    const llmc_loss *loss, llmc_error *error) {
    LLMC_TRY(sound->linear_cross_entropy(context, op, loss, error));
    scale((float *)op->dweight + op->vocabulary / 2 * op->width, LLMC_F32, op->width, 0);
    return LLMC_OK;
}

static llmc_status device_fails(const llmc_context *context, const llmc_fill *op,
                                llmc_error *error) {
    (void)context, (void)op;
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "planted");
}

static op_results run_with(llmc_device *device, const llmc_backend *backend, op_list list,
                           const char *filter) {
    op_options options = {list, &filter, filter != NULL, .silent = true};
    op_results results;
    device->backend = backend;
    op_run_cases(device, &options, &results);
    device->backend = sound;
    return results;
}

// The cases that the filter chooses must pass without the fault, and not with it.
static int plant(llmc_device *device, const llmc_backend *faulty, const char *name, op_list list,
                 const char *filter) {
    op_results without = run_with(device, sound, list, filter);
    op_results with = run_with(device, faulty, list, filter);
    op_text test = {{0}};
    op_append(&test, "catches_%s", name);
    return report_test(test.text, !without.failures && with.failures && !with.device_failed);
}

#define PLANT(slot, fault, list, filter)                                                           \
    (faulty = *sound, faulty.slot = (fault), plant(device, &faulty, #fault, list, filter))

static int plant_wrong_values(llmc_device *device) {
    llmc_backend faulty;
    int failed = PLANT(fill, one_ulp_off, OP_LIST_SMALL, "fill");
    failed += PLANT(convert, skips_last, OP_LIST_SMALL, "convert");
    failed += PLANT(copy_rows, ignores_pitch, OP_LIST_SMALL, "copy_rows");
    failed += PLANT(sum, float_total, OP_LIST_SMALL, "sum");
    failed += PLANT(adamw, decay_off, OP_LIST_SMALL, "adamw");
    failed += PLANT(embedding_backward, no_documents, OP_LIST_SMALL, "embedding");
    failed += PLANT(norm_forward, epsilon_off, OP_LIST_DEFAULT, "rms rows=19");
    failed += PLANT(norm_backward, overwrites, OP_LIST_SMALL, "norm");
    failed += PLANT(linear_backward, last_row_off, OP_LIST_SMALL, "linear");
    failed += PLANT(linear_backward, other_recomputed_bits, OP_LIST_SMALL, "linear");
    failed += PLANT(linear_backward, adapter_scale_off, OP_LIST_SMALL, "lora");
    failed += PLANT(rope_backward, one_weight_for_both, OP_LIST_SMALL, "rope");
    failed += PLANT(softmax_forward, softmax_scale_off, OP_LIST_SMALL, "softmax bf16 options");
    failed += PLANT(softmax_backward, softmax_unmasked, OP_LIST_SMALL, "softmax bf16 options");
    failed += PLANT(attention_forward, attention_scale_off, OP_LIST_SMALL, "bf16 basic B=1 T=133");
    failed += PLANT(attention_backward, attention_unmasked, OP_LIST_SMALL, "bf16 basic B=1 T=37");
    failed += PLANT(attention_backward, last_key_off, OP_LIST_SMALL, "bf16 basic B=1 T=133");
    failed += PLANT(cross_entropy, smoothing_off, OP_LIST_SMALL, "stored_loss bf16 every_option");
    failed += PLANT(linear_cross_entropy, dx_off, OP_LIST_SMALL, "bf16 fast N=130");
    return failed + PLANT(linear_cross_entropy, drops_small_rows, OP_LIST_DEFAULT,
                          "bf16 near_uniform N=5 V=128256 D=8 fused");
}

static int plant_misbehaviour(llmc_device *device) {
    llmc_backend faulty;
    int failed = PLANT(fill, writes_past_output, OP_LIST_SMALL, "fill");
    failed += PLANT(fill, writes_before_output, OP_LIST_SMALL, "fill");
    failed += PLANT(copy_rows, writes_gap, OP_LIST_SMALL, "copy_rows");
    failed += PLANT(rope_forward, writes_input, OP_LIST_SMALL, "rope");
    failed += PLANT(fill, writes_past_workspace, OP_LIST_SMALL, "fill");
    failed += PLANT(linear_forward, reads_workspace, OP_LIST_SMALL, "linear");
    failed += PLANT(norm_backward, does_not_repeat, OP_LIST_SMALL, "norm");

    faulty = *sound;
    faulty.fill = device_fails;
    op_results results = run_with(device, &faulty, OP_LIST_SMALL, NULL);
    bool stopped = results.device_failed && results.failures == 1 &&
                   strcmp(results.operations[results.operation_count - 1].name, "fill") == 0;
    return failed + report_test("stops_at_a_device_error", stopped);
}

int main(void) {
    llmc_device *device = NULL;
    llmc_error error;
    if (llmc_cpu_open(NULL, &device, &error) != LLMC_OK) return report_test(error.message, false);
    sound = device->backend;
    int failed = plant_wrong_values(device) + plant_misbehaviour(device);
    llmc_device_close(device);
    return failed != 0;
}
