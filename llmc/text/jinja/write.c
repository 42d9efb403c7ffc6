// Values as text: Python's str(), repr() and json.dumps(). Escapes keep their byte's source.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "llmc/text/jinja/internal.h"
#include "llmc/text/unicode.h"

void llmc_jinja_reserve(jinja_machine *m, jinja_writer *out, size_t bytes) {
    if (bytes <= out->capacity - out->length) return;
    size_t capacity = out->length + (size_t)llmc_max((int64_t)bytes, (int64_t)out->capacity);
    jinja_source *sources = llmc_jinja_allocate(m, capacity, sizeof *sources + 1);
    char *text = (char *)(sources + capacity);
    if (out->length > 0) {
        memcpy(text, out->text, out->length);
        memcpy(sources, out->sources, out->length * sizeof *sources);
    }
    *out = (jinja_writer){text, sources, out->length, capacity};
}

static void write_string(jinja_machine *m, jinja_writer *out, jinja_value string) {
    size_t length = string.length;
    jinja_spend_bytes(m, length);
    if (length == 0) return;
    llmc_jinja_reserve(m, out, length);
    memcpy(out->text + out->length, string.text, length);
    jinja_source *sources = out->sources + out->length;
    if (string.sources) {
        memcpy(sources, string.sources, length * sizeof *sources);
    } else {
        for (size_t i = 0; i < length; i++) sources[i] = string.source;
    }
    out->length += length;
}

static void write_text(jinja_machine *m, jinja_writer *out, const char *text) {
    write_string(m, out, jinja_string(text));
}

jinja_value llmc_jinja_written(const jinja_writer *out) {
    jinja_value string = jinja_bytes(out->text ? out->text : "", out->length);
    string.sources = out->sources;
    return string;
}

// ---- Escaping

typedef enum escaping { HTML, JSON, ASCII_JSON, SINGLE_QUOTED, DOUBLE_QUOTED } escaping;

enum { ESCAPE_BYTES = 16 };

static const char *html_entity(uint32_t code) {
    switch (code) {
    case '&': return "&amp;";
    case '<': return "&lt;";
    case '>': return "&gt;";
    case '"': return "&#34;";
    case '\'': return "&#39;";
    default: return NULL;
    }
}

// What repr() escapes: controls, spaces other than ' ', and the common invisible format characters.
static bool is_unprintable(llmc_character c) {
    uint32_t code = c.code;
    if (code < 0x7f) return code < ' ';
    return code <= 0xa0 || code == 0xad || c.kind == LLMC_CLASS_SPACE || code == 0xfeff ||
           (code >= 0x200b && code <= 0x200f) || (code >= 0x202a && code <= 0x202e) ||
           (code >= 0x2060 && code <= 0x206f) || (code >= 0xe000 && code <= 0xf8ff);
}

// The escape of a character, perhaps in `room`, or NULL if it stands for itself.
static const char *escape_of(llmc_character c, escaping kind, char room[ESCAPE_BYTES]) {
    uint32_t code = c.code;
    bool is_json = kind == JSON || kind == ASCII_JSON;
    if (kind == HTML) return html_entity(code);
    switch (code) {
    case '\\': return "\\\\";
    case '\n': return "\\n";
    case '\r': return "\\r";
    case '\t': return "\\t";
    case '\b': return is_json ? "\\b" : "\\x08";
    case '\f': return is_json ? "\\f" : "\\x0c";
    case '"': return kind == SINGLE_QUOTED ? NULL : "\\\"";
    case '\'': return kind == SINGLE_QUOTED ? "\\'" : NULL;
    default: break;
    }
    if (!(is_json ? code < ' ' || (kind == ASCII_JSON && code >= 0x7f) : is_unprintable(c))) {
        return NULL;
    }
    if (code > 0xffff) { // a surrogate pair
        uint32_t high = 0xd800 + ((code - 0x10000) >> 10 & 0x3ff), low = 0xdc00 + (code & 0x3ff);
        snprintf(room, ESCAPE_BYTES, "\\u%04x\\u%04x", high, low);
    } else {
        snprintf(room, ESCAPE_BYTES, is_json || code > 0xff ? "\\u%04x" : "\\x%02x", code);
    }
    return room;
}

static void write_escaped(jinja_machine *m, jinja_writer *out, jinja_value string, escaping kind) {
    size_t done = 0;
    for (size_t at = 0; at < string.length;) {
        llmc_character c = llmc_character_at(string.text + at, string.text + string.length);
        char room[ESCAPE_BYTES];
        const char *escape = escape_of(c, kind, room);
        if (escape) {
            jinja_value replacement = jinja_string(escape);
            replacement.source = jinja_source_at(string, at);
            write_string(m, out, jinja_substring(string, done, at));
            write_string(m, out, replacement);
            done = at + c.bytes;
        }
        at += c.bytes;
    }
    write_string(m, out, jinja_substring(string, done, string.length));
}

static void write_quoted(jinja_machine *m, jinja_writer *out, jinja_value string, escaping kind) {
    const char *quote = kind == SINGLE_QUOTED ? "'" : "\"";
    write_text(m, out, quote);
    write_escaped(m, out, string, kind);
    write_text(m, out, quote);
}

jinja_value llmc_jinja_escape(jinja_machine *m, jinja_value string) {
    if (string.is_markup) return string;
    jinja_writer out = {0};
    write_escaped(m, &out, string, HTML);
    return llmc_jinja_written(&out);
}

// ---- Numbers

// The fewest digits that read back the same, with an exponent below 1e-4 and from 1e16.
static void write_float(jinja_machine *m, jinja_writer *out, double real) {
    if (!isfinite(real)) llmc_jinja_fail(m, "numbers that are not finite are not supported");
    jinja_spend(m, 100);
    char text[64];
    int decimals = 0;
    for (;; decimals++) {
        snprintf(text, sizeof text, "%.*e", decimals, real);
        if (decimals == 16 || strtod(text, NULL) == real) break;
    }
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16) {
        snprintf(text, sizeof text, "%.*f", (int)llmc_max(decimals - exponent, 1), real);
    }
    char *comma = strchr(text, ','); // the decimal point of an embedding program's locale
    if (comma) *comma = '.';
    write_text(m, out, text);
}

static void write_number(jinja_machine *m, jinja_writer *out, jinja_value number) {
    if (number.type == JINJA_FLOAT) {
        write_float(m, out, number.real);
        return;
    }
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, number.integer);
    write_text(m, out, text);
}

// ---- str() and repr()

static void write_repr(jinja_machine *m, jinja_writer *out, jinja_value value) {
    if (value.type == JINJA_STRING) {
        bool has_single = memchr(value.text, '\'', value.length) != NULL;
        bool has_double = memchr(value.text, '"', value.length) != NULL;
        write_quoted(m, out, value, has_single && !has_double ? DOUBLE_QUOTED : SINGLE_QUOTED);
    } else if (value.type == JINJA_UNDEFINED) {
        write_text(m, out, "Undefined");
    } else {
        llmc_jinja_write(m, out, value);
    }
}

static void write_container(jinja_machine *m, jinja_writer *out, jinja_value container) {
    bool is_dict = container.type == JINJA_DICT, is_tuple = container.type == JINJA_TUPLE;
    const jinja_value *item = container.items;
    jinja_enter(m);
    write_text(m, out, is_dict ? "{" : is_tuple ? "(" : "[");
    for (size_t i = 0; i < container.length; i++) {
        if (i > 0) write_text(m, out, ", ");
        if (is_dict) {
            write_repr(m, out, *item++);
            write_text(m, out, ": ");
        }
        write_repr(m, out, *item++);
    }
    if (is_tuple && container.length == 1) write_text(m, out, ",");
    write_text(m, out, is_dict ? "}" : is_tuple ? ")" : "]");
    jinja_leave(m);
}

void llmc_jinja_write(jinja_machine *m, jinja_writer *out, jinja_value value) {
    switch (value.type) {
    case JINJA_UNDEFINED: break;
    case JINJA_NONE: write_text(m, out, "None"); break;
    case JINJA_BOOLEAN: write_text(m, out, value.integer ? "True" : "False"); break;
    case JINJA_INTEGER:
    case JINJA_FLOAT: write_number(m, out, value); break;
    case JINJA_STRING: write_string(m, out, value); break;
    case JINJA_LIST:
    case JINJA_TUPLE:
    case JINJA_DICT: write_container(m, out, value); break;
    default: llmc_jinja_refuse(m, "print", value);
    }
}

jinja_value llmc_jinja_to_string(jinja_machine *m, jinja_value value) {
    if (value.type == JINJA_STRING) return value;
    jinja_writer out = {0};
    llmc_jinja_write(m, &out, value);
    return llmc_jinja_written(&out);
}

// ---- json.dumps()

typedef struct json_writer {
    jinja_machine *m;
    const jinja_json_style *style;
    jinja_writer out;
    int level;
} json_writer;

static void write_json(json_writer *w, jinja_value value);

static void break_line(json_writer *w) {
    if (w->style->indent < 0) return;
    write_text(w->m, &w->out, "\n");
    for (int64_t i = 0; i < w->level * w->style->indent; i++) write_text(w->m, &w->out, " ");
}

static void write_json_container(json_writer *w, jinja_value container) {
    jinja_machine *m = w->m;
    bool is_dict = container.type == JINJA_DICT, sorts = is_dict && w->style->sort_keys;
    jinja_value items = llmc_jinja_items(m, container); // a dict's keys
    if (sorts) items = llmc_jinja_sort(m, items, items, false);
    jinja_enter(m);
    write_text(m, &w->out, is_dict ? "{" : "[");
    w->level++;
    for (size_t i = 0; i < items.length; i++) {
        jinja_value item = items.items[i];
        if (i > 0) llmc_jinja_write(m, &w->out, w->style->comma);
        break_line(w);
        if (is_dict) {
            bool is_key = item.type == JINJA_STRING || item.type == JINJA_INTEGER;
            if (!is_key) llmc_jinja_refuse(m, "make a JSON key of", item);
            write_json(w, llmc_jinja_to_string(m, item));
            llmc_jinja_write(m, &w->out, w->style->colon);
            item = sorts ? llmc_jinja_index(m, container, item) : container.items[2 * i + 1];
        }
        write_json(w, item);
    }
    w->level--;
    if (items.length > 0) break_line(w);
    write_text(m, &w->out, is_dict ? "}" : "]");
    jinja_leave(m);
}

static void write_json(json_writer *w, jinja_value value) {
    switch (value.type) {
    case JINJA_NONE: write_text(w->m, &w->out, "null"); break;
    case JINJA_BOOLEAN: write_text(w->m, &w->out, value.integer ? "true" : "false"); break;
    case JINJA_INTEGER:
    case JINJA_FLOAT: write_number(w->m, &w->out, value); break;
    case JINJA_STRING:
        write_quoted(w->m, &w->out, value, w->style->ensure_ascii ? ASCII_JSON : JSON);
        break;
    case JINJA_LIST:
    case JINJA_TUPLE:
    case JINJA_DICT: write_json_container(w, value); break;
    default: llmc_jinja_refuse(w->m, "make JSON of", value);
    }
}

jinja_value llmc_jinja_to_json(jinja_machine *m, jinja_value value, const jinja_json_style *style) {
    json_writer w = {.m = m, .style = style};
    write_json(&w, value);
    return llmc_jinja_written(&w.out);
}
