// How Hopper's long FP8 products are cut among the clusters.
#include "dev/tests/check.h"
#include "llmc/cuda/sm90/fp8_schedule.h"

enum { MAX_TILES = 210, MAX_CLUSTERS = 72, MAX_SLOTS = 128 };

// Gives each item to the cluster that is free first. A tile's parts must follow each other along k,
// in the order in which they are added. Returns the steps of the busiest cluster, or -1.
static int32_t busiest_cluster(llmc_split split, int32_t clusters, int32_t tiles, int32_t steps) {
    int32_t done[MAX_TILES] = {0}, work[MAX_CLUSTERS] = {0}, slots = 0, most = 0;
    for (int32_t index = 0; index < split.items; index++) {
        llmc_split_item item = llmc_split_item_at(&split, index);
        if (item.tile >= tiles || done[item.tile] != item.first_step || item.steps < 1) return -1;
        if (item.slot < 0 ? item.steps != steps : item.slot != slots++) return -1;
        done[item.tile] += item.steps;
        int32_t *first_free = work;
        for (int32_t *own = work; own < work + clusters; own++) {
            if (*own < *first_free) first_free = own;
        }
        *first_free += item.steps;
        most = (int32_t)llmc_max(most, *first_free);
    }
    for (int32_t tile = 0; tile < tiles; tile++) {
        if (done[tile] != steps) return -1;
    }
    return slots == split.slots ? most : -1;
}

static bool each_step_of_each_tile_is_taken_once(void) {
    static const int32_t CLUSTERS[] = {1, 2, 7, 57, 66}, SLOTS[] = {0, 20, MAX_SLOTS};
    static const int32_t STEPS[] = {1, 2, 7, 15, 16, 17, 31, 64, 129, 512, 1187};
    for (size_t i = 0; i < LLMC_COUNT(CLUSTERS) * LLMC_COUNT(STEPS); i++) {
        int32_t clusters = CLUSTERS[i / LLMC_COUNT(STEPS)], steps = STEPS[i % LLMC_COUNT(STEPS)];
        for (int32_t j = 0; j < 3 * MAX_TILES; j++) {
            int32_t tiles = 1 + j / 3, slots = SLOTS[j % 3];
            llmc_split split = llmc_split_of(clusters, tiles, steps, slots);
            CHECK(split.slots <= slots && busiest_cluster(split, clusters, tiles, steps) > 0);
        }
    }
    return true;
}

static bool an_h100_is_kept_busy(void) {
    enum { CLUSTERS = 66, STEPS = 512 };
    for (int32_t tiles = 4; tiles <= MAX_TILES; tiles++) {
        llmc_split split = llmc_split_of(CLUSTERS, tiles, STEPS, MAX_SLOTS);
        int32_t most = busiest_cluster(split, CLUSTERS, tiles, STEPS);
        CHECK(tiles * STEPS >= 0.88 * CLUSTERS * most);
    }
    return true;
}

int main(void) {
    return RUN(each_step_of_each_tile_is_taken_once) + RUN(an_h100_is_kept_busy) != 0;
}
