// A chat on its way from a row (messages.c), through the template (template.c), to counted and
// uncounted pieces (replies.c).
#ifndef LLMC_TEXT_CHAT_INTERNAL_H
#define LLMC_TEXT_CHAT_INTERNAL_H

#include "llmc/text/chat/chat.h"
#include "llmc/text/jinja/jinja.h"

struct llmc_chat_template {
    llmc_chat_info info;
    jinja_machine memory;
    const jinja_node *tree, *tool_tree; // the second, if there is one, serves chats with tools
    jinja_value special_tokens;         // a dict: bos_token, eos_token...
    struct tm date;
    llmc_error refusal; // why `tree` is NULL
};

// The source of a byte of the output: one of these, or a part of a message.
enum { FROM_TEMPLATE = 0, FROM_TOOLS, FROM_DOCUMENTS };
typedef enum chat_part { CONTENT, REASONING, TOOL_CALLS, OTHER_KEYS, CHAT_PARTS } chat_part;
enum { MAX_MESSAGES = UINT16_MAX / CHAT_PARTS };

static inline jinja_source chat_source(int64_t message, chat_part part) {
    return (jinja_source)((message + 1) * CHAT_PARTS + part);
}

// -1 if the source is no message.
static inline int64_t chat_message_of(jinja_source source) { return source / CHAT_PARTS - 1; }

typedef enum chat_role { SYSTEM, USER, ASSISTANT, TOOL } chat_role;

typedef struct chat_message {
    chat_role role;
    bool counts;               // a reply to learn
    bool has[CHAT_PARTS];      // in the row, and not blank
    bool thinks_aloud;         // its content holds a <think> block
    bool is_shown[CHAT_PARTS]; // in the text
    size_t first_byte, end;    // of its own bytes there; `end` is 0 if it has none
    size_t reply_start, reply_end;
} chat_message;

// Templates disagree on two points of a tool call, and fail on the form that they do not expect.
typedef enum chat_form {
    FORM_USUAL,          // the arguments are an object, even if the row has them as JSON text
    FORM_EMPTY_CONTENT,  // also, content that is null or absent is ""
    FORM_TEXT_ARGUMENTS, // the arguments stay as the row has them
    CHAT_FORMS,
} chat_form;

typedef struct chat {
    const llmc_tokenizer *tokenizer;
    const llmc_row *row;
    jinja_machine machine;
    llmc_buffer documents; // llmc_json_documents, of JSON that was inside the row's strings
    uint32_t line;         // within the row, of what is being read

    chat_form form;
    jinja_value list;      // the messages as the template sees them
    jinja_value variables; // all else that it sees
    chat_message *messages;
    int64_t count;
    bool has_tools, has_documents, has_calls, has_replies;
    bool shows[CHAT_PARTS]; // by the sources that are no message

    jinja_value text;
} chat;

// Fills the middle group of fields, in c->form. Fails through the machine.
void llmc_chat_read_messages(chat *c);
// The first `count` messages as text. Fails through the machine.
jinja_value llmc_chat_render(chat *c, int64_t count, bool adds_generation_prompt);
// Reads the row and sets c->text. Close the chat after a failure too.
llmc_status llmc_chat_open(chat *c, bool adds_generation_prompt, llmc_error *error);
void llmc_chat_close(chat *c);

// Sets each message's `is_shown`, `first_byte` and `end`, from c->text.
void llmc_chat_locate_messages(chat *c);
// Whether the text closes a <think> block.
bool llmc_chat_has_thinking(jinja_value text);

#endif
