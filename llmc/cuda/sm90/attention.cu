// Prepares the workspace for Hopper's attention kernels, and runs them.
#include "llmc/cuda/sm90/attention.cuh"

#include "llmc/cuda/attention/portable.cuh"
#include "llmc/cuda/attention/visibility.h"
#include "llmc/cuda/sizing.h"
#include "llmc/cuda/vector.cuh"

namespace llmc::sm90 {
namespace {

constexpr int KEYS = 128;

// A block for each 128 keys of a sequence. Word c of their mask is for the lanes with l % 4 == c:
// bit 2 * j + i stands for key 8 * j + 2 * c + i, as in an accumulator.
__global__ void masks_kernel(llmc_attention op, llmc_attention_space space, int blocks) {
    int batch = blockIdx.x / blocks, first = blockIdx.x % blocks * KEYS;
    llmc_sequence sequence = llmc_sequence_of(&op, batch);
    int lane = threadIdx.x % WARP, word = threadIdx.x / WARP;
    int key = first + lane / 2 * 8 + 2 * word + lane % 2;
    bool hidden = llmc_key_is_hidden(&sequence, key);
    uint32_t visible = __ballot_sync(ALL_LANES, !hidden);
    if (lane == 0) space.visible_keys[4 * int64_t(blockIdx.x) + word] = visible;
    if (key < sequence.keys) {
        space.query_ends[batch * op.key_length + key] =
            hidden ? 0 : llmc_queries_seeing(&sequence, key, 1).end;
    }
}

llmc_status prepare(const llmc_context *context, const llmc_attention *op, bool masks,
                    llmc_error *error) {
    llmc_carver carver = {static_cast<char *>(context->workspace), 0};
    llmc_attention_space space = llmc_attention_space_in(&carver, op);
    LLMC_TRY(check(cudaMemsetAsync(space.tiles_taken, 0, 2 * sizeof(uint32_t), stream_of(context)),
                   "attention", error));
    if (!masks) return LLMC_OK;
    int64_t blocks = llmc_ceil_div(op->key_length, KEYS);
    return launch(context, error, "attention's masks", masks_kernel,
                  {unsigned(op->batch * blocks), KEYS}, *op, space, int(blocks));
}

// The TMA does not broadcast.
bool has_strides(const llmc_heads &heads) {
    return heads.batch_stride > 0 && heads.token_stride > 0 && heads.head_stride > 0;
}

} // namespace

bool attention_serves(const llmc_attention *op, bool backward) {
    bool strided =
        has_strides(op->q) && has_strides(op->k) && has_strides(op->v) && has_strides(op->out);
    if (backward) {
        strided &= has_strides(op->dout) && has_strides(op->dq) && has_strides(op->dk) &&
                   has_strides(op->dv);
    }
    return (op->head_size == 64 || op->head_size == 128) && strided &&
           mma_attention_serves(op, backward);
}

llmc_status attention_forward(const llmc_context *context, const llmc_attention *op,
                              llmc_error *error) {
    LLMC_TRY(prepare(context, op, op->key_mask, error));
    return attention_out(context, op, error);
}

llmc_status attention_backward(const llmc_context *context, const llmc_attention *op,
                               llmc_error *error) {
    LLMC_TRY(prepare(context, op, op->key_mask || op->document_starts, error));
    LLMC_TRY(attention_dq(context, op, error));
    return attention_dkdv(context, op, error);
}

} // namespace llmc::sm90
