#include "llmc/data/stream.h"

#include <inttypes.h>
#include <stdlib.h>

#include "llmc/base/error.h"
#include "llmc/base/random.h"
#include "llmc/data/packing.h"

enum { FEISTEL_ROUNDS = 6, LONGEST_SEQUENCE = 1 << 30, SHORTEST_PIECE = 128 };

struct llmc_stream {
    const llmc_corpus *corpus;
    const llmc_store *store;
    llmc_stream_options options;
    int64_t epoch_sequences;
    int64_t warmup_stages, stage_sequences;
    llmc_packing packing;     // of examples
    llmc_buffer ranges;       // of plain text: llmc_range, each cut into sequences by itself
    llmc_buffer words, batch; // one sequence as it is stored, and the batch's three arrays
};

// A permutation of [0, count) that needs no table: a Feistel network over enough bits, with cycle
// walking until the result is in range.
static int64_t permute(uint64_t key, int64_t index, int64_t count) {
    int half = 2;
    while ((int64_t)1 << 2 * half < count) half++;
    uint64_t mask = ((uint64_t)1 << half) - 1, value = (uint64_t)index;
    do {
        for (uint64_t round = 0; round < FEISTEL_ROUNDS; round++) {
            uint64_t high = value >> half, low = value & mask;
            value = low << half | ((high + llmc_random(key, low * FEISTEL_ROUNDS + round)) & mask);
        }
    } while (value >= (uint64_t)count);
    return (int64_t)value;
}

// The position within an epoch of the stream's `sequence`.
static int64_t index_of(const llmc_stream *stream, int64_t sequence) {
    int64_t count = stream->epoch_sequences, index = sequence % count;
    if (stream->options.order != LLMC_ORDER_SHUFFLED) {
        return stream->corpus->is_held_out ? permute(0, index, count) : index;
    }
    uint64_t key = llmc_random(stream->options.seed, LLMC_KEY_DATA_ORDER);
    return permute(llmc_random(key, (uint64_t)(sequence / count)), index, count);
}

static llmc_status find_span(const llmc_stream *stream, int64_t sequence, llmc_span *span,
                             llmc_error *error) {
    int64_t index = index_of(stream, sequence), length = stream->options.length;
    if (stream->store->has_examples) {
        return llmc_spool_read(&stream->packing.spans, (uint64_t)index * sizeof *span, span,
                               sizeof *span, error);
    }
    const llmc_range *range = llmc_range_at(&stream->ranges, index);
    int64_t offset = (index - range->start) * length;
    span->first = range->first + offset;
    span->words = (int32_t)llmc_min(length + 1, range->tokens - offset);
    span->targets = span->words - 1;
    return LLMC_OK;
}

void llmc_stream_warm_up(llmc_stream *stream, int64_t sequences) {
    int64_t stages = 0;
    while (stream->options.length >> (stages + 1) >= SHORTEST_PIECE) stages++;
    bool serves = stream->options.order == LLMC_ORDER_SHUFFLED && !stream->store->has_examples;
    stream->stage_sequences = serves && stages > 0 ? sequences / stages : 0;
    stream->warmup_stages = stream->stage_sequences > 0 ? stages : 0;
}

static int64_t count_pieces(const llmc_stream *stream, int64_t sequence) {
    if (sequence >= stream->warmup_stages * stream->stage_sequences) return 1;
    return (int64_t)1 << (stream->warmup_stages - sequence / stream->stage_sequences);
}

// Tokens [first, stop) of a sequence, and where they come from.
typedef struct piece {
    int32_t first, stop;
    llmc_span span;
} piece;

// A piece keeps its place in the sequence, and moves round its stage by a distance that depends on
// that place. So each is taken once, and a batch holds more unrelated text.
static llmc_status find_piece(const llmc_stream *stream, int64_t sequence, int64_t index,
                              piece *found, llmc_error *error) {
    int64_t pieces = count_pieces(stream, sequence), length = stream->options.length;
    found->first = (int32_t)(length * index / pieces);
    found->stop = (int32_t)(length * (index + 1) / pieces);
    llmc_span *span = &found->span;
    if (pieces == 1) return find_span(stream, sequence, span, error);

    int64_t stage = stream->stage_sequences, within = sequence % stage;
    int64_t moved = (within + index * llmc_ceil_div(stage, pieces)) % stage;
    LLMC_TRY(find_span(stream, sequence - within + moved, span, error));
    span->targets = (int32_t)llmc_max(llmc_min(span->targets, found->stop) - found->first, 0);
    span->words = span->targets ? span->targets + 1 : 0;
    span->first += span->targets ? found->first : 0;
    return LLMC_OK;
}

static llmc_status read_span(const llmc_stream *stream, llmc_span span, uint32_t *words,
                             llmc_error *error) {
    if (stream->store->has_examples) {
        return llmc_corpus_read(stream->corpus, span.first, span.words, words, error);
    }
    return llmc_store_read(stream->store, span.first, span.words, words, error);
}

// Whether llm.c would read this corpus: whole shards, each with at least one group.
static bool suits_grouping(const llmc_stream *stream) {
    const llmc_store *store = stream->store;
    if (store->has_text || stream->corpus->tokens < store->tokens) return false;
    for (int64_t i = 0; i < store->part_count; i++) {
        int64_t whole = (store->parts[i].tokens - 1) / stream->options.length;
        if (whole < stream->options.group) return false;
    }
    return true;
}

static void add_sequences(llmc_stream *stream, int64_t first, int64_t tokens, int64_t sequences) {
    if (sequences == 0) return;
    llmc_range range = {first, tokens, .start = stream->epoch_sequences};
    llmc_buffer_append(&stream->ranges, &range, sizeof range);
    stream->epoch_sequences += sequences;
}

// A range of N tokens has N - 1 targets.
static void cut_plain_text(llmc_stream *stream) {
    const llmc_store *store = stream->store;
    int64_t length = stream->options.length;
    if (stream->options.order == LLMC_ORDER_GROUPED && suits_grouping(stream)) {
        for (const llmc_part *part = store->parts; part < store->parts + store->part_count;
             part++) {
            int64_t whole = (part->tokens - 1) / length;
            add_sequences(stream, part->start, part->tokens, whole - whole % stream->options.group);
        }
        return;
    }
    bool drops_last = store->is_format_1 && stream->options.order == LLMC_ORDER_SHUFFLED;
    const llmc_range *ranges = (const llmc_range *)stream->corpus->ranges.bytes;
    for (int64_t i = 0; i < llmc_range_count(&stream->corpus->ranges); i++) {
        int64_t targets = ranges[i].tokens - 1;
        add_sequences(stream, ranges[i].first, ranges[i].tokens,
                      drops_last ? targets / length : llmc_ceil_div(targets, length));
    }
}

static llmc_status count_sequences(llmc_stream *stream, llmc_error *error) {
    const llmc_store *store = stream->store;
    if (store->has_examples) {
        LLMC_TRY(llmc_pack(&stream->packing, stream->corpus, stream->options.length, error));
        stream->epoch_sequences = stream->packing.count;
        if (stream->epoch_sequences > 0) return LLMC_OK;
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: has no reply to learn from", store->name);
    }
    cut_plain_text(stream);
    if (stream->epoch_sequences > 0) return llmc_buffer_status(&stream->ranges, error);
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: has %" PRId64 " tokens, which is too few",
                     store->name, stream->corpus->tokens);
}

static llmc_status check_delimiters(const llmc_store *store, llmc_error *error) {
    for (const llmc_part *part = store->parts; part < store->parts + store->part_count; part++) {
        LLMC_REQUIRE(part->has_examples || part->delimiter >= 0, error,
                     "%s: the document mask needs to know which token starts a document: give "
                     "--tokenizer a tokenizer that has a BOS or an EOS",
                     part->shard.path);
    }
    return LLMC_OK;
}

llmc_status llmc_stream_open(const llmc_corpus *corpus, const llmc_stream_options *options,
                             llmc_stream **stream, llmc_error *error) {
    *stream = NULL;
    LLMC_REQUIRE(options->length > 0 && options->length <= LONGEST_SEQUENCE, error,
                 "a sequence cannot have %" PRId64 " tokens", options->length);
    if (options->document_mask) LLMC_TRY(check_delimiters(corpus->store, error));
    llmc_stream *made = malloc(sizeof *made);
    if (!made) return LLMC_NO_MEMORY(error);
    *made = (llmc_stream){corpus, corpus->store, .options = *options};
    made->options.group = llmc_max(options->group, 1);
    made->options.document_mask |= corpus->store->has_examples;
    llmc_status status = count_sequences(made, error);
    if (status == LLMC_OK) {
        *stream = made;
    } else {
        llmc_stream_close(made);
    }
    return status;
}

void llmc_stream_close(llmc_stream *stream) {
    if (!stream) return;
    llmc_spool_free(&stream->packing.spans);
    llmc_buffer_free(&stream->ranges);
    llmc_buffer_free(&stream->words);
    llmc_buffer_free(&stream->batch);
    free(stream);
}

llmc_stream_info llmc_stream_describe(const llmc_stream *stream) {
    int64_t stages = stream->warmup_stages;
    return (llmc_stream_info){stream->epoch_sequences, stream->packing.split_examples,
                              stages ? stream->options.length >> stages : 0};
}

// Padding is token 0, in a document of its own, with no targets.
static void fill_piece(const llmc_stream *stream, piece own, const uint32_t *words, int32_t *tokens,
                       int32_t *targets, int32_t *starts) {
    bool packed = stream->store->has_examples, masked = stream->options.document_mask;
    int32_t count = own.span.words, start = own.first;
    for (int32_t i = 0, at = own.first; at < own.stop; i++, at++) {
        if (i == count || (masked && i < count && words[i] & LLMC_WORD_STARTS_DOCUMENT)) start = at;
        bool counted = i + 1 < count && (!packed || llmc_is_packed_target(words[i + 1]));
        tokens[at] = i < count ? (int32_t)(words[i] & LLMC_WORD_ID) : 0;
        targets[at] = counted ? (int32_t)(words[i + 1] & LLMC_WORD_ID) : LLMC_IGNORE_INDEX;
        starts[at] = start;
    }
}

static llmc_status check_range(int64_t first, int64_t count, llmc_error *error) {
    LLMC_REQUIRE(first >= 0 && count >= 0 && count <= INT32_MAX && first <= INT64_MAX - count,
                 error, "there are no %" PRId64 " sequences from %" PRId64 " on", count, first);
    return LLMC_OK;
}

llmc_status llmc_stream_read(llmc_stream *stream, int64_t first, int64_t count, llmc_batch *batch,
                             llmc_error *error) {
    LLMC_TRY(check_range(first, count, error));
    int64_t length = stream->options.length, size = count * length;
    LLMC_REQUIRE(size <= INT32_MAX, error, "a batch cannot have %" PRId64 " tokens", size);
    stream->words.size = stream->batch.size = 0;
    uint32_t *words = llmc_buffer_extend(&stream->words, (size_t)(length + 1) * sizeof *words);
    int32_t *tokens = llmc_buffer_extend(&stream->batch, 3 * (size_t)size * sizeof *tokens);
    if (!words || !tokens) return LLMC_NO_MEMORY(error);
    int32_t *targets = tokens + size, *starts = targets + size;
    for (int64_t row = 0, at = 0; row < count; row++, at += length) {
        for (int64_t index = 0; index < count_pieces(stream, first + row); index++) {
            piece own;
            LLMC_TRY(find_piece(stream, first + row, index, &own, error));
            LLMC_TRY(read_span(stream, own.span, words, error));
            fill_piece(stream, own, words, tokens + at, targets + at, starts + at);
        }
    }
    bool has_documents = stream->options.document_mask || count_pieces(stream, first) > 1;
    *batch = (llmc_batch){.size = sizeof *batch,
                          .sequences = count,
                          .length = length,
                          .tokens = tokens,
                          .targets = targets,
                          .document_starts = has_documents ? starts : NULL};
    return LLMC_OK;
}

llmc_status llmc_stream_count_targets(const llmc_stream *stream, int64_t first, int64_t count,
                                      int64_t *targets, llmc_error *error) {
    LLMC_TRY(check_range(first, count, error));
    *targets = 0;
    for (int64_t sequence = first; sequence < first + count; sequence++) {
        for (int64_t index = 0; index < count_pieces(stream, sequence); index++) {
            piece own;
            LLMC_TRY(find_piece(stream, sequence, index, &own, error));
            *targets += own.span.targets;
        }
    }
    return LLMC_OK;
}
