#include "llmc/checkpoint/checksums.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/buffer.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/file.h"

enum { LANES = 4, STRIPE_BYTES = 32, PIECE_BYTES = 1 << 20 };
enum { DIGITS = 16, NAME_COLUMN = DIGITS + 2, LONGEST_LIST = 4096 };

// ---- XXH64, with a seed of 0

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

static llmc_status hash_file(const llmc_file *file, char *piece, uint64_t *hash,
                             llmc_error *error) {
    uint64_t lanes[LANES] = {PRIME[0] + PRIME[1], PRIME[1], 0, -PRIME[0]};
    uint64_t tail = file->size % STRIPE_BYTES, striped = file->size - tail;
    for (uint64_t offset = 0; offset < striped; offset += PIECE_BYTES) {
        size_t size = (size_t)llmc_min(PIECE_BYTES, (int64_t)(striped - offset));
        LLMC_TRY(llmc_file_read(file, offset, piece, size, error));
        for (const char *stripe = piece; stripe < piece + size; stripe += STRIPE_BYTES) {
            for (int i = 0; i < LANES; i++) lanes[i] = mix(lanes[i], word_at(stripe + 8 * i, 8));
        }
    }
    LLMC_TRY(llmc_file_read(file, striped, piece, tail, error));
    *hash = finish((striped ? merge(lanes) : PRIME[4]) + file->size, piece, tail);
    return LLMC_OK;
}

llmc_status llmc_checksum_file(const char *path, uint64_t *checksum, llmc_error *error) {
    llmc_file file = {0};
    LLMC_TRY(llmc_file_open(&file, path, error));
    char *piece = malloc((size_t)llmc_min(PIECE_BYTES, (int64_t)file.size + 1));
    llmc_status status = piece ? hash_file(&file, piece, checksum, error)
                               : LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", path);
    free(piece);
    llmc_file_close(&file);
    return status;
}

// ---- The list

typedef struct listing {
    llmc_buffer lines;
    const char *left_out;
} listing;

static llmc_status add_line(void *user, const char *folder, const char *name, llmc_error *error) {
    listing *list = user;
    if (strcmp(name, list->left_out) == 0) return LLMC_OK;
    char path[LLMC_PATH_BYTES];
    uint64_t checksum;
    LLMC_TRY(llmc_path_join(path, folder, name, error));
    LLMC_TRY(llmc_checksum_file(path, &checksum, error));
    llmc_buffer_printf(&list->lines, "%016" PRIx64 "  %s\n", checksum, name);
    return LLMC_OK;
}

llmc_status llmc_checksums_write(const char *folder, const char *last, llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, LLMC_CHECKSUMS_FILE, error));
    listing list = {.left_out = last};
    llmc_status status = llmc_list_folder(folder, add_line, &list, error);
    list.left_out = "";
    if (status == LLMC_OK) status = add_line(&list, folder, last, error);
    if (status == LLMC_OK) status = llmc_buffer_save(&list.lines, path, error);
    llmc_buffer_free(&list.lines);
    return status;
}

static llmc_status verify_file(const char *folder, const char *name, uint64_t listed,
                               llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    uint64_t found;
    LLMC_TRY(llmc_path_join(path, folder, name, error));
    LLMC_TRY(llmc_checksum_file(path, &found, error));
    if (found == listed) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: does not match its checksum", path);
}

// The line's name, which now ends in a NUL, or NULL if the line is not as add_line writes it.
static const char *take_name(char *line) {
    if (strspn(line, "0123456789abcdef") != DIGITS || strncmp(line + DIGITS, "  ", 2) != 0) {
        return NULL;
    }
    char *name = line + NAME_COLUMN, *end = name + strcspn(name, "/\n");
    if (end == name || *end != '\n') return NULL;
    *end = '\0';
    return name;
}

llmc_status llmc_checksums_verify(const char *folder, const char *last, const char *only,
                                  llmc_error *error) {
    char path[LLMC_PATH_BYTES], *text;
    size_t size;
    LLMC_TRY(llmc_path_join(path, folder, LLMC_CHECKSUMS_FILE, error));
    LLMC_TRY(llmc_read_file(path, LONGEST_LIST, &text, &size, error));
    llmc_status status = LLMC_OK;
    const char *name = NULL;
    for (char *line = text; status == LLMC_OK && line < text + size; line += strlen(line) + 1) {
        name = take_name(line);
        if (!name) break;
        if (only && strcmp(name, only) != 0) continue;
        status = verify_file(folder, name, strtoull(line, NULL, 16), error);
    }
    if (status == LLMC_OK && (!name || strcmp(name, last) != 0)) {
        status = LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: is cut short or garbled", path);
    }
    free(text);
    return status;
}
