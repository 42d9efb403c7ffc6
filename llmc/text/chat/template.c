// Finds a tokenizer's chat template, and runs it on a row.
#include <inttypes.h>
#include <stdio.h>

#include "llmc/base/random.h"
#include "llmc/base/utf8.h"
#include "llmc/text/chat/internal.h"
#include "llmc/text/unicode.h"

// What one rendering may use: the base, and more for a larger row.
enum { BASE_STEPS = 1 << 22, BASE_BYTES = 64 << 20, PER_ROW_BYTE = 256 };

// ---- Rendering

jinja_value llmc_chat_render(chat *c, int64_t count, bool adds_generation_prompt) {
    const llmc_chat_template *t = c->tokenizer->chat;
    jinja_machine *m = &c->machine;
    jinja_value messages = c->list;
    messages.length = (uint32_t)count;
    llmc_jinja_set(m, &c->variables, jinja_string("messages"), messages);
    llmc_jinja_set(m, &c->variables, jinja_string("add_generation_prompt"),
                   jinja_boolean(adds_generation_prompt));
    return llmc_jinja_render(m, c->has_tools && t->tool_tree ? t->tool_tree : t->tree,
                             c->variables);
}

static void read_messages(jinja_machine *m, void *c) {
    (void)m;
    llmc_chat_read_messages(c);
}

static void render_example(jinja_machine *m, void *user) {
    (void)m;
    chat *c = user;
    c->text = llmc_chat_render(c, c->count, false);
}

static void render_prompt(jinja_machine *m, void *user) {
    (void)m;
    chat *c = user;
    c->text = llmc_chat_render(c, c->count, true);
}

static jinja_machine machine_for(const llmc_json *row, const struct tm *date) {
    int64_t bytes = 0;
    for (const llmc_json *e = row; e <= row + row->descendants; e++) {
        bytes += 16 + (e->type == LLMC_JSON_STRING ? e->length : 0);
    }
    // Some templates look at every message for each message.
    int64_t values = llmc_min((int64_t)row->descendants, 3 * (int64_t)MAX_MESSAGES);
    return (jinja_machine){.steps_left = BASE_STEPS + PER_ROW_BYTE * bytes + 4 * values * values,
                           .bytes_left = BASE_BYTES + llmc_min(PER_ROW_BYTE * bytes, 2LL << 30),
                           .now = date};
}

#define BAD_ROW(c, error, format, ...)                                                             \
    LLMC_FAIL(error, LLMC_ERROR_DATA, "%s:%" PRId64 ": " format, (c)->row->name,                   \
              (c)->row->line + (c)->line, __VA_ARGS__)

llmc_status llmc_chat_open(chat *c, bool adds_generation_prompt, llmc_error *error) {
    const llmc_chat_template *t = c->tokenizer->chat;
    const char *name = c->tokenizer->info.name;
    if (!t->tree) {
        return BAD_ROW(c, error,
                       "this is a chat, and %s %s; put a chat_template.jinja beside it, or write "
                       "the rows as \"prompt\" and \"completion\" strings",
                       name, t->refusal.message);
    }
    c->machine = machine_for(c->row->json, &t->date);
    const jinja_machine empty = c->machine;
    llmc_error cause;
    for (c->form = FORM_USUAL; c->form < CHAT_FORMS; c->form++) {
        llmc_jinja_rewind(&c->machine, &empty);
        if (!llmc_jinja_try(&c->machine, read_messages, c, &cause)) {
            return BAD_ROW(c, error, "%s", cause.message);
        }
        if (t->info.built_in && (c->has_tools || c->has_calls)) {
            return BAD_ROW(c, error, "tools need a chat template, and %s has none", name);
        }
        if (llmc_jinja_try(&c->machine, adds_generation_prompt ? render_prompt : render_example, c,
                           c->form == FORM_USUAL ? error : NULL)) {
            return LLMC_OK;
        }
        if (!c->has_calls) break;
    }
    return BAD_ROW(c, error, "the chat template of %s fails: %s", name,
                   error ? error->message : "");
}

void llmc_chat_close(chat *c) {
    llmc_json_document *documents = (llmc_json_document *)c->documents.bytes;
    for (size_t i = 0; i < c->documents.size / sizeof *documents; i++) {
        llmc_json_free(&documents[i]);
    }
    llmc_buffer_free(&c->documents);
    llmc_jinja_free(&c->machine);
}

// ---- The date

static bool parse_date(const char *text, struct tm *date) {
    char again[sizeof "YYYY-MM-DD"];
    if (strlen(text) != sizeof again - 1) return false;
    *date = (struct tm){.tm_year = (int)strtol(text, NULL, 10) - 1900,
                        .tm_mon = (int)strtol(text + 5, NULL, 10) - 1,
                        .tm_mday = (int)strtol(text + 8, NULL, 10)};
    timegm(date); // sets the weekday, and carries a 31st of April into May
    return strftime(again, sizeof again, "%Y-%m-%d", date) > 0 && strcmp(again, text) == 0;
}

bool llmc_chat_set_date(llmc_tokenizer *tokenizer, const char *date) {
    struct tm day;
    if (!parse_date(date, &day)) return false;
    if (tokenizer && tokenizer->chat) {
        tokenizer->chat->date = day;
        memcpy(tokenizer->chat->info.date, date, sizeof tokenizer->chat->info.date);
    }
    return true;
}

static void set_today(llmc_tokenizer *tokenizer) {
    char today[32] = "";
    struct tm now;
    if (localtime_r(&(time_t){time(NULL)}, &now)) strftime(today, sizeof today, "%Y-%m-%d", &now);
    llmc_chat_set_date(tokenizer, today);
}

// ---- Loading

// A base model often has a chat format's tokens and no template. Fine-tuning teaches it the format.
static const struct format {
    const char *start_token, *end_token, *template;
} FORMATS[] = {
    {"<|im_start|>", "<|im_end|>",
     "{% for m in messages %}"
     "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
     "{% endfor %}"
     "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"},
    {"<|start_header_id|>", "<|eot_id|>",
     "{{ bos_token }}{% for m in messages %}"
     "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content | trim }}<|eot_id|>"
     "{% endfor %}"
     "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' if add_generation_prompt }}"},
    {"<start_of_turn>", "<end_of_turn>",
     "{{ bos_token }}{% for m in messages %}"
     "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\\n' }}"
     "{{ m.content | trim + '<end_of_turn>\\n' }}"
     "{% endfor %}"
     "{{ '<start_of_turn>model\\n' if add_generation_prompt }}"},
    {"[INST]", "[/INST]",
     "{{ bos_token }}{% for m in messages %}"
     "{{ m.content + eos_token if m.role == 'assistant' else '[INST]' + m.content + '[/INST]' }}"
     "{% endfor %}"},
};

static const char *built_in_template(const llmc_tokenizer *tokenizer) {
    for (size_t i = 0; i < LLMC_COUNT(FORMATS); i++) {
        if (llmc_added_by_text(tokenizer, FORMATS[i].start_token).id >= 0 &&
            llmc_added_by_text(tokenizer, FORMATS[i].end_token).id >= 0) {
            return FORMATS[i].template;
        }
    }
    return NULL;
}

// tokenizer_config.json holds one template, or a list of named ones.
static const char *configured_template(const llmc_json *config, const char *name) {
    const llmc_json *templates = llmc_json_get(config, "chat_template");
    for (const llmc_json *e = llmc_json_first(templates); e; e = llmc_json_next(e)) {
        if (llmc_json_equals(llmc_json_get(e, "name"), name)) {
            return llmc_json_string(llmc_json_get(e, "template"), NULL);
        }
    }
    return strcmp(name, "default") == 0 ? llmc_json_string(templates, NULL) : NULL;
}

typedef struct loading {
    llmc_tokenizer *tokenizer;
    const llmc_tokenizer_json *json;
    const char *text, *tool_text;
    size_t length;
} loading;

static void put_token(jinja_machine *m, const llmc_tokenizer *tokenizer, const char *key,
                      int32_t id) {
    if (id < 0) return;
    llmc_token token = tokenizer->bpe.tokens[id];
    jinja_value text = jinja_bytes(tokenizer->bpe.spellings.bytes + token.offset, token.length);
    llmc_jinja_set(m, &tokenizer->chat->special_tokens, jinja_string(key), text);
}

static void parse(jinja_machine *m, void *user) {
    static const char *const KEYS[] = {"bos_token", "eos_token", "pad_token", "unk_token",
                                       "sep_token", "cls_token", "mask_token"};
    const loading *l = user;
    const llmc_tokenizer *tokenizer = l->tokenizer;
    llmc_chat_template *t = tokenizer->chat;
    // Where the files name neither, transformers has its class's defaults, which are these.
    put_token(m, tokenizer, "bos_token",
              l->json->config ? tokenizer->info.bos : tokenizer->info.delimiter);
    put_token(m, tokenizer, "eos_token", tokenizer->info.eos);
    for (size_t i = 0; i < LLMC_COUNT(KEYS); i++) {
        put_token(m, tokenizer, KEYS[i], llmc_named_token_id(tokenizer, l->json, KEYS[i]));
    }

    const char *end = l->text + l->length;
    if (llmc_find_invalid_utf8(l->text, end) < end) llmc_jinja_fail(m, "it is not UTF-8");
    size_t mark = llmc_utf8_bom_length(l->text, l->length);
    if (l->tool_text) t->tool_tree = llmc_jinja_parse(m, l->tool_text, strlen(l->tool_text));
    t->tree = llmc_jinja_parse(m, l->text + mark, l->length - mark);
}

// The token that the template writes to end the reply in message 1: the first that is known to stop
// generation, or else the first added token of any kind.
static int32_t token_after_reply(const chat *c) {
    const chat_message *reply = &c->messages[1];
    if (reply->end == 0) return -1;
    const char *at = c->text.text + reply->end;
    const char *end = c->text.text + (c->count > 2 ? reply[1].first_byte : c->text.length);
    int32_t first = -1;
    while (at < end) {
        llmc_added_span token = llmc_added_find(&c->tokenizer->all_added, at, end);
        if (llmc_tokenizer_is_end(c->tokenizer, token.id)) return token.id;
        // Some vocabularies add runs of white space as tokens.
        if (first < 0 && llmc_skip_space(token.start, token.end) < token.end) first = token.id;
        at = token.end;
    }
    return first;
}

// Learns from a small chat how the template ends a reply.
static int32_t probe(llmc_tokenizer *tokenizer, const char *row_text) {
    llmc_json_document document = {0};
    llmc_status status = llmc_json_parse(&document, row_text, strlen(row_text), "", 1, NULL);
    chat c = {.tokenizer = tokenizer, .row = &(llmc_row){.json = document.root, .name = ""}};
    int32_t id = -1;
    if (status == LLMC_OK && llmc_chat_open(&c, false, NULL) == LLMC_OK) {
        llmc_chat_locate_messages(&c);
        id = token_after_reply(&c);
    }
    llmc_chat_close(&c);
    llmc_json_free(&document);
    if (id >= 0 && !llmc_tokenizer_is_end(tokenizer, id)) {
        tokenizer->end_ids[tokenizer->end_count++] = id;
    }
    return id;
}

#define QUESTION "{\"role\": \"user\", \"content\": \"Q\"}"
#define ANSWER "{\"role\": \"assistant\", \"content\": \"A\"}"

llmc_status llmc_chat_template_load(llmc_tokenizer *tokenizer, const llmc_tokenizer_json *json,
                                    const llmc_named_bytes *file, llmc_error *error) {
    llmc_chat_template *t = tokenizer->chat = malloc(sizeof *t);
    if (!t) return LLMC_NO_MEMORY(error);
    *t = (llmc_chat_template){.info.ends = {-1, -1},
                              .memory = {.steps_left = BASE_STEPS, .bytes_left = BASE_BYTES},
                              .special_tokens.type = JINJA_DICT,
                              .refusal = {"has no chat template"}};
    loading l = {tokenizer, json, .text = configured_template(json->config, "default"),
                 .tool_text = file ? NULL : configured_template(json->config, "tool_use")};
    if (file) l.text = file->bytes;
    if (!l.text) l.text = t->info.built_in = built_in_template(tokenizer);
    if (!l.text) return LLMC_OK;
    l.length = file ? file->length : strlen(l.text);
    t->info.has_template = true;
    for (size_t i = 0; i < l.length; i++) {
        t->info.hash = llmc_random(t->info.hash, (uint8_t)l.text[i]);
    }
    for (const char *c = l.tool_text; c && *c; c++) {
        t->info.hash = llmc_random(t->info.hash, (uint8_t)*c);
    }
    t->info.writes_date =
        strstr(l.text, "strftime_now") || (l.tool_text && strstr(l.tool_text, "strftime_now"));
    set_today(tokenizer);
    if (!llmc_jinja_try(&t->memory, parse, &l, &t->refusal)) {
        llmc_set_message(&t->refusal, "has a chat template that llmc cannot read: %s",
                         t->refusal.message);
        return LLMC_OK;
    }
    t->info.ends[0] = probe(tokenizer, "{\"messages\": [" QUESTION "," ANSWER "," QUESTION "]}");
    t->info.ends[1] = probe(tokenizer, "{\"messages\": [" QUESTION "," ANSWER "]}");
    return LLMC_OK;
}

void llmc_chat_template_free(llmc_chat_template *chat_template) {
    if (chat_template) llmc_jinja_free(&chat_template->memory);
    free(chat_template);
}

const llmc_chat_info *llmc_chat_describe(const llmc_tokenizer *tokenizer) {
    static const llmc_chat_info NONE = {.ends = {-1, -1}};
    return tokenizer && tokenizer->chat ? &tokenizer->chat->info : &NONE;
}
