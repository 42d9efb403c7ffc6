// How linear cross-entropy cuts the logits into tiles, and its workspace. A plan depends on the
// widest shard and never on this rank's own, so that all ranks exchange the same chunks.
#ifndef LLMC_CPU_HEAD_PLAN_H
#define LLMC_CPU_HEAD_PLAN_H

#include "llmc/cpu/loss.h"

// Where the fp32 sums of dweight are kept. A 16-bit one needs them in the workspace.
typedef enum llmc_dweight_sums {
    LLMC_DWEIGHT_IN_PLACE, // dweight is fp32, or there is none
    LLMC_DWEIGHT_WHOLE,    // a tile spans the vocabulary
    LLMC_DWEIGHT_BY_TILE, // every chunk of rows visits a tile of classes before the next one starts
} llmc_dweight_sums;

typedef struct llmc_head_plan {
    int64_t chunk_rows, tile_columns;
    llmc_dweight_sums dweight_sums;
    bool whole_dx; // dx is summed for all rows at once, which lets it share dweight's tiles
} llmc_head_plan;

typedef struct llmc_head_buffers {
    llmc_loss_run run;
    float *x;      // [chunk_rows, width]
    float *logits; // [chunk_rows, logits_stride]
    int64_t logits_stride;
    float *dx;      // [chunk_rows, or all counted rows, width]
    float *dweight; // [tile_columns, width], unless in place
} llmc_head_buffers;

llmc_head_plan llmc_plan_head(const llmc_linear_logits *op, const llmc_loss *loss);
llmc_head_buffers llmc_carve_head(llmc_carver *carver, const llmc_linear_logits *op,
                                  const llmc_loss *loss, const llmc_head_plan *plan);

#endif
