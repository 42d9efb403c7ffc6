// A persistent bf16 matrix product with a pluggable epilogue.
//
// A cluster of two blocks computes tiles of 256 x COLUMNS, and shares B by multicast. In each block
// one warp feeds a ring of stages by TMA, and two warpgroups multiply 64 rows each. An epilogue has
//     auto prepare(WarpTile) const;     // before the products, to start its loads early
//     void finish(float (&d)[COLUMNS / 2], WarpTile, prepared, Consumer &) const;
// and writes through the consumer's outbox. It may also read a matrix shaped like its output, which
// follows the tile's operands through the ring in SIDE_STAGES stages.
#pragma once

#include <cstdlib>

#include "llmc/cuda/matmul.cuh"
#include "llmc/cuda/sm90/gemm_schedule.h"
#include "llmc/cuda/sm90/outbox.cuh"

namespace llmc::sm90 {

constexpr int TILE_ROWS = 256, TILE_DEPTH = 64;

// A size that the device may cut down: to the rows that are counted, from `first` on.
struct Extent {
    int most;
    const int32_t *counted = nullptr;
    int first = 0, least = 0;

    __device__ int get() const { return counted ? min(most, max(least, *counted - first)) : most; }
};

struct GemmInputs {
    CUtensorMap a, b;
    Extent m, k;
    int n, band, skew;
    // Optional, [tile rows, live_words]: a bit for each TILE_DEPTH of k that is not to be skipped.
    // A tile with none gets no epilogue either.
    const uint32_t *live;
    int live_words;
    // Above 0, B is two matrices, the second from this row on, and a tile takes half from each.
    int second_half;
    // A side stage has two boxes for each warpgroup, `side_gap` columns apart.
    CUtensorMap side;
    int side_gap;
};

// A warp's 16 rows of a tile.
struct WarpTile {
    int row, column;

    __device__ int own_row(int half) const { return row + lane_index() / 4 + 8 * half; }
    __device__ int own_column() const { return column + lane_index() % 4 * 2; }
};

template <Major A_, Major B_, int COLUMNS_, typename Epilogue, int SIDE_STAGES_ = 0>
struct Gemm {
    static constexpr Major A = A_, B = B_;
    static constexpr int COLUMNS = COLUMNS_, SIDE_STAGES = SIDE_STAGES_;
    GemmInputs in;
    Epilogue out;

    // a is [m, k] if K-major and [k, m] if not; b is [n, k] if K-major and [k, n] if not.
    llmc_status set_inputs(const llmc_context *context, Operand a, Operand b, Extent m, int64_t n,
                           Extent k, llmc_error *error) {
        auto map = [&](CUtensorMap *made, Major major, Operand operand, int64_t outer) {
            int64_t columns = major == Major::K ? k.most : outer,
                    rows = major == Major::K ? outer : k.most;
            return make_tensor_map(context, made, LLMC_BF16, operand.data, columns,
                                   {{rows, operand.stride, 64}}, error);
        };
        // Where B is too large for L2, a band of A stays there instead while B streams by.
        constexpr int64_t CACHED_BYTES = 16 << 20, MOST_BAND = 64;
        int64_t row_bytes = 2 * int64_t(k.most),
                band = llmc_max(8, CACHED_BYTES / (TILE_ROWS * row_bytes));
        in = {};
        in.m = m, in.k = k, in.n = int(n);
        in.band = n * row_bytes <= CACHED_BYTES || n <= 4096 ? 1 : int(llmc_min(band, MOST_BAND));
        if (getenv("X_SKEW")) in.skew = atoi(getenv("X_SKEW"));
        if (getenv("X_BAND") && in.band > 1) in.band = atoi(getenv("X_BAND"));
        LLMC_TRY(map(&in.a, A, a, m.most));
        return map(&in.b, B, b, n);
    }
};

namespace gemm {

constexpr int STAGES = 4, CONSUMER_WARPS = 8, THREADS = 3 * WARPGROUP;
constexpr int BOX_BYTES = 64 * BOX_ROW_BYTES, STAGE_BYTES = 6 * BOX_BYTES; // two of A, four of B
constexpr int OUTBOXES_AT = STAGES * STAGE_BYTES;
constexpr int BARRIERS_AT = OUTBOXES_AT + CONSUMER_WARPS * Outbox::BYTES;
constexpr int SHARED_BYTES = BARRIERS_AT + Ring<STAGES>::BYTES;
constexpr int EPILOGUE_COST = 4; // in steps of TILE_DEPTH, for sharing out the tiles

struct Worker {
    uint32_t shared;
    Ring<STAGES> ring;
    int block; // within the cluster
    int earlier_tiles = 0, earlier_steps = 0;

    __device__ uint32_t stage() const { return shared + ring.stage * STAGE_BYTES; }

    // Calls body(place, steps along k) for this cluster's tiles of the product.
    template <typename G, typename Body>
    __device__ void for_tiles(const G &product, Body body) {
        const GemmInputs &in = product.in;
        int steps = (in.k.get() + TILE_DEPTH - 1) / TILE_DEPTH;
        llmc_tile_grid grid = {(in.m.get() + TILE_ROWS - 1) / TILE_ROWS,
                               (in.n + G::COLUMNS - 1) / G::COLUMNS, in.band};
        int tiles = steps ? grid.rows * grid.columns : 0, cost = steps + EPILOGUE_COST;
        llmc_tile_turns turns = llmc_turns_after(blockIdx.x / 2, gridDim.x / 2, earlier_tiles,
                                                 (earlier_steps + EPILOGUE_COST + cost / 2) / cost);
        for (int tile = llmc_first_turn(turns); tile < tiles; tile = llmc_next_turn(turns, tile)) {
            body(llmc_place_tile(grid, tile), steps);
        }
        earlier_tiles = tiles;
        earlier_steps = steps;
    }
};

struct Producer : Worker {
    template <typename G>
    __device__ void load(const G &product, llmc_tile_place place, int depth) {
        ring.wait_until_empty();
        ring.full().arrive_expecting(STAGE_BYTES);
#pragma unroll
        for (int box = 0; box < 2; box++) {
            int share = 2 * block + box;
            int m = place.row * TILE_ROWS + 64 * share, n = place.column * G::COLUMNS + 64 * share;
            if (product.in.second_half)
                n = place.column * G::COLUMNS / 2 + 64 * box + block * product.in.second_half;
            tma_load(stage() + box * BOX_BYTES, product.in.a, G::A == Major::K ? depth : m,
                     G::A == Major::K ? m : depth, ring.full());
            tma_load_to_pair(stage() + (2 + share) * BOX_BYTES, product.in.b,
                             G::B == Major::K ? depth : n, G::B == Major::K ? n : depth,
                             ring.full());
        }
        ring.advance();
    }

    __device__ void load_side(const GemmInputs &in, int tile_row, int column) {
        ring.wait_until_empty();
        ring.full().arrive_expecting(4 * BOX_BYTES);
#pragma unroll
        for (int box = 0; box < 4; box++) {
            tma_load(stage() + box * BOX_BYTES, in.side, column + box / 2 * in.side_gap,
                     tile_row * TILE_ROWS + 64 * (2 * block + box % 2), ring.full());
        }
        ring.advance();
    }

    template <typename G>
    __device__ void run(const G &product) {
        for_tiles(product, [&](llmc_tile_place place, int steps) {
            uint32_t live = ~0u;
            for (int step = 0; step < steps; step++) {
                if (product.in.live && step % 32 == 0) {
                    live = product.in.live[place.row * product.in.live_words + step / 32];
                }
                if (live >> step % 32 & 1) load(product, place, step * TILE_DEPTH);
            }
            if constexpr (G::SIDE_STAGES > 0) {
                for (int column = 0; column < G::COLUMNS; column += G::COLUMNS / G::SIDE_STAGES) {
                    load_side(product.in, place.row, place.column * G::COLUMNS + column);
                }
            }
        });
    }
};

struct Consumer : Worker {
    int warp;
    Outbox outbox;

    __device__ void release(Barrier empty) const {
        if (lane_index() < 2) empty.arrive_in(lane_index());
    }

    // This warp's rows of the next side stage's two boxes.
    __device__ void take_side(Fragment (&boxes)[2][4]) {
        ring.wait_until_full();
#pragma unroll
        for (int i = 0; i < 8; i++) {
            boxes[i / 4][i % 4] =
                load_fragment(stage() + i / 4 * 2 * BOX_BYTES + warp * Outbox::BOX_BYTES, i % 4);
        }
        fence_shared();
        __syncwarp();
        release(ring.empty());
        ring.advance();
    }

    __device__ static int live_steps(const GemmInputs &in, int tile_row, int steps) {
        if (!in.live) return steps;
        int count = 0;
        for (int word = 0; 32 * word < steps; word++) {
            uint32_t within = steps - 32 * word < 32 ? (1u << steps % 32) - 1 : ~0u;
            count += __popc(in.live[tile_row * in.live_words + word] & within);
        }
        return __shfl_sync(ALL_LANES, count, 0);
    }

    template <typename G>
    __device__ void multiply_tile(float (&d)[G::COLUMNS / 2], int steps, int skew) {
        // The second warpgroup trails the first, so that each one's epilogue runs beside the
        // other's products.
        bool skewed = skew > 0 && steps >= 2 * STAGES, leads = warp < 4;
        if (skewed && !leads) named_sync(1, 2 * WARPGROUP);
        Barrier in_use = {};
        for (int step = 0; step < steps; step++) {
            ring.wait_until_full();
            issue_product<bf16, TILE_DEPTH / 16>(
                d, SharedOperand<G::A>(stage() + warp / 4 * BOX_BYTES, BOX_BYTES),
                SharedOperand<G::B>(stage() + 2 * BOX_BYTES, BOX_BYTES), step > 0);
            wait_for_products<1>();
            if (step > 0) release(in_use);
            if (skewed && leads && step == skew - 1) named_arrive(1, 2 * WARPGROUP);
            in_use = ring.empty();
            ring.advance();
        }
        wait_for_products<0>();
        pin(d);
        release(in_use);
    }

    template <typename G>
    __device__ void run(const G &product) {
        for_tiles(product, [&](llmc_tile_place place, int all_steps) {
            int steps = live_steps(product.in, place.row, all_steps);
            if (steps == 0) return;
            WarpTile tile = {place.row * TILE_ROWS + block * TILE_ROWS / 2 + 16 * warp,
                             place.column * G::COLUMNS};
            auto prepared = product.out.prepare(tile);
            float d[G::COLUMNS / 2];
            multiply_tile<G>(d, steps, product.in.skew);
            product.out.finish(d, tile, prepared, *this);
        });
    }
};

struct NoProduct {};

template <typename Role, typename First, typename Second>
__device__ void run_both(Role &role, const First &first, const Second &second) {
    role.run(first);
    if constexpr (!std::is_same_v<Second, NoProduct>) role.run(second);
}

template <typename First, typename Second>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    kernel(const int32_t *only_if, const __grid_constant__ First first,
           const __grid_constant__ Second second) {
    extern __shared__ __align__(1024) char memory[];
    if (only_if && !*only_if) return;
    uint32_t shared = shared_address(memory);
    Worker worker = {shared, {shared + BARRIERS_AT}, int(blockIdx.x % 2)};
    if (threadIdx.x == 0) worker.ring.init(2 * CONSUMER_WARPS);
    cluster_sync();

    int warp = warp_index();
    if (warp >= CONSUMER_WARPS) {
        shrink_registers<40>();
        if (warp == CONSUMER_WARPS && elect_one()) {
            Producer producer = {worker};
            run_both(producer, first, second);
        }
        __syncwarp();
        cluster_sync(); // neither block may leave while the other still signals its barriers
    } else {
        grow_registers<232>();
        Consumer consumer = {worker, warp, {shared + OUTBOXES_AT + warp * Outbox::BYTES}};
        run_both(consumer, first, second);
        consumer.outbox.drain();
        cluster_sync();
    }
}

} // namespace gemm

// Runs one product, or two that do not depend on each other, the one with the longest k first. With
// `only_if`, a flag on the device, nothing happens unless it is set.
template <typename First, typename Second = gemm::NoProduct>
llmc_status launch_gemms(const llmc_context *context, llmc_error *error, const char *name,
                         const int32_t *only_if, const First &first, const Second &second = {}) {
    Grid grid = {unsigned(processors_of(context) / 2 * 2), gemm::THREADS, gemm::SHARED_BYTES};
    return launch(context, error, name, gemm::kernel<First, Second>, grid, only_if, first, second);
}

} // namespace llmc::sm90
