#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/error.h"
#include "llmc/io/json.h"

enum { LONGEST_NUMBER = 511 };

typedef struct parser {
    llmc_json_document *document;
    const char *at, *end;
    char *next_string; // unescaping never lengthens, so the text's size is room enough
    size_t values;
    uint32_t line;
    const char *problem; // set by a function that returns false, unless memory ran out
} parser;

static bool stop(parser *p, const char *problem) {
    p->problem = problem;
    return false;
}

static int peek(const parser *p) { return p->at < p->end ? (unsigned char)*p->at : -1; }

static bool take(parser *p, char wanted) {
    if (peek(p) != wanted) return false;
    p->at++;
    return true;
}

static bool take_word(parser *p, const char *word) {
    size_t length = strlen(word);
    if ((size_t)(p->end - p->at) < length || memcmp(p->at, word, length) != 0) return false;
    p->at += length;
    return true;
}

static bool take_digits(parser *p) {
    const char *start = p->at;
    while (peek(p) >= '0' && peek(p) <= '9') p->at++;
    return p->at > start;
}

static void skip_space(parser *p) {
    for (int c; (c = peek(p)) == ' ' || c == '\n' || c == '\r' || c == '\t'; p->at++) {
        p->line += c == '\n';
    }
}

static bool take_hex(parser *p, uint32_t *code) {
    *code = 0;
    for (int i = 0; i < 4; i++, p->at++) {
        int c = peek(p), letter = (c | 0x20) - 'a';
        bool is_digit = c >= '0' && c <= '9';
        if (!is_digit && (letter < 0 || letter > 5)) return stop(p, "\\u needs four hex digits");
        *code = *code << 4 | (uint32_t)(is_digit ? c - '0' : letter + 10);
    }
    return true;
}

static bool unescape_code_point(parser *p) {
    static const char lone[] = "a \\u escape is half of a surrogate pair";
    uint32_t code, low;
    if (!take_hex(p, &code)) return false;
    if (code >> 10 == 0xdc00 >> 10) return stop(p, lone);
    if (code >> 10 == 0xd800 >> 10) {
        if (!take_word(p, "\\u") || !take_hex(p, &low) || low >> 10 != 0xdc00 >> 10) {
            return stop(p, lone);
        }
        code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
    }
    p->next_string += llmc_utf8_write(p->next_string, code);
    return true;
}

static bool unescape(parser *p) {
    static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    if (take(p, 'u')) return unescape_code_point(p);
    const char *found = peek(p) > 0 ? strchr(escapes, peek(p)) : NULL;
    if (!found) return stop(p, "unknown escape in a string");
    p->at++;
    *p->next_string++ = meanings[found - escapes];
    return true;
}

// Copies ASCII up to a quote, a backslash or a control character, eight bytes at a time.
static void copy_plain_text(parser *p) {
    const uint64_t ones = 0x0101010101010101;
    const char *at = p->at;
    char *to = p->next_string;
    while (p->end - at >= 8) {
        uint64_t word;
        memcpy(&word, at, 8);
        memcpy(to, &word, 8);
        uint64_t special = (word | (word - 0x20 * ones) | ((word ^ '"' * ones) - ones) |
                            ((word ^ '\\' * ones) - ones)) &
                           0x80 * ones;
        int plain = special ? __builtin_ctzll(special) / 8 : 8;
        at += plain;
        to += plain;
        if (special) break;
    }
    p->at = at;
    p->next_string = to;
}

// After the opening quote.
static bool parse_string(parser *p, const char **string, uint32_t *length) {
    *string = p->next_string;
    for (copy_plain_text(p); !take(p, '"'); copy_plain_text(p)) {
        if (peek(p) < 0) return stop(p, "a string is not closed");
        if (peek(p) < 0x20) return stop(p, "a string holds a raw line break or control character");
        if (take(p, '\\')) {
            if (!unescape(p)) return false;
            continue;
        }
        size_t bytes = llmc_utf8_length(p->at, (size_t)(p->end - p->at));
        if (bytes == 0) return stop(p, "a string is not valid UTF-8");
        while (bytes-- > 0) *p->next_string++ = *p->at++;
    }
    *length = (uint32_t)(p->next_string - *string);
    *p->next_string++ = '\0';
    return true;
}

static bool convert_integer(const char *digits, const char *end, int64_t *integer) {
    int sign = *digits == '-' ? -1 : 1;
    *integer = 0;
    for (digits += sign < 0; digits < end; digits++) {
        if (__builtin_mul_overflow(*integer, 10, integer) ||
            __builtin_add_overflow(*integer, sign * (*digits - '0'), integer)) {
            return false;
        }
    }
    return true;
}

static bool convert_real(parser *p, const char *start, double *real) {
    char digits[LONGEST_NUMBER + 1];
    size_t length = (size_t)(p->at - start);
    if (length > LONGEST_NUMBER) return stop(p, "a number has over 511 characters");
    memcpy(digits, start, length);
    digits[length] = '\0';
    // The program around the library may have chosen a locale with a decimal comma.
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return false;
    locale_t before = uselocale(plain);
    *real = strtod(digits, NULL);
    uselocale(before);
    freelocale(plain);
    return isfinite(*real) || stop(p, "a number is too large");
}

static bool parse_number(parser *p, llmc_json *value) {
    const char *start = p->at;
    value->type = LLMC_JSON_NUMBER;
    bool negative = take(p, '-');
    if (!negative && take_word(p, "NaN")) {
        value->real = NAN;
        return true;
    }
    if (take_word(p, "Infinity")) {
        value->real = negative ? -INFINITY : INFINITY;
        return true;
    }
    if (!take(p, '0') && !take_digits(p)) return stop(p, "expected a value");
    const char *integer_end = p->at;
    if (take(p, '.') && !take_digits(p)) return stop(p, "expected a digit after the point");
    if (take(p, 'e') || take(p, 'E')) {
        if (!take(p, '-')) take(p, '+');
        if (!take_digits(p)) return stop(p, "expected a digit in the exponent");
    }
    value->is_integer = p->at == integer_end && convert_integer(start, p->at, &value->integer);
    value->is_huge_integer = p->at == integer_end && !value->is_integer;
    return value->is_integer || convert_real(p, start, &value->real);
}

static llmc_json *add_value(parser *p) {
    llmc_json_document *document = p->document;
    if (p->values == document->value_capacity) {
        if (p->values == LLMC_JSON_MAX_VALUES) {
            stop(p, "over the limit of 4,194,304 values");
            return NULL;
        }
        size_t capacity = p->values ? 2 * p->values : 64;
        llmc_json *values = realloc(document->values, capacity * sizeof *values);
        if (!values) return NULL;
        document->values = values;
        document->value_capacity = capacity;
    }
    document->values[p->values] = (llmc_json){.line = p->line};
    return &document->values[p->values++];
}

static bool parse_key(parser *p, llmc_json *member) {
    if (!take(p, '"')) return stop(p, "expected a key in double quotes");
    if (!parse_string(p, &member->key, &member->key_length)) return false;
    skip_space(p);
    if (!take(p, ':')) return stop(p, "expected ':' after a key");
    skip_space(p);
    return true;
}

static bool parse_value(parser *p, bool has_key, int depth);

// After the opening bracket. Values are named by index, since adding one may move them all.
static bool parse_container(parser *p, bool is_object, int depth) {
    if (depth >= LLMC_JSON_MAX_DEPTH) return stop(p, "nested deeper than the limit of 128");
    size_t self = p->values - 1, last;
    uint32_t members = 0;
    char closing = is_object ? '}' : ']';
    skip_space(p);
    if (!take(p, closing)) {
        do {
            last = p->values;
            members++;
            if (!parse_value(p, is_object, depth + 1)) return false;
            skip_space(p);
        } while (take(p, ','));
        if (!take(p, closing)) {
            return stop(p, is_object ? "expected ',' or '}'" : "expected ',' or ']'");
        }
        p->document->values[last].is_last = true;
    }
    llmc_json *container = &p->document->values[self];
    container->type = is_object ? LLMC_JSON_OBJECT : LLMC_JSON_ARRAY;
    container->length = members;
    container->descendants = p->values - self - 1;
    return true;
}

static bool parse_value(parser *p, bool has_key, int depth) {
    skip_space(p);
    llmc_json *value = add_value(p);
    if (!value || (has_key && !parse_key(p, value))) return false;
    if (take(p, '"')) {
        value->type = LLMC_JSON_STRING;
        return parse_string(p, &value->string, &value->length);
    }
    if (take(p, '{')) return parse_container(p, true, depth);
    if (take(p, '[')) return parse_container(p, false, depth);
    value->boolean = take_word(p, "true");
    if (value->boolean || take_word(p, "false")) {
        value->type = LLMC_JSON_BOOL;
        return true;
    }
    return take_word(p, "null") || parse_number(p, value);
}

static bool parse_text(parser *p) {
    llmc_json_document *document = p->document;
    size_t size = (size_t)(p->end - p->at);
    if (size > LLMC_JSON_MAX_BYTES) return stop(p, "over the limit of 256 MiB");
    if (document->string_capacity <= size) {
        free(document->strings);
        document->strings = malloc(size + 1);
        document->string_capacity = document->strings ? size + 1 : 0;
    }
    p->next_string = document->strings;
    if (!document->strings || !parse_value(p, false, 0)) return false;
    skip_space(p);
    return p->at == p->end || stop(p, "more text follows the value");
}

llmc_status llmc_json_parse(llmc_json_document *document, const char *text, size_t size,
                            const char *name, int64_t first_line, llmc_error *error) {
    if (size == 0) text = "";
    parser p = {.document = document, .at = text, .end = text + size};
    document->root = NULL;
    if (parse_text(&p)) {
        document->values[0].is_last = true;
        document->root = document->values;
        return LLMC_OK;
    }
    if (!p.problem) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", name);
    const char *line_start = p.at;
    while (line_start > text && line_start[-1] != '\n') line_start--;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s:%lld: not valid JSON at column %td: %s%s", name,
                     (long long)(first_line + p.line), p.at - line_start + 1, p.problem,
                     p.at == p.end ? " (the text ends here)" : "");
}
