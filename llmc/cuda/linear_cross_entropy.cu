// The linear cross-entropy's loop: for each chunk of rows, the loss and then the gradients, a tile
// of the vocabulary at a time. loss/plan.c chooses the sizes and the kernels.
#include "llmc/cuda/column_sums.cuh"
#include "llmc/cuda/loss/head.cuh"
#include "llmc/cuda/loss/logits.cuh"
#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

// Calls body(Part{first, count}) for the pieces of [0, total).
template <typename Part, typename Body>
llmc_status for_pieces(int64_t total, int64_t piece, Body body) {
    for (int64_t first = 0; first < total; first += piece) {
        LLMC_TRY(body(Part{int(first), int(llmc_min(piece, total - first))}));
    }
    return LLMC_OK;
}

template <typename Body>
llmc_status for_chunks(const Head &head, Body body) {
    return for_pieces<Chunk>(head.plan.rows, head.plan.chunk_rows, body);
}

template <typename Body>
llmc_status for_tiles(const Head &head, Body body) {
    return for_pieces<Columns>(head.rows.columns, head.plan.tile_columns, body);
}

llmc_status pass_over_tile(const Head &head, Chunk chunk, Columns columns, unsigned passes,
                           llmc_error *error) {
    const llmc_head_plan &plan = head.plan;
    LogitTile tile = {chunk,
                      columns,
                      false,
                      plan.logits_dtype,
                      head.in.dtype,
                      plan.tile,
                      plan.tile,
                      plan.tile_columns,
                      head.gradient().stride,
                      head.in.bias,
                      nullptr,
                      0};
    return pass_over_logits(&head.context, head.rows, tile, passes, error);
}

llmc_status compute_tile(const Head &head, Chunk chunk, Columns columns, unsigned passes,
                         llmc_error *error) {
    auto logits = head.plan.path == LLMC_PATH_CUBLAS ? cublas_logits : sm90::head_logits;
    LLMC_TRY(logits(head, chunk, columns, error));
    return pass_over_tile(head, chunk, columns, passes, error);
}

// Finishes the chunk's rows. If the plan keeps the tile, it then holds the logits' gradient.
llmc_status chunk_loss(const Head &head, Chunk chunk, llmc_error *error) {
    const llmc_head_plan &plan = head.plan;
    Columns all = {0, head.rows.columns};
    if (head.rows.loss.reuse_saved) return finish_rows(&head.context, head.rows, chunk, error);
    if (plan.path == LLMC_PATH_EXPONENT) {
        LLMC_TRY(exponent_statistics(head, chunk, error));
        LLMC_TRY(finish_rows(&head.context, head.rows, chunk, error));
        return plan.keeps_tile ? rescale_exponents(head, chunk, error) : LLMC_OK;
    }
    if (plan.keeps_tile && !head.rows.loss.shards) {
        return compute_tile(head, chunk, all, GATHER_STATISTICS | FINISH_ROWS | WRITE_GRADIENT,
                            error);
    }
    LLMC_TRY(for_tiles(head, [&](Columns columns) {
        return compute_tile(head, chunk, columns, GATHER_STATISTICS, error);
    }));
    LLMC_TRY(finish_rows(&head.context, head.rows, chunk, error));
    return plan.keeps_tile ? pass_over_tile(head, chunk, all, WRITE_GRADIENT, error) : LLMC_OK;
}

llmc_status recompute_gradient(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    if (head.plan.path == LLMC_PATH_EXPONENT)
        return sm90::recompute_gradient(head, chunk, columns, error);
    return compute_tile(head, chunk, columns, WRITE_GRADIENT, error);
}

GradientTargets targets_of(const Head &head, Chunk chunk, Columns columns) {
    const llmc_linear_logits &in = head.in;
    const llmc_head_plan &plan = head.plan;
    GradientTargets targets = {in.dx != nullptr, columns.first > 0, plan.dweight, plan.x_pitch,
                               in.accumulate || chunk.first > 0};
    if (plan.dweight_sum == LLMC_DWEIGHT_WHOLE) targets.dweight += columns.first * plan.x_pitch;
    if (plan.dweight_sum == LLMC_DWEIGHT_DIRECT && in.dweight) {
        targets.dweight = static_cast<float *>(in.dweight) + columns.first * in.dweight_stride;
        targets.dweight_stride = in.dweight_stride;
    }
    return targets;
}

// From the tile of the logits' gradient. The bias's gradient goes with the weight's.
llmc_status apply_gradient(const Head &head, Chunk chunk, Columns columns, bool to_x,
                           bool to_weight, llmc_error *error) {
    GradientTargets targets = targets_of(head, chunk, columns);
    targets.dx &= to_x;
    if (!to_weight) targets.dweight = nullptr;
    auto products = head.plan.path == LLMC_PATH_CUBLAS ? cublas_gradients : sm90::head_gradients;
    LLMC_TRY(products(head, chunk, columns, targets, error));
    if (!to_weight || !head.in.dbias) return LLMC_OK;
    return column_sums(&head.context,
                       {head.in.dtype, head.plan.tile, chunk.rows, columns.count,
                        head.gradient().stride, head.in.dbias + columns.first,
                        targets.add_to_dweight, &head.plan.list.totals->unscale},
                       error);
}

llmc_status chunk_gradients(const Head &head, Chunk chunk, bool to_weight, llmc_error *error) {
    if (!head.plan.gradients || !(to_weight || head.in.dx)) return LLMC_OK;
    LLMC_TRY(for_tiles(head, [&](Columns columns) {
        if (!head.plan.keeps_tile) LLMC_TRY(recompute_gradient(head, chunk, columns, error));
        LLMC_TRY(apply_gradient(head, chunk, columns, true, to_weight, error));
        bool summed = to_weight && head.plan.dweight_sum == LLMC_DWEIGHT_BY_TILE;
        return summed ? round_dweight(head, columns, error) : LLMC_OK;
    }));
    return head.plan.dx ? scatter_dx(head, chunk, error) : LLMC_OK;
}

// A tile of dweight is summed over all chunks, and rounded, before the next one starts.
llmc_status sweep_for_dweight(const Head &head, llmc_error *error) {
    return for_tiles(head, [&](Columns columns) {
        LLMC_TRY(for_chunks(head, [&](Chunk chunk) {
            LLMC_TRY(gather_x(head, chunk, error));
            LLMC_TRY(recompute_gradient(head, chunk, columns, error));
            return apply_gradient(head, chunk, columns, false, true, error);
        }));
        return round_dweight(head, columns, error);
    });
}

} // namespace

llmc_status linear_cross_entropy(const llmc_context *context, const llmc_linear_logits *logits,
                                 const llmc_loss *loss, llmc_error *error) {
    llmc_head_plan plan =
        llmc_head_plan_of(&context->device->info, logits, loss, context->workspace);
    Head head = {*context,
                 *logits,
                 plan,
                 {*loss, plan.list, plan.range, int(logits->vocabulary), false,
                  plan.path == LLMC_PATH_EXPONENT ? plan.exponents : nullptr}};
    head.context.workspace = plan.scratch;
    head.context.workspace_bytes = plan.scratch_bytes;

    LLMC_TRY(list_rows(context, head.rows, plan.rows, logits->dtype == LLMC_F16, error));
    if (logits->dx) LLMC_TRY(zero_uncounted_dx(head, error));
    LLMC_TRY(for_chunks(head, [&](Chunk chunk) {
        LLMC_TRY(gather_x(head, chunk, error));
        LLMC_TRY(chunk_loss(head, chunk, error));
        return chunk_gradients(head, chunk, !plan.second_sweep, error);
    }));
    if (plan.second_sweep) LLMC_TRY(sweep_for_dweight(head, error));
    if (plan.dweight_sum == LLMC_DWEIGHT_WHOLE)
        LLMC_TRY(round_dweight(head, {0, head.rows.columns}, error));
    return reduce_rows(context, head.rows, error);
}

} // namespace llmc
