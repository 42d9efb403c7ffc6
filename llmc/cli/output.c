#include "llmc/cli/output.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "llmc/base/clock.h"
#include "llmc/base/common.h"
#include "llmc/base/file.h"
#include "llmc/base/utf8.h"
#include "llmc/cli/report/format.h"

// ---- Control codes

void llmc_print_escaped(FILE *to, const char *format, ...) {
    char text[4 * LLMC_PATH_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    char piece[LLMC_PATH_BYTES];
    for (size_t done = 0, size = strlen(text); done < size;) {
        done += llmc_utf8_escape(piece, sizeof piece, text + done, size - done);
        fputs(piece, to);
    }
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
        } else if (!printer->hides_controls || !llmc_utf8_is_control(text, length)) {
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

// ---- A run's progress

#define ERASE_REST "\033[K"
#define REDRAW_SECONDS 0.1

enum { STEP_BAR_WIDTH = 20, USUAL_COLUMNS = 80 };

// A pipe may lead back to the same terminal, where its lines would land in the middle of ours.
static bool can_redraw(void) {
    const char *terminal = getenv("TERM");
    if (!isatty(STDERR_FILENO) || (terminal && strcmp(terminal, "dumb") == 0)) return false;
    struct stat out;
    return fstat(STDOUT_FILENO, &out) == 0 && (S_ISCHR(out.st_mode) || S_ISREG(out.st_mode));
}

static int terminal_columns(void) {
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col
                                                                       : USUAL_COLUMNS;
}

static void redraw(llmc_progress *progress, int64_t done, int64_t total, const char *rest) {
    double now = llmc_seconds();
    if ((progress->is_shown && now - progress->shown_at < REDRAW_SECONDS) || !can_redraw()) return;
    char bar[STEP_BAR_WIDTH + 1] = "", line[200];
    for (int i = 0; i < STEP_BAR_WIDTH; i++) bar[i] = i < STEP_BAR_WIDTH * done / total ? '#' : '.';
    snprintf(line, sizeof line, "[%s] %" PRId64 "/%" PRId64 "%s", bar, done, total, rest);
    // A line that wraps cannot be drawn over.
    fprintf(stderr, "\r%.*s" ERASE_REST, terminal_columns() - 1, line);
    progress->is_shown = true;
    progress->shown_at = now;
}

void llmc_progress_show(llmc_progress *progress, int64_t step, int64_t steps, double loss) {
    double now = llmc_seconds();
    if (progress->first_step == 0) {
        progress->first_step = step;
        progress->first_time = now;
    }
    char left[48] = "", rest[112];
    if (step > progress->first_step) {
        double pace = (now - progress->first_time) / (double)(step - progress->first_step);
        snprintf(left, sizeof left, " | %s left",
                 llmc_duration(pace * (double)(steps - step)).text);
    }
    snprintf(rest, sizeof rest, "%s | loss %.4f", left, loss);
    redraw(progress, step, steps, rest);
}

void llmc_progress_show_scoring(llmc_progress *progress, int64_t done, int64_t total) {
    double now = llmc_seconds();
    if (done == 0) progress->scoring_shown_at = now;
    bool redraws = can_redraw();
    if (is_silenced || now - progress->scoring_shown_at < (redraws ? REDRAW_SECONDS : 10)) return;
    progress->scoring_shown_at = now;
    if (redraws) {
        redraw(progress, done, total, " scored");
    } else {
        llmc_note("scored %" PRId64 " of %" PRId64, done, total);
    }
}

void llmc_progress_clear(llmc_progress *progress) {
    if (progress->is_shown) fputs("\r" ERASE_REST, stderr);
    progress->is_shown = false;
}
