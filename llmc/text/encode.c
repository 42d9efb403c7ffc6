// Text to ids: cut out added tokens, normalize, split into words, merge.
#include "llmc/text/parts.h"
#include "llmc/text/unicode.h"

typedef struct encoding {
    const llmc_tokenizer *tokenizer;
    llmc_encoder *encoder;
    llmc_buffer *ids;
    bool is_plain; // no added token is matched
} encoding;

static bool starts_with_mark(const char *at, const char *end) {
    return end - at >= 3 && memcmp(at, LLMC_SPACE_MARK, 3) == 0;
}

void llmc_append_spaced(llmc_buffer *out, const char *text, const char *end) {
    char *to = llmc_buffer_extend(out, (size_t)(end - text));
    if (!to) return;
    while (text < end) {
        bool is_mark = starts_with_mark(text, end);
        *to++ = is_mark ? ' ' : *text;
        text += is_mark ? 3 : 1;
    }
    out->size = (size_t)(to - out->bytes);
}

void llmc_append_normalized(const llmc_tokenizer *tokenizer, llmc_buffer *out, const char *text,
                            const char *end, bool continues) {
    if (tokenizer->prefix == LLMC_PREFIX_ALWAYS && !continues) llmc_buffer_append(out, " ", 1);
    switch (tokenizer->normalizer) {
    case LLMC_NORMALIZE_NONE: llmc_buffer_append(out, text, (size_t)(end - text)); break;
    case LLMC_NORMALIZE_NFC: llmc_append_nfc(out, text, end); break;
    case LLMC_NORMALIZE_SPACES: llmc_append_spaced(out, text, end); break;
    }
}

// SentencePiece merges across the whole text, but never between two bytes that no merge joins.
// Ending words there keeps them about as short as a split pattern's.
static const char *unjoined_end(const llmc_tokenizer *tokenizer, const char *at, const char *end) {
    for (at++; at < end; at++) {
        if (*at == ' ' && tokenizer->splits_at_spaces) break;
        if (!llmc_is_continuation(*at) && !llmc_bpe_joins(&tokenizer->bpe, at[-1], *at)) break;
    }
    return at;
}

static void encode_words(const encoding *e, const char *at, const char *end) {
    const llmc_tokenizer *tokenizer = e->tokenizer;
    while (at < end) {
        const char *piece_end = tokenizer->splits_digits ? llmc_digit_piece_end(at, end) : end;
        for (const char *word_end; at < piece_end; at = word_end) {
            word_end = tokenizer->pattern ? llmc_word_end(tokenizer->pattern, at, piece_end)
                                          : unjoined_end(tokenizer, at, piece_end);
            llmc_bpe_encode(&tokenizer->bpe, &e->encoder->bpe, at, (size_t)(word_end - at), e->ids);
        }
    }
}

// Encodes what has been written to a scratch buffer.
static void encode_buffer(const encoding *e, const llmc_buffer *text) {
    e->ids->failed |= text->failed;
    if (!text->failed) encode_words(e, text->bytes, text->bytes + text->size);
}

static void encode_normalized(const encoding *e, const char *text, const char *end,
                              llmc_place where) {
    llmc_space_prefix prefix = e->tokenizer->prefix;
    bool has_marks = e->tokenizer->bpe.by_characters;
    bool has_space = *text == ' ' || (has_marks && starts_with_mark(text, end));
    bool adds_space = !has_space && ((prefix == LLMC_PREFIX_FIRST && where == LLMC_STARTS_TEXT) ||
                                     (prefix == LLMC_PREFIX_EACH && where != LLMC_CONTINUES_TEXT));
    if (!adds_space && !has_marks) {
        encode_words(e, text, end);
        return;
    }
    llmc_buffer *spaced = &e->encoder->spaced;
    spaced->size = 0;
    llmc_buffer_append(spaced, " ", adds_space);
    if (has_marks) {
        llmc_append_spaced(spaced, text, end);
    } else {
        llmc_buffer_append(spaced, text, (size_t)(end - text));
    }
    encode_buffer(e, spaced);
}

typedef void piece_encoder(const encoding *e, const char *text, const char *end, llmc_place where);

static void encode_around(const encoding *e, const llmc_added_set *added, piece_encoder *between,
                          const char *text, const char *end, llmc_place where) {
    for (const char *search = text; text < end || search < end;) {
        llmc_added_span token = llmc_added_find(added, search, end);
        search = token.match_end;
        if (token.is_special && e->tokenizer->special_as_text) continue;
        if (token.start > text) between(e, text, token.start, where);
        if (token.id >= 0) llmc_buffer_append(e->ids, &token.id, sizeof token.id);
        text = token.end;
        where = LLMC_FOLLOWS_TOKEN;
    }
}

static void encode_raw(const encoding *e, const char *text, const char *end, llmc_place where) {
    if (e->tokenizer->normalizer != LLMC_NORMALIZE_NONE) {
        llmc_buffer *normalized = &e->encoder->normalized;
        normalized->size = 0;
        llmc_append_normalized(e->tokenizer, normalized, text, end, where == LLMC_CONTINUES_TEXT);
        e->ids->failed |= normalized->failed;
        if (normalized->failed) return;
        text = normalized->bytes;
        end = text + normalized->size;
    }
    if (e->is_plain) {
        encode_normalized(e, text, end, where);
    } else {
        encode_around(e, &e->tokenizer->normalized_added, encode_normalized, text, end, where);
    }
}

void llmc_encode_piece(const llmc_tokenizer *tokenizer, llmc_encoder *encoder, const char *text,
                       const char *end, bool continues, llmc_buffer *ids) {
    encoding e = {tokenizer, encoder, ids, .is_plain = false};
    encode_around(&e, &tokenizer->raw_added, encode_raw, text, end,
                  continues ? LLMC_CONTINUES_TEXT : LLMC_STARTS_TEXT);
}

void llmc_encode_plain(const llmc_tokenizer *tokenizer, llmc_encoder *encoder, const char *text,
                       const char *end, llmc_place where, llmc_buffer *ids) {
    encoding e = {tokenizer, encoder, ids, .is_plain = true};
    if (text < end) encode_raw(&e, text, end, where);
}

void llmc_encoder_free(llmc_encoder *encoder) {
    llmc_bpe_scratch_free(&encoder->bpe);
    llmc_buffer_free(&encoder->normalized);
    llmc_buffer_free(&encoder->spaced);
}

// ---- The calls of tokenizer.h

bool llmc_ids_append(llmc_ids *list, const int32_t *ids, int64_t count) {
    if (count > list->capacity - list->count) {
        int64_t capacity = llmc_max(list->count + count, 2 * list->capacity);
        int32_t *grown = realloc(list->ids, (size_t)capacity * sizeof *grown);
        if (!grown) return false;
        list->ids = grown;
        list->capacity = capacity;
    }
    if (count > 0) memcpy(list->ids + list->count, ids, (size_t)count * sizeof *ids);
    list->count += count;
    return true;
}

llmc_status llmc_require_encoding(const llmc_tokenizer *tokenizer, llmc_error *error) {
    if (tokenizer->info.can_encode) return LLMC_OK;
    return LLMC_BAD_TOKENIZER(tokenizer, LLMC_ERROR_UNSUPPORTED, error, "%s",
                              "llm.c's tokenizer file can only decode: give --tokenizer a "
                              "tokenizer.json, such as that of openai-community/gpt2");
}

llmc_status llmc_tokenizer_encode(const llmc_tokenizer *tokenizer, const char *text, size_t length,
                                  llmc_ids *list, llmc_error *error) {
    LLMC_TRY(llmc_require_encoding(tokenizer, error));
    LLMC_REQUIRE(length <= LLMC_MAX_UNCUT_BYTES, error,
                 "the text has %zu bytes, over the limit of %zu", length, LLMC_MAX_UNCUT_BYTES);
    llmc_encoder encoder = {0};
    llmc_buffer ids = {0};
    if (length > 0) llmc_encode_piece(tokenizer, &encoder, text, text + length, false, &ids);
    bool fits = !ids.failed && llmc_ids_append(list, (const int32_t *)ids.bytes,
                                               (int64_t)(ids.size / sizeof(int32_t)));
    llmc_encoder_free(&encoder);
    llmc_buffer_free(&ids);
    return fits ? LLMC_OK : LLMC_NO_MEMORY(error);
}
