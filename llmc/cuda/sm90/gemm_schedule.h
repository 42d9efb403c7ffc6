// The order of a matrix product's tiles, and the time that they take. Plain C, so the host can test
// it, and plan with it.
#ifndef LLMC_CUDA_SM90_GEMM_SCHEDULE_H
#define LLMC_CUDA_SM90_GEMM_SCHEDULE_H

#include "llmc/base/common.h"

// Fewer than 2^21 tiles. They go down `band` rows before they go right, so that those rows' inputs
// stay in L2.
typedef struct llmc_tile_grid {
    int32_t rows, columns, band;
    float per_band_tiles, per_band, per_last_band;
} llmc_tile_grid;

LLMC_INLINE llmc_tile_grid llmc_tile_grid_of(int32_t rows, int32_t columns, int32_t band) {
    int32_t last_band = rows % band ? rows % band : band;
    llmc_tile_grid grid = {
        rows, columns, band, 1 / (float)(band * columns), 1 / (float)band, 1 / (float)last_band};
    return grid;
}

typedef struct llmc_tile_place {
    int32_t row, column;
} llmc_tile_place;

// The tensor cores idle meanwhile, so this divides by multiplying.
LLMC_INLINE llmc_tile_place llmc_place_tile(llmc_tile_grid grid, int32_t tile) {
    int32_t top = (int32_t)(((float)tile + 0.5f) * grid.per_band_tiles) * grid.band;
    int32_t within = tile - top * grid.columns, is_last = grid.rows - top < grid.band;
    int32_t column =
        (int32_t)(((float)within + 0.5f) * (is_last ? grid.per_last_band : grid.per_band));
    llmc_tile_place place = {top + within - column * (is_last ? grid.rows - top : grid.band),
                             column};
    return place;
}

// A product's tiles, and the steps that each takes along the inner dimension.
typedef struct llmc_tile_load {
    int32_t tiles, steps;
} llmc_tile_load;

// In steps, the epilogue included.
LLMC_INLINE int32_t llmc_tile_time(llmc_tile_load load) { return load.steps + 4; }

// When the last cluster of a launch ends, in steps, if each takes the next tile as it comes free.
// The first product's last round keeps some clusters busy, and the others get a lead on the second.
LLMC_INLINE int64_t llmc_launch_time(int32_t clusters, llmc_tile_load first,
                                     llmc_tile_load second) {
    int64_t first_time = llmc_tile_time(first), time = llmc_tile_time(second);
    int64_t busy = first.tiles % clusters, idle = clusters - busy;
    int64_t lead = busy ? llmc_min(second.tiles, idle * (first_time / time)) : 0;
    int64_t common = second.tiles - lead;
    int64_t idle_rounds = llmc_ceil_div(lead, idle) + llmc_ceil_div(common, clusters);
    int64_t busy_rounds = llmc_ceil_div(llmc_max(0, common - idle), clusters);
    return first.tiles / clusters * first_time +
           llmc_max(idle_rounds * time, busy ? first_time + busy_rounds * time : 0);
}

#endif
