// Rows as people publish them, to the messages and variables that a template expects.
#include "llmc/text/chat/internal.h"
#include "llmc/text/unicode.h"

#define REFUSE(c, json, ...) ((c)->line = (json)->line, llmc_jinja_fail(&(c)->machine, __VA_ARGS__))

// The member under the first of these keys that the object has, or NULL.
#define FIRST_OF(object, ...) first_of(object, (const char *const[]){__VA_ARGS__, NULL})

static const llmc_json *first_of(const llmc_json *object, const char *const *keys) {
    const llmc_json *found = NULL;
    for (; *keys && !found; keys++) found = llmc_json_get(object, *keys);
    return found;
}

static bool has_key(const llmc_json *member, const char *key) {
    return strcmp(member->key, key) == 0;
}

static bool is_blank(const char *text, size_t length) {
    return llmc_skip_space(text, text + length) == text + length;
}

// Data sets give every row every column, and fill the unused ones with these.
static bool is_empty(const llmc_json *json) {
    if (llmc_json_is(json, LLMC_JSON_STRING)) return is_blank(json->string, json->length);
    return !json || json->type == LLMC_JSON_NULL || (llmc_json_is_container(json) && !json->length);
}

static void put(chat *c, jinja_value *dict, const char *key, jinja_value value) {
    llmc_jinja_set(&c->machine, dict, jinja_string(key), value);
}

static jinja_value value_of(chat *c, const llmc_json *json, jinja_source source) {
    return llmc_jinja_from_json(&c->machine, json, source);
}

static jinja_value string_of(chat *c, const llmc_json *json, jinja_source source) {
    if (json->type != LLMC_JSON_STRING) {
        REFUSE(c, json, "\"%s\" must be a string", json->key ? json->key : "history");
    }
    return value_of(c, json, source);
}

// The list or object that a string holds as JSON text; or else the value itself.
static const llmc_json *unwrap(chat *c, const llmc_json *json) {
    if (json->type != LLMC_JSON_STRING) return json;
    llmc_json_document *document = llmc_buffer_extend(&c->documents, sizeof *document);
    if (!document) llmc_jinja_fail(&c->machine, "out of host memory");
    *document = (llmc_json_document){0};
    bool parsed = llmc_json_parse(document, json->string, json->length, "", 1, NULL) == LLMC_OK;
    return parsed && llmc_json_is_container(document->root) ? document->root : json;
}

// The members of a list, or the one value that stands in for a list.
static const llmc_json *first_item(const llmc_json *json) {
    return json->type == LLMC_JSON_ARRAY ? llmc_json_first(json) : json;
}

static const llmc_json *next_item(const llmc_json *json, const llmc_json *item) {
    return item == json ? NULL : llmc_json_next(item);
}

// ---- Tools

// {"type": "function", "function": function}
static jinja_value wrap_function(chat *c, jinja_value function) {
    jinja_value wrapped = {.type = JINJA_DICT};
    put(c, &wrapped, "type", jinja_string("function"));
    put(c, &wrapped, "function", function);
    return wrapped;
}

// A call, or the function inside it, with its arguments in the chat's form.
static jinja_value read_call(chat *c, const llmc_json *call, jinja_source source) {
    jinja_value dict = value_of(c, call, source);
    const llmc_json *function = llmc_json_get(call, "function");
    const llmc_json *arguments = llmc_json_get(call, "arguments");
    if (llmc_json_is(function, LLMC_JSON_OBJECT)) {
        put(c, &dict, "function", read_call(c, function, source));
    } else if (arguments && c->form != FORM_TEXT_ARGUMENTS) {
        put(c, &dict, "arguments", value_of(c, unwrap(c, arguments), source));
    }
    return dict;
}

// "tool_calls", or the older "function_call", which lacks the wrapping.
static jinja_value read_calls(chat *c, const llmc_json *json, bool wraps) {
    jinja_value calls = {.type = JINJA_LIST};
    const llmc_json *list = unwrap(c, json);
    for (const llmc_json *e = first_item(list); e; e = next_item(list, e)) {
        if (e->type != LLMC_JSON_OBJECT) REFUSE(c, json, "a tool call must be a JSON object");
        jinja_value call = read_call(c, e, chat_source(c->count, TOOL_CALLS));
        llmc_jinja_append(&c->machine, &calls, wraps ? wrap_function(c, call) : call);
    }
    return calls;
}

// "tools", or the older "functions". Those, and tools that come as JSON text, may lack the
// wrapping.
static jinja_value read_tools(chat *c, const llmc_json *json) {
    jinja_value tools = {.type = JINJA_LIST};
    const llmc_json *list = unwrap(c, json);
    bool may_be_bare = list != json || has_key(json, "functions");
    for (const llmc_json *e = first_item(list); e; e = next_item(list, e)) {
        if (e->type != LLMC_JSON_OBJECT) {
            REFUSE(c, json, "\"%s\" must be a list of objects", json->key);
        }
        jinja_value tool = value_of(c, e, FROM_TOOLS);
        bool wraps = may_be_bare && !llmc_json_get(e, "function");
        llmc_jinja_append(&c->machine, &tools, wraps ? wrap_function(c, tool) : tool);
    }
    return tools.length > 0 ? tools : jinja_none();
}

// ---- Messages

static const struct role_name {
    const char *published, *usual;
    chat_role role;
} ROLES[] = {
    {"user", "user", USER},
    {"assistant", "assistant", ASSISTANT},
    {"system", "system", SYSTEM},
    {"developer", "developer", SYSTEM},
    {"tool", "tool", TOOL},
    {"ipython", "ipython", TOOL},
    {"environment", "environment", TOOL},
    {"function", "tool", TOOL},
    // ShareGPT's
    {"human", "user", USER},
    {"gpt", "assistant", ASSISTANT},
    {"chatgpt", "assistant", ASSISTANT},
    {"model", "assistant", ASSISTANT},
    {"function_call", "assistant", ASSISTANT},
    {"observation", "tool", TOOL},
};

static const struct role_name *find_role(const char *name) {
    for (size_t i = 0; i < LLMC_COUNT(ROLES); i++) {
        if (strcmp(name, ROLES[i].published) == 0) return &ROLES[i];
    }
    return NULL;
}

// Starts message c->count. Templates build special tokens from the role, so it is no typed text.
static jinja_value begin_message(chat *c, const struct role_name *role, bool may_count) {
    if (c->count == MAX_MESSAGES) {
        llmc_jinja_fail(&c->machine, "the chat is over the limit of %d messages", MAX_MESSAGES);
    }
    bool is_reply = may_count && role->role == ASSISTANT;
    c->messages[c->count] = (chat_message){.role = role->role, .counts = is_reply};
    c->has_replies |= is_reply;
    jinja_value message = {.type = JINJA_DICT};
    put(c, &message, "role", jinja_string(role->usual));
    return message;
}

static void end_message(chat *c, jinja_value message) {
    llmc_jinja_append(&c->machine, &c->list, message);
    c->count++;
}

static void put_content(chat *c, jinja_value *message, jinja_value content) {
    chat_message *own = &c->messages[c->count];
    if (content.type == JINJA_STRING) {
        if (own->role == ASSISTANT) { // the template adds the end token
            content.length =
                (uint32_t)llmc_without_end_token(c->tokenizer, content.text, content.length);
        }
        own->has[CONTENT] = !is_blank(content.text, content.length);
        own->thinks_aloud = own->counts && llmc_chat_has_thinking(content);
    }
    put(c, message, "content", content);
}

static bool is_text_part(const llmc_json *part) {
    const llmc_json *type = llmc_json_get(part, "type");
    bool is_text = llmc_json_equals(type, "text") || llmc_json_equals(type, "input_text") ||
                   llmc_json_equals(type, "output_text");
    return is_text && llmc_json_is(llmc_json_get(part, "text"), LLMC_JSON_STRING);
}

// A string, or a list of text parts, which are joined. A tool may also answer with any JSON.
static jinja_value read_content(chat *c, const llmc_json *content, chat_role role) {
    jinja_source source = chat_source(c->count, CONTENT);
    if (content->type != LLMC_JSON_ARRAY) {
        return role == TOOL ? value_of(c, content, source) : string_of(c, content, source);
    }
    jinja_writer joined = {0};
    for (const llmc_json *part = llmc_json_first(content); part; part = llmc_json_next(part)) {
        if (is_text_part(part)) {
            llmc_jinja_write(&c->machine, &joined,
                             value_of(c, llmc_json_get(part, "text"), source));
        } else if (role == TOOL) {
            return value_of(c, content, source);
        } else {
            REFUSE(c, part, "a message has a part of type \"%.40s\", and only text is supported",
                   llmc_json_string(llmc_json_get(part, "type"), "none"));
        }
    }
    return llmc_jinja_written(&joined);
}

static bool is_weight(const llmc_json *member) {
    return has_key(member, "weight") || has_key(member, "train") || has_key(member, "training") ||
           has_key(member, "loss");
}

// False for a weight of 0, which keeps a message or a row out of the loss.
static bool read_weight(chat *c, const llmc_json *member) {
    double weight =
        member->type == LLMC_JSON_BOOL ? (double)member->boolean : llmc_json_number(member, -1);
    if (weight != 0 && weight != 1) {
        REFUSE(c, member, "\"%s\" must be 0 or 1; other weights are not supported", member->key);
    }
    return weight == 1;
}

static void put_calls(chat *c, jinja_value *message, const llmc_json *json, bool wraps) {
    jinja_value calls = read_calls(c, json, wraps);
    if (calls.length == 0) return;
    put(c, message, "tool_calls", calls);
    c->has_calls = c->messages[c->count].has[TOOL_CALLS] = true;
}

// What a message has beside its role and its content. The template may read any key.
static void read_other_key(chat *c, jinja_value *message, const llmc_json *member) {
    chat_message *own = &c->messages[c->count];
    if (is_weight(member)) {
        if (own->role == ASSISTANT) own->counts &= read_weight(c, member);
    } else if (has_key(member, "tool_calls") || has_key(member, "function_call")) {
        if (!is_empty(member)) put_calls(c, message, member, has_key(member, "function_call"));
    } else {
        bool reasons = has_key(member, "reasoning_content") || has_key(member, "reasoning") ||
                       has_key(member, "thinking");
        own->has[REASONING] |= reasons && !is_empty(member);
        jinja_source source = chat_source(c->count, reasons ? REASONING : OTHER_KEYS);
        put(c, message, member->key, value_of(c, member, source));
    }
}

static void read_message(chat *c, const llmc_json *json, bool may_count) {
    const llmc_json *name = FIRST_OF(json, "role", "from");
    const llmc_json *content = FIRST_OF(json, "content", "value");
    if (!llmc_json_is(name, LLMC_JSON_STRING)) {
        REFUSE(c, json, "a message needs the strings \"role\" and \"content\"");
    }
    const struct role_name *role = find_role(name->string);
    if (!role) {
        REFUSE(c, json, "the role \"%.40s\" is not system, user, assistant or tool", name->string);
    }
    jinja_value message = begin_message(c, role, may_count);
    if (content && llmc_json_equals(name, "function_call")) {
        put_content(c, &message, jinja_string(""));
        put_calls(c, &message, content, true);
    } else if (content) {
        put_content(c, &message, read_content(c, content, role->role));
    } else if (c->form == FORM_EMPTY_CONTENT) {
        put_content(c, &message, jinja_string(""));
    } else if (llmc_json_find(json, "content")) {
        put_content(c, &message, jinja_none());
    }
    for (const llmc_json *e = llmc_json_first(json); e; e = llmc_json_next(e)) {
        if (e != name && e != content && e->type != LLMC_JSON_NULL) read_other_key(c, &message, e);
    }
    if (!content && !c->messages[c->count].has[TOOL_CALLS]) {
        REFUSE(c, json, "a message needs the strings \"role\" and \"content\"");
    }
    end_message(c, message);
}

static void read_list(chat *c, const llmc_json *list, bool may_count) {
    if (list->type != LLMC_JSON_ARRAY) {
        REFUSE(c, list, "\"%s\" must be a list of messages", list->key);
    }
    for (const llmc_json *e = llmc_json_first(list); e; e = llmc_json_next(e)) {
        read_message(c, e, may_count);
    }
}

// A message from a string, and from another after a blank line, unless that one is empty.
static void add_message(chat *c, const char *role, const llmc_json *text, const llmc_json *more) {
    jinja_value message = begin_message(c, find_role(role), true);
    jinja_source source = chat_source(c->count, CONTENT);
    jinja_writer content = {0};
    llmc_jinja_write(&c->machine, &content, string_of(c, text, source));
    if (!is_empty(more)) {
        llmc_jinja_write(&c->machine, &content, jinja_string("\n\n"));
        llmc_jinja_write(&c->machine, &content, string_of(c, more, source));
    }
    put_content(c, &message, llmc_jinja_written(&content));
    end_message(c, message);
}

// ---- Rows

static const llmc_json *messages_of(const llmc_json *row) {
    const llmc_json *other = FIRST_OF(row, "conversations", "conversation");
    const llmc_json *messages = llmc_json_get(row, "messages");
    return messages || !llmc_json_is(other, LLMC_JSON_ARRAY) ? messages : other;
}

bool llmc_is_chat(const llmc_tokenizer *tokenizer, const llmc_json *row) {
    const llmc_json *prompt = llmc_json_get(row, "prompt");
    if (llmc_json_get(row, "messages")) return true;
    if (prompt && llmc_json_get(row, "completion")) return prompt->type == LLMC_JSON_ARRAY;
    bool is_alpaca = llmc_json_get(row, "instruction") && FIRST_OF(row, "output", "response");
    // Such rows often hold their text too, which serves a model that has no template.
    bool takes_text = llmc_json_get(row, "text") && !llmc_chat_describe(tokenizer)->has_template;
    return (is_alpaca || messages_of(row)) && !takes_text;
}

// "history" holds earlier pairs of an instruction and its output.
static void read_alpaca(chat *c, const llmc_json *row) {
    const llmc_json *history = llmc_json_get(row, "history");
    for (const llmc_json *e = is_empty(history) ? NULL : first_item(history); e;
         e = next_item(history, e)) {
        if (e->type != LLMC_JSON_ARRAY || e->length != 2) {
            REFUSE(c, history, "\"history\" must be a list of pairs of strings");
        }
        add_message(c, "user", llmc_json_first(e), NULL);
        add_message(c, "assistant", llmc_json_next(llmc_json_first(e)), NULL);
    }
    add_message(c, "user", llmc_json_get(row, "instruction"), FIRST_OF(row, "input", "context"));
    add_message(c, "assistant", FIRST_OF(row, "output", "response"), NULL);
}

// A top-level "system" becomes the first message, unless `first` says the same already.
static void read_system(chat *c, const llmc_json *row, const llmc_json *first) {
    const llmc_json *system = FIRST_OF(row, "system", "system_prompt");
    if (is_empty(system)) return;
    if (!llmc_json_equals(FIRST_OF(first, "role", "from"), "system")) {
        jinja_value message = begin_message(c, find_role("system"), false);
        put_content(c, &message, read_content(c, system, SYSTEM));
        end_message(c, message);
    } else if (!llmc_json_equals(FIRST_OF(first, "content", "value"),
                                 llmc_json_string(system, ""))) {
        REFUSE(c, system, "\"%s\" and the first message give two system prompts", system->key);
    }
}

static void read_variables(chat *c, const llmc_json *row) {
    jinja_value tokens = c->tokenizer->chat->special_tokens, *variables = &c->variables;
    for (size_t i = 0; i < tokens.length; i++) {
        llmc_jinja_set(&c->machine, variables, tokens.items[2 * i], tokens.items[2 * i + 1]);
    }
    const llmc_json *tools = FIRST_OF(row, "tools", "functions");
    jinja_value tool_list = is_empty(tools) ? jinja_none() : read_tools(c, tools);
    c->has_tools = tool_list.type == JINJA_LIST;
    put(c, variables, "tools", tool_list);
    const llmc_json *documents = llmc_json_get(row, "documents");
    c->has_documents = !is_empty(documents);
    put(c, variables, "documents",
        c->has_documents ? value_of(c, documents, FROM_DOCUMENTS) : jinja_none());

    const llmc_json *settings = llmc_json_get(row, "chat_template_kwargs");
    if (is_empty(settings)) return;
    const llmc_json *object = unwrap(c, settings);
    if (object->type != LLMC_JSON_OBJECT) {
        REFUSE(c, settings, "\"%s\" must be an object", settings->key);
    }
    for (const llmc_json *e = llmc_json_first(object); e; e = llmc_json_next(e)) {
        if (e->type != LLMC_JSON_NULL) put(c, variables, e->key, value_of(c, e, FROM_TEMPLATE));
    }
}

void llmc_chat_read_messages(chat *c) {
    const llmc_json *row = c->row->json, *messages = messages_of(row);
    const llmc_json *prompt = llmc_json_get(row, "prompt");
    const llmc_json *completion = llmc_json_get(row, "completion");
    bool has_halves = llmc_json_is(prompt, LLMC_JSON_ARRAY) && completion && !messages;
    // Each message takes at least one of the row's values.
    size_t room = row->descendants < MAX_MESSAGES ? row->descendants : MAX_MESSAGES;
    c->messages = llmc_jinja_allocate(&c->machine, room, sizeof *c->messages);
    c->count = 0;
    c->list = (jinja_value){.type = JINJA_LIST};
    c->variables = (jinja_value){.type = JINJA_DICT};

    read_variables(c, row);
    read_system(c, row, llmc_json_first(has_halves ? prompt : messages));
    if (has_halves) {
        read_list(c, prompt, false);
        read_list(c, completion, true);
    } else if (messages) {
        read_list(c, messages, true);
    } else {
        read_alpaca(c, row);
    }
}
