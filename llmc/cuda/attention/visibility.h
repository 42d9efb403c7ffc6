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
    const uint8_t *key_mask;        // [keys], optional
    const int32_t *document_starts; // [queries], optional
} llmc_sequence;

LLMC_INLINE int32_t llmc_clamp32(int32_t value, int32_t least, int32_t most) {
    int32_t raised = value < least ? least : value;
    return raised > most ? most : raised;
}

LLMC_INLINE llmc_sequence llmc_sequence_of(const llmc_attention *attention, int64_t batch) {
    llmc_sequence sequence = {(int32_t)attention->query_length, (int32_t)attention->key_length,
                              attention->key_mask, attention->document_starts};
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
    keys.end =
        llmc_clamp32(first + count, 0, sequence->queries) + (sequence->keys - sequence->queries);
    if (sequence->document_starts) {
        keys.begin = llmc_clamp32(sequence->document_starts[first], 0, keys.end);
    }
    return keys;
}

// The queries that see any of `count` keys from `first` on, the key mask aside.
LLMC_INLINE llmc_span llmc_queries_seeing(const llmc_sequence *sequence, int32_t first,
                                          int32_t count) {
    llmc_span queries = {
        llmc_clamp32(first - (sequence->keys - sequence->queries), 0, sequence->queries),
        sequence->queries};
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

// Heads run in sections, so that the running tiles share their inputs in the L2 cache. Within one,
// every head's heaviest tile comes first. The short section leads: the last must be long enough
// for its light tiles to fill the time that its heavy ones take.
typedef struct llmc_tile_order {
    uint32_t heads; // of the whole batch
    uint32_t tiles; // of each head; heads * tiles is below 2^31
    uint32_t section_heads;
} llmc_tile_order;

typedef struct llmc_tile_turn {
    uint32_t head;
    uint32_t rank; // 0 for the head's heaviest tile
} llmc_tile_turn;

LLMC_INLINE llmc_tile_order llmc_order_tiles(int64_t heads, int64_t tiles, int64_t section_tiles) {
    int64_t section_heads = llmc_min(heads, llmc_ceil_div(section_tiles, llmc_max(tiles, 1)));
    llmc_tile_order order = {(uint32_t)heads, (uint32_t)tiles, (uint32_t)section_heads};
    return order;
}

LLMC_INLINE llmc_tile_turn llmc_tile_at(llmc_tile_order order, uint32_t index) {
    uint32_t first_head = 0, width = order.heads % order.section_heads;
    if (index >= width * order.tiles) {
        index -= width * order.tiles;
        first_head = width + index / (order.section_heads * order.tiles) * order.section_heads;
        index %= order.section_heads * order.tiles;
        width = order.section_heads;
    }
    llmc_tile_turn turn = {first_head + index % width, index / width};
    return turn;
}

#endif
