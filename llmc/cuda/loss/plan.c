// A call is one of these lists of sweeps, where S finds the statistics:
//
//     S + dx + dweight           3 matmuls  fused: a tile spans the vocabulary, and is kept
//     S + dx + dweight, dweight  3 to 4     lean: dx is summed as the exponents come; the last tile
//                                           is kept, and the others are made again
//     S + dx, dweight            4          the same, where a kept tile would not pay
//     S, dx + dweight            4          where the gradient is not a multiple of the exponents
//     S, dx, dweight             5          the same, with no room to sum a 16-bit dweight too
//
// A gradient that is not wanted drops out, and so does S with saved statistics.
#include "llmc/cuda/loss/plan.h"

#include "llmc/base/dtype.h"
#include "llmc/cuda/sizing.h"
#include "llmc/cuda/sm90/gemm_schedule.h"

enum {
    BLOCK = LLMC_HEAD_BLOCK,
    // Each chunk passes over all of dweight: below this many rows, a fourth matmul costs less.
    MIN_FUSED_ROWS = 512,
    // Larger tiles gain nothing.
    MAX_ROWS = 16384,
    MAX_GRADIENT_COLUMNS = 32768,
    MAX_COLUMNS = 1 << 18,
};
#define MAX_LEAN_BYTES (1024 * LLMC_MIB)

typedef struct planner {
    const llmc_linear_logits *logits;
    const llmc_loss *loss;
    llmc_head_plan plan;
    int64_t agreed_rows;  // above 0, the chunk in which all ranks gather their statistics
    int64_t dweight_time; // of a sweep that makes all tiles again, for dweight
} planner;

// ---- Buffers

static llmc_row_space list_in(llmc_carver *carver, const llmc_loss *loss) {
    llmc_row_space space = {0};
    space.totals = llmc_carve(carver, 1, sizeof *space.totals);
    space.source = llmc_carve(carver, loss->rows, sizeof *space.source);
    space.label = llmc_carve(carver, loss->rows, sizeof *space.label);
    space.loss = llmc_carve(carver, loss->rows, sizeof *space.loss);
    if (loss->accuracy) space.correct = llmc_carve(carver, loss->rows, sizeof *space.correct);
    space.gradient = llmc_carve(carver, loss->rows, sizeof *space.gradient);
    return space;
}

static void add_statistics(llmc_row_space *space, llmc_carver *carver, const llmc_loss *loss,
                           int64_t chunk_rows, llmc_class_range range) {
    space->statistics = llmc_carve(carver, chunk_rows, sizeof *space->statistics);
    if (loss->shards) {
        space->gathered = llmc_carve(carver, range.ranks * chunk_rows, sizeof *space->gathered);
    }
}

llmc_row_space llmc_row_space_in(llmc_carver *carver, const llmc_loss *loss, int64_t chunk_rows,
                                 llmc_class_range range) {
    llmc_row_space space = list_in(carver, loss);
    add_statistics(&space, carver, loss, chunk_rows, range);
    return space;
}

// What lasts from one sweep to the next.
static void lay_out_rows(planner *p, llmc_carver *carver) {
    llmc_head_plan *plan = &p->plan;
    plan->list = list_in(carver, p->loss);
    if (!plan->exponent) return;
    plan->exponents = llmc_carve(carver, plan->rows, sizeof *plan->exponents);
    if (p->logits->bias) plan->largest_bias = llmc_carve(carver, 1, sizeof(int32_t));
    if (p->loss->label_smoothing == 0) return;
    plan->smoothing.row_weights = llmc_carve(carver, llmc_max(1, p->loss->rows), sizeof(float));
    plan->smoothing.weight_sum = llmc_carve(carver, p->logits->width + 1, sizeof(float));
    plan->smoothing.x_sum = llmc_carve(carver, p->logits->width + 1, sizeof(float));
}

static void lay_out_statistics(planner *p, llmc_head_sweep *sweep, llmc_carver *carver) {
    const llmc_loss *loss = p->loss;
    add_statistics(&p->plan.list, carver, loss, sweep->chunk_rows, p->plan.range);
    if (!p->plan.exponent) return;
    int64_t sums = sweep->chunk_rows * sweep->tile_columns / p->plan.summed_columns;
    sweep->block_sums = llmc_carve(carver, sums, sizeof(float));
    if (loss->entropy || loss->entropy_upstream.values) {
        sweep->block_moments = llmc_carve(carver, sums, sizeof(float));
    }
    if (loss->predicted || loss->accuracy) {
        sweep->best = llmc_carve(carver, sweep->chunk_rows, sizeof(uint64_t));
    }
}

// Where a sweep's large buffers go: into spare memory while that lasts, or else the workspace.
typedef struct room {
    llmc_carver workspace, spare;
    int64_t spare_bytes;
} room;

// Until the second sweep, a 16-bit dweight is spare, but for the first sweep's last tile. Ranks'
// shards differ in size, and would not agree on a tile.
static room room_of(const planner *p, const llmc_head_sweep *sweep, llmc_carver workspace) {
    const llmc_linear_logits *logits = p->logits;
    room own = {.workspace = workspace};
    if (sweep->statistics && sweep->dweight && logits->dweight_dtype != LLMC_F32 &&
        logits->dweight_stride == logits->width && !p->loss->shards) {
        int64_t classes = llmc_columns_before(logits->vocabulary, sweep->tile_columns);
        own.spare.base = (char *)logits->dweight + -(uintptr_t)logits->dweight % LLMC_ALIGNMENT;
        own.spare_bytes = 2 * classes * logits->width - 2 * LLMC_ALIGNMENT;
    }
    return own;
}

static void *take(room *own, int64_t count, size_t element_bytes) {
    bool is_spare = (int64_t)own->spare.used + count * (int64_t)element_bytes <= own->spare_bytes;
    return llmc_carve(is_spare ? &own->spare : &own->workspace, count, element_bytes);
}

// Gradients are summed in fp32. Hopper's matmul rounds one itself where it has the whole sum.
static void lay_out_gradients(const planner *p, llmc_head_sweep *sweep, room *own) {
    const llmc_head_plan *plan = &p->plan;
    int64_t rows = sweep->chunk_rows, columns = sweep->tile_columns;
    bool rounds_itself = plan->hopper && !plan->filtered, one_chunk = rows >= plan->rows;
    if (sweep->dx && !(rounds_itself && llmc_spans_vocabulary(plan, sweep))) {
        sweep->dx_sums = take(own, rows * plan->x_pitch, sizeof(float));
    }
    if (sweep->dweight && p->logits->dweight_dtype != LLMC_F32 && !(rounds_itself && one_chunk)) {
        bool by_tile = one_chunk || sweep->statistics || llmc_columns_are_outer(sweep);
        sweep->dweight_classes =
            by_tile ? llmc_min(columns, plan->range.widest) : plan->range.widest;
        sweep->dweight_sums = take(own, sweep->dweight_classes * plan->x_pitch, sizeof(float));
    }
    if (plan->filtered) {
        int64_t words = llmc_filter_size(rows, columns) + llmc_filter_size(columns, rows);
        sweep->live_blocks = take(own, words, sizeof(uint32_t));
    }
}

static size_t scratch_bytes(const planner *p, bool gradients) {
    bool uses_cublas = !p->plan.exponent || (gradients && !p->plan.hopper);
    int64_t most = uses_cublas ? LLMC_MATMUL_WORKSPACE : p->loss->label_smoothing ? LLMC_MIB : 0;
    return (size_t)llmc_min(most, (int64_t)(p->logits->workspace_limit / 32));
}

// Sets the buffers from the tile's size, and returns where they end.
static size_t lay_out_sweep(planner *p, llmc_head_sweep *sweep, llmc_carver carver) {
    const llmc_head_plan *plan = &p->plan;
    int64_t rows = sweep->chunk_rows, columns = sweep->tile_columns;
    bool gradients = sweep->dx || sweep->dweight;
    room own = room_of(p, sweep, carver);
    if (gradients || !plan->exponent) {
        sweep->tile = take(&own, rows * columns, llmc_dtype_bytes(plan->logits_dtype));
    }
    if (gradients) lay_out_gradients(p, sweep, &own);
    sweep->x = take(&own, rows * plan->x_pitch, llmc_dtype_bytes(p->logits->dtype));
    if (sweep->statistics) lay_out_statistics(p, sweep, &own.workspace);
    sweep->scratch_bytes = scratch_bytes(p, gradients);
    sweep->scratch = llmc_carve(&own.workspace, (int64_t)sweep->scratch_bytes, 1);
    return own.workspace.used;
}

// While sweeps are chosen, plan.bytes counts only what lay_out_rows takes.
static bool fits(planner *p, llmc_head_sweep sweep) {
    size_t bytes = lay_out_sweep(p, &sweep, (llmc_carver){NULL, p->plan.bytes});
    bool is_lean = p->logits->mode == LLMC_HEAD_LEAN;
    return bytes <= p->logits->workspace_limit &&
           !(is_lean && bytes - p->plan.bytes > MAX_LEAN_BYTES);
}

// ---- Time, in steps of Hopper's matmul
//
// A launch is only a few rounds of tiles, so an ill-filled last round costs much. The model is of
// an H100 whatever the card, so that ranks with different cards still agree.

enum { CLUSTERS = 66, DEPTH = 64, LAUNCHES = 16, ELEMENTS_READ_IN_A_STEP = 1 << 20 };

static int64_t tile_time(const planner *p, const llmc_head_sweep *sweep, int64_t rows,
                         int64_t columns) {
    int64_t width = p->logits->width;
    if (rows == 0 || columns == 0) return 0;
    int32_t down = (int32_t)(rows / BLOCK), across = (int32_t)(columns / BLOCK),
            wide = (int32_t)llmc_ceil_div(width, BLOCK);
    llmc_tile_load none = {0, 0}, logits = {down * across, (int32_t)llmc_ceil_div(width, DEPTH)};
    llmc_tile_load dx = {sweep->dx * down * wide, (int32_t)(columns / DEPTH)},
                   dweight = {sweep->dweight * across * wide, (int32_t)(rows / DEPTH)};
    int64_t read = (llmc_columns_are_outer(sweep) ? rows : columns) * width;
    int64_t gradients = p->plan.hopper ? llmc_launch_time(CLUSTERS, dx, dweight)
                                       : llmc_launch_time(CLUSTERS, dx, none) +
                                             llmc_launch_time(CLUSTERS, dweight, none);
    return llmc_launch_time(CLUSTERS, logits, none) + gradients + LAUNCHES +
           read / ELEMENTS_READ_IN_A_STEP;
}

static int64_t all_rows(const planner *p) { return llmc_round_up(p->plan.rows, BLOCK); }
static int64_t all_columns(const planner *p) { return llmc_round_up(p->plan.range.widest, BLOCK); }

static int64_t chunk_time(const planner *p, const llmc_head_sweep *sweep, int64_t rows) {
    int64_t columns = sweep->tile_columns, before = all_columns(p) - sweep->columns_done - columns;
    llmc_head_sweep earlier = *sweep;
    earlier.dweight = sweep->dweight && !sweep->statistics;
    return tile_time(p, &earlier, rows, before % columns) +
           before / columns * tile_time(p, &earlier, rows, columns) +
           tile_time(p, sweep, rows, columns);
}

// With the time that it leaves to a second sweep for dweight.
static int64_t sweep_time(const planner *p, const llmc_head_sweep *sweep) {
    int64_t rows = sweep->chunk_rows, columns = all_columns(p);
    int64_t time =
        all_rows(p) / rows * chunk_time(p, sweep, rows) + chunk_time(p, sweep, all_rows(p) % rows);
    if (sweep->statistics) {
        time += p->dweight_time * (columns - sweep->dweight * sweep->tile_columns) / columns;
    }
    bool rounds_whole_dweight = sweep->dweight && p->logits->dweight_dtype != LLMC_F32 &&
                                !sweep->statistics && sweep->dx && rows < all_rows(p);
    if (rounds_whole_dweight) time += 3 * columns * p->logits->width / ELEMENTS_READ_IN_A_STEP;
    return time;
}

// ---- Tiles

// Makes `*side` of the sweep's tile the largest that fits, up to `most`. False if none does.
static bool grow(planner *p, llmc_head_sweep *sweep, int64_t *side, int64_t most) {
    *side = most;
    if (fits(p, *sweep)) return true;
    int64_t low = 0, high = most / BLOCK - 1;
    while (low < high) {
        int64_t middle = (low + high + 1) / 2;
        *side = middle * BLOCK;
        if (fits(p, *sweep)) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    *side = llmc_max(1, low) * BLOCK;
    return low > 0;
}

typedef struct choice {
    llmc_head_sweep sweep;
    int64_t time; // INT64_MAX while nothing fits
} choice;

static void consider(const planner *p, choice *best, llmc_head_sweep sweep) {
    int64_t time = sweep_time(p, &sweep);
    if (time < best->time) *best = (choice){sweep, time};
}

static int64_t max_columns(const planner *p, const llmc_head_sweep *sweep) {
    bool has_tile = sweep->dx || sweep->dweight || !p->plan.exponent;
    bool is_kept = sweep->statistics && sweep->dweight;
    return llmc_min(all_columns(p) - sweep->columns_done,
                    has_tile && !is_kept ? MAX_GRADIENT_COLUMNS : MAX_COLUMNS);
}

// Tries each length of the outer loop's side, with the inner side as long as then fits.
static choice best_tile(planner *p, llmc_head_sweep sweep) {
    enum { SHORTER_TRIES = 8 };
    bool by_columns = llmc_columns_are_outer(&sweep), agreed = sweep.statistics && p->agreed_rows;
    int64_t rows = llmc_min(all_rows(p), MAX_ROWS), columns = max_columns(p, &sweep);
    int64_t *outer = by_columns ? &sweep.tile_columns : &sweep.chunk_rows,
            *inner = by_columns ? &sweep.chunk_rows : &sweep.tile_columns;
    int64_t last = by_columns ? columns : agreed ? p->agreed_rows : rows;

    *inner = BLOCK;
    *outer = agreed ? last : BLOCK;
    choice best = {sweep, INT64_MAX};
    for (; *outer <= last; *outer += BLOCK) {
        if (!grow(p, &sweep, inner, by_columns ? rows : columns)) break;
        consider(p, &best, sweep);
    }
    sweep = best.sweep;
    for (int i = 0; i<SHORTER_TRIES && * inner> BLOCK; i++) {
        *inner -= BLOCK;
        if (fits(p, sweep)) consider(p, &best, sweep);
    }
    return best;
}

// With all rows in one chunk, each tile of a 16-bit dweight is whole as soon as it is made.
static void consider_one_chunk(planner *p, choice *best, llmc_head_sweep sweep) {
    sweep.chunk_rows = all_rows(p);
    for (sweep.tile_columns = BLOCK; sweep.tile_columns <= max_columns(p, &sweep);
         sweep.tile_columns += BLOCK) {
        if (!fits(p, sweep)) break;
        consider(p, best, sweep);
    }
}

// ---- Sweeps

static void add(planner *p, llmc_head_sweep sweep) {
    p->plan.sweeps[p->plan.sweep_count++] = sweep;
}

// As few chunks as fit, and of those sizes the one that fills the rounds of tiles best.
static bool add_fused(planner *p, llmc_head_sweep sweep) {
    sweep.tile_columns = all_columns(p);
    int64_t most = p->agreed_rows ? p->agreed_rows : llmc_min(all_rows(p), MAX_ROWS);
    if (!grow(p, &sweep, &sweep.chunk_rows, most)) return false;
    int64_t largest = sweep.chunk_rows, chunks = llmc_ceil_div(all_rows(p), largest);
    int64_t even = llmc_round_up(llmc_ceil_div(all_rows(p), chunks), BLOCK);
    if (even < llmc_min(p->plan.rows, MIN_FUSED_ROWS)) return false;
    if (p->agreed_rows && largest < most) return false;

    choice best = {sweep, INT64_MAX};
    for (sweep.chunk_rows = p->agreed_rows ? most : even; sweep.chunk_rows <= largest;
         sweep.chunk_rows += BLOCK) {
        consider(p, &best, sweep);
    }
    add(p, best.sweep);
    return true;
}

static void add_from_statistics(planner *p, bool dx, bool dweight) {
    if (!dx && !dweight) return;
    llmc_head_sweep sweep = {.dx = dx, .dweight = dweight};
    choice best = best_tile(p, sweep);
    if (dx && p->logits->dweight_dtype != LLMC_F32) {
        consider_one_chunk(p, &best, sweep);
        choice first = best_tile(p, (llmc_head_sweep){.dx = true}),
               second = best_tile(p, (llmc_head_sweep){.dweight = true});
        if (best.time == INT64_MAX || first.time < best.time - second.time) {
            add(p, first.sweep);
            best = second;
        }
    }
    add(p, best.sweep);
}

// The exponents give dx as they come, and the last tile's give dweight too, if that saves time.
static void add_lean(planner *p, bool dx, bool dweight) {
    llmc_head_sweep first = {.statistics = true, .dx = dx}, second = {.dweight = true};
    int64_t again = dweight ? best_tile(p, second).time : 0;
    p->dweight_time = again < INT64_MAX ? again : 0;
    choice best = best_tile(p, first);
    if (dweight) {
        first.dweight = true;
        choice kept = best_tile(p, first);
        if (kept.time < best.time) best = kept;
    }
    add(p, best.sweep);
    if (best.sweep.dweight) second.columns_done = best.sweep.tile_columns;
    if (dweight && second.columns_done < all_columns(p)) add(p, best_tile(p, second).sweep);
}

static void add_sweeps(planner *p) {
    const llmc_linear_logits *logits = p->logits;
    bool dx = logits->dx, dweight = logits->dweight || logits->dbias, exponent = p->plan.exponent;
    llmc_head_sweep fused = {.statistics = !p->loss->reuse_saved, .dx = dx, .dweight = dweight};
    if (logits->mode == LLMC_HEAD_FULL) {
        fused.chunk_rows = p->plan.rows;
        fused.tile_columns = all_columns(p);
        add(p, fused);
        return;
    }
    if (fused.statistics) {
        // Exponents serve as the gradient where it is a multiple of them, row by row.
        bool keeps_tile = !exponent || !(p->loss->entropy_upstream.values || p->plan.filtered);
        bool fusing_saves = dweight || (dx && !exponent);
        if (logits->mode == LLMC_HEAD_FUSED && keeps_tile && fusing_saves && add_fused(p, fused)) {
            return;
        }
        if (exponent && keeps_tile) {
            add_lean(p, dx, dweight);
            return;
        }
        add(p, best_tile(p, (llmc_head_sweep){.statistics = true}).sweep);
    }
    add_from_statistics(p, dx, dweight);
}

// ---- The path

static bool has_aligned_rows(const void *matrix, int64_t stride, llmc_dtype dtype) {
    return !matrix ||
           ((uintptr_t)matrix % 16 == 0 && stride * (int64_t)llmc_dtype_bytes(dtype) % 16 == 0);
}

static bool is_aligned(const llmc_linear_logits *logits) {
    return has_aligned_rows(logits->weight, logits->weight_stride, logits->dtype) &&
           has_aligned_rows(logits->dx, logits->dx_stride, logits->dx_dtype) &&
           has_aligned_rows(logits->dweight, logits->dweight_stride, logits->dweight_dtype);
}

static bool suits_exponents(const llmc_linear_logits *logits, const llmc_loss *loss) {
    // With these, smoothing is not of rank one, or its weights are not known beforehand.
    bool hard_smoothing = loss->label_smoothing != 0 &&
                          (loss->softcap > 0 || loss->class_weights || loss->token_scaling);
    return logits->dtype == LLMC_BF16 && logits->mode != LLMC_HEAD_FULL && logits->width % 8 == 0 &&
           !hard_smoothing;
}

static planner planner_of(const llmc_device_info *info, const llmc_linear_logits *logits,
                          const llmc_loss *loss, bool exponent) {
    bool hopper = exponent && info->hopper_kernels;
    // Logits rounded to 16 bits would put errors of percents into p.
    bool narrow = exponent || logits->mode == LLMC_HEAD_FULL;
    llmc_head_plan plan = {
        .exponent = exponent,
        .hopper = hopper,
        // Smoothing reaches every class, so it leaves no tile out.
        .filtered = hopper && logits->filter_eps > 0 && loss->label_smoothing == 0,
        .range = llmc_class_range_of(loss, logits->vocabulary),
        .rows = llmc_max(1, llmc_counted_bound(logits, loss)),
        .logits_dtype = narrow ? logits->dtype : LLMC_F32,
        .x_pitch = llmc_round_up(logits->width, 8),
        .summed_columns = hopper ? BLOCK : LLMC_PORTABLE_BLOCK,
    };
    planner p = {.logits = logits, .loss = loss, .plan = plan};
    llmc_carver carver = {0};
    lay_out_rows(&p, &carver);
    p.plan.bytes = carver.used;
    return p;
}

// Ranks must cut the rows alike, and one rank's pointers may be aligned where another's are not.
// So all take the exponent path's chunk, cut down to what the row kernel's path has room for.
static int64_t rows_that_ranks_agree_on(const llmc_device_info *info,
                                        const llmc_linear_logits *logits, const llmc_loss *loss) {
    planner aligned = planner_of(info, logits, loss, true);
    planner unaligned = planner_of(info, logits, loss, false);
    add_sweeps(&aligned);
    llmc_head_sweep narrowest = {.statistics = true, .tile_columns = BLOCK};
    grow(&unaligned, &narrowest, &narrowest.chunk_rows, aligned.plan.sweeps[0].chunk_rows);
    return narrowest.chunk_rows;
}

llmc_head_plan llmc_head_plan_of(const llmc_device_info *info, const llmc_linear_logits *logits,
                                 const llmc_loss *loss, void *workspace) {
    bool suits = suits_exponents(logits, loss);
    planner p = planner_of(info, logits, loss, suits && is_aligned(logits));
    if (suits && loss->shards && !loss->reuse_saved) {
        p.agreed_rows = rows_that_ranks_agree_on(info, logits, loss);
    }
    add_sweeps(&p);

    llmc_carver carver = {workspace, 0};
    lay_out_rows(&p, &carver);
    p.plan.sweeps_start = carver.used;
    for (int i = 0; i < p.plan.sweep_count; i++) {
        size_t bytes = lay_out_sweep(&p, &p.plan.sweeps[i], carver);
        if (bytes > p.plan.bytes) p.plan.bytes = bytes;
    }
    return p.plan;
}
