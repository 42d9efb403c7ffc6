// Linear layers, their adapters, and the activations that follow them.
#include "llmc/cpu/gemm.h"

// Up to this many rows, as in decoding, reading the weights once beats packing them.
enum { FEW_ROWS = 4 };

// `width` is that of `out`.
static void activate(const llmc_cpu_kernels *kernels, llmc_activation activation, int64_t rows,
                     int64_t width, const float *in, float *out) {
    if (activation == LLMC_ACTIVATION_NONE) return;
#pragma omp parallel for if (rows * width > LLMC_PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < rows; row++) {
        if (activation == LLMC_ACTIVATION_GELU) {
            kernels->gelu(in + row * width, out + row * width, width);
        } else {
            kernels->glu(in + row * 2 * width, out + row * width, width,
                         activation == LLMC_ACTIVATION_GEGLU);
        }
    }
}

// ---- LoRA. N is the rows, r the rank, and R all the parts' ranks.

static llmc_matrix columns_from(const void *matrix, int64_t first, int64_t stride) {
    return llmc_rows_of((const float *)matrix + first, LLMC_F32, stride);
}

static void multiply(const llmc_cpu_kernels *kernels, llmc_gemm gemm) {
    llmc_gemm_parallel(kernels, &gemm);
}

static void scale(float *values, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i++) values[i] *= factor;
}

static void lora_forward(const llmc_cpu_kernels *kernels, const llmc_linear_forward *op) {
    const llmc_lora *lora = &op->lora;
    int64_t N = op->rows, r = lora->rank, R = llmc_lora_width(lora);
    llmc_matrix in = columns_from(op->in, 0, op->inputs), a = columns_from(lora->a, 0, op->inputs);
    // (N, inputs) @ (inputs, R) -> (N, R)
    multiply(kernels, (llmc_gemm){N, R, op->inputs, in, llmc_transposed(a), .c = lora->hidden,
                                  .c_stride = R});
    scale(lora->hidden, N * R, lora->scale);
    for (int i = 0; i < lora->parts; i++) {
        const llmc_lora_part *part = &lora->part[i];
        llmc_matrix hidden = columns_from(lora->hidden, i * r, R), b = columns_from(part->b, 0, r);
        // (N, r) @ (r, the part's outputs)
        multiply(kernels, (llmc_gemm){N, part->outputs, r, hidden, llmc_transposed(b),
                                      .c = (float *)op->out + part->first_output,
                                      .c_stride = op->outputs, .accumulate = true});
    }
}

static void lora_backward(const llmc_cpu_kernels *kernels, const llmc_linear_backward *op,
                          int64_t din_stride) {
    const llmc_lora *lora = &op->lora;
    int64_t N = op->rows, r = lora->rank, R = llmc_lora_width(lora);
    for (int i = 0; i < lora->parts; i++) {
        const llmc_lora_part *part = &lora->part[i];
        llmc_matrix dout = columns_from(op->dout, part->first_output, op->outputs);
        llmc_matrix hidden = columns_from(lora->hidden, i * r, R), b = columns_from(part->b, 0, r);
        // (N, the part's outputs) @ (outputs, r) -> (N, r)
        multiply(kernels, (llmc_gemm){N, r, part->outputs, dout, b,
                                      .c = (float *)lora->dhidden + i * r, .c_stride = R});
        // (the part's outputs, N) @ (N, r) -> (outputs, r)
        multiply(kernels, (llmc_gemm){part->outputs, r, N, llmc_transposed(dout), hidden,
                                      .c = part->db, .c_stride = r, .accumulate = op->accumulate});
    }
    scale(lora->dhidden, N * R, lora->scale);
    llmc_matrix dhidden = columns_from(lora->dhidden, 0, R);
    llmc_matrix in = columns_from(op->in, 0, op->inputs), a = columns_from(lora->a, 0, op->inputs);
    // (R, N) @ (N, inputs) -> (R, inputs)
    multiply(kernels, (llmc_gemm){R, op->inputs, N, llmc_transposed(dhidden), in, .c = lora->da,
                                  .c_stride = op->inputs, .accumulate = op->accumulate});
    // (N, R) @ (R, inputs) -> (N, inputs)
    multiply(kernels, (llmc_gemm){N, op->inputs, R, dhidden, a, .c = op->din,
                                  .c_stride = din_stride, .accumulate = true});
}

// ---- The layer

static void add(float *values, const float *terms, int64_t count) {
#pragma omp parallel for if (count > LLMC_PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < count; i++) values[i] += terms[i];
}

static void multiply_few_rows(const llmc_cpu_kernels *kernels, const llmc_linear_forward *op) {
    const float *in = op->in, *weight = op->weight, *bias = op->bias;
    float *out = op->out;
#pragma omp parallel for if (op->outputs * op->inputs > 4 * LLMC_PARALLEL_ELEMENTS)
    for (int64_t output = 0; output < op->outputs; output++) {
        for (int64_t row = 0; row < op->rows; row++) {
            float sum =
                kernels->dot(in + row * op->inputs, weight + output * op->inputs, op->inputs);
            out[row * op->outputs + output] = bias ? sum + bias[output] : sum;
        }
    }
}

llmc_status llmc_cpu_linear_forward(const llmc_context *context, const llmc_linear_forward *op,
                                    llmc_error *error) {
    LLMC_TRY(llmc_require_f32(op->dtype, error));
    const llmc_cpu_kernels *kernels = llmc_kernels_of(context);
    if (op->rows <= FEW_ROWS) {
        multiply_few_rows(kernels, op);
    } else {
        llmc_gemm out = {.rows = op->rows,
                         .columns = op->outputs,
                         .depth = op->inputs,
                         .a = llmc_rows_of(op->in, LLMC_F32, op->inputs),
                         .b = llmc_transposed(llmc_rows_of(op->weight, LLMC_F32, op->inputs)),
                         .c = op->out,
                         .c_stride = op->outputs,
                         .bias = op->bias};
        llmc_gemm_parallel(kernels, &out);
    }
    if (op->lora.parts) lora_forward(kernels, op);
    int64_t width = llmc_is_gated(op->activation) ? op->outputs / 2 : op->outputs;
    activate(kernels, op->activation, op->rows, width, op->out, op->activated);
    if (op->residual) add(op->out, op->residual, op->rows * op->outputs);
    return op->rope ? llmc_cpu_rope_forward(context, op->rope, error) : LLMC_OK;
}

static void input_gradient(const llmc_cpu_kernels *kernels, const llmc_linear_backward *op) {
    bool gated = llmc_is_gated(op->activation);
    llmc_gemm din = {.rows = op->rows,
                     .columns = op->inputs,
                     .depth = op->outputs,
                     .a = llmc_rows_of(op->dout, LLMC_F32, op->outputs),
                     .b = llmc_rows_of(op->weight, LLMC_F32, op->inputs),
                     .c = op->din,
                     .c_stride = gated ? 2 * op->inputs : op->inputs};
    llmc_gemm_parallel(kernels, &din);
    if (op->lora.parts) lora_backward(kernels, op, din.c_stride);
    if (op->activation == LLMC_ACTIVATION_NONE) return;
    const float *preactivation = op->preactivation;
#pragma omp parallel for if (op->rows * op->inputs > LLMC_PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < op->rows; row++) {
        const float *in = preactivation + row * din.c_stride;
        float *gradient = din.c + row * din.c_stride;
        if (gated) {
            kernels->glu_backward(in, gradient, op->inputs,
                                  op->activation == LLMC_ACTIVATION_GEGLU);
        } else {
            kernels->gelu_backward(in, gradient, op->inputs);
        }
    }
}

llmc_status llmc_cpu_linear_backward(const llmc_context *context, const llmc_linear_backward *op,
                                     llmc_error *error) {
    LLMC_TRY(llmc_require_f32(op->dtype, error));
    const llmc_cpu_kernels *kernels = llmc_kernels_of(context);
    if (op->recompute_in) {
        activate(kernels, op->activation, op->rows, op->inputs, op->preactivation, op->in);
    }
    if (op->dbias) {
        llmc_sum_columns(op->dout, op->rows, op->outputs, op->outputs, op->dbias, op->accumulate);
    }
    llmc_gemm dweight = {.rows = op->outputs,
                         .columns = op->inputs,
                         .depth = op->rows,
                         .a = llmc_transposed(llmc_rows_of(op->dout, LLMC_F32, op->outputs)),
                         .b = llmc_rows_of(op->in, LLMC_F32, op->inputs),
                         .c = op->dweight,
                         .c_stride = op->inputs,
                         .accumulate = op->accumulate};
    if (op->dweight) llmc_gemm_parallel(kernels, &dweight);
    input_gradient(kernels, op);
    return LLMC_OK;
}
