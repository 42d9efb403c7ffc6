// The tile shapes of the tensor-core attention kernels.
//
// A block keeps some rows resident (queries, or keys for dk and dv) and streams the other side's
// past them as columns, a step at a time. Each warp sums the results of its own rows in registers.
#pragma once

namespace llmc::mma {

struct Tiling {
    int warps;
    int warp_rows;            // 16, or 32 to read the streamed tiles half as often
    int columns;              // of a step; a multiple of 32
    int stages;               // steps in shared memory at once; at least 2
    int held;                 // elements of each resident row kept in registers; a multiple of 16
    int blocks_per_processor; // caps the registers
};

constexpr Tiling forward_tiling(int head_size) {
    if (head_size == 64) return {4, 32, 64, 3, 64, 2};
    return {4, 32, 64, 2, 0, 2};
}

constexpr Tiling dq_tiling(int head_size) {
    if (head_size == 64) return {4, 32, 32, 3, 64, 2};
    if (head_size == 128) return {4, 32, 32, 2, 0, 2};
    return {4, 32, 32, 2, 16, 2};
}

// Two warps share each set of rows here: one for dv, one for dk.
constexpr Tiling dkdv_tiling(int head_size) {
    if (head_size == 64) return {4, 32, 64, 3, 64, 2};
    if (head_size == 128) return {4, 32, 32, 3, 64, 2};
    return {4, 32, 32, 3, 80, 2};
}

// Compute capabilities 8.6 and 8.9 give a block no more.
constexpr int MAX_SHARED_BYTES = 99 * 1024;

// Tiles in a section of llmc_tile_order, for each multiprocessor.
constexpr int SECTION_TILES_PER_PROCESSOR = 4;

} // namespace llmc::mma
