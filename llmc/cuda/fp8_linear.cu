// Linear layers in FP8. The tensor cores take FP8 only with both operands' inner dimension dense,
// so the backward pass casts the transposes of the weight, the input and dout.
#include "llmc/cuda/column_sums.cuh"
#include "llmc/cuda/fp8_cast.cuh"
#include "llmc/cuda/matmul.cuh"
#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

// A call's casts, with no destinations yet.
struct Operands {
    llmc_fp8_space space;
    Cast in, weight, dout;
    int64_t padded_rows;

    Operands(const llmc_context *context, const llmc_fp8_linear *op)
        : padded_rows(llmc_round_up(op->rows, 16)) {
        llmc_carver carver = {static_cast<char *>(context->workspace), 0};
        space = llmc_fp8_space_in(&carver, op);
        const CastSource ACTIVATED[] = {CastSource::PLAIN, CastSource::GELU, CastSource::SWIGLU};
        const CastSource CARRIED[] = {CastSource::PLAIN, CastSource::GELU_GRADIENT,
                                      CastSource::SWIGLU_GRADIENT};
        in = {
            ACTIVATED[op->before], false,  op->rows, op->inputs, op->in, nullptr, nullptr, nullptr,
            space.scales,          nullptr};
        weight = {CastSource::PLAIN, false,   op->outputs, op->inputs,       op->weight,
                  nullptr,           nullptr, nullptr,     space.scales + 4, nullptr};
        dout = {
            CARRIED[op->after], true,    op->rows, op->outputs,      op->after ? op->out : op->dout,
            op->dout,           nullptr, nullptr,  space.scales + 8, nullptr};
        if (op->kept)
            in.unscale = reinterpret_cast<float *>(static_cast<uint8_t *>(op->kept) +
                                                   op->inputs * padded_rows);
    }
};

// out[m, n] (+)= a[m, k] * b[n, k]^T
Matmul product_of(int64_t m, int64_t n, int64_t k, const Cast &of_a, const void *a,
                  const Cast &of_b, const void *b, void *out) {
    Matmul op = {LLMC_BF16, m, n, k, {a, k}, {b, k, true}, out, n, LLMC_BF16};
    op.fp8 = {of_a.unscale, of_b.unscale, of_a.is_gradient};
    return op;
}

} // namespace

llmc_status fp8_forward(const llmc_context *context, const llmc_fp8_linear *op, llmc_error *error) {
    if (context->device->info.compute_capability == 89 && cublasLtGetVersion() < 120103) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "FP8 on this GPU needs cuBLASLt 12.1.3 (CUDA 12.1 Update 1) or later");
    }
    Operands of(context, op);
    of.in.out = of.space.in;
    of.in.transposed = static_cast<uint8_t *>(op->kept);
    of.weight.out = of.space.weight;
    LLMC_TRY(cast_to_fp8(context, {of.weight, of.in}, of.space.peaks, error));
    Matmul product = product_of(op->rows, op->outputs, op->inputs, of.in, of.in.out, of.weight,
                                of.weight.out, op->out);
    product.bias = op->bias;
    return matmul(context, product, error);
}

llmc_status fp8_backward(const llmc_context *context, const llmc_fp8_linear *op,
                         llmc_error *error) {
    LLMC_REQUIRE(!op->before || !op->after, error,
                 "an FP8 linear layer takes one activation at most");
    Operands of(context, op);
    if (!op->kept) of.in.transposed = of.space.in;
    of.weight.transposed = of.space.weight;
    of.dout.out = of.space.dout;
    of.dout.transposed = of.space.dout_transposed;
    if (op->dbias) of.dout.column_sums = of.space.bias_sums;
    LLMC_TRY(cast_to_fp8(context, {of.dout, of.in, of.weight}, of.space.peaks, error));
    if (op->dbias) {
        LLMC_TRY(short_column_sums(context,
                                   {LLMC_F32, of.space.bias_sums,
                                    llmc_ceil_div(op->rows, LLMC_CAST_TILE), op->outputs,
                                    op->outputs, op->dbias, op->accumulate},
                                   error));
    }

    Matmul dweight =
        product_of(op->outputs, op->inputs, of.padded_rows, of.dout, of.dout.transposed, of.in,
                   op->kept ? op->kept : of.space.in, op->dweight);
    dweight.out_dtype = LLMC_F32;
    dweight.accumulate = op->accumulate;
    LLMC_TRY(matmul(context, dweight, error));
    return matmul(context,
                  product_of(op->rows, op->inputs, op->outputs, of.dout, of.dout.out, of.weight,
                             of.weight.transposed, op->din),
                  error);
}

} // namespace llmc
