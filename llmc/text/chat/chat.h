// Chats as tokens, through the model's own template. docs/data.md describes the rows.
#ifndef LLMC_TEXT_CHAT_CHAT_H
#define LLMC_TEXT_CHAT_CHAT_H

#include "llmc/text/parts.h"

// ---- A tokenizer's template

// `file` is chat_template.jinja, or NULL. A template that is absent or cannot be parsed is no error
// until a chat needs it. Also adds the tokens that end a reply to the tokenizer's end tokens.
llmc_status llmc_chat_template_load(llmc_tokenizer *tokenizer, const llmc_tokenizer_json *json,
                                    const llmc_named_bytes *file, llmc_error *error);
// Accepts NULL.
void llmc_chat_template_free(llmc_chat_template *chat_template);

typedef struct llmc_chat_info {
    bool has_template;
    const char *built_in; // its text, if the tokenizer has a chat format's tokens and no template
    uint64_t hash;        // of its texts, or 0. Shards record it, so it must not change
    bool writes_date;
    char date[sizeof "YYYY-MM-DD"]; // at first, the day on which the tokenizer was loaded
    int32_t ends[2];                // of an earlier reply and of a chat's last one; -1: no token
} llmc_chat_info;

// Accepts NULL, which has no template.
const llmc_chat_info *llmc_chat_describe(const llmc_tokenizer *tokenizer);
// False unless `date` is a day, as YYYY-MM-DD. Call it before threads share the tokenizer.
bool llmc_chat_set_date(llmc_tokenizer *tokenizer, const char *date);

// ---- Rows

typedef struct llmc_row {
    const llmc_json *json;
    const char *name;    // of its file, for messages
    int64_t line;        // where it starts
    llmc_error *warning; // optional: gets a doubt, unless it holds one already
} llmc_row;

// Whether the row has the keys of a chat, in any of the published forms.
bool llmc_is_chat(const llmc_tokenizer *tokenizer, const llmc_json *row);

// An added token, or text for llmc_encode_plain.
typedef struct llmc_chat_piece {
    int32_t id; // -1 for text
    const char *text;
    size_t length;
    llmc_place place;
    bool is_reply; // the loss counts it
} llmc_chat_piece;

typedef llmc_status llmc_chat_sink(void *user, const llmc_chat_piece *piece, llmc_error *error);

// A chat to train on, in order. One whose replies all have a weight of 0 gives no pieces.
llmc_status llmc_chat_example(const llmc_tokenizer *tokenizer, const llmc_row *row,
                              llmc_chat_sink *sink, void *user, llmc_error *error);
// Appends the ids of a chat and of the generation prompt, which the next reply follows.
llmc_status llmc_chat_prompt(const llmc_tokenizer *tokenizer, const llmc_row *row, llmc_ids *ids,
                             llmc_error *error);

// The length of the text without a last token that ends generation, and white space after that.
size_t llmc_without_end_token(const llmc_tokenizer *tokenizer, const char *text, size_t length);

#endif
