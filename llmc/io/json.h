// JSON in UTF-8: a parser, and the pieces of a writer. Beyond RFC 8259, the parser takes NaN,
// Infinity and -Infinity, which Python writes.
#ifndef LLMC_IO_JSON_H
#define LLMC_IO_JSON_H

#include "llmc/base/buffer.h"
#include "llmc/base/utf8.h"

#define LLMC_JSON_MAX_BYTES ((size_t)256 << 20)
#define LLMC_JSON_MAX_VALUES (1 << 22)
#define LLMC_JSON_MAX_DEPTH 128

typedef enum llmc_json_type {
    LLMC_JSON_NULL = 0,
    LLMC_JSON_BOOL,
    LLMC_JSON_NUMBER,
    LLMC_JSON_STRING,
    LLMC_JSON_ARRAY,
    LLMC_JSON_OBJECT,
} llmc_json_type;

// Strings and keys are unescaped, valid UTF-8, and end in an uncounted NUL; they may hold others.
typedef struct llmc_json {
    uint8_t type;         // an llmc_json_type
    bool is_integer;      // a number with no fraction or exponent that fits `integer`
    bool is_huge_integer; // one that does not fit, and is rounded to `real`
    bool is_last;         // in its array or object
    uint32_t line;        // where it starts, from 0 for the text's first line
    uint32_t length;      // a string's bytes; an array's or an object's members
    uint32_t key_length;
    const char *key; // of an object's member; otherwise NULL
    union {
        bool boolean;
        int64_t integer;
        double real; // any other number
        const char *string;
        size_t descendants; // of an array or an object; they follow it in memory
    };
} llmc_json;

// Zero it before its first use. Parsing again reuses its memory, and ends the earlier values.
typedef struct llmc_json_document {
    const llmc_json *root;
    llmc_json *values;
    char *strings;
    size_t value_capacity, string_capacity;
} llmc_json_document;

// `text` needs no NUL, and is not used after the call. Errors read "NAME:LINE: cause", where the
// text starts on `first_line`. Free the document after a failure too.
llmc_status llmc_json_parse(llmc_json_document *document, const char *text, size_t size,
                            const char *name, int64_t first_line, llmc_error *error);
// The same for a whole file's bytes, which may start with a UTF-8 byte-order mark.
llmc_status llmc_json_parse_file(llmc_json_document *document, const char *text, size_t size,
                                 const char *path, llmc_error *error);
// Reads and parses a file of at most `limit` bytes.
llmc_status llmc_json_load(llmc_json_document *document, const char *path, size_t limit,
                           llmc_error *error);
void llmc_json_free(llmc_json_document *document);

// All that follow accept NULL, and values of another type, so that calls can be chained.

static inline bool llmc_json_is(const llmc_json *value, llmc_json_type type) {
    return value && value->type == type;
}

static inline bool llmc_json_is_container(const llmc_json *value) {
    return value && value->type >= LLMC_JSON_ARRAY;
}

// for (const llmc_json *item = llmc_json_first(list); item; item = llmc_json_next(item))
static inline const llmc_json *llmc_json_first(const llmc_json *container) {
    if (!container || container->type < LLMC_JSON_ARRAY) return NULL;
    return container->length ? container + 1 : NULL;
}

static inline const llmc_json *llmc_json_next(const llmc_json *member) {
    if (!member || member->is_last) return NULL;
    return member + 1 + (llmc_json_is_container(member) ? member->descendants : 0);
}

// A linear search, in which the last of equal keys wins. NULL if the key is absent or holds null.
const llmc_json *llmc_json_get(const llmc_json *object, const char *key);
// The same, but a null is returned as a value.
const llmc_json *llmc_json_find(const llmc_json *object, const char *key);
bool llmc_json_equals(const llmc_json *value, const char *string);

// Each gives `fallback` for anything but its own type. An integer is a number too, but only
// a finite number counts as one.
bool llmc_json_bool(const llmc_json *value, bool fallback);
int64_t llmc_json_integer(const llmc_json *value, int64_t fallback);
double llmc_json_number(const llmc_json *value, double fallback);
const char *llmc_json_string(const llmc_json *value, const char *fallback);

// With its quotes. Bytes that are not UTF-8 become U+FFFD.
void llmc_json_write_string(llmc_buffer *out, const char *string, size_t size);
// Digits enough to read back the same double, in any locale; null if it is not finite.
void llmc_json_write_number(llmc_buffer *out, double number);
// A parsed value of any type, on one line.
void llmc_json_write_value(llmc_buffer *out, const llmc_json *value);
// Ends an object whose member `key` was written anew: adds the other members, and the brace.
void llmc_json_write_other_members(llmc_buffer *out, const llmc_json *object, const char *key);
// Digits with a point or an exponent, or NaN or Infinity, so that Python reads a float.
void llmc_json_write_float(llmc_buffer *out, double number);

#endif
