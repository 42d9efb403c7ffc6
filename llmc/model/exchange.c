// What data-parallel ranks exchange in a step: gradients, their norm, and sharded weights.
#include "llmc/model/model.h"

llmc_status llmc_start_reducing(llmc_model *model, int64_t first, int64_t stop, llmc_error *error) {
    for (int64_t i = first; i < stop; i++) {
        const llmc_segment *segment = &model->segments[i];
        if (segment->holding == LLMC_PRIVATE) continue;
        llmc_collective op = {segment->holding == LLMC_SHARDED ? LLMC_REDUCE_SCATTER
                                                               : LLMC_ALL_REDUCE,
                              (float *)model->gradients + segment->first, segment->piece,
                              .element_bytes = sizeof(float)};
        LLMC_TRY(llmc_group_start(model->group, op, model->layers.stream, error));
    }
    return LLMC_OK;
}

llmc_status llmc_finish_reducing(llmc_model *model, llmc_error *error) {
    model->reduced = true;
    return llmc_group_join(model->group, model->layers.stream, error);
}

static llmc_status sum_squares(llmc_model *model, llmc_error *error) {
    double *totals = model->totals;
    LLMC_TRY(model->backend->set_bytes(&model->layers, totals + LLMC_TOTAL_SQUARED_GRADIENT, 0,
                                       2 * sizeof *totals, error));
    for (int64_t i = 0; i < model->segment_count; i++) {
        const llmc_segment *segment = &model->segments[i];
        int total = segment->holding == LLMC_REPLICATED ? LLMC_TOTAL_SQUARED_GRADIENT
                                                        : LLMC_TOTAL_SQUARED_PIECES;
        llmc_sum op = {segment->piece,
                       (float *)model->gradients + llmc_piece_first(segment, model->rank),
                       .squares = true, .accumulate = true, .out = totals + total};
        if (op.count > 0) LLMC_TRY(model->backend->sum(&model->layers, &op, error));
    }
    return LLMC_OK;
}

// Replicated gradients are averaged too, so that a NaN on any one rank reaches all of them.
llmc_status llmc_total_over_ranks(llmc_model *model, double totals[LLMC_STEP_TOTALS],
                                  llmc_error *error) {
    if (!model->reduced) {
        LLMC_TRY(llmc_start_reducing(model, 0, model->segment_count, error));
        LLMC_TRY(llmc_finish_reducing(model, error));
    }
    LLMC_TRY(sum_squares(model, error));
    LLMC_TRY(model->backend->download(&model->layers, totals, model->totals,
                                      LLMC_STEP_TOTALS * sizeof *totals, error));
    LLMC_TRY(llmc_group_sum(model->group, totals, LLMC_STEP_TOTALS, error));
    totals[LLMC_TOTAL_SQUARED_GRADIENT] =
        totals[LLMC_TOTAL_SQUARED_GRADIENT] / model->ranks + totals[LLMC_TOTAL_SQUARED_PIECES];
    return LLMC_OK;
}

llmc_status llmc_start_spreading(llmc_model *model, const llmc_segment *segment,
                                 llmc_error *error) {
    if (segment->holding != LLMC_SHARDED) return LLMC_OK;
    llmc_collective op = {LLMC_ALL_GATHER,
                          llmc_element(model->weights, model->dtype, segment->first),
                          segment->piece, .element_bytes = llmc_dtype_bytes(model->dtype)};
    return llmc_group_start(model->group, op, model->layers.stream, error);
}
