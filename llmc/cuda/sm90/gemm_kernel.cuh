// The kernel of gemm.cuh. In each block one warp feeds a ring of stages by TMA, sharing B with the
// cluster's other block by multicast, and two warpgroups multiply 64 rows each.
//
// A cluster draws its next tile from a counter when it needs one, so a launch loses only their
// share of its speed when another kernel, such as NCCL's, holds some SMs. Which cluster computes a
// tile changes no bit.
#pragma once

#include "llmc/cuda/sm90/gemm.cuh"
#include "llmc/cuda/sm90/gemm_schedule.h"
#include "llmc/cuda/tile_counters.cuh"

namespace llmc::sm90 {
namespace gemm {

constexpr int STAGES = 4, CONSUMER_WARPS = 8, SUMMING_WARPS = 2, THREADS = 3 * WARPGROUP;
constexpr int BOX_BYTES = 64 * BOX_ROW_BYTES, STAGE_BYTES = 6 * BOX_BYTES; // two of A, four of B
constexpr int STORE_BUFFERS_AT = STAGES * STAGE_BYTES;
constexpr int BARRIERS_AT = STORE_BUFFERS_AT + CONSUMER_WARPS * StoreBuffer::BYTES;
constexpr int ARRIVALS_AT = BARRIERS_AT + Ring<STAGES>::BYTES;

// The first block's producer draws the cluster's tiles, and posts each one's place to all the other
// roles. A negative row ends a product.
struct TileQueue : Ring<2> {
    static constexpr int SLOT_BYTES = sizeof(llmc_tile_place), BYTES = Ring::BYTES + 2 * SLOT_BYTES;

    __device__ uint32_t slot() const { return barriers + Ring::BYTES + stage * SLOT_BYTES; }

    __device__ void post(llmc_tile_place place) {
        wait_until_empty();
#pragma unroll
        for (int block = 0; block < 2; block++) {
            asm volatile("{ .reg .b32 slot, full;\n"
                         "mapa.shared::cluster.u32 slot, %0, %2;\n"
                         "mapa.shared::cluster.u32 full, %1, %2;\n"
                         "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [full], 8;\n"
                         "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.u32"
                         " [slot], {%3, %4}, [full]; }"
                         :
                         : "r"(slot()), "r"(full().address), "r"(block), "r"(place.row),
                           "r"(place.column)
                         : "memory");
        }
        advance();
    }

    // Only the `reader` among a warp's lanes gets the place.
    __device__ llmc_tile_place receive(bool reader) {
        llmc_tile_place place = {};
        wait_until_full();
        if (reader) {
            asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                         : "=r"(place.row), "=r"(place.column)
                         : "r"(slot())
                         : "memory");
            empty().arrive_in(0);
        }
        advance();
        return place;
    }

    __device__ llmc_tile_place receive_in_warp() {
        llmc_tile_place place = receive(lane_index() == 0);
        return {uniform(place.row), uniform(place.column)};
    }
};

constexpr int QUEUE_AT = ARRIVALS_AT + CONSUMER_WARPS * StoreBuffer::ARRIVALS * 8;
constexpr int SHARED_BYTES = QUEUE_AT + TileQueue::BYTES;

__device__ inline int steps_of(const GemmInputs &in) {
    return (in.k.get() + TILE_DEPTH - 1) / TILE_DEPTH + in.tail_steps;
}

template <typename G>
__device__ llmc_tile_grid grid_of(const G &product) {
    const GemmInputs &in = product.in;
    int rows = steps_of(in) ? (in.m.get() + TILE_ROWS - 1) / TILE_ROWS : 0;
    return llmc_tile_grid_of(rows, (in.n + G::COLUMNS - 1) / G::COLUMNS, max(in.band, 1));
}

template <typename G>
__device__ int tiles_of(const G &product) {
    llmc_tile_grid grid = grid_of(product);
    return grid.rows * grid.columns;
}
__device__ inline int tiles_of(Nothing) { return 0; }

struct Worker {
    uint32_t shared;
    Ring<STAGES> ring;
    int block; // within the cluster
    TileQueue queue = {{shared + QUEUE_AT}};

    __device__ uint32_t stage() const { return shared + ring.stage * STAGE_BYTES; }

    __device__ static void release(Barrier empty) {
        if (lane_index() < 2) empty.arrive_in(lane_index());
    }
};

struct Producer : Worker {
    uint32_t *counter;
    int all_tiles;
    TileDealer dealer = {};
    int tile = block == 0 ? dealer.draw(counter, all_tiles) : 0;
    int first_tile = 0; // of the product under way

    template <typename G>
    __device__ void load(const G &product, const CUtensorMap &a, const CUtensorMap &b,
                         llmc_tile_place place, int depth) {
        const GemmInputs &in = product.in;
        ring.wait_until_empty();
        ring.full().arrive_expecting(STAGE_BYTES);
#pragma unroll
        for (int box = 0; box < 2; box++) {
            int share = 2 * block + box;
            int m = place.row * TILE_ROWS + 64 * share, n = place.column * G::COLUMNS + 64 * share;
            if (in.second_half)
                n = place.column * G::COLUMNS / 2 + 64 * box + block * in.second_half;
            int column = G::A == Major::K ? depth : m, row = G::A == Major::K ? m : depth;
            if (in.panel_rows) row += column / 64 * in.panel_rows, column = 0;
            tma_load(stage() + box * BOX_BYTES, a, column, row, ring.full());
            tma_load_to_pair(stage() + (2 + share) * BOX_BYTES, b, G::B == Major::K ? depth : n,
                             G::B == Major::K ? n : depth, ring.full());
        }
        ring.advance();
    }

    template <typename G>
    __device__ void load_tile(const G &product, llmc_tile_place place, int steps) {
        const GemmInputs &in = product.in;
        int first = 0;
        if (in.split_rows) {
            first = place.row / in.split_rows * steps;
            place.row %= in.split_rows;
        }
        uint32_t live = ~0u;
        for (int step = 0; step < steps - in.tail_steps; step++) {
            if (in.live && step % 32 == 0) live = in.live[place.row * in.live_words + step / 32];
            if (live >> step % 32 & 1)
                load(product, in.a, in.b, place, (first + step) * TILE_DEPTH);
        }
        for (int step = 0; step < in.tail_steps; step++)
            load(product, in.a_tail, in.b_tail, place, step * TILE_DEPTH);
    }

    // A tile is drawn only once the last one's loads are all on their way.
    template <typename G>
    __device__ void run(const G &product) {
        llmc_tile_grid grid = grid_of(product);
        int tiles = grid.rows * grid.columns, steps = steps_of(product.in);
        for (;;) {
            llmc_tile_place place = {-1, 0};
            if (block == 0) {
                if (tile < first_tile + tiles) place = llmc_place_tile(grid, tile - first_tile);
                queue.post(place);
            } else {
                place = queue.receive(true);
            }
            if (place.row < 0) break;
            load_tile(product, place, steps);
            if (block == 0) tile = dealer.draw(counter, all_tiles);
        }
        first_tile += tiles;
    }
};

// A spare warp sums the columns of a box of A as it passes through shared memory, which saves the
// bias's gradient a pass over memory. The tiles of a row share out its steps.
struct BiasReducer : Worker {
    int box;

    __device__ void sum_box(float *sums, int columns) const {
        int chunk = lane_index() % 8;
        float own[8] = {};
#pragma unroll 2
        for (int row = lane_index() / 8; row < 64; row += 4) {
            uint32_t pairs[4];
            asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                         : "r"(stage() + box * BOX_BYTES + swizzled(row, chunk))
                         : "memory");
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float2 pair = unpack_pair<bf16>(pairs[i]);
                own[2 * i] += pair.x;
                own[2 * i + 1] += pair.y;
            }
        }
        Vector<float, 8> total;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            own[i] += __shfl_xor_sync(ALL_LANES, own[i], 8);
            total.at[i] = own[i] + __shfl_xor_sync(ALL_LANES, own[i], 16);
        }
        release(ring.empty());
        if (lane_index() < 8 && 8 * chunk < columns) store(sums + 8 * chunk, total);
    }

    template <typename G>
    __device__ void run(const G &product) {
        int k = product.in.k.most, tiles_in_row = (product.in.n + G::COLUMNS - 1) / G::COLUMNS;
        int steps = steps_of(product.in);
        for (llmc_tile_place place; (place = queue.receive_in_warp()).row >= 0;) {
            float *sums = product.in.a_sums + int64_t(4 * place.row + 2 * block + box) * k;
            for (int step = 0, own_step = place.column; step < steps; step++, ring.advance()) {
                ring.wait_until_full();
                if (G::MAY_SUM && step == own_step) {
                    sum_box(sums + step * TILE_DEPTH, k - step * TILE_DEPTH);
                    own_step += tiles_in_row;
                } else {
                    release(ring.empty());
                }
            }
        }
    }
};

struct Consumer : Worker {
    int warp;
    StoreBuffer store_buffer;
    Barrier in_use = {};

    __device__ static int live_steps(const GemmInputs &in, int tile_row, int steps) {
        if (!in.live) return steps;
        int count = 0;
        for (int word = 0; 32 * word < steps; word++) {
            uint32_t within = steps - 32 * word < 32 ? (1u << steps % 32) - 1 : ~0u;
            count += __popc(in.live[tile_row * in.live_words + word] & within);
        }
        return uniform(count);
    }

    // Leaves this step's products running, and frees the stage of the one before.
    template <typename G, int COUNT>
    __device__ __forceinline__ void multiply_step(float (&d)[COUNT], bool first) {
        ring.wait_until_full();
        issue_product<typename G::Element, TILE_DEPTH / 16>(
            d, SharedOperand<G::A>(stage() + warp / 4 * BOX_BYTES, BOX_BYTES),
            SharedOperand<G::B>(stage() + 2 * BOX_BYTES, BOX_BYTES), !first);
        wgmma_wait<1>();
        if (!first) release(in_use);
        in_use = ring.empty();
        ring.advance();
    }

    // The first COLUMNS of a tile, beside the pieces of the `last` one, if there is one. Returns
    // the next tile's place, which it reads while the last step runs.
    template <int COLUMNS, typename G>
    __device__ __forceinline__ llmc_tile_place compute(const G &product, WarpTile tile, int steps,
                                                       WarpTile last, typename G::Held &held) {
        float d[COLUMNS / 2];
        // In a tile no longer than the ring, the first warpgroup could lap the second.
        bool staggered = G::STAGGERED && steps >= 2 * STAGES;
        if (staggered && warp >= 4) named_sync(1, 2 * WARPGROUP);
        // The first step stands outside the loop, or ptxas would keep d's registers from the start.
        constexpr int UNROLLED = G::PIECES ? G::PIECES : 1;
        unroll<0, UNROLLED>([&](auto piece) {
            multiply_step<G>(d, piece() == 0);
            if (piece() == 0 && staggered && warp < 4) named_arrive(1, 2 * WARPGROUP);
            if (last.row >= 0) product.out.template piece<piece()>(held, last, store_buffer);
        });
        auto prepared = product.out.prepare(tile, store_buffer);
        for (int step = UNROLLED; step < steps; step++) multiply_step<G>(d, false);
        llmc_tile_place next = queue.receive_in_warp();
        wgmma_wait<0>();
        fence_operand(d);
        release(in_use);
        product.out.finish(d, tile, prepared, held, store_buffer);
        return next;
    }

    template <typename G>
    __device__ __forceinline__ void run(const G &product) {
        typename G::Held held = {};
        WarpTile last = {-1, 0};
        int all_steps = steps_of(product.in);
        for (llmc_tile_place place = queue.receive_in_warp(); place.row >= 0;) {
            int steps = G::PIECES ? all_steps : live_steps(product.in, place.row, all_steps);
            if (!G::PIECES && steps == 0) {
                place = queue.receive_in_warp();
                continue;
            }
            WarpTile tile = {place.row * TILE_ROWS + block * TILE_ROWS / 2 + 16 * warp,
                             place.column * G::COLUMNS};
            if (G::EDGE_COLUMNS < G::COLUMNS && product.in.n - tile.column <= G::EDGE_COLUMNS) {
                place = compute<G::EDGE_COLUMNS>(product, tile, steps, last, held);
            } else {
                place = compute<G::COLUMNS>(product, tile, steps, last, held);
            }
            last = tile;
        }
        if (last.row < 0) return;
        unroll<0, G::PIECES>(
            [&](auto piece) { product.out.template piece<piece()>(held, last, store_buffer); });
    }
};

template <typename Role, typename First, typename Second>
__device__ __forceinline__ void run_both(Role role, const First &first, const Second &second) {
    role.run(first);
    if constexpr (!std::is_same_v<Second, Nothing>) role.run(second);
}

template <typename First, typename Second>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    kernel(const int32_t *only_if, uint32_t *counter, const __grid_constant__ First first,
           const __grid_constant__ Second second) {
    extern __shared__ __align__(1024) char memory[];
    bool sums;
    if constexpr (std::is_same_v<Second, Nothing>) {
        sums = First::MAY_SUM && first.in.a_sums;
    } else {
        sums = Second::MAY_SUM && second.in.a_sums;
    }
    uint32_t shared = shared_address(memory);
    Worker worker = {shared, {shared + BARRIERS_AT}, int(blockIdx.x % 2)};
    if (threadIdx.x < CONSUMER_WARPS * StoreBuffer::ARRIVALS)
        Barrier{shared + ARRIVALS_AT + 8 * threadIdx.x}.init(1);
    if (threadIdx.x == 0) {
        int readers = 2 * (CONSUMER_WARPS + (sums ? SUMMING_WARPS : 0));
        worker.ring.init(readers);
        worker.queue.init(readers + 1); // and the second block's producer
    }
    fence_shared();
    cluster_sync();
    grid_dependency_sync();
    if (only_if && !*only_if) return;

    int warp = warp_index(), spare = warp - CONSUMER_WARPS - 1;
    if (warp >= CONSUMER_WARPS) {
        shrink_registers<40>();
        if (warp == CONSUMER_WARPS && elect_one()) {
            run_both(Producer{worker, counter, tiles_of(first) + tiles_of(second)}, first, second);
        }
        if (sums && spare >= 0 && spare < SUMMING_WARPS)
            run_both(BiasReducer{worker, spare}, first, second);
        __syncwarp();
        cluster_sync(); // neither block may leave while the other still signals its barriers
    } else {
        grow_registers<232>();
        StoreBuffer store_buffer = {shared + STORE_BUFFERS_AT + warp * StoreBuffer::BYTES,
                                    shared + ARRIVALS_AT + warp * StoreBuffer::ARRIVALS * 8};
        run_both(Consumer{worker, warp, store_buffer}, first, second);
        store_buffer.drain();
        cluster_sync();
    }
}

} // namespace gemm

// Runs one product, or two that do not depend on each other; the longer k should come first. With
// `only_if`, a flag on the device, nothing happens unless it is set.
template <typename First, typename Second = Nothing>
llmc_status launch_gemms(const llmc_context *context, llmc_error *error, const char *name,
                         const int32_t *only_if, const First &first, const Second &second = {}) {
    Grid grid = {unsigned(processors_of(context) / 2 * 2), gemm::THREADS, gemm::SHARED_BYTES, true};
    return launch(context, error, name, gemm::kernel<First, Second>, grid, only_if,
                  tile_counter(context), first, second);
}

} // namespace llmc::sm90
