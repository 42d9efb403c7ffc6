#include "llmc/cli/progress.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "llmc/base/clock.h"
#include "llmc/cli/report/format.h"

#define ERASE_REST "\033[K"
#define REDRAW_SECONDS 0.1

enum { BAR_WIDTH = 20, USUAL_COLUMNS = 80 };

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

void llmc_progress_show(llmc_progress *progress, int64_t step, int64_t steps, double loss) {
    double now = llmc_seconds();
    if (progress->first_step == 0) {
        progress->first_step = step;
        progress->first_time = now;
    }
    if ((progress->is_shown && now - progress->shown_at < REDRAW_SECONDS) || !can_redraw()) return;
    char bar[BAR_WIDTH + 1] = "", left[48] = "", line[160];
    for (int i = 0; i < BAR_WIDTH; i++) bar[i] = i < BAR_WIDTH * step / steps ? '#' : '.';
    if (step > progress->first_step) {
        double pace = (now - progress->first_time) / (double)(step - progress->first_step);
        snprintf(left, sizeof left, " | %s left",
                 llmc_duration(pace * (double)(steps - step)).text);
    }
    snprintf(line, sizeof line, "[%s] %" PRId64 "/%" PRId64 "%s | loss %.4f", bar, step, steps,
             left, loss);
    // A line that wraps cannot be drawn over.
    fprintf(stderr, "\r%.*s" ERASE_REST, terminal_columns() - 1, line);
    progress->is_shown = true;
    progress->shown_at = now;
}

void llmc_progress_clear(llmc_progress *progress) {
    if (progress->is_shown) fputs("\r" ERASE_REST, stderr);
    progress->is_shown = false;
}
