// The GPU attention kernels' spans, masks and tile order, against the definition in ops.h.
#include "dev/tests/check.h"
#include "llmc/cuda/attention/visibility.h"

enum { LONGEST = 40, MAX_HEADS = 24 };

static bool sees(const llmc_sequence *sequence, int32_t query, int32_t key) {
    int32_t distance = query + sequence->keys - sequence->queries - key;
    return query < sequence->queries && distance >= 0 && distance < sequence->window &&
           (!sequence->document_starts || key >= sequence->document_starts[query]);
}

static bool holds(llmc_span span, int32_t position) {
    return span.begin <= position && position < span.end;
}

// A tile's span holds every position that meets it, and a single row's holds no other.
static bool spans_match(const llmc_sequence *sequence, int32_t first, int32_t count) {
    llmc_span keys = llmc_keys_seen(sequence, first, count);
    llmc_span queries = llmc_queries_seeing(sequence, first, count);
    CHECK(keys.begin >= 0 && keys.end <= sequence->keys);
    CHECK(queries.begin >= 0 && queries.end <= sequence->queries);
    for (int32_t other = 0; other < sequence->keys; other++) {
        bool seen = false, seeing = false;
        for (int32_t own = first; own < first + count; own++) {
            seen |= sees(sequence, own, other);
            seeing |= sees(sequence, other, own);
        }
        CHECK(count == 1 ? holds(keys, other) == seen : holds(keys, other) >= seen);
        CHECK(count == 1 ? holds(queries, other) == seeing : holds(queries, other) >= seeing);
    }
    return true;
}

static bool all_spans_match(llmc_sequence sequence) {
    for (sequence.window = sequence.keys; sequence.window > 0; sequence.window /= 3) {
        for (int32_t first = 0; first < sequence.keys + 2; first++) {
            CHECK(spans_match(&sequence, first, 1) && spans_match(&sequence, first, 8));
        }
    }
    return true;
}

static bool spans_follow_the_definition(void) {
    for (int32_t keys = 1; keys <= LONGEST; keys += 3) {
        for (int32_t queries = 1; queries <= keys; queries++) {
            llmc_sequence sequence = {.queries = queries, .keys = keys};
            CHECK(all_spans_match(sequence));
            // Shifted starts also fall before the first key and after the query itself.
            for (int32_t shift = -3; shift <= 3; shift += 3) {
                int32_t starts[LONGEST];
                for (int32_t i = 0; i < queries; i++) {
                    starts[i] = (i + keys - queries) / 7 * 7 + shift;
                }
                sequence.document_starts = starts;
                CHECK(all_spans_match(sequence));
            }
        }
    }
    return true;
}

static bool tiles_skip_other_documents(void) {
    const int32_t starts[] = {0, 0, 0, 3, 3, 5, 5, 5};
    llmc_sequence sequence = {.queries = 8, .keys = 8, .window = 8, .document_starts = starts};
    llmc_span keys = llmc_keys_seen(&sequence, 4, 2);
    llmc_span queries = llmc_queries_seeing(&sequence, 2, 2);
    CHECK(keys.begin == 3 && keys.end == 6);
    CHECK(queries.begin == 2 && queries.end == 5);
    return true;
}

static bool tiles_skip_what_the_window_hides(void) {
    llmc_attention attention = {
        .query_length = LLMC_LONGEST_SEQUENCE, .key_length = LLMC_LONGEST_SEQUENCE, .window = 512};
    llmc_sequence sequence = llmc_sequence_of(&attention, 0);
    llmc_span keys = llmc_keys_seen(&sequence, 4096, 128);
    llmc_span queries = llmc_queries_seeing(&sequence, 4096, 128);
    CHECK(keys.begin == 4096 - 511 && keys.end == 4096 + 128);
    CHECK(queries.begin == 4096 && queries.end == 4096 + 128 + 511);
    attention.window = INT64_MAX;
    sequence = llmc_sequence_of(&attention, 0);
    CHECK(llmc_queries_seeing(&sequence, sequence.keys - 1, 128).end == sequence.queries);
    return true;
}

static bool sequences_find_their_masks(void) {
    const uint8_t key_mask[2][3] = {{0, 0, 0}, {7, 0, 0}};
    const int32_t starts[2][2] = {{0, 0}, {1, 2}};
    llmc_attention attention = {.query_length = 2,
                                .key_length = 3,
                                .key_mask = (const uint8_t *)key_mask,
                                .document_starts = (const int32_t *)starts};
    llmc_sequence second = llmc_sequence_of(&attention, 1);
    CHECK(llmc_key_is_hidden(&second, 0) && !llmc_key_is_hidden(&second, 2));
    CHECK(llmc_key_is_hidden(&second, 3));
    CHECK(llmc_keys_seen(&second, 1, 1).begin == 2);
    return true;
}

static bool bits_and_blocks_cover_spans(void) {
    for (int32_t begin = 0; begin < 100; begin++) {
        for (int32_t end = 0; end < 100; end++) {
            llmc_span span = {begin, end};
            llmc_blocks blocks = llmc_blocks_over(span, 32);
            CHECK(blocks.first % 32 == 0);
            for (int32_t first = 0; first < 160; first += 32) {
                uint32_t bits = llmc_span_bits(span, first);
                for (int i = 0; i < 32; i++) CHECK((bits >> i & 1) == holds(span, first + i));
                llmc_span visited = {blocks.first, blocks.first + blocks.count * 32};
                CHECK(holds(visited, first) == (bits != 0));
            }
        }
    }
    return true;
}

static bool runs_each_tile_once_heaviest_first(llmc_tile_order order) {
    uint32_t next_rank[MAX_HEADS] = {0};
    for (uint32_t index = 0; index < order.heads * order.tiles; index++) {
        llmc_tile_id tile = llmc_tile_at(order, index);
        CHECK(tile.head < order.heads && tile.rank < order.tiles);
        CHECK(tile.rank == next_rank[tile.head]++);
    }
    return true;
}

static bool tile_order_is_a_permutation(void) {
    for (int heads = 1; heads <= MAX_HEADS; heads++) {
        for (int tiles = 1; tiles <= 9; tiles++) {
            for (int section = 1; section <= MAX_HEADS * 9; section += 5) {
                llmc_tile_order order = llmc_order_tiles(heads, tiles, section);
                for (; order.band_tiles > 0; order.band_tiles--)
                    CHECK(runs_each_tile_once_heaviest_first(order));
            }
        }
    }
    llmc_tile_order largest = llmc_order_tiles(INT32_MAX / 7, 7, 528);
    llmc_tile_id last = llmc_tile_at(largest, largest.heads * largest.tiles - 1);
    CHECK(last.head == largest.heads - 1 && last.rank == 6);
    return true;
}

int main(void) {
    int failed = RUN(spans_follow_the_definition) + RUN(tiles_skip_other_documents) +
                 RUN(tiles_skip_what_the_window_hides) + RUN(sequences_find_their_masks) +
                 RUN(bits_and_blocks_cover_spans) + RUN(tile_order_is_a_permutation);
    return failed != 0;
}
