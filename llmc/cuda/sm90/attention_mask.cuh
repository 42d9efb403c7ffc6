// Masks a block of scores where it lies, in a warpgroup's accumulators.
#pragma once

#include "llmc/cuda/attention/visibility.h"
#include "llmc/cuda/sm90/barrier.cuh"

namespace llmc::sm90 {

// Bit 2 * j + i says whether this lane's column 8 * j + 2 * (lane % 4) + i lies in [begin, end).
__device__ inline uint32_t own_columns_in(int begin, int end) {
    auto from = [](int column) {
        int own = max(0, column),
            before = 2 * (own / 8) + min(2, max(0, own % 8 - lane_index() % 4 * 2));
        return __funnelshift_lc(0, ~0u, before);
    };
    return from(begin) & ~from(end);
}

// Sets the scores outside each half's span to -inf; `first` is the block's first column, and
// `allowed` has a bit for each of the lane's columns. Most blocks need nothing.
template <int COUNT>
__device__ inline void mask_scores(float (&scores)[COUNT], const llmc_span (&spans)[2], int first,
                                   uint32_t allowed = ~0u) {
    bool whole = max(spans[0].begin, spans[1].begin) <= first &&
                 min(spans[0].end, spans[1].end) >= first + 2 * COUNT && allowed == ~0u;
    if (__all_sync(ALL_LANES, whole)) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t visible =
            allowed & own_columns_in(spans[half].begin - first, spans[half].end - first);
#pragma unroll
        for (int bit = 0; bit < COUNT / 2; bit++) {
            if (!(visible >> bit & 1)) scores[bit / 2 * 4 + 2 * half + bit % 2] = -INFINITY;
        }
    }
}

} // namespace llmc::sm90
