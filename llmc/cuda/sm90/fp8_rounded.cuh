// FP8 products with many tiles and rounded results: a layer's output, and its input's gradient.
//
// The tensor cores idle only while a tile is rounded to bf16 in the registers. The epilogue does
// the rest in pieces, beside the next tile's steps. An Out has the constants PIECES and HALVES_EDGE
// (it also takes the first half of a tile alone), a State that derives from Held, and these:
//     bool is_needed() const;
//     State start(float unscale, StoreBuffer, WarpTile first) const;
//     void take(State &, WarpTile) const;  // once a tile has been rounded
//     template <int PIECE> void piece(State &, WarpTile, WarpTile next) const; // or {-1, 0}
//     void end(State &) const;
#pragma once

#include "llmc/base/random.h"
#include "llmc/cuda/activation.cuh"
#include "llmc/cuda/sm90/fp8_gemm.cuh"

namespace llmc::sm90::fp8_gemm {

constexpr int FRAGMENTS = 16; // across a tile

// A warp's rows of a tile, not yet unscaled.
struct Held {
    Fragment at[FRAGMENTS];
    StoreBuffer store_buffer;
};

template <Gradient GRADIENT, typename Out>
struct Rounding {
    static constexpr int COLUMNS = 256, STAGES = 4, WARP_BYTES = StoreBuffer::BYTES;
    static constexpr int PIECES = Out::PIECES;
    static constexpr bool TRANSPOSES = GRADIENT == Gradient::A, HAS_FACTORS = false;
    // Up to here a sum goes without carries: an input's gradient then shrinks by under 1% at worst.
    static constexpr int SHORT_STEPS = GRADIENT == Gradient::A ? 13 : 16;
    using State = typename Out::State;
    Inputs in;
    Out out;
    int n;
    int full_steps; // one more step, if there is one, is at most half as deep
    int gap;        // steps with no piece, after each that has one
    bool carries, staggered;

    // Leaves this step's products running, and frees the stage of the one before.
    template <int QUARTERS = 4, int COUNT>
    __device__ __forceinline__ void step(Feed<Rounding> &feed, float (&d)[COUNT],
                                         bool first = false) const {
        if (!first) feed.ring.wait_until_full();
        SharedOperand<Major::K> a(feed.a() + feed.warp / 4 * A_BYTES / 2, 0), b(feed.b(), 0);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < QUARTERS; i++) multiply<GRADIENT>(d, a.at(i), b.at(i), !first || i > 0);
        wgmma_commit();
        wgmma_wait<1>();
        if (!first) feed.release();
        feed.advance();
    }

    // The first WIDTH columns of a tile, beside the pieces of the `last` one, if there is one.
    template <int WIDTH>
    __device__ __forceinline__ void compute(Feed<Rounding> &feed, WarpTile tile, WarpTile last,
                                            State &state) const {
        float d[WIDTH / 2];
        // The second warpgroup runs a step behind, so that each rounds while the other multiplies.
        if (staggered && feed.warp >= 4) named_sync(1, 2 * WARPGROUP);
        unroll<0, PIECES>([&](auto piece) {
            step(feed, d, piece() == 0);
            if (piece() == 0 && staggered && feed.warp < 4) named_arrive(1, 2 * WARPGROUP);
            if (last.row >= 0) out.template piece<piece()>(state, last, tile);
#pragma unroll 1
            for (int i = 0; i < gap; i++) step(feed, d);
        });
        Carries<WIDTH / 2, 8> carried;
        static_assert(PIECES <= carried.EARLIEST);
        int done = PIECES * (1 + gap);
#pragma unroll 1
        for (int stop = carried.first_stop(feed.warp); carries && stop + 2 < full_steps;
             stop += carried.STEPS) {
#pragma unroll 1
            for (; done < stop; done++) step(feed, d);
            carried.take_from(d);
        }
#pragma unroll 1
        for (; done < full_steps; done++) step(feed, d);
        if (full_steps < in.steps) step<2>(feed, d);
        wgmma_wait<0>();
        fence_operand(d);
        feed.release();
        if (carries) carried.add_to(d);
#pragma unroll
        for (int i = 0; i < FRAGMENTS; i++)
            state.at[i] = i < WIDTH / 16 ? fragment_of<bf16>(d + 8 * i) : Fragment{};
        out.take(state, tile);
    }

    __device__ bool is_needed() const { return out.is_needed(); }

    __device__ __forceinline__ void consume(Feed<Rounding> feed) const {
        float unscale = in.unscale();
        Item item = feed.next_item();
        if (item.steps == 0) return;
        State state = out.start(unscale, feed.store_buffer(), feed.tile_of(item));
        WarpTile last = {-1, 0};
        for (; item.steps > 0; item = feed.next_item()) {
            WarpTile tile = feed.tile_of(item);
            if (Out::HALVES_EDGE && n - tile.column <= COLUMNS / 2) {
                compute<Out::HALVES_EDGE ? COLUMNS / 2 : COLUMNS>(feed, tile, last, state);
            } else {
                compute<COLUMNS>(feed, tile, last, state);
            }
            last = tile;
        }
        unroll<0, PIECES>([&](auto piece) { out.template piece<piece()>(state, last, {-1, 0}); });
        out.end(state);
        state.store_buffer.drain();
    }

    llmc_status set(const llmc_context *context, const Fp8Product &product, llmc_error *error) {
        // Where B is wide and too large for L2, a band of A stays there instead while B streams by.
        constexpr int64_t CACHED_BYTES = 12 << 20, WIDE = 4096, LEAST_BAND = 8, MAX_BAND = 64;
        int64_t band =
            llmc_min(MAX_BAND, llmc_max(LEAST_BAND, CACHED_BYTES / (TILE_ROWS * product.k)));
        if (product.n <= WIDE || product.n * product.k <= CACHED_BYTES) band = 1;
        LLMC_TRY(set_inputs(context, in, product, COLUMNS, int(band), error));

        n = int(product.n);
        in.steps = max(in.steps, PIECES); // each piece needs a step, if only of zeros
        in.split = llmc_whole_tiles(clusters_of(context), in.grid.rows * in.grid.columns, in.steps);
        full_steps = max(int((product.k + DEPTH / 2 - 1) / DEPTH), PIECES);
        carries = in.steps > SHORT_STEPS;
        gap = carries ? 0 : full_steps / PIECES - 1;
        // In a tile no longer than the ring, the first warpgroup could lap the second.
        staggered = in.steps > STAGES;
        return map_bytes(context, &in.a, product.a, product.m, product.k, BLOCK_ROWS, error);
    }
};

// ---- An epilogue that casts needs its scale first, so a small kernel samples its results.

constexpr int SAMPLE_BLOCKS = 128, SAMPLE_WARPS = 8;

template <bool IS_GRADIENT>
__device__ inline float2 pair_of_bytes(uint32_t bytes) {
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t(bytes),
                                                     IS_GRADIENT ? __NV_E5M2 : __NV_E4M3));
}

// One element of a product, by a warp.
template <bool A_IS_GRADIENT>
__device__ inline float element_of(const Fp8Product &product, int row, int column) {
    auto *a = static_cast<const uint8_t *>(product.a.values) + row * product.a.stride;
    auto *b = static_cast<const uint8_t *>(product.b.values) + column * product.b.stride;
    float unscale = *product.a.unscale * *product.b.unscale, sum = 0;
#pragma unroll 4
    for (int k = 16 * lane_index(); k < product.k; k += 16 * WARP) {
        auto of_a = load<8>(reinterpret_cast<const uint16_t *>(a + k));
        auto of_b = load<8>(reinterpret_cast<const uint16_t *>(b + k));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float2 x = pair_of_bytes<A_IS_GRADIENT>(of_a.at[i]),
                   y = pair_of_bytes<false>(of_b.at[i]);
            sum += x.x * y.x + x.y * y.y;
        }
    }
    return warp_sum(sum) * unscale;
}

// The first try's notes, with the blocks' sums of the sample after them.
struct SampledNotes : fp8::Notes {
    __device__ float *sums() const { return reinterpret_cast<float *>(amaxes + 1); }

    // Every warp finds the same.
    __device__ float guess_scale() const {
        float sum = 0;
#pragma unroll
        for (int i = lane_index(); i < SAMPLE_BLOCKS; i += WARP) sum += sums()[i];
        float scale = fp8::guess_scale(warp_sum(sum) / (SAMPLE_BLOCKS * SAMPLE_WARPS));
        if (threadIdx.x == 0) *guess = scale; // in each block, since any may be left with no tile
        return scale;
    }

    __device__ void note_amax(float own) const {
        uint32_t bits = __reduce_max_sync(ALL_LANES, fp8::magnitude_bits(own));
        if (lane_index() == 0) atomicMax(amaxes, bits);
    }
};

// A warp finds sample.magnitude(row, column) at one place of a matrix `width` wide.
template <typename Sample>
__global__ void __launch_bounds__(SAMPLE_WARPS *WARP)
    sample_kernel(Sample sample, int width, SampledNotes notes) {
    grid_dependency_sync();
    uint64_t bits = llmc_scramble(1 + blockIdx.x * SAMPLE_WARPS + threadIdx.x / WARP);
    float own = sample.magnitude(__umulhi(uint32_t(bits), uint32_t(sample.product.m)),
                                 __umulhi(uint32_t(bits >> 32), width));
    float sum = block_sum(lane_index() == 0 ? own : 0);
    if (threadIdx.x != 0) return;
    notes.sums()[blockIdx.x] = sum;
    if (blockIdx.x == 0) *notes.amaxes = 0;
}

template <typename Sample>
llmc_status draw_sample(const llmc_context *context, const Sample &sample, int64_t width,
                        fp8::Notes notes, llmc_error *error) {
    return launch(context, error, "sampling for an FP8 scale", sample_kernel<Sample>,
                  {SAMPLE_BLOCKS, SAMPLE_WARPS * WARP, 0, true}, sample, int(width),
                  SampledNotes{notes});
}

} // namespace llmc::sm90::fp8_gemm
