// dq = scale * dS * k by mma.sync, where dS = P * (dout * v^T - delta), delta = rowsum(dout * out).
//
// A block keeps its queries' dq in registers, and recomputes P from log_sum_exp for each tile of
// keys, as in FlashAttention-2 (Dao, 2023). No other block adds to it, so the sums have one order.
#include "llmc/cuda/attention/mma_launch.cuh"
#include "llmc/cuda/attention/query_tile.cuh"

namespace llmc::mma {
namespace {

template <typename T, typename Tiles>
using DqShape = QueryShape<Shape<T, Tiles>, 2>;

template <typename S>
struct RowStatistics {
    static constexpr int ROWS = Scores<S>::ROWS;
    float log2_sum[ROWS], delta[ROWS];

    __device__ RowStatistics(const llmc_attention &attention, const QueryTile<S> &tile,
                             float *deltas) {
        auto out = tile.warp_rows(attention.out), dout = tile.warp_rows(attention.dout);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            // Rows past the end repeat the last, so that no branch separates the loads.
            int row = min(Scores<S>::row(r), out.count - 1);
            float log_sum = tile.warp_statistics(attention.log_sum_exp)[row];
            log2_sum[r] = log_sum == -INFINITY ? 0 : log_sum * LOG2_E;
            delta[r] = row_dot<S::HEAD_DIM>(out[row], dout[row], tile.head_size());
        }
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            int row = Scores<S>::row(r);
            if (lane_index() % 4 == 0 && row < out.count) {
                tile.warp_statistics(deltas)[row] = delta[r];
            }
        }
    }
};

template <typename S>
__global__ void __launch_bounds__(S::THREADS, S::BLOCKS_PER_PROCESSOR)
    attention_dq_kernel(const __grid_constant__ llmc_attention attention, llmc_tile_order order,
                        float *deltas) {
    QueryTile<S> tile(attention, order);
    tile.copy_resident(0, attention.q);
    tile.copy_resident(1, attention.dout);
    auto pipeline = tile.start_keys();
    RowStatistics<S> statistics(attention, tile, deltas);
    pipeline.await_resident_rows();

    ResidentRows<S> q(tile.warp_tile(0)), dout(tile.warp_tile(1));
    HeadSums<S> dq;
    tile.each_visible_step(pipeline, [&](uint32_t k, uint32_t v, const Mask<S> &mask) {
        Scores<S> scores = q.dot(k);
        mask.apply(scores);
        Scores<S> dp = dout.dot(v);
        scores.each([&](float &score, int r, int c) {
            float p = fast_exp2(fmaf(score, attention.scale * LOG2_E, -statistics.log2_sum[r]));
            score = p * (dp.at(r, c) - statistics.delta[r]);
        });
        add_product<S>(dq, round_to_weights<S>(scores), k);
    });

    dq.each([&](float &sum, int, int) { sum *= attention.scale; });
    write_sums<S>(tile.warp_rows(attention.dq), tile.head_size(), dq, tile.warp_tile(0));
}

} // namespace

llmc_status compute_dq(const llmc_context *context, const llmc_attention *attention,
                       llmc_error *error) {
    return with_shape<DqShape>(DqTilings{}, context, attention, [&](auto shape) {
        using S = decltype(shape);
        return launch_tiles<S>(context, error, "attention's dq", attention_dq_kernel<S>, attention,
                               attention->heads, attention->query_length,
                               static_cast<float *>(context->workspace));
    });
}

} // namespace llmc::mma
