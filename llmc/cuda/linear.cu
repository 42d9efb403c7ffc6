// Linear layers: one cuBLASLt matmul forward and two backward, with GELU, SwiGLU or GeGLU
// (Shazeer, 2020) in an elementwise pass. Hopper's kernels fuse that pass into the matmul's
// epilogue, and an adapter's term into the matmul itself.
#include "llmc/cuda/activation.cuh"
#include "llmc/cuda/column_sums.cuh"
#include "llmc/cuda/lora.cuh"
#include "llmc/cuda/matmul.cuh"
#include "llmc/cuda/rope.cuh"
#include "llmc/cuda/sm90/linear.cuh"

namespace llmc {
namespace {

// `width` is that of the activated rows. Either output may be null.
struct ActivationPass {
    int64_t rows, width;
    const void *preactivation;
    void *activated;
    // Comes in as the gradient of `activated`, in the first `width` columns of rows shaped like
    // the preactivation's, and leaves as the preactivation's gradient.
    void *gradient = nullptr;
};

template <typename T, int N>
__global__ void gelu_kernel(ActivationPass op) {
    int64_t at = thread_index() * N;
    if (at >= op.rows * op.width) return;
    T *gradient = static_cast<T *>(op.gradient) + at;
    auto x = load<N>(static_cast<const T *>(op.preactivation) + at);
    auto d = op.gradient ? load<N>(gradient) : Vector<T, N>{};
#pragma unroll
    for (int i = 0; i < N; i++) {
        Activated y = gelu<T>(x[i]);
        x.set(i, y.value);
        d.set(i, d[i] * y.slope);
    }
    if (op.activated) store(static_cast<T *>(op.activated) + at, x);
    if (op.gradient) store(gradient, d);
}

template <llmc_activation ACTIVATION, typename T, int N>
__global__ void glu_kernel(ActivationPass op) {
    int64_t at = thread_index() * N;
    if (at >= op.rows * op.width) return;
    int64_t gate_at = at + at / op.width * op.width;
    const T *preactivation = static_cast<const T *>(op.preactivation) + gate_at;
    T *gradient = static_cast<T *>(op.gradient) + gate_at;
    auto gate = load<N>(preactivation), value = load<N>(preactivation + op.width);
    auto d = op.gradient ? load<N>(gradient) : Vector<T, N>{};
    Vector<T, N> activated;
#pragma unroll
    for (int i = 0; i < N; i++) {
        Activated y = nonlinearity<ACTIVATION, T>(gate[i]);
        activated.set(i, y.value * value[i]);
        gate.set(i, d[i] * value[i] * y.slope);
        value.set(i, d[i] * y.value);
    }
    if (op.activated) store(static_cast<T *>(op.activated) + at, activated);
    if (op.gradient) {
        store(gradient, gate);
        store(gradient + op.width, value);
    }
}

llmc_status activate(const llmc_context *context, llmc_dtype dtype, llmc_activation activation,
                     const ActivationPass &op, llmc_error *error) {
    if (activation == LLMC_ACTIVATION_NONE) return LLMC_OK;
    return with_model_dtype(dtype, [&](auto zero) {
        using T = decltype(zero);
        return with_vector_width(
            op.width,
            [&](auto n) {
                auto kernel = activation == LLMC_ACTIVATION_GELU ? gelu_kernel<T, n()>
                              : activation == LLMC_ACTIVATION_SWIGLU
                                  ? glu_kernel<LLMC_ACTIVATION_SWIGLU, T, n()>
                                  : glu_kernel<LLMC_ACTIVATION_GEGLU, T, n()>;
                return launch(context, error, "activation", kernel,
                              thread_each(op.rows * op.width / n()), op);
            },
            op.preactivation, op.activated, op.gradient);
    });
}

int64_t halves_of(llmc_activation activation) { return llmc_is_gated(activation) ? 2 : 1; }

// din (rows, inputs) = dout (rows, outputs) @ weight (outputs, inputs), times the activation's
// slope; and dbias.
llmc_status input_gradient(const llmc_context *context, const llmc_linear_backward *op,
                           llmc_error *error) {
    Matmul din = {.dtype = op->dtype,
                  .m = op->rows,
                  .n = op->inputs,
                  .k = op->outputs,
                  .a = {.data = op->dout, .stride = op->outputs},
                  .b = {.data = op->weight, .stride = op->inputs},
                  .out = op->din,
                  .out_stride = op->inputs * halves_of(op->activation),
                  .out_dtype = op->dtype};
    LLMC_TRY(matmul(context, din, error));
    LLMC_TRY(lora::add_to_input_gradient(context, op, din.out_stride, error));
    ActivationPass pass = {.rows = op->rows,
                           .width = op->inputs,
                           .preactivation = op->preactivation,
                           .activated = op->recompute_in ? op->in : nullptr,
                           .gradient = op->din};
    LLMC_TRY(activate(context, op->dtype, op->activation, pass, error));
    ColumnSums dbias = {op->dtype,   op->dout,  op->rows,      op->outputs,
                        op->outputs, op->dbias, op->accumulate};
    return op->dbias ? column_sums(context, dbias, error) : LLMC_OK;
}

// dweight (outputs, inputs) = dout^T (outputs, rows) @ in (rows, inputs), in fp32
llmc_status weight_gradient(const llmc_context *context, const llmc_linear_backward *op,
                            llmc_error *error) {
    LLMC_TRY(lora::input_side_gradient(context, op, error));
    if (!op->dweight) return LLMC_OK;
    Matmul dweight = {.dtype = op->dtype,
                      .m = op->outputs,
                      .n = op->inputs,
                      .k = op->rows,
                      .a = {.data = op->dout, .stride = op->outputs, .transposed = true},
                      .b = {.data = op->in, .stride = op->inputs},
                      .out = op->dweight,
                      .out_stride = op->inputs,
                      .out_dtype = LLMC_F32,
                      .accumulate = op->accumulate};
    return matmul(context, dweight, error);
}

} // namespace

// out (rows, outputs) = in (rows, inputs) @ weight^T (inputs, outputs) + bias
llmc_status linear_forward(const llmc_context *context, const llmc_linear_forward *op,
                           llmc_error *error) {
    Matmul out = {.dtype = op->dtype,
                  .m = op->rows,
                  .n = op->outputs,
                  .k = op->inputs,
                  .a = {.data = op->in, .stride = op->inputs},
                  .b = {.data = op->weight, .stride = op->inputs, .transposed = true},
                  .out = op->out,
                  .out_stride = op->outputs,
                  .out_dtype = op->out_is_f32 ? LLMC_F32 : op->dtype,
                  .bias = op->bias,
                  .addend = op->residual,
                  .beta = op->residual ? 1.0f : 0.0f};
    LLMC_TRY(lora::project_down(context, op, error));
    LLMC_TRY(matmul(context, out, error));
    LLMC_TRY(lora::add_to_output(context, op, error));
    if (op->rope) return rope_forward(context, op->rope, error);
    ActivationPass pass = {.rows = op->rows,
                           .width = op->outputs / halves_of(op->activation),
                           .preactivation = op->out,
                           .activated = op->activated};
    return activate(context, op->dtype, op->activation, pass, error);
}

llmc_status linear_backward(const llmc_context *context, const llmc_linear_backward *op,
                            llmc_error *error) {
    LLMC_TRY(lora::output_side_gradients(context, op, error));
    LLMC_TRY(input_gradient(context, op, error));
    return weight_gradient(context, op, error);
}

llmc_status hopper_linear_forward(const llmc_context *context, const llmc_linear_forward *op,
                                  llmc_error *error) {
    if (!sm90::linear_serves(context, op)) return linear_forward(context, op, error);
    LLMC_TRY(lora::project_down(context, op, error));
    if (!op->rope || suits_epilogue(op->rope)) return sm90::linear_forward(context, op, error);
    llmc_linear_forward product = *op;
    product.rope = nullptr;
    LLMC_TRY(sm90::linear_forward(context, &product, error));
    return rope_forward(context, op->rope, error);
}

llmc_status hopper_linear_backward(const llmc_context *context, const llmc_linear_backward *op,
                                   llmc_error *error) {
    if (!sm90::input_gradient_serves(context, op)) return linear_backward(context, op, error);
    LLMC_TRY(lora::output_side_gradients(context, op, error));
    LLMC_TRY(sm90::input_gradient(context, op, error));
    if (sm90::makes_weight_gradient(op)) return lora::input_side_gradient(context, op, error);
    return weight_gradient(context, op, error);
}

} // namespace llmc
