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

// Calls body(S{}) with the instance of ShapeFor that suits the arguments.
template <template <typename, int> class ShapeFor, typename Body>
llmc_status with_shape(const llmc_attention *attention, Body body) {
    auto with_type = [&](auto zero) {
        using T = decltype(zero);
        if (attention->head_size == 64) return body(ShapeFor<T, 64>{});
        if (attention->head_size == 80) return body(ShapeFor<T, 80>{});
        if (attention->head_size == 96) return body(ShapeFor<T, 96>{});
        return body(ShapeFor<T, 128>{});
    };
    return attention->dtype == LLMC_BF16 ? with_type(bf16{}) : with_type(f16{});
}

// One block for every S::ROWS of `length` rows, in each of `heads` heads of each sequence.
template <typename S, typename Kernel, typename... Rest>
llmc_status launch_tiles(const llmc_context *context, llmc_error *error, const char *name,
                         Kernel kernel, const llmc_attention *attention, int64_t heads,
                         int64_t length, Rest... rest) {
    static_assert(S::SHARED_BYTES <= MAX_SHARED_BYTES);
    llmc_tile_order order =
        llmc_order_tiles(attention->batch * heads, llmc_ceil_div(length, S::ROWS),
                         SECTION_TILES_PER_PROCESSOR * processors_of(context));
    Grid grid = {order.heads * order.tiles, S::THREADS, S::SHARED_BYTES};
    return launch(context, error, name, kernel, grid, *attention, order, rest...);
}

} // namespace llmc::mma
