// The inside of a tokenizer, shared by the files that load it and those that run it.
#ifndef LLMC_TEXT_PARTS_H
#define LLMC_TEXT_PARTS_H

#include "llmc/base/error.h"
#include "llmc/io/json.h"
#include "llmc/text/added.h"
#include "llmc/text/bpe.h"
#include "llmc/text/split.h"
#include "llmc/text/tokenizer.h"

enum { LLMC_MAX_TOKENS = 1 << 21, LLMC_MAX_END_TOKENS = 10 };

#define LLMC_SPACE_MARK "\xe2\x96\x81" // U+2581, which SentencePiece writes for a space

typedef enum llmc_normalizer {
    LLMC_NORMALIZE_NONE = 0,
    LLMC_NORMALIZE_NFC,
    LLMC_NORMALIZE_SPACES, // to U+2581; a Metaspace pre-tokenizer does this later
} llmc_normalizer;

// Which of the pieces between added tokens get a space in front.
typedef enum llmc_space_prefix {
    LLMC_PREFIX_NEVER = 0,
    LLMC_PREFIX_FIRST,  // the one that starts the text, unless it has a space
    LLMC_PREFIX_EACH,   // each that has none
    LLMC_PREFIX_ALWAYS, // each, by LLMC_NORMALIZE_SPACES
} llmc_space_prefix;

typedef struct llmc_chat_template llmc_chat_template;

struct llmc_tokenizer {
    llmc_tokenizer_info info;
    llmc_bpe bpe;
    // Matched before and after normalizing, and all of them as the file writes them.
    llmc_added_set raw_added, normalized_added, all_added;
    llmc_normalizer normalizer;
    llmc_space_prefix prefix;
    llmc_split_pattern pattern;
    bool splits_digits, splits_at_spaces;
    bool special_as_text; // transformers' split_special_tokens
    bool never_cut; // an added token could span any cut, in a form that only normalizing shows
    int32_t end_ids[LLMC_MAX_END_TOKENS];
    int end_count;
    llmc_chat_template *chat;
};

// return LLMC_BAD_TOKENIZER(tokenizer, status, error, "format", at least one argument);
#define LLMC_BAD_TOKENIZER(tokenizer, status, error, format, ...)                                  \
    LLMC_FAIL(error, status, "%s: " format, (tokenizer)->info.name, __VA_ARGS__)

// The parsed files; all but the first may be NULL.
typedef struct llmc_tokenizer_json {
    const llmc_json *main;        // tokenizer.json
    const llmc_json *config;      // tokenizer_config.json
    const llmc_json *special_map; // special_tokens_map.json
    const llmc_json *added;       // added_tokens.json
} llmc_tokenizer_json;

// An added token as its file gives it, with no id yet.
typedef struct llmc_added_entry {
    const char *text;
    size_t length;
    llmc_added_token token;
    bool normalized, single_word;
} llmc_added_entry;

// ---- Loading, in this order. `root` is tokenizer.json.

llmc_status llmc_read_pipeline(llmc_tokenizer *tokenizer, const llmc_json *root, llmc_error *error);
llmc_status llmc_read_tokenizer_settings(llmc_tokenizer *tokenizer, const llmc_json *config,
                                         llmc_error *error);
llmc_status llmc_read_vocabulary(llmc_tokenizer *tokenizer, const llmc_tokenizer_json *json,
                                 llmc_error *error);
// In place of those, for llm.c's file, which only decodes.
llmc_status llmc_read_legacy_vocabulary(llmc_tokenizer *tokenizer, const llmc_named_bytes *file,
                                        llmc_error *error);
// The character that stands for a byte in a byte-level vocabulary.
uint32_t llmc_byte_character(uint8_t byte);
// Appends an llmc_added_entry for each token that the files add, in the order that gives their ids.
llmc_status llmc_collect_added_tokens(const llmc_tokenizer *tokenizer,
                                      const llmc_tokenizer_json *json, llmc_buffer *entries,
                                      llmc_error *error);
// The id of the token that the files name with `key`, such as "eos_token", or -1.
int32_t llmc_named_token_id(const llmc_tokenizer *tokenizer, const llmc_tokenizer_json *json,
                            const char *key);
// tokenizer_config.json, with a class and the special tokens. `config` has the rest, or is NULL.
void llmc_write_tokenizer_config(const llmc_tokenizer *tokenizer, const llmc_json *config,
                                 llmc_buffer *out);
// The added token with this text. Its id is -1 if there is none.
llmc_added_token llmc_added_by_text(const llmc_tokenizer *tokenizer, const char *text);

// ---- Encoding

#define LLMC_MAX_UNCUT_BYTES ((size_t)64 << 20)

// One thread's working memory. Start from zeros.
typedef struct llmc_encoder {
    llmc_bpe_scratch bpe;
    llmc_buffer normalized, spaced;
} llmc_encoder;

// Appends int32_t ids for at most LLMC_MAX_UNCUT_BYTES. Text that `continues` other text gets no
// space in front.
void llmc_encode_piece(const llmc_tokenizer *tokenizer, llmc_encoder *encoder, const char *text,
                       const char *end, bool continues, llmc_buffer *ids);
// Where a piece of text lies, which decides whether it gets a space in front.
typedef enum llmc_place { LLMC_STARTS_TEXT, LLMC_CONTINUES_TEXT, LLMC_FOLLOWS_TOKEN } llmc_place;
// As llmc_encode_piece, but what looks like an added token stays text.
void llmc_encode_plain(const llmc_tokenizer *tokenizer, llmc_encoder *encoder, const char *text,
                       const char *end, llmc_place where, llmc_buffer *ids);
void llmc_encoder_free(llmc_encoder *encoder);
// Appends the text with each U+2581 as a space.
void llmc_append_spaced(llmc_buffer *out, const char *text, const char *end);
void llmc_append_normalized(const llmc_tokenizer *tokenizer, llmc_buffer *out, const char *text,
                            const char *end, bool continues);
// The first place after `from` at which the text can be encoded in two parts with the same ids,
// whatever follows `end`; or `end`. The text starts a document, or starts at such a place.
const char *llmc_find_cut(const llmc_tokenizer *tokenizer, const char *text, const char *from,
                          const char *end);
llmc_status llmc_require_encoding(const llmc_tokenizer *tokenizer, llmc_error *error);

#endif
