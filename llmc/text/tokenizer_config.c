// What transformers' side files change about tokenizer.json: they add tokens, name the special
// ones, and set the space before a text.
#include "llmc/base/file.h"
#include "llmc/text/parts.h"

// ---- Added tokens

typedef struct collector {
    const llmc_tokenizer *tokenizer;
    llmc_buffer *entries;  // of llmc_added_entry
    llmc_added_set places; // each text's index among them
} collector;

typedef enum if_known { REPLACE_FLAGS, KEEP_FLAGS } if_known;

static llmc_status add_entry(collector *c, llmc_added_entry entry, if_known known,
                             llmc_error *error) {
    if (!entry.text || entry.length > LLMC_LONGEST_ADDED_BYTES) {
        return LLMC_BAD_TOKENIZER(c->tokenizer, LLMC_ERROR_DATA, error,
                                  "each added token needs a \"content\" of at most %d bytes",
                                  LLMC_LONGEST_ADDED_BYTES);
    }
    if (entry.length == 0) return LLMC_OK;
    llmc_added_token place;
    const char *end = entry.text + entry.length;
    if (llmc_added_match(&c->places, entry.text, end, &place) == entry.length) {
        if (known == REPLACE_FLAGS) ((llmc_added_entry *)c->entries->bytes)[place.id] = entry;
        return LLMC_OK;
    }
    place = (llmc_added_token){.id = (int32_t)(c->entries->size / sizeof entry)};
    llmc_added_put(&c->places, entry.text, entry.length, place);
    llmc_buffer_append(c->entries, &entry, sizeof entry);
    return c->entries->failed || c->places.nodes.failed ? LLMC_NO_MEMORY(error) : LLMC_OK;
}

// A token is written as its text, or as an object with "content" and flags.
static const llmc_json *content_of(const llmc_json *token) {
    const llmc_json *content =
        llmc_json_is_container(token) ? llmc_json_get(token, "content") : token;
    return llmc_json_is(content, LLMC_JSON_STRING) ? content : NULL;
}

static llmc_added_entry entry_of(const llmc_json *token, bool is_named) {
    const llmc_json *content = content_of(token);
    bool special = is_named || llmc_json_bool(llmc_json_get(token, "special"), false);
    return (llmc_added_entry){
        .text = content ? content->string : NULL,
        .length = content ? content->length : 0,
        .token = {.strips_left = llmc_json_bool(llmc_json_get(token, "lstrip"), false),
                  .strips_right = llmc_json_bool(llmc_json_get(token, "rstrip"), false),
                  .is_special = special},
        .normalized = llmc_json_bool(llmc_json_get(token, "normalized"), !special),
        .single_word = llmc_json_bool(llmc_json_get(token, "single_word"), false)};
}

typedef struct numbered {
    int64_t id;
    const llmc_json *member;
} numbered;

static int compare_ids(const void *left, const void *right) {
    const numbered *a = left, *b = right;
    return (a->id > b->id) - (a->id < b->id);
}

// Adds the members of added_tokens_decoder, {"ID": token}, or of added_tokens.json, {"TEXT": id},
// in the order of their ids.
static llmc_status add_in_id_order(collector *c, const llmc_json *object, llmc_error *error) {
    if (!llmc_json_is(object, LLMC_JSON_OBJECT)) return LLMC_OK;
    numbered *order = calloc(object->length + 1, sizeof *order), *last = order;
    if (!order) return LLMC_NO_MEMORY(error);
    for (const llmc_json *e = llmc_json_first(object); e; e = llmc_json_next(e)) {
        *last++ = (numbered){e->is_integer ? e->integer : strtoll(e->key, NULL, 10), e};
    }
    qsort(order, object->length, sizeof *order, compare_ids);
    llmc_status status = LLMC_OK;
    for (numbered *at = order; at < last && status == LLMC_OK; at++) {
        const llmc_json *e = at->member;
        if (e->is_integer) {
            llmc_added_entry entry = {.text = e->key, .length = e->key_length, .normalized = true};
            status = add_entry(c, entry, KEEP_FLAGS, error);
        } else {
            status = add_entry(c, entry_of(e, false), REPLACE_FLAGS, error);
        }
    }
    free(order);
    return status;
}

// special_tokens_map.json and added_tokens.json count only where the config has no list of its own.
static bool uses_older_files(const llmc_tokenizer_json *json) {
    return !llmc_json_get(json->config, "added_tokens_decoder");
}

static const llmc_json *named(const llmc_tokenizer_json *json, const char *key) {
    const llmc_json *older = uses_older_files(json) ? llmc_json_get(json->special_map, key) : NULL;
    return older ? older : llmc_json_get(json->config, key);
}

static llmc_status add_named(collector *c, const llmc_json *token, llmc_error *error) {
    return content_of(token) ? add_entry(c, entry_of(token, true), KEEP_FLAGS, error) : LLMC_OK;
}

// The order matters, since a token that is new takes the next id.
static llmc_status add_named_tokens(collector *c, const llmc_tokenizer_json *json,
                                    llmc_error *error) {
    static const char *const USUAL[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    for (size_t i = 0; i < LLMC_COUNT(USUAL); i++) {
        LLMC_TRY(add_named(c, named(json, USUAL[i]), error));
    }
    for (const llmc_json *e = llmc_json_first(json->config); e; e = llmc_json_next(e)) {
        if (!e->key || !llmc_ends_with(e->key, "_token")) continue;
        LLMC_TRY(add_named(c, named(json, e->key), error));
    }
    const llmc_json *extra = named(json, "extra_special_tokens");
    if (!llmc_json_first(extra)) extra = named(json, "additional_special_tokens");
    for (const llmc_json *e = llmc_json_first(extra); e; e = llmc_json_next(e)) {
        LLMC_TRY(add_named(c, e, error));
    }
    return LLMC_OK;
}

static llmc_status collect(collector *c, const llmc_tokenizer_json *json, llmc_error *error) {
    const llmc_json *own = llmc_json_get(json->main, "added_tokens");
    for (const llmc_json *e = llmc_json_first(own); e; e = llmc_json_next(e)) {
        LLMC_TRY(add_entry(c, entry_of(e, false), REPLACE_FLAGS, error));
    }
    const llmc_json *more = llmc_json_get(json->config, "added_tokens_decoder");
    LLMC_TRY(add_in_id_order(c, more ? more : json->added, error));
    return add_named_tokens(c, json, error);
}

llmc_status llmc_collect_added_tokens(const llmc_tokenizer *tokenizer,
                                      const llmc_tokenizer_json *json, llmc_buffer *entries,
                                      llmc_error *error) {
    collector c = {.tokenizer = tokenizer, .entries = entries};
    llmc_status status = collect(&c, json, error);
    llmc_buffer_free(&c.places.nodes);
    return status;
}

int32_t llmc_named_token_id(const llmc_tokenizer *tokenizer, const llmc_tokenizer_json *json,
                            const char *key) {
    const llmc_json *content = content_of(named(json, key));
    return content ? llmc_added_by_text(tokenizer, content->string).id : -1;
}

// ---- Settings

// Whether transformers builds the tokenizer with this class, and so heeds add_prefix_space. With no
// class named, it takes that of the model's family.
static bool may_be_class(const llmc_json *config, const char *prefix) {
    const char *name = llmc_json_string(llmc_json_get(config, "tokenizer_class"), prefix);
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

llmc_status llmc_read_tokenizer_settings(llmc_tokenizer *tokenizer, const llmc_json *config,
                                         llmc_error *error) {
    tokenizer->special_as_text =
        llmc_json_bool(llmc_json_get(config, "split_special_tokens"), false);
    const llmc_json *adds_space = llmc_json_get(config, "add_prefix_space");
    if (!llmc_json_is(adds_space, LLMC_JSON_BOOL)) return LLMC_OK;

    if (tokenizer->bpe.by_characters) {
        if (!may_be_class(config, "LlamaTokenizer")) return LLMC_OK;
        bool is_legacy = llmc_json_bool(llmc_json_get(config, "legacy"), false);
        tokenizer->normalizer = LLMC_NORMALIZE_NONE;
        tokenizer->splits_at_spaces = false;
        tokenizer->prefix = is_legacy ? LLMC_PREFIX_EACH : LLMC_PREFIX_FIRST;
    } else {
        if (!may_be_class(config, "GPT2Tokenizer") && !may_be_class(config, "Qwen2Tokenizer")) {
            return LLMC_OK;
        }
        if (adds_space->boolean &&
            (tokenizer->pattern != LLMC_SPLIT_GPT2 || tokenizer->splits_digits)) {
            return LLMC_BAD_TOKENIZER(tokenizer, LLMC_ERROR_UNSUPPORTED, error, "%s",
                                      "add_prefix_space in tokenizer_config.json is supported only "
                                      "with the pre_tokenizers of GPT-2 and Llama 2");
        }
        tokenizer->prefix = LLMC_PREFIX_EACH;
    }
    if (!adds_space->boolean) tokenizer->prefix = LLMC_PREFIX_NEVER;
    return LLMC_OK;
}

// ---- Writing a config that names a class

// One under which transformers gives llmc's ids. The generic class takes tokenizer.json as it is.
static const char *class_of(const llmc_tokenizer *tokenizer, const llmc_json *config) {
    bool sets_prefix = llmc_json_is(llmc_json_get(config, "add_prefix_space"), LLMC_JSON_BOOL);
    if (tokenizer->bpe.by_characters && sets_prefix) return "LlamaTokenizer";
    bool is_gpt2 = tokenizer->pattern == LLMC_SPLIT_GPT2 && !tokenizer->splits_digits &&
                   !tokenizer->normalizer && (sets_prefix || !tokenizer->prefix) &&
                   llmc_added_by_text(tokenizer, "<|endoftext|>").id >= 0;
    return config && is_gpt2 ? "GPT2Tokenizer" : "PreTrainedTokenizerFast";
}

static void write_token(const llmc_tokenizer *tokenizer, const llmc_json *config, const char *key,
                        int32_t id, llmc_buffer *out) {
    if (id < 0 || llmc_json_find(config, key)) return;
    llmc_token token = tokenizer->bpe.tokens[id];
    llmc_buffer_printf(out, ",\n  \"%s\": ", key);
    llmc_json_write_string(out, tokenizer->bpe.spellings.bytes + token.offset, token.length);
}

void llmc_write_tokenizer_config(const llmc_tokenizer *tokenizer, const llmc_json *config,
                                 llmc_buffer *out) {
    const llmc_tokenizer_info *info = &tokenizer->info;
    llmc_buffer_printf(out, "{\n  \"tokenizer_class\": \"%s\"", class_of(tokenizer, config));
    write_token(tokenizer, config, "bos_token", config ? info->bos : info->delimiter, out);
    write_token(tokenizer, config, "eos_token", info->eos, out);
    if (!llmc_json_find(config, "model_input_names")) {
        llmc_buffer_printf(out, ",\n  \"model_input_names\": [\"input_ids\", \"attention_mask\"]");
    }
    if (!config) llmc_buffer_printf(out, ",\n  \"clean_up_tokenization_spaces\": false");
    llmc_json_write_other_members(out, config, "tokenizer_class");
}
