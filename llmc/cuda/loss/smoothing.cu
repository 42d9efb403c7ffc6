// Label smoothing on the exponent path, as a correction of rank one. With r the rows' weights of
// llmc_smoothing_space, and sums over this rank's classes:
//
//     sum of a row's logits = x . weight_sum         dx[i]      += r[i] * weight_sum
//     x_sum = sum of r[i] * x[i]                     dweight[j] += x_sum
#include "llmc/cuda/column_sums.cuh"
#include "llmc/cuda/loss/head.cuh"
#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

__global__ void row_weights_kernel(Rows rows, float *row_weights) {
    const llmc_loss &loss = rows.loss;
    int64_t listed = thread_index();
    if (listed >= loss.rows) return;
    int row = rows.list.source[listed];
    float weight = 0;
    if (listed < rows.list.totals->counted) {
        float upstream = llmc_token_weight_at(&loss, row) * llmc_loss_upstream_at(&loss, row);
        float share = loss.label_smoothing / float(rows.range.classes);
        weight = -upstream * rows.list.totals->shares.cross_entropy * share / loss.temperature;
    }
    row_weights[row] = weight;
}

// A warp for each class.
__global__ void add_kernel(WeightTarget target, int classes, int width) {
    int64_t row = thread_index() / WARP;
    if (row >= classes) return;
    float *sums = static_cast<float *>(target.data) + row * target.stride;
#pragma unroll 4
    for (int column = lane_index() * 4; column < width; column += WARP * 4) {
        auto own = load<4>(sums + column), added = load<4>(target.smoothing + column);
        store(sums + column, vector_of<float, 4>([&](int i) { return own[i] + added[i]; }));
    }
}

} // namespace

llmc_status prepare_smoothing(const Head &head, llmc_error *error) {
    const llmc_linear_logits &in = head.in;
    const llmc_smoothing_space &space = head.plan.smoothing;
    const llmc_context *context = &head.context;
    int64_t rows = head.rows.loss.rows, classes = head.rows.columns;
    LLMC_TRY(launch(context, error, "the smoothing's weights", row_weights_kernel,
                    thread_each(rows), head.rows, space.row_weights));
    if (in.dx || !head.rows.loss.reuse_saved) {
        ColumnSums of_weight = {in.dtype, in.weight, classes, in.width, in.weight_stride};
        of_weight.out = space.weight_sum;
        LLMC_TRY(column_sums(context, of_weight, error));
        ColumnSums of_bias = {in.dtype, in.bias, in.bias ? classes : 0, 1, 1};
        of_bias.out = space.weight_sum + in.width;
        LLMC_TRY(column_sums(context, of_bias, error));
    }
    if (in.dweight) {
        ColumnSums of_x = {in.dtype, in.x, rows, in.width, in.x_stride, space.x_sum};
        of_x.row_weights = space.row_weights;
        LLMC_TRY(column_sums(context, of_x, error));
    }
    ColumnSums of_ones = {LLMC_F32, space.row_weights, rows, 1, 1, space.x_sum + in.width};
    return in.dbias ? column_sums(context, of_ones, error) : LLMC_OK;
}

llmc_status add_smoothing(const Head &head, const WeightTarget &target, Columns columns,
                          llmc_error *error) {
    return launch(&head.context, error, "smoothing dweight", add_kernel, warp_each(columns.count),
                  target, columns.count, int(head.in.width));
}

} // namespace llmc
