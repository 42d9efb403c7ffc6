// The residual addition, fused with LayerNorm (Ba et al., 2016) or RMSNorm (Zhang and Sennrich,
// 2019): sum = x + branch; out = (sum - mean) / deviation * (weight_offset + weight) + bias, where
// RMSNorm's mean is 0.
//
// A block holds a few whole rows in registers, so that each tensor crosses memory once. A thread
// keeps the same columns throughout, and so sums its part of dweight and dbias in registers.
//
// Rows run from the last to the first: the matmul before has just left the last ones in L2, and
// the matmul after starts with the first.
#include "llmc/cuda/column_sums.cuh"
#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

constexpr int MAX_THREADS = 512, MAX_WIDTH = 16384;

// A thread holds ITEMS vectors of N elements from each of ROWS rows.
template <typename Element, int N_, int ITEMS_, int ROWS_>
struct Shape {
    using T = Element;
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

template <typename S>
__global__ void __launch_bounds__(MAX_THREADS) forward_kernel(llmc_norm op) {
    using T = typename S::T;
    constexpr int N = S::N, ITEMS = S::ITEMS, ROWS = S::ROWS;
    int64_t first_row = int64_t(gridDim.x - 1 - blockIdx.x) * ROWS;
    typename S::Values x[ROWS][ITEMS], branch[ROWS][ITEMS];
#pragma unroll
    for (int at = 0; at < ROWS * ITEMS; at++) {
        int r = at / ITEMS, item = at % ITEMS;
        x[r][item] = S::read(op.x, op, first_row + r, item);
        branch[r][item] = S::read(op.branch, op, first_row + r, item);
    }

    float mean[ROWS] = {}, scale[ROWS] = {}, per_column = 1.0f / float(op.width);
#pragma unroll
    for (int at = 0; at < ROWS * ITEMS; at++) {
        int r = at / ITEMS, item = at % ITEMS;
        x[r][item] = vector_of<T, N>([&](int i) { return x[r][item][i] + branch[r][item][i]; });
#pragma unroll
        for (int i = 0; i < N; i++) mean[r] += x[r][item][i];
        if (op.branch) S::write(op.sum, op, first_row + r, item, x[r][item]);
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

#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
        auto weight = S::read(op.weight, op, 0, item), bias = S::read(op.bias, op, 0, item);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            auto out = [&](int i) {
                return (x[r][item][i] - mean[r]) * scale[r] * (op.weight_offset + weight[i]) +
                       bias[i];
            };
            S::write(op.out, op, first_row + r, item, vector_of<T, N>(out));
        }
    }
}

// With g = dout * (weight_offset + weight) and n the normalized input:
// dx = (g - mean(g) - n * mean(g * n)) * scale.
// partial: [blocks, 2, width], each block's share of dweight and dbias.
//
// Few blocks fit, so the loop is short of instruction slots and cannot hide memory's latency: it
// moves one offset along, and prefetches the next iteration's rows.
template <typename S>
__global__ void __launch_bounds__(MAX_THREADS) backward_kernel(llmc_norm op, float *partial) {
    using T = typename S::T;
    constexpr int N = S::N, ITEMS = S::ITEMS, ROWS = S::ROWS;
    Vector<float, N> dweight[ITEMS] = {}, dbias[ITEMS] = {};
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
        });
    }

#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
        if (S::column(item) >= op.width) continue;
        store(partial + 2 * blockIdx.x * op.width + S::column(item), dweight[item]);
        store(partial + (2 * blockIdx.x + 1) * op.width + S::column(item), dbias[item]);
    }
}

// Calls body(shape, threads).
template <typename Body>
llmc_status with_shape(const llmc_norm *op, llmc_error *error, Body body) {
    if (op->width > MAX_WIDTH) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "the GPU's norm takes widths up to %d, not %lld", MAX_WIDTH,
                         (long long)op->width);
    }
    auto run = [&](auto shape) {
        int64_t threads = llmc_ceil_div(op->width, shape.N * shape.ITEMS);
        return body(shape, unsigned(llmc_round_up(threads, WARP)));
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
    return with_shape(op, error, [&](auto shape, unsigned threads) {
        return launch(context, error, "norm", forward_kernel<decltype(shape)>,
                      {unsigned(llmc_ceil_div(op->rows, shape.ROWS)), threads}, *op);
    });
}

llmc_status norm_backward(const llmc_context *context, const llmc_norm *op, llmc_error *error) {
    const char *name = "norm backward";
    auto *partial = static_cast<float *>(context->workspace);
    int64_t blocks = int64_t(context->workspace_bytes / sizeof(float)) / (2 * op->width);
    LLMC_TRY(with_shape(op, error, [&](auto shape, unsigned threads) {
        auto kernel = backward_kernel<decltype(shape)>;
        int resident;
        LLMC_TRY(check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, 0),
                       name, error));
        blocks = llmc_min(blocks, llmc_min(int64_t(resident) * processors_of(context),
                                           llmc_ceil_div(op->rows, 4 * shape.ROWS)));
        return launch(context, error, name, kernel, {unsigned(blocks), threads}, *op, partial);
    }));

    ColumnSums sums = {LLMC_F32,      partial,     blocks,        op->width,
                       2 * op->width, op->dweight, op->accumulate};
    if (op->dweight) {
        sums.next_out = op->dbias;
    } else {
        sums.values = partial + op->width;
        sums.out = op->dbias;
    }
    return sums.out ? short_column_sums(context, sums, error) : LLMC_OK;
}

} // namespace llmc
