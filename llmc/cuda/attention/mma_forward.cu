// out = softmax(scale * q * k^T + mask) * v by mma.sync, as in FlashAttention-2 (Dao, 2023).
//
// Each warp owns some of a block's queries. For each tile of keys, which cp.async brings in ahead:
//     S = q * k^T;   P = exp(S - new row max);   out = out * rescale + P * v
// The scores never leave registers, and out is divided by the row's sum at the end.
#include <cfloat>

#include "llmc/cuda/attention/mma_launch.cuh"
#include "llmc/cuda/attention/portable.cuh"
#include "llmc/cuda/attention/query_tile.cuh"

namespace llmc::mma {
namespace {

template <typename T, typename Tiles>
using ForwardShape = QueryShape<Shape<T, Tiles>, 1>;

// A row's softmax so far, in base 2.
struct OnlineSoftmax {
    float row_max = -FLT_MAX; // finite, so that a row with no key yet makes no NaN
    float sum = 0;            // of this lane's columns
};

// Turns scores into exp2(score * scale_log2 - row_max), and moves `out` to the new row_max.
template <typename S>
__device__ inline void exponentiate(Scores<S> &scores, float scale_log2, OnlineSoftmax *softmax,
                                    HeadSums<S> &out) {
    float step_max[Scores<S>::ROWS] = {}, rescale[Scores<S>::ROWS];
    scores.each([&](float score, int r, int c) {
        step_max[r] = c == 0 ? score : fmaxf(step_max[r], score);
    });
    bool moved = false;
#pragma unroll
    for (int r = 0; r < Scores<S>::ROWS; r++) {
        float new_max = fmaxf(softmax[r].row_max, warp_max<4>(step_max[r]) * scale_log2);
        rescale[r] = fast_exp2(softmax[r].row_max - new_max);
        moved |= new_max > softmax[r].row_max;
        softmax[r] = {new_max, softmax[r].sum * rescale[r]};
    }
    scores.each([&](float &score, int r, int) {
        score = fast_exp2(fmaf(score, scale_log2, -softmax[r].row_max));
        softmax[r].sum += score;
    });
    // The row max soon settles. This branch, placed last, also keeps head size 128 from spilling.
    if (__any_sync(ALL_LANES, moved)) out.each([&](float &sum, int r, int) { sum *= rescale[r]; });
}

template <typename S>
__global__ void __launch_bounds__(S::THREADS, S::BLOCKS_PER_PROCESSOR)
    attention_forward_kernel(const __grid_constant__ llmc_attention attention,
                             llmc_tile_order order) {
    QueryTile<S> tile(attention, order);
    tile.copy_resident(0, attention.q);
    auto pipeline = tile.start_keys();
    pipeline.await_resident_rows();

    ResidentRows<S> q(tile.warp_tile(0));
    HeadSums<S> out;
    OnlineSoftmax softmax[HeadSums<S>::ROWS];
    tile.each_visible_step(pipeline, [&](uint32_t k, uint32_t v, const Mask<S> &mask) {
        Scores<S> scores = q.dot(k);
        mask.apply(scores);
        exponentiate<S>(scores, attention.scale * LOG2_E, softmax, out);
        add_product<S>(out, round_to_weights<S>(scores), v);
    });

    auto rows = tile.warp_rows(attention.out);
    float inverse[HeadSums<S>::ROWS];
#pragma unroll
    for (int r = 0; r < HeadSums<S>::ROWS; r++) {
        float sum = warp_sum<4>(softmax[r].sum);
        inverse[r] = sum > 0 ? __fdividef(1, sum) : 0;
        if (attention.log_sum_exp && out.column(0) == 0 && out.row(r) < rows.count) {
            tile.warp_statistics(attention.log_sum_exp)[out.row(r)] =
                fmaf(softmax[r].row_max, LN_2, __logf(sum));
        }
    }
    out.each([&](float &sum, int r, int) { sum *= inverse[r]; });
    write_sums<S>(rows, tile.head_size(), out, tile.warp_tile(0));
}

bool has_aligned_rows(const llmc_heads &heads) {
    return is_aligned(heads.data, 16) && heads.batch_stride % CHUNK == 0 &&
           heads.token_stride % CHUNK == 0 && heads.head_stride % CHUNK == 0;
}

} // namespace
} // namespace llmc::mma

namespace llmc {

bool mma_attention_serves(const llmc_attention *attention, bool backward) {
    using mma::has_aligned_rows;
    const llmc_attention &a = *attention;
    bool compiled =
        a.dtype != LLMC_F32 && a.head_size % CHUNK == 0 && a.head_size <= mma::MAX_HEAD_SIZE;
    // No tile has fewer than 16 rows, so this bounds the blocks and the steps of every kernel.
    bool countable = a.key_length <= LLMC_LONGEST_SEQUENCE &&
                     a.batch * a.heads * llmc_ceil_div(a.key_length, 16) <= INT32_MAX;
    bool aligned = has_aligned_rows(a.q) && has_aligned_rows(a.k) && has_aligned_rows(a.v) &&
                   has_aligned_rows(a.out);
    bool gradients_aligned = has_aligned_rows(a.dout) && has_aligned_rows(a.dq) &&
                             has_aligned_rows(a.dk) && has_aligned_rows(a.dv);
    return compiled && countable && aligned && (!backward || gradients_aligned);
}

llmc_status mma_attention_forward(const llmc_context *context, const llmc_attention *attention,
                                  llmc_error *error) {
    return mma::with_shape<mma::ForwardShape>(
        mma::ForwardTilings{}, context, attention, [&](auto shape) {
            using S = decltype(shape);
            return mma::launch_tiles<S>(context, error, "attention",
                                        mma::attention_forward_kernel<S>, attention,
                                        attention->heads, attention->query_length);
        });
}

llmc_status mma_attention_backward(const llmc_context *context, const llmc_attention *attention,
                                   llmc_error *error) {
    LLMC_TRY(mma::compute_dq(context, attention, error));
    return mma::compute_dkdv(context, attention, error);
}

} // namespace llmc
