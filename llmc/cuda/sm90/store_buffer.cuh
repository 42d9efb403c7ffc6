// A warp's way out for its 16 rows of results: two boxes in shared memory, of which it fills one
// while the TMA carries the other off. No other warp is involved.
#pragma once

#include "llmc/cuda/sm90/wgmma.cuh"

namespace llmc::sm90 {

struct StoreBuffer {
    static constexpr int ROWS = 16, BOX_BYTES = ROWS * BOX_ROW_BYTES, BYTES = 2 * BOX_BYTES,
                         ARRIVALS = 4;
    uint32_t boxes;
    uint32_t arrivals = 0; // optional: ARRIVALS barriers, for an epilogue that also loads into it
    uint32_t turn = 0;

    __device__ Barrier arrival(int index) const { return {arrivals + 8 * index}; }

    // The address of a box that is free to fill.
    __device__ uint32_t open() {
        turn ^= BOX_BYTES;
        wait_for_stores<1>();
        __syncwarp();
        return opened();
    }
    __device__ uint32_t opened() const { return boxes + turn; }

    // One lane calls copy(box), which starts the TMA's store.
    template <typename Copy>
    __device__ void send(Copy copy) {
        fence_shared();
        __syncwarp();
        if (lane_index() == 0) {
            copy(opened());
            commit_stores();
        }
        __syncwarp();
    }

    // Opens a box and fills it with 64 columns, from four fragments.
    __device__ uint32_t fill(const Fragment *columns) {
        uint32_t box = open();
#pragma unroll
        for (int step = 0; step < 4; step++)
            store_matrices(box + fragment_offset(step), columns[step]);
        return box;
    }

    __device__ void store(const CUtensorMap &map, int column, int row, const Fragment *columns) {
        fill(columns);
        send([&](uint32_t box) { tma_store(map, column, row, box); });
    }

    // Opens a box and fills it with 32 columns of fp32, from 16 accumulators.
    __device__ void fill(const float *d) {
        uint32_t box = open() + lane_index() % 2 * 8;
#pragma unroll
        for (int i = 0; i < 16; i += 2) {
            int row = lane_index() / 4 + i % 4 * 4, chunk = i / 4 * 2 + lane_index() % 4 / 2;
            asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(box + swizzled(row, chunk)),
                         "f"(d[i]), "f"(d[i + 1])
                         : "memory");
        }
    }

    // Before the block ends.
    __device__ void drain() {
        wait_for_stores<0>();
        __syncwarp();
    }
};

inline llmc_status make_store_map(const llmc_context *context, CUtensorMap *map, llmc_dtype dtype,
                                  void *data, int64_t rows, int64_t columns, int64_t stride,
                                  llmc_error *error) {
    return make_tensor_map(context, map, dtype, data, columns, {{rows, stride, StoreBuffer::ROWS}},
                           error);
}

} // namespace llmc::sm90
