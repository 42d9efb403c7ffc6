// Linear layers whose matmuls are in FP8.
//
//     out = in * weight^T        din = dout * weight        dweight = dout^T * in
//
// The portable path gives them to cuBLASLt, with a pass for each activation and transpose. Hopper's
// has the activation in an epilogue, and transposes only the narrower of `in` and `dout`.
#include "llmc/cuda/column_sums.cuh"
#include "llmc/cuda/fp8/cast.cuh"
#include "llmc/cuda/matmul.cuh"
#include "llmc/cuda/operations.cuh"
#include "llmc/cuda/sizing.h"
#include "llmc/cuda/sm90/fp8.cuh"

namespace llmc {
namespace {

using sm90::Fp8Product;

llmc_status cast_and_sum(const llmc_context *context, fp8::Cast cast, llmc_cast_space space,
                         float *sums, bool accumulate, llmc_error *error) {
    if (sums) cast.column_sums = space.column_sums;
    LLMC_TRY(fp8::cast(context, cast, space.notes, error));
    if (!sums) return LLMC_OK;
    int64_t tiles = llmc_ceil_div(cast.rows, LLMC_CAST_TILE);
    return short_column_sums(
        context, {LLMC_F32, space.column_sums, tiles, cast.columns, cast.columns, sums, accumulate},
        error);
}

// What both paths do alike.
struct Layer {
    const llmc_context *context;
    const llmc_fp8_linear *op;
    llmc_fp8_space space;

    Layer(const llmc_context *own_context, const llmc_fp8_linear *own_op)
        : context(own_context), op(own_op) {
        llmc_carver carver = {static_cast<char *>(context->workspace), 0};
        space = llmc_fp8_space_in(&carver, &context->device->info, op);
    }

    Fp8Product forward() const {
        llmc_fp8_matrix weight = {space.weight, op->inputs, op->weight_unscale};
        return {op->rows, op->outputs, op->inputs, op->in, weight, false};
    }
    Fp8Product backward() const {
        llmc_fp8_matrix transposed = {op->kept_weight ? op->kept_weight : space.weight, op->outputs,
                                      op->weight_unscale};
        return {op->rows, op->inputs, op->outputs, op->dout, transposed, true};
    }

    llmc_status cast_weight(void *out, void *transposed, llmc_error *error) const {
        fp8::Cast cast = {false, op->outputs, op->inputs, op->weight};
        cast.out = {out, op->inputs, op->weight_unscale};
        cast.transposed = static_cast<uint8_t *>(transposed);
        return fp8::cast(context, cast, space.cast.notes, error);
    }

    fp8::Cast activation() const {
        int64_t width = op->outputs / (llmc_is_gated(op->after) ? 2 : 1);
        return {false, op->rows, width, op->out, op->activated, nullptr, op->after};
    }

    // From space.din.
    llmc_status cast_activation_gradient(llmc_error *error) const {
        int64_t width = op->inputs * (llmc_is_gated(op->before) ? 2 : 1);
        fp8::Cast cast = {true, op->rows, width, op->preactivation, op->dpreactivation};
        cast.activation = op->before;
        cast.d = space.din;
        return cast_and_sum(context, cast, space.cast, op->dpreactivation_sums, op->accumulate,
                            error);
    }

    fp8::Transposition transposing_in() const {
        return {op->in, int(op->rows), int(op->inputs), space.in_transposed};
    }
    fp8::Transposition transposing_dout() const {
        return {op->dout, int(op->rows), int(op->outputs), space.dout_transposed};
    }
};

llmc_fp8_matrix result_of(const fp8::Transposition &transposition) {
    return {transposition.to, fp8::transposed_stride(transposition.rows),
            transposition.from.unscale};
}

Matmul matmul_of(const Fp8Product &product, void *out) {
    Matmul op = {LLMC_BF16, product.m, product.n, product.k};
    op.a = {product.a.values, product.a.stride};
    op.b = {product.b.values, product.b.stride, true};
    op.out = out;
    op.out_stride = product.n;
    op.out_dtype = LLMC_BF16;
    op.fp8 = {product.a.unscale, product.b.unscale, product.a_is_gradient};
    return op;
}

llmc_status portable_weight_gradient(const Layer &layer, llmc_error *error) {
    const llmc_fp8_linear *op = layer.op;
    fp8::Transposition in = layer.transposing_in(), dout = layer.transposing_dout();
    LLMC_TRY(fp8::transpose(layer.context, in, error));
    LLMC_TRY(fp8::transpose(layer.context, dout, error));
    int64_t k = fp8::transposed_stride(op->rows);
    Matmul dweight =
        matmul_of({op->outputs, op->inputs, k, result_of(dout), result_of(in), true}, op->dweight);
    dweight.out_dtype = LLMC_F32;
    dweight.accumulate = op->accumulate;
    return matmul(layer.context, dweight, error);
}

llmc_status hopper_input_gradient(const Layer &layer, const Fp8Product &din, llmc_error *error) {
    const llmc_context *context = layer.context;
    const llmc_fp8_linear *op = layer.op;
    if (!op->before) return sm90::fp8_output(context, din, op->din, nullptr, error);
    if (!llmc_fp8_folds(&context->device->info, op->before, op->dpreactivation_sums)) {
        LLMC_TRY(sm90::fp8_output(context, din, layer.space.din, nullptr, error));
        return layer.cast_activation_gradient(error);
    }
    void *of_warps = op->dpreactivation_sums ? layer.space.din : nullptr;
    LLMC_TRY(sm90::fp8_activation_gradient(context, din, op, fp8::notes_in(layer.space.cast.notes),
                                           of_warps, error));
    if (!of_warps) return LLMC_OK;
    llmc_context matmul_space = *context;
    matmul_space.workspace_bytes = LLMC_MATMUL_WORKSPACE;
    int64_t warps = llmc_ceil_div(op->rows, LLMC_FP8_WARP_ROWS);
    return column_sums(&matmul_space,
                       {LLMC_F32, of_warps, warps, op->inputs, op->inputs, op->dpreactivation_sums,
                        op->accumulate},
                       error);
}

} // namespace

llmc_status fp8_cast(const llmc_context *context, const llmc_fp8_cast *op, llmc_error *error) {
    fp8::Cast cast = {op->is_gradient, op->rows, op->columns, op->x, op->out};
    cast.activation = op->activation;
    if (op->activation) return fp8::cast_again(context, cast, error);
    llmc_carver carver = {static_cast<char *>(context->workspace), 0};
    return cast_and_sum(context, cast, llmc_cast_space_in(&carver, op->rows, op->columns),
                        op->column_sums, op->accumulate, error);
}

llmc_status fp8_forward(const llmc_context *context, const llmc_fp8_linear *op, llmc_error *error) {
    if (context->device->info.compute_capability == 89 && cublasLtGetVersion() < 120103) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "FP8 on this GPU needs cuBLASLt 12.1.3 (CUDA 12.1 Update 1) or later");
    }
    Layer layer(context, op);
    LLMC_TRY(layer.cast_weight(layer.space.weight, op->kept_weight, error));
    Matmul out = matmul_of(layer.forward(), op->out);
    out.bias = op->bias;
    LLMC_TRY(matmul(context, out, error));
    if (!op->after) return LLMC_OK;
    return fp8::cast(context, layer.activation(), layer.space.cast.notes, error);
}

llmc_status fp8_backward(const llmc_context *context, const llmc_fp8_linear *op,
                         llmc_error *error) {
    Layer layer(context, op);
    if (op->dweight) LLMC_TRY(portable_weight_gradient(layer, error));
    if (!op->kept_weight) LLMC_TRY(layer.cast_weight(nullptr, layer.space.weight, error));
    void *din = op->before ? layer.space.din : op->din;
    LLMC_TRY(matmul(context, matmul_of(layer.backward(), din), error));
    return op->before ? layer.cast_activation_gradient(error) : LLMC_OK;
}

llmc_status hopper_fp8_forward(const llmc_context *context, const llmc_fp8_linear *op,
                               llmc_error *error) {
    if (!llmc_fp8_folds(&context->device->info, op->after, op->bias))
        return fp8_forward(context, op, error);
    Layer layer(context, op);
    LLMC_TRY(layer.cast_weight(layer.space.weight, op->kept_weight, error));
    if (!op->after) return sm90::fp8_output(context, layer.forward(), op->out, op->bias, error);
    fp8::Notes notes = fp8::notes_in(layer.space.cast.notes);
    LLMC_TRY(sm90::fp8_activation(context, layer.forward(), op, notes, error));
    return fp8::confirm(context, layer.activation(), notes, error);
}

llmc_status hopper_fp8_backward(const llmc_context *context, const llmc_fp8_linear *op,
                                llmc_error *error) {
    Layer layer(context, op);
    if (!op->kept_weight) LLMC_TRY(layer.cast_weight(nullptr, layer.space.weight, error));
    Fp8Product din = layer.backward();
    bool narrows = op->outputs <= op->inputs;
    if (op->dweight) din.beside = narrows ? layer.transposing_dout() : layer.transposing_in();
    LLMC_TRY(hopper_input_gradient(layer, din, error));
    if (!op->dweight) return LLMC_OK;

    llmc_fp8_matrix narrow = result_of(din.beside);
    Fp8Product dweight =
        narrows ? Fp8Product{op->inputs, op->outputs, op->rows, op->in, narrow, false}
                : Fp8Product{op->outputs, op->inputs, op->rows, op->dout, narrow, true};
    return sm90::fp8_weight_gradient(context, dweight, {op->dweight, op->inputs, op->accumulate},
                                     error);
}

} // namespace llmc
