// How a model's parameters are divided over ranks.
#ifndef LLMC_MODEL_SHARES_H
#define LLMC_MODEL_SHARES_H

#include "llmc/model/tensors.h"

typedef enum llmc_holding {
    LLMC_REPLICATED, // every rank updates all of it
    LLMC_SHARDED,    // every rank has the weights, and updates an equal piece
    LLMC_PRIVATE,    // it is the rank's own rows of the vocabulary
} llmc_holding;

// A range of the flat layout that is reduced and updated as one.
typedef struct llmc_segment {
    int64_t first, count;
    int64_t piece;       // how many of them a rank updates
    int64_t state_first; // where that piece lies among the moments and the master weights
    llmc_holding holding;
    bool decays;
} llmc_segment;

// With many ranks, the matrices outside the blocks are segments numbered by their roles, and are
// followed by one for each block and one for the vectors. One process has matrices and vectors.
enum { LLMC_FIRST_BLOCK_SEGMENT = LLMC_TENSOR_HEAD + 1 };

// Sets the model's layout, segments and vocabulary bounds from its config and options.
llmc_status llmc_model_divide(llmc_model *model, llmc_error *error);
void llmc_model_count_traffic(const llmc_model *model, llmc_memory_plan *plan);

static inline int64_t llmc_piece_first(const llmc_segment *segment, int32_t rank) {
    return segment->first + (segment->holding == LLMC_SHARDED ? rank * segment->piece : 0);
}

// A rank's elements [first, stop) of a tensor, and where they start in its buffers.
typedef struct llmc_share {
    int64_t first, stop;
    int64_t offset;       // among the weights and gradients
    int64_t state_offset; // among the moments and master weights, for an updated share
} llmc_share;

// What the rank computes with, and the part of that which it updates.
llmc_share llmc_held_share(const llmc_model *model, int32_t rank, const llmc_tensor_info *tensor);
llmc_share llmc_updated_share(const llmc_model *model, int32_t rank,
                              const llmc_tensor_info *tensor);
// The part in [first, stop). An empty one has first == stop.
llmc_share llmc_share_within(llmc_share share, int64_t first, int64_t stop);

#endif
