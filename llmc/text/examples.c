// Turns a JSON row into a document: plain text, a prompt and its completion, or a chat.
#include <inttypes.h>

#include "llmc/text/chat/chat.h"
#include "llmc/text/rows.h"
#include "llmc/text/unicode.h"

#define BAD_ROW(row, value, error, format, ...)                                                    \
    LLMC_FAIL(error, LLMC_ERROR_DATA, "%s:%" PRId64 ": " format, (row)->name,                      \
              (row)->line + (value)->line, __VA_ARGS__)

static llmc_status require_string(const llmc_row *row, const llmc_json *value, llmc_error *error) {
    if (value->type == LLMC_JSON_STRING) return LLMC_OK;
    return BAD_ROW(row, value, error, "\"%s\" must be a string", value->key);
}

// Rows that were rendered beforehand hold their BOS and EOS already, and get no second one.
static bool starts_with_token(const llmc_tokenizer *tokenizer, const llmc_json *text, int32_t id) {
    llmc_added_token token;
    const char *end = text->string + text->length;
    return llmc_added_match(&tokenizer->all_added, text->string, end, &token) > 0 && token.id == id;
}

static llmc_status queue_text(llmc_queue *queue, const llmc_row *row, const llmc_json *text,
                              llmc_error *error) {
    const llmc_tokenizer *tokenizer = queue->job->tokenizer;
    int32_t delimiter = tokenizer->info.delimiter;
    LLMC_TRY(require_string(row, text, error));
    // Where one token both ends and starts documents, the next one's start is this one's end.
    size_t length = llmc_without_end_token(tokenizer, text->string, text->length);
    llmc_json rest = {.string = text->string + length, .length = text->length - (uint32_t)length};
    if (queue->job->bare || !starts_with_token(tokenizer, &rest, delimiter)) length = text->length;
    if (length == 0) return LLMC_OK;
    llmc_queue_begin(queue, false);
    if (!starts_with_token(tokenizer, text, delimiter)) llmc_queue_token(queue, delimiter);
    return llmc_queue_text(queue, text->string, length, NULL, error);
}

// The two are encoded apart, as they are when the model is later prompted.
static llmc_status queue_completion(llmc_queue *queue, const llmc_row *row, const llmc_json *prompt,
                                    const llmc_json *completion, llmc_error *error) {
    const llmc_tokenizer *tokenizer = queue->job->tokenizer;
    LLMC_TRY(require_string(row, prompt, error));
    LLMC_TRY(require_string(row, completion, error));
    llmc_queue_begin(queue, true);
    // The completion's first token needs one before it to be predicted from.
    int32_t first = prompt->length == 0 ? tokenizer->info.delimiter : tokenizer->info.bos;
    if (!starts_with_token(tokenizer, prompt, first)) llmc_queue_token(queue, first);
    LLMC_TRY(llmc_queue_text(queue, prompt->string, prompt->length, NULL, error));
    queue->next.is_prompt = false;
    const char *text = completion->string, *end = text + completion->length;
    bool has_end = llmc_without_end_token(tokenizer, text, completion->length) < completion->length;
    if (has_end) end = llmc_skip_space_backward(text, end);
    LLMC_TRY(llmc_queue_text(queue, text, (size_t)(end - text), NULL, error));
    if (!has_end) llmc_queue_token(queue, tokenizer->info.eos);
    return LLMC_OK;
}

typedef struct chat_writer {
    llmc_queue *queue;
    bool has_begun;
} chat_writer;

static llmc_status queue_piece(void *user, const llmc_chat_piece *piece, llmc_error *error) {
    chat_writer *w = user;
    llmc_queue *queue = w->queue;
    const llmc_tokenizer_info *info = &queue->job->tokenizer->info;
    bool is_first = !w->has_begun;
    w->has_begun = true;
    if (is_first) llmc_queue_begin(queue, true);
    if (is_first && piece->is_reply) llmc_queue_token(queue, info->delimiter);
    queue->next.is_prompt = !piece->is_reply;
    if (piece->id < 0) {
        queue->place = piece->place;
        queue->is_plain = true;
        return llmc_queue_text(queue, piece->text, piece->length, NULL, error);
    }
    if (!(queue->job->bare && is_first && piece->id == info->bos)) llmc_queue_id(queue, piece->id);
    return LLMC_OK;
}

// ---- Keys that change what a row means

static llmc_status refuse_preferences(const llmc_row *row, bool is_example, llmc_error *error) {
    for (const llmc_json *e = llmc_json_first(row->json); e; e = llmc_json_next(e)) {
        if (e->type == LLMC_JSON_NULL) continue;
        if (strcmp(e->key, "chosen") == 0 || strcmp(e->key, "rejected") == 0) {
            return BAD_ROW(row, e, error,
                           "\"%s\" marks a pair for preference tuning, which llmc does not do; "
                           "to learn the chosen reply, make it the row's \"completion\" or last "
                           "message, and remove both keys",
                           e->key);
        }
        bool is_label = strcmp(e->key, "label") == 0 || strcmp(e->key, "kto_tag") == 0;
        bool is_false = !llmc_json_bool(e, true) || llmc_json_number(e, 1) == 0;
        if (is_example && is_label && is_false) {
            return BAD_ROW(row, e, error,
                           "\"%s\" marks this reply as unwanted, and training would teach it; "
                           "remove such rows, or the key if it means something else",
                           e->key);
        }
    }
    return LLMC_OK;
}

static llmc_status refuse_chat_keys(const llmc_row *row, llmc_error *error) {
    static const char *const KEYS[] = {"system", "tools", "functions"};
    for (size_t i = 0; i < LLMC_COUNT(KEYS); i++) {
        const llmc_json *value = llmc_json_get(row->json, KEYS[i]);
        if (!value || value->length == 0) continue;
        return BAD_ROW(row, value, error,
                       "\"%s\" needs a chat: write the row as \"messages\", or put it in the "
                       "\"prompt\" string",
                       KEYS[i]);
    }
    return LLMC_OK;
}

static llmc_status refuse_keys(const llmc_row *row, llmc_error *error) {
    llmc_error keys = {{0}};
    int listed = 0;
    for (const llmc_json *e = llmc_json_first(row->json); e && listed < 8; e = llmc_json_next(e)) {
        llmc_set_message(&keys, "%s%s\"%.40s\"%s", keys.message, listed++ ? ", " : "", e->key,
                         e->type == LLMC_JSON_NULL ? " (null)" : "");
    }
    return BAD_ROW(row, row->json, error,
                   "a row needs \"text\", \"prompt\" and \"completion\", \"instruction\" and "
                   "\"output\", or \"messages\"; this one has %s",
                   listed ? keys.message : "no keys");
}

llmc_status llmc_queue_row(llmc_queue *queue, const llmc_json *json, int64_t line,
                           llmc_error *error) {
    const llmc_tokenizer *tokenizer = queue->job->tokenizer;
    const llmc_row row = {json, queue->name, line, queue->job->warning};
    const llmc_json *text = llmc_json_get(json, "text"), *prompt = llmc_json_get(json, "prompt");
    const llmc_json *completion = llmc_json_get(json, "completion");
    bool is_chat = llmc_is_chat(tokenizer, json), is_example = is_chat || (prompt && completion);
    LLMC_TRY(refuse_preferences(&row, is_example, error));
    if (!is_example) return text ? queue_text(queue, &row, text, error) : refuse_keys(&row, error);

    const llmc_json *weight = llmc_json_get(json, "weight");
    double amount = llmc_json_number(weight, llmc_json_bool(weight, true) ? 1 : 0);
    if (amount == 0) return LLMC_OK;
    if (amount != 1) {
        return BAD_ROW(&row, weight, error, "%s",
                       "\"weight\" must be 0 or 1; other weights are not supported");
    }
    if (is_chat)
        return llmc_chat_example(tokenizer, &row, queue_piece, &(chat_writer){.queue = queue},
                                 error);
    LLMC_TRY(refuse_chat_keys(&row, error));
    return queue_completion(queue, &row, prompt, completion, error);
}
