// The host's side of the tensor-core attention kernels.
#pragma once

#include "llmc/cuda/attention/tilings.cuh"
#include "llmc/cuda/attention/visibility.h"
#include "llmc/cuda/runtime.cuh"

namespace llmc::mma {

// The first half of the backward pass leaves delta = rowsum(dout * out) for the second.
llmc_status compute_dq(const llmc_context *context, const llmc_attention *attention,
                       llmc_error *error);
llmc_status compute_dkdv(const llmc_context *context, const llmc_attention *attention,
                         llmc_error *error);

// A wide tiling needs room for two blocks on an SM, and queries for over half of its 128 rows.
template <typename S>
bool suits(const llmc_context *context, const llmc_attention *attention) {
    if (attention->head_size > S::HEAD_DIM) return false;
    if (!S::WIDE) return true;
    int bytes = 0;
    cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                           device_of(context).index);
    return 2 * (S::Memory::BYTES + RESERVED_BYTES) <= bytes && attention->query_length > 64;
}

// Calls body(S{}) with the ShapeFor the call's element type and the first tiling that suits it.
template <template <typename, typename> class ShapeFor, typename Tiles, typename... Rest,
          typename Body>
llmc_status with_shape(TilingList<Tiles, Rest...>, const llmc_context *context,
                       const llmc_attention *attention, Body body) {
    if constexpr (sizeof...(Rest) > 0) {
        if (!suits<ShapeFor<bf16, Tiles>>(context, attention))
            return with_shape<ShapeFor>(TilingList<Rest...>{}, context, attention, body);
    }
    return attention->dtype == LLMC_BF16 ? body(ShapeFor<bf16, Tiles>{})
                                         : body(ShapeFor<f16, Tiles>{});
}

// One block for every S::BLOCK_M of `length` rows, in each of `heads` heads of each sequence.
template <typename S, typename Kernel, typename... Rest>
llmc_status launch_tiles(const llmc_context *context, llmc_error *error, const char *name,
                         Kernel kernel, const llmc_attention *attention, int64_t heads,
                         int64_t length, Rest... rest) {
    constexpr int BLOCKS_ON_SMALL_SM = S::WIDE || S::HEAD_DIM == MAX_HEAD_SIZE ? 1 : 2;
    static_assert(BLOCKS_ON_SMALL_SM * (S::Memory::BYTES + RESERVED_BYTES) <= SMALL_SM_BYTES);
    llmc_tile_order order =
        llmc_order_tiles(attention->batch * heads, llmc_ceil_div(length, S::BLOCK_M),
                         SECTION_TILES_PER_PROCESSOR * processors_of(context));
    Grid grid = {order.heads * order.tiles, S::THREADS, S::Memory::BYTES};
    return launch(context, error, name, kernel, grid, *attention, order, rest...);
}

} // namespace llmc::mma
