#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "llmc/base/dtype.h"
#include "llmc/cli/profile/profile.h"
#include "llmc/newton_schulz.h"
#include "llmc/nf4.h"

static const char *const DIRECTIONS[] = {"forward", "backward"};
static const char *const ACTIVATIONS[] = {"", " + gelu", " + swiglu", " + geglu"};

static double bytes_of(llmc_dtype dtype, int64_t rows, int64_t width) {
    return (double)llmc_dtype_bytes(dtype) * (double)rows * (double)width;
}

// A gradient of weights is read too when it is added to.
static double gradient_bytes(int64_t rows, int64_t width, bool accumulate) {
    return (1 + accumulate) * bytes_of(LLMC_F32, rows, width);
}

static llmc_cost directed(const char *name, llmc_direction direction, double flops, double bytes) {
    llmc_cost cost = {.flops = flops, .bytes = bytes};
    snprintf(cost.name, sizeof cost.name, "%s %s", name, DIRECTIONS[direction]);
    return cost;
}

llmc_cost llmc_cost_of_sum(const llmc_sum *op) {
    llmc_cost cost = {.bytes = bytes_of(LLMC_F32, 1, op->count)};
    snprintf(cost.name, sizeof cost.name, "%s", op->squares ? "gradient norm" : "sum");
    return cost;
}

llmc_cost llmc_cost_of_convert(const llmc_convert *op) {
    return (llmc_cost){"convert", .bytes = bytes_of(op->from_dtype, 1, op->count) +
                                           bytes_of(op->to_dtype, 1, op->count)};
}

llmc_cost llmc_cost_of_dequantize(const llmc_nf4 *op) {
    return (llmc_cost){"dequantize", .bytes = (double)llmc_nf4_layout_of(op->count).bytes +
                                              bytes_of(op->dtype, 1, op->count)};
}

llmc_cost llmc_cost_of_adamw(const llmc_adamw *op) {
    double floats = bytes_of(LLMC_F32, 1, op->count), weights = bytes_of(op->dtype, 1, op->count);
    // The gradient is read; the moments, and the master or else the weights, are also written.
    return (llmc_cost){"adamw",
                       .bytes = 5 * floats + weights + (op->master ? 2 * floats : weights)};
}

// A symmetric product counts as one triangle.
llmc_cost llmc_cost_of_muon(const llmc_muon *op) {
    int64_t rows = op->count * op->rows;
    double floats = bytes_of(LLMC_F32, rows, op->columns);
    double weights = bytes_of(op->dtype, rows, op->columns);
    llmc_cost cost = {.bytes =
                          3 * floats + weights + (op->matrices[0].master ? 2 * floats : weights)};
    llmc_newton_schulz plan = llmc_plan_newton_schulz(op->dtype, 1, op->rows, op->columns, NULL);
    for (int i = 0; i < plan.product_count; i++) {
        const llmc_muon_product *product = &plan.products[i];
        cost.flops += (product->symmetric ? 1 : 2) * (double)(rows * op->rows) * (double)product->m;
    }
    snprintf(cost.name, sizeof cost.name, "muon %" PRId64 "x%" PRId64, op->rows, op->columns);
    return cost;
}

llmc_cost llmc_cost_of_embedding(const llmc_embedding *op, llmc_direction direction) {
    // Repeated tokens may stay in the cache, so only the activations count.
    return directed("embedding", direction, 0, bytes_of(op->dtype, op->rows, op->width));
}

llmc_cost llmc_cost_of_norm(const llmc_norm *op, llmc_direction direction) {
    double tensors = direction == LLMC_FORWARD ? (op->branch ? 4 : 2) : (op->dresidual ? 4 : 3);
    if (direction == LLMC_FORWARD && op->out_fp8.values) tensors -= 0.5;
    if (direction == LLMC_BACKWARD && op->dx_fp8.values) tensors += 0.5;
    return directed("norm", direction, 0, tensors * bytes_of(op->dtype, op->rows, op->width));
}

static int64_t preactivation_width(llmc_activation activation, int64_t width) {
    return llmc_is_gated(activation) ? 2 * width : width;
}

static int64_t activated_width(llmc_activation activation, int64_t width) {
    return llmc_is_gated(activation) ? width / 2 : width;
}

// One product in either direction, and one more for a weight's gradient.
static llmc_cost linear(const char *kind, int64_t rows, int64_t inputs, int64_t outputs,
                        llmc_activation activation, llmc_direction direction, bool dweight) {
    llmc_cost cost = {.flops = (dweight ? 4 : 2) * (double)rows * (double)inputs * (double)outputs};
    snprintf(cost.name, sizeof cost.name, "%s %" PRId64 "->%" PRId64 " %s%s", kind, inputs, outputs,
             DIRECTIONS[direction], ACTIVATIONS[activation]);
    return cost;
}

llmc_cost llmc_cost_of_linear_forward(const llmc_linear_forward *op) {
    llmc_cost cost =
        linear("linear", op->rows, op->inputs, op->outputs, op->activation, LLMC_FORWARD, false);
    int64_t activated = op->activation ? activated_width(op->activation, op->outputs) : 0;
    int64_t residual = op->residual ? op->outputs : 0;
    cost.bytes = bytes_of(op->dtype, op->rows, op->inputs + op->outputs + activated + residual) +
                 bytes_of(op->dtype, op->outputs, op->inputs);
    const char *fused = op->residual ? " + residual" : op->rope ? " + rope" : "";
    strncat(cost.name, fused, sizeof cost.name - strlen(cost.name) - 1);
    return cost;
}

llmc_cost llmc_cost_of_linear_backward(const llmc_linear_backward *op) {
    llmc_cost cost = linear("linear", op->rows, op->inputs, op->outputs, op->activation,
                            LLMC_BACKWARD, op->dweight);
    int64_t din = preactivation_width(op->activation, op->inputs);
    cost.bytes =
        bytes_of(op->dtype, op->rows, op->outputs + op->inputs + (op->activation ? 2 : 1) * din) +
        bytes_of(op->dtype, op->outputs, op->inputs);
    if (op->dweight) cost.bytes += gradient_bytes(op->outputs, op->inputs, op->accumulate);
    return cost;
}

llmc_cost llmc_cost_of_fp8_cast(const llmc_fp8_cast *op) {
    int64_t read = preactivation_width(op->activation, op->columns);
    return (llmc_cost){"fp8 cast", .bytes = (double)(op->rows * (2 * read + op->columns))};
}

llmc_cost llmc_cost_of_fp8_head(const llmc_linear_logits *logits, const llmc_loss *loss) {
    llmc_cost cost = llmc_cost_of_head(logits, loss);
    if (logits->dweight) cost.fp8_share = 2.0 / 3;
    return cost;
}

llmc_cost llmc_cost_of_fp8_linear(const llmc_fp8_linear *op, llmc_direction direction) {
    bool forward = direction == LLMC_FORWARD;
    llmc_activation folded = forward ? op->after : op->before;
    llmc_cost cost = linear("fp8 linear", op->rows, op->inputs, op->outputs, folded, direction,
                            !forward && op->dweight);
    int64_t row_bytes = op->inputs + (forward ? 2 : 1) * op->outputs;
    if (forward) {
        row_bytes += folded ? activated_width(folded, op->outputs) : 0;
    } else { // a preactivation in bf16 and its gradient in FP8, or else din
        row_bytes += folded ? 3 * preactivation_width(folded, op->inputs) : 2 * op->inputs;
    }
    cost.fp8_share = 1;
    cost.bytes = bytes_of(LLMC_BF16, op->outputs, op->inputs) + (double)(op->rows * row_bytes);
    if (!forward && op->dweight)
        cost.bytes += gradient_bytes(op->outputs, op->inputs, op->accumulate);
    return cost;
}

llmc_cost llmc_cost_of_rope(const llmc_rope *op, llmc_direction direction) {
    double q_and_k = bytes_of(op->dtype, op->rows, (op->heads + op->kv_heads) * op->head_size);
    return directed("rope", direction, 0, (op->q_weight ? 3 : 2) * q_and_k);
}

// Two products forward and five backward, which makes the scores again, on the causal triangle.
llmc_cost llmc_cost_of_attention(const llmc_attention *op, llmc_direction direction) {
    double queries = (double)op->query_length;
    double pairs = queries * ((double)op->key_length - (queries - 1) / 2);
    if (op->window > 0 && op->window < op->key_length) {
        double beyond = (double)(op->key_length - op->window), cut = fmin(queries, beyond);
        pairs -=
            cut * (beyond - (cut - 1) / 2); // the last queries lose beyond, beyond - 1, ... keys
    }
    double product = 2 * pairs * (double)(op->batch * op->heads * op->head_size);
    double tensors = 2 * bytes_of(op->dtype, op->batch * op->head_size,
                                  op->query_length * op->heads + op->key_length * op->kv_heads);
    return direction == LLMC_FORWARD ? directed("attention", direction, 2 * product, tensors)
                                     : directed("attention", direction, 5 * product, 2 * tensors);
}

llmc_cost llmc_cost_of_head(const llmc_linear_logits *logits, const llmc_loss *loss) {
    int64_t rows = logits->counted_rows_bound ? logits->counted_rows_bound : loss->rows;
    int products = 1 + (logits->dx != NULL) + (logits->dweight != NULL);
    llmc_cost cost = {
        .flops = 2.0 * products * (double)rows * (double)logits->vocabulary * (double)logits->width,
        .bytes = bytes_of(logits->dtype, (logits->dx ? 2 : 1) * rows + logits->vocabulary,
                          logits->width)};
    if (logits->dweight) {
        cost.bytes += gradient_bytes(logits->vocabulary, logits->width, logits->accumulate);
    }
    snprintf(cost.name, sizeof cost.name, "head %" PRId64 "->%" PRId64 " + loss", logits->width,
             logits->vocabulary);
    return cost;
}
