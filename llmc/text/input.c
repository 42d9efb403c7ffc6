#include "llmc/text/input.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/text/unicode.h"

enum { BLOCK_BYTES = 1 << 20, SNIFFED_BYTES = 4096 };

int64_t llmc_count_lines(const char *text, size_t length) {
    int64_t lines = 0;
    for (size_t i = 0; i < length; i++) lines += text[i] == '\n';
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

static llmc_status read_block(llmc_input *input, llmc_buffer *to, size_t bytes, llmc_error *error) {
    char *room = llmc_buffer_extend(to, bytes);
    if (!room) return llmc_buffer_status(to, error);
    size_t got = fread(room, 1, bytes, input->file);
    to->size -= bytes - got;
    input->bytes_read += (int64_t)got;
    input->at_end = got < bytes;
    if (!ferror(input->file)) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: cannot read: %s", input->name, strerror(errno));
}

static uint32_t unit_at(const llmc_input *input, size_t at) {
    uint32_t unit = 0;
    for (int i = 0; i < input->unit_bytes; i++) {
        int place = input->big_endian ? i : input->unit_bytes - 1 - i;
        unit = unit << 8 | (uint8_t)input->wide.bytes[at + (size_t)place];
    }
    return unit;
}

// Converts all but the start of a character whose end is not yet read.
static llmc_status convert(llmc_input *input, llmc_error *error) {
    size_t at = 0, size = input->wide.size;
    for (size_t bytes; at + (bytes = (size_t)input->unit_bytes) <= size; at += bytes) {
        uint32_t code = unit_at(input, at);
        if (bytes == 2 && code - 0xd800 < 0x400 && at + 4 <= size) {
            uint32_t low = unit_at(input, at + 2) - 0xdc00;
            if (low < 0x400) code = 0x10000 + ((code - 0xd800) << 10) + low;
            bytes = 4;
        }
        if (code - 0xd800 < 0x800 || code > 0x10ffff) break;
        llmc_append_character(&input->text, code);
    }
    drop_front(&input->wide, at);
    LLMC_TRY(llmc_buffer_status(&input->text, error));
    if (input->wide.size < (input->at_end ? 1u : 4u)) return LLMC_OK;
    return LLMC_FAIL(
        error, LLMC_ERROR_DATA, "%s:%" PRId64 ": has a broken UTF-%d character", input->name,
        input->line + llmc_count_lines(input->text.bytes, input->text.size), 8 * input->unit_bytes);
}

llmc_status llmc_input_read_more(llmc_input *input, llmc_error *error) {
    size_t bytes = (size_t)llmc_max(BLOCK_BYTES, (int64_t)input->text.size / 2);
    if (input->unit_bytes == 1) return read_block(input, &input->text, bytes, error);
    LLMC_TRY(read_block(input, &input->wide, bytes, error));
    return convert(input, error);
}

static bool starts_with(const llmc_buffer *head, const char *bytes, size_t length) {
    return head->size >= length && memcmp(head->bytes, bytes, length) == 0;
}

// Sets the encoding, and returns the length of the byte-order mark.
static size_t read_mark(llmc_input *input) {
    static const struct {
        const char *bytes;
        size_t length;
        int unit_bytes;
        bool big_endian;
    } MARKS[] = {{"\xef\xbb\xbf", 3, 1, false}, {"\xff\xfe\0\0", 4, 4, false},
                 {"\0\0\xfe\xff", 4, 4, true},  {"\xff\xfe", 2, 2, false},
                 {"\xfe\xff", 2, 2, true},      {"", 0, 1, false}};
    size_t i = 0;
    while (!starts_with(&input->text, MARKS[i].bytes, MARKS[i].length)) i++;
    input->unit_bytes = MARKS[i].unit_bytes;
    input->big_endian = MARKS[i].big_endian;
    return MARKS[i].length;
}

static llmc_status refuse_packed_file(const llmc_input *input, llmc_error *error) {
    static const char *const KINDS[][2] = {
        {"\x1f\x8b\x08", "is compressed with gzip: unpack it"},
        {"\x28\xb5\x2f\xfd", "is compressed with zstd: unpack it"},
        {"\xfd\x37zXZ", "is compressed with xz: unpack it"},
        {"PK\x03\x04", "is a zip archive or an office document: unpack it, or save it as text"},
        {"PAR1\x15", "is a Parquet file: export it as JSONL"},
        {"%PDF-", "is a PDF file: save it as text"},
        {"version https://git-lfs", "is a Git LFS pointer: fetch the file with git lfs pull"},
    };
    for (size_t i = 0; i < LLMC_COUNT(KINDS); i++) {
        if (!starts_with(&input->text, KINDS[i][0], strlen(KINDS[i][0]))) continue;
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: %s", input->name, KINDS[i][1]);
    }
    return LLMC_OK;
}

// Text may hold a few zero bytes. Many, all at odd or all at even places, are UTF-16 with no mark.
static llmc_status judge_zeros(llmc_input *input, llmc_error *error) {
    size_t length = (size_t)llmc_min((int64_t)input->text.size, SNIFFED_BYTES), zeros[2] = {0, 0};
    for (size_t i = 0; i < length; i++) zeros[i % 2] += input->text.bytes[i] == 0;
    size_t count = zeros[0] + zeros[1];
    if (count < 8 || count < length / 32) return LLMC_OK;
    if (zeros[0] > count / 16 && zeros[1] > count / 16) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: holds binary data; expected text, JSONL or a token shard",
                         input->name);
    }
    input->unit_bytes = 2;
    input->big_endian = zeros[0] > zeros[1];
    return LLMC_OK;
}

static void close_file(llmc_input *input) {
    if (input->file && input->file != stdin) fclose(input->file);
    input->file = NULL;
}

llmc_status llmc_input_open(llmc_input *input, const char *path, llmc_error *error) {
    close_file(input);
    bool is_standard = strcmp(path, "-") == 0;
    input->name = is_standard ? "standard input" : path;
    input->text.size = input->wide.size = 0;
    input->line = 1;
    input->file = is_standard ? stdin : fopen(path, "rbe");
    if (!input->file) {
        return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: cannot open: %s", path, strerror(errno));
    }
    LLMC_TRY(read_block(input, &input->text, BLOCK_BYTES, error));
    LLMC_TRY(refuse_packed_file(input, error));
    size_t mark = read_mark(input);
    if (mark == 0) LLMC_TRY(judge_zeros(input, error));
    drop_front(&input->text, mark);
    if (input->unit_bytes == 1) return LLMC_OK;
    llmc_buffer_append(&input->wide, input->text.bytes, input->text.size);
    input->text.size = 0;
    LLMC_TRY(llmc_buffer_status(&input->wide, error));
    return convert(input, error);
}

void llmc_input_free(llmc_input *input) {
    close_file(input);
    llmc_buffer_free(&input->text);
    llmc_buffer_free(&input->wide);
}
