// The order and the time of Hopper's tiles, against integer arithmetic and a simulation.
#include "dev/tests/check.h"
#include "llmc/cuda/sm90/gemm_schedule.h"

enum { MAX_TILES = (1 << 21) - 1, MAX_CLUSTERS = 66 };

// Down a band's column, then the next column, then the next band.
static bool is_placed_in_order(int32_t rows, int32_t columns, int32_t band) {
    llmc_tile_grid grid = llmc_tile_grid_of(rows, columns, band);
    for (int32_t tile = 0; tile < rows * columns; tile++) {
        int32_t top = tile / (band * columns) * band, within = tile % (band * columns);
        int32_t height = (int32_t)llmc_min(band, rows - top);
        llmc_tile_place place = llmc_place_tile(grid, tile);
        if (place.row == top + within % height && place.column == within / height) continue;
        printf("  tile %d of %d x %d in bands of %d\n", tile, rows, columns, band);
        return false;
    }
    return true;
}

static bool small_grids_are_placed_in_order(void) {
    for (int32_t rows = 1; rows <= 40; rows++) {
        for (int32_t columns = 1; columns <= 24; columns++) {
            for (int32_t band = 1; band <= 42; band++)
                CHECK(is_placed_in_order(rows, columns, band));
        }
    }
    return true;
}

static bool the_largest_grids_are_placed_in_order(void) {
    static const int32_t ROWS[] = {1, 7, 41, 1447, 65521, MAX_TILES / 3, MAX_TILES};
    static const int32_t BANDS[] = {1, 3, 8, 11, 47};
    for (size_t i = 0; i < LLMC_COUNT(ROWS); i++) {
        for (size_t j = 0; j < LLMC_COUNT(BANDS); j++) {
            CHECK(is_placed_in_order(ROWS[i], MAX_TILES / ROWS[i], BANDS[j]));
        }
    }
    return true;
}

// Each tile goes to the cluster that comes free first.
static bool launch_is_sound(int32_t clusters, llmc_tile_load first, llmc_tile_load second) {
    int64_t free_at[MAX_CLUSTERS] = {0}, end = 0;
    for (int32_t tile = 0; tile < first.tiles + second.tiles; tile++) {
        int32_t taker = 0;
        for (int32_t cluster = 1; cluster < clusters; cluster++) {
            if (free_at[cluster] < free_at[taker]) taker = cluster;
        }
        free_at[taker] += llmc_tile_time(tile < first.tiles ? first : second);
        end = llmc_max(end, free_at[taker]);
    }
    CHECK(llmc_launch_time(clusters, first, second) == end);
    return true;
}

static bool a_launch_takes_the_predicted_time(void) {
    static const int32_t CLUSTERS[] = {1, 2, 3, 7, 57, MAX_CLUSTERS};
    static const int32_t TILES[] = {0, 1, 2, 5, 6, 21, 56, 65, 66, 67, 131, 132, 200, 512};
    static const int32_t STEPS[] = {1, 12, 13, 64, 788};
    enum { KINDS = LLMC_COUNT(TILES), LOADS = KINDS * LLMC_COUNT(STEPS) };
    for (size_t i = 0; i < LLMC_COUNT(CLUSTERS); i++) {
        for (int pair = 0; pair < LOADS * LOADS; pair++) {
            int a = pair / LOADS, b = pair % LOADS;
            llmc_tile_load first = {TILES[a % KINDS], STEPS[a / KINDS]};
            llmc_tile_load second = {TILES[b % KINDS], STEPS[b / KINDS]};
            if (launch_is_sound(CLUSTERS[i], first, second)) continue;
            printf("  %d clusters: %d tiles of %d steps, then %d of %d\n", CLUSTERS[i], first.tiles,
                   first.steps, second.tiles, second.steps);
            return false;
        }
    }
    return true;
}

static bool idle_clusters_start_on_the_second_product(void) {
    llmc_tile_load one_long = {1, 96}, many_short = {30, 6};
    CHECK(llmc_launch_time(4, one_long, many_short) == llmc_tile_time(one_long));
    return true;
}

int main(void) {
    int failed = RUN(small_grids_are_placed_in_order) + RUN(the_largest_grids_are_placed_in_order);
    failed += RUN(a_launch_takes_the_predicted_time);
    return failed + RUN(idle_clusters_start_on_the_second_product) != 0;
}
