// Several runs on one page: their results, their losses by tokens and by seconds, and the flags in
// which they differ.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/cli/report/chart.h"
#include "llmc/cli/report/format.h"
#include "llmc/cli/report/page.h"

typedef struct comparison {
    llmc_buffer *page;
    const llmc_history *runs;
    char *const *names;
    int count;
} comparison;

static void write_key(const comparison *c, int run) {
    llmc_buffer_printf(c->page, "<span class=\"key\" style=\"%s\">", llmc_color_style(run).text);
    llmc_html_text(c->page, c->names[run], strlen(c->names[run]));
    llmc_buffer_printf(c->page, "</span>");
}

static void write_results(const comparison *c) {
    llmc_buffer_printf(c->page, "<section id=\"runs\"><table>\n<tr><th>Run</th><th>Steps</th>"
                                "<th>Tokens</th><th>Time in steps</th><th>Training loss</th>"
                                "<th>Validation loss</th></tr>\n");
    for (int run = 0; run < c->count; run++) {
        const llmc_history *history = &c->runs[run];
        llmc_point loss = llmc_last_point(history, LLMC_SERIES_LOSS);
        double timed,
            seconds = llmc_sum_of(llmc_points_of(history, LLMC_SERIES_SECONDS), INT64_MAX, &timed);
        llmc_buffer_printf(c->page, "<tr><td>");
        write_key(c, run);
        llmc_buffer_printf(
            c->page, "</td><td>%s</td><td>%s</td><td>%s</td><td>%s</td><td>%s</td></tr>\n",
            llmc_grouped(loss.step).text,
            llmc_brief(llmc_last_point(history, LLMC_SERIES_TOKENS).value, 3).text,
            llmc_duration(timed > 0 ? seconds : NAN).text, llmc_brief(loss.value, 4).text,
            llmc_brief(llmc_last_point(history, LLMC_SERIES_VALIDATION).value, 4).text);
    }
    llmc_buffer_printf(c->page, "</table></section>\n");
}

// ---- Curves

typedef enum axis { BY_TOKENS, BY_SECONDS, BY_STEPS, AXES } axis;

// Appends a series with each step replaced by the tokens or seconds so far, where the log has them.
static void move_to_axis(const llmc_history *history, llmc_series series, axis by,
                         llmc_buffer *moved) {
    llmc_points points = llmc_points_of(history, series);
    llmc_points clock =
        llmc_points_of(history, by == BY_TOKENS ? LLMC_SERIES_TOKENS : LLMC_SERIES_SECONDS);
    double step = clock.count ? 0 : NAN, so_far = 0;
    for (int64_t i = 0, next = 0; i < points.count; i++) {
        llmc_point point = points.at[i];
        for (; next < clock.count && clock.at[next].step <= point.step; next++) {
            double value = clock.at[next].value;
            if (!(value >= 0)) continue;
            step = clock.at[next].step;
            so_far = by == BY_TOKENS ? value : so_far + value;
        }
        if (by != BY_STEPS && step != point.step) continue;
        if (by != BY_STEPS) point.step = so_far;
        llmc_buffer_append(moved, &point, sizeof point);
    }
}

static llmc_status write_losses(const comparison *c, llmc_series series, axis by,
                                llmc_error *error) {
    static const char *const UNITS[AXES] = {"tokens", "seconds", "steps"};
    llmc_buffer *curves = calloc((size_t)c->count, sizeof *curves);
    if (!curves) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of memory for the report");
    llmc_status status = LLMC_OK;
    for (int run = 0; run < c->count && status == LLMC_OK; run++) {
        move_to_axis(&c->runs[run], series, by, &curves[run]);
        status = llmc_buffer_status(&curves[run], error);
    }
    llmc_write_overlay(c->page, series == LLMC_SERIES_LOSS ? "Training" : "Validation", UNITS[by],
                       curves, c->count);
    for (int run = 0; run < c->count; run++) llmc_buffer_free(&curves[run]);
    free(curves);
    return status;
}

// llm.c's log has neither tokens nor seconds, so such a run adds charts by steps.
static llmc_status write_charts(const comparison *c, llmc_error *error) {
    axis last = BY_SECONDS;
    for (const llmc_history *run = c->runs; run < c->runs + c->count; run++) {
        if (run->series[LLMC_SERIES_TOKENS].size < run->series[LLMC_SERIES_LOSS].size)
            last = BY_STEPS;
    }
    llmc_buffer_printf(c->page, "<div id=\"charts\">\n");
    for (axis by = BY_TOKENS; by <= last; by++) {
        LLMC_TRY(write_losses(c, LLMC_SERIES_LOSS, by, error));
        LLMC_TRY(write_losses(c, LLMC_SERIES_VALIDATION, by, error));
    }
    llmc_buffer_printf(c->page, "</div>\n");
    return LLMC_OK;
}

// ---- Flags

static const llmc_json *first_flag(const llmc_history *history) {
    return llmc_json_first(llmc_json_get(history->run.root, "flags"));
}

// Runs that stored no flags have no say.
static bool is_common(const comparison *c, const char *word) {
    for (const llmc_history *run = c->runs; run < c->runs + c->count; run++) {
        const llmc_json *flag = first_flag(run);
        if (!flag) continue;
        while (flag && !llmc_json_equals(flag, word)) flag = llmc_json_next(flag);
        if (!flag) return false;
    }
    return true;
}

static void write_differences(const comparison *c) {
    llmc_buffer_printf(c->page, "<section id=\"differences\"><h2>Flags that differ</h2><table>\n");
    for (int run = 0; run < c->count; run++) {
        const llmc_json *flag = first_flag(&c->runs[run]);
        llmc_buffer_printf(c->page, "<tr><td>");
        write_key(c, run);
        llmc_buffer_printf(c->page, "</td><td>%s", flag ? "" : "not stored");
        for (; flag; flag = llmc_json_next(flag)) {
            const char *word = llmc_json_string(flag, NULL);
            if (!word || is_common(c, word)) continue;
            llmc_buffer_printf(c->page, "<code>");
            llmc_html_text(c->page, word, strlen(word));
            llmc_buffer_printf(c->page, "</code> ");
        }
        llmc_buffer_printf(c->page, "</td></tr>\n");
    }
    llmc_buffer_printf(c->page, "</table></section>\n");
}

llmc_status llmc_write_comparison(llmc_buffer *page, const llmc_history *runs, char *const *names,
                                  int count, llmc_error *error) {
    comparison c = {page, runs, names, count};
    llmc_begin_page(page, "Runs compared");
    write_results(&c);
    LLMC_TRY(write_charts(&c, error));
    write_differences(&c);
    llmc_end_page(page, "Seconds are those in training steps. In a long run, a line is the mean of "
                        "nearby steps. A run's first tenth may lie above the scale.");
    return LLMC_OK;
}
