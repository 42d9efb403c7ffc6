#include "llmc/data/store.h"

#include <inttypes.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"

// ---- The store

// Of several parts that start at one place, all but the last are empty.
const llmc_part *llmc_part_at(const llmc_store *store, int64_t place) {
    const llmc_part *part = store->parts;
    for (int64_t count = store->part_count; count > 1; count -= count / 2) {
        if (part[count / 2].start <= place) part += count / 2;
    }
    return part;
}

static llmc_status read_part(const llmc_store *store, llmc_part *part, int64_t first, int64_t count,
                             uint32_t *words, llmc_error *error) {
    if (part->shard.kind == LLMC_NOT_A_SHARD) {
        LLMC_TRY(llmc_spool_read(&store->spool, (uint64_t)(part->spooled_at + first) * 4, words,
                                 (size_t)count * 4, error));
    } else {
        LLMC_TRY(llmc_shard_read(&part->shard, first, count, words, error));
    }
    uint32_t id_bits = part->shard.kind == LLMC_SHARD_32 ? UINT32_MAX : LLMC_WORD_ID;
    for (int64_t i = 0; i < count; i++) {
        uint32_t id = words[i] & id_bits;
        if (id >= store->vocabulary) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA,
                             "%s: the token at offset %" PRId64 " has id %u, beyond the model's "
                             "vocabulary of %" PRId64 ": was it made with another tokenizer?",
                             part->shard.path, first + i, id, store->vocabulary);
        }
        if (part->has_examples) continue;
        words[i] = id | ((int32_t)id == part->delimiter ? LLMC_WORD_STARTS_DOCUMENT : 0);
    }
    return LLMC_OK;
}

llmc_status llmc_store_read(const llmc_store *store, int64_t first, int64_t count, uint32_t *words,
                            llmc_error *error) {
    for (int64_t index = llmc_part_at(store, first) - store->parts; count > 0; index++) {
        llmc_part *part = &store->parts[index];
        int64_t some = llmc_min(count, part->start + part->tokens - first);
        if (some > 0) LLMC_TRY(read_part(store, part, first - part->start, some, words, error));
        first += some;
        words += some;
        count -= some;
    }
    return LLMC_OK;
}

// Checkpoints hold these hashes, so they must not change.
llmc_status llmc_sample_shard(const llmc_store *store, const llmc_part *part, uint64_t *hash,
                              llmc_error *error) {
    enum { WHOLLY_HASHED_BLOCKS = 128, SAMPLED_BLOCKS = 16 };
    int64_t blocks = llmc_ceil_div(part->tokens, LLMC_SCAN_WORDS);
    bool sampled = blocks > WHOLLY_HASHED_BLOCKS;
    uint32_t words[LLMC_SCAN_WORDS], bits = part->has_examples ? UINT32_MAX : LLMC_WORD_ID;
    *hash = 0;
    for (int64_t i = 0; i < (sampled ? SAMPLED_BLOCKS : blocks); i++) {
        int64_t first = sampled ? (part->tokens - LLMC_SCAN_WORDS) * i / (SAMPLED_BLOCKS - 1)
                                : i * LLMC_SCAN_WORDS;
        int64_t count = llmc_min(LLMC_SCAN_WORDS, part->tokens - first);
        LLMC_TRY(llmc_store_read(store, part->start + first, count, words, error));
        for (int64_t j = 0; j < count; j++) *hash = llmc_hash_word(*hash, words[j] & bits);
    }
    return LLMC_OK;
}

llmc_status llmc_visit_documents(const llmc_store *store, llmc_document_visitor *visit, void *user,
                                 llmc_error *error) {
    uint32_t words[LLMC_SCAN_WORDS];
    llmc_document document = {0};
    for (int64_t first = 0; first < store->tokens; first += LLMC_SCAN_WORDS) {
        int64_t count = llmc_min(LLMC_SCAN_WORDS, store->tokens - first);
        LLMC_TRY(llmc_store_read(store, first, count, words, error));
        for (int64_t i = 0; i < count; i++, document.tokens++) {
            if (!(words[i] & LLMC_WORD_STARTS_DOCUMENT)) continue;
            if (document.tokens > 0) visit(user, document);
            document = (llmc_document){first + i, .is_example = words[i] & LLMC_WORD_IS_PROMPT};
        }
    }
    if (document.tokens > 0) visit(user, document);
    return LLMC_OK;
}

// ---- Ranges

void llmc_add_range(llmc_buffer *ranges, int64_t first, int64_t end) {
    if (end <= first) return;
    llmc_range range = {first, end - first, 0};
    if (ranges->size > 0) {
        const llmc_range *last = (const llmc_range *)(ranges->bytes + ranges->size) - 1;
        range.start = last->start + last->tokens;
    }
    llmc_buffer_append(ranges, &range, sizeof range);
}

const llmc_range *llmc_range_at(const llmc_buffer *ranges, int64_t offset) {
    const llmc_range *range = (const llmc_range *)ranges->bytes;
    for (int64_t count = llmc_range_count(ranges); count > 1; count -= count / 2) {
        if (range[count / 2].start <= offset) range += count / 2;
    }
    return range;
}

llmc_status llmc_corpus_read(const llmc_corpus *corpus, int64_t first, int64_t count,
                             uint32_t *words, llmc_error *error) {
    for (const llmc_range *range = llmc_range_at(&corpus->ranges, first); count > 0; range++) {
        int64_t offset = first - range->start, some = llmc_min(count, range->tokens - offset);
        LLMC_TRY(llmc_store_read(corpus->store, range->first + offset, some, words, error));
        first += some;
        words += some;
        count -= some;
    }
    return LLMC_OK;
}
