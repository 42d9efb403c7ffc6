// Turns a JSON row into a document. A prompt and its reply are encoded apart, as they are when the
// model is later prompted.
#include <inttypes.h>

#include "llmc/text/rows.h"
#include "llmc/text/unicode.h"

typedef struct row_writer {
    llmc_queue *queue;
    const llmc_tokenizer *tokenizer;
    int64_t line;
    llmc_buffer text; // of a chat, since the last change between prompt and reply
    int64_t turns, replies;
} row_writer;

#define BAD_ROW(w, value, error, format, ...)                                                      \
    LLMC_FAIL(error, LLMC_ERROR_DATA, "%s:%" PRId64 ": " format, (w)->queue->name,                 \
              (w)->line + (value)->line, __VA_ARGS__)

// What goes around a turn's role and content.
static const struct markers {
    const char *before_role, *after_role, *end, *after_end;
} MARKERS[] = {
    [LLMC_CHAT_ML] = {"<|im_start|>", "\n", "<|im_end|>", "\n"},
    [LLMC_CHAT_LLAMA3] = {"<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", ""},
};

// What Llama 3.1's template writes when it is given no date.
#define LLAMA3_DATES "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n"

static llmc_status queue_string(row_writer *w, const llmc_json *string, llmc_error *error) {
    if (string->type != LLMC_JSON_STRING) {
        return BAD_ROW(w, string, error, "\"%s\" must be a string", string->key);
    }
    return llmc_queue_text(w->queue, string->string, string->length, NULL, error);
}

static void write_text(row_writer *w, const char *text) {
    llmc_buffer_append(&w->text, text, strlen(text));
}

static llmc_status queue_written(row_writer *w, bool is_prompt, llmc_error *error) {
    LLMC_TRY(llmc_buffer_status(&w->text, error));
    size_t length = w->text.size;
    w->text.size = 0;
    w->queue->next.is_prompt = is_prompt;
    return llmc_queue_text(w->queue, w->text.bytes, length, NULL, error);
}

typedef struct turn {
    const char *role, *content, *end;
    const char *reasoning, *reasoning_end; // optional
    bool is_assistant, is_reply, is_last;
} turn;

// What follows the last `tag` that starts before `end`, or else the whole text.
static const char *after_last(const char *text, const char *end, const char *tag) {
    for (const char *found; (found = strstr(text, tag)) != NULL && found < end;) {
        text = found + strlen(tag);
    }
    return text;
}

// Parts the reasoning from the answer. The last reply gets an empty block as part of its prompt,
// unless it brings its own reasoning.
static void apply_thinking(row_writer *w, turn *t) {
    const char *closing = t->reasoning ? NULL : strstr(t->content, "</think>");
    if (closing) {
        t->reasoning = after_last(t->content, closing, "<think>");
        t->reasoning_end = closing;
        t->content = after_last(closing, t->end, "</think>");
    }
    if (t->is_last || closing) t->content += strspn(t->content, "\n");
    if (t->is_last && !t->reasoning) write_text(w, "<think>\n\n</think>\n\n");
}

static void write_reasoning(row_writer *w, const char *text, const char *end) {
    text += strspn(text, "\n");
    while (end > text && end[-1] == '\n') end--;
    llmc_buffer_printf(&w->text, "<think>\n%.*s\n</think>\n\n", (int)(end - text), text);
}

static llmc_status write_turn(row_writer *w, turn t, llmc_error *error) {
    const llmc_chat_template *chat = &w->tokenizer->chat;
    const struct markers *markers = &MARKERS[chat->kind];
    if (chat->kind == LLMC_CHAT_LLAMA3) {
        t.content = llmc_skip_space(t.content, t.end);
        t.end = llmc_skip_space_backward(t.content, t.end);
    }
    llmc_buffer_printf(&w->text, "%s%s%s", markers->before_role, t.role, markers->after_role);
    if (w->turns++ == 0 && chat->is_dated) write_text(w, LLAMA3_DATES);
    if (chat->thinks && t.is_assistant) apply_thinking(w, &t);
    if (t.is_reply) LLMC_TRY(queue_written(w, true, error));
    if (chat->thinks && t.is_last && t.reasoning) write_reasoning(w, t.reasoning, t.reasoning_end);
    llmc_buffer_append(&w->text, t.content, (size_t)(t.end - t.content));
    write_text(w, markers->end);
    if (t.is_reply) LLMC_TRY(queue_written(w, false, error));
    write_text(w, markers->after_end);
    w->replies += t.is_reply;
    return LLMC_OK;
}

static llmc_status write_message(row_writer *w, const llmc_json *message, bool may_reply,
                                 llmc_error *error) {
    const char *role = llmc_json_string(llmc_json_get(message, "role"), NULL);
    const llmc_json *content = llmc_json_get(message, "content");
    if (llmc_json_first(llmc_json_get(message, "tool_calls"))) {
        return BAD_ROW(w, message, error, "%s", "\"tool_calls\" are not supported");
    }
    if (!role || !llmc_json_is(content, LLMC_JSON_STRING)) {
        return BAD_ROW(w, message, error, "%s",
                       "a message needs the strings \"role\" and \"content\"");
    }
    bool is_system = strcmp(role, "system") == 0, is_assistant = strcmp(role, "assistant") == 0;
    if (!is_system && !is_assistant && strcmp(role, "user") != 0) {
        return BAD_ROW(w, message, error, "the role \"%.40s\" is not system, user or assistant",
                       role);
    }
    const llmc_chat_template *chat = &w->tokenizer->chat;
    const llmc_buffer *system = &chat->default_system;
    if (w->turns == 0 && !is_system && (system->size > 0 || chat->is_dated)) {
        const char *text = system->bytes ? system->bytes : "";
        LLMC_TRY(write_turn(w, (turn){"system", text, .end = text + system->size}, error));
    }
    turn t = {role, content->string, .end = content->string + content->length};
    t.reasoning = llmc_json_string(llmc_json_get(message, "reasoning_content"), NULL);
    if (t.reasoning) t.reasoning_end = t.reasoning + strlen(t.reasoning);
    t.is_assistant = is_assistant;
    t.is_reply = is_assistant && may_reply;
    t.is_last = t.is_reply && message->is_last;
    return write_turn(w, t, error);
}

static llmc_status write_messages(row_writer *w, const llmc_json *list, bool may_reply,
                                  llmc_error *error) {
    if (list->type != LLMC_JSON_ARRAY) {
        return BAD_ROW(w, list, error, "\"%s\" must be a list of messages", list->key);
    }
    for (const llmc_json *e = llmc_json_first(list); e; e = llmc_json_next(e)) {
        LLMC_TRY(write_message(w, e, may_reply, error));
    }
    return LLMC_OK;
}

// `history`, which may be NULL, holds turns that are all prompt.
static llmc_status queue_chat(row_writer *w, const llmc_json *history, const llmc_json *messages,
                              llmc_error *error) {
    const llmc_tokenizer *tokenizer = w->tokenizer;
    if (tokenizer->chat.kind == LLMC_CHAT_NONE) {
        return BAD_ROW(w, messages, error,
                       "messages need the ChatML or Llama 3 template, but %s %s; write the rows "
                       "as \"prompt\" and \"completion\" strings",
                       tokenizer->info.name, tokenizer->chat.refusal);
    }
    llmc_queue_begin(w->queue, true);
    if (tokenizer->chat.starts_with_bos) llmc_queue_token(w->queue, tokenizer->info.bos);
    if (history) LLMC_TRY(write_messages(w, history, false, error));
    LLMC_TRY(write_messages(w, messages, true, error));
    if (w->replies > 0) return queue_written(w, true, error);
    return BAD_ROW(w, messages, error, "\"%s\" has no turn by \"assistant\" to learn from",
                   messages->key);
}

static llmc_status queue_completion(row_writer *w, const llmc_json *prompt,
                                    const llmc_json *completion, llmc_error *error) {
    if (prompt->type == LLMC_JSON_ARRAY) return queue_chat(w, prompt, completion, error);
    const llmc_tokenizer_info *info = &w->tokenizer->info;
    llmc_queue_begin(w->queue, true);
    // The reply's first token needs one before it to be predicted from.
    llmc_queue_token(w->queue, llmc_json_equals(prompt, "") ? info->delimiter : info->bos);
    LLMC_TRY(queue_string(w, prompt, error));
    w->queue->next.is_prompt = false;
    LLMC_TRY(queue_string(w, completion, error));
    llmc_queue_token(w->queue, info->eos);
    return LLMC_OK;
}

static llmc_status refuse_keys(const row_writer *w, const llmc_json *row, llmc_error *error) {
    llmc_error keys = {{0}};
    int listed = 0;
    for (const llmc_json *e = llmc_json_first(row); e && listed < 8; e = llmc_json_next(e)) {
        llmc_set_message(&keys, "%s%s\"%.40s\"%s", keys.message, listed++ ? ", " : "", e->key,
                         e->type == LLMC_JSON_NULL ? " (null)" : "");
    }
    return BAD_ROW(w, row, error,
                   "a row needs \"text\", \"prompt\" and \"completion\", or \"messages\"; this one "
                   "has %s",
                   listed ? keys.message : "no keys");
}

static llmc_status queue_fields(row_writer *w, const llmc_json *row, llmc_error *error) {
    const llmc_json *messages = llmc_json_get(row, "messages"), *text = llmc_json_get(row, "text");
    const llmc_json *prompt = llmc_json_get(row, "prompt");
    const llmc_json *completion = llmc_json_get(row, "completion");
    if (messages) return queue_chat(w, NULL, messages, error);
    if (prompt && completion) return queue_completion(w, prompt, completion, error);
    if (!text) return refuse_keys(w, row, error);
    if (llmc_json_equals(text, "")) return LLMC_OK;
    llmc_queue_begin(w->queue, false);
    llmc_queue_token(w->queue, w->tokenizer->info.delimiter);
    return queue_string(w, text, error);
}

llmc_status llmc_queue_row(llmc_queue *queue, const llmc_json *row, int64_t line,
                           llmc_error *error) {
    row_writer w = {.queue = queue, .tokenizer = queue->job->tokenizer, .line = line};
    llmc_status status = queue_fields(&w, row, error);
    llmc_buffer_free(&w.text);
    return status;
}
