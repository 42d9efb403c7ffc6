// The row kernel: a block takes a row of logits in memory. Each thread keeps an online softmax
// (Milakov and Gimelshein, 2018) over spans of 8 columns, the block merges them, and a second pass
// writes the gradient where the logits were.
#include "llmc/cuda/loss/logits.cuh"

namespace llmc {
namespace {

constexpr int N = 8, MAX_THREADS = 512;

// A row in spans of N columns that are aligned in memory, so the first and last may stick out.
template <typename T>
struct Spans {
    T *row;
    int count;

    __device__ int first() const { return -int(reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T)); }
    __device__ bool is_whole(int at) const {
        return at >= 0 && at + N <= count && reinterpret_cast<uintptr_t>(row + at) % 16 == 0;
    }
    __device__ bool has(int column) const { return column >= 0 && column < count; }

    __device__ auto read(int at) const {
        if (is_whole(at)) return load<N>(row + at);
        decltype(load<N>(row)) values = {};
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (has(at + i)) values.at[i] = row[at + i];
        }
        return values;
    }
    __device__ void write(int at, const Vector<std::remove_const_t<T>, N> &values) const {
        if (is_whole(at)) return store(row + at, values);
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (has(at + i)) row[at + i] = values.at[i];
        }
    }
};

// One counted row. Without OPTIONS, it is a plain softmax with a temperature.
template <typename In, typename Out, bool OPTIONS>
struct Row {
    const Rows &rows;
    const LogitTile &tile;
    Spans<const In> logits;
    int label; // a column of the tile, or outside it
    const float *soft_labels;
    float per_temperature, smoothing_share;

    __device__ float logit_of(float stored, int column) const {
        if (!OPTIONS) return stored * per_temperature;
        if (rows.probabilities) return logf(stored);
        if (tile.bias)
            stored += float(static_cast<const Out *>(tile.bias)[tile.columns.first + column]);
        float cap = rows.loss.softcap;
        return (cap > 0 ? cap * tanhf(stored / cap) : stored) * per_temperature;
    }

    __device__ int class_of(int column) const {
        return int(rows.range.first) + tile.columns.first + column;
    }

    __device__ float target_of(int column) const {
        float target = smoothing_share;
        if (soft_labels) target += (1 - rows.loss.label_smoothing) * soft_labels[column];
        return rows.loss.class_weights && target != 0
                   ? target * rows.loss.class_weights[class_of(column)]
                   : target;
    }

    __device__ void add_span(llmc_row_statistics &own, int at, const Vector<In, N> &stored) const {
        bool plain = !OPTIONS && at >= 0 && at + N <= logits.count && unsigned(label - at) >= N;
        float u[N], peak = own.reference;
#pragma unroll
        for (int i = 0; i < N; i++) {
            u[i] = plain || logits.has(at + i) ? logit_of(stored[i], at + i) : -INFINITY;
            if (!plain && logits.has(at + i)) {
                if (OPTIONS) add_options(own, at + i, u[i]);
                if (at + i == label) own.label_logit = u[i], u[i] = -INFINITY;
            }
            peak = fmaxf(peak, u[i]);
        }
        llmc_row_rebase(&own, peak);
        float reference = peak == -INFINITY ? 0 : peak;
#pragma unroll
        for (int i = 0; i < N; i++) {
            float term = fast_exp2((u[i] - reference) * LOG2_E);
            own.others += term;
            if (OPTIONS && term > 0) own.moment += term * (u[i] - reference);
        }
    }

    __device__ void add_options(llmc_row_statistics &own, int column, float u) const {
        float target = target_of(column);
        if (target != 0) own.target_dot += target * u, own.target_mass += target;
        if (u > own.best_logit || own.best_class == INT32_MAX) {
            own.best_logit = u, own.best_class = class_of(column);
        }
    }

    __device__ llmc_row_statistics own_statistics() const {
        llmc_row_statistics own = llmc_row_empty();
        int step = blockDim.x * N;
        for (int at = logits.first() + threadIdx.x * N; at < logits.count; at += 2 * step) {
            auto first = logits.read(at), second = logits.read(at + step);
            add_span(own, at, first);
            if (at + step < logits.count) add_span(own, at + step, second);
        }
        return own;
    }

    __device__ float gradient_of(const llmc_row_gradient &of, float stored, int column) const {
        float u = logit_of(stored, column), log_p = (u - of.peak) - of.log_sum;
        float p = fast_exp2(log_p * LOG2_E), du = p * of.softmax;
        if (OPTIONS && p > 0) du -= p * of.entropy * log_p;
        if (column == label) du = of.label;
        if (!OPTIONS) return du * per_temperature;
        du -= of.target * target_of(column);
        if (rows.probabilities) return du == 0 ? 0 : du / stored;
        if (rows.loss.softcap > 0) du *= cap_slope(u, rows.loss.temperature / rows.loss.softcap);
        return du * per_temperature;
    }

    __device__ void write_gradient(const llmc_row_gradient &of, Spans<Out> gradient) const {
        float scale = rows.list.totals->gradient_scale;
        int step = blockDim.x * N;
        for (int start = logits.first(); start < logits.count; start += 2 * step) {
            int first = start + threadIdx.x * N;
            Vector<In, N> stored[] = {logits.read(first), logits.read(first + step)};
            // A narrower gradient lands on logits that other threads read, in this round or before.
            if (sizeof(Out) < sizeof(In)) __syncthreads();
#pragma unroll
            for (int span = 0; span < 2; span++) {
                int at = first + span * step;
                Vector<Out, N> out;
#pragma unroll
                for (int i = 0; i < N; i++) {
                    bool readable = !OPTIONS || logits.has(at + i);
                    out.set(i, readable ? scale * gradient_of(of, stored[span][i], at + i) : 0);
                }
                gradient.write(at, out);
            }
        }
    }
};

__device__ llmc_row_statistics merge_over_warp(llmc_row_statistics own) {
    for (int gap = WARP / 2; gap > 0; gap /= 2) {
        int words[sizeof own / 4];
        llmc_row_statistics other;
        memcpy(words, &own, sizeof own);
#pragma unroll
        for (int &word : words) word = __shfl_xor_sync(ALL_LANES, word, gap);
        memcpy(&other, words, sizeof other);
        own = llmc_row_merge(own, other);
    }
    return own;
}

// A block for each row.
template <typename In, typename Out, bool OPTIONS>
__global__ void __launch_bounds__(MAX_THREADS, 2)
    row_kernel(const __grid_constant__ Rows rows, const __grid_constant__ LogitTile tile,
               unsigned passes) {
    __shared__ llmc_row_gradient coefficients;
    int listed = tile.chunk.first + blockIdx.x, count = tile.columns.count;
    int64_t index = tile.callers_rows ? rows.list.source[listed] : blockIdx.x;
    Spans<Out> gradient = {static_cast<Out *>(tile.gradient) + index * tile.gradient_stride, count};
    if (listed >= rows.list.totals->counted) {
        for (int at = gradient.first() + threadIdx.x * N; (passes & WRITE_GRADIENT) && at < count;
             at += blockDim.x * N) {
            gradient.write(at, {});
        }
        return;
    }

    int label = rows.label_column(listed) - tile.columns.first;
    Row<In, Out, OPTIONS> row = {
        rows,
        tile,
        {static_cast<const In *>(tile.logits) + index * tile.stride, count},
        label,
        tile.soft_labels ? tile.soft_labels + index * tile.soft_labels_stride : nullptr,
        1 / rows.loss.temperature,
        rows.loss.label_smoothing / float(rows.range.classes)};
    if (passes & GATHER_STATISTICS) {
        auto all = block_reduce(row.own_statistics(), llmc_row_empty(), merge_over_warp);
        if (threadIdx.x == 0) {
            llmc_row_statistics &so_far = rows.list.statistics[blockIdx.x];
            so_far = tile.columns.first > 0 ? llmc_row_merge(so_far, all) : all;
            if (passes & FINISH_ROWS) coefficients = finish_row(rows, listed, so_far);
        }
    }
    if (!(passes & WRITE_GRADIENT)) return;
    if (threadIdx.x == 0 && !(passes & FINISH_ROWS)) coefficients = rows.list.gradient[listed];
    __syncthreads();
    row.write_gradient(llmc_row_gradient(coefficients), gradient);
}

bool has_options(const Rows &rows, const LogitTile &tile) {
    const llmc_loss &loss = rows.loss;
    return rows.probabilities || tile.bias || tile.soft_labels || loss.softcap > 0 ||
           loss.label_smoothing != 0 || loss.entropy || loss.entropy_upstream.values ||
           loss.predicted || loss.accuracy;
}

} // namespace

llmc_status pass_over_logits(const llmc_context *context, const Rows &rows, const LogitTile &tile,
                             unsigned passes, llmc_error *error) {
    int64_t threads =
        llmc_min(MAX_THREADS, llmc_round_up(llmc_ceil_div(tile.columns.count, 4 * N), WARP));
    return with_dtype(tile.gradient_dtype, [&](auto zero) {
        using Out = decltype(zero);
        bool options = has_options(rows, tile);
        auto kernel = options ? row_kernel<Out, Out, true> : row_kernel<Out, Out, false>;
        if (tile.dtype == LLMC_F32)
            kernel = options ? row_kernel<float, Out, true> : row_kernel<float, Out, false>;
        return launch(context, error, "the loss's row kernel", kernel,
                      {unsigned(tile.chunk.rows), unsigned(threads)}, rows, tile, passes);
    });
}

} // namespace llmc
