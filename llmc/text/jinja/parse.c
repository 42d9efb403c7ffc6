// A template's text to its syntax tree, by recursive descent straight over the characters.
#include <errno.h>
#include <stdlib.h>

#include "llmc/text/jinja/internal.h"
#include "llmc/text/unicode.h"

typedef struct parser {
    jinja_machine *m;
    const char *start, *at, *end; // a NUL follows the text
    const char *counted;          // m->line is the line of this byte
    int loops;                    // how many a `break` here could leave
} parser;

static jinja_node *expression(parser *p);

static void count_lines(parser *p) {
    for (; p->counted < p->at; p->counted++) p->m->line += *p->counted == '\n';
}

static _Noreturn void expected(parser *p, const char *what) {
    count_lines(p);
    if (p->at == p->end) llmc_jinja_fail(p->m, "it ends before %s", what);
    int shown = (int)llmc_min((int64_t)strcspn(p->at, "\n"), 20);
    llmc_jinja_fail(p->m, "expected %s, but found \"%.*s\"", what, shown, p->at);
}

static jinja_node *new_node(parser *p, jinja_node_kind kind, jinja_node *left) {
    count_lines(p);
    jinja_node *node = llmc_jinja_allocate(p->m, 1, sizeof *node);
    *node = (jinja_node){.kind = kind, .line = p->m->line, .left = left};
    return node;
}

static jinja_node *constant(parser *p, jinja_value value) {
    jinja_node *node = new_node(p, NODE_CONSTANT, NULL);
    node->value = value;
    return node;
}

// Puts the node at the end of a chain, and gives the new end.
static jinja_node **chain(jinja_node **end, jinja_node *node) {
    *end = node;
    return &node->next;
}

// ---- Tokens. Inside a tag, `at` always rests on the start of one.

static bool is_digit(char c) { return c >= '0' && c <= '9'; }
static bool starts_name(char c) { return c == '_' || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z'); }
static bool is_in_name(char c) { return starts_name(c) || is_digit(c); }

static void advance(parser *p, size_t bytes) { p->at = llmc_skip_space(p->at + bytes, p->end); }

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool sees_tag_end(const parser *p) {
    const char *at = p->at + (*p->at == '-' || *p->at == '+');
    return starts_with(at, "%}") || starts_with(at, "}}");
}

// Whether the next token is this word or symbol. The - and % of a tag's end are no operators.
static bool sees(const parser *p, const char *token) {
    if (!starts_with(p->at, token)) return false;
    if (starts_name(*token)) return !is_in_name(p->at[strlen(token)]);
    return *token == '}' || !sees_tag_end(p);
}

static bool take(parser *p, const char *token) {
    if (!sees(p, token)) return false;
    advance(p, strlen(token));
    return true;
}

static void expect(parser *p, const char *token) {
    if (!take(p, token)) expected(p, token);
}

static jinja_node *named_node(parser *p, jinja_node_kind kind, jinja_node *left) {
    if (!starts_name(*p->at)) expected(p, "a name");
    size_t length = 1;
    while (is_in_name(p->at[length])) length++;
    jinja_node *node = new_node(p, kind, left);
    node->value = jinja_bytes(p->at, length);
    advance(p, length);
    return node;
}

// ---- Literals

static uint32_t read_code(parser *p, int base, size_t fewest, size_t most) {
    size_t count = strspn(p->at, base == 8 ? "01234567" : "0123456789abcdefABCDEF");
    char digits[9] = {0};
    memcpy(digits, p->at, count < most ? count : most);
    unsigned long code = strtoul(digits, NULL, base);
    if (count < fewest || code > 0x10ffff || (code >= 0xd800 && code < 0xe000)) {
        expected(p, "a character's code");
    }
    p->at += strlen(digits);
    return (uint32_t)code;
}

// Reads what follows a backslash, as Python does, and gives the bytes that it leaves in `to`.
static size_t read_escape(parser *p, char to[4]) {
    static const char LETTERS[] = "\\'\"abfnrtv", MEANINGS[] = "\\'\"\a\b\f\n\r\t\v";
    char letter = *p->at;
    if (letter >= '0' && letter <= '7') return llmc_utf8_write(to, read_code(p, 8, 1, 3));
    if (letter == '\0' || letter == 'N' || (uint8_t)letter >= 0x80) expected(p, "an escape");
    p->at++;
    size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (digits > 0) return llmc_utf8_write(to, read_code(p, 16, digits, digits));
    if (letter == '\n') return 0;
    const char *known = strchr(LETTERS, letter);
    to[0] = known ? MEANINGS[known - LETTERS] : '\\';
    to[1] = letter;
    return known ? 1 : 2;
}

// Strings next to each other are one.
static jinja_node *string_literal(parser *p) {
    jinja_writer out = {0};
    while (*p->at == '\'' || *p->at == '"') {
        const char stops[] = {*p->at++, '\\', '\0'};
        for (;;) {
            size_t plain = strcspn(p->at, stops);
            llmc_jinja_write(p->m, &out, jinja_bytes(p->at, plain));
            p->at += plain;
            if (*p->at != '\\') break;
            p->at++;
            char escaped[4];
            size_t length = read_escape(p, escaped);
            llmc_jinja_write(p->m, &out, jinja_bytes(escaped, length));
        }
        if (*p->at != stops[0]) expected(p, "the string's end");
        advance(p, 1);
    }
    return constant(p, jinja_bytes(llmc_jinja_written(&out).text, out.length));
}

static jinja_node *number_literal(parser *p, bool may_be_float) {
    char *end;
    errno = 0;
    jinja_value number = jinja_integer(strtoll(p->at, &end, 10));
    if (may_be_float && ((*end == '.' && is_digit(end[1])) || (*end | 0x20) == 'e')) {
        number = jinja_float(strtod(p->at, &end));
    }
    if (errno != 0 || is_in_name(*end)) expected(p, "a decimal number of 64 bits");
    advance(p, (size_t)(end - p->at));
    return constant(p, number);
}

// After an item of a list: whether another follows. A comma may come last.
static bool has_more(parser *p, const char *closing) {
    if (take(p, ",")) return !take(p, closing);
    expect(p, closing);
    return false;
}

static jinja_node *collection(parser *p, jinja_node_kind kind, const char *closing) {
    jinja_node *node = new_node(p, kind, NULL), **end = &node->list;
    for (bool more = !take(p, closing); more; more = has_more(p, closing)) {
        end = chain(end, expression(p));
        if (kind != NODE_DICT) continue;
        expect(p, ":");
        end = chain(end, expression(p));
    }
    return node;
}

// One item, or a tuple of several with no brackets of its own.
static jinja_node *item_or_tuple(parser *p, jinja_node *(*item)(parser *)) {
    jinja_node *first = item(p);
    if (!sees(p, ",")) return first;
    jinja_node *tuple = new_node(p, NODE_TUPLE, NULL), **end = chain(&tuple->list, first);
    while (take(p, ",") && !sees(p, ")") && !sees_tag_end(p)) end = chain(end, item(p));
    return tuple;
}

// ---- Expressions, from the tightest binding to the loosest

static jinja_node *primary(parser *p) {
    if (*p->at == '\'' || *p->at == '"') return string_literal(p);
    if (is_digit(*p->at)) return number_literal(p, true);
    if (take(p, "true") || take(p, "True")) return constant(p, jinja_boolean(true));
    if (take(p, "false") || take(p, "False")) return constant(p, jinja_boolean(false));
    if (take(p, "none") || take(p, "None")) return constant(p, jinja_none());
    if (take(p, "[")) return collection(p, NODE_LIST, "]");
    if (take(p, "{")) return collection(p, NODE_DICT, "}");
    if (take(p, "(")) {
        jinja_node *inner =
            sees(p, ")") ? new_node(p, NODE_TUPLE, NULL) : item_or_tuple(p, expression);
        expect(p, ")");
        return inner;
    }
    if (!starts_name(*p->at)) expected(p, "a value");
    jinja_node *name = named_node(p, NODE_NAME, NULL);
    name->builtin = llmc_jinja_builtin(JINJA_GLOBAL, name->value);
    return name;
}

// What follows the opening bracket of a call, or of a macro's parameters.
static jinja_node *arguments(parser *p) {
    jinja_node *first = NULL, **end = &first;
    for (bool more = !take(p, ")"); more; more = has_more(p, ")")) {
        bool spreads = take(p, "**");
        jinja_node *argument = expression(p);
        if (spreads) argument = new_node(p, NODE_SPREAD, argument);
        if (argument->kind == NODE_NAME && take(p, "=")) {
            argument->kind = NODE_KEYWORD;
            argument->left = expression(p);
        }
        end = chain(end, argument);
    }
    return first;
}

static jinja_node *slice_bound(parser *p) {
    return sees(p, ":") || sees(p, "]") ? constant(p, jinja_none()) : expression(p);
}

static jinja_node *subscript(parser *p, jinja_node *object) {
    jinja_node *node = new_node(p, NODE_INDEX, object), *first = slice_bound(p);
    if (take(p, ":")) {
        node->kind = NODE_SLICE;
        jinja_node **end = chain(chain(&node->list, first), slice_bound(p));
        chain(end, take(p, ":") ? slice_bound(p) : constant(p, jinja_none()));
    } else {
        node->right = first;
    }
    expect(p, "]");
    return node;
}

static jinja_node *postfix(parser *p, jinja_node *node) {
    for (;;) {
        if (take(p, "[")) {
            node = subscript(p, node);
        } else if (take(p, "(")) {
            node = new_node(p, NODE_CALL, node);
            node->list = arguments(p);
        } else if (!take(p, ".")) {
            return node;
        } else if (is_digit(*p->at)) {
            node = new_node(p, NODE_INDEX, node);
            node->right = number_literal(p, false);
        } else {
            node = named_node(p, NODE_ATTRIBUTE, node);
        }
    }
}

// An unknown filter or test is an error only once it runs, as inside Jinja's `if`.
static jinja_node *filter(parser *p, jinja_node *input) {
    jinja_node *node = named_node(p, NODE_FILTER, input);
    node->builtin = llmc_jinja_builtin(JINJA_FILTER, node->value);
    if (take(p, "(")) node->list = arguments(p);
    return node;
}

// As in `x is sameas false`, a test's one argument needs no brackets.
static bool sees_bare_argument(const parser *p) {
    if (sees(p, "else") || sees(p, "or") || sees(p, "and") || sees(p, "if")) return false;
    return is_in_name(*p->at) || sees(p, "'") || sees(p, "\"") || sees(p, "[") || sees(p, "{");
}

static jinja_node *test(parser *p, jinja_node *input) {
    bool negated = take(p, "not");
    jinja_node *node = named_node(p, NODE_TEST, input);
    node->builtin = llmc_jinja_builtin(JINJA_TEST, node->value);
    if (take(p, "(")) {
        node->list = arguments(p);
    } else if (sees_bare_argument(p)) {
        node->list = postfix(p, primary(p));
    }
    return negated ? new_node(p, NODE_NOT, node) : node;
}

static jinja_node *filtered(parser *p) {
    bool negated = take(p, "-");
    jinja_node *node = postfix(p, primary(p));
    if (negated) node = new_node(p, NODE_NEGATE, node);
    for (;;) {
        if (take(p, "|")) {
            node = filter(p, node);
        } else if (take(p, "is")) {
            node = test(p, node);
        } else {
            return node;
        }
    }
}

typedef enum precedence { COMPARISON, SUM, CONCATENATION, PRODUCT, OPERAND } precedence;

static const struct binary_operator {
    const char *token; // a longer one comes before its prefix
    jinja_operator op;
    precedence level;
} OPERATORS[] = {
    {"==", JINJA_EQUAL, COMPARISON},
    {"!=", JINJA_NOT_EQUAL, COMPARISON},
    {"<=", JINJA_LESS_OR_EQUAL, COMPARISON},
    {">=", JINJA_GREATER_OR_EQUAL, COMPARISON},
    {"<", JINJA_LESS, COMPARISON},
    {">", JINJA_GREATER, COMPARISON},
    {"in", JINJA_IN, COMPARISON},
    {"not", JINJA_NOT_IN, COMPARISON},
    {"+", JINJA_ADD, SUM},
    {"-", JINJA_SUBTRACT, SUM},
    {"~", JINJA_CONCATENATE, CONCATENATION},
    {"*", JINJA_MULTIPLY, PRODUCT},
    {"//", JINJA_FLOOR_DIVIDE, PRODUCT},
    {"/", JINJA_DIVIDE, PRODUCT},
    {"%", JINJA_MODULO, PRODUCT},
};

static const struct binary_operator *take_operator(parser *p, precedence level) {
    for (size_t i = 0; i < LLMC_COUNT(OPERATORS); i++) {
        if (OPERATORS[i].level != level || !take(p, OPERATORS[i].token)) continue;
        if (OPERATORS[i].op == JINJA_NOT_IN) expect(p, "in");
        return &OPERATORS[i];
    }
    return NULL;
}

static jinja_node *binary(parser *p, precedence level) {
    if (level == OPERAND) return filtered(p);
    jinja_node *node = binary(p, level + 1), *compared = NULL;
    for (const struct binary_operator *found; (found = take_operator(p, level)) != NULL;) {
        jinja_node *pair = new_node(p, NODE_BINARY, compared ? compared : node);
        pair->op = found->op;
        pair->right = binary(p, level + 1);
        if (compared) { // a < b < c means a < b and b < c
            node = new_node(p, NODE_AND, node);
            node->right = pair;
        } else {
            node = pair;
        }
        if (level == COMPARISON) compared = pair->right;
    }
    return node;
}

static jinja_node *negation(parser *p) {
    jinja_enter(p->m); // all nested expressions pass through here
    jinja_node *node = take(p, "not") ? new_node(p, NODE_NOT, negation(p)) : binary(p, COMPARISON);
    jinja_leave(p->m);
    return node;
}

static jinja_node *conjunction(parser *p) {
    jinja_node *node = negation(p);
    while (take(p, "and")) {
        node = new_node(p, NODE_AND, node);
        node->right = negation(p);
    }
    return node;
}

static jinja_node *disjunction(parser *p) {
    jinja_node *node = conjunction(p);
    while (take(p, "or")) {
        node = new_node(p, NODE_OR, node);
        node->right = conjunction(p);
    }
    return node;
}

static jinja_node *expression(parser *p) {
    jinja_enter(p->m);
    jinja_node *node = disjunction(p);
    while (take(p, "if")) {
        node = new_node(p, NODE_CONDITIONAL, node);
        node->condition = disjunction(p);
        node->right = take(p, "else") ? expression(p) : constant(p, (jinja_value){0});
    }
    jinja_leave(p->m);
    return node;
}

// ---- The text between tags

// "-" drops all the white space after a tag. trim_blocks drops one line break after a statement or
// a comment, unless it ends with "+".
static void skip_after_tag(parser *p, char sign, bool is_output) {
    if (sign == '-') advance(p, 0);
    if (sign != '-' && sign != '+' && !is_output && *p->at == '\n') p->at++;
}

static void close_tag(parser *p, const char *closing) {
    char sign = *p->at;
    bool has_sign = sign == '-' || sign == '+';
    if (!starts_with(p->at + has_sign, closing)) expected(p, closing);
    p->at += has_sign + 2;
    skip_after_tag(p, sign, *closing == '}');
}

// Moves to the next tag or the end, and gives the text on the way. "-" drops all the white space
// before a tag. lstrip_blocks drops the indent of a statement or a comment, unless it has "+".
static jinja_value text_before_tag(parser *p) {
    const char *text = p->at, *tag = text;
    while (tag < p->end && !(tag[0] == '{' && (tag[1] == '{' || tag[1] == '%' || tag[1] == '#'))) {
        tag++;
    }
    p->at = tag;
    const char *end = tag;
    if (tag < p->end && tag[2] != '+') {
        const char *spaces = llmc_skip_space_backward(text, tag), *line = tag;
        while (line > spaces && line[-1] != '\n') line--;
        if (tag[1] != '{' && (line == p->start || line[-1] == '\n')) end = line;
        if (tag[2] == '-') end = spaces;
    }
    return jinja_bytes(text, (size_t)(end - text));
}

static void skip_comment(parser *p) {
    const char *closing = strstr(p->at, "#}");
    if (!closing) expected(p, "the comment's end");
    char sign = closing > p->at ? closing[-1] : '#';
    p->at = closing + 2;
    skip_after_tag(p, sign, false);
}

// ---- Statements

static jinja_node *statement(parser *p);

// Goes to the end of the text, or to the first word of the tag that ends this block.
static jinja_node *statements(parser *p) {
    jinja_node *first = NULL, **end = &first;
    jinja_enter(p->m);
    for (;;) {
        jinja_value text = text_before_tag(p);
        if (text.length > 0) end = chain(end, new_node(p, NODE_OUTPUT, constant(p, text)));
        if (p->at == p->end) break;
        char kind = p->at[1];
        advance(p, 2 + (p->at[2] == '-' || p->at[2] == '+'));
        if (kind == '#') {
            skip_comment(p);
        } else if (kind == '{') {
            end = chain(end, new_node(p, NODE_OUTPUT, item_or_tuple(p, expression)));
            close_tag(p, "}}");
        } else if (starts_with(p->at, "end") || sees(p, "else") || sees(p, "elif")) {
            break;
        } else {
            end = chain(end, statement(p));
            close_tag(p, "%}");
        }
    }
    jinja_leave(p->m);
    return first;
}

// Ends the tag that opens a block, and reads the block.
static jinja_node *block(parser *p) {
    take(p, ":");
    close_tag(p, "%}");
    return statements(p);
}

// A block whose text becomes a value. No `break` leaves it.
static jinja_node *capture(parser *p, const char *closing) {
    jinja_node *node = new_node(p, NODE_CAPTURE, NULL);
    int loops = p->loops;
    p->loops = 0;
    node->body = block(p);
    p->loops = loops;
    expect(p, closing);
    return node;
}

static jinja_node *if_statement(parser *p) {
    jinja_node *first = NULL, **next = &first;
    do {
        jinja_node *branch = *next = new_node(p, NODE_IF, NULL);
        branch->condition = expression(p);
        branch->body = block(p);
        next = &branch->otherwise;
    } while (take(p, "elif"));
    if (take(p, "else")) *next = block(p);
    expect(p, "endif");
    return first;
}

// A name, a namespace's attribute, or a tuple in brackets.
static jinja_node *target(parser *p) {
    if (sees(p, "(")) return primary(p);
    jinja_node *name = named_node(p, NODE_NAME, NULL);
    return take(p, ".") ? named_node(p, NODE_ATTRIBUTE, name) : name;
}

static jinja_node *for_statement(parser *p) {
    jinja_node *node = new_node(p, NODE_FOR, item_or_tuple(p, target));
    expect(p, "in");
    node->right = item_or_tuple(p, disjunction);
    if (take(p, "if")) node->condition = expression(p);
    p->loops++;
    node->body = block(p);
    p->loops--;
    if (take(p, "else")) node->otherwise = block(p);
    expect(p, "endfor");
    return node;
}

static jinja_node *set_statement(parser *p) {
    jinja_node *node = new_node(p, NODE_SET, item_or_tuple(p, target));
    node->right = take(p, "=") ? item_or_tuple(p, expression) : capture(p, "endset");
    return node;
}

static jinja_node *macro_statement(parser *p) {
    jinja_node *node = named_node(p, NODE_MACRO, NULL);
    expect(p, "(");
    node->list = arguments(p);
    for (const jinja_node *e = node->list; e; e = e->next) {
        if (e->kind != NODE_NAME && e->kind != NODE_KEYWORD) expected(p, "parameters' names");
    }
    node->body = capture(p, "endmacro")->body;
    return node;
}

static jinja_node *statement(parser *p) {
    if (take(p, "if")) return if_statement(p);
    if (take(p, "for")) return for_statement(p);
    if (take(p, "set")) return set_statement(p);
    if (take(p, "macro")) return macro_statement(p);
    // transformers' mark for the assistant's text, which changes no text.
    if (take(p, "generation")) return new_node(p, NODE_OUTPUT, capture(p, "endgeneration"));
    if (p->loops > 0 && take(p, "break")) return new_node(p, NODE_BREAK, NULL);
    if (p->loops > 0 && take(p, "continue")) return new_node(p, NODE_CONTINUE, NULL);
    jinja_value name = named_node(p, NODE_NAME, NULL)->value;
    llmc_jinja_fail(p->m, "{%% %.*s %%} is not supported", JINJA_TEXT(name));
}

const jinja_node *llmc_jinja_parse(jinja_machine *m, const char *text, size_t length) {
    // As in Jinja, every line ends with \n, but for the last.
    char *copy = llmc_jinja_allocate(m, length + 1, 1), *end = copy;
    for (size_t i = 0; i < length; i++) {
        if (text[i] == '\n' && i > 0 && text[i - 1] == '\r') continue;
        *end++ = text[i] == '\r' ? '\n' : text[i];
    }
    if (end > copy && end[-1] == '\n') end--;
    *end = '\0';

    parser p = {.m = m, .start = copy, .at = copy, .end = end, .counted = copy};
    m->line = 1;
    jinja_node *root = new_node(&p, NODE_CAPTURE, NULL);
    root->body = statements(&p);
    if (p.at < p.end) expected(&p, "no block's end");
    m->line = 0;
    return root;
}
