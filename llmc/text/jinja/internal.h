// What the files of the interpreter share: the syntax tree, operations on values, and builtins.
#ifndef LLMC_TEXT_JINJA_INTERNAL_H
#define LLMC_TEXT_JINJA_INTERNAL_H

#include "llmc/base/common.h"
#include "llmc/text/jinja/jinja.h"

// ---- Limits (machine.c). A step is one node, one item of a list, or 16 bytes of a string.

static inline void jinja_spend(jinja_machine *m, size_t steps) {
    m->steps_left -= (int64_t)steps;
    if (m->steps_left < 0) llmc_jinja_fail(m, "it takes too many steps");
}

static inline void jinja_spend_bytes(jinja_machine *m, size_t bytes) {
    jinja_spend(m, 1 + bytes / 16);
}

// Each function that can recurse starts with jinja_enter and ends with jinja_leave.
static inline void jinja_enter(jinja_machine *m) {
    jinja_spend(m, 1);
    if (++m->depth > JINJA_MAX_DEPTH) llmc_jinja_fail(m, "it nests too deeply");
}

static inline void jinja_leave(jinja_machine *m) { m->depth--; }

// ---- The syntax tree (parse.c)

typedef enum jinja_operator {
    JINJA_ADD,
    JINJA_SUBTRACT,
    JINJA_MULTIPLY,
    JINJA_DIVIDE,
    JINJA_FLOOR_DIVIDE,
    JINJA_MODULO,
    JINJA_CONCATENATE,
    JINJA_EQUAL,
    JINJA_NOT_EQUAL,
    JINJA_LESS,
    JINJA_LESS_OR_EQUAL,
    JINJA_GREATER,
    JINJA_GREATER_OR_EQUAL,
    JINJA_IN,
    JINJA_NOT_IN,
} jinja_operator;

// Each comment shows which fields hold what.
typedef enum jinja_node_kind {
    NODE_CONSTANT,    // value
    NODE_NAME,        // value
    NODE_LIST,        // [list]
    NODE_TUPLE,       // (list)
    NODE_DICT,        // {list}: keys and values alternate
    NODE_ATTRIBUTE,   // left.value
    NODE_INDEX,       // left[right]
    NODE_SLICE,       // left[list]: start, stop and step
    NODE_CALL,        // left(list)
    NODE_KEYWORD,     // value=left, among arguments and parameters
    NODE_SPREAD,      // **left, among arguments
    NODE_FILTER,      // left | value(list)
    NODE_TEST,        // left is value(list)
    NODE_NOT,         // not left
    NODE_NEGATE,      // -left
    NODE_AND,         // left and right
    NODE_OR,          // left or right
    NODE_BINARY,      // left op right
    NODE_CONDITIONAL, // left if condition else right
    NODE_CAPTURE,     // the text that body writes

    NODE_OUTPUT, // {{ left }}, and the text between tags
    NODE_IF,     // {% if condition %} body {% else %} otherwise
    NODE_FOR,    // {% for left in right if condition %} body {% else %} otherwise
    NODE_SET,    // {% set left = right %}
    NODE_MACRO,  // {% macro value(list) %} body
    NODE_BREAK,
    NODE_CONTINUE,
} jinja_node_kind;

struct jinja_node {
    jinja_node_kind kind;
    jinja_operator op;
    uint32_t line;
    jinja_value value;
    const struct jinja_builtin *builtin; // the filter, test or global of that name, or NULL
    jinja_node *left, *right, *condition;
    jinja_node *list, *body, *otherwise; // the first of a chain
    jinja_node *next;                    // in a chain
};

// ---- Values (value.c)

// For "%.*s".
#define JINJA_TEXT(string) (int)llmc_min((string).length, 400), (string).text

static inline jinja_value jinja_integer(int64_t integer) {
    return (jinja_value){.type = JINJA_INTEGER, .integer = integer};
}

static inline jinja_value jinja_float(double real) {
    return (jinja_value){.type = JINJA_FLOAT, .real = real};
}

static inline jinja_value jinja_undefined(jinja_value name) {
    return (jinja_value){.type = JINJA_UNDEFINED, .length = name.length, .text = name.text};
}

static inline bool jinja_is_integer(jinja_value v) {
    return v.type == JINJA_INTEGER || v.type == JINJA_BOOLEAN;
}

static inline bool jinja_is_number(jinja_value v) {
    return jinja_is_integer(v) || v.type == JINJA_FLOAT;
}

static inline double jinja_real(jinja_value number) {
    return number.type == JINJA_FLOAT ? number.real : (double)number.integer;
}

static inline bool jinja_is_list(jinja_value v) {
    return v.type == JINJA_LIST || v.type == JINJA_TUPLE;
}

static inline bool jinja_same_text(jinja_value a, jinja_value b) {
    return a.length == b.length && memcmp(a.text, b.text, a.length) == 0;
}

// Bytes [from, to) of a string, with their sources.
static inline jinja_value jinja_substring(jinja_value string, size_t from, size_t to) {
    string.text += from;
    if (string.sources) string.sources += from;
    string.length = (uint32_t)(to - from);
    return string;
}

// Fails with "cannot ACTION a list", or with the name of an undefined value.
_Noreturn void llmc_jinja_refuse(jinja_machine *m, const char *action, jinja_value value);
bool llmc_jinja_is_true(jinja_value value);
// Below, at or above 0, as strcmp's.
int llmc_jinja_order(jinja_machine *m, jinja_value a, jinja_value b);
jinja_value llmc_jinja_binary(jinja_machine *m, jinja_operator op, jinja_value a, jinja_value b);
// A dict's value, or NULL.
jinja_value *llmc_jinja_find(jinja_machine *m, jinja_value dict, jinja_value key);
// The first place of `part` at or after byte `from`, or -1.
int64_t llmc_jinja_search(jinja_machine *m, jinja_value string, jinja_value part, size_t from);
// What a for loop visits: a list's items, a dict's keys, a string's characters.
jinja_value llmc_jinja_items(jinja_machine *m, jinja_value value);
jinja_value llmc_jinja_attribute(jinja_machine *m, jinja_value object, jinja_value name);
jinja_value llmc_jinja_index(jinja_machine *m, jinja_value object, jinja_value key);
// `bounds` are the start, the stop and the step; each may be none.
jinja_value llmc_jinja_slice(jinja_machine *m, jinja_value object, const jinja_value bounds[3]);

typedef struct jinja_loop {
    jinja_value items;
    int64_t index;
} jinja_loop;

// ---- Values as text (write.c)

void llmc_jinja_reserve(jinja_machine *m, jinja_writer *out, size_t bytes);
jinja_value llmc_jinja_to_string(jinja_machine *m, jinja_value value);
// With HTML's five special characters as entities, unless it is markup already.
jinja_value llmc_jinja_escape(jinja_machine *m, jinja_value string);

// The arguments of Python's json.dumps.
typedef struct jinja_json_style {
    bool ensure_ascii, sort_keys;
    int64_t indent; // -1: all on one line
    jinja_value comma, colon;
} jinja_json_style;

jinja_value llmc_jinja_to_json(jinja_machine *m, jinja_value value, const jinja_json_style *style);

// ---- Builtins (builtins.c)

enum { JINJA_MAX_ARGUMENTS = 12 };

typedef struct jinja_call {
    jinja_value self;                    // what is filtered or tested, or a method's object
    jinja_value at[JINJA_MAX_ARGUMENTS]; // by position
    int count;
    jinja_value named; // a dict
    int variant;       // the builtin's
} jinja_call;

typedef enum jinja_builtin_kind {
    JINJA_FILTER,
    JINJA_TEST,
    JINJA_GLOBAL,
    JINJA_STRING_METHOD,
    JINJA_DICT_METHOD,
} jinja_builtin_kind;

typedef struct jinja_builtin jinja_builtin;

// NULL if there is none.
const jinja_builtin *llmc_jinja_builtin(jinja_builtin_kind kind, jinja_value name);
jinja_value llmc_jinja_call(jinja_machine *m, const jinja_builtin *builtin, jinja_call *call);
// The items in the order of `keys`, a list of the same length. Equal ones keep their order.
jinja_value llmc_jinja_sort(jinja_machine *m, jinja_value items, jinja_value keys, bool reverse);

#endif
