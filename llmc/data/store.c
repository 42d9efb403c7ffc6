#include "llmc/data/store.h"

#include <inttypes.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"

// The part that holds a place; of several that start there, all but the last are empty.
static const llmc_part *part_at(const llmc_store *store, int64_t place) {
    const llmc_part *part = store->parts;
    for (int64_t count = store->part_count; count > 1; count -= count / 2) {
        if (part[count / 2].start <= place) part += count / 2;
    }
    return part;
}

static llmc_status read_part(const llmc_store *store, const llmc_part *part, int64_t first,
                             int64_t count, uint32_t *words, llmc_error *error) {
    if (part->kind == LLMC_NOT_A_SHARD) {
        LLMC_TRY(llmc_spool_read(&store->spool, (uint64_t)(part->spooled_at + first) * 4, words,
                                 (size_t)count * 4, error));
    } else {
        LLMC_TRY(llmc_shard_read(part->path, part->kind, first, count, words, error));
    }
    uint32_t id_bits = part->kind == LLMC_SHARD_32 ? UINT32_MAX : LLMC_WORD_ID;
    for (int64_t i = 0; i < count; i++) {
        uint32_t id = words[i] & id_bits;
        if (id >= store->vocabulary) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA,
                             "%s: the token at offset %" PRId64 " has id %u, beyond the model's "
                             "vocabulary of %" PRId64 ": was it made with another tokenizer?",
                             part->path, first + i, id, store->vocabulary);
        }
        if (part->has_examples) continue;
        words[i] = id | ((int32_t)id == part->delimiter ? LLMC_WORD_STARTS_DOCUMENT : 0);
    }
    return LLMC_OK;
}

llmc_status llmc_store_read(const llmc_store *store, int64_t first, int64_t count, uint32_t *words,
                            llmc_error *error) {
    for (const llmc_part *part = part_at(store, first); count > 0; part++) {
        int64_t some = llmc_min(count, part->start + part->tokens - first);
        if (some > 0) LLMC_TRY(read_part(store, part, first - part->start, some, words, error));
        first += some;
        words += some;
        count -= some;
    }
    return LLMC_OK;
}
