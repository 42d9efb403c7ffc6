// Random fills and conversions.
#include "llmc/base/random.h"
#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

template <typename T>
__global__ void fill_kernel(llmc_fill op) {
    int64_t i = thread_index();
    if (i >= op.count) return;
    static_cast<T *>(op.out)[i] =
        T(fmaf(op.deviation, llmc_random_normal(op.key, op.first_index + i), op.mean));
}

template <typename From, typename To, int N>
__global__ void convert_kernel(llmc_convert op) {
    float factor = op.factor ? *op.factor : 1;
    if (op.from == op.to && factor == 1) return;
    int64_t stride = int64_t(gridDim.x) * blockDim.x * N;
    for (int64_t i = thread_index() * N; i < op.count; i += stride) {
        auto values = load<N>(static_cast<const From *>(op.from) + i);
        store(static_cast<To *>(op.to) + i,
              vector_of<To, N>([&](int j) { return values[j] * factor; }));
    }
}

} // namespace

llmc_status fill(const llmc_context *context, const llmc_fill *op, llmc_error *error) {
    return with_dtype(op->dtype, [&](auto zero) {
        return launch(context, error, "fill", fill_kernel<decltype(zero)>, thread_each(op->count),
                      *op);
    });
}

llmc_status convert(const llmc_context *context, const llmc_convert *op, llmc_error *error) {
    return with_dtype(op->from_dtype, [&](auto from) {
        return with_dtype(op->to_dtype, [&](auto to) {
            auto run = [&](auto n) {
                // Few enough blocks that a call with nothing to do ends at once.
                int64_t threads = llmc_min(op->count / n(), 1 << 22);
                return launch(context, error, "convert",
                              convert_kernel<decltype(from), decltype(to), n()>,
                              thread_each(threads), *op);
            };
            return with_vector_width(op->count, run, op->from, op->to);
        });
    });
}

} // namespace llmc
