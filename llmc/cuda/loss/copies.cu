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

// Rounds value(column), which gives N elements in fp32, along a row.
template <typename T, int N, typename Value>
__device__ void write_row(T *to, int64_t width, Value value) {
#pragma unroll 4
    for (int column = lane_index() * N; column < width; column += WARP * N) {
        Vector<float, N> exact = value(column);
        store(to + column, vector_of<T, N>([&](int i) { return exact[i]; }));
    }
}

template <typename T, int N>
__global__ void zero_kernel(llmc_linear_logits in, llmc_row_space list, int64_t rows) {
    int64_t listed = thread_index() / WARP;
    if (listed >= rows || listed < list.totals->counted) return;
    write_row<T, N>(static_cast<T *>(in.dx) + list.source[listed] * in.dx_stride, in.width,
                    [](int) { return Vector<float, N>{}; });
}

template <typename T, int N>
__global__ void scatter_kernel(llmc_linear_logits in, DxTerms terms, Chunk chunk, const float *sums,
                               int64_t pitch) {
    int at = int(thread_index() / WARP), listed = chunk.first + at;
    if (at >= chunk.rows || listed >= terms.list.totals->counted) return;
    DxTerms::Row row = terms.exponents ? terms.of(listed) : DxTerms::Row{};
    T *dx = static_cast<T *>(in.dx) + terms.list.source[listed] * in.dx_stride;
    write_row<T, N>(dx, in.width, [&](int column) {
        Vector<float, N> own = load<N>(sums + at * pitch + column), smoothed = {};
        if (!terms.exponents) return own;
        auto weight = load<N>(row.label_weight + column);
        if (terms.smoothing.weight_sum) smoothed = load<N>(terms.smoothing.weight_sum + column);
        return vector_of<float, N>([&](int i) {
            return own[i] * row.scale + row.label * weight[i] + row.smoothing * smoothed[i];
        });
    });
}

template <typename T, int N>
__global__ void round_kernel(llmc_linear_logits in, Columns classes, const float *sums,
                             int64_t pitch) {
    int64_t at = thread_index() / WARP;
    if (at >= classes.count) return;
    write_row<T, N>(static_cast<T *>(in.dweight) + (classes.first + at) * in.dweight_stride,
                    in.width, [&](int column) { return load<N>(sums + at * pitch + column); });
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

} // namespace

llmc_status gather_x(const Head &head, Chunk chunk, llmc_error *error) {
    return with_rows(head, head.in.dtype, head.in.x, head.in.x_stride, [&](auto zero, auto n) {
        using T = decltype(zero);
        return launch(&head.context, error, "gathering x", gather_kernel<T, n()>,
                      warp_each(chunk.rows), head.in, head.plan.list, chunk,
                      static_cast<T *>(head.sweep.x), head.plan.x_pitch);
    });
}

llmc_status scatter_dx(const Head &head, Chunk chunk, llmc_error *error) {
    return with_rows(head, head.in.dx_dtype, head.in.dx, head.in.dx_stride, [&](auto zero, auto n) {
        return launch(&head.context, error, "scattering dx", scatter_kernel<decltype(zero), n()>,
                      warp_each(chunk.rows), head.in, DxTerms(head), chunk, head.sweep.dx_sums,
                      head.plan.x_pitch);
    });
}

llmc_status zero_uncounted_dx(const Head &head, llmc_error *error) {
    int64_t rows = head.rows.loss.rows;
    return with_rows(head, head.in.dx_dtype, head.in.dx, head.in.dx_stride, [&](auto zero, auto n) {
        return launch(&head.context, error, "clearing dx", zero_kernel<decltype(zero), n()>,
                      warp_each(rows), head.in, head.plan.list, rows);
    });
}

llmc_status round_dweight(const Head &head, Columns columns, llmc_error *error) {
    const llmc_linear_logits &in = head.in;
    auto *sums = static_cast<const float *>(weight_target(head, {}, columns).data);
    return with_rows(head, in.dweight_dtype, in.dweight, in.dweight_stride, [&](auto zero, auto n) {
        return launch(&head.context, error, "rounding dweight", round_kernel<decltype(zero), n()>,
                      warp_each(columns.count), in, columns, sums, head.plan.x_pitch);
    });
}

} // namespace llmc
