// An interpreter for the Jinja of chat templates, set up as transformers sets it up: a sandbox with
// trim_blocks, lstrip_blocks and loop controls. Values behave as Python's do. What it does not know
// is an error that gives the name, never other text.
//
// Each byte of a string remembers its source, a small number that the caller gives to its own
// strings, through every slice, join and filter. So the caller can tell who wrote each byte of the
// output: the template, which is source 0, or one of the messages.
#ifndef LLMC_TEXT_JINJA_JINJA_H
#define LLMC_TEXT_JINJA_JINJA_H

#include <setjmp.h>
#include <string.h>
#include <time.h>

#include "llmc/base/error.h"
#include "llmc/io/json.h"

typedef uint16_t jinja_source;

typedef enum jinja_type {
    JINJA_UNDEFINED = 0,
    JINJA_NONE,
    JINJA_BOOLEAN,
    JINJA_INTEGER,
    JINJA_FLOAT,
    JINJA_STRING,
    JINJA_LIST,
    JINJA_TUPLE,
    JINJA_ITERATOR, // what Python makes lazily, such as select's result: always true, and no length
    JINJA_DICT,
    JINJA_NAMESPACE,
    JINJA_LOOP,
    JINJA_MACRO,
    JINJA_FUNCTION, // a global, or a method with its object
} jinja_type;

// Values are passed by copy. Only a namespace changes once it has been made.
typedef struct jinja_value {
    uint8_t type;        // a jinja_type
    bool is_markup;      // a string that went through |safe
    jinja_source source; // of all of a string's bytes, unless it has `sources`
    uint32_t length;     // a string's bytes, a list's items, a dict's pairs
    union {
        int64_t integer; // a boolean's too
        double real;
        const char *text;          // UTF-8, with no NUL after it; of an undefined value, its name
        struct jinja_value *items; // a dict's keys and values alternate; a namespace's one dict
        const struct jinja_loop *loop;
        const struct jinja_node *macro;
        const struct jinja_builtin *builtin;
    };
    union {
        const jinja_source *sources;    // [length], optional
        struct jinja_scope *closure;    // where a macro was defined
        const struct jinja_value *self; // a method's object
    };
} jinja_value;

// ---- The machine: it owns all memory, enforces the limits, and is where a failure unwinds to

enum { JINJA_MAX_DEPTH = 400 }; // of syntax, calls and values together

// Set the first three fields and zero the rest.
typedef struct jinja_machine {
    int64_t steps_left, bytes_left;
    const struct tm *now; // for strftime_now

    struct jinja_block *blocks; // the newest first
    char *unused, *block_end;   // in the newest
    int depth;
    uint32_t line; // of the template, for messages; 0 outside it
    jmp_buf *on_failure;
    llmc_error *error;
} jinja_machine;

// Every call that takes a machine must be inside `work`. False if one of them failed.
bool llmc_jinja_try(jinja_machine *m, void (*work)(jinja_machine *m, void *user), void *user,
                    llmc_error *error);
_Noreturn void llmc_jinja_fail(jinja_machine *m, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
// Unset memory that lasts until the machine is freed or rewound.
void *llmc_jinja_allocate(jinja_machine *m, size_t count, size_t size);
// Gives back the memory and the steps that were used since `earlier` was copied from `m`.
void llmc_jinja_rewind(jinja_machine *m, const jinja_machine *earlier);
void llmc_jinja_free(jinja_machine *m);

// ---- Values

static inline jinja_value jinja_none(void) { return (jinja_value){.type = JINJA_NONE}; }

static inline jinja_value jinja_boolean(bool truth) {
    return (jinja_value){.type = JINJA_BOOLEAN, .integer = truth};
}

// Neither copies the text.
static inline jinja_value jinja_bytes(const char *text, size_t length) {
    return (jinja_value){.type = JINJA_STRING, .length = (uint32_t)length, .text = text};
}

static inline jinja_value jinja_string(const char *text) { return jinja_bytes(text, strlen(text)); }

static inline jinja_source jinja_source_at(jinja_value string, size_t at) {
    return string.sources ? string.sources[at] : string.source;
}

// Lists and dicts start empty, as (jinja_value){.type = JINJA_LIST}, and grow by these two alone.
void llmc_jinja_append(jinja_machine *m, jinja_value *list, jinja_value item);
void llmc_jinja_set(jinja_machine *m, jinja_value *dict, jinja_value key, jinja_value value);
// The strings and keys get `source`, and still point into the JSON.
jinja_value llmc_jinja_from_json(jinja_machine *m, const llmc_json *json, jinja_source source);

// A string that grows. Start from zeros.
typedef struct jinja_writer {
    char *text;
    jinja_source *sources;
    size_t length, capacity;
} jinja_writer;

// Appends what Python's str() gives.
void llmc_jinja_write(jinja_machine *m, jinja_writer *out, jinja_value value);
jinja_value llmc_jinja_written(const jinja_writer *out);

// ---- Templates

typedef struct jinja_node jinja_node;

// The tree lives in the machine's memory. It never changes, so other machines may render it.
const jinja_node *llmc_jinja_parse(jinja_machine *m, const char *text, size_t length);
// `variables` is a dict. The result is a string.
jinja_value llmc_jinja_render(jinja_machine *m, const jinja_node *template, jinja_value variables);

#endif
