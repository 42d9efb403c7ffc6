// llmc chat: a conversation through the model's chat template.
//
// Each turn renders the whole conversation again, since a template may rewrite earlier turns. The
// KV cache keeps the tokens that still match, so only the rest goes through the model.
#include <inttypes.h>
#include <signal.h>
#include <unistd.h>

#include "llmc/base/random.h"
#include "llmc/cli/commands.h"
#include "llmc/cli/inputs.h"
#include "llmc/cli/output.h"
#include "llmc/cli/sampling.h"
#include "llmc/text/chat/chat.h"

// A longer prompt goes through the model in pieces.
enum { LONGEST_PASS = 1024, DEFAULT_CONTEXT = 8192 };

typedef struct settings {
    llmc_use_flags use;
    const char *system, *prompt;
    int64_t most_tokens, context;
    llmc_sampling_flags sampling;
    bool verbose;
} settings;

static const llmc_option CONVERSATION_OPTIONS[] = {
    {NULL, "--system", LLMC_TEXT(settings, system, "TEXT"), NULL, "the system prompt"},
    {NULL, "--prompt", LLMC_TEXT(settings, prompt, "TEXT"), NULL,
     "answer this one message, and exit; a pipe does the same"},
    {NULL, "--max-tokens", LLMC_INTEGER(settings, most_tokens, 1, INT32_MAX), "1024",
     "the most tokens in a reply"},
    {NULL, "--context", LLMC_INTEGER(settings, context, 2, INT32_MAX), NULL,
     "tokens in the KV cache (default 8192, or what one message needs; at most the model's)"},
    {NULL, "--verbose", LLMC_SWITCH(settings, verbose), NULL,
     "after each reply, say how many tokens were cached, read and written"},
    {0},
};

static const llmc_syntax SYNTAX = {
    .usage = "llmc chat --model MODEL [--system TEXT] [--prompt TEXT] [FLAGS]",
    .summary =
        "Holds a conversation. Ctrl-C stops a reply, and Ctrl-D ends the conversation. A line\n"
        "that ends with \\ goes on in the next.",
    .groups = {{"Model", llmc_use_options, offsetof(settings, use)},
               {"Conversation", CONVERSATION_OPTIONS, 0},
               {"Sampling (default: the model's generation_config.json, or greedy)",
                llmc_sampling_options, offsetof(settings, sampling)},
               {"Computing", llmc_compute_options, offsetof(settings, use.compute)}}};

typedef struct conversation {
    settings s;
    llmc_inputs inputs;
    llmc_buffer turns; // a line for each message: its JSON and a comma
    size_t forgotten;  // bytes of those, which the context has no room for
    llmc_buffer text;  // of the message that is being read or written
    llmc_ids prompt;   // for the next reply
    llmc_ids cached;   // what the KV cache holds
    int64_t replies;
    bool has_ended; // the reply, with an end token
    llmc_decoder decoder;
    llmc_token_printer printer;
} conversation;

// ---- The prompt

static void write_message(llmc_buffer *out, const char *role, const char *text, size_t length) {
    llmc_buffer_printf(out, "{\"role\": \"%s\", \"content\": ", role);
    llmc_json_write_string(out, text, length);
    llmc_buffer_printf(out, "},\n");
}

static llmc_status encode_prompt(conversation *c, llmc_error *error) {
    llmc_buffer row = {0};
    llmc_json_document document = {0};
    LLMC_TRY(llmc_buffer_status(&c->turns, error));
    llmc_buffer_printf(&row, "{\"messages\": [");
    if (c->s.system) write_message(&row, "system", c->s.system, strlen(c->s.system));
    llmc_buffer_append(&row, c->turns.bytes + c->forgotten,
                       c->turns.size - c->forgotten - strlen(",\n"));
    llmc_buffer_printf(&row, "]}");
    llmc_status status = llmc_buffer_status(&row, error);
    llmc_row chat = {.name = "the conversation", .line = c->replies + 1};
    if (status == LLMC_OK) {
        status = llmc_json_parse(&document, row.bytes, row.size, chat.name, chat.line, error);
    }
    chat.json = document.root;
    c->prompt.count = 0;
    if (status == LLMC_OK) {
        status = llmc_chat_prompt(c->inputs.bundle.tokenizer, &chat, &c->prompt, error);
    }
    llmc_json_free(&document);
    llmc_buffer_free(&row);
    return status;
}

// False if the newest message is the only one left.
static bool forget_oldest_exchange(conversation *c) {
    const char *reply = strchr(c->turns.bytes + c->forgotten, '\n') + 1;
    if (!*reply) return false;
    c->forgotten = (size_t)(strchr(reply, '\n') + 1 - c->turns.bytes);
    return true;
}

// Adds c->text as the user's message, and forgets old turns until there is room for a reply. A
// message that is too long even alone gives LLMC_ERROR_ARGUMENT, and changes nothing.
static llmc_status ask(conversation *c, llmc_error *error) {
    const int64_t context = c->s.context, room = llmc_min(c->s.most_tokens, context / 4);
    const size_t size_before = c->turns.size, forgotten_before = c->forgotten;
    write_message(&c->turns, "user", c->text.bytes, c->text.size);
    do {
        LLMC_TRY(encode_prompt(c, error));
    } while (c->prompt.count + room > context && forget_oldest_exchange(c));
    if (c->prompt.count > context) {
        c->turns.size = size_before;
        c->forgotten = forgotten_before;
        return LLMC_FAIL(error, LLMC_ERROR_ARGUMENT,
                         "the prompt has %" PRId64 " tokens, and the context holds %" PRId64,
                         c->prompt.count, context);
    }
    if (c->forgotten > forgotten_before) {
        llmc_note("the context of %" PRId64 " tokens is full, so the oldest turns are forgotten",
                  context);
    }
    return LLMC_OK;
}

// ---- The reply

static volatile sig_atomic_t is_interrupted;

static void interrupt(int number) { is_interrupted = number; }

static bool emit(void *user, int32_t token) {
    conversation *c = user;
    const llmc_bundle *bundle = &c->inputs.bundle;
    c->text.failed |= !llmc_ids_append(&c->cached, &token, 1);
    c->has_ended = llmc_bundle_is_end(bundle, token);
    if (c->has_ended) return false;
    size_t size = llmc_tokenizer_decode(bundle->tokenizer, &c->decoder, token);
    llmc_buffer_append(&c->text, c->decoder.text, size);
    return llmc_print_token(&c->printer, token) && !is_interrupted;
}

// The prompt's last token is always run, for its logits.
static int64_t count_reusable(const llmc_ids *cached, const llmc_ids *prompt) {
    int64_t same = 0, most = llmc_min(cached->count, prompt->count - 1);
    while (same < most && cached->ids[same] == prompt->ids[same]) same++;
    return same;
}

static llmc_status reply(conversation *c, llmc_error *error) {
    const settings *s = &c->s;
    const int64_t length = c->prompt.count;
    llmc_generation generation = llmc_generation_of(&s->sampling);
    generation.prompt = c->prompt.ids;
    generation.prompt_length = length;
    generation.cached_tokens = count_reusable(&c->cached, &c->prompt);
    generation.most_tokens = llmc_min(s->most_tokens, s->context - length + 1);
    generation.seed = llmc_random(generation.seed, (uint64_t)c->replies++);
    generation.emit = emit;
    generation.user = c;
    c->cached.count = 0;
    if (!llmc_ids_append(&c->cached, c->prompt.ids, length)) return LLMC_NO_MEMORY(error);
    c->text.size = 0;
    c->decoder = (llmc_decoder){0};
    c->printer = (llmc_token_printer){.tokenizer = c->inputs.bundle.tokenizer,
                                      .hides_controls = isatty(STDOUT_FILENO)};
    llmc_status status = llmc_generate(c->inputs.model, &generation, error);
    llmc_finish_tokens(&c->printer);
    fflush(stdout);
    LLMC_TRY(status);
    LLMC_TRY(llmc_buffer_status(&c->text, error));

    int64_t written = c->cached.count - length;
    c->cached.count--; // the last token was chosen, but never run
    if (!c->has_ended && written == generation.most_tokens) {
        llmc_note("the reply was cut at %" PRId64 " tokens, by %s", written,
                  written == s->most_tokens ? "--max-tokens" : "the end of the context");
    }
    if (s->verbose) {
        llmc_note("%" PRId64 " tokens cached, %" PRId64 " read, %" PRId64 " written",
                  generation.cached_tokens, length - generation.cached_tokens, written);
    }
    write_message(&c->turns, "assistant", c->text.bytes, c->text.size);
    return LLMC_OK;
}

// ---- The conversation

static llmc_status load_model(conversation *c, llmc_model_options *options, llmc_error *error) {
    options->length = llmc_min(c->s.context, LONGEST_PASS);
    options->decode_length = c->s.context;
    return llmc_load_trained(&c->inputs, options, error);
}

// Reads a message from the terminal into `text`. False at Ctrl-D.
static bool read_message(llmc_buffer *text) {
    text->size = 0;
    fputs("> ", stderr);
    for (int byte; (byte = getchar()) != EOF;) {
        if (byte != '\n') {
            llmc_buffer_append(text, &(char){(char)byte}, 1);
        } else if (text->size == 0) {
            fputs("> ", stderr);
        } else if (text->bytes[text->size - 1] == '\\') {
            text->bytes[text->size - 1] = '\n';
        } else {
            return true;
        }
    }
    fputc('\n', stderr);
    return false;
}

static llmc_status converse(conversation *c, llmc_error *error) {
    while (!ferror(stdout) && read_message(&c->text)) {
        llmc_status asked = ask(c, error);
        if (asked == LLMC_ERROR_ARGUMENT) {
            llmc_print_notice(error->message);
            continue;
        }
        LLMC_TRY(asked);
        is_interrupted = 0;
        signal(SIGINT, interrupt);
        llmc_status status = reply(c, error);
        signal(SIGINT, SIG_DFL);
        LLMC_TRY(status);
    }
    return LLMC_OK;
}

static llmc_status chat(conversation *c, llmc_error *error) {
    settings *s = &c->s;
    const llmc_model_source *source = &c->inputs.bundle.checkpoint.source;
    llmc_model_options options;
    LLMC_TRY(llmc_open_trained(&c->inputs, &s->use, &options, error));
    const llmc_chat_info *template = llmc_chat_describe(c->inputs.bundle.tokenizer);
    LLMC_REQUIRE(template->has_template, error,
                 "%s has no chat template: use llmc generate, or give a --tokenizer that has one",
                 s->use.model);
    if (template->built_in) {
        llmc_note("%s has no chat template, so it may never have learned to chat", s->use.model);
    }
    LLMC_TRY(llmc_follow_generation_config(&s->sampling, source->generation_folder, error));

    bool is_interactive = !s->prompt && isatty(STDIN_FILENO);
    if (!s->context) s->context = is_interactive ? DEFAULT_CONTEXT : INT64_MAX;
    s->context = llmc_min(s->context, source->config.max_length);
    if (is_interactive) {
        LLMC_TRY(load_model(c, &options, error));
        return converse(c, error);
    }
    LLMC_TRY(llmc_read_prompt(s->prompt, &c->text, error));
    LLMC_REQUIRE(c->text.size > 0, error, "the message is empty: give --prompt, or pipe one in");
    LLMC_TRY(ask(c, error));
    s->context = llmc_min(s->context, c->prompt.count + s->most_tokens);
    LLMC_TRY(load_model(c, &options, error));
    return reply(c, error);
}

int llmc_chat_command(int argc, char **argv) {
    conversation c = {.s.sampling = LLMC_NO_SAMPLING_FLAGS};
    llmc_arguments arguments = llmc_parse_arguments(&SYNTAX, argc, argv, &c.s);
    if (arguments.finished) return arguments.exit_status;
    llmc_error error;
    llmc_status status = chat(&c, &error);
    free(c.prompt.ids);
    free(c.cached.ids);
    llmc_buffer_free(&c.turns);
    llmc_buffer_free(&c.text);
    llmc_close_inputs(&c.inputs);
    return llmc_exit_status(status, &error);
}
