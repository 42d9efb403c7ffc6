#include "llmc/base/arena.h"

#include <stdbool.h>

#include "llmc/base/common.h"

static uint64_t end_of(const llmc_arena_buffer *buffer) {
    return buffer->offset + (uint64_t)llmc_round_up((int64_t)buffer->bytes, LLMC_ALIGNMENT);
}

static void swap(llmc_arena_buffer *a, llmc_arena_buffer *b) {
    llmc_arena_buffer held = *a;
    *a = *b;
    *b = held;
}

// The bytes of all the buffers that share a phase with this one.
static uint64_t rival_bytes(const llmc_arena_buffer *buffer, const llmc_arena_buffer *all,
                            int64_t count) {
    uint64_t bytes = 0;
    for (int64_t i = 0; i < count; i++) bytes += all[i].phases & buffer->phases ? all[i].bytes : 0;
    return bytes;
}

// Buffers with more rivals go first, then larger ones. So one that two full phases share lies below
// both, and the buffers of each can lie over the other's.
static bool goes_before(const llmc_arena_buffer *a, const llmc_arena_buffer *b,
                        const llmc_arena_buffer *all, int64_t count) {
    uint64_t a_rivals = rival_bytes(a, all, count), b_rivals = rival_bytes(b, all, count);
    return a_rivals != b_rivals ? a_rivals > b_rivals : a->bytes > b->bytes;
}

// A placed buffer that shares both a phase and some bytes with this one, or NULL.
static const llmc_arena_buffer *find_clash(const llmc_arena_buffer *buffer,
                                           const llmc_arena_buffer *placed, int64_t count) {
    for (const llmc_arena_buffer *other = placed; other < placed + count; other++) {
        bool overlaps = buffer->offset < end_of(other) && other->offset < end_of(buffer);
        if (overlaps && (buffer->phases & other->phases)) return other;
    }
    return NULL;
}

uint64_t llmc_arena_place(llmc_arena_buffer *buffers, int64_t count) {
    int64_t lasting = 0;
    uint64_t floor = 0;
    for (int64_t i = 0; i < count; i++) {
        if (buffers[i].phases != LLMC_EVERY_PHASE) continue;
        buffers[i].offset = floor;
        floor = end_of(&buffers[i]);
        swap(&buffers[i], &buffers[lasting++]);
    }

    uint64_t total = floor;
    for (int64_t i = lasting; i < count; i++) {
        for (int64_t j = i + 1; j < count; j++) {
            if (goes_before(&buffers[j], &buffers[i], buffers + lasting, count - lasting)) {
                swap(&buffers[i], &buffers[j]);
            }
        }
        buffers[i].offset = floor;
        const llmc_arena_buffer *clash;
        while ((clash = find_clash(&buffers[i], buffers + lasting, i - lasting))) {
            buffers[i].offset = end_of(clash);
        }
        if (end_of(&buffers[i]) > total) total = end_of(&buffers[i]);
    }
    return total;
}

void llmc_arena_bind(const llmc_arena_buffer *buffers, int64_t count, void *base) {
    for (int64_t i = 0; i < count; i++) *buffers[i].pointer = (char *)base + buffers[i].offset;
}
