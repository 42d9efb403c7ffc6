// LoRA's thin products, through cuBLASLt. N is the rows, r the rank, and R all the parts' ranks.
#include "llmc/cuda/lora.cuh"

#include "llmc/base/dtype.h"
#include "llmc/cuda/matmul.cuh"
#include "llmc/cuda/operations.cuh"

namespace llmc::lora {
namespace {

// A thread writes eight elements.
__global__ void spread_kernel(llmc_lora lora, int64_t outputs, uint4 *to) {
    int per_part = int(lora.rank / 8), per_row = lora.parts * per_part;
    int64_t at = thread_index(), output = at / per_row;
    if (output >= outputs) return;
    int column = int(at % per_row);
    uint4 values = {};
#pragma unroll
    for (int i = 0; i < LLMC_MAX_LORA_PARTS; i++) {
        int64_t row = output - lora.part[i].first_output;
        if (i != column / per_part || row < 0 || row >= lora.part[i].outputs) continue;
        values = static_cast<const uint4 *>(lora.part[i].b)[row * per_part + column % per_part];
    }
    to[at] = values;
}

} // namespace

llmc_status project_down(const llmc_context *context, const llmc_linear_forward *op,
                         llmc_error *error) {
    int64_t R = llmc_lora_width(&op->lora);
    // (N, inputs) @ (inputs, R) -> (N, R)
    Matmul hidden = {.dtype = op->dtype,
                     .m = op->rows,
                     .n = R,
                     .k = op->inputs,
                     .a = {op->in, op->inputs},
                     .b = transposed({op->lora.a, op->inputs}),
                     .out = op->lora.hidden,
                     .out_stride = R,
                     .out_dtype = op->dtype,
                     .alpha = op->lora.scale};
    return matmul(context, hidden, error);
}

llmc_status add_to_output(const llmc_context *context, const llmc_linear_forward *op,
                          llmc_error *error) {
    const llmc_lora &lora = op->lora;
    llmc_dtype out_dtype = op->out_is_f32 ? LLMC_F32 : op->dtype;
    for (int i = 0; i < lora.parts; i++) {
        // (N, r) @ (r, the part's outputs)
        Matmul out = {
            .dtype = op->dtype,
            .m = op->rows,
            .n = lora.part[i].outputs,
            .k = lora.rank,
            .a = {llmc_element(lora.hidden, op->dtype, i * lora.rank), llmc_lora_width(&lora)},
            .b = transposed({lora.part[i].b, lora.rank}),
            .out = llmc_element(op->out, out_dtype, lora.part[i].first_output),
            .out_stride = op->outputs,
            .out_dtype = out_dtype,
            .accumulate = true};
        LLMC_TRY(matmul(context, out, error));
    }
    return LLMC_OK;
}

llmc_status output_side_gradients(const llmc_context *context, const llmc_linear_backward *op,
                                  llmc_error *error) {
    if (one_pass_serves(context, op)) return gradients_in_one_pass(context, op, error);
    const llmc_lora &lora = op->lora;
    int64_t R = llmc_lora_width(&lora);
    for (int i = 0; i < lora.parts; i++) {
        const llmc_lora_part &part = lora.part[i];
        Operand dout = {llmc_element(op->dout, op->dtype, part.first_output), op->outputs};
        // (N, the part's outputs) @ (outputs, r) -> (N, r)
        Matmul dhidden = {.dtype = op->dtype,
                          .m = op->rows,
                          .n = lora.rank,
                          .k = part.outputs,
                          .a = dout,
                          .b = {part.b, lora.rank},
                          .out = llmc_element(lora.dhidden, op->dtype, i * lora.rank),
                          .out_stride = R,
                          .out_dtype = op->dtype,
                          .alpha = lora.scale};
        LLMC_TRY(matmul(context, dhidden, error));
        // (the part's outputs, N) @ (N, r) -> (outputs, r)
        Matmul db = {.dtype = op->dtype,
                     .m = part.outputs,
                     .n = lora.rank,
                     .k = op->rows,
                     .a = transposed(dout),
                     .b = {llmc_element(lora.hidden, op->dtype, i * lora.rank), R},
                     .out = part.db,
                     .out_stride = lora.rank,
                     .out_dtype = LLMC_F32,
                     .accumulate = op->accumulate};
        LLMC_TRY(matmul(context, db, error));
    }
    return LLMC_OK;
}

llmc_status add_to_input_gradient(const llmc_context *context, const llmc_linear_backward *op,
                                  int64_t stride, llmc_error *error) {
    int64_t R = llmc_lora_width(&op->lora);
    // (N, R) @ (R, inputs) -> (N, inputs)
    Matmul din = {.dtype = op->dtype,
                  .m = op->rows,
                  .n = op->inputs,
                  .k = R,
                  .a = {op->lora.dhidden, R},
                  .b = {op->lora.a, op->inputs},
                  .out = op->din,
                  .out_stride = stride,
                  .out_dtype = op->dtype,
                  .accumulate = true};
    return matmul(context, din, error);
}

llmc_status input_side_gradient(const llmc_context *context, const llmc_linear_backward *op,
                                llmc_error *error) {
    int64_t R = llmc_lora_width(&op->lora);
    // (R, N) @ (N, inputs) -> (R, inputs)
    Matmul da = {.dtype = op->dtype,
                 .m = R,
                 .n = op->inputs,
                 .k = op->rows,
                 .a = transposed({op->lora.dhidden, R}),
                 .b = {op->in, op->inputs},
                 .out = op->lora.da,
                 .out_stride = op->inputs,
                 .out_dtype = LLMC_F32,
                 .accumulate = op->accumulate};
    return matmul(context, da, error);
}

llmc_status spread_b(const llmc_context *context, const llmc_linear_forward *op, void *to,
                     llmc_error *error) {
    return launch(context, error, "LoRA", spread_kernel,
                  thread_each(op->outputs * llmc_lora_width(&op->lora) / 8), op->lora, op->outputs,
                  static_cast<uint4 *>(to));
}

} // namespace llmc::lora
