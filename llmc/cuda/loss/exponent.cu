// The exponent path's work on rows, around the matmul whose epilogue is exponent.cuh.
//
// Each row's exponents are taken from one of its own logits, the label's where this rank has it.
// That needs no row max, and nothing that matters can underflow.
#include "llmc/cuda/loss/exponent.cuh"
#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

constexpr int N = 8, THREADS = WARP * WARP;
// A row's scale stays above this share of its label's gradient, which is stored divided by it.
// The other entries are below 2^56, so what that adds to them is under fp32's rounding.
constexpr float LEAST_SCALE = 0x1p-80f;

__device__ float capped(const llmc_loss &loss, float z) {
    return (loss.softcap > 0 ? loss.softcap * tanhf(z / loss.softcap) : z) / loss.temperature;
}

// By a warp.
template <typename T>
__device__ float dot(const bf16 *x, const T *other, int64_t width) {
    float sum = 0;
#pragma unroll 4
    for (int column = lane_index() * N; column < width; column += WARP * N) {
        auto a = load<N>(x + column);
        auto b = load<N>(other + column);
#pragma unroll
        for (int i = 0; i < N; i++) sum += a[i] * b[i];
    }
    return warp_sum(sum);
}

__global__ void __launch_bounds__(THREADS)
    largest_bias_kernel(const bf16 *bias, int columns, int32_t *largest) {
    float top = -INFINITY;
    int column = 0;
#pragma unroll 8
    for (int at = threadIdx.x; at < columns; at += THREADS) {
        if (float(bias[at]) > top) top = float(bias[at]), column = at;
    }
    uint64_t key = block_reduce(best_key(top, column), uint64_t(0), [](uint64_t own) {
        for (int gap = WARP / 2; gap > 0; gap /= 2) {
            own = max(own, __shfl_xor_sync(ALL_LANES, own, gap));
        }
        return own;
    });
    if (threadIdx.x == 0) *largest = column_of_key(key);
}

// A bias may mask the label with -inf, so the class with the largest bias is a second candidate.
__global__ void offsets_kernel(Rows rows, llmc_linear_logits in, Chunk chunk, const bf16 *x,
                               int64_t pitch, const int32_t *largest_bias, const float *weight_sum,
                               uint64_t *best) {
    int at = int(thread_index() / WARP), listed = chunk.first + at;
    if (at >= chunk.rows || listed >= rows.list.totals->counted) return;
    x += at * pitch;
    auto logit = [&](int column) {
        const bf16 *weight = static_cast<const bf16 *>(in.weight) + column * in.weight_stride;
        float bias = in.bias ? float(static_cast<const bf16 *>(in.bias)[column]) : 0;
        return capped(rows.loss, dot(x, weight, in.width) + bias);
    };
    int label = rows.label_column(listed);
    bool has_label = label >= 0 && label < rows.columns;
    float offset = logit(has_label ? label : 0);

    llmc_row_statistics statistics = llmc_row_empty();
    statistics.label_logit = has_label ? offset : 0;
    if (largest_bias) offset = fmaxf(offset, logit(*largest_bias));
    if (offset == -INFINITY) offset = HIDDEN;
    if (weight_sum) {
        float share = rows.loss.label_smoothing / float(rows.range.classes);
        float logit_sum = dot(x, weight_sum, in.width) + weight_sum[in.width];
        statistics.target_dot = share * logit_sum / rows.loss.temperature;
        statistics.target_mass = share * float(rows.columns);
    }
    if (lane_index() != 0) return;
    rows.exponents[listed] = {offset, {offset}, 1, 0};
    rows.list.statistics[at] = statistics;
    if (best) best[at] = 0;
}

// A thread block takes 32 rows, and a warp every 32nd block's sums. Warp i gets row i's total.
__device__ float sum_blocks(const float *block_sums, int blocks, int64_t stride, int counted) {
    __shared__ float of_warp[WARP][WARP + 1];
    int lane = lane_index(), warp = threadIdx.x / WARP, row = blockIdx.x * WARP + lane;
    float sum = 0;
#pragma unroll 8
    for (int block = warp; block < blocks && row < counted; block += WARP) {
        sum += block_sums[block * stride + row];
    }
    __syncthreads();
    of_warp[warp][lane] = sum;
    __syncthreads();
    return warp_sum(of_warp[lane][warp]);
}

// `earlier_dx` is optional: the sums of the earlier tiles, which follow an offset that has risen.
__global__ void __launch_bounds__(THREADS)
    collect_kernel(Rows rows, Chunk chunk, llmc_head_sweep sweep, int blocks, float *earlier_dx,
                   int64_t pitch) {
    int counted = min(chunk.rows, rows.list.totals->counted - chunk.first);
    llmc_row_statistics found = llmc_row_empty();
    found.others = sum_blocks(sweep.block_sums, blocks, sweep.chunk_rows, counted);
    if (sweep.block_moments) {
        found.moment = LN_2 * sum_blocks(sweep.block_moments, blocks, sweep.chunk_rows, counted);
    }
    if (thread_index() == 0) rows.list.totals->overflowed = 0;
    int at = int(thread_index() / WARP);
    if (at >= counted) return;

    llmc_exponent_row exponent = rows.exponents[chunk.first + at];
    if (earlier_dx && exponent.safe_offset > exponent.offset) {
        float rescale = expf(exponent.offset - exponent.safe_offset);
        for (int column = lane_index(); column < pitch; column += WARP) {
            earlier_dx[at * pitch + column] *= rescale;
        }
    }
    __syncwarp();
    if (lane_index() != 0) return;
    found.reference = rows.exponents[chunk.first + at].offset = exponent.safe_offset;
    llmc_row_statistics merged = llmc_row_merge(rows.list.statistics[at], found);
    if (sweep.best) {
        merged.best_logit = capped(rows.loss, logit_of_key(sweep.best[at]));
        merged.best_class = int(rows.range.first) + column_of_key(sweep.best[at]);
    }
    rows.list.statistics[at] = merged;
}

// `x` is null where there is no dweight to make.
__global__ void scale_kernel(Rows rows, Chunk chunk, Columns columns, bf16 *x, int64_t pitch,
                             ExponentTile tile) {
    int at = int(thread_index() / WARP), listed = chunk.first + at;
    if (at >= chunk.rows || listed >= rows.list.totals->counted) return;
    llmc_exponent_row row = rows.exponents[listed];
    llmc_row_gradient gradient = rows.list.gradient[listed];
    float scale = row.scale * expf((row.safe_offset - gradient.peak) - gradient.log_sum);
    int label = rows.label_column(listed) - columns.first;
    if (x && label >= 0 && label < columns.count) {
        float least = fabsf(row.label) * LEAST_SCALE;
        if (fabsf(scale) < least) scale = least;
        bf16 entry = bf16(scale != 0 ? row.label / scale : 0);
        row.label = fmaf(-scale, float(entry), row.label);
        if (lane_index() == 0) *tile.at(at, label) = entry;
    }
    __syncwarp();
    if (lane_index() == 0) {
        rows.exponents[listed].kept_scale = scale;
        rows.exponents[listed].label = row.label;
    }
    if (!x) return;
#pragma unroll 4
    for (int column = lane_index() * N; column < pitch; column += WARP * N) {
        auto values = load<N>(x + at * pitch + column);
        store(x + at * pitch + column,
              vector_of<bf16, N>([&](int i) { return values[i] * scale; }));
    }
}

struct BiasGradient {
    ExponentTile tile;
    const llmc_exponent_row *kept; // of the chunk; null where the tile holds the gradient itself
    const float *smoothing;        // optional: one value, added to every class
    float *dbias;
    int columns;
    bool add;
};

// A block sums 64 columns down the counted rows.
__global__ void __launch_bounds__(THREADS)
    dbias_kernel(BiasGradient op, Chunk chunk, const llmc_row_totals *totals) {
    constexpr int LANES = 64 / N, ROWS = THREADS / LANES;
    __shared__ float of_row[ROWS][64 + 1];
    int counted = min(chunk.rows, totals->counted - chunk.first), first = blockIdx.x * 64;
    int own_row = threadIdx.x / LANES, own_column = threadIdx.x % LANES * N;
    float sums[N] = {};
#pragma unroll 4
    for (int row = own_row; row < counted; row += ROWS) {
        auto terms = load<N>(op.tile.at(row, first + own_column));
        float scale = op.kept ? op.kept[row].kept_scale : 1;
#pragma unroll
        for (int i = 0; i < N; i++) sums[i] = fmaf(terms[i], scale, sums[i]);
    }
#pragma unroll
    for (int i = 0; i < N; i++) of_row[own_row][own_column + i] = sums[i];
    __syncthreads();

    int column = first + threadIdx.x;
    if (threadIdx.x >= 64 || column >= op.columns) return;
    float sum = op.smoothing ? *op.smoothing : 0;
    for (int row = 0; row < ROWS; row++) sum += of_row[row][threadIdx.x];
    op.dbias[column] = op.add ? op.dbias[column] + sum : sum;
}

} // namespace

llmc_status find_largest_bias(const Head &head, llmc_error *error) {
    return launch(&head.context, error, "finding the largest bias", largest_bias_kernel,
                  {1, THREADS}, static_cast<const bf16 *>(head.in.bias), head.rows.columns,
                  head.plan.largest_bias);
}

llmc_status choose_offsets(const Head &head, Chunk chunk, llmc_error *error) {
    const llmc_head_plan &plan = head.plan;
    return launch(&head.context, error, "the labels' logits", offsets_kernel, warp_each(chunk.rows),
                  head.rows, head.in, chunk, static_cast<const bf16 *>(head.sweep.x), plan.x_pitch,
                  plan.largest_bias, plan.smoothing.weight_sum, head.sweep.best);
}

llmc_status collect_sums(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    int blocks = int(llmc_ceil_div(columns.count, head.plan.summed_columns));
    return launch(&head.context, error, "summing exponents", collect_kernel,
                  {unsigned(llmc_ceil_div(chunk.rows, WARP)), THREADS}, head.rows, chunk,
                  head.sweep, blocks, columns.first > 0 ? head.sweep.dx_sums : nullptr,
                  head.plan.x_pitch);
}

llmc_status scale_exponents(const Head &head, Chunk chunk, Columns last, llmc_error *error) {
    bf16 *x = head.sweep.dweight ? static_cast<bf16 *>(head.sweep.x) : nullptr;
    return launch(&head.context, error, "scaling exponents", scale_kernel, warp_each(chunk.rows),
                  head.rows, chunk, last, x, head.plan.x_pitch, head.exponents());
}

llmc_status sum_dbias(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    const float *x_sum = head.plan.smoothing.x_sum;
    BiasGradient op = {};
    op.tile = head.exponents();
    if (head.keeps_exponents()) op.kept = head.plan.exponents + chunk.first;
    if (x_sum && chunk.first == 0) op.smoothing = x_sum + head.in.width;
    op.dbias = head.in.dbias + columns.first;
    op.columns = columns.count;
    op.add = head.in.accumulate || chunk.first > 0;
    return launch(&head.context, error, "the bias's gradient", dbias_kernel,
                  {unsigned(llmc_ceil_div(columns.count, 64)), THREADS}, op, chunk,
                  head.plan.list.totals);
}

} // namespace llmc
