// The losses' work on whole rows. A first kernel lists the counted rows, so that later ones can
// skip the rest; another turns each row's statistics into its outputs; the last sums the losses.
#include "llmc/cuda/loss/rows.cuh"

#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

constexpr int THREADS = 1024;
// The largest upstream gradient is scaled to this in fp16, which leaves a factor of 256 for the
// z-loss and the entropy, and full precision down to probabilities of 2e-7.
constexpr float SCALED_UPSTREAM = 256;

__device__ bool is_counted(int64_t label) { return label >= 0 || label == LLMC_ROW_SOFT; }

__device__ void raise(LabelFault *fault, const LabelFault &report) {
    volatile LabelFault *target = fault;
    if (target->kind != LabelFault::NONE) return;
    target->row = report.row;
    target->value = report.value;
    target->limit = report.limit;
    __threadfence_system();
    target->kind = report.kind;
}

__device__ void write_uncounted(const llmc_loss &loss, int row, bool invalid) {
    float value = invalid ? NAN : 0;
    if (loss.loss && loss.reduction == LLMC_REDUCTION_NONE) loss.loss[row] = value;
    if (loss.log_probability) loss.log_probability[row] = value;
    if (loss.entropy) loss.entropy[row] = value;
    if (loss.log_sum_exp) loss.log_sum_exp[row] = value;
    if (loss.predicted) loss.predicted[row] = -1;
    if (loss.saved && !loss.reuse_saved) static_cast<llmc_row_statistics *>(loss.saved)[row] = {};
}

// About the largest gradient that any of the row's logits can get.
__device__ float upstream_size(const llmc_loss &loss, int row, int64_t label,
                               llmc_row_shares shares) {
    float weight =
        loss.class_weights && label >= 0 ? fmaxf(1, fabsf(loss.class_weights[label])) : 1;
    weight *= fabsf(llmc_token_weight_at(&loss, row));
    float size = fabsf(llmc_loss_upstream_at(&loss, row) * shares.cross_entropy) * weight +
                 fabsf(llmc_upstream_at(loss.log_probability_upstream, row)) +
                 fabsf(llmc_upstream_at(loss.entropy_upstream, row)) +
                 fabsf(llmc_upstream_at(loss.log_sum_exp_upstream, row));
    return size / loss.temperature;
}

// One block. Each warp counts a stretch of the rows, and then lists them: the counted ones in
// order from the front, the others from the back.
__global__ void __launch_bounds__(THREADS)
    list_kernel(Rows rows, int counted_bound, bool scale_gradients, LabelFault *fault) {
    __shared__ int of_warp[WARP], first_invalid;
    const llmc_loss &loss = rows.loss;
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    int64_t stretch = llmc_round_up(llmc_ceil_div(loss.rows, WARP), WARP);
    int64_t begin = warp * stretch, end = llmc_min(loss.rows, begin + stretch);

    int counted = 0;
    double weight_sum = 0;
#pragma unroll 8
    for (int64_t row = begin + lane; row < end; row += WARP) {
        int64_t label = llmc_row_label(&loss, row, rows.range.classes);
        counted += is_counted(label);
        if (loss.class_weights && label >= 0) weight_sum += loss.class_weights[label];
    }
    counted = warp_sum(counted);
    if (lane == 0) of_warp[warp] = counted;
    if (threadIdx.x == 0) first_invalid = INT32_MAX;
    weight_sum = block_sum(weight_sum);
    int total = warp_sum(of_warp[lane]), before = warp_sum(lane < warp ? of_warp[lane] : 0);
    llmc_row_shares shares =
        llmc_shares_of(&loss, total, loss.class_weights && loss.labels ? weight_sum : total);

    constexpr int AT_ONCE = 8;
    float largest = 0;
    for (int64_t first = begin + lane; first - lane < end; first += AT_ONCE * WARP) {
        int labels[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int64_t row = first + i * WARP;
            labels[i] =
                row < end ? int(llmc_row_label(&loss, row, rows.range.classes)) : LLMC_ROW_IGNORED;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            unsigned votes = __ballot_sync(ALL_LANES, is_counted(labels[i]));
            int row = int(first + i * WARP), listed = before + __popc(votes & ((1u << lane) - 1));
            before += __popc(votes);
            if (first + i * WARP >= end) continue;
            if (!is_counted(labels[i])) {
                listed = int(loss.rows) - 1 - (row - listed);
                write_uncounted(loss, row, labels[i] == LLMC_ROW_BAD_LABEL);
                if (labels[i] == LLMC_ROW_BAD_LABEL) atomicMin(&first_invalid, row);
            } else if (scale_gradients) {
                largest = fmaxf(largest, upstream_size(loss, row, labels[i], shares));
            }
            rows.list.source[listed] = row;
            rows.list.label[listed] = labels[i];
        }
    }
    largest = block_max(largest);

    if (threadIdx.x != 0) return;
    if (first_invalid != INT32_MAX) {
        int64_t at = first_invalid + loss.shift;
        raise(fault, {LabelFault::OUT_OF_RANGE, at, loss.labels[at], rows.range.classes});
    }
    if (total > counted_bound) raise(fault, {LabelFault::TOO_MANY_ROWS, 0, total, counted_bound});
    // A power of two, so that scaling rounds nothing.
    float scale = largest > 0 && isfinite(largest)
                      ? exp2f(fminf(100, floorf(log2f(SCALED_UPSTREAM / largest))))
                      : 1;
    bool invalid = first_invalid != INT32_MAX || total > counted_bound;
    *rows.list.totals = {min(total, counted_bound), invalid, 0, shares, scale, 1 / scale, 0, 1};
}

__global__ void finish_kernel(Rows rows, Chunk chunk) {
    int at = int(thread_index()), listed = chunk.first + at;
    if (at >= chunk.rows || listed >= rows.list.totals->counted) return;
    const llmc_loss &loss = rows.loss;
    llmc_row_statistics statistics;
    if (loss.reuse_saved) {
        statistics = static_cast<const llmc_row_statistics *>(loss.saved)[rows.list.source[listed]];
    } else if (loss.shards) {
        statistics = llmc_row_empty();
        for (int64_t rank = 0; rank < rows.range.ranks; rank++) {
            statistics = llmc_row_merge(statistics, rows.list.gathered[rank * chunk.rows + at]);
        }
    } else {
        statistics = rows.list.statistics[at];
    }
    llmc_row_gradient gradient = finish_row(rows, listed, statistics);
    if (!rows.exponents) return;

    // From here on the row's entries are scale * p, but for the label's.
    llmc_exponent_row &exponent = rows.exponents[listed];
    exponent.offset = gradient.peak + gradient.log_sum;
    exponent.scale = gradient.softmax / loss.temperature;
    exponent.label = gradient.label / loss.temperature;
    if (loss.softcap > 0)
        exponent.label *= cap_slope(statistics.label_logit, loss.temperature / loss.softcap);
}

__global__ void __launch_bounds__(THREADS) reduce_kernel(Rows rows) {
    const llmc_row_totals &totals = *rows.list.totals;
    double loss = 0, correct = 0;
#pragma unroll 8
    for (int listed = threadIdx.x; listed < totals.counted; listed += THREADS) {
        loss += rows.list.loss[listed];
        if (rows.loss.accuracy) correct += rows.list.correct[listed];
    }
    loss = block_sum(loss);
    correct = block_sum(correct);
    if (threadIdx.x != 0) return;
    if (rows.loss.loss && rows.loss.reduction != LLMC_REDUCTION_NONE) {
        *rows.loss.loss = totals.invalid ? NAN : float(loss);
    }
    if (rows.loss.accuracy) *rows.loss.accuracy = float(correct / max(1, totals.counted));
}

} // namespace

llmc_status list_rows(const llmc_context *context, const Rows &rows, int64_t counted_bound,
                      bool scale_gradients, llmc_error *error) {
    return launch(context, error, "listing the loss's rows", list_kernel, {1, THREADS}, rows,
                  int(counted_bound), scale_gradients, device_of(context).fault);
}

llmc_status finish_rows(const llmc_context *context, const Rows &rows, Chunk chunk,
                        llmc_error *error) {
    const llmc_vocabulary_shards *shards = rows.loss.shards;
    if (shards && !rows.loss.reuse_saved && chunk.rows > 0) {
        int result = shards->all_gather(shards->user, rows.list.statistics, rows.list.gathered,
                                        chunk.rows * sizeof(llmc_row_statistics), context->stream);
        if (result != 0)
            return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "all_gather returned %d", result);
    }
    return launch(context, error, "finishing the loss's rows", finish_kernel,
                  thread_each(chunk.rows), rows, chunk);
}

llmc_status reduce_rows(const llmc_context *context, const Rows &rows, llmc_error *error) {
    bool reduced = rows.loss.loss && rows.loss.reduction != LLMC_REDUCTION_NONE;
    if (!reduced && !rows.loss.accuracy) return LLMC_OK;
    return launch(context, error, "reducing the loss", reduce_kernel, {1, THREADS}, rows);
}

} // namespace llmc
