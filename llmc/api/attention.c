// The entry points of causal attention.
#include <inttypes.h>

#include "llmc/api/checks.h"

typedef enum attention_call { SIZING, FORWARD, BACKWARD } attention_call;

typedef struct head_tensor {
    const char *name;
    llmc_heads *view;
    bool of_keys;
    attention_call needed_from, written_by; // written by SIZING: an input, never written
} head_tensor;

static llmc_status complete_shape(llmc_attention *op, llmc_error *error) {
    if (op->key_length == 0) op->key_length = op->query_length;
    if (op->kv_heads == 0) op->kv_heads = op->heads;
    LLMC_TRY(llmc_check_dtype(op->dtype, "attention->dtype", error));
    LLMC_TRY(llmc_check_count(op->batch, 0, "attention->batch", error));
    LLMC_TRY(llmc_check_count(op->query_length, 0, "attention->query_length", error));
    LLMC_TRY(llmc_check_count(op->key_length, op->query_length, "attention->key_length", error));
    LLMC_TRY(llmc_check_count(op->heads, 0, "attention->heads", error));
    LLMC_TRY(llmc_check_count(op->kv_heads, 0, "attention->kv_heads", error));
    LLMC_TRY(llmc_check_count(op->head_size, 1, "attention->head_size", error));
    LLMC_REQUIRE(op->window >= 0, error,
                 "attention->window is %" PRId64 ": it must not be negative", op->window);
    LLMC_REQUIRE(op->heads == 0 || op->heads % op->kv_heads == 0, error,
                 "attention->heads (%" PRId64 ") must be a multiple of kv_heads (%" PRId64 ")",
                 op->heads, op->kv_heads);
    int64_t max_heads = llmc_max(op->heads, op->kv_heads);
    const int64_t shape[] = {op->batch, op->key_length, max_heads, op->head_size};
    LLMC_TRY(llmc_check_volume(shape, LLMC_COUNT(shape),
                               "attention->batch * key_length * heads * head_size", error));
    LLMC_TRY(llmc_check_amount(op->scale, "attention->scale", error));
    if (op->scale == 0) op->scale = (float)(1 / sqrt((double)op->head_size));
    return LLMC_OK;
}

static bool is_empty(const llmc_attention *op) {
    return op->batch == 0 || op->query_length == 0 || op->heads == 0;
}

static llmc_status complete_tensor(const llmc_attention *op, const head_tensor *tensor,
                                   attention_call call, llmc_error *error) {
    llmc_heads *view = tensor->view;
    int64_t length = tensor->of_keys ? op->key_length : op->query_length;
    int64_t heads = tensor->of_keys ? op->kv_heads : op->heads;
    if (!view->batch_stride && !view->token_stride && !view->head_stride) {
        view->head_stride = op->head_size;
        view->token_stride = heads * view->head_stride;
        view->batch_stride = length * view->token_stride;
    }
    const llmc_axis axes[] = {
        {op->batch, view->batch_stride}, {length, view->token_stride}, {heads, view->head_stride}};
    LLMC_TRY(llmc_check_axes(axes, LLMC_COUNT(axes), tensor->name, error));
    if (call < tensor->needed_from) return LLMC_OK;
    for (size_t i = 0; call == tensor->written_by && i < LLMC_COUNT(axes); i++) {
        LLMC_REQUIRE(axes[i].length == 1 || axes[i].stride >= op->head_size, error,
                     "%s is written, but its stride of %" PRId64 " is below head_size",
                     tensor->name, axes[i].stride);
    }
    llmc_pointer data = {tensor->name, view->data, llmc_dtype_bytes(op->dtype), true};
    return llmc_check_pointers(&data, 1, error);
}

static llmc_status import_attention(llmc_attention *op, const llmc_attention *attention,
                                    attention_call call, llmc_error *error) {
    LLMC_REQUIRE(attention, error, "attention is NULL");
    LLMC_TRY(LLMC_IMPORT(op, attention, error));
    LLMC_TRY(complete_shape(op, error));
    if (is_empty(op)) return LLMC_OK;
    const head_tensor tensors[] = {
        {"attention->q", &op->q, false, FORWARD, SIZING},
        {"attention->k", &op->k, true, FORWARD, SIZING},
        {"attention->v", &op->v, true, FORWARD, SIZING},
        {"attention->out", &op->out, false, FORWARD, FORWARD},
        {"attention->dout", &op->dout, false, BACKWARD, SIZING},
        {"attention->dq", &op->dq, false, BACKWARD, BACKWARD},
        {"attention->dk", &op->dk, true, BACKWARD, BACKWARD},
        {"attention->dv", &op->dv, true, BACKWARD, BACKWARD},
    };
    for (size_t i = 0; i < LLMC_COUNT(tensors); i++) {
        LLMC_TRY(complete_tensor(op, &tensors[i], call, error));
    }
    return LLMC_OK;
}

static llmc_status zero_keys(const llmc_context *context, const llmc_attention *op,
                             const llmc_heads *view, llmc_error *error) {
    llmc_axis axes[] = {{op->batch, view->batch_stride},
                        {op->key_length, view->token_stride},
                        {op->kv_heads, view->head_stride}};
    int64_t run = op->head_size; // the dense axes are filled at once
    for (int i = 2; i >= 0 && axes[i].stride == run; i--) run *= axes[i].length, axes[i].length = 1;
    size_t run_bytes = (size_t)run * llmc_dtype_bytes(op->dtype);
    for (int64_t index = 0; index < axes[0].length * axes[1].length * axes[2].length; index++) {
        int64_t offset = index / axes[2].length / axes[1].length * axes[0].stride +
                         index / axes[2].length % axes[1].length * axes[1].stride +
                         index % axes[2].length * axes[2].stride;
        void *to = llmc_element(view->data, op->dtype, offset);
        LLMC_TRY(context->device->backend->set_bytes(context, to, 0, run_bytes, error));
    }
    return LLMC_OK;
}

// With no queries, keys and values have gradients of 0. An empty call needs no pointer.
static llmc_status backward_when_empty(const llmc_context *context, llmc_attention *op,
                                       llmc_error *error) {
    if (op->batch == 0 || op->key_length == 0 || op->kv_heads == 0) return LLMC_OK;
    const head_tensor tensors[] = {{"attention->dk", &op->dk, true, BACKWARD, BACKWARD},
                                   {"attention->dv", &op->dv, true, BACKWARD, BACKWARD}};
    for (size_t i = 0; i < LLMC_COUNT(tensors); i++) {
        if (!tensors[i].view->data) continue;
        LLMC_TRY(complete_tensor(op, &tensors[i], BACKWARD, error));
        LLMC_TRY(zero_keys(context, op, tensors[i].view, error));
    }
    return LLMC_OK;
}

static size_t workspace_bytes(const llmc_device *device, const llmc_attention *op) {
    return llmc_sizing_for(&device->info)->attention(&device->info, op);
}

static llmc_status run_attention(const llmc_context *context, const llmc_attention *attention,
                                 attention_call call, llmc_error *error) {
    llmc_context where;
    llmc_attention op;
    LLMC_TRY(llmc_import_context(&where, context, error));
    LLMC_TRY(import_attention(&op, attention, call, error));
    if (is_empty(&op)) return call == BACKWARD ? backward_when_empty(&where, &op, error) : LLMC_OK;
    const llmc_pointer pointers[] = {
        {"attention->log_sum_exp", op.log_sum_exp, sizeof(float), call == BACKWARD},
        {"attention->document_starts", op.document_starts, sizeof(int32_t), false},
    };
    LLMC_TRY(llmc_check_pointers(pointers, LLMC_COUNT(pointers), error));
    LLMC_TRY(llmc_check_workspace(&where, workspace_bytes(where.device, &op), error));
    if (call == FORWARD) return where.device->backend->attention_forward(&where, &op, error);
    return where.device->backend->attention_backward(&where, &op, error);
}

llmc_status llmc_attention_workspace(llmc_device *device, const llmc_attention *attention,
                                     size_t *bytes, llmc_error *error) {
    llmc_attention op;
    LLMC_TRY(llmc_check_sizing_call(device, bytes, error));
    LLMC_TRY(import_attention(&op, attention, SIZING, error));
    if (!is_empty(&op)) *bytes = workspace_bytes(device, &op);
    return LLMC_OK;
}

llmc_status llmc_attention_forward(const llmc_context *context, const llmc_attention *attention,
                                   llmc_error *error) {
    return run_attention(context, attention, FORWARD, error);
}

llmc_status llmc_attention_backward(const llmc_context *context, const llmc_attention *attention,
                                    llmc_error *error) {
    return run_attention(context, attention, BACKWARD, error);
}
