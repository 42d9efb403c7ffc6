// Reads the tokens and merges of tokenizer.json, and numbers the added tokens.
#include "llmc/text/parts.h"
#include "llmc/text/unicode.h"

enum { ALPHABET_END = 256 + 68 };

typedef struct loader {
    llmc_tokenizer *tokenizer;
    llmc_bpe *bpe;
    const llmc_json *model, *vocab;
    llmc_buffer added;           // of llmc_added_entry
    int32_t next_id;             // for an added token that "vocab" lacks
    llmc_word_table written;     // ids by the file's own spelling
    int16_t bytes[ALPHABET_END]; // llmc_byte_character's inverse, with -1 elsewhere
    llmc_buffer scratch;
} loader;

#define MALFORMED(l, error, ...)                                                                   \
    LLMC_BAD_TOKENIZER((l)->tokenizer, LLMC_ERROR_DATA, error, __VA_ARGS__)
#define UNSUPPORTED(l, error, ...)                                                                 \
    LLMC_BAD_TOKENIZER((l)->tokenizer, LLMC_ERROR_UNSUPPORTED, error, __VA_ARGS__)

// Bytes that print keep their code; the 68 others take the codes from 256 on.
uint32_t llmc_byte_character(uint8_t byte) {
    if (byte <= 32) return 256u + byte;
    if (byte >= 127 && byte <= 160) return 256u + 33 + byte - 127;
    return byte == 173 ? ALPHABET_END - 1 : byte;
}

llmc_added_token llmc_added_by_text(const llmc_tokenizer *tokenizer, const char *text) {
    llmc_added_token token = {.id = -1};
    size_t length = strlen(text);
    bool found = llmc_added_match(&tokenizer->all_added, text, text + length, &token) == length;
    return found ? token : (llmc_added_token){.id = -1};
}

static llmc_status note_id(loader *l, const llmc_json *entry, llmc_error *error) {
    int64_t value = llmc_json_integer(entry, -1);
    if (value < 0 || value >= LLMC_MAX_TOKENS) {
        return MALFORMED(l, error, "line %u: a token's id must be an integer from 0 to %d",
                         entry->line + 1, LLMC_MAX_TOKENS - 1);
    }
    l->tokenizer->info.vocabulary = llmc_max(l->tokenizer->info.vocabulary, value + 1);
    return LLMC_OK;
}

static llmc_status allocate(loader *l, llmc_error *error) {
    const llmc_json *merges = llmc_json_get(l->model, "merges");
    if (!llmc_json_is(l->vocab, LLMC_JSON_OBJECT) || l->vocab->length == 0 ||
        !llmc_json_is(merges, LLMC_JSON_ARRAY)) {
        return MALFORMED(l, error, "%s", "a BPE model needs a \"vocab\" and \"merges\"");
    }
    for (const llmc_json *e = llmc_json_first(l->vocab); e; e = llmc_json_next(e)) {
        LLMC_TRY(note_id(l, e, error));
    }
    size_t most_ids = (size_t)llmc_max(l->tokenizer->info.vocabulary, l->vocab->length) +
                      l->added.size / sizeof(llmc_added_entry);
    if (most_ids > LLMC_MAX_TOKENS) {
        return MALFORMED(l, error, "has over %d tokens", LLMC_MAX_TOKENS);
    }
    l->next_id = (int32_t)l->vocab->length;
    l->bpe->tokens = calloc(most_ids, sizeof(llmc_token));
    l->bpe->merge_mask = llmc_slots_for(merges->length) - 1;
    l->bpe->merges = calloc(l->bpe->merge_mask + 1, sizeof(llmc_merge));
    bool fits = l->bpe->tokens && l->bpe->merges && llmc_buffer_extend(&l->bpe->spellings, 0) &&
                llmc_word_table_create(&l->written, l->vocab->length) &&
                llmc_word_table_create(&l->bpe->words, l->vocab->length);
    return fits ? LLMC_OK : LLMC_NO_MEMORY(error);
}

// The byte of a token such as <0x0A>, or -1.
static int fallback_byte(const char *text, size_t length) {
    if (length != 6 || memcmp(text, "<0x", 3) != 0 || text[5] != '>') return -1;
    return strspn(text + 3, "0123456789ABCDEF") == 2 ? (int)strtol(text + 3, NULL, 16) : -1;
}

// Appends the bytes that a token stands for. False if merging text can never give the token.
static bool spell(const loader *l, const char *text, size_t length, llmc_buffer *out) {
    const char *end = text + length;
    if (l->bpe->by_characters) {
        int byte = fallback_byte(text, length);
        if (byte < 0) llmc_append_spaced(out, text, end);
        if (byte >= 0) llmc_buffer_append(out, &(char){(char)byte}, 1);
        return byte < 0 && !memchr(text, ' ', length);
    }
    size_t start = out->size;
    for (const char *at = text; at < end;) {
        llmc_character next = llmc_character_at(at, end);
        if (next.code >= ALPHABET_END || l->bytes[next.code] < 0) {
            out->size = start;
            llmc_buffer_append(out, text, length);
            return false;
        }
        llmc_buffer_append(out, &(char){(char)l->bytes[next.code]}, 1);
        at += next.bytes;
    }
    return true;
}

// Until index_words has run, is_whole marks the tokens that text can give.
static llmc_status read_tokens(loader *l, llmc_error *error) {
    llmc_buffer *spellings = &l->bpe->spellings;
    for (const llmc_json *e = llmc_json_first(l->vocab); e; e = llmc_json_next(e)) {
        llmc_token *token = &l->bpe->tokens[e->integer];
        if (token->length > 0) {
            return MALFORMED(l, error, "two tokens have the id %d", (int)e->integer);
        }
        size_t offset = spellings->size;
        bool reachable = spell(l, e->key, e->key_length, spellings);
        size_t length = spellings->size - offset;
        if (length > LLMC_LONGEST_TOKEN_BYTES) {
            return MALFORMED(l, error, "token %d has %zu bytes, over the limit of %d",
                             (int)e->integer, length, LLMC_LONGEST_TOKEN_BYTES);
        }
        *token = (llmc_token){(uint32_t)offset, (uint16_t)length, reachable && length > 0, false};
        llmc_word_put(&l->written, e->key, e->key_length, (int32_t)e->integer);
    }
    return llmc_buffer_status(spellings, error);
}

static llmc_status read_byte_ids(loader *l, llmc_error *error) {
    bool by_characters = l->bpe->by_characters, complete = true;
    for (int byte = 0; byte < 256; byte++) {
        l->scratch.size = 0;
        if (by_characters) llmc_buffer_printf(&l->scratch, "<0x%02X>", (unsigned)byte);
        if (!by_characters) llmc_append_character(&l->scratch, llmc_byte_character((uint8_t)byte));
        LLMC_TRY(llmc_buffer_status(&l->scratch, error));
        l->bpe->byte_ids[byte] = llmc_word_id(&l->written, l->scratch.bytes, l->scratch.size);
        complete &= l->bpe->byte_ids[byte] >= 0;
    }
    bool falls_back = llmc_json_bool(llmc_json_get(l->model, "byte_fallback"), false);
    if (by_characters &&
        !(complete && falls_back && llmc_word_id(&l->written, LLMC_SPACE_MARK, 3) >= 0)) {
        return UNSUPPORTED(l, error, "%s",
                           "a vocabulary of characters needs byte_fallback, the 256 tokens "
                           "<0x00> to <0xFF>, and a token for the space");
    }
    if (!complete && (falls_back || llmc_json_get(l->model, "unk_token"))) {
        return UNSUPPORTED(l, error, "%s", "unk_token in place of missing bytes is not supported");
    }
    return LLMC_OK;
}

// Joins a merge's two parts in the scratch buffer. Returns the first's length, or 0 if malformed.
static size_t join_parts(loader *l, const llmc_json *entry) {
    l->scratch.size = 0;
    if (entry->type == LLMC_JSON_STRING) {
        const char *space = memchr(entry->string, ' ', entry->length);
        if (!space) return 0;
        size_t left = (size_t)(space - entry->string);
        llmc_buffer_append(&l->scratch, entry->string, left);
        llmc_buffer_append(&l->scratch, space + 1, entry->length - left - 1);
        return left;
    }
    const llmc_json *left = llmc_json_first(entry), *right = llmc_json_next(left);
    if (!llmc_json_is(left, LLMC_JSON_STRING) || !llmc_json_is(right, LLMC_JSON_STRING)) return 0;
    llmc_buffer_append(&l->scratch, left->string, left->length);
    llmc_buffer_append(&l->scratch, right->string, right->length);
    return right->is_last ? left->length : 0;
}

static llmc_status read_merge(loader *l, const llmc_json *entry, uint32_t rank, llmc_error *error) {
    size_t split = join_parts(l, entry), length = l->scratch.size;
    LLMC_TRY(llmc_buffer_status(&l->scratch, error));
    if (split == 0 || split == length) return MALFORMED(l, error, "merge %u is not a pair", rank);
    const char *joined = l->scratch.bytes;
    llmc_merge merge = {llmc_word_id(&l->written, joined, split),
                        llmc_word_id(&l->written, joined + split, length - split),
                        llmc_word_id(&l->written, joined, length), rank};
    if (merge.left < 0 || merge.right < 0 || merge.merged < 0) {
        return MALFORMED(l, error, "merge %u, into \"%.80s\", needs a token that \"vocab\" lacks",
                         rank, joined);
    }
    *llmc_merge_slot(l->bpe, merge.left, merge.right) = merge;
    const uint8_t *bytes = (const uint8_t *)l->bpe->spellings.bytes;
    llmc_token left = l->bpe->tokens[merge.left], right = l->bpe->tokens[merge.right];
    // As decoded and as written, since text may spell out a token such as <0x0A>.
    uint8_t before[] = {bytes[left.offset + left.length - 1], (uint8_t)joined[split - 1]};
    uint8_t after[] = {bytes[right.offset], (uint8_t)joined[split]};
    for (int i = 0; i < 4; i++) {
        l->bpe->junctions[before[i / 2]][after[i % 2] / 8] |= (uint8_t)(1 << after[i % 2] % 8);
    }
    return LLMC_OK;
}

static llmc_status read_merges(loader *l, llmc_error *error) {
    uint32_t rank = 0;
    const llmc_json *merges = llmc_json_get(l->model, "merges");
    for (const llmc_json *e = llmc_json_first(merges); e; e = llmc_json_next(e)) {
        if (strncmp(llmc_json_string(e, ""), "#version", 8) == 0) continue;
        LLMC_TRY(read_merge(l, e, ++rank, error));
    }
    return LLMC_OK;
}

// As in the tokenizers library, the ids that the files give are not read: a token has its id in
// "vocab", or else the next after it.
static llmc_status number_added_token(loader *l, const llmc_added_entry *entry, int32_t *id,
                                      llmc_error *error) {
    *id = llmc_word_id(&l->written, entry->text, entry->length);
    if (*id >= 0) return LLMC_OK;
    *id = l->next_id++;
    if (l->bpe->tokens[*id].length > 0) {
        return MALFORMED(l, error,
                         "added token \"%s\" would share the id %d, since the ids of \"vocab\" "
                         "have gaps",
                         entry->text, *id);
    }
    l->tokenizer->info.vocabulary = llmc_max(l->tokenizer->info.vocabulary, *id + 1);
    return LLMC_OK;
}

static llmc_status read_added_token(loader *l, const llmc_added_entry *entry, llmc_error *error) {
    llmc_tokenizer *tokenizer = l->tokenizer;
    llmc_added_token token = entry->token;
    LLMC_TRY(number_added_token(l, entry, &token.id, error));
    const char *text = entry->text, *end = text + entry->length;
    bool normalized = entry->normalized;
    if (entry->single_word || (normalized && tokenizer->normalizer == LLMC_NORMALIZE_SPACES &&
                               (token.strips_left || token.strips_right))) {
        return UNSUPPORTED(l, error,
                           "added token \"%s\": single_word, and stripping after spaces are "
                           "replaced, are not supported",
                           text);
    }
    llmc_added_put(&tokenizer->all_added, text, entry->length, token);
    if (normalized) {
        l->scratch.size = 0;
        llmc_append_normalized(tokenizer, &l->scratch, text, end, false);
        llmc_added_put(&tokenizer->normalized_added, l->scratch.bytes, l->scratch.size, token);
        for (const char *at = text; at < end && tokenizer->normalizer; at++) {
            tokenizer->never_cut |= *at == ' ' || (uint8_t)*at >= 0x80;
        }
    } else {
        llmc_added_put(&tokenizer->raw_added, text, entry->length, token);
    }
    llmc_token *slot = &l->bpe->tokens[token.id];
    slot->is_added = true;
    if (slot->length == 0) {
        *slot =
            (llmc_token){(uint32_t)l->bpe->spellings.size, (uint16_t)entry->length, false, true};
        llmc_buffer_append(&l->bpe->spellings, text, entry->length);
    }
    return LLMC_OK;
}

static llmc_status read_added_tokens(loader *l, llmc_error *error) {
    const llmc_added_entry *entries = (const llmc_added_entry *)l->added.bytes;
    for (size_t i = 0; i < l->added.size / sizeof *entries; i++) {
        LLMC_TRY(read_added_token(l, &entries[i], error));
    }
    const llmc_tokenizer *t = l->tokenizer;
    bool failed = t->all_added.nodes.failed || t->raw_added.nodes.failed || l->scratch.failed ||
                  t->normalized_added.nodes.failed || l->bpe->spellings.failed;
    return failed ? LLMC_NO_MEMORY(error) : LLMC_OK;
}

// Most words of a text are one token. Finding out now which tokens merging would rebuild lets
// encoding answer those words with one look-up.
static llmc_status index_words(loader *l, llmc_error *error) {
    llmc_bpe *bpe = l->bpe;
    bool ignores_merges = llmc_json_bool(llmc_json_get(l->model, "ignore_merges"), false);
    if (ignores_merges && bpe->by_characters) {
        return UNSUPPORTED(l, error, "%s", "ignore_merges needs a byte-level vocabulary");
    }
    for (int32_t id = 0; id < l->tokenizer->info.vocabulary; id++) {
        llmc_token *token = &bpe->tokens[id];
        if (!token->is_whole) continue;
        llmc_word_put(&bpe->words, bpe->spellings.bytes + token->offset, token->length, id);
        token->is_whole = ignores_merges;
    }
    llmc_bpe_scratch scratch = {0};
    for (size_t i = 0; i <= bpe->words.mask && !ignores_merges; i++) {
        llmc_word word = bpe->words.slots[i];
        if (!word.bytes) continue;
        l->scratch.size = 0;
        llmc_bpe_encode(bpe, &scratch, word.bytes, word.length, &l->scratch);
        bpe->tokens[word.id].is_whole = l->scratch.size == sizeof word.id &&
                                        memcmp(l->scratch.bytes, &word.id, sizeof word.id) == 0;
    }
    llmc_bpe_scratch_free(&scratch);
    return llmc_buffer_status(&l->scratch, error);
}

llmc_status llmc_read_vocabulary(llmc_tokenizer *tokenizer, const llmc_tokenizer_json *json,
                                 llmc_error *error) {
    loader l = {.tokenizer = tokenizer, .bpe = &tokenizer->bpe};
    l.model = llmc_json_get(json->main, "model");
    l.vocab = llmc_json_get(l.model, "vocab");
    memset(l.bytes, -1, sizeof l.bytes);
    for (int16_t byte = 0; byte < 256; byte++) l.bytes[llmc_byte_character((uint8_t)byte)] = byte;

    static llmc_status (*const STAGES[])(loader *, llmc_error *) = {
        allocate, read_tokens, read_byte_ids, read_merges, read_added_tokens, index_words};
    llmc_status status = llmc_collect_added_tokens(tokenizer, json, &l.added, error);
    for (size_t i = 0; i < LLMC_COUNT(STAGES) && status == LLMC_OK; i++) {
        status = STAGES[i](&l, error);
    }
    free(l.written.slots);
    llmc_buffer_free(&l.added);
    llmc_buffer_free(&l.scratch);
    return status;
}
