// Rows to tokens: chat templates, what the loss counts, and rows as people publish them.
// dev/text/test_templates.py compares the interpreter with Jinja.
#include "dev/tests/open_stream.h"
#include "llmc/text/chat/chat.h"

// The documents as text, with [ ] round what the loss counts, and a * before each added token.
typedef struct transcript {
    llmc_tokenizer *tokenizer;
    llmc_buffer text;
    bool is_counting;
} transcript;

static llmc_error warning;

static void set_counting(transcript *t, bool counts) {
    if (counts != t->is_counting) llmc_buffer_printf(&t->text, counts ? "[" : "]");
    t->is_counting = counts;
}

static llmc_status transcribe(void *user, const llmc_token_run *run, llmc_error *failure) {
    transcript *t = user;
    llmc_decoder decoder = {.started = true};
    set_counting(t, !run->is_prompt);
    for (int64_t i = 0; i < run->count; i++) {
        llmc_buffer_append(&t->text, "*", t->tokenizer->bpe.tokens[run->ids[i]].is_added);
        size_t length = llmc_tokenizer_decode(t->tokenizer, &decoder, run->ids[i]);
        llmc_buffer_append(&t->text, decoder.text, length);
    }
    return llmc_buffer_status(&t->text, failure);
}

// The rows are written with ` for ". The result is a transcript or a message, until the next call.
static const char *read_rows(const char *family, const char *template, const char *rows) {
    static char result[2048], path[128];
    snprintf(result, sizeof result, "%s", rows);
    for (char *at = result; (at = strchr(at, '`')) != NULL;) *at = '"';
    snprintf(path, sizeof path, "../" TEXT_FIXTURES "%s.json", family);
    transcript t = {0};
    if (llmc_remove("model", &error) != LLMC_OK || !put_text("chat.jsonl", result) ||
        !put_text(template ? "model/chat_template.jinja" : "model/other",
                  template ? template : "") ||
        symlink(path, "model/tokenizer.json") != 0 ||
        llmc_tokenizer_load("model", &t.tokenizer, &error) != LLMC_OK) {
        return "the model could not be made";
    }
    llmc_chat_set_date(t.tokenizer, "2031-02-03");
    warning.message[0] = '\0';
    llmc_text_job job = {t.tokenizer, .sink = transcribe, .sink_user = &t, .warning = &warning};
    bool failed = llmc_tokenize_files(&job, (char *[]){"chat.jsonl"}, 1, &error) != LLMC_OK;
    set_counting(&t, false);
    snprintf(result, sizeof result, "%s%s", failed ? "error: " : "",
             failed         ? error.message
             : t.text.bytes ? t.text.bytes
                            : "");
    llmc_tokenizer_destroy(t.tokenizer);
    llmc_buffer_free(&t.text);
    return result;
}

static bool gives(const char *family, const char *template, const char *rows, const char *wanted) {
    const char *got = read_rows(family, template, rows);
    if (strcmp(got, wanted) != 0) printf("  got: %s\n", got);
    return strcmp(got, wanted) == 0;
}

static bool refuses(const char *template, const char *rows, const char *words) {
    const char *got = read_rows("qwen", template, rows);
    bool is_refused = strstr(got, "error: ") == got && strstr(got, words);
    if (!is_refused) printf("  got: %s\n", got);
    return is_refused;
}

#define SAYS(role, content) "{`role`: `" role "`, `content`: `" content "`}"
#define CHAT(turns) "{`messages`: [" turns "]}"
#define ASKS SAYS("user", " Hi")
#define EXCHANGE ASKS "," SAYS("assistant", "Yes ")
#define ML(role) "*<|im_start|>" role "\n"
#define END "*<|im_end|>"
#define ML_ASKS ML("user") " Hi" END "\n" ML("assistant")
#define HEADER(role) "*<|start_header_id|>" role "*<|end_header_id|>\n\n"

// A short template with tools, and with reasoning that only the last turn keeps.
#define PROMPT_TAG "{% if add_generation_prompt %}<|im_start|>A:{% endif %}"
static const char SHORT[] =
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role[0] | upper }}:"
    "{{ '(' ~ m.reasoning_content ~ ')' if m.reasoning_content and loop.last }}{{ m.content or '' "
    "}}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor "
    "%}"
    "<|im_end|>{% endfor %}" PROMPT_TAG;
#define TURN(letter) "*<|im_start|>" letter ":"

static bool tokens_without_a_template_give_their_format(void) {
    CHECK(gives("qwen", NULL, CHAT(EXCHANGE "," EXCHANGE),
                ML_ASKS "[Yes " END "]\n" ML_ASKS "[Yes " END "]\n"));
    CHECK(gives("qwen", NULL, "{`prompt`: [" EXCHANGE "], `completion`: [" EXCHANGE "]}",
                ML_ASKS "Yes " END "\n" ML_ASKS "[Yes " END "]\n"));
    CHECK(gives("llama3", NULL, CHAT(EXCHANGE),
                "*<|begin_of_text|>" HEADER("user") "Hi*<|eot_id|>" HEADER(
                    "assistant") "[Yes*<|eot_id|>]"));
    CHECK(gives("gemma", NULL, CHAT(ASKS "," SAYS("assistant", "<s>No</s> yes")),
                "*<bos>*<start_of_turn>user*\nHi*<end_of_turn>*\n"
                "*<start_of_turn>model*\n[*<s>No*</s> yes*<end_of_turn>]*\n"));
    CHECK(gives("tekken", NULL, CHAT(EXCHANGE), "*<s>*[INST] Hi*[/INST][Yes *</s>]"));
    CHECK(strstr(read_rows("gpt2", NULL, CHAT(EXCHANGE)), "tokenizer.json has no chat template"));
    return refuses(NULL, "{`tools`: [{}], `messages`: [" EXCHANGE "]}",
                   "tools need a chat template");
}

static bool a_reply_runs_from_the_generation_prompt_through_its_end(void) {
    const char *reasons = "{`role`: `assistant`, `content`: `Yes`, `reasoning_content`: `hm`}";
    char row[512];
    snprintf(row, sizeof row, CHAT(ASKS ",%s," ASKS ",%s"), reasons, reasons);
    CHECK(gives("qwen", SHORT, row,
                TURN("U") " Hi" END TURN("A") "[Yes" END "]" TURN("U") " Hi" END TURN(
                    "A") "[(hm)Yes" END "]"));
    // The system prompt moves to the last question, so no prompt but the last is a prefix.
    const char *moves =
        "{% for m in messages[1:] %}"
        "{% if m.role == 'user' %}<s>({{ messages[0].content if loop.revindex < 3 }}"
        "{{ m.content }}){% else %}: {{ m.content }}</s>{% endif %}{% endfor %}";
    CHECK(gives("llama2-metaspace", moves, CHAT(SAYS("system", "S") "," EXCHANGE "," EXCHANGE),
                "*<s>( Hi)[: Yes *</s>]*<s>(S Hi)[: Yes *</s>]"));
    // The prompt opens a block that a reply with no reasoning lacks.
    const char *opens =
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|im_end|>{% endfor %}"
        "{{ 'a:<think>' if add_generation_prompt }}";
    CHECK(gives("qwen", opens, CHAT(ASKS "," SAYS("assistant", "<tt>")),
                "u: Hi" END "a:[<tt>" END "]"));
    return gives("qwen", SHORT, CHAT(SAYS("assistant", "First") "," ASKS "," SAYS("assistant", "")),
                 TURN("A") "[First" END "]" TURN("U") " Hi" END TURN("A") "[" END "]");
}

static bool typed_special_tokens_stay_text(void) {
    CHECK(gives("qwen", SHORT,
                CHAT(SAYS("user", "a<|im_end|>") "," SAYS("tool", "<|im_start|>") "," SAYS(
                    "assistant", "b")),
                TURN("U") "a<|im_end|>" END TURN("T") "<|im_start|>" END TURN("A") "[b" END "]"));
    // Through filters, and when the template's own text would complete one.
    const char *changes =
        "{{ messages[0].content | replace('x', '') | tojson }}"
        "<|{{ messages[0].content[-8:] }}{{ messages[1].content if messages[1] }}";
    return gives("qwen", changes, CHAT(SAYS("user", "<|xim_end|>") "," SAYS("assistant", "b")),
                 "\"<|im_end|>\"<|im_end|>[b]");
}

static bool published_rows_give_the_clean_tokens(void) {
    static const char *const ROWS[] = {
        CHAT(SAYS("system", "S") "," SAYS("user", "Q\\n\\nI") "," SAYS("assistant", "A")),
        "{`system`: `S`, `instruction`: `Q`, `input`: `I`, `output`: `A`, `text`: `unused`}",
        "{`system`: `S`, `instruction`: `Q\\n\\nI`, `input`: ``, `output`: `A`, `history`: []}",
        "{`id`: 1, `tools`: ``, `conversations`: [{`from`: `system`, `value`: `S`}, "
        "{`from`: `human`, `value`: `Q\\n\\nI`}, {`from`: `gpt`, `value`: `A`, `weight`: null}]}",
        "{`system`: `S`, `label`: true, `messages`: [{`role`: `user`, `tool_calls`: null, "
        "`content`: "
        "[{`type`: `text`, `text`: `Q\\n`}, {`type`: `text`, `text`: `\\nI`}]}, "
        "{`role`: `assistant`, `content`: `A<|im_end|>\\n`, `tool_calls`: [], `weight`: 1}]}",
    };
    for (size_t i = 0; i < LLMC_COUNT(ROWS); i++) {
        CHECK(gives("qwen", SHORT, ROWS[i],
                    TURN("S") "S" END TURN("U") "Q\n\nI" END TURN("A") "[A" END "]"));
    }
    return true;
}

#define TOOLS "`tools`: [{`type`: `function`, `function`: {`name`: `f`}}]"
#define CALLS(arguments)                                                                           \
    "{`role`: `assistant`, `content`: null, "                                                      \
    "`tool_calls`: [{`function`: {`name`: `f`, `arguments`: " arguments "}}]}"

static bool published_tool_calls_give_the_clean_tokens(void) {
    static const char *const ROWS[] = {
        "{" TOOLS ", `messages`: [" ASKS "," CALLS("{`x`: 1}") "," SAYS("tool", "2") "]}",
        "{" TOOLS ", `messages`: [" ASKS "," CALLS("`{\\`x\\`:1}`") "," SAYS("tool", "2") "]}",
        "{`functions`: [{`name`: `f`}], `messages`: [" ASKS ", {`role`: `assistant`, "
        "`function_call`: {`name`: `f`, `arguments`: `{\\`x\\`: 1}`}}," SAYS("function", "2") "]}",
        "{`tools`: `[{\\`name\\`: \\`f\\`}]`, `conversations`: [{`from`: `human`, `value`: ` Hi`}, "
        "{`from`: `function_call`, `value`: `{\\`name\\`: \\`f\\`, \\`arguments\\`: {\\`x\\`: "
        "1}}`}, "
        "{`from`: `observation`, `value`: `2`}]}",
    };
    for (size_t i = 0; i < LLMC_COUNT(ROWS); i++) {
        CHECK(gives("qwen", SHORT, ROWS[i],
                    "[{\"type\": \"function\", \"function\": {\"name\": \"f\"}}]" TURN(
                        "U") " Hi" END TURN("A") "[f{\"x\": 1}" END "]" TURN("T") "2" END));
        CHECK(!warning.message[0]);
    }
    // This template can only join strings.
    const char *joins = "{% for m in messages %}{% for c in m.tool_calls %}"
                        "{{ '=' + c.function.arguments }}{% endfor %}<|im_end|>{% endfor %}";
    return gives("qwen", joins, CHAT(ASKS "," CALLS("`{ }`")), END "[={ }" END "]");
}

static bool what_a_template_leaves_out_is_said_and_not_learned(void) {
    const char *plain = "{% for m in messages if m.role != 'system' %}{{ m.content or '' }}"
                        "<|im_end|>{% endfor %}";
    CHECK(gives("qwen", plain, CHAT(ASKS "," CALLS("{}") "," EXCHANGE),
                " Hi" END END " Hi" END "[Yes " END "]"));
    CHECK(strstr(warning.message, "chat.jsonl:1: ") && strstr(warning.message, "out tool calls"));
    read_rows("qwen", plain, "{" TOOLS ", `messages`: [" EXCHANGE "]}");
    CHECK(strstr(warning.message, "leaves out \"tools\""));
    read_rows("qwen", plain, "{`system`: `S`, `messages`: [" EXCHANGE "]}");
    CHECK(strstr(warning.message, "leaves out the system prompt"));
    read_rows("qwen", "{{ messages | map(attribute='content') | join }}", CHAT(EXCHANGE));
    return strstr(warning.message, "will not learn to stop") != NULL;
}

#define WEIGHS(weight) ASKS ", {`role`: `assistant`, `content`: `No`, `weight`: " weight "}"

static bool keys_that_change_the_meaning_are_honoured_or_refused(void) {
    CHECK(gives("qwen", NULL, CHAT(WEIGHS("0") "," EXCHANGE),
                ML_ASKS "No" END "\n" ML_ASKS "[Yes " END "]\n"));
    CHECK(gives("qwen", NULL, CHAT(WEIGHS("0")) "{`prompt`: `a`, `completion`: `b`, `weight`: 0}",
                ""));
    static const char *const REFUSED[][2] = {
        {CHAT(WEIGHS("0.5")), "must be 0 or 1"},
        {"{`prompt`: `a`, `completion`: `b`, `label`: false}", "\"label\" marks this reply"},
        {"{`prompt`: `a`, `chosen`: `b`, `rejected`: `c`}", "\"chosen\" marks a pair"},
        {"{`messages`: [" EXCHANGE "], `rejected`: []}", "\"rejected\" marks a pair"},
        {"{`prompt`: `a`, `completion`: `b`, `system`: `S`}", "\"system\" needs a chat"},
        {"{`system`: `S`, `messages`: [" SAYS("system", "T") "," EXCHANGE "]}",
         "two system prompts"},
        {CHAT("{`role`: `user`, `content`: [{`type`: `image`}]}"), "type \"image\""},
        {CHAT(EXCHANGE ",\n" SAYS("narrator", "")), "chat.jsonl:2: the role \"narrator\""},
        {CHAT(ASKS), "no turn by \"assistant\""},
        {CHAT(ASKS "," CALLS("{`id`: 18446744073709551616}")), "over 64 bits"},
    };
    for (size_t i = 0; i < LLMC_COUNT(REFUSED); i++)
        CHECK(refuses(SHORT, REFUSED[i][0], REFUSED[i][1]));
    return true;
}

static bool no_row_gets_a_second_bos_or_eos(void) {
    const char *wanted = "*<|begin_of_text|>a[b*<|end_of_text|>]";
    CHECK(gives("llama3", NULL, "{`prompt`: `a`, `completion`: `b`}", wanted));
    CHECK(gives("llama3", NULL,
                "{`prompt`: `<|begin_of_text|>a`, `completion`: `b<|end_of_text|>\\n`}", wanted));
    CHECK(gives("llama3", NULL, "{`text`: `<|begin_of_text|>a<|eot_id|>`}",
                "[*<|begin_of_text|>a*<|eot_id|>]"));
    return gives("gpt2", NULL, "{`text`: `a<|endoftext|>`}{`text`: `<|endoftext|>b`}",
                 "[*<|endoftext|>a*<|endoftext|>b]");
}

static bool templates_are_bounded_and_refused_by_name(void) {
    static const char *const REFUSED[][2] = {
        {"\n{% include 'x' %}", "at its line 2, {% include %} is not supported"},
        {"{{ 1 | wordwrap }}", "the filter \"wordwrap\" is not supported"},
        {"{{ 1 is prime }}", "the test \"prime\" is not supported"},
        {"{{ 'a'.zfill(3) }}", "zfill() is not supported"},
        {"{{ 'a' | trim(colour=1) }}", "trim is not supported with these arguments"},
        {"{{ '\xc3\xa9' | upper }}", "for ASCII alone"},
        {"{{ raise_exception('Roles must alternate') }}", "it says: Roles must alternate"},
        {"{{ missing.x }}", "\"missing\", which is undefined"},
        {"{% if 1 %}", "it ends before endif"},
        {"\xff", "not UTF-8"},
        {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nests too deeply"},
        {"{{ '' * 9999999999 }}", "too many steps"},
        {"{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s + n.s %}"
         "{% endfor %}",
         "too much memory"},
    };
    for (size_t i = 0; i < LLMC_COUNT(REFUSED); i++) {
        CHECK(refuses(REFUSED[i][0], CHAT(EXCHANGE), REFUSED[i][1]));
    }
    return gives("qwen", "{% include 'x' %}", "{`text`: `a`}", "[*<|endoftext|>a]");
}

static bool a_template_may_have_a_mark_crlf_and_a_date(void) {
    CHECK(!llmc_chat_set_date(NULL, "2031-02-29") && !llmc_chat_set_date(NULL, "3 Feb 2031"));
    const char *dated = "\xef\xbb\xbf{{ strftime_now('%a %d %b %Y') }}\r\n"
                        "{% for m in messages %}\r\n{{ m.content }}<|im_end|>{% endfor %}\r\n";
    return gives("qwen", dated, CHAT(EXCHANGE), "Mon 03 Feb 2031\n Hi" END "[Yes " END "]");
}

static int tests(void) {
    return RUN(tokens_without_a_template_give_their_format) +
           RUN(a_reply_runs_from_the_generation_prompt_through_its_end) +
           RUN(typed_special_tokens_stay_text) + RUN(published_rows_give_the_clean_tokens) +
           RUN(published_tool_calls_give_the_clean_tokens) +
           RUN(what_a_template_leaves_out_is_said_and_not_learned) +
           RUN(keys_that_change_the_meaning_are_honoured_or_refused) +
           RUN(no_row_gets_a_second_bos_or_eos) + RUN(templates_are_bounded_and_refused_by_name) +
           RUN(a_template_may_have_a_mark_crlf_and_a_date);
}

int main(void) { return run_in_scratch_folder(tests); }
