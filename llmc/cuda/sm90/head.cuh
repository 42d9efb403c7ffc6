// What the head's products share.
#pragma once

#include "llmc/cuda/loss/head.cuh"
#include "llmc/cuda/sm90/gemm_kernel.cuh"

namespace llmc::sm90 {

static_assert(LLMC_HEAD_BLOCK == TILE_ROWS && LLMC_FILTER_BLOCK == TILE_DEPTH);

// The first chunk runs even with nothing counted, on zeros, so that dweight is always written.
inline Extent counted_rows(const Head &head, Chunk chunk) {
    return {chunk.rows, &head.plan.list.totals->counted, chunk.first, chunk.first == 0};
}

// The filter's bits for the dx product and for the dweight product; see llmc_filter_words.
struct LiveBlocks {
    uint32_t *dx, *dweight;
    int dx_words, dweight_words;
};

inline LiveBlocks live_blocks_of(const llmc_head_sweep &sweep) {
    if (!sweep.live_blocks) return {};
    return {sweep.live_blocks,
            sweep.live_blocks + llmc_filter_size(sweep.chunk_rows, sweep.tile_columns),
            int(llmc_filter_words(sweep.tile_columns)), int(llmc_filter_words(sweep.chunk_rows))};
}

} // namespace llmc::sm90
