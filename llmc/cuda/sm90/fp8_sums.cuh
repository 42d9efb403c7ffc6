// FP8 products with a long inner dimension and fp32 results: the gradients of weights, and both of
// the LM head's. A goes to the tensor cores through the registers, where it can be transposed or
// scaled on the way. So no wide matrix needs a transposed copy in memory.
#pragma once

#include "llmc/cuda/sizing.h"
#include "llmc/cuda/sm90/fp8_gemm.cuh"

namespace llmc::sm90::fp8_gemm {

// ---- A Reader gives a warp its 16 rows of a stage's A, 32 along k at a time.

// A is [k, m]. ldmatrix transposes pairs of bytes, which leaves a lane two neighbouring rows of the
// result, for two values of k, in each register. Those rows become its two halves.
template <bool SCALED>
struct Transposing {
    static constexpr bool TRANSPOSED = true, HAS_FACTORS = SCALED;
    static constexpr int CARRY_STEPS = 16; // the error of a weight's gradient goes no further
    uint32_t offset, factor_offset, even_bytes;

    // Lanes 2 and 3 of each four take their pairs of k in the other order, so that the eight rows
    // of each matrix lie in different banks.
    __device__ explicit Transposing(int warp) {
        int matrix = lane_index() / 8, reader = lane_index() % 8 / 2;
        int k = matrix / 2 * 16 + 4 * reader + 2 * (matrix % 2 ^ reader / 2) + lane_index() % 2;
        offset = swizzled(k, warp);
        factor_offset = lane_index() % 4 * 16;
        even_bytes = lane_index() % 4 < 2 ? 0x6420 : 0x2064;
    }

    __device__ void open(uint32_t) {}

    __device__ Fragment read(uint32_t a, uint32_t factors, int quarter) const {
        uint32_t even[4], odd[4], odd_bytes = even_bytes + 0x1111;
        Fragment loaded = load_transposed(a + offset + quarter * 32 * BOX_ROW_BYTES);
        const uint32_t *pairs = loaded.at;
        if (!SCALED) {
            return {__byte_perm(pairs[0], pairs[1], even_bytes),
                    __byte_perm(pairs[0], pairs[1], odd_bytes),
                    __byte_perm(pairs[2], pairs[3], even_bytes),
                    __byte_perm(pairs[2], pairs[3], odd_bytes)};
        }
        uint4 words = load_shared(factors + factor_offset + quarter * 32 * 2);
        uint32_t own[] = {words.x, words.y, words.z, words.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            even[i] = scale_odd_bytes(pairs[i] << 8, own[i]);
            odd[i] = scale_odd_bytes(pairs[i], own[i]);
        }
        return {__byte_perm(even[0], even[1], odd_bytes), __byte_perm(odd[0], odd[1], odd_bytes),
                __byte_perm(even[2], even[3], odd_bytes), __byte_perm(odd[2], odd[3], odd_bytes)};
    }
};

// A is [m, k], with a factor for each row of a stage. Its negative entries are left out.
struct ScalingPositive {
    static constexpr bool TRANSPOSED = false, HAS_FACTORS = true;
    static constexpr int CARRY_STEPS = 8;
    uint32_t offset, factor_offset[2], own[2];

    __device__ explicit ScalingPositive(int warp) {
        offset = 16 * warp * BOX_ROW_BYTES + fragment_offset(0);
#pragma unroll
        for (int half = 0; half < 2; half++)
            factor_offset[half] = 2 * factor_place(16 * warp + lane_index() / 4 + 8 * half);
    }

    __device__ void open(uint32_t factors) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            asm volatile("{ .reg .b16 one; ld.shared.b16 one, [%1]; mov.b32 %0, {one, one}; }"
                         : "=r"(own[half])
                         : "r"(factors + factor_offset[half])
                         : "memory");
        }
    }

    __device__ Fragment read(uint32_t a, uint32_t, int quarter) const {
        Fragment bytes = load_matrices(a + (offset ^ quarter << 5));
#pragma unroll
        for (int i = 0; i < 4; i++) bytes.at[i] = scale_bytes<true>(bytes.at[i], own[i % 2]);
        return bytes;
    }
};

// ---- The results. Their rows are the gradient's columns, so they are [n, m] if that is B.

constexpr int CLUSTER_WARPS = 2 * CONSUMER_WARPS;

// Predicated, since the tensor cores idle while a tile is stored.
template <bool ADDS>
__device__ inline void put_pair(int inside, float *to, float x, float y) {
#define LLMC_PUT(INSTRUCTION)                                                                      \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p " INSTRUCTION " [%1], {%2, %3}; }"      \
                 :                                                                                 \
                 : "r"(inside), "l"(to), "f"(x), "f"(y)                                            \
                 : "memory")
    if constexpr (ADDS) LLMC_PUT("red.global.add.v2.f32");
    if constexpr (!ADDS) LLMC_PUT("st.global.v2.f32");
#undef LLMC_PUT
}

struct Results : Fp8Sums {
    int m, n;
    bool rows_are_paired; // see Transposing
    float4 *slots; // [slots, CLUSTER_WARPS, COLUMNS / 8, WARP]: partial sums, as lanes hold them

    __device__ float4 *slot_of(int slot, int warp, int columns) const {
        return slots + (slot * CLUSTER_WARPS + warp) * (columns / 8) * WARP + lane_index();
    }

    // A lane's accumulators in `GROUPS` groups of 8 columns, from the tile's first on; four(j)
    // gives those of group j. Only one thread adds to an element, so the bits repeat.
    template <int GROUPS, bool TRANSPOSED, typename Four>
    __device__ void store(WarpTile tile, float unscale, Four four) const {
        int gap = rows_are_paired ? 1 : 8, column = tile.own_column();
        int row = tile.row + lane_index() / 4 * (rows_are_paired ? 2 : 1);
        float *first = data + (TRANSPOSED ? column * stride + row : row * stride + column);
        float *second = first + gap * stride;
        int groups[2] = {row < m ? (n - column + 7) / 8 : 0,
                         row + gap < m ? (n - column + 7) / 8 : 0};
        int64_t step = TRANSPOSED ? 8 * stride : 8;
        auto put_all = [&](auto adds) {
#pragma unroll
            for (int j = 0; j < GROUPS; j++, first += step, second += step) {
                float4 d = four(j);
                if (TRANSPOSED) d = {d.x, d.z, d.y, d.w};
                put_pair<decltype(adds)::value>(j < groups[0], first, d.x * unscale, d.y * unscale);
                put_pair<decltype(adds)::value>(j < groups[1], second, d.z * unscale,
                                                d.w * unscale);
            }
        };
        if (add) {
            put_all(std::true_type{});
        } else {
            put_all(std::false_type{});
        }
    }
};

template <Gradient GRADIENT, typename Reader, int COLUMNS_>
struct Summing {
    static constexpr int COLUMNS = COLUMNS_, COUNT = COLUMNS / 2;
    static constexpr int STAGES = COLUMNS > 224 ? 4 : 5, WARP_BYTES = 0;
    static constexpr bool TRANSPOSES = false, HAS_FACTORS = Reader::HAS_FACTORS;
    Inputs in;
    Results out;

    // Two products run, or wait their turn, while the next one's A is read.
    __device__ __forceinline__ void step(Feed<Summing> &feed, Reader &reader, float (&d)[COUNT],
                                         bool first) const {
        feed.ring.wait_until_full();
        SharedOperand<Major::K> b(feed.b(), 0);
        reader.open(feed.factors());
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            Fragment a = reader.read(feed.a(), feed.factors(), quarter);
            wgmma_fence();
            multiply<GRADIENT>(d, a, b.at(quarter), !first || quarter > 0);
            wgmma_commit();
            wgmma_wait<2>();
            if (quarter == 1 && !first) feed.release();
        }
        feed.advance();
    }

    __device__ bool is_needed() const { return true; }

    __device__ __forceinline__ void consume(Feed<Summing> feed) const {
        Reader reader(feed.warp);
        for (Item item = feed.next_item(); item.steps > 0; item = feed.next_item()) {
            float d[COUNT];
            Carries<COUNT, Reader::CARRY_STEPS> carried;
            step(feed, reader, d, true);
            int done = 1;
#pragma unroll 1
            for (int stop = carried.first_stop(feed.warp); stop + 2 < item.steps;
                 stop += carried.STEPS) {
#pragma unroll 1
                for (; done < stop; done++) step(feed, reader, d, false);
                carried.take_from(d);
            }
#pragma unroll 1
            for (; done < item.steps; done++) step(feed, reader, d, false);
            wgmma_wait<0>();
            fence_operand(d);
            feed.release();
            carried.add_to(d);

            auto four = [&](int j) {
                return float4{d[4 * j], d[4 * j + 1], d[4 * j + 2], d[4 * j + 3]};
            };
            if (item.slot >= 0) {
                float4 *slot =
                    out.slot_of(item.slot, feed.block * CONSUMER_WARPS + feed.warp, COLUMNS);
#pragma unroll
                for (int j = 0; j < COLUMNS / 8; j++) slot[j * WARP] = four(j);
            } else {
                out.template store<COLUMNS / 8, GRADIENT == Gradient::B>(feed.tile_of(item),
                                                                         in.unscale(), four);
            }
            __syncwarp();
        }
    }
};

// Adds the parts of the tiles that were cut. A block takes 8 columns of one tile.
template <bool TRANSPOSED>
__global__ void __launch_bounds__(CLUSTER_WARPS *WARP)
    add_parts_kernel(const __grid_constant__ Inputs in, Results out, int columns) {
    grid_dependency_sync();
    int tile = in.split.phases[1].first_tile + blockIdx.y, j = blockIdx.x,
        warp = threadIdx.x / WARP;
    float4 sum = {};
    for (int at = 1; at < in.split.count; at++) {
        const llmc_split_phase &phase = in.split.phases[at];
        int own = tile - phase.first_tile;
        if (own < 0 || own >= phase.tiles) continue;
#pragma unroll 4
        for (int part = 0; part < phase.parts; part++) {
            float4 terms =
                out.slot_of(phase.first_slot + part * phase.tiles + own, warp, columns)[j * WARP];
            sum = {sum.x + terms.x, sum.y + terms.y, sum.z + terms.z, sum.w + terms.w};
        }
    }
    llmc_tile_place place = llmc_place_tile(in.grid, tile);
    WarpTile own = {place.row * TILE_ROWS + 16 * warp, place.column * columns + 8 * j};
    out.store<1, TRANSPOSED>(own, in.unscale(), [&](int) { return sum; });
}

inline llmc_split split_for(const llmc_context *context, const Fp8Product &product, int columns) {
    int64_t tiles = llmc_ceil_div(product.m, TILE_ROWS) * llmc_ceil_div(product.n, columns);
    int64_t bytes = llmc_min(int64_t(context->workspace_bytes), LLMC_MATMUL_WORKSPACE);
    return llmc_split_of(clusters_of(context), int(tiles), int(llmc_ceil_div(product.k, DEPTH)),
                         int(bytes / (TILE_ROWS * columns * sizeof(float))));
}

// `in` comes with A's map, and its panels if it has them. Partial sums go to the workspace.
template <Gradient GRADIENT, typename Reader, int COLUMNS>
llmc_status sum_in_tiles(const llmc_context *context, const Fp8Product &product, Inputs in,
                         Fp8Sums sums, llmc_error *error) {
    const char *name = "a long FP8 product";
    LLMC_TRY(set_inputs(context, in, product, COLUMNS, 1, error));
    in.split = split_for(context, product, COLUMNS);
    in.a_is_transposed = Reader::TRANSPOSED;
    Results out = {sums, int(product.m), int(product.n), Reader::TRANSPOSED,
                   static_cast<float4 *>(context->workspace)};
    LLMC_TRY(launch_product(context, name, Summing<GRADIENT, Reader, COLUMNS>{in, out}, error));
    if (in.split.slots == 0) return LLMC_OK;
    Grid grid = {dim3(COLUMNS / 8, in.split.phases[1].tiles), CLUSTER_WARPS * WARP, 0, true};
    return launch(context, error, name, add_parts_kernel<GRADIENT == Gradient::B>, grid, in, out,
                  COLUMNS);
}

// With the width of tile that ends soonest.
template <Gradient GRADIENT, typename Reader>
llmc_status sum(const llmc_context *context, const Fp8Product &product, const Inputs &in,
                Fp8Sums sums, llmc_error *error) {
    constexpr int READING_A = 24; // in columns: what a step costs whatever its width
    auto time = [&](int columns) {
        return int64_t(split_for(context, product, columns).time) * (columns + READING_A);
    };
    int64_t wide = time(256), middle = time(224), narrow = time(200);
    if (wide <= llmc_min(middle, narrow))
        return sum_in_tiles<GRADIENT, Reader, 256>(context, product, in, sums, error);
    if (middle <= narrow)
        return sum_in_tiles<GRADIENT, Reader, 224>(context, product, in, sums, error);
    return sum_in_tiles<GRADIENT, Reader, 200>(context, product, in, sums, error);
}

} // namespace llmc::sm90::fp8_gemm
