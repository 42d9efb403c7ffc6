// Gives buffers offsets in one allocation. Two buffers share bytes only if no phase uses both.
#ifndef LLMC_BASE_ARENA_H
#define LLMC_BASE_ARENA_H

#include <stdint.h>

#define LLMC_EVERY_PHASE (~0u)

typedef struct llmc_arena_buffer {
    uint64_t bytes;
    unsigned phases; // a bit for each phase in which it holds something
    void **pointer;  // where its address goes
    uint64_t offset;
} llmc_arena_buffer;

// Sets every offset, reordering `buffers`, and returns the arena's size.
uint64_t llmc_arena_place(llmc_arena_buffer *buffers, int64_t count);
void llmc_arena_bind(const llmc_arena_buffer *buffers, int64_t count, void *base);

#endif
