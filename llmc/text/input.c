#include "llmc/text/input.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <strings.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/file.h"
#include "llmc/base/utf8.h"
#include "llmc/text/decompress.h"
#include "llmc/text/unicode.h"

enum { BLOCK_BYTES = 1 << 20 };

// ---- What a file's name says

// Whether the first `length` bytes of `path` end in `extension`.
static bool has_extension(const char *path, size_t length, const char *extension) {
    size_t bytes = strlen(extension);
    return length >= bytes && strncasecmp(path + length - bytes, extension, bytes) == 0;
}

typedef struct compression {
    const char *extension, *cat; // the program that prints such a file's contents
} compression;

// An uncompressed file has the empty extension.
static compression compression_of(const char *path) {
    static const compression KINDS[] = {{".gz", "zcat"},  {".zst", "zstdcat"}, {".zstd", "zstdcat"},
                                        {".xz", "xzcat"}, {".bz2", "bzcat"},   {"", "cat"}};
    const compression *kind = KINDS;
    while (!has_extension(path, strlen(path), kind->extension)) kind++;
    return *kind;
}

llmc_file_type llmc_type_of(const char *path) {
    static const struct {
        const char *extension;
        llmc_file_type type;
    } TYPES[] = {{".txt", LLMC_TYPE_TXT},     {".jsonl", LLMC_TYPE_ROWS},
                 {".json", LLMC_TYPE_ROWS},   {".jsonlines", LLMC_TYPE_ROWS},
                 {".ndjson", LLMC_TYPE_ROWS}, {".csv", LLMC_TYPE_CSV},
                 {".tsv", LLMC_TYPE_TSV},     {".parquet", LLMC_TYPE_PARQUET}};
    const char *name = llmc_path_name(path);
    size_t length = strlen(name) - strlen(compression_of(name).extension);
    for (size_t i = 0; i < LLMC_COUNT(TYPES); i++) {
        if (has_extension(name, length, TYPES[i].extension)) return TYPES[i].type;
    }
    return memchr(name, '.', length) ? LLMC_TYPE_OTHER : LLMC_TYPE_NONE;
}

// The path as one word of a shell command, which no program takes for a flag.
static const char *quoted(llmc_buffer *word, const char *path) {
    llmc_buffer_printf(word, "'%s", *path == '-' ? "./" : "");
    for (; *path; path++) {
        if (*path == '\'') llmc_buffer_printf(word, "'\\'");
        llmc_buffer_append(word, path, 1);
    }
    llmc_buffer_printf(word, "'");
    return word->failed ? "FILE" : word->bytes;
}

static llmc_status refuse_table(const char *path, llmc_file_type type, llmc_error *error) {
    llmc_buffer word = {0};
    const char *file = quoted(&word, path);
    if (type == LLMC_TYPE_PARQUET) {
        llmc_set_message(error,
                         "%s: is a Parquet file. Convert it to JSONL, with pyarrow installed:\n"
                         "  python3 -c 'import json, sys, pyarrow.parquet as p; "
                         "[print(json.dumps(row, default=str)) for rows in "
                         "p.ParquetFile(sys.argv[1]).iter_batches() for row in rows.to_pylist()]' "
                         "%s > %s.jsonl",
                         path, file, file);
    } else {
        llmc_set_message(error,
                         "%s: is a %s file. Convert it to JSONL, whose keys will be its columns:\n"
                         "  %s %s | python3 -c 'import csv, json; csv.field_size_limit(1 << 30); "
                         "[print(json.dumps(row)) for row in csv.DictReader(open(0, "
                         "encoding=\"utf-8-sig\", newline=\"\"), delimiter=\"%s\")]' > %s.jsonl",
                         path, type == LLMC_TYPE_CSV ? "CSV" : "TSV", compression_of(path).cat,
                         file, type == LLMC_TYPE_CSV ? "," : "\\t", file);
    }
    llmc_buffer_free(&word);
    return LLMC_ERROR_DATA;
}

llmc_status llmc_refuse_tables(const char *pattern, char *const *paths, int64_t count,
                               llmc_error *error) {
    for (int64_t i = 0; i < count; i++) {
        llmc_file_type type = llmc_type_of(paths[i]);
        bool is_named = type == llmc_type_of(pattern);
        if (type == LLMC_TYPE_PARQUET ||
            (is_named && (type == LLMC_TYPE_CSV || type == LLMC_TYPE_TSV))) {
            return refuse_table(paths[i], type, error);
        }
    }
    return LLMC_OK;
}

// ---- Reading

int64_t llmc_count_lines(const char *text, size_t length) {
    int64_t lines = 0;
    for (const char *end = text + length; (text = memchr(text, '\n', (size_t)(end - text)));
         text++) {
        lines++;
    }
    return lines;
}

static void drop_front(llmc_buffer *buffer, size_t bytes) {
    if (bytes == 0) return;
    buffer->size -= bytes;
    memmove(buffer->bytes, buffer->bytes + bytes, buffer->size);
}

void llmc_input_drop(llmc_input *input, size_t bytes) {
    input->line += llmc_count_lines(input->text.bytes, bytes);
    drop_front(&input->text, bytes);
}

static int64_t line_at(const llmc_input *input, size_t offset) {
    return input->line + llmc_count_lines(input->text.bytes, offset);
}

static llmc_status read_block(llmc_input *input, llmc_buffer *to, size_t bytes, llmc_error *error) {
    char *room = llmc_buffer_extend(to, bytes);
    if (!room) return llmc_buffer_status(to, error);
    size_t got;
    if (input->decompressor) {
        LLMC_TRY(
            llmc_decompress(input->decompressor, room, bytes, &got, &input->bytes_read, error));
    } else {
        got = fread(room, 1, bytes, input->file);
        input->bytes_read += (int64_t)got;
    }
    to->size -= bytes - got;
    input->at_end = got < bytes;
    if (!ferror(input->file)) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: cannot read: %s", input->name, strerror(errno));
}

// Converts all but the start of a character whose end is not yet read.
static llmc_status convert(llmc_input *input, llmc_error *error) {
    char *from = input->unconverted.bytes;
    size_t left = input->unconverted.size;
    int failure;
    do {
        size_t room = 2 * left + 64;
        char *to = llmc_buffer_extend(&input->text, room);
        if (!to) return llmc_buffer_status(&input->text, error);
        failure = iconv(input->converter, &from, &left, &to, &room) == (size_t)-1 ? errno : 0;
        // Some encodings hold the last character back, in case an accent follows.
        if (!failure && input->at_end && iconv(input->converter, NULL, NULL, &to, &room) != 0) {
            failure = errno;
        }
        input->text.size -= room;
    } while (failure == E2BIG);
    drop_front(&input->unconverted, input->unconverted.size - left);
    if (!failure || (failure == EINVAL && !input->at_end)) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s:%" PRId64 ": is not %s text, as --encoding says (byte 0x%02X)",
                     input->name, line_at(input, input->text.size), input->encoding,
                     (uint8_t)input->unconverted.bytes[0]);
}

// Checks the text from offset `first` on. A zero byte is valid UTF-8, but no text holds one, and it
// is all that gives away UTF-16 and many binary files.
static llmc_status check(llmc_input *input, size_t first, llmc_error *error) {
    const char *text = input->text.bytes, *end = text + input->text.size;
    const char *zero = memchr(text + first, 0, input->text.size - first);
    const char *bad = llmc_find_invalid_utf8(text + first, zero ? zero : end);
    input->unchecked = (size_t)(end - bad);
    if (bad == end || (!input->at_end && input->unchecked < 4)) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s:%" PRId64 ": is not %s text (byte 0x%02X). If it is text at all, name its "
                     "encoding, as in --encoding windows-1252 or --encoding utf-16",
                     input->name, line_at(input, (size_t)(bad - text)),
                     input->encoding ? input->encoding : "UTF-8", (uint8_t)*bad);
}

llmc_status llmc_input_read_more(llmc_input *input, llmc_error *error) {
    size_t size = input->text.size, bytes = (size_t)llmc_max(BLOCK_BYTES, (int64_t)size / 2);
    LLMC_TRY(
        read_block(input, input->converter ? &input->unconverted : &input->text, bytes, error));
    if (input->converter) LLMC_TRY(convert(input, error));
    if (input->takes_any_bytes) return LLMC_OK;
    return check(input, size > input->unchecked ? size - input->unchecked : 0, error);
}

static void close_file(llmc_input *input) {
    if (input->converter) iconv_close(input->converter);
    llmc_decompressor_close(input->decompressor);
    if (input->file && input->file != stdin) fclose(input->file);
    input->converter = NULL;
    input->decompressor = NULL;
    input->file = NULL;
}

static llmc_status open_converter(llmc_input *input, llmc_error *error) {
    // To iconv, no name means the locale's encoding, and a name with //IGNORE drops bad bytes.
    bool is_name = *input->encoding && !strchr(input->encoding, '/');
    iconv_t converter = is_name ? iconv_open("UTF-8", input->encoding) : NULL;
    LLMC_REQUIRE(converter && (intptr_t)converter != -1, error,
                 "--encoding \"%s\" is not known: iconv --list gives the names", input->encoding);
    input->converter = converter;
    return LLMC_OK;
}

static llmc_status open_decompressor(llmc_input *input, const char *path, llmc_error *error) {
    bool is_gzip = has_extension(path, strlen(path), ".gz");
    llmc_status status =
        llmc_decompressor_open(input->file, path, is_gzip, &input->decompressor, error);
    if (status != LLMC_ERROR_UNSUPPORTED) return status;
    llmc_buffer word = {0};
    llmc_set_message(error, "%s: is compressed, and %s. Give - in its place: %s %s | llmc ...",
                     path, llmc_message(error), compression_of(path).cat, quoted(&word, path));
    llmc_buffer_free(&word);
    return status;
}

llmc_status llmc_input_open(llmc_input *input, const char *path, llmc_error *error) {
    close_file(input);
    bool is_standard = strcmp(path, "-") == 0;
    input->name = is_standard ? "standard input" : path;
    input->text.size = input->unconverted.size = 0;
    input->line = 1;
    input->file = is_standard ? stdin : fopen(path, "rbe");
    if (!input->file) {
        return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: cannot open: %s", path, strerror(errno));
    }
    if (*compression_of(path).extension) LLMC_TRY(open_decompressor(input, path, error));
    if (input->encoding) LLMC_TRY(open_converter(input, error));
    LLMC_TRY(llmc_input_read_more(input, error));
    drop_front(&input->text, llmc_utf8_bom_length(input->text.bytes, input->text.size));
    return LLMC_OK;
}

void llmc_input_free(llmc_input *input) {
    close_file(input);
    llmc_buffer_free(&input->text);
    llmc_buffer_free(&input->unconverted);
}
