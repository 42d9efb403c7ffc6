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

// Sets the inputs of the logits' product, x * weight^T.
template <typename G>
llmc_status set_logit_inputs(G &product, const Head &head, Chunk chunk, Columns columns,
                             llmc_error *error) {
    return product.set_inputs(&head.context, head.x(), head.weight(columns),
                              counted_rows(head, chunk), columns.count, {int(head.in.width)},
                              error);
}

// The filter's bits for the dx product and for the dweight product; see llmc_filter_words.
struct LiveBlocks {
    uint32_t *dx, *dweight;
    int dx_words, dweight_words;
};

inline LiveBlocks live_blocks_of(const llmc_head_plan &plan) {
    if (!plan.filtered) return {};
    return {plan.live_blocks,
            plan.live_blocks + llmc_filter_size(plan.chunk_rows, plan.tile_columns),
            int(llmc_filter_words(plan.tile_columns)), int(llmc_filter_words(plan.chunk_rows))};
}

// An epilogue that stores the fp32 sums, or adds them to what is there.
struct StoreSums : Epilogue {
    CUtensorMap map;
    bool add;

    template <int COUNT>
    __device__ void finish(float (&d)[COUNT], WarpTile tile, Nothing, Held &,
                           StoreBuffer &store_buffer) const {
#pragma unroll
        for (int i = 0; i < COUNT; i += 16) {
            store_buffer.fill(d + i);
            store_buffer.send([&](uint32_t box) {
                if (add) {
                    tma_add(map, tile.column + 2 * i, tile.row, box);
                } else {
                    tma_store(map, tile.column + 2 * i, tile.row, box);
                }
            });
        }
    }
};

} // namespace llmc::sm90
