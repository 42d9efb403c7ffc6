// Buffers share an arena's bytes only when no phase uses both.
#include "dev/tests/check.h"
#include "llmc/base/arena.h"
#include "llmc/base/common.h"
#include "llmc/base/random.h"

enum { MAX_BUFFERS = 24, PHASES = 4 };

static bool is_sound(const llmc_arena_buffer *buffers, int count, uint64_t total) {
    uint64_t apart = 0;
    for (const llmc_arena_buffer *a = buffers; a < buffers + count; a++) {
        CHECK(a->offset % LLMC_ALIGNMENT == 0 && a->offset + a->bytes <= total);
        for (const llmc_arena_buffer *b = buffers; b < a; b++) {
            CHECK(!(a->phases & b->phases) || a->offset + a->bytes <= b->offset ||
                  b->offset + b->bytes <= a->offset);
        }
        apart += (uint64_t)llmc_round_up((int64_t)a->bytes, LLMC_ALIGNMENT);
    }
    CHECK(total <= apart);
    return true;
}

static bool random_buffers_never_collide(void) {
    for (uint64_t seed = 0; seed < 3000; seed++) {
        llmc_arena_buffer buffers[MAX_BUFFERS];
        int count = (int)(seed % (MAX_BUFFERS + 1));
        for (int i = 0; i < count; i++) {
            uint64_t bits = llmc_random(seed, (uint64_t)i);
            unsigned phases = bits % (1 << PHASES);
            buffers[i] = (llmc_arena_buffer){1 + (bits >> (24 + bits / 16 % 36)),
                                             .phases = phases ? phases : LLMC_EVERY_PHASE};
        }
        CHECK(is_sound(buffers, count, llmc_arena_place(buffers, count)));
    }
    return true;
}

static bool phases_take_turns_in_the_same_bytes(void) {
    static char memory[4096];
    void *lasting, *first, *second, *both;
    llmc_arena_buffer buffers[] = {{2000, 1, &first, 0},
                                   {1, 3, &both, 0},
                                   {2048, 2, &second, 0},
                                   {257, LLMC_EVERY_PHASE, &lasting, 0}};
    CHECK(llmc_arena_place(buffers, LLMC_COUNT(buffers)) == 512 + 256 + 2048);
    llmc_arena_bind(buffers, LLMC_COUNT(buffers), memory);
    CHECK(lasting == memory && both == memory + 512 && first == memory + 768 && second == first);
    return true;
}

// As the head's workspace and the blocks' scratch do, on top of the residual stream's gradient.
static bool two_full_phases_lie_over_each_other(void) {
    llmc_arena_buffer buffers[] = {{.bytes = 4096, .phases = 1 | 4 | 8},
                                   {.bytes = 256, .phases = 2 | 4},
                                   {.bytes = 8192, .phases = 2}};
    CHECK(llmc_arena_place(buffers, LLMC_COUNT(buffers)) == 256 + 8192);
    return true;
}

int main(void) {
    int failures = RUN(random_buffers_never_collide) + RUN(phases_take_turns_in_the_same_bytes);
    return failures + RUN(two_full_phases_lie_over_each_other) != 0;
}
