// Which tiles of a matrix product each cluster computes. Plain C, so the host can test it.
#ifndef LLMC_CUDA_SM90_GEMM_SCHEDULE_H
#define LLMC_CUDA_SM90_GEMM_SCHEDULE_H

#include "llmc/base/common.h"

typedef struct llmc_tile_grid {
    int32_t rows, columns;
    // Tiles go down `band` rows before they go right, so that those rows' inputs stay in L2.
    int32_t band;
} llmc_tile_grid;

typedef struct llmc_tile_place {
    int32_t row, column;
} llmc_tile_place;

LLMC_INLINE llmc_tile_place llmc_place_tile(llmc_tile_grid grid, int32_t tile) {
    int32_t top = tile / (grid.band * grid.columns) * grid.band, within = tile - top * grid.columns;
    int32_t height = grid.rows - top < grid.band ? grid.rows - top : grid.band;
    llmc_tile_place place = {top + within % height, within / height};
    return place;
}

// Tiles go round the clusters. When a launch holds two products, the first one's last round leaves
// some clusters idle; those share out the second one's first `lead` tiles before all go on.
typedef struct llmc_tile_turns {
    int32_t cluster, clusters;
    int32_t busy, lead;
} llmc_tile_turns;

// `earlier_cost` is the time of one earlier tile, in tiles of this product.
LLMC_INLINE llmc_tile_turns llmc_turns_after(int32_t cluster, int32_t clusters,
                                             int32_t earlier_tiles, int32_t earlier_cost) {
    int32_t busy = earlier_tiles % clusters;
    llmc_tile_turns turns = {cluster, clusters, busy, busy ? (clusters - busy) * earlier_cost : 0};
    return turns;
}

LLMC_INLINE int32_t llmc_first_common_turn(llmc_tile_turns turns) {
    return turns.lead + (turns.cluster + turns.clusters - turns.busy) % turns.clusters;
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
