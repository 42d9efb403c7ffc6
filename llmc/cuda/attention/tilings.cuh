// The tile shapes of the portable tensor-core attention kernels.
//
// A block keeps some rows resident (queries, or keys for dk and dv) and streams the other side's
// past them, BLOCK_N at a step. Each warp sums the results of its own rows in registers. A head is
// padded with zeros to the first HEAD_DIM that holds it.
//
// An SM needs eight warps to stay busy. Most cards give it 100 KiB of shared memory, less 1 KiB for
// each block, so four warps get 49 KiB. The "wide" tilings take more, where two still fit.
#pragma once

namespace llmc::mma {

// A tiling derives from this one, names its HEAD_DIM, and overrides what differs.
struct Tiling {
    static constexpr int WARPS = 4;
    static constexpr int WARP_ROWS = 32; // or 16, which reads the streamed tiles twice as often
    static constexpr int BLOCK_N = 32;   // 16, or a multiple of 32
    static constexpr int STAGES = 2;     // steps in shared memory at once
    // Columns of each resident row that stay in registers. When all do, the stages reuse the
    // resident rows' shared memory.
    static constexpr int IN_REGISTERS = 0;
    static constexpr bool WIDE = false;
};

template <typename... Tilings>
struct TilingList {};

struct Forward64 : Tiling {
    static constexpr int HEAD_DIM = 64, BLOCK_N = 64, STAGES = 3, IN_REGISTERS = 64;
};
template <int HEAD_SIZE>
struct ForwardWide : Tiling {
    static constexpr int HEAD_DIM = HEAD_SIZE, BLOCK_N = 64;
    static constexpr bool WIDE = true;
};
struct Forward128 : Tiling {
    static constexpr int HEAD_DIM = 128, WARP_ROWS = 16, STAGES = 3, IN_REGISTERS = 128;
};
struct Forward256 : Tiling {
    static constexpr int HEAD_DIM = 256, WARPS = 8, WARP_ROWS = 16, IN_REGISTERS = 256;
};
using ForwardTilings =
    TilingList<Forward64, ForwardWide<96>, ForwardWide<128>, Forward128, Forward256>;

struct Dq64 : Tiling {
    static constexpr int HEAD_DIM = 64, STAGES = 3, IN_REGISTERS = 64;
};
template <int HEAD_SIZE>
struct DqWide : Tiling {
    static constexpr int HEAD_DIM = HEAD_SIZE, IN_REGISTERS = HEAD_SIZE < 128 ? 16 : 0;
    static constexpr bool WIDE = true;
};
struct Dq128 : Tiling {
    static constexpr int HEAD_DIM = 128, WARP_ROWS = 16, IN_REGISTERS = 128;
};
// q and dout fit neither registers nor 49 KiB, so this one alone leaves four warps on a small SM.
struct Dq256 : Tiling {
    static constexpr int HEAD_DIM = 256, WARP_ROWS = 16, BLOCK_N = 16, IN_REGISTERS = 64;
};
using DqTilings = TilingList<Dq64, DqWide<96>, DqWide<128>, Dq128, Dq256>;

// Two warps share each set of rows here: one for dv, one for dk.
struct Dkdv64 : Tiling {
    static constexpr int HEAD_DIM = 64, BLOCK_N = 64, IN_REGISTERS = 64;
};
template <int HEAD_SIZE>
struct DkdvWide : Tiling {
    static constexpr int HEAD_DIM = HEAD_SIZE, STAGES = 3;
    static constexpr int IN_REGISTERS = HEAD_SIZE < 128 ? 80 : 64;
    static constexpr bool WIDE = true;
};
struct Dkdv128 : Tiling {
    static constexpr int HEAD_DIM = 128, WARP_ROWS = 16, IN_REGISTERS = 128;
};
struct Dkdv256 : Tiling {
    static constexpr int HEAD_DIM = 256, WARPS = 8, WARP_ROWS = 16, IN_REGISTERS = 256;
};
using DkdvTilings = TilingList<Dkdv64, DkdvWide<96>, DkdvWide<128>, Dkdv128, Dkdv256>;

constexpr int MAX_HEAD_SIZE = 256;

// An SM's shared memory on compute capabilities 8.6, 8.9 and 12.0, and the driver's part per block.
constexpr int SMALL_SM_BYTES = 100 * 1024, RESERVED_BYTES = 1024;

// Tiles in a section of llmc_tile_order, for each multiprocessor.
constexpr int SECTION_TILES_PER_PROCESSOR = 4;

} // namespace llmc::mma
