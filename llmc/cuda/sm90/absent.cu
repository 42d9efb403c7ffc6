// Stands in for this folder in a build for other cards. Such a build's devices never have
// hopper_kernels, so none of this is ever called.
#include "llmc/cuda/loss/head.cuh"
#include "llmc/cuda/sm90/attention.cuh"
#include "llmc/cuda/sm90/fp8.cuh"
#include "llmc/cuda/sm90/linear.cuh"
#include "llmc/cuda/sm90/newton_schulz.cuh"

namespace llmc::sm90 {

static llmc_status absent(llmc_error *error) {
    return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED, "this build has no kernels for Hopper");
}

bool attention_serves(const llmc_attention *, bool) { return false; }
bool linear_serves(const llmc_context *, const llmc_linear_forward *) { return false; }
bool makes_weight_gradient(const llmc_linear_backward *) { return false; }
bool input_gradient_serves(const llmc_context *, const llmc_linear_backward *) { return false; }

// clang-format off
#define ABSENT(name, ...) llmc_status name(__VA_ARGS__, llmc_error *error) { return absent(error); }
// clang-format on

ABSENT(attention_forward, const llmc_context *, const llmc_attention *)
ABSENT(attention_backward, const llmc_context *, const llmc_attention *, const llmc_rope *)
ABSENT(muon_product, const llmc_context *, const llmc_newton_schulz &, const llmc_muon_product &)
ABSENT(linear_forward, const llmc_context *, const llmc_linear_forward *)
ABSENT(input_gradient, const llmc_context *, const llmc_linear_backward *)
ABSENT(fp8_output, const llmc_context *, const Fp8Product &, void *, const void *)
ABSENT(fp8_activation, const llmc_context *, const Fp8Product &, const llmc_fp8_linear *,
       fp8::Notes)
ABSENT(fp8_activation_gradient, const llmc_context *, const Fp8Product &, const llmc_fp8_linear *,
       fp8::Notes, void *)
ABSENT(fp8_weight_gradient, const llmc_context *, const Fp8Product &, Fp8Sums)
ABSENT(fp8_head_exponents, const Head &, Chunk)
ABSENT(fp8_head_gradients, const Head &, Chunk, const Fp8HeadSpace &)
ABSENT(head_exponents, const Head &, Chunk, Columns)
ABSENT(head_gradients, const Head &, Chunk, Columns)

} // namespace llmc::sm90
