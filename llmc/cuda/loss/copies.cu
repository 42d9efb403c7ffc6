// The linear cross-entropy's copies: each gives a warp one row.
#include "llmc/cuda/loss/head.cuh"
#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

// Rows past the counted ones become zeros, so that they add nothing to dweight.
template <typename T, int N>
__global__ void gather_kernel(llmc_linear_logits in, llmc_row_space list, Chunk chunk, T *gathered,
                              int64_t pitch) {
    int64_t at = thread_index() / WARP, listed = chunk.first + at;
    if (at >= chunk.rows) return;
    bool counted = listed < list.totals->counted;
    const T *x = static_cast<const T *>(in.x) + (counted ? list.source[listed] * in.x_stride : 0);
#pragma unroll 4
    for (int column = threadIdx.x % WARP * N; column < in.width; column += WARP * N) {
        store(gathered + at * pitch + column, counted ? load<N>(x + column) : Vector<T, N>{});
    }
}

template <typename T, int N>
__device__ void round_row(T *to, const float *from, int64_t width, float scale) {
#pragma unroll 4
    for (int column = threadIdx.x % WARP * N; column < width; column += WARP * N) {
        Vector<float, N> sums = from ? load<N>(from + column) : Vector<float, N>{};
        Vector<T, N> rounded;
#pragma unroll
        for (int i = 0; i < N; i++) rounded.set(i, sums[i] * scale);
        store(to + column, rounded);
    }
}

// With `sums`, writes the chunk's counted rows; without, zeroes its other rows.
template <typename T, int N>
__global__ void scatter_kernel(llmc_linear_logits in, llmc_row_space list, Chunk chunk,
                               const float *sums, int64_t pitch) {
    int64_t at = thread_index() / WARP, listed = chunk.first + at;
    if (at >= chunk.rows || (listed < list.totals->counted) != (sums != nullptr)) return;
    round_row<T, N>(static_cast<T *>(in.dx) + list.source[listed] * in.dx_stride,
                    sums ? sums + at * pitch : nullptr, in.width, list.totals->unscale);
}

template <typename T, int N>
__global__ void round_kernel(llmc_linear_logits in, Columns classes, const float *sums,
                             int64_t pitch) {
    int64_t at = thread_index() / WARP;
    if (at >= classes.count) return;
    round_row<T, N>(static_cast<T *>(in.dweight) + (classes.first + at) * in.dweight_stride,
                    sums + at * pitch, in.width, 1);
}

// Calls body(element, vector width) for one of the caller's matrices.
template <typename Body>
llmc_status with_rows(const Head &head, llmc_dtype dtype, const void *matrix, int64_t stride,
                      Body body) {
    return with_dtype(dtype, [&](auto zero) {
        return with_vector_width(
            head.in.width | stride, [&](auto n) { return body(zero, n); }, matrix);
    });
}

llmc_status scatter(const Head &head, Chunk chunk, const float *sums, llmc_error *error) {
    return with_rows(head, head.in.dx_dtype, head.in.dx, head.in.dx_stride, [&](auto zero, auto n) {
        return launch(&head.context, error, "scattering dx", scatter_kernel<decltype(zero), n()>,
                      thread_each(int64_t(chunk.rows) * WARP), head.in, head.plan.list, chunk, sums,
                      head.plan.x_pitch);
    });
}

} // namespace

llmc_status gather_x(const Head &head, Chunk chunk, llmc_error *error) {
    return with_rows(head, head.in.dtype, head.in.x, head.in.x_stride, [&](auto zero, auto n) {
        using T = decltype(zero);
        return launch(&head.context, error, "gathering x", gather_kernel<T, n()>,
                      thread_each(int64_t(chunk.rows) * WARP), head.in, head.plan.list, chunk,
                      static_cast<T *>(head.plan.x), head.plan.x_pitch);
    });
}

llmc_status scatter_dx(const Head &head, Chunk chunk, llmc_error *error) {
    return scatter(head, chunk, head.plan.dx, error);
}

llmc_status zero_uncounted_dx(const Head &head, llmc_error *error) {
    return scatter(head, {0, int(head.rows.loss.rows)}, nullptr, error);
}

llmc_status round_dweight(const Head &head, Columns columns, llmc_error *error) {
    const llmc_linear_logits &in = head.in;
    return with_rows(head, in.dweight_dtype, in.dweight, in.dweight_stride, [&](auto zero, auto n) {
        return launch(&head.context, error, "rounding dweight", round_kernel<decltype(zero), n()>,
                      thread_each(int64_t(columns.count) * WARP), in, columns, head.plan.dweight,
                      head.plan.x_pitch);
    });
}

} // namespace llmc
