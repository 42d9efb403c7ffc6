#include "llmc/cpu/head_plan.h"

enum {
    // More rows than this gain nothing: a chunk already hides the cost of reading the weights.
    LARGEST_CHUNK_ROWS = 512,
    // With fewer, reading the weights for each chunk costs more than a fourth matmul does.
    FEWEST_FUSED_ROWS = 16,
    LARGEST_TILE_COLUMNS = 4096,
    SMALLEST_TILE_SIDE = 8,
    CACHE_LINE_FLOATS = 16,
};

llmc_head_buffers llmc_carve_head(llmc_carver *carver, const llmc_linear_logits *op,
                                  const llmc_loss *loss, const llmc_head_plan *plan) {
    llmc_head_buffers buffers = {
        .run = llmc_loss_carve(carver, loss, op->vocabulary, plan->chunk_rows)};
    // An odd number of cache lines between rows keeps a column from landing in one cache set.
    buffers.logits_stride =
        (llmc_ceil_div(plan->tile_columns, CACHE_LINE_FLOATS) | 1) * CACHE_LINE_FLOATS;
    buffers.x = llmc_carve(carver, plan->chunk_rows * op->width, sizeof(float));
    buffers.logits = llmc_carve(carver, plan->chunk_rows * buffers.logits_stride, sizeof(float));
    if (op->dx) {
        int64_t rows = plan->whole_dx ? llmc_counted_bound(op, loss) : plan->chunk_rows;
        buffers.dx = llmc_carve(carver, rows * op->width, sizeof(float));
    }
    if (plan->dweight_sums != LLMC_DWEIGHT_IN_PLACE) {
        buffers.dweight = llmc_carve(carver, plan->tile_columns * op->width, sizeof(float));
    }
    return buffers;
}

static size_t bytes_of(const llmc_linear_logits *op, const llmc_loss *loss,
                       const llmc_head_plan *plan) {
    llmc_carver carver = {0};
    llmc_carve_head(&carver, op, loss, plan);
    return carver.used;
}

static bool fits(const llmc_linear_logits *op, const llmc_loss *loss, const llmc_head_plan *plan) {
    return bytes_of(op, loss, plan) <= op->workspace_limit;
}

// The rows in each of as few equal chunks as `most` allows.
static int64_t even_chunk(int64_t rows, int64_t most) {
    return rows == 0 ? 0 : llmc_ceil_div(rows, llmc_ceil_div(rows, most));
}

static llmc_head_plan plan_tiles(const llmc_linear_logits *op, const llmc_loss *loss,
                                 int64_t widest, bool rounds_dweight) {
    llmc_head_plan plan = {even_chunk(llmc_counted_bound(op, loss), LARGEST_CHUNK_ROWS),
                           llmc_min(widest, LARGEST_TILE_COLUMNS),
                           rounds_dweight ? LLMC_DWEIGHT_BY_TILE : LLMC_DWEIGHT_IN_PLACE, false};
    size_t whole_dx_bytes = (size_t)(llmc_counted_bound(op, loss) * op->width) * sizeof(float);
    plan.whole_dx = rounds_dweight && op->dx && whole_dx_bytes <= op->workspace_limit / 2;
    while (!fits(op, loss, &plan)) {
        if (plan.tile_columns > llmc_max(plan.chunk_rows, SMALLEST_TILE_SIDE)) {
            plan.tile_columns = llmc_max(plan.tile_columns / 2, SMALLEST_TILE_SIDE);
        } else if (plan.chunk_rows > SMALLEST_TILE_SIDE) {
            plan.chunk_rows = llmc_max(plan.chunk_rows / 2, SMALLEST_TILE_SIDE);
        } else {
            plan.whole_dx = false;
            break;
        }
    }
    return plan;
}

llmc_head_plan llmc_plan_head(const llmc_linear_logits *op, const llmc_loss *loss) {
    int64_t widest = llmc_class_range_of(loss, op->vocabulary).widest;
    bool rounds_dweight = op->dweight && op->dweight_dtype != LLMC_F32;
    llmc_head_plan plan = {loss->rows, widest,
                           rounds_dweight ? LLMC_DWEIGHT_WHOLE : LLMC_DWEIGHT_IN_PLACE, false};
    if (op->mode == LLMC_HEAD_FULL) return plan;
    // Whole rows save a matmul only when one call needs both the statistics and gradients.
    bool gradients = op->dx || op->dweight || op->dbias;
    if (op->mode == LLMC_HEAD_FUSED && gradients && !loss->reuse_saved) {
        for (int64_t most = LARGEST_CHUNK_ROWS; most >= FEWEST_FUSED_ROWS; most /= 2) {
            plan.chunk_rows = even_chunk(llmc_counted_bound(op, loss), most);
            if (fits(op, loss, &plan)) return plan;
        }
    }
    return plan_tiles(op, loss, widest, rounds_dweight);
}

size_t llmc_cpu_linear_cross_entropy_bytes(const llmc_device_info *info,
                                           const llmc_linear_logits *op, const llmc_loss *loss) {
    (void)info;
    llmc_head_plan plan = llmc_plan_head(op, loss);
    return bytes_of(op, loss, &plan);
}
