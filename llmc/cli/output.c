#include "llmc/cli/output.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "llmc/base/common.h"
#include "llmc/base/file.h"
#include "llmc/base/utf8.h"

// ---- Control codes

// Of a valid UTF-8 character: C0, DEL or C1 (U+0080 to U+009F), but for a tab or a line's end.
static bool is_control(const char *text, size_t length) {
    const unsigned char *bytes = (const unsigned char *)text;
    if (length == 2) return bytes[0] == 0xc2 && bytes[1] < 0xa0;
    return bytes[0] == 0x7f || (bytes[0] < ' ' && bytes[0] != '\t' && bytes[0] != '\n');
}

void llmc_write_escaped(FILE *to, const char *text, size_t size) {
    const char *end = text + size, *unwritten = text;
    while (text < end) {
        size_t length = llmc_utf8_length(text, (size_t)(end - text));
        if (length > 0 && !is_control(text, length)) {
            text += length;
            continue;
        }
        fwrite(unwritten, 1, (size_t)(text - unwritten), to);
        fprintf(to, "\\x%02x", (unsigned char)*text);
        unwritten = ++text;
    }
    fwrite(unwritten, 1, (size_t)(end - unwritten), to);
}

void llmc_print_escaped(FILE *to, const char *format, ...) {
    char text[4 * LLMC_PATH_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    llmc_write_escaped(to, text, strlen(text));
}

// ---- Notes and progress

void llmc_note(const char *format, ...) {
    llmc_error note;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(note.message, sizeof note.message, format, arguments);
    va_end(arguments);
    llmc_print_notice(note.message);
}

static bool is_silenced;

void llmc_silence_notes(void) { is_silenced = true; }

void llmc_print_notice(const char *message) {
    if (!is_silenced) llmc_print_escaped(stderr, "llmc: %s\n", message);
}

void llmc_show_text_progress(void *user, int64_t done_bytes, int64_t total_bytes, int64_t tokens) {
    enum { BAR_WIDTH = 30, LOG_SECONDS = 10 };
    time_t *last_shown = user, now = time(NULL);
    bool redraws = isatty(STDERR_FILENO), is_last = done_bytes == total_bytes;
    if (is_silenced || (!redraws && !is_last && now - *last_shown < LOG_SECONDS)) return;
    *last_shown = now;
    if (redraws) fputc('\r', stderr);
    if (total_bytes > 0) {
        int64_t percent = llmc_min(100 * done_bytes / total_bytes, 100);
        fputc('[', stderr);
        for (int i = 0; i < BAR_WIDTH; i++) {
            fputc(i < percent * BAR_WIDTH / 100 ? '#' : '.', stderr);
        }
        fprintf(stderr, "] %3" PRId64 "%%  ", percent);
    }
    fprintf(stderr, "%.1f MB, %" PRId64 " tokens%s", (double)done_bytes / 1e6, tokens,
            redraws && !is_last ? "" : "\n");
}

// ---- Generated tokens

static void put(const llmc_token_printer *printer, const char *bytes, size_t size) {
    fwrite(bytes, 1, size, stdout);
    if (printer->copy) llmc_buffer_append(printer->copy, bytes, size);
}

static void print_text(const llmc_token_printer *printer, size_t size) {
    const char *text = printer->decoder.text, *end = text + size;
    while (text < end) {
        size_t length = llmc_utf8_length(text, (size_t)(end - text));
        if (length == 0) {
            put(printer, "\xef\xbf\xbd", 3);
        } else if (!printer->hides_controls || !is_control(text, length)) {
            put(printer, text, length);
        }
        text += length ? length : 1;
    }
}

bool llmc_print_token(llmc_token_printer *printer, int32_t token) {
    if (printer->tokenizer) {
        print_text(printer, llmc_tokenizer_decode(printer->tokenizer, &printer->decoder, token));
    } else {
        char id[16];
        put(printer, id,
            (size_t)snprintf(id, sizeof id, "%s%" PRId32, printer->has_printed ? " " : "", token));
    }
    printer->has_printed = true;
    return fflush(stdout) == 0;
}

void llmc_finish_tokens(llmc_token_printer *printer) {
    print_text(printer, llmc_decoder_finish(&printer->decoder));
    putchar('\n');
}
