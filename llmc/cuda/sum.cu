// Sums in double precision and in a fixed order: each block's share, then the blocks.
#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

constexpr int THREADS = 512, MAX_BLOCKS = 4096;

template <int N>
__global__ void block_sums_kernel(llmc_sum op, double *of_block) {
    double total = 0;
#pragma unroll 2
    for (int64_t i = thread_index() * N; i < op.count; i += int64_t(gridDim.x) * THREADS * N) {
        auto values = load<N>(op.values + i);
#pragma unroll
        for (int j = 0; j < N; j++)
            total = fma(double(values[j]), op.squares ? values[j] : 1.0, total);
    }
    total = block_sum(total);
    if (threadIdx.x == 0) of_block[blockIdx.x] = total;
}

__global__ void total_kernel(llmc_sum op, const double *of_block, int blocks) {
    double total = 0;
    for (int i = threadIdx.x; i < blocks; i += THREADS) total += of_block[i];
    total = block_sum(total);
    if (threadIdx.x == 0) *op.out = op.accumulate ? *op.out + total : total;
}

} // namespace

llmc_status sum(const llmc_context *context, const llmc_sum *op, llmc_error *error) {
    auto *of_block = static_cast<double *>(context->workspace);
    int blocks = int(llmc_min(MAX_BLOCKS, llmc_ceil_div(op->count, THREADS * 8)));
    LLMC_TRY(with_vector_width(
        op->count,
        [&](auto n) {
            return launch(context, error, "sum", block_sums_kernel<n()>,
                          {unsigned(blocks), THREADS}, *op, of_block);
        },
        op->values));
    return launch(context, error, "sum", total_kernel, {1, THREADS}, *op, of_block, blocks);
}

} // namespace llmc
