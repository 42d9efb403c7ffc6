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

template <typename From, typename To>
__global__ void convert_kernel(const From *from, To *to, int64_t count) {
    int64_t i = thread_index();
    if (i < count) to[i] = To(float(from[i]));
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
            using From = decltype(from);
            using To = decltype(to);
            return launch(context, error, "convert", convert_kernel<From, To>,
                          thread_each(op->count), static_cast<const From *>(op->from),
                          static_cast<To *>(op->to), op->count);
        });
    });
}

} // namespace llmc
