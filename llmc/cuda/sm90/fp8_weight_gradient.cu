// A linear layer's dweight in FP8.
#include "llmc/cuda/sm90/fp8_sums.cuh"

namespace llmc::sm90 {

llmc_status fp8_weight_gradient(const llmc_context *context, const Fp8Product &product,
                                Fp8Sums sums, llmc_error *error) {
    using namespace fp8_gemm;
    Inputs in = {};
    LLMC_TRY(map_bytes(context, &in.a, product.a, product.k, product.m, DEPTH, error));
    return product.a_is_gradient
               ? sum<Gradient::A, Transposing<false>>(context, product, in, sums, error)
               : sum<Gradient::B, Transposing<false>>(context, product, in, sums, error);
}

} // namespace llmc::sm90
