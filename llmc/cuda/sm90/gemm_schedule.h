// Which tiles of a matrix product each cluster computes. Plain C, so the host can test it.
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

// Tiles go round the clusters. When a launch holds two products, the first one's last round leaves
// some clusters idle; those share out the second one's first `lead` tiles before all go on.
typedef struct llmc_tile_turns {
    int32_t cluster, clusters;
    int32_t busy, lead;
} llmc_tile_turns;

// A product's tiles, and the steps that each takes along the inner dimension.
typedef struct llmc_tile_load {
    int32_t tiles, steps;
} llmc_tile_load;

// In steps, the epilogue included.
LLMC_INLINE int32_t llmc_tile_time(llmc_tile_load load) { return load.steps + 4; }

LLMC_INLINE llmc_tile_turns llmc_turns_after(int32_t cluster, int32_t clusters,
                                             llmc_tile_load earlier, llmc_tile_load load) {
    int32_t busy = earlier.tiles % clusters, each = llmc_tile_time(earlier) / llmc_tile_time(load);
    llmc_tile_turns turns = {cluster, clusters, busy, busy ? (clusters - busy) * each : 0};
    return turns;
}

// When the last cluster of a launch ends, in steps.
LLMC_INLINE int64_t llmc_launch_time(int32_t clusters, llmc_tile_load first,
                                     llmc_tile_load second) {
    llmc_tile_turns turns = llmc_turns_after(0, clusters, first, second);
    int64_t idle = clusters - turns.busy, common = llmc_max(0, second.tiles - turns.lead);
    int64_t rounds = llmc_ceil_div(second.tiles - common, idle) + llmc_ceil_div(common, clusters);
    int64_t busy_rounds = llmc_ceil_div(llmc_max(0, common - idle), clusters);
    int64_t time = llmc_tile_time(second),
            busy_time = turns.busy ? llmc_tile_time(first) + busy_rounds * time : 0;
    return (int64_t)(first.tiles / clusters) * llmc_tile_time(first) +
           llmc_max(rounds * time, busy_time);
}

LLMC_INLINE int32_t llmc_first_common_turn(llmc_tile_turns turns) {
    return turns.lead + turns.cluster - turns.busy +
           (turns.cluster < turns.busy ? turns.clusters : 0);
}

LLMC_INLINE int32_t llmc_first_turn(llmc_tile_turns turns) {
    return turns.lead && turns.cluster >= turns.busy ? turns.cluster - turns.busy
                                                     : llmc_first_common_turn(turns);
}

LLMC_INLINE int32_t llmc_next_turn(llmc_tile_turns turns, int32_t tile) {
    if (tile >= turns.lead) return tile + turns.clusters;
    tile += turns.clusters - turns.busy;
    return tile < turns.lead ? tile : llmc_first_common_turn(turns);
}

#endif
