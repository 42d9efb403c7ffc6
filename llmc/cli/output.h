// What several commands print: notes, progress, and tokens as they are generated.
#ifndef LLMC_CLI_OUTPUT_H
#define LLMC_CLI_OUTPUT_H

#include <stdio.h>

#include "llmc/base/buffer.h"
#include "llmc/text/tokenizer.h"

// Text from a file, a name or a model may hold control codes, which a terminal would obey. This
// writes each of them but tabs and line ends, and each byte that is not UTF-8, as \x1b and the
// like.
void llmc_print_escaped(FILE *to, const char *format, ...) __attribute__((format(printf, 2, 3)));

// An escaped line on standard error.
void llmc_note(const char *format, ...) __attribute__((format(printf, 1, 2)));
// The same, as the library's llmc_notice.
void llmc_print_notice(const char *message);
// Drops later notes and progress, which another rank shows.
void llmc_silence_notes(void);

// An llmc_text_progress whose `user` is a time_t that starts as the time now. A terminal gets one
// line that is redrawn; a log gets a line every ten seconds.
void llmc_show_text_progress(void *user, int64_t done_bytes, int64_t total_bytes, int64_t tokens);

typedef struct llmc_token_printer {
    const llmc_tokenizer *tokenizer; // NULL: ids, with spaces between
    bool hides_controls;             // leaves out control codes but tabs and line ends
    llmc_buffer *copy;               // optional: gets all that is printed but the last line's end
    bool has_printed;
    llmc_decoder decoder;
} llmc_token_printer;

// The output is always UTF-8: other bytes become U+FFFD. False once it cannot be written.
bool llmc_print_token(llmc_token_printer *printer, int32_t token);
// Ends the text and its line.
void llmc_finish_tokens(llmc_token_printer *printer);

// A line at the bottom of a terminal that says how far a run is. A pipe never sees it. Zeroed,
// nothing is shown.
typedef struct llmc_progress {
    bool is_shown;
    double shown_at;
    double first_time; // with first_step, where this process's pace is measured from
    int64_t first_step;
    double scoring_shown_at;
} llmc_progress;

// After each step. The time left counts evaluations and saves, at their pace so far.
void llmc_progress_show(llmc_progress *progress, int64_t step, int64_t steps, double loss);
// Before each batch of a validation or an evaluation, from `done` = 0. One that takes a while
// shows the line on a terminal, and elsewhere gets a note every ten seconds.
void llmc_progress_show_scoring(llmc_progress *progress, int64_t done, int64_t total);
// Before anything else is printed.
void llmc_progress_clear(llmc_progress *progress);

#endif
