#include "llmc/cuda/loss/plan.h"

#include "llmc/base/dtype.h"
#include "llmc/cuda/sizing.h"
#include "llmc/cuda/sm90/gemm_schedule.h"

enum {
    BLOCK = LLMC_HEAD_BLOCK,
    // Each chunk sweeps all of dweight: below this many rows, a fourth matmul costs less.
    FEWEST_FUSED_ROWS = 512,
    // Larger tiles gain nothing.
    MAX_FUSED_ROWS = 16384,
    MAX_LEAN_ROWS = 8192,
    MAX_LEAN_COLUMNS = 32768,
    MAX_SUMMED_COLUMNS = 1 << 18,
};

llmc_row_space llmc_row_space_in(llmc_carver *carver, const llmc_loss *loss, int64_t chunk_rows,
                                 llmc_class_range range) {
    llmc_row_space space = {0};
    space.totals = llmc_carve(carver, 1, sizeof *space.totals);
    space.source = llmc_carve(carver, loss->rows, sizeof *space.source);
    space.label = llmc_carve(carver, loss->rows, sizeof *space.label);
    space.loss = llmc_carve(carver, loss->rows, sizeof *space.loss);
    space.correct = llmc_carve(carver, loss->rows, sizeof *space.correct);
    space.gradient = llmc_carve(carver, loss->rows, sizeof *space.gradient);
    space.statistics = llmc_carve(carver, chunk_rows, sizeof *space.statistics);
    if (loss->shards) {
        space.gathered = llmc_carve(carver, range.ranks * chunk_rows, sizeof *space.gathered);
    }
    return space;
}

static bool has_aligned_rows(const void *matrix, int64_t stride, llmc_dtype dtype) {
    return !matrix ||
           ((uintptr_t)matrix % 16 == 0 && stride * (int64_t)llmc_dtype_bytes(dtype) % 16 == 0);
}

// Ranks must cut the rows alike, and one rank's pointers may be aligned where another's are not.
// So chunks are sized for the path that `shapes_only` gives, and the columns make up the
// difference.
static llmc_head_path path_of(const llmc_device_info *info, const llmc_linear_logits *logits,
                              const llmc_loss *loss, bool shapes_only) {
    bool aligned = has_aligned_rows(logits->weight, logits->weight_stride, logits->dtype) &&
                   has_aligned_rows(logits->dx, logits->dx_stride, logits->dx_dtype) &&
                   has_aligned_rows(logits->dweight, logits->dweight_stride, logits->dweight_dtype);
    if (!info->hopper_kernels || logits->dtype != LLMC_BF16 || logits->mode == LLMC_HEAD_FULL ||
        logits->width % 8 != 0 || !(aligned || shapes_only)) {
        return LLMC_PATH_CUBLAS;
    }
    bool needs_logits = logits->bias || loss->label_smoothing != 0 || loss->entropy ||
                        loss->entropy_upstream.values || loss->predicted || loss->accuracy;
    return needs_logits || logits->dbias ? LLMC_PATH_HOPPER : LLMC_PATH_EXPONENT;
}

// Sets the buffers and `bytes` from the tile's size.
static void lay_out(llmc_head_plan *plan, const llmc_linear_logits *logits, const llmc_loss *loss,
                    void *workspace) {
    llmc_carver carver = {workspace, 0};
    int64_t rows = plan->chunk_rows, columns = plan->tile_columns;
    bool exponent = plan->path == LLMC_PATH_EXPONENT, whole = columns >= plan->range.widest;
    plan->second_sweep = plan->dweight_sum == LLMC_DWEIGHT_BY_TILE && plan->rows > rows;
    plan->keeps_tile =
        whole && plan->gradients && !loss->reuse_saved && !plan->filtered && !plan->second_sweep;

    plan->list = llmc_row_space_in(&carver, loss, rows, plan->range);
    plan->x = llmc_carve(&carver, rows * plan->x_pitch, llmc_dtype_bytes(logits->dtype));
    bool has_tile = plan->gradients || !exponent;
    plan->tile =
        llmc_carve(&carver, has_tile * rows * columns, llmc_dtype_bytes(plan->logits_dtype));
    if (exponent) {
        plan->exponents = llmc_carve(&carver, plan->rows, sizeof *plan->exponents);
        if (plan->keeps_tile || !has_tile) {
            plan->summed_columns = columns;
            plan->block_sums = llmc_carve(&carver, rows * columns / BLOCK, sizeof(float));
        } else { // the tile is idle until the sums are done
            plan->summed_columns = columns / 2 * BLOCK;
            plan->block_sums = plan->tile;
        }
    }
    bool sums_dx = logits->dx && (plan->path == LLMC_PATH_CUBLAS || !whole || plan->filtered);
    plan->dx = sums_dx ? llmc_carve(&carver, rows * plan->x_pitch, sizeof(float)) : NULL;
    if (plan->dweight_sum != LLMC_DWEIGHT_DIRECT) {
        int64_t classes = plan->dweight_sum == LLMC_DWEIGHT_WHOLE ? plan->range.widest : columns;
        plan->dweight = llmc_carve(&carver, classes * plan->x_pitch, sizeof(float));
    }
    if (plan->filtered) {
        int64_t words = llmc_filter_size(rows, columns) + llmc_filter_size(columns, rows);
        plan->live_blocks = llmc_carve(&carver, words, sizeof(uint32_t));
    }
    plan->scratch = llmc_carve(&carver, (int64_t)plan->scratch_bytes, 1);
    plan->bytes = carver.used;
}

static bool fits(llmc_head_plan *plan, const llmc_linear_logits *logits, const llmc_loss *loss) {
    lay_out(plan, logits, loss, NULL);
    return plan->bytes <= logits->workspace_limit;
}

// Makes `*size` the largest that fits, up to `most`, then evens out the pieces of `total`.
// Leaves one block if nothing fits.
static bool grow(llmc_head_plan *plan, int64_t *size, int64_t total, int64_t most,
                 const llmc_linear_logits *logits, const llmc_loss *loss) {
    int64_t blocks = llmc_max(1, llmc_ceil_div(total, BLOCK));
    int64_t low = 1, high = llmc_min(blocks, llmc_max(1, most / BLOCK));
    while (low < high) {
        int64_t middle = (low + high + 1) / 2;
        *size = middle * BLOCK;
        if (fits(plan, logits, loss)) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    *size = llmc_ceil_div(blocks, llmc_ceil_div(blocks, low)) * BLOCK;
    return fits(plan, logits, loss);
}

// Steps that Hopper's two launches take on one tile. The number of clusters is an H100's whatever
// the card, so that ranks with different cards still agree.
static int64_t tile_time(int64_t rows, int64_t columns, int64_t width) {
    enum { CLUSTERS = 66, DEPTH = 64, LAUNCHES = 16 };
    if (rows == 0 || columns == 0) return 0;
    int32_t down = (int32_t)(rows / BLOCK), across = (int32_t)(columns / BLOCK),
            wide = (int32_t)llmc_ceil_div(width, BLOCK);
    llmc_tile_load none = {0, 0}, logits = {down * across, (int32_t)llmc_ceil_div(width, DEPTH)};
    llmc_tile_load dx = {down * wide, (int32_t)(columns / DEPTH)},
                   dweight = {across * wide, (int32_t)(rows / DEPTH)};
    return llmc_launch_time(CLUSTERS, logits, none) + llmc_launch_time(CLUSTERS, dx, dweight) +
           LAUNCHES;
}

static int64_t sweep_time(const llmc_head_plan *plan, int64_t width) {
    int64_t rows = plan->chunk_rows, all_rows = llmc_round_up(plan->rows, BLOCK);
    int64_t columns = plan->tile_columns, all_columns = llmc_round_up(plan->range.widest, BLOCK);
    int64_t time = 0;
    for (int last = 0; last < 2; last++) {
        int64_t own = last ? all_rows % rows : rows;
        time +=
            (last ? 1 : all_rows / rows) * (all_columns / columns * tile_time(own, columns, width) +
                                            tile_time(own, all_columns % columns, width));
    }
    return time;
}

static bool plan_fused(llmc_head_plan *plan, const llmc_linear_logits *logits,
                       const llmc_loss *loss) {
    plan->tile_columns = llmc_round_up(plan->range.widest, BLOCK);
    if (!grow(plan, &plan->chunk_rows, plan->rows, MAX_FUSED_ROWS, logits, loss) ||
        plan->chunk_rows < llmc_min(plan->rows, FEWEST_FUSED_ROWS))
        return false;
    // Of the sizes that need no more chunks, the one that fills Hopper's rounds of tiles best.
    llmc_head_plan tried = *plan;
    while (plan->path == LLMC_PATH_EXPONENT &&
           tried.chunk_rows < llmc_min(plan->rows, MAX_FUSED_ROWS)) {
        tried.chunk_rows += BLOCK;
        if (!fits(&tried, logits, loss)) break;
        if (sweep_time(&tried, logits->width) < sweep_time(plan, logits->width)) *plan = tried;
    }
    return true;
}

static void widen_lean_tile(llmc_head_plan *plan, const llmc_linear_logits *logits,
                            const llmc_loss *loss) {
    bool sums_only = plan->path == LLMC_PATH_EXPONENT && !plan->gradients;
    grow(plan, &plan->tile_columns, plan->range.widest,
         sums_only ? MAX_SUMMED_COLUMNS : MAX_LEAN_COLUMNS, logits, loss);
}

// A lean launch is only a few rounds of tiles, so an ill-filled last round costs much. Tries the
// sizes near the ones chosen. A single chunk stays one, as a 16-bit dweight then needs one sweep.
static void fit_lean_tile_to_clusters(llmc_head_plan *plan, const llmc_linear_logits *logits,
                                      const llmc_loss *loss) {
    llmc_head_plan tried = *plan;
    int64_t best = sweep_time(plan, logits->width), rows = plan->chunk_rows,
            widest = plan->tile_columns;
    int64_t most_columns = llmc_min(MAX_LEAN_COLUMNS, llmc_round_up(plan->range.widest, BLOCK));
    for (int64_t fewest = rows < plan->rows ? rows / 2 : rows; tried.chunk_rows >= fewest;
         tried.chunk_rows -= BLOCK) {
        for (tried.tile_columns = widest + BLOCK;
             tried.tile_columns <= most_columns && fits(&tried, logits, loss);
             tried.tile_columns += BLOCK) {
            widest = tried.tile_columns;
        }
        for (tried.tile_columns = llmc_round_up(widest / 2, BLOCK); tried.tile_columns <= widest;
             tried.tile_columns += BLOCK) {
            int64_t time = sweep_time(&tried, logits->width);
            if (time < best && fits(&tried, logits, loss)) best = time, *plan = tried;
        }
    }
}

// About square tiles, as each side is the inner dimension of one gradient matmul.
static void plan_lean(llmc_head_plan *plan, const llmc_linear_logits *logits,
                      const llmc_loss *loss) {
    if (plan->dweight_sum == LLMC_DWEIGHT_WHOLE) plan->dweight_sum = LLMC_DWEIGHT_BY_TILE;
    int64_t widest = llmc_round_up(plan->range.widest, BLOCK), side = MAX_LEAN_ROWS;
    for (; side > BLOCK; side -= BLOCK) {
        plan->chunk_rows = llmc_min(side, llmc_round_up(plan->rows, BLOCK));
        plan->tile_columns = llmc_min(llmc_round_up(side * 2 / 3, BLOCK), widest);
        if (fits(plan, logits, loss)) break;
    }
    plan->tile_columns = BLOCK;
    grow(plan, &plan->chunk_rows, plan->rows, side, logits, loss);
    widen_lean_tile(plan, logits, loss);
    if (plan->path == LLMC_PATH_EXPONENT && plan->gradients)
        fit_lean_tile_to_clusters(plan, logits, loss);
}

static void take_path(llmc_head_plan *plan, llmc_head_path path, const llmc_linear_logits *logits) {
    plan->path = path;
    plan->filtered = path == LLMC_PATH_EXPONENT && plan->gradients && logits->filter_eps > 0;
    // Logits rounded to 16 bits would put errors of percents into p.
    bool narrow = path == LLMC_PATH_EXPONENT || logits->mode == LLMC_HEAD_FULL;
    plan->logits_dtype = narrow ? logits->dtype : LLMC_F32;
    plan->scratch_bytes =
        (size_t)llmc_min(LLMC_MATMUL_WORKSPACE, (int64_t)(logits->workspace_limit / 32));
    if (path == LLMC_PATH_EXPONENT) plan->scratch_bytes = 0;
}

static void fall_back(llmc_head_plan *plan, const llmc_linear_logits *logits) {
    take_path(plan, LLMC_PATH_CUBLAS, logits);
    if (plan->dweight_sum == LLMC_DWEIGHT_WHOLE) plan->dweight_sum = LLMC_DWEIGHT_BY_TILE;
    plan->tile_columns = BLOCK;
}

// A rank that falls back needs more bytes for each row, and must still fit with the same chunks.
static void leave_room_to_fall_back(llmc_head_plan *plan, const llmc_linear_logits *logits,
                                    const llmc_loss *loss) {
    llmc_head_plan other = *plan;
    fall_back(&other, logits);
    if (fits(&other, logits, loss)) return;
    grow(&other, &other.chunk_rows, plan->rows, plan->chunk_rows, logits, loss);
    plan->chunk_rows = other.chunk_rows;
}

llmc_head_plan llmc_head_plan_of(const llmc_device_info *info, const llmc_linear_logits *logits,
                                 const llmc_loss *loss, void *workspace) {
    llmc_head_plan plan = {
        .range = llmc_class_range_of(loss, logits->vocabulary),
        .gradients = logits->dx || logits->dweight || logits->dbias,
        .rows = llmc_max(1, llmc_min(loss->rows, logits->counted_rows_bound)),
        .x_pitch = llmc_round_up(logits->width, 8),
    };
    if (logits->dweight && logits->dweight_dtype != LLMC_F32) plan.dweight_sum = LLMC_DWEIGHT_WHOLE;
    llmc_head_path path = path_of(info, logits, loss, false);
    take_path(&plan, loss->shards ? path_of(info, logits, loss, true) : path, logits);

    if (logits->mode == LLMC_HEAD_FULL) {
        plan.chunk_rows = plan.rows;
        plan.tile_columns = llmc_round_up(plan.range.widest, BLOCK);
    } else if (logits->mode == LLMC_HEAD_LEAN || !plan.gradients || plan.filtered ||
               !plan_fused(&plan, logits, loss)) {
        plan_lean(&plan, logits, loss);
    }
    if (loss->shards && plan.path != LLMC_PATH_CUBLAS) leave_room_to_fall_back(&plan, logits, loss);
    if (plan.path != path) {
        fall_back(&plan, logits);
        widen_lean_tile(&plan, logits, loss);
    }
    lay_out(&plan, logits, loss, workspace);
    return plan;
}
