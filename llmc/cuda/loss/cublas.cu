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
    return for_parts(columns, [&](Columns part, int offset) {
        Matmul logits = {head.in.dtype, chunk.rows, part.count, head.in.width};
        logits.a = head.x();
        logits.b = transposed(head.weight(part));
        logits.out_dtype = head.plan.logits_dtype;
        logits.out = llmc_element(head.sweep.tile, logits.out_dtype, offset);
        logits.out_stride = head.sweep.tile_columns;
        return matmul(&head.context, logits, error);
    });
}

llmc_status cublas_gradients(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    const llmc_linear_logits &in = head.in;
    WeightTarget target = weight_target(head, chunk, columns);
    const float *scalars = in.dtype == LLMC_F16 ? &head.plan.list.totals->unscale : nullptr;
    LLMC_TRY(for_parts(columns, [&](Columns part, int offset) {
        Operand gradient = head.gradient();
        gradient.data = llmc_element(gradient.data, in.dtype, offset);
        if (head.sweep.dx) {
            Matmul dx = {in.dtype, chunk.rows, in.width, part.count, gradient, head.weight(part)};
            dx.out = head.sweep.dx_sums;
            dx.out_stride = head.plan.x_pitch;
            dx.out_dtype = LLMC_F32;
            dx.accumulate = part.first > 0;
            dx.scalars = scalars;
            LLMC_TRY(matmul(&head.context, dx, error));
        }
        if (!target.data) return LLMC_OK;
        Matmul dweight = {in.dtype,   part.count,           in.width,
                          chunk.rows, transposed(gradient), head.x()};
        dweight.out = static_cast<float *>(target.data) + offset * target.stride;
        dweight.out_stride = target.stride;
        dweight.out_dtype = LLMC_F32;
        dweight.accumulate = target.add;
        dweight.scalars = scalars;
        return matmul(&head.context, dweight, error);
    }));
    return target.smoothing ? add_smoothing(head, target, columns, error) : LLMC_OK;
}

} // namespace llmc
