// out = softmax(scale * q * k^T) * v on tensor cores, with a running maximum and sum for each row.
#include <cfloat>

#include "llmc/cuda/attention/mma_launch.cuh"
#include "llmc/cuda/attention/portable.cuh"
#include "llmc/cuda/attention/query_tile.cuh"

namespace llmc::mma {
namespace {

template <typename T, int HEAD_SIZE>
using ForwardShape = QueryShape<Shape<T, HEAD_SIZE, forward_tiling>, 1>;

// A row's softmax so far, in base 2.
struct Running {
    float maximum = -FLT_MAX; // finite, so that a row with no key yet makes no NaN
    float sum = 0;            // of this lane's columns
};

// Turns scores into exp2(score * scale2 - maximum), and moves `out` to the new maximum.
template <typename S>
__device__ inline void exponentiate(Scores<S> &scores, float scale2, Running *running,
                                    HeadSums<S> &out) {
    float largest[Scores<S>::ROWS] = {}, shrink[Scores<S>::ROWS];
    scores.each(
        [&](float score, int r, int c) { largest[r] = c == 0 ? score : fmaxf(largest[r], score); });
    bool moved = false;
#pragma unroll
    for (int r = 0; r < Scores<S>::ROWS; r++) {
        float maximum = fmaxf(running[r].maximum, warp_max<4>(largest[r]) * scale2);
        shrink[r] = fast_exp2(running[r].maximum - maximum);
        moved |= maximum > running[r].maximum;
        running[r] = {maximum, running[r].sum * shrink[r]};
    }
    scores.each([&](float &score, int r, int) {
        score = fast_exp2(fmaf(score, scale2, -running[r].maximum));
        running[r].sum += score;
    });
    // Maxima soon settle. This branch, placed last, also keeps head size 128 from spilling.
    if (__any_sync(ALL_LANES, moved)) out.each([&](float &sum, int r, int) { sum *= shrink[r]; });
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
    Running running[HeadSums<S>::ROWS];
    tile.each_visible_step(pipeline, [&](uint32_t k, uint32_t v, const Mask<S> &mask) {
        Scores<S> scores = q.dot(k);
        mask.apply(scores);
        exponentiate<S>(scores, attention.scale * LOG2_E, running, out);
        add_product<S>(out, round_to_weights<S>(scores), v);
    });

    auto rows = tile.warp_rows(attention.out);
    float inverse[HeadSums<S>::ROWS];
#pragma unroll
    for (int r = 0; r < HeadSums<S>::ROWS; r++) {
        float sum = warp_sum<4>(running[r].sum);
        inverse[r] = sum > 0 ? __fdividef(1, sum) : 0;
        if (attention.log_sum_exp && out.column(0) == 0 && out.row(r) < rows.count) {
            tile.warp_statistics(attention.log_sum_exp)[out.row(r)] =
                fmaf(running[r].maximum, LN_2, __logf(sum));
        }
    }
    out.each([&](float &sum, int r, int) { sum *= inverse[r]; });
    write_sums<S>(rows, out, tile.warp_tile(0));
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
    bool compiled = a.dtype != LLMC_F32 && (a.head_size == 64 || a.head_size == 80 ||
                                            a.head_size == 96 || a.head_size == 128);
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
    return mma::with_shape<mma::ForwardShape>(attention, [&](auto shape) {
        using S = decltype(shape);
        return mma::launch_tiles<S>(context, error, "attention", mma::attention_forward_kernel<S>,
                                    attention, attention->heads, attention->query_length);
    });
}

llmc_status mma_attention_backward(const llmc_context *context, const llmc_attention *attention,
                                   llmc_error *error) {
    LLMC_TRY(mma::compute_dq(context, attention, error));
    return mma::compute_dkdv(context, attention, error);
}

} // namespace llmc
