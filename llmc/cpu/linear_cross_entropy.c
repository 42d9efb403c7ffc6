// Cross-entropy fused with the head's matmul, on tiles of counted rows by classes. A tile that
// spans the vocabulary becomes its own gradient; narrower ones are made a second time.
#include <inttypes.h>

#include "llmc/cpu/gemm.h"
#include "llmc/cpu/head_plan.h"

typedef struct head_tile {
    const llmc_linear_logits *op;
    llmc_head_plan plan;
    llmc_head_buffers buffers;
    int64_t first_slot, rows;
    int64_t first_column, columns;
} head_tile;

// Moves to a chunk and gathers its rows of x. False past the last one.
static bool select_rows(head_tile *tile, int64_t first_slot) {
    const llmc_linear_logits *op = tile->op;
    const llmc_loss_run *run = &tile->buffers.run;
    tile->first_slot = first_slot;
    tile->rows = llmc_min(tile->plan.chunk_rows, run->counted - first_slot);
#pragma omp parallel for if (tile->rows * op->width > LLMC_PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < tile->rows; i++) {
        const void *x = llmc_element(op->x, op->dtype, run->rows[first_slot + i] * op->x_stride);
        llmc_widen(run->kernels, x, op->dtype, op->width, tile->buffers.x + i * op->width);
    }
    return tile->rows > 0;
}

static bool select_columns(head_tile *tile, int64_t first_column) {
    tile->first_column = first_column;
    tile->columns = llmc_min(tile->plan.tile_columns, tile->op->vocabulary - first_column);
    return tile->columns > 0;
}

static llmc_matrix weight_of(const head_tile *tile) {
    const llmc_linear_logits *op = tile->op;
    return llmc_matrix_from(llmc_rows_of(op->weight, op->dtype, op->weight_stride),
                            tile->first_column, 0);
}

static llmc_matrix x_of(const head_tile *tile) {
    return llmc_rows_of(tile->buffers.x, LLMC_F32, tile->op->width);
}

static llmc_matrix logits_of(const head_tile *tile) {
    return llmc_rows_of(tile->buffers.logits, LLMC_F32, tile->buffers.logits_stride);
}

static void make_logits(const head_tile *tile) {
    const llmc_linear_logits *op = tile->op;
    llmc_gemm gemm = {.rows = tile->rows,
                      .columns = tile->columns,
                      .depth = op->width,
                      .a = x_of(tile),
                      .b = llmc_transposed(weight_of(tile)),
                      .c = tile->buffers.logits,
                      .c_stride = tile->buffers.logits_stride};
    if (op->bias) gemm.bias = llmc_element(op->bias, op->dtype, tile->first_column);
    llmc_gemm_parallel(tile->buffers.run.kernels, &gemm);
}

// Either takes the logits into the statistics, or replaces them by their gradient.
static void pass_over_logits(const head_tile *tile, bool differentiates) {
#pragma omp parallel for if (tile->rows * tile->columns > LLMC_PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < tile->rows; i++) {
        float *values = tile->buffers.logits + i * tile->buffers.logits_stride;
        llmc_row_logits logits = {tile->first_slot + i, tile->first_column, tile->columns, values,
                                  LLMC_F32};
        if (differentiates) {
            llmc_loss_gradient(&tile->buffers.run, logits, values);
        } else {
            llmc_loss_gather(&tile->buffers.run, logits);
        }
    }
}

static void add_to_dx(const head_tile *tile) {
    int64_t width = tile->op->width;
    llmc_gemm gemm = {.rows = tile->rows,
                      .columns = width,
                      .depth = tile->columns,
                      .a = logits_of(tile),
                      .b = weight_of(tile),
                      .c = tile->buffers.dx + (tile->plan.whole_dx ? tile->first_slot * width : 0),
                      .c_stride = width,
                      .accumulate = tile->first_column > 0};
    llmc_gemm_parallel(tile->buffers.run.kernels, &gemm);
}

static void add_to_parameters(const head_tile *tile) {
    const llmc_linear_logits *op = tile->op;
    bool accumulate = op->accumulate || tile->first_slot > 0;
    if (op->dbias) {
        llmc_sum_columns(tile->buffers.logits, tile->rows, tile->columns,
                         tile->buffers.logits_stride, op->dbias + tile->first_column, accumulate);
    }
    if (!op->dweight) return;
    llmc_gemm gemm = {.rows = tile->columns,
                      .columns = op->width,
                      .depth = tile->rows,
                      .a = llmc_transposed(logits_of(tile)),
                      .b = x_of(tile),
                      .c = tile->buffers.dweight,
                      .c_stride = op->width,
                      .accumulate = accumulate};
    if (tile->plan.dweight_sums == LLMC_DWEIGHT_IN_PLACE) {
        gemm.c = (float *)op->dweight + tile->first_column * op->dweight_stride;
        gemm.c_stride = op->dweight_stride;
    }
    llmc_gemm_parallel(tile->buffers.run.kernels, &gemm);
}

static void store_dx(const head_tile *tile, int64_t first_slot, int64_t count) {
    const llmc_linear_logits *op = tile->op;
#pragma omp parallel for if (count * op->width > LLMC_PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < count; i++) {
        int64_t row = tile->buffers.run.rows[first_slot + i];
        llmc_narrow(tile->buffers.dx + i * op->width, op->width,
                    llmc_element(op->dx, op->dx_dtype, row * op->dx_stride), op->dx_dtype);
    }
}

static void store_dweight(const head_tile *tile, int64_t first_class, int64_t count) {
    const llmc_linear_logits *op = tile->op;
#pragma omp parallel for if (count * op->width > LLMC_PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < count; i++) {
        int64_t index = (first_class + i) * op->dweight_stride;
        llmc_narrow(tile->buffers.dweight + i * op->width, op->width,
                    llmc_element(op->dweight, op->dweight_dtype, index), op->dweight_dtype);
    }
}

static void differentiate_chunk(head_tile *tile) {
    const llmc_linear_logits *op = tile->op;
    bool dx = op->dx && !tile->plan.whole_dx;
    bool parameters = (op->dweight || op->dbias) && tile->plan.dweight_sums != LLMC_DWEIGHT_BY_TILE;
    if (!dx && !parameters) return;
    bool at_hand =
        !tile->buffers.run.loss->reuse_saved && tile->plan.tile_columns >= op->vocabulary;
    for (int64_t column = 0; select_columns(tile, column); column += tile->columns) {
        if (!at_hand) make_logits(tile);
        pass_over_logits(tile, true);
        if (dx) add_to_dx(tile);
        if (parameters) add_to_parameters(tile);
    }
    if (dx) store_dx(tile, tile->first_slot, tile->rows);
}

static llmc_status sweep_rows(head_tile *tile, const llmc_context *context, llmc_error *error) {
    const llmc_loss_run *run = &tile->buffers.run;
    for (int64_t slot = 0; select_rows(tile, slot); slot += tile->rows) {
        if (!run->loss->reuse_saved) {
            for (int64_t column = 0; select_columns(tile, column); column += tile->columns) {
                make_logits(tile);
                pass_over_logits(tile, false);
            }
            LLMC_TRY(llmc_loss_settle(run, context, slot, tile->rows, error));
        }
        differentiate_chunk(tile);
    }
    if (tile->plan.dweight_sums == LLMC_DWEIGHT_WHOLE) store_dweight(tile, 0, tile->op->vocabulary);
    return LLMC_OK;
}

// Finishes dweight one tile of classes at a time, so that it is rounded once.
static void sweep_classes(head_tile *tile) {
    for (int64_t column = 0; select_columns(tile, column); column += tile->columns) {
        for (int64_t slot = 0; select_rows(tile, slot); slot += tile->rows) {
            make_logits(tile);
            pass_over_logits(tile, true);
            if (tile->plan.whole_dx) add_to_dx(tile);
            add_to_parameters(tile);
        }
        store_dweight(tile, column, tile->columns);
    }
    if (tile->plan.whole_dx) store_dx(tile, 0, tile->buffers.run.counted);
}

static void zero_parameter_gradients(const llmc_linear_logits *op) {
    if (op->dbias) llmc_zero(op->dbias, LLMC_F32, op->vocabulary);
    for (int64_t row = 0; op->dweight && row < op->vocabulary; row++) {
        llmc_zero(llmc_element(op->dweight, op->dweight_dtype, row * op->dweight_stride),
                  op->dweight_dtype, op->width);
    }
}

llmc_status llmc_cpu_linear_cross_entropy(const llmc_context *context, const llmc_linear_logits *op,
                                          const llmc_loss *loss, llmc_error *error) {
    llmc_carver carver = {context->workspace, 0};
    head_tile tile = {.op = op, .plan = llmc_plan_head(op, loss)};
    tile.buffers = llmc_carve_head(&carver, op, loss, &tile.plan);
    llmc_loss_run *run = &tile.buffers.run;
    LLMC_TRY(llmc_loss_begin(run, context, error));
    LLMC_REQUIRE(run->counted <= llmc_counted_bound(op, loss), error,
                 "logits->counted_rows_bound is %" PRId64 ", but %" PRId64 " rows are not ignored",
                 op->counted_rows_bound, run->counted);
    if (run->counted > 0) {
        LLMC_TRY(sweep_rows(&tile, context, error));
        if (tile.plan.dweight_sums == LLMC_DWEIGHT_BY_TILE) sweep_classes(&tile);
    } else if (!op->accumulate) {
        zero_parameter_gradients(op);
    }
    if (op->dx) llmc_zero_ignored(run, op->dx, op->dx_dtype, op->width, op->dx_stride);
    llmc_loss_end(run);
    return LLMC_OK;
}
