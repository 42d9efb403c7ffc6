#include "llmc/base/xxh64.h"

#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"

enum { LANES = 4, STRIPE_BYTES = 32, PIECE_BYTES = 1 << 20 };

static const uint64_t PRIME[] = {0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
                                 0x85ebca77c2b2ae63, 0x27d4eb2f165667c5};

static uint64_t rotate(uint64_t bits, int left) { return bits << left | bits >> (64 - left); }

static uint64_t word_at(const char *bytes, size_t size) {
    uint64_t word = 0;
    memcpy(&word, bytes, size);
    return word;
}

static uint64_t mix(uint64_t lane, uint64_t word) {
    return rotate(lane + word * PRIME[1], 31) * PRIME[0];
}

static uint64_t merge(const uint64_t *lanes) {
    uint64_t hash =
        rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) + rotate(lanes[3], 18);
    for (int i = 0; i < LANES; i++) hash = (hash ^ mix(0, lanes[i])) * PRIME[0] + PRIME[3];
    return hash;
}

// `tail` is what follows the last whole stripe.
static uint64_t finish(uint64_t hash, const char *tail, size_t size) {
    for (; size >= 8; tail += 8, size -= 8) {
        hash = rotate(hash ^ mix(0, word_at(tail, 8)), 27) * PRIME[0] + PRIME[3];
    }
    for (; size >= 4; tail += 4, size -= 4) {
        hash = rotate(hash ^ word_at(tail, 4) * PRIME[0], 23) * PRIME[1] + PRIME[2];
    }
    for (; size; tail++, size--) hash = rotate(hash ^ word_at(tail, 1) * PRIME[4], 11) * PRIME[0];
    hash = (hash ^ hash >> 33) * PRIME[1];
    hash = (hash ^ hash >> 29) * PRIME[2];
    return hash ^ hash >> 32;
}

static llmc_status hash_file(const llmc_file *file, uint64_t start, char *piece, uint64_t *hash,
                             llmc_error *error) {
    uint64_t lanes[LANES] = {PRIME[0] + PRIME[1], PRIME[1], 0, -PRIME[0]};
    uint64_t length = file->size - start, tail = length % STRIPE_BYTES, striped = length - tail;
    for (uint64_t offset = 0; offset < striped; offset += PIECE_BYTES) {
        size_t size = (size_t)llmc_min(PIECE_BYTES, (int64_t)(striped - offset));
        LLMC_TRY(llmc_file_read(file, start + offset, piece, size, error));
        for (const char *stripe = piece; stripe < piece + size; stripe += STRIPE_BYTES) {
            for (int i = 0; i < LANES; i++) lanes[i] = mix(lanes[i], word_at(stripe + 8 * i, 8));
        }
    }
    LLMC_TRY(llmc_file_read(file, start + striped, piece, tail, error));
    *hash = finish((striped ? merge(lanes) : PRIME[4]) + length, piece, tail);
    return LLMC_OK;
}

llmc_status llmc_xxh64_file(const char *path, uint64_t start, uint64_t *hash, llmc_error *error) {
    llmc_file file = {0};
    LLMC_TRY(llmc_file_open(&file, path, error));
    if (start > file.size) start = file.size;
    char *piece = malloc((size_t)llmc_min(PIECE_BYTES, (int64_t)file.size + 1));
    llmc_status status = piece ? hash_file(&file, start, piece, hash, error)
                               : LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", path);
    free(piece);
    llmc_file_close(&file);
    return status;
}
