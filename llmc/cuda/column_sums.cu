// out[j] = the sum of values[i, j] over i. A tall matrix takes two launches: partial sums over
// groups of rows, then those. There are no atomics.
#include "llmc/cuda/column_sums.cuh"

#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

// A block takes LANES * N columns and every gridDim.y-th group of ROWS rows. Row y of `out` gets
// the sums of the blocks with blockIdx.y == y.
template <typename T, int N, int LANES, int ROWS>
__global__ void __launch_bounds__(LANES *ROWS) column_sums_kernel(ColumnSums op) {
    __shared__ float of_row[ROWS][LANES * N + 1];
    int lane = threadIdx.x % LANES, own_row = threadIdx.x / LANES;
    int64_t first_column = int64_t(blockIdx.x) * LANES * N, column = first_column + lane * N;
    float total[N] = {};
    const T *matrix = static_cast<const T *>(op.values) + blockIdx.z * op.columns;
    if (column < op.columns) {
#pragma unroll 8
        for (int64_t row = blockIdx.y * ROWS + own_row; row < op.rows; row += gridDim.y * ROWS) {
            auto values = load<N>(matrix + row * op.stride + column);
            float weight = op.row_weights ? op.row_weights[row] : 1;
#pragma unroll
            for (int i = 0; i < N; i++) total[i] += weight != 0 ? weight * values[i] : 0;
        }
    }
#pragma unroll
    for (int i = 0; i < N; i++) of_row[own_row][lane * N + i] = total[i];
    __syncthreads();

    column = first_column + threadIdx.x;
    if (threadIdx.x >= LANES * N || column >= op.columns) return;
    float sum = 0;
    for (int row = 0; row < ROWS; row++) sum += of_row[row][threadIdx.x];
    if (op.scale) sum *= *op.scale;
    float *out = (blockIdx.z ? op.next_out : op.out) + blockIdx.y * op.columns + column;
    *out = op.accumulate ? *out + sum : sum;
}

} // namespace

llmc_status short_column_sums(const llmc_context *context, const ColumnSums &op,
                              llmc_error *error) {
    constexpr int LANES = 16, ROWS = 32;
    return with_dtype(op.dtype, [&](auto zero) {
        return launch(context, error, "column sums",
                      column_sums_kernel<decltype(zero), 1, LANES, ROWS>,
                      {dim3(unsigned(llmc_ceil_div(op.columns, LANES)), 1, op.next_out ? 2 : 1),
                       LANES * ROWS},
                      op);
    });
}

llmc_status column_sums(const llmc_context *context, const ColumnSums &op, llmc_error *error) {
    constexpr int N = 8, ROWS = 8, BLOCKS_PER_PROCESSOR = 4;
    int64_t slices = llmc_ceil_div(op.columns, WARP * N);
    int64_t parts = llmc_min(processors_of(context) * BLOCKS_PER_PROCESSOR / slices, op.rows / 64);
    parts = llmc_min(parts, int64_t(context->workspace_bytes / sizeof(float)) / op.columns);
    if (parts < 2 || op.columns % N != 0 || op.stride % N != 0 || !is_aligned(op.values, 16)) {
        return short_column_sums(context, op, error);
    }

    ColumnSums first = op;
    first.out = static_cast<float *>(context->workspace);
    first.accumulate = false;
    LLMC_TRY(with_dtype(op.dtype, [&](auto zero) {
        return launch(context, error, "column sums",
                      column_sums_kernel<decltype(zero), N, WARP, ROWS>,
                      {dim3(unsigned(slices), unsigned(parts)), WARP * ROWS}, first);
    }));
    return short_column_sums(
        context, {LLMC_F32, first.out, parts, op.columns, op.columns, op.out, op.accumulate},
        error);
}

} // namespace llmc
