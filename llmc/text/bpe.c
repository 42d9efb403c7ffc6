#include "llmc/text/bpe.h"

#include "llmc/base/utf8.h"

enum { WINDOW_SYMBOLS = 256, OVERLAP_TOKENS = 4 };

// A token in a linked list, at the place of its first symbol.
typedef struct node {
    int32_t id, previous, next;
    int32_t merged; // with the next node, at `rank`; a rank of 0 means no merge
    uint32_t rank;
} node;

// A min-heap of rank << 32 | place. An entry is stale once its node has another rank.
typedef struct heap {
    uint64_t *keys;
    size_t count;
} heap;

static void heap_push(heap *queue, uint64_t key) {
    size_t at = queue->count++;
    for (; at > 0 && queue->keys[(at - 1) / 2] > key; at = (at - 1) / 2) {
        queue->keys[at] = queue->keys[(at - 1) / 2];
    }
    queue->keys[at] = key;
}

static uint64_t heap_pop(heap *queue) {
    uint64_t *keys = queue->keys, least = keys[0], last = keys[--queue->count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < queue->count; at = child) {
        child += child + 1 < queue->count && keys[child + 1] < keys[child];
        if (last <= keys[child]) break;
        keys[at] = keys[child];
    }
    keys[at] = last;
    return least;
}

llmc_merge *llmc_merge_slot(const llmc_bpe *bpe, int32_t left, int32_t right) {
    for (uint64_t hash = llmc_scramble((uint64_t)left << 32 | (uint32_t)right);; hash++) {
        llmc_merge *slot = &bpe->merges[hash & bpe->merge_mask];
        if (!slot->rank || (slot->left == left && slot->right == right)) return slot;
    }
}

static void offer_pair(const llmc_bpe *bpe, node *nodes, int32_t count, int32_t at, heap *queue) {
    node *left = &nodes[at];
    left->rank = 0;
    if (left->next == count) return;
    const llmc_merge *merge = llmc_merge_slot(bpe, left->id, nodes[left->next].id);
    left->rank = merge->rank;
    left->merged = merge->merged;
    if (merge->rank) heap_push(queue, (uint64_t)merge->rank << 32 | (uint32_t)at);
}

static void *reserve(llmc_buffer *buffer, size_t bytes) {
    buffer->size = 0;
    return llmc_buffer_extend(buffer, bytes);
}

// The merged list, which starts at node 0, or NULL when memory runs out.
static const node *merge_symbols(const llmc_bpe *bpe, llmc_bpe_scratch *scratch,
                                 const int32_t *symbols, int32_t count) {
    node *nodes = reserve(&scratch->nodes, (size_t)count * sizeof(node));
    heap queue = {reserve(&scratch->heap, 2 * (size_t)count * sizeof(uint64_t)), 0};
    if (!nodes || !queue.keys) return NULL;
    for (int32_t i = 0; i < count; i++) nodes[i] = (node){symbols[i], i - 1, i + 1, 0, 0};
    for (int32_t i = 0; i < count; i++) offer_pair(bpe, nodes, count, i, &queue);
    while (queue.count > 0) {
        uint64_t key = heap_pop(&queue);
        int32_t at = (int32_t)(key & INT32_MAX);
        node *left = &nodes[at];
        if (left->rank != key >> 32) continue;
        nodes[left->next].rank = 0;
        left->id = left->merged;
        left->next = nodes[left->next].next;
        if (left->next < count) nodes[left->next].previous = at;
        offer_pair(bpe, nodes, count, at, &queue);
        if (at > 0) offer_pair(bpe, nodes, count, left->previous, &queue);
    }
    return nodes;
}

static int32_t first_symbols(const llmc_bpe *bpe, const char *word, size_t length,
                             int32_t *symbols) {
    int32_t count = 0;
    for (size_t at = 0; at < length;) {
        size_t bytes = bpe->by_characters ? llmc_utf8_length(word + at, length - at) : 0;
        int32_t id = bytes ? llmc_word_id(&bpe->words, word + at, bytes) : -1;
        if (id < 0) {
            bytes = 1;
            id = bpe->byte_ids[(uint8_t)word[at]];
        }
        if (id >= 0) symbols[count++] = id;
        at += bytes;
    }
    return count;
}

// A list of tokens is a word's encoding exactly when each two neighbours are the encoding of their
// own bytes. So a long word is merged a window at a time, in linear time: each window starts a few
// tokens back, and joins what came before if it gives the first of those tokens again. If it does
// not, the windows grow. Returns the number of ids, or -1 when memory runs out.
static int32_t merge_windows(const llmc_bpe *bpe, llmc_bpe_scratch *scratch, const int32_t *symbols,
                             int32_t count, int32_t *ids) {
    int32_t *starts = reserve(&scratch->starts, (size_t)count * sizeof *starts);
    if (!starts) return -1;
    int32_t tokens = 0, done = 0;
    for (int64_t growth = 1; done < count;) {
        int32_t kept = (int32_t)llmc_max(tokens - OVERLAP_TOKENS * growth, 0);
        int32_t from = kept > 0 ? starts[kept] : 0;
        int32_t to = (int32_t)llmc_min(done + WINDOW_SYMBOLS * growth, count);
        const node *nodes = merge_symbols(bpe, scratch, symbols + from, to - from);
        if (!nodes) return -1;
        if (kept > 0 && from + nodes[0].next != starts[kept + 1]) {
            growth *= 2;
            continue;
        }
        tokens = kept;
        for (int32_t at = 0; at < to - from; at = nodes[at].next) {
            starts[tokens] = from + at;
            ids[tokens++] = nodes[at].id;
        }
        done = to;
    }
    return tokens;
}

void llmc_bpe_encode(const llmc_bpe *bpe, llmc_bpe_scratch *scratch, const char *word,
                     size_t length, llmc_buffer *ids) {
    int32_t whole = llmc_word_id(&bpe->words, word, length);
    if (whole >= 0 && bpe->tokens[whole].is_whole) {
        llmc_buffer_append(ids, &whole, sizeof whole);
        return;
    }
    int32_t *symbols = reserve(&scratch->symbols, length * sizeof *symbols);
    int32_t *room = llmc_buffer_extend(ids, length * sizeof *room);
    if (!room) return;
    int32_t count = symbols ? first_symbols(bpe, word, length, symbols) : -1;
    if (count > 0) count = merge_windows(bpe, scratch, symbols, count, room);
    ids->failed = count < 0;
    ids->size -= (length - (size_t)llmc_max(count, 0)) * sizeof *room;
}

void llmc_bpe_scratch_free(llmc_bpe_scratch *scratch) {
    llmc_buffer_free(&scratch->symbols);
    llmc_buffer_free(&scratch->nodes);
    llmc_buffer_free(&scratch->heap);
    llmc_buffer_free(&scratch->starts);
}

void llmc_bpe_free(llmc_bpe *bpe) {
    free(bpe->tokens);
    llmc_buffer_free(&bpe->spellings);
    free(bpe->words.slots);
    free(bpe->merges);
}
