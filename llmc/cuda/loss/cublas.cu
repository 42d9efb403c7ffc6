// The linear cross-entropy's three products through cuBLASLt.
#include "llmc/cuda/loss/head.cuh"

namespace llmc {
namespace {

// The fast kernels need a multiple of 8 columns, so a vocabulary's last few get calls of their own.
// Calls body(columns, their offset in the tile).
template <typename Body>
llmc_status for_parts(Columns columns, Body body) {
    int even = columns.count / 8 * 8;
    if (even > 0) LLMC_TRY(body(Columns{columns.first, even}, 0));
    return even < columns.count ? body(Columns{columns.first + even, columns.count - even}, even)
                                : LLMC_OK;
}

} // namespace

llmc_status cublas_logits(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    const llmc_head_plan &plan = head.plan;
    return for_parts(columns, [&](Columns part, int offset) {
        return matmul(&head.context,
                      {head.in.dtype, chunk.rows, part.count, head.in.width, head.x(),
                       transposed(head.weight(part)),
                       llmc_element(plan.tile, plan.logits_dtype, offset), plan.tile_columns,
                       plan.logits_dtype},
                      error);
    });
}

llmc_status cublas_gradients(const Head &head, Chunk chunk, Columns columns,
                             const GradientTargets &targets, llmc_error *error) {
    const llmc_linear_logits &in = head.in;
    return for_parts(columns, [&](Columns part, int offset) {
        Operand gradient = head.gradient();
        gradient.data = llmc_element(gradient.data, in.dtype, offset);
        if (targets.dx) {
            LLMC_TRY(
                matmul(&head.context,
                       {in.dtype, chunk.rows, in.width, part.count, gradient, head.weight(part),
                        head.plan.dx, head.plan.x_pitch, LLMC_F32, targets.add_to_dx || offset > 0},
                       error));
        }
        if (!targets.dweight) return LLMC_OK;
        return matmul(&head.context,
                      {in.dtype, part.count, in.width, chunk.rows, transposed(gradient), head.x(),
                       targets.dweight + offset * targets.dweight_stride, targets.dweight_stride,
                       LLMC_F32, targets.add_to_dweight, nullptr,
                       in.dtype == LLMC_F16 ? &head.plan.list.totals->unscale : nullptr},
                      error);
    });
}

} // namespace llmc
