// The exponent path's work on rows, around the product in sm90/head_exponent.cu.
//
// Each row's exponents are taken from one of its own logits, the label's where this rank has it.
// That needs no maximum, and nothing that matters can underflow.
#include "llmc/cuda/loss/head.cuh"
#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

constexpr int N = 8;
// A row's scale stays above this share of its label's gradient, which is stored divided by it.
// The other entries are below 2^56, so what that adds to them is under fp32's rounding.
constexpr float LEAST_SCALE = 0x1p-80f;

__global__ void offsets_kernel(Rows rows, llmc_linear_logits in, Chunk chunk, const bf16 *x,
                               int64_t pitch) {
    int at = int(thread_index() / WARP), listed = chunk.first + at;
    if (at >= chunk.rows || listed >= rows.list.totals->counted) return;
    int label = rows.label_column(listed);
    bool has_label = label >= 0 && label < rows.columns;
    const bf16 *weight =
        static_cast<const bf16 *>(in.weight) + (has_label ? label : 0) * in.weight_stride;
    float z = 0;
#pragma unroll 4
    for (int column = threadIdx.x % WARP * N; column < in.width; column += WARP * N) {
        auto a = load<N>(x + at * pitch + column), b = load<N>(weight + column);
#pragma unroll
        for (int i = 0; i < N; i++) z += a[i] * b[i];
    }
    z = warp_sum(z);
    if (threadIdx.x % WARP != 0) return;
    float cap = rows.loss.softcap, u = (cap > 0 ? cap * tanhf(z / cap) : z) / rows.loss.temperature;
    rows.exponents[listed] = {u, u, 1, 0};
    rows.list.statistics[at] = llmc_row_empty();
    rows.list.statistics[at].label_logit = has_label ? u : 0;
}

// block_sums: [blocks, stride]. A thread block takes 32 rows, and a warp every 32nd block's sums.
__global__ void __launch_bounds__(WARP *WARP)
    collect_kernel(Rows rows, Chunk chunk, const float *block_sums, int blocks, int64_t stride) {
    __shared__ float of_warp[WARP][WARP + 1];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, first = blockIdx.x * WARP;
    int counted = min(chunk.rows, rows.list.totals->counted - chunk.first);
    float sum = 0;
#pragma unroll 8
    for (int block = warp; block < blocks && first + lane < counted; block += WARP) {
        sum += block_sums[block * stride + first + lane];
    }
    of_warp[warp][lane] = sum;
    __syncthreads();
    sum = warp_sum(of_warp[lane][warp]);

    int at = first + warp;
    if (thread_index() == 0) rows.list.totals->overflowed = 0;
    if (lane != 0 || at >= counted) return;
    llmc_exponent_row &exponent = rows.exponents[chunk.first + at];
    llmc_row_statistics found = llmc_row_empty();
    found.reference = exponent.offset = exponent.safe_offset;
    found.others = sum;
    rows.list.statistics[at] = llmc_row_merge(rows.list.statistics[at], found);
}

__global__ void rescale_kernel(Rows rows, Chunk chunk, bf16 *x, int64_t width, int64_t pitch,
                               bf16 *panels, int64_t panel_rows) {
    int at = int(thread_index() / WARP), listed = chunk.first + at;
    if (at >= chunk.rows || listed >= rows.list.totals->counted) return;
    llmc_exponent_row exponent = rows.exponents[listed];
    llmc_row_gradient gradient = rows.list.gradient[listed];
    float scale = exponent.scale * expf((exponent.safe_offset - gradient.peak) - gradient.log_sum);
    int label = rows.label_column(listed);
    bool has_label = label >= 0 && label < rows.columns;
    float least = fabsf(exponent.label) * LEAST_SCALE;
    if (has_label && fabsf(scale) < least) scale = least;
    __syncwarp();

    if (threadIdx.x % WARP == 0) {
        bf16 entry = bf16(scale != 0 ? exponent.label / scale : 0);
        if (has_label) panels[(label / 64 * panel_rows + at) * 64 + label % 64] = entry;
        rows.exponents[listed].scale = scale;
        rows.exponents[listed].label = has_label ? fmaf(-scale, float(entry), exponent.label) : 0;
    }
#pragma unroll 4
    for (int column = threadIdx.x % WARP * N; column < width; column += WARP * N) {
        auto values = load<N>(x + at * pitch + column);
#pragma unroll
        for (int i = 0; i < N; i++) values.set(i, values[i] * scale);
        store(x + at * pitch + column, values);
    }
}

} // namespace

llmc_status exponent_statistics(const Head &head, Chunk chunk, llmc_error *error) {
    const llmc_head_plan &plan = head.plan;
    LLMC_TRY(launch(&head.context, error, "the labels' logits", offsets_kernel,
                    thread_each(int64_t(chunk.rows) * WARP), head.rows, head.in, chunk,
                    static_cast<const bf16 *>(plan.x), plan.x_pitch));
    for (int64_t first = 0; first < head.rows.columns; first += plan.summed_columns) {
        Columns columns = {int(first),
                           int(llmc_min(plan.summed_columns, head.rows.columns - first))};
        LLMC_TRY(sm90::sum_exponents(head, chunk, columns, error));
        LLMC_TRY(launch(&head.context, error, "summing exponents", collect_kernel,
                        {unsigned(llmc_ceil_div(chunk.rows, WARP)), WARP * WARP}, head.rows, chunk,
                        plan.block_sums, int(llmc_ceil_div(columns.count, LLMC_HEAD_BLOCK)),
                        plan.chunk_rows));
    }
    return LLMC_OK;
}

llmc_status rescale_exponents(const Head &head, Chunk chunk, llmc_error *error) {
    const llmc_head_plan &plan = head.plan;
    return launch(&head.context, error, "rescaling exponents", rescale_kernel,
                  thread_each(int64_t(chunk.rows) * WARP), head.rows, chunk,
                  static_cast<bf16 *>(plan.x), head.in.width, plan.x_pitch,
                  static_cast<bf16 *>(plan.tile), plan.chunk_rows);
}

} // namespace llmc
