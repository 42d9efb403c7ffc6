// Finds where each row ends, so that only one is ever parsed at a time.
#include "llmc/text/rows.h"

#include <inttypes.h>

#include "llmc/base/utf8.h"

#define LONGEST_ROW_BYTES ((size_t)64 << 20)

typedef struct reader {
    llmc_queue *queue;
    llmc_input *input;
    size_t at;    // in the input's text
    int64_t line; // of that byte
    llmc_json_document row;
} reader;

static llmc_status broken(const reader *r, const char *cause, llmc_error *error) {
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s:%" PRId64 ": %s", r->input->name, r->line, cause);
}

static size_t left(const reader *r) { return r->input->text.size - r->at; }

static llmc_status read_more(reader *r, llmc_error *error) {
    llmc_input_drop(r->input, r->at);
    r->at = 0;
    LLMC_TRY(llmc_input_read_more(r->input, error));
    r->queue->done_bytes = r->input->bytes_read;
    return LLMC_OK;
}

// Skips white space, and the byte-order marks of files that were joined. `*next` is -1 at the end.
static llmc_status peek(reader *r, int *next, llmc_error *error) {
    for (;;) {
        if (left(r) < 3 && !r->input->at_end) LLMC_TRY(read_more(r, error));
        const char *at = r->input->text.bytes + r->at;
        *next = left(r) > 0 ? (uint8_t)*at : -1;
        size_t bom = llmc_utf8_bom_length(at, left(r));
        if (bom > 0) {
            r->at += bom;
        } else if (*next == ' ' || *next == '\t' || *next == '\r' || *next == '\n') {
            r->at++;
            r->line += *next == '\n';
        } else {
            return LLMC_OK;
        }
    }
}

// The place of the quote that ends a string, or of a line break in it, or else `size`.
static size_t string_end(const char *text, size_t at, size_t size) {
    while (at < size && text[at] != '"' && text[at] != '\n') at += text[at] == '\\' ? 2 : 1;
    return at < size ? at : size;
}

// The length of the object that starts the text, or 0 if it goes on. A row that was cut ends where
// that shows, so that the parser names its line and the rest of the file is not swallowed.
static size_t row_length(const char *text, size_t size) {
    size_t depth = 0, last = 0; // the last byte that is not white space
    for (size_t at = 0; at < size; at++) {
        char byte = text[at];
        if (byte == '"') {
            at = string_end(text, at + 1, size);
            if (at < size && text[at] == '\n') return at;
        } else if (byte == '{' || byte == '[') {
            if (depth++ > 0 && text[at - 1] == '\n' && !strchr(":,[", text[last])) return last + 1;
        } else if ((byte == '}' || byte == ']') && --depth == 0) {
            return at + 1;
        }
        if ((uint8_t)byte > ' ') last = at;
    }
    return 0;
}

static llmc_status read_row(reader *r, int first, llmc_error *error) {
    if (first != '{') {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s:%" PRId64 ": expected a row, which is a JSON object such as "
                         "{\"text\": \"...\"}, but found '%c'",
                         r->input->name, r->line, first > ' ' && first < 0x7f ? first : '?');
    }
    size_t length;
    while ((length = row_length(r->input->text.bytes + r->at, left(r))) == 0) {
        length = left(r);
        if (r->input->at_end || length > LONGEST_ROW_BYTES) break;
        LLMC_TRY(read_more(r, error));
    }
    if (length > LONGEST_ROW_BYTES) return broken(r, "the row is over the limit of 64 MiB", error);
    const char *text = r->input->text.bytes + r->at;
    LLMC_TRY(llmc_json_parse(&r->row, text, length, r->input->name, r->line, error));
    LLMC_TRY(llmc_queue_row(r->queue, r->row.root, r->line, error));
    r->at += length;
    r->line += llmc_count_lines(text, length);
    return LLMC_OK;
}

static llmc_status read_all(reader *r, llmc_error *error) {
    bool in_array = false, after_row = false;
    for (int next;;) {
        LLMC_TRY(peek(r, &next, error));
        if (next < 0) return in_array ? broken(r, "the array of rows never ends", error) : LLMC_OK;
        bool is_bracket = next == (in_array ? ']' : '[');
        if (is_bracket || (next == ',' && after_row)) {
            in_array ^= is_bracket;
            after_row = false;
            r->at++;
        } else {
            LLMC_TRY(read_row(r, next, error));
            after_row = true;
        }
    }
}

llmc_status llmc_queue_rows(llmc_queue *queue, llmc_input *input, llmc_error *error) {
    reader r = {.queue = queue, .input = input, .line = input->line};
    llmc_status status = read_all(&r, error);
    llmc_json_free(&r.row);
    return status;
}
