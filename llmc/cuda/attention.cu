// Chooses the fastest attention kernels that serve a call.
#include "llmc/cuda/attention/portable.cuh"
#include "llmc/cuda/rope.cuh"
#include "llmc/cuda/sm90/attention.cuh"

namespace llmc {

llmc_status attention_forward(const llmc_context *context, const llmc_attention *attention,
                              llmc_error *error) {
    if (mma_attention_serves(attention, false))
        return mma_attention_forward(context, attention, error);
    return plain_attention_forward(context, attention, error);
}

llmc_status attention_backward(const llmc_context *context, const llmc_attention *attention,
                               llmc_error *error) {
    if (mma_attention_serves(attention, true))
        return mma_attention_backward(context, attention, error);
    return plain_attention_backward(context, attention, error);
}

llmc_status hopper_attention_forward(const llmc_context *context, const llmc_attention *attention,
                                     llmc_error *error) {
    if (sm90::attention_serves(attention, false))
        return sm90::attention_forward(context, attention, error);
    return attention_forward(context, attention, error);
}

llmc_status hopper_attention_backward(const llmc_context *context, const llmc_attention *attention,
                                      llmc_error *error) {
    if (sm90::attention_serves(attention, true))
        return sm90::attention_backward(context, attention, nullptr, error);
    return attention_backward(context, attention, error);
}

llmc_status hopper_attention_rope_backward(const llmc_context *context,
                                           const llmc_attention *attention, const llmc_rope *rope,
                                           llmc_error *error) {
    if (suits_epilogue(rope) && sm90::attention_serves(attention, true))
        return sm90::attention_backward(context, attention, rope, error);
    LLMC_TRY(hopper_attention_backward(context, attention, error));
    return rope_backward(context, rope, error);
}

} // namespace llmc
