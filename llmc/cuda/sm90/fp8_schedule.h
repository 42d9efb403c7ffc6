// How the clusters share out an FP8 product with a long inner dimension and few tiles, as a
// weight's gradient has. Plain C, so the host can test it.
//
// Whole rounds of tiles come first. The tiles that are left over are cut along k, so that the
// clusters end together, and a second kernel adds their parts in a fixed order. Unlike stream-K,
// this keeps neighbouring clusters at the same k, where they share their operands in L2.
#ifndef LLMC_CUDA_SM90_FP8_SCHEDULE_H
#define LLMC_CUDA_SM90_FP8_SCHEDULE_H

#include <stdbool.h>

#include "llmc/base/common.h"

// Its item i is part i / tiles of tile first_tile + i % tiles.
typedef struct llmc_split_phase {
    int32_t first_tile, tiles, parts;
    int32_t first_step, steps; // of each part; the last is cut off at the product's end
    int32_t first_slot;        // where item 0 leaves its partial sums; -1 for whole tiles
} llmc_split_phase;

// Whichever cluster is free takes the next item. Those of the first phase are whole tiles.
typedef struct llmc_split {
    llmc_split_phase phases[4];
    int32_t count, items, slots, steps;
    int32_t time; // in steps
} llmc_split;

typedef struct llmc_split_item {
    int32_t tile, first_step, steps, slot;
} llmc_split_item;

LLMC_INLINE llmc_split_item llmc_split_item_at(const llmc_split *split, int32_t index) {
    llmc_split_item item = {index, 0, split->steps, -1};
    if (index < split->phases[0].tiles) return item;
    item.slot = index - split->phases[0].tiles;
    const llmc_split_phase *phase = &split->phases[split->count - 1];
    while (phase->first_slot > item.slot) phase--;
    int32_t own = item.slot - phase->first_slot;
    item.tile = phase->first_tile + own % phase->tiles;
    item.first_step = phase->first_step + own / phase->tiles * phase->steps;
    item.steps = split->steps - item.first_step;
    if (item.steps > phase->steps) item.steps = phase->steps;
    return item;
}

// In steps: a part's least length, an item's epilogue, and the launch that adds the parts.
enum { LLMC_LEAST_PART = 8, LLMC_ITEM_TIME = 4, LLMC_ADDING_TIME = 6, LLMC_SLOTS_IN_A_STEP = 12 };

static inline llmc_split llmc_whole_tiles(int32_t clusters, int32_t tiles, int32_t steps) {
    int32_t time = (int32_t)llmc_ceil_div(tiles, clusters) * (steps + LLMC_ITEM_TIME);
    llmc_split split = {{{0, tiles, 1, 0, steps, -1}}, 1, tiles, 0, steps, time};
    return split;
}

// Returns the phase's time on that many clusters.
static inline int32_t llmc_add_phase(llmc_split *split, llmc_split_phase phase, int32_t clusters) {
    int32_t items = phase.tiles * phase.parts;
    if (items == 0) return 0;
    phase.first_slot = split->slots;
    split->slots += items;
    split->items += items;
    split->phases[split->count++] = phase;
    return (int32_t)llmc_ceil_div(items, clusters) * (phase.steps + LLMC_ITEM_TIME);
}

// Cuts the phase's steps into as many equal parts as the clusters can take at once.
static inline llmc_split_phase llmc_cut_evenly(llmc_split_phase phase, int32_t clusters) {
    int64_t parts =
        llmc_min(clusters / llmc_max(1, phase.tiles), llmc_max(1, phase.steps / LLMC_LEAST_PART));
    int32_t each = (int32_t)llmc_ceil_div(phase.steps, parts);
    phase.parts = (int32_t)llmc_ceil_div(phase.steps, each);
    phase.steps = each;
    return phase;
}

// Adds the parts of `cut`. The steps that those leave go to the clusters that they leave.
static inline llmc_split llmc_split_with(llmc_split split, llmc_split_phase cut, int32_t clusters) {
    int32_t done = cut.parts * cut.steps, time = llmc_add_phase(&split, cut, clusters);
    if (done < split.steps) {
        int32_t idle = clusters - cut.tiles * cut.parts, last = cut.tiles % idle;
        llmc_split_phase rest = {cut.first_tile, cut.tiles - last, 1, done, split.steps - done, 0};
        int32_t rest_time = llmc_add_phase(&split, rest, idle);
        rest.first_tile += rest.tiles;
        rest.tiles = last;
        rest_time += llmc_add_phase(&split, llmc_cut_evenly(rest, idle), idle);
        time = (int32_t)llmc_max(time, rest_time);
    }
    split.time += time + LLMC_ADDING_TIME + split.slots / LLMC_SLOTS_IN_A_STEP;
    return split;
}

static inline llmc_split llmc_split_of(int32_t clusters, int32_t tiles, int32_t steps,
                                       int32_t most_slots) {
    llmc_split best = llmc_whole_tiles(clusters, tiles, steps);
    int32_t left = tiles % clusters;
    if (left == 0) return best;
    llmc_split whole = llmc_whole_tiles(clusters, tiles - left, steps);
    llmc_split_phase all = {tiles - left, left, 1, 0, steps, 0};
    llmc_split_phase cut = llmc_cut_evenly(all, clusters);
    int32_t shortest = left * cut.parts < clusters ? left * steps / clusters : cut.steps;
    for (int32_t stride = 1 + (cut.steps - shortest) / 64; cut.steps >= llmc_max(1, shortest);
         cut.steps -= stride) {
        llmc_split split = llmc_split_with(whole, cut, clusters);
        if (split.slots <= most_slots && split.time < best.time) best = split;
    }
    return best;
}

#endif
