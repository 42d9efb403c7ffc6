// dout^T * in, as the first product of the input gradient's launch. Its tiles are few and long, and
// alone they would leave processors idle. Where they are too few even so, the rows are cut into
// parts, whose products a second kernel adds up in order.
#pragma once

#include <utility>

#include "llmc/cuda/sizing.h"
#include "llmc/cuda/sm90/linear_product.cuh"

namespace llmc::sm90 {
namespace {

// A tile goes straight from the registers into memory. It follows a long product, beside which its
// narrow stores cost little. Each element has one writer, so the atomics only save a load.
struct StoreWeightGradient : Epilogue {
    static constexpr bool HALVES_EDGE = true;
    float *out; // [rows, columns], or its transpose
    int rows, columns;
    bool transposed, add;

    template <int COUNT>
    __device__ void finish(float (&d)[COUNT], WarpTile tile, Nothing, Held &, StoreBuffer &) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int64_t row = tile.own_row(half), column = tile.own_column();
            if (row >= rows) continue;
            int64_t step = transposed ? rows : 1;
            float *own = out + column * step + (transposed ? row : row * columns);
            auto each_pair = [&](auto write) {
#pragma unroll
                for (int j = 0; j < COUNT / 4; j++, own += 8 * step) {
                    if (tile.column + 8 * j < columns)
                        write(float2{d[4 * j + 2 * half], d[4 * j + 2 * half + 1]});
                }
            };
            if (add && transposed) {
                each_pair([&](float2 x) { atomicAdd(own, x.x), atomicAdd(own + step, x.y); });
            } else if (add) {
                each_pair([&](float2 x) {
                    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(own), "f"(x.x),
                                 "f"(x.y)
                                 : "memory");
                });
            } else if (transposed) {
                each_pair([&](float2 x) { own[0] = x.x, own[step] = x.y; });
            } else {
                each_pair([&](float2 x) { *reinterpret_cast<float2 *>(own) = x; });
            }
        }
        __syncwarp();
    }
};

__global__ void add_parts_kernel(const float *parts, int count, int64_t stride, float *out,
                                 int64_t elements, bool accumulate) {
    grid_dependency_sync();
    int64_t at = 4 * (int64_t(blockIdx.x) * blockDim.x + threadIdx.x);
    if (at >= elements) return;
    auto sum = accumulate ? load<4>(out + at) : Vector<float, 4>{};
    for (int part = 0; part < count; part++) {
        auto term = load<4>(parts + part * stride + at);
#pragma unroll
        for (int i = 0; i < 4; i++) sum.at[i] += term[i];
    }
    store(out + at, sum);
}

struct WeightGradient {
    using Product = Gemm<Major::MN, Major::MN, COLUMNS, StoreWeightGradient>;
    Product product = {};
    int parts = 1;

    static int64_t padded(int64_t m, int64_t n) {
        return llmc_round_up(m, TILE_ROWS) * llmc_round_up(n, COLUMNS / 2);
    }
    static int tiles(int64_t m, int64_t n) {
        return int(llmc_ceil_div(m, TILE_ROWS) * llmc_ceil_div(n, COLUMNS));
    }
    static int64_t part_elements(const llmc_linear_backward *op) {
        return llmc_round_up(op->outputs, TILE_ROWS) * op->inputs;
    }

    // With few rows, or much padding either way round, cuBLASLt's many tile shapes win.
    static bool pays(const llmc_linear_backward *op) {
        constexpr int64_t MIN_ROWS = 8192;
        int64_t least = llmc_min(padded(op->outputs, op->inputs), padded(op->inputs, op->outputs));
        return op->rows >= MIN_ROWS &&
               1 - double(op->outputs * op->inputs) / double(least) < TOLERATED_WASTE;
    }

    // The bits must not depend on recompute_in, so a layer that could have it is also judged by a
    // launch of its own. Times are in steps.
    static int best_parts(const llmc_context *context, const llmc_linear_backward *op, int most) {
        constexpr int ADDING_LAUNCH = 6, TILES_ADDED_IN_A_STEP = 3;
        int clusters = processors_of(context) / 2, best = 1;
        llmc_tile_load din = {tiles(op->rows, op->inputs),
                              int(llmc_ceil_div(op->outputs, TILE_DEPTH))};
        int64_t best_time = INT64_MAX;
        for (int parts = 1; parts <= most; parts++) {
            llmc_tile_load own = {parts * tiles(op->outputs, op->inputs),
                                  int(llmc_ceil_div(op->rows, parts * TILE_DEPTH))};
            int64_t time = llmc_launch_time(clusters, own, din);
            if (op->activation) time = (time + llmc_launch_time(clusters, own, {})) / 2;
            if (parts > 1) time += ADDING_LAUNCH + own.tiles / TILES_ADDED_IN_A_STEP;
            if (time < best_time) best_time = time, best = parts;
        }
        return best;
    }

    // The parts' products go into what `carver` has left of the workspace.
    llmc_status set(const llmc_context *context, const llmc_linear_backward *op, llmc_carver carver,
                    llmc_error *error) {
        constexpr int64_t MAX_PARTS = 32;
        auto *partial = static_cast<float *>(llmc_carve(&carver, 1, sizeof(float)));
        int64_t bytes = llmc_min(int64_t(context->workspace_bytes), LLMC_MATMUL_WORKSPACE);
        int64_t room = (bytes - int64_t(carver.used)) / int64_t(sizeof(float)) / part_elements(op);
        parts = best_parts(context, op, int(llmc_min(room, MAX_PARTS)));

        StoreWeightGradient &out = product.out;
        out.transposed =
            parts == 1 && padded(op->inputs, op->outputs) < padded(op->outputs, op->inputs);
        Operand a = {op->dout, op->outputs}, b = {op->in, op->inputs};
        if (out.transposed) std::swap(a, b);
        LLMC_TRY(
            product.set_inputs(context, a, b, {int(a.stride)}, b.stride, {int(op->rows)}, error));
        if (parts > 1) product.split_k(parts);
        out.out = parts > 1 ? partial : op->dweight;
        out.rows = product.in.m.most, out.columns = product.in.n;
        out.add = parts == 1 && op->accumulate;
        return LLMC_OK;
    }

    llmc_status add_parts(const llmc_context *context, const llmc_linear_backward *op,
                          llmc_error *error) const {
        if (parts == 1) return LLMC_OK;
        int64_t elements = op->outputs * op->inputs;
        Grid grid = {unsigned(llmc_ceil_div(elements, 4 * 256)), 256, 0, true};
        return launch(context, error, "linear backward", add_parts_kernel, grid, product.out.out,
                      parts, part_elements(op), op->dweight, elements, op->accumulate);
    }
};

} // namespace
} // namespace llmc::sm90
