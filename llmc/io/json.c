// Looking values up, and writing them. The parser is in json_parse.c.
#include "llmc/io/json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/error.h"
#include "llmc/base/file.h"

llmc_status llmc_json_parse_file(llmc_json_document *document, const char *text, size_t size,
                                 const char *path, llmc_error *error) {
    size_t mark = llmc_utf8_bom_length(text, size);
    return llmc_json_parse(document, text + mark, size - mark, path, 1, error);
}

llmc_status llmc_json_load(llmc_json_document *document, const char *path, size_t limit,
                           llmc_error *error) {
    char *text;
    size_t size;
    LLMC_TRY(llmc_read_file(path, limit, &text, &size, error));
    llmc_status status = llmc_json_parse_file(document, text, size, path, error);
    free(text);
    return status;
}

void llmc_json_free(llmc_json_document *document) {
    free(document->values);
    free(document->strings);
    *document = (llmc_json_document){0};
}

const llmc_json *llmc_json_find(const llmc_json *object, const char *key) {
    if (!llmc_json_is(object, LLMC_JSON_OBJECT)) return NULL;
    size_t length = strlen(key);
    const llmc_json *found = NULL;
    for (const llmc_json *member = llmc_json_first(object); member;
         member = llmc_json_next(member)) {
        if (member->key_length == length && memcmp(member->key, key, length) == 0) found = member;
    }
    return found;
}

const llmc_json *llmc_json_get(const llmc_json *object, const char *key) {
    const llmc_json *found = llmc_json_find(object, key);
    return llmc_json_is(found, LLMC_JSON_NULL) ? NULL : found;
}

bool llmc_json_equals(const llmc_json *value, const char *string) {
    return llmc_json_is(value, LLMC_JSON_STRING) && value->length == strlen(string) &&
           memcmp(value->string, string, value->length) == 0;
}

bool llmc_json_bool(const llmc_json *value, bool fallback) {
    return llmc_json_is(value, LLMC_JSON_BOOL) ? value->boolean : fallback;
}

int64_t llmc_json_integer(const llmc_json *value, int64_t fallback) {
    return value && value->is_integer ? value->integer : fallback;
}

double llmc_json_number(const llmc_json *value, double fallback) {
    if (!llmc_json_is(value, LLMC_JSON_NUMBER)) return fallback;
    if (value->is_integer) return (double)value->integer;
    return isfinite(value->real) ? value->real : fallback;
}

const char *llmc_json_string(const llmc_json *value, const char *fallback) {
    return llmc_json_is(value, LLMC_JSON_STRING) ? value->string : fallback;
}

void llmc_json_write_string(llmc_buffer *out, const char *string, size_t size) {
    llmc_buffer_append(out, "\"", 1);
    for (size_t i = 0; i < size;) {
        unsigned char c = (unsigned char)string[i];
        size_t length = llmc_utf8_length(string + i, size - i);
        if (c == '"' || c == '\\' || c == '\n') {
            llmc_buffer_printf(out, "\\%c", c == '\n' ? 'n' : c);
        } else if (c < 0x20 || length == 0) {
            llmc_buffer_printf(out, "\\u%04x", length ? c : 0xfffd);
        } else {
            llmc_buffer_append(out, string + i, length);
        }
        i += length ? length : 1;
    }
    llmc_buffer_append(out, "\"", 1);
}

void llmc_json_write_number(llmc_buffer *out, double number) {
    if (!isfinite(number)) {
        llmc_buffer_printf(out, "null");
        return;
    }
    char text[48];
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, number);
        if (strtod(text, NULL) == number) break;
    }
    // Whatever is not part of a number is the locale's decimal point.
    static const char plain[] = "0123456789+-e";
    size_t point = strspn(text, plain);
    llmc_buffer_append(out, text, point);
    if (text[point]) llmc_buffer_printf(out, ".%s", text + point + strcspn(text + point, plain));
}

void llmc_json_write_float(llmc_buffer *out, double number) {
    if (!isfinite(number)) {
        llmc_buffer_printf(out, isnan(number) ? "NaN" : number < 0 ? "-Infinity" : "Infinity");
        return;
    }
    size_t start = out->size;
    llmc_json_write_number(out, number);
    if (!out->failed && !strpbrk(out->bytes + start, ".e")) llmc_buffer_printf(out, ".0");
}

static void write_container(llmc_buffer *out, const llmc_json *container) {
    bool is_object = container->type == LLMC_JSON_OBJECT;
    llmc_buffer_printf(out, is_object ? "{" : "[");
    for (const llmc_json *item = llmc_json_first(container); item; item = llmc_json_next(item)) {
        if (is_object) {
            llmc_json_write_string(out, item->key, item->key_length);
            llmc_buffer_printf(out, ": ");
        }
        llmc_json_write_value(out, item);
        if (!item->is_last) llmc_buffer_printf(out, ", ");
    }
    llmc_buffer_printf(out, is_object ? "}" : "]");
}

void llmc_json_write_value(llmc_buffer *out, const llmc_json *value) {
    switch (value->type) {
    case LLMC_JSON_NULL: llmc_buffer_printf(out, "null"); break;
    case LLMC_JSON_BOOL: llmc_buffer_printf(out, value->boolean ? "true" : "false"); break;
    case LLMC_JSON_STRING: llmc_json_write_string(out, value->string, value->length); break;
    case LLMC_JSON_NUMBER:
        if (value->is_integer) {
            llmc_buffer_printf(out, "%lld", (long long)value->integer);
        } else {
            llmc_json_write_float(out, value->real);
        }
        break;
    default: write_container(out, value);
    }
}

void llmc_json_write_other_members(llmc_buffer *out, const llmc_json *object, const char *key) {
    for (const llmc_json *item = llmc_json_first(object); item; item = llmc_json_next(item)) {
        if (!item->key || strcmp(item->key, key) == 0) continue;
        llmc_buffer_printf(out, ",\n  ");
        llmc_json_write_string(out, item->key, item->key_length);
        llmc_buffer_printf(out, ": ");
        llmc_json_write_value(out, item);
    }
    llmc_buffer_printf(out, "\n}\n");
}
