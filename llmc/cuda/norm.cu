// The residual addition, fused with LayerNorm (Ba et al., 2016) or RMSNorm (Zhang and Sennrich,
// 2019): sum = x + branch; out = (sum - mean) / deviation * (weight_offset + weight) + bias, where
// RMSNorm's mean is 0.
//
// A block holds a few whole rows in registers, so that each tensor crosses memory once. A thread
// keeps the same columns throughout, and so sums its part of dweight and dbias in registers.
//
// Rows run from the last to the first: the matmul before has just left the last ones in L2, and
// the matmul after starts with the first.
//
// With FP8, both passes cast their results for the linear layer that reads them.
#include "llmc/base/random.h"
#include "llmc/cuda/column_sums.cuh"
#include "llmc/cuda/fp8/cast.cuh"
#include "llmc/cuda/operations.cuh"
#include "llmc/cuda/sizing.h"

namespace llmc {
namespace {

constexpr int MAX_THREADS = 512, MAX_WIDTH = 16384, SUMS = 3;

// A thread holds ITEMS vectors of N elements from each of ROWS rows.
template <typename Element, int N_, int ITEMS_, int ROWS_, bool ADDS_ = true>
struct Shape {
    using T = Element;
    static constexpr bool ADDS = ADDS_; // the forward pass may have a branch
    static constexpr int N = N_, ITEMS = ITEMS_, ROWS = ROWS_;
    using Values = Vector<T, N>;

    __device__ static int column(int item) { return (item * blockDim.x + threadIdx.x) * N; }

    // Zeros outside the matrix, and for a null one.
    __device__ static Values read(const void *matrix, const llmc_norm &op, int64_t row, int item) {
        if (!matrix || row >= op.rows || column(item) >= op.width) return {};
        return load<N>(static_cast<const T *>(matrix) + row * op.width + column(item));
    }
    __device__ static void write(void *matrix, const llmc_norm &op, int64_t row, int item,
                                 const Values &values) {
        if (row >= op.rows || column(item) >= op.width) return;
        store(static_cast<T *>(matrix) + row * op.width + column(item), values);
    }
};

template <typename T>
using NarrowRows = Shape<T, /*N=*/8, /*ITEMS=*/1, /*ROWS=*/2>;
// With no branch to load, it takes twice the rows to keep the memory busy.
template <typename T>
using NarrowRowsAlone = Shape<T, /*N=*/8, /*ITEMS=*/1, /*ROWS=*/4, /*ADDS=*/false>;
template <typename T, int ITEMS>
using WideRows = Shape<T, /*N=*/8, ITEMS, /*ROWS=*/1>;
template <typename T>
using UnalignedRows = Shape<T, /*N=*/1, /*ITEMS=*/32, /*ROWS=*/1>;

// Sums each value over the block with one barrier. Successive calls must alternate `turn`.
template <int COUNT>
__device__ void sum_over_block(float (&values)[COUNT], int turn) {
    __shared__ Vector<float, COUNT> of_warp[2][MAX_THREADS / WARP];
    // The lanes share out the values as they sum, which takes fewer shuffles than a sum of each.
    int gap = WARP / 2;
#pragma unroll
    for (int half = COUNT / 2; half > 0; half /= 2, gap /= 2) {
        bool upper = lane_index() & gap;
#pragma unroll
        for (int i = 0; i < half; i++) {
            float kept = upper ? values[half + i] : values[i];
            float given = upper ? values[i] : values[half + i];
            values[i] = kept + __shfl_xor_sync(ALL_LANES, given, gap);
        }
    }
    constexpr int LANES = WARP / COUNT;
    float own = warp_sum<LANES>(values[0]);
    if (lane_index() % LANES == 0) of_warp[turn][threadIdx.x / WARP].at[lane_index() / LANES] = own;
    __syncthreads();
    Vector<float, COUNT> total = of_warp[turn][0];
#pragma unroll 1
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) {
        Vector<float, COUNT> other = of_warp[turn][warp];
#pragma unroll
        for (int i = 0; i < COUNT; i++) total.at[i] += other[i];
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] = total[i];
}

// No normalized value exceeds the root of the width, so `out` has a bound, and its FP8 scale needs
// no look at the rows. Each warp leaves its columns' bound here; a barrier comes before `scale`.
template <typename S>
struct OutputBound {
    uint32_t *of_warp;

    __device__ void find(const llmc_norm &op) const {
        __nv_bfloat162 weights = {}, biases = {};
        auto take_largest = [&](__nv_bfloat162 &largest, const void *vector, int item) {
            auto values = S::read(vector, op, 0, item);
            auto *pairs = reinterpret_cast<const __nv_bfloat162 *>(&values);
#pragma unroll
            for (int i = 0; i < S::N / 2; i++) largest = __hmax2(largest, __habs2(pairs[i]));
        };
#pragma unroll
        for (int item = 0; item < S::ITEMS; item++) {
            take_largest(weights, op.weight, item);
            take_largest(biases, op.bias, item);
        }
        float gain = fabsf(op.weight_offset) + float(__hmax(weights.x, weights.y));
        float root = float(op.width) * rsqrtf(float(op.width));
        float bound = gain * root + float(__hmax(biases.x, biases.y));
        uint32_t bits = __reduce_max_sync(ALL_LANES, __float_as_uint(bound));
        if (lane_index() == 0) of_warp[threadIdx.x / WARP] = bits;
    }

    __device__ float scale(const llmc_norm &op) const {
        uint32_t own = lane_index() < int(blockDim.x / WARP) ? of_warp[lane_index()] : 0;
        float bound = __uint_as_float(__reduce_max_sync(ALL_LANES, own));
        float scale = fp8::scale_below(__fdividef(fp8::largest_value(false), bound));
        if (blockIdx.x == 0 && threadIdx.x == 0)
            *op.out_fp8.unscale = isinf(bound) ? NAN : __frcp_rn(scale);
        return scale;
    }
};

template <typename Value>
__device__ void write_fp8(const llmc_fp8_matrix &to, int64_t row, int column, bool is_gradient,
                          Value value) {
    auto *bytes = static_cast<uint8_t *>(to.values) + row * to.stride + column;
    *reinterpret_cast<uint2 *>(bytes) = fp8::cast_eight(is_gradient, value);
}

template <typename S, bool FP8>
__global__ void __launch_bounds__(MAX_THREADS) forward_kernel(llmc_norm op) {
    using T = typename S::T;
    constexpr int N = S::N, ITEMS = S::ITEMS, ROWS = S::ROWS;
    int64_t first_row = int64_t(gridDim.x - 1 - blockIdx.x) * ROWS;
    typename S::Values x[ROWS][ITEMS], branch[ROWS][ITEMS];
#pragma unroll
    for (int at = 0; at < ROWS * ITEMS; at++) {
        int r = at / ITEMS, item = at % ITEMS;
        x[r][item] = S::read(op.x, op, first_row + r, item);
        if (S::ADDS) branch[r][item] = S::read(op.branch, op, first_row + r, item);
    }

    __shared__ uint32_t bounds[MAX_THREADS / WARP];
    OutputBound<S> bound = {bounds};
    if constexpr (FP8) bound.find(op);

    float mean[ROWS] = {}, scale[ROWS] = {}, per_column = 1.0f / float(op.width);
#pragma unroll
    for (int at = 0; at < ROWS * ITEMS; at++) {
        int r = at / ITEMS, item = at % ITEMS;
        if (S::ADDS) {
            x[r][item] = vector_of<T, N>([&](int i) { return x[r][item][i] + branch[r][item][i]; });
        }
#pragma unroll
        for (int i = 0; i < N; i++) mean[r] += x[r][item][i];
        if (S::ADDS && op.branch) S::write(op.sum, op, first_row + r, item, x[r][item]);
    }
    if (op.layer_norm) sum_over_block(mean, 0);

#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        mean[r] = op.layer_norm ? mean[r] / float(op.width) : 0;
#pragma unroll
        for (int at = 0; at < ITEMS * N; at++) {
            float centered = x[r][at / N][at % N] - mean[r];
            if (S::column(at / N) < op.width) scale[r] += centered * centered;
        }
    }
    sum_over_block(scale, 1);
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        scale[r] = rsqrtf(scale[r] * per_column + op.epsilon);
        if (threadIdx.x == 0 && first_row + r < op.rows) {
            op.statistics[2 * (first_row + r)] = mean[r];
            op.statistics[2 * (first_row + r) + 1] = scale[r];
        }
    }

    float fp8_scale = FP8 ? bound.scale(op) : 1;
#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
        auto weight = S::read(op.weight, op, 0, item), bias = S::read(op.bias, op, 0, item);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            auto out = [&](int i) {
                return (x[r][item][i] - mean[r]) * scale[r] * (op.weight_offset + weight[i]) +
                       bias[i];
            };
            if (!FP8) {
                S::write(op.out, op, first_row + r, item, vector_of<T, N>(out));
            } else if (first_row + r < op.rows && S::column(item) < op.width) {
                write_fp8(op.out_fp8, first_row + r, S::column(item), false,
                          [&](int i) { return out(i) * fp8_scale; });
            }
        }
    }
}

// The FP8 scale of dx, which every block guesses from the same sample. Other blocks may have
// overwritten dresidual by now, so the sample is of the norm's own term: E5M2 has the range.
template <typename S>
__device__ float guess_dx_scale(const llmc_norm &op) {
    uint64_t bits = llmc_scramble(1 + threadIdx.x);
    int64_t row = __umulhi(uint32_t(bits), uint32_t(op.rows));
    auto dout = S::read(op.dout, op, row, 0), weight = S::read(op.weight, op, 0, 0);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < S::N; i++) sum += fabsf(dout[i] * (op.weight_offset + weight[i]));
    sum = block_sum(sum * op.statistics[2 * row + 1]);
    return fp8::guess_scale(sum / float(llmc_min(op.width, blockDim.x * S::N)));
}

// With g = dout * (weight_offset + weight) and n the normalized input:
// dx = (g - mean(g) - n * mean(g * n)) * scale.
// partial: [blocks, SUMS, width], each block's share of dweight, dbias and dx_sums.
//
// Few blocks fit, so the loop is short of instruction slots and cannot hide memory's latency: it
// moves one offset along, and prefetches the next iteration's rows.
template <typename S, bool FP8>
__global__ void __launch_bounds__(MAX_THREADS)
    backward_kernel(llmc_norm op, float *partial, fp8::Notes notes) {
    using T = typename S::T;
    constexpr int N = S::N, ITEMS = S::ITEMS, ROWS = S::ROWS;
    Vector<float, N> dweight[ITEMS] = {}, dbias[ITEMS] = {}, dx_sums[ITEMS] = {};
    float fp8_scale = FP8 ? guess_dx_scale<S>(op) : 1, amax = 0;
    typename S::Values weight[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; item++) weight[item] = S::read(op.weight, op, 0, item);

    auto *x = static_cast<const T *>(op.x), *dout = static_cast<const T *>(op.dout),
         *dresidual = static_cast<const T *>(op.dresidual);
    int rows = int(op.rows), width = int(op.width), stride = gridDim.x * ROWS;
    float per_column = 1.0f / float(width);
    int first_row = ((rows - 1) / ROWS - blockIdx.x) * ROWS;
    int64_t first = int64_t(first_row) * width, step = int64_t(stride) * width;
    for (int turn = 0; first_row >= 0; first_row -= stride, first -= step, turn ^= 1) {
        // Calls visit(r, item, its offset) for this thread's vectors.
        auto each_vector = [&](auto visit) {
#pragma unroll
            for (int at = 0; at < ROWS * ITEMS; at++) {
                int r = at / ITEMS, item = at % ITEMS;
                if (r < rows - first_row && S::column(item) < width)
                    visit(r, item, first + (r * width + S::column(item)));
            }
        };
        typename S::Values inputs[ROWS][ITEMS] = {}, upstream[ROWS][ITEMS] = {},
                           dx[ROWS][ITEMS] = {};
        each_vector([&](int r, int item, int64_t at) {
            inputs[r][item] = load<N>(x + at);
            upstream[r][item] = load<N>(dout + at);
            if (dresidual) dx[r][item] = load<N>(dresidual + at);
        });
        float mean[ROWS], scale[ROWS], sums[2 * ROWS] = {};
        const float *statistics = op.statistics + 2 * int64_t(first_row);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            mean[r] = r < rows - first_row ? statistics[2 * r] : 0;
            scale[r] = r < rows - first_row ? statistics[2 * r + 1] : 0;
        }
        if (first_row >= stride) {
            prefetch_to_l2(statistics - 2 * stride);
            each_vector([&](int, int, int64_t at) {
                prefetch_to_l2(x + (at - step));
                prefetch_to_l2(dout + (at - step));
                if (dresidual) prefetch_to_l2(dresidual + (at - step));
            });
        }

        float normed[ROWS][ITEMS][N], g[ROWS][ITEMS][N];
#pragma unroll
        for (int at = 0; at < ROWS * ITEMS * N; at++) {
            int r = at / N / ITEMS, item = at / N % ITEMS, i = at % N;
            float n = (inputs[r][item][i] - mean[r]) * scale[r], d = upstream[r][item][i];
            normed[r][item][i] = n;
            g[r][item][i] = d * (op.weight_offset + weight[item][i]);
            dweight[item].at[i] += d * n;
            dbias[item].at[i] += d;
            sums[2 * r] += g[r][item][i];
            sums[2 * r + 1] += g[r][item][i] * n;
        }
        sum_over_block(sums, turn);
        each_vector([&](int r, int item, int64_t at) {
            float shift = op.layer_norm ? sums[2 * r] * per_column : 0;
            float slope = sums[2 * r + 1] * per_column;
            auto result = [&](int i) {
                return dx[r][item][i] +
                       (g[r][item][i] - shift - normed[r][item][i] * slope) * scale[r];
            };
            store(static_cast<T *>(op.dx) + at, vector_of<T, N>(result));
            if (!FP8) return;
            write_fp8(op.dx_fp8, first_row + r, S::column(item), true, [&](int i) {
                dx_sums[item].at[i] += result(i);
                amax = fmaxf(amax, fabsf(result(i))); // the cast keeps a NaN
                return result(i) * fp8_scale;
            });
        });
    }

#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
        if (S::column(item) >= op.width) continue;
        float *own = partial + SUMS * blockIdx.x * op.width + S::column(item);
        store(own, dweight[item]);
        store(own + op.width, dbias[item]);
        if (FP8) store(own + 2 * op.width, dx_sums[item]);
    }
    if (!FP8) return;
    uint32_t bits = fp8::block_amax(__float_as_uint(amax));
    if (threadIdx.x == 0) notes.amaxes[blockIdx.x] = bits;
    if (threadIdx.x == 0 && blockIdx.x == 0) *notes.guess = fp8_scale;
}

// Calls body(shape, whether it casts to FP8, threads).
template <typename Body>
llmc_status with_shape(const llmc_norm *op, bool casts, llmc_error *error, Body body) {
    if (op->width > MAX_WIDTH) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "the GPU's norm takes widths up to %d, not %lld", MAX_WIDTH,
                         (long long)op->width);
    }
    auto run = [&](auto shape) {
        using S = decltype(shape);
        auto threads = unsigned(llmc_round_up(llmc_ceil_div(op->width, S::N * S::ITEMS), WARP));
        if constexpr (std::is_same_v<typename S::T, bf16> && S::N == 8) {
            if (casts) return body(shape, std::true_type{}, threads);
        }
        LLMC_REQUIRE(!casts, error, "a norm casts to FP8 only from aligned rows of bf16");
        return body(shape, std::false_type{}, threads);
    };
    return with_model_dtype(op->dtype, [&](auto zero) {
        using T = decltype(zero);
        return with_vector_width(
            op->width,
            [&](auto n) {
                if (n() == 1) return run(UnalignedRows<T>{});
                if (op->width > MAX_THREADS * 16) return run(WideRows<T, 4>{});
                if (op->width > MAX_THREADS * 8) return run(WideRows<T, 2>{});
                return run(NarrowRows<T>{});
            },
            op->x, op->branch, op->sum, op->weight, op->bias, op->out, op->dout, op->dresidual,
            op->dx);
    });
}

} // namespace

llmc_status norm_forward(const llmc_context *context, const llmc_norm *op, llmc_error *error) {
    return with_shape(op, op->out_fp8.values, error, [&](auto shape, auto casts, unsigned threads) {
        constexpr bool FP8 = decltype(casts)::value;
        auto run = [&](auto chosen) {
            return launch(context, error, "norm", forward_kernel<decltype(chosen), FP8>,
                          {unsigned(llmc_ceil_div(op->rows, chosen.ROWS)), threads}, *op);
        };
        if constexpr (std::is_same_v<decltype(shape), NarrowRows<bf16>> && !FP8) {
            if (!op->branch) return run(NarrowRowsAlone<bf16>{});
        }
        return run(shape);
    });
}

llmc_status norm_backward(const llmc_context *context, const llmc_norm *op, llmc_error *error) {
    const char *name = "norm backward";
    fp8::Notes notes = fp8::notes_in(context->workspace);
    float *partial = static_cast<float *>(context->workspace) + LLMC_CAST_NOTES;
    int64_t room = int64_t(context->workspace_bytes / sizeof(float)) - LLMC_CAST_NOTES;
    int64_t blocks = llmc_min(room / (SUMS * op->width), LLMC_CAST_NOTES - 1);
    LLMC_TRY(
        with_shape(op, op->dx_fp8.values, error, [&](auto shape, auto casts, unsigned threads) {
            auto kernel = backward_kernel<decltype(shape), casts()>;
            int resident;
            LLMC_TRY(
                check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, 0),
                      name, error));
            blocks = llmc_min(blocks, llmc_min(int64_t(resident) * processors_of(context),
                                               llmc_ceil_div(op->rows, 4 * shape.ROWS)));
            return launch(context, error, name, kernel, {unsigned(blocks), threads}, *op, partial,
                          notes);
        }));
    if (op->dx_fp8.values) {
        notes.count = int(blocks);
        LLMC_TRY(
            fp8::confirm(context, {true, op->rows, op->width, op->dx, op->dx_fp8}, notes, error));
    }

    // A launch takes two neighbours.
    float *outs[SUMS + 1] = {op->dweight, op->dbias, op->dx_fp8.values ? op->dx_sums : nullptr};
    for (int i = 0; i < SUMS; i++) {
        if (!outs[i]) continue;
        ColumnSums sums = {LLMC_F32, partial + i * op->width, blocks, op->width, SUMS * op->width,
                           outs[i],  op->accumulate};
        sums.next_out = outs[++i];
        LLMC_TRY(short_column_sums(context, sums, error));
    }
    return LLMC_OK;
}

} // namespace llmc
