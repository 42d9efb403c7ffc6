// Chooses among Hopper's attention kernels, and prepares their workspace: the masks in the form
// that the lanes need, and each query's terms for the backward pass.
#include "llmc/cuda/sm90/attention.cuh"

#include "llmc/cuda/attention/portable.cuh"
#include "llmc/cuda/attention/rows.cuh"
#include "llmc/cuda/sm90/attention_pipeline.cuh"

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

// A block for each 64 queries of a head, and four lanes for each query. Heads vary fastest, as they
// do in memory. With `turns`, it also resets the block's turn for the fused kernel.
template <typename T, int HEAD_DIM>
__global__ void __launch_bounds__(4 * GROUP_ROWS)
    row_terms_kernel(const __grid_constant__ llmc_attention op, float *row_terms, uint32_t *turns) {
    int queries = int(op.query_length), blocks = (queries + GROUP_ROWS - 1) / GROUP_ROWS;
    int heads = int(op.heads), head = blockIdx.x % heads;
    int block = blockIdx.x / heads % blocks, batch = blockIdx.x / heads / blocks;
    int row = threadIdx.x / 4, query = min(block * GROUP_ROWS + row, queries - 1);
    float log_sum_exp = op.log_sum_exp[statistics_offset(op, batch, head) + query];
    float delta =
        row_dot<HEAD_DIM>(Rows<T>(op.out, batch, head, queries)[query],
                          Rows<T>(op.dout, batch, head, queries)[query], int(op.head_size));
    int64_t index = (int64_t(batch) * heads + head) * blocks + block;
    if (turns && threadIdx.x == 0) turns[index] = 0;
    if (threadIdx.x % 4 != 0) return;
    row_terms[2 * index * GROUP_ROWS + row] = log2_sum_of(log_sum_exp);
    row_terms[(2 * index + 1) * GROUP_ROWS + row] = delta;
}

llmc_attention_space space_of(const llmc_context *context, const llmc_attention *op) {
    llmc_carver carver = {static_cast<char *>(context->workspace), 0};
    return llmc_attention_space_in(&carver, &context->device->info, op);
}

llmc_status make_row_terms(const llmc_context *context, const llmc_attention *op, bool fused,
                           llmc_error *error) {
    llmc_attention_space space = space_of(context, op);
    int64_t blocks = op->batch * op->heads * llmc_ceil_div(op->query_length, GROUP_ROWS);
    auto kernel_for = [&](auto zero) {
        using T = decltype(zero);
        return op->head_size <= 128 ? row_terms_kernel<T, 128> : row_terms_kernel<T, 256>;
    };
    auto kernel = op->dtype == LLMC_BF16 ? kernel_for(bf16{}) : kernel_for(f16{});
    return launch(context, error, "attention's row terms", kernel,
                  {unsigned(blocks), 4 * GROUP_ROWS}, *op, space.row_terms,
                  fused ? space.dq_turns : nullptr);
}

// The fused kernel cannot skip the tiles that a key mask hides. In a window, tiles reach a block of
// queries too far apart for its sums to stay in the L2 cache.
bool fusing_wins(const llmc_context *context, const llmc_attention *op) {
    return llmc_attention_may_fuse(&context->device->info, op) && !op->key_mask &&
           llmc_window_of(op) == op->key_length;
}

llmc_status make_masks(const llmc_context *context, const llmc_attention *op, llmc_error *error) {
    int64_t blocks = llmc_ceil_div(op->key_length, KEYS);
    return launch(context, error, "attention's masks", masks_kernel,
                  {unsigned(op->batch * blocks), KEYS}, *op, space_of(context, op), int(blocks));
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
    return strided && mma_attention_serves(op, backward);
}

llmc_status attention_forward(const llmc_context *context, const llmc_attention *op,
                              llmc_error *error) {
    if (op->key_mask) LLMC_TRY(make_masks(context, op, error));
    return attention_out(context, op, error);
}

llmc_status attention_backward(const llmc_context *context, const llmc_attention *op,
                               const llmc_rope *rope, llmc_error *error) {
    if (op->key_mask || op->document_starts) LLMC_TRY(make_masks(context, op, error));
    bool fused = fusing_wins(context, op);
    if (fused || op->head_size > 128) LLMC_TRY(make_row_terms(context, op, fused, error));
    if (fused) return attention_fused(context, op, rope, error);
    LLMC_TRY(attention_dq(context, op, rope, error));
    return attention_dkdv(context, op, rope, error);
}

} // namespace llmc::sm90
