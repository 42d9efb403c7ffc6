// Which queries see which keys, and the order in which tiles run. Plain C, so the host can test it.
#ifndef LLMC_CUDA_ATTENTION_VISIBILITY_H
#define LLMC_CUDA_ATTENTION_VISIBILITY_H

#include "llmc/base/common.h"
#include "llmc/ops.h"

// Positions within a sequence are 32-bit, with room to add a tile to any of them.
#define LLMC_LONGEST_SEQUENCE (1 << 30)

// Positions in [begin, end); empty unless begin < end.
typedef struct llmc_span {
    int32_t begin, end;
} llmc_span;

// One entry of the batch.
typedef struct llmc_sequence {
    int32_t queries, keys;
    int32_t window;                 // in [1, keys]
    const uint8_t *key_mask;        // [keys], optional
    const int32_t *document_starts; // [queries], optional
} llmc_sequence;

LLMC_INLINE int32_t llmc_clamp32(int32_t value, int32_t least, int32_t most) {
    int32_t raised = value < least ? least : value;
    return raised > most ? most : raised;
}

LLMC_INLINE int32_t llmc_window_of(const llmc_attention *attention) {
    bool limits = attention->window > 0 && attention->window < attention->key_length;
    return (int32_t)(limits ? attention->window : attention->key_length);
}

LLMC_INLINE llmc_sequence llmc_sequence_of(const llmc_attention *attention, int64_t batch) {
    llmc_sequence sequence = {(int32_t)attention->query_length, (int32_t)attention->key_length,
                              llmc_window_of(attention), attention->key_mask,
                              attention->document_starts};
    if (sequence.key_mask) sequence.key_mask += batch * attention->key_length;
    if (sequence.document_starts) sequence.document_starts += batch * attention->query_length;
    return sequence;
}

LLMC_INLINE bool llmc_key_is_hidden(const llmc_sequence *sequence, int32_t key) {
    return key >= sequence->keys || (sequence->key_mask && sequence->key_mask[key]);
}

// The keys that `count` queries from `first` on see between them, the key mask aside.
LLMC_INLINE llmc_span llmc_keys_seen(const llmc_sequence *sequence, int32_t first, int32_t count) {
    llmc_span keys = {0, 0};
    if (first >= sequence->queries) return keys;
    int32_t earlier_keys = sequence->keys - sequence->queries;
    keys.end = llmc_clamp32(first + count, 0, sequence->queries) + earlier_keys;
    keys.begin = llmc_clamp32(first + earlier_keys + 1 - sequence->window, 0, keys.end);
    if (sequence->document_starts) {
        keys.begin = llmc_clamp32(sequence->document_starts[first], keys.begin, keys.end);
    }
    return keys;
}

// The first query whose window has moved past `key`, or the number of queries. It may be negative.
LLMC_INLINE int32_t llmc_window_end(const llmc_sequence *sequence, int32_t key) {
    int32_t keys_left = sequence->keys - key;
    return sequence->queries - (keys_left > sequence->window ? keys_left - sequence->window : 0);
}

// The queries that see any of `count` keys from `first` on, the key mask aside.
LLMC_INLINE llmc_span llmc_queries_seeing(const llmc_sequence *sequence, int32_t first,
                                          int32_t count) {
    llmc_span queries = {
        llmc_clamp32(first - (sequence->keys - sequence->queries), 0, sequence->queries),
        llmc_clamp32(llmc_window_end(sequence, first + count - 1), 0, sequence->queries)};
    if (!sequence->document_starts) return queries;
    // Bisect for the first query whose document starts after these keys.
    int32_t low = queries.begin;
    while (low < queries.end) {
        int32_t middle = low + (queries.end - low) / 2;
        if (sequence->document_starts[middle] < first + count) {
            low = middle + 1;
        } else {
            queries.end = middle;
        }
    }
    return queries;
}

// Bit i says whether position first + i is in the span.
LLMC_INLINE uint32_t llmc_span_bits(llmc_span span, int32_t first) {
    uint32_t from_begin = (uint32_t)(UINT64_MAX << llmc_clamp32(span.begin - first, 0, 32));
    uint32_t from_end = (uint32_t)(UINT64_MAX << llmc_clamp32(span.end - first, 0, 32));
    return from_begin & ~from_end;
}

// `count` aligned blocks of positions, of which the first starts at `first`.
typedef struct llmc_blocks {
    int32_t first, count;
} llmc_blocks;

LLMC_INLINE llmc_blocks llmc_blocks_over(llmc_span span, int32_t block_size) {
    llmc_blocks blocks = {span.begin / block_size * block_size, 0};
    if (span.begin < span.end) blocks.count = (span.end - blocks.first - 1) / block_size + 1;
    return blocks;
}

// The order of a launch's tiles. A head's tiles are ranked from the heaviest down:
//
//     for each band of ranks: for each section of heads: for each rank: for each head
//
// Tiles that run together then share their inputs in the L2 cache, and the light ones come last,
// to fill the time until the heavy ones end. If the heads do not divide into sections, the
// remainder goes first, since a short last section would have too few light tiles for that.
typedef struct llmc_tile_order {
    uint32_t heads; // of the whole batch
    uint32_t tiles; // of each head; heads * tiles is below 2^31
    uint32_t section_heads, band_tiles;
} llmc_tile_order;

typedef struct llmc_tile_id {
    uint32_t head;
    uint32_t rank; // 0 for the head's heaviest tile
} llmc_tile_id;

// One band, in sections of about `section_tiles` tiles.
LLMC_INLINE llmc_tile_order llmc_order_tiles(int64_t heads, int64_t tiles, int64_t section_tiles) {
    int64_t section_heads = llmc_min(heads, llmc_ceil_div(section_tiles, llmc_max(tiles, 1)));
    llmc_tile_order order = {(uint32_t)heads, (uint32_t)tiles, (uint32_t)section_heads,
                             (uint32_t)tiles};
    return order;
}

LLMC_INLINE llmc_tile_id llmc_tile_at(llmc_tile_order order, uint32_t index) {
    uint32_t first_rank = 0, ranks = order.band_tiles;
    if (ranks < order.tiles) {
        first_rank = index / (order.heads * ranks) * ranks;
        index -= first_rank * order.heads;
        if (ranks > order.tiles - first_rank) ranks = order.tiles - first_rank;
    }
    uint32_t first_head = 0, width = order.heads % order.section_heads;
    if (index >= width * ranks) {
        index -= width * ranks;
        first_head = width + index / (order.section_heads * ranks) * order.section_heads;
        index %= order.section_heads * ranks;
        width = order.section_heads;
    }
    llmc_tile_id tile = {first_head + index % width, first_rank + index / width};
    return tile;
}

#endif
