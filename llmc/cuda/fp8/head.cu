// The linear cross-entropy with its two gradient matmuls in FP8, on Hopper. It is the fused sweep
// of the exponent path, so the logits come from bf16 operands, and the loss from fp32 sums.
//
// The tile holds the exponents in E5M2. A row's total is not known when they are stored, so each
// run of 128 classes gets a scale from its own sum. Once the row is finished, a factor for each run
// takes them all to one scale, on which a probability of 1 is near 2^15 and one of 2^-29 keeps all
// its bits. The matmuls apply the factors, which are powers of two, in their registers.
//
// The label's entry outweighs the rest of its row, so dx leaves it out of the matmul, and adds it
// from the bf16 weight in fp32.
#include "llmc/cuda/operations.cuh"
#include "llmc/cuda/sizing.h"
#include "llmc/cuda/sm90/fp8.cuh"

namespace llmc {
namespace {

using sm90::FP8_RUN;
using sm90::Fp8HeadSpace;

constexpr int N = 8, CERTAIN_SHIFT = 15, LEAST_SHIFT = -100;

// What takes a run from the scale that it was stored on to its row's.
__device__ __half factor_of(float run_sum, int row_shift) {
    int exponent = max(row_shift - sm90::run_shift(run_sum), -30);
    return __float2half(__int_as_float((127 + exponent) << 23));
}

// By a warp: the label's run moves to its row's scale at once, so that it can hold the label's
// entry.
__device__ void put_label(const llmc_head_sweep &sweep, int at, int label, int shift,
                          uint32_t entry) {
    int64_t run = label / FP8_RUN * sweep.chunk_rows + at;
    uint32_t factor = __half_as_ushort(factor_of(sweep.block_sums[run], shift));
    uint32_t *own = static_cast<uint32_t *>(sweep.tile) + run * WARP + lane_index();
    uint32_t word = sm90::scale_bytes(*own, factor | factor << 16);
    int bit = label % 4 * 8;
    *own = label % FP8_RUN / 4 == lane_index() ? (word & ~(0xffu << bit)) | entry << bit : word;
    __syncwarp();
    if (lane_index() == 0) sweep.block_sums[run] = ldexpf(128, -shift); // whose factor is 1
}

// A warp for each row. The products see the row's exponents times 2^shift, and `unit` times that is
// the gradient. It goes onto x for dweight, and into the row's kept_scale for dx.
__global__ void scale_rows_kernel(Rows rows, Chunk chunk, llmc_head_sweep sweep, int32_t *shifts,
                                  int width) {
    int at = int(thread_index() / WARP), listed = chunk.first + at;
    if (at >= chunk.rows || listed >= rows.list.totals->counted) return;
    llmc_exponent_row row = rows.exponents[listed];
    llmc_row_gradient gradient = rows.list.gradient[listed];
    float scale = row.scale * expf((row.safe_offset - gradient.peak) - gradient.log_sum);
    float largest = fmaxf(fabsf(row.scale), fabsf(row.label));
    int shift = LEAST_SHIFT;
    if (scale != 0) shift = max(shift, CERTAIN_SHIFT + ilogbf(scale / largest));
    float unit = shift > LEAST_SHIFT ? ldexpf(scale, -shift) : ldexpf(largest, -CERTAIN_SHIFT);

    int label = rows.label_column(listed);
    if (label >= 0 && label < rows.columns) {
        uint32_t entry = fp8::cast_pair(unit != 0 ? row.label / unit : 0, 0, true);
        put_label(sweep, at, label, shift, entry);
        // Smoothing or a z-loss can make the entry positive, and then dx's matmul does have it.
        row.label -= unit * fmaxf(0, __half2float(__ushort_as_half(uint16_t(entry << 8))));
    }
    __syncwarp();
    if (lane_index() == 0) {
        rows.exponents[listed].kept_scale = unit;
        rows.exponents[listed].label = row.label;
        shifts[at] = shift;
    }
    bf16 *x = static_cast<bf16 *>(sweep.x) + int64_t(at) * width;
#pragma unroll 4
    for (int column = lane_index() * N; column < width; column += WARP * N) {
        auto values = load<N>(x + column);
        store(x + column, vector_of<bf16, N>([&](int i) { return values[i] * unit; }));
    }
}

constexpr int RUNS_IN_A_THREAD = 8;

// A thread for each row and some runs.
__global__ void factors_kernel(const llmc_row_totals *totals, Chunk chunk, llmc_head_sweep sweep,
                               Fp8HeadSpace space) {
    int at = int(thread_index()), runs = int(sweep.tile_columns / FP8_RUN);
    bool counted = at < min(chunk.rows, totals->counted - chunk.first);
    int shift = counted ? space.shifts[at] : 0;
    float sums[RUNS_IN_A_THREAD];
#pragma unroll
    for (int i = 0; i < RUNS_IN_A_THREAD; i++) {
        int run = min(int(blockIdx.y) * RUNS_IN_A_THREAD + i, runs - 1);
        sums[i] = sweep.block_sums[run * sweep.chunk_rows + at];
    }
#pragma unroll
    for (int i = 0; i < RUNS_IN_A_THREAD; i++) {
        int run = blockIdx.y * RUNS_IN_A_THREAD + i;
        if (run >= runs) return;
        space.factors[run * sweep.chunk_rows + sm90::factor_place(at)] =
            counted ? factor_of(sums[i], shift) : __half(0);
    }
}

// The bf16 plan, with its sweep laid out again in the same bytes.
struct Plan {
    llmc_head_plan plan;
    Fp8HeadSpace space;

    // Returns the bytes that it takes.
    size_t lay_out(const llmc_linear_logits &in, llmc_carver carver, int64_t rows) {
        llmc_head_sweep &sweep = plan.sweeps[0];
        int64_t runs = sweep.tile_columns / FP8_RUN * rows;
        auto carve = [&](auto *&pointer, int64_t count, size_t bytes) {
            pointer = std::remove_reference_t<decltype(pointer)>(llmc_carve(&carver, count, bytes));
        };
        plan.summed_columns = FP8_RUN;
        sweep.chunk_rows = rows;
        carve(sweep.x, rows * in.width, sizeof(bf16));
        carve(sweep.tile, runs, FP8_RUN);
        carve(sweep.block_sums, runs, sizeof(float));
        carve(sweep.dx_sums, rows * in.width, sizeof(float));
        carve(plan.list.statistics, rows, sizeof(llmc_row_statistics));
        if (plan.list.gathered)
            carve(plan.list.gathered, plan.range.ranks * rows, sizeof(llmc_row_statistics));
        carve(space.factors, runs, sizeof(__half));
        carve(space.shifts, rows, sizeof(int32_t));
        carve(space.notes, LLMC_CAST_NOTES, sizeof(uint32_t));
        space.weight.stride = fp8::transposed_stride(in.vocabulary);
        carve(space.weight.values, in.width * space.weight.stride, 1);
        carve(space.weight.unscale, 1, sizeof(float));
        carve(space.x.values, in.width * rows, 1);
        carve(space.x.unscale, 1, sizeof(float));
        carve(sweep.scratch, int64_t(sweep.scratch_bytes), 1);
        return carver.used;
    }

    // As few chunks as fit, and so no more than in bf16. Ranks have agreed on theirs.
    bool fit(const llmc_context *context, const llmc_linear_logits &in, const llmc_loss &loss) {
        llmc_head_sweep &sweep = plan.sweeps[0];
        llmc_carver start = {static_cast<char *>(context->workspace), plan.sweeps_start};
        sweep.scratch_bytes =
            size_t(llmc_min(LLMC_MATMUL_WORKSPACE, int64_t(context->workspace_bytes / 16)));
        if (loss.shards) return lay_out(in, start, sweep.chunk_rows) <= context->workspace_bytes;
        for (int64_t chunks = 1, most = llmc_ceil_div(plan.rows, sweep.chunk_rows); chunks <= most;
             chunks++) {
            int64_t rows = llmc_round_up(llmc_ceil_div(plan.rows, chunks), LLMC_HEAD_BLOCK);
            if (lay_out(in, start, rows) <= context->workspace_bytes) return true;
        }
        return false;
    }
};

// The calls that a trainer makes.
bool serves(const llmc_head_plan &plan, const llmc_linear_logits &in, const llmc_loss &loss) {
    const llmc_head_sweep &sweep = plan.sweeps[0];
    return plan.hopper && plan.sweep_count == 1 && sweep.statistics &&
           llmc_spans_vocabulary(&plan, &sweep) && in.dx && in.dweight &&
           in.dweight_dtype == LLMC_F32 && !in.bias && !sweep.block_moments && !sweep.best &&
           in.width % 16 == 0 && in.weight_stride == in.width && !loss.reuse_saved;
}

llmc_status cast_transposed(const Head &head, const void *x, int64_t rows, llmc_fp8_matrix to,
                            void *notes, llmc_error *error) {
    fp8::Cast cast = {false, rows, head.in.width, x, {nullptr, 0, to.unscale}};
    cast.transposed = static_cast<uint8_t *>(to.values);
    return fp8::cast(&head.context, cast, notes, error);
}

llmc_status run_chunk(const Head &head, Chunk chunk, Fp8HeadSpace space, llmc_error *error) {
    const llmc_context *context = &head.context;
    const llmc_head_sweep &sweep = head.sweep;
    LLMC_TRY(gather_x(head, chunk, error));
    LLMC_TRY(choose_offsets(head, chunk, error));
    LLMC_TRY(sm90::fp8_head_exponents(head, chunk, error));
    LLMC_TRY(collect_sums(head, chunk, {0, head.rows.columns}, error));
    LLMC_TRY(finish_rows(context, head.rows, chunk, error));

    LLMC_TRY(launch(context, error, "scaling the head's rows", scale_rows_kernel,
                    warp_each(chunk.rows), head.rows, chunk, sweep, space.shifts,
                    int(head.in.width)));
    Grid grid = thread_each(chunk.rows);
    grid.blocks.y = unsigned(llmc_ceil_div(sweep.tile_columns, FP8_RUN * RUNS_IN_A_THREAD));
    LLMC_TRY(launch(context, error, "the head's factors", factors_kernel, grid,
                    head.plan.list.totals, chunk, sweep, space));
    space.x.stride = fp8::transposed_stride(chunk.rows);
    LLMC_TRY(cast_transposed(head, sweep.x, chunk.rows, space.x, space.notes, error));
    LLMC_TRY(sm90::fp8_head_gradients(head, chunk, space, error));
    return scatter_dx(head, chunk, error);
}

} // namespace

llmc_status hopper_fp8_linear_cross_entropy(const llmc_context *context,
                                            const llmc_linear_logits *logits, const llmc_loss *loss,
                                            llmc_error *error) {
    Plan own = {llmc_head_plan_of(&context->device->info, logits, loss, context->workspace), {}};
    if (!serves(own.plan, *logits, *loss) || !own.fit(context, *logits, *loss))
        return linear_cross_entropy(context, logits, loss, error);

    const llmc_head_plan &plan = own.plan;
    const llmc_head_sweep &sweep = plan.sweeps[0];
    Rows rows = {*loss, plan.list, plan.range, int(logits->vocabulary)};
    rows.exponents = plan.exponents;
    Head head = {*context, *logits, plan, sweep, rows};
    head.context.workspace = sweep.scratch;
    head.context.workspace_bytes = sweep.scratch_bytes;

    LLMC_TRY(list_rows(context, rows, plan.rows, false, error));
    LLMC_TRY(zero_uncounted_dx(head, error));
    if (plan.smoothing.row_weights) LLMC_TRY(prepare_smoothing(head, error));
    LLMC_TRY(cast_transposed(head, logits->weight, logits->vocabulary, own.space.weight,
                             own.space.notes, error));
    for (int64_t first = 0; first < plan.rows; first += sweep.chunk_rows) {
        Chunk chunk = {int(first), int(llmc_min(sweep.chunk_rows, plan.rows - first))};
        LLMC_TRY(run_chunk(head, chunk, own.space, error));
    }
    return reduce_rows(context, rows, error);
}

} // namespace llmc
