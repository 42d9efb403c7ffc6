#include "llmc/cli/report/page.h"

#include <math.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/cli/report/chart.h"
#include "llmc/cli/report/format.h"
#include "llmc/llmc.h"

enum { RECENT_STEPS = 100, OPEN_SAMPLES = 2 };

static void add_string(llmc_buffer *page, const llmc_json *string) {
    if (llmc_json_is(string, LLMC_JSON_STRING)) {
        llmc_html_text(page, string->string, string->length);
    }
}

static double recent_mean(const llmc_history *history, llmc_series series) {
    double count, sum = llmc_sum_of(llmc_points_of(history, series), RECENT_STEPS, &count);
    return count > 0 ? sum / count : NAN;
}

// ---- The top

static void write_status(llmc_buffer *page, const llmc_history *history) {
    double done = llmc_last_point(history, LLMC_SERIES_LOSS).step;
    double planned = llmc_json_number(llmc_json_get(history->run.root, "steps"), 0);
    double left = (planned - done) * recent_mean(history, LLMC_SERIES_SECONDS);
    llmc_buffer_printf(page, "<p id=\"status\">");
    if (done < planned) {
        llmc_buffer_printf(page, "Step %s of %s", llmc_grouped(done).text,
                           llmc_grouped(planned).text);
        if (left > 0) llmc_buffer_printf(page, ", with about %s to go", llmc_duration(left).text);
    } else {
        llmc_buffer_printf(page, "%s%s step%s", planned > 0 ? "Finished: " : "",
                           llmc_grouped(done).text, done == 1 ? "" : "s");
    }
    int64_t skipped = llmc_points_of(history, LLMC_SERIES_SKIPPED).count;
    if (skipped) {
        llmc_buffer_printf(page, ". Skipped updates: %s", llmc_grouped((double)skipped).text);
    }
    if (history->unread_lines) {
        llmc_buffer_printf(page, ". Unreadable log lines: %s",
                           llmc_grouped((double)history->unread_lines).text);
    }
    llmc_buffer_printf(page, "</p>\n");
}

static void write_figures(llmc_buffer *page, const llmc_history *history) {
    double timed,
        seconds = llmc_sum_of(llmc_points_of(history, LLMC_SERIES_SECONDS), INT64_MAX, &timed);
    double loss = llmc_last_point(history, LLMC_SERIES_LOSS).value;
    double validation = llmc_last_point(history, LLMC_SERIES_VALIDATION).value;
    double accuracy = llmc_last_point(history, LLMC_SERIES_HELLASWAG).value;
    double tokens = llmc_last_point(history, LLMC_SERIES_TOKENS).value;
    double throughput = recent_mean(history, LLMC_SERIES_THROUGHPUT);
    const struct {
        const char *label;
        bool is_known;
        llmc_figure value;
    } figures[] = {{"Training loss", history->series[LLMC_SERIES_LOSS].size, llmc_brief(loss, 4)},
                   {"Validation loss", !isnan(validation), llmc_brief(validation, 4)},
                   {"HellaSwag", !isnan(accuracy), llmc_brief(accuracy, 3)},
                   {"Tokens", !isnan(tokens), llmc_brief(tokens, 3)},
                   {"Tokens a second", !isnan(throughput), llmc_brief(throughput, 3)},
                   {"Time in steps", timed > 0, llmc_duration(seconds)}};
    llmc_buffer_printf(page, "<dl id=\"figures\">");
    for (size_t i = 0; i < LLMC_COUNT(figures); i++) {
        if (!figures[i].is_known) continue;
        llmc_buffer_printf(page, "<div><dt>%s</dt><dd>%s</dd></div>", figures[i].label,
                           figures[i].value.text);
    }
    llmc_buffer_printf(page, "</dl>\n");
}

static void write_charts(llmc_buffer *page, const llmc_history *history) {
    llmc_chart charts[] = {{"loss", "Loss", llmc_points_of(history, LLMC_SERIES_LOSS),
                            llmc_points_of(history, LLMC_SERIES_VALIDATION), "training",
                            "validation", .settles = true},
                           {"learning-rate", "Learning rate",
                            llmc_points_of(history, LLMC_SERIES_LEARNING_RATE), .from_zero = true},
                           {"gradient-norm", "Gradient norm",
                            llmc_points_of(history, LLMC_SERIES_GRADIENT_NORM), .settles = true},
                           {"throughput", "Tokens a second",
                            llmc_points_of(history, LLMC_SERIES_THROUGHPUT), .from_zero = true},
                           {"hellaswag", "HellaSwag accuracy",
                            .marked = llmc_points_of(history, LLMC_SERIES_HELLASWAG)}};
    double last_step = 0;
    for (int series = 0; series < LLMC_SERIES_COUNT; series++) {
        last_step = fmax(last_step, llmc_last_point(history, series).step);
    }
    llmc_buffer_printf(page, "<div id=\"charts\">\n");
    for (size_t i = 0; i < LLMC_COUNT(charts); i++) {
        charts[i].last_step = last_step;
        llmc_write_chart(page, &charts[i]);
    }
    llmc_buffer_printf(page, "</div>\n");
}

// ---- Memory

static double bytes_in(const llmc_json *memory, const char *key) {
    return llmc_json_number(llmc_json_get(memory, key), 0);
}

static void write_bar(llmc_buffer *page, const char *kind, const char *label, double bytes,
                      double widest) {
    if (!(bytes > 0 && bytes <= widest)) return;
    llmc_buffer_printf(page,
                       "<tr class=\"%s\"><th>%s</th><td><b style=\"width:%.2f%%\"></b></td>"
                       "<td>%s</td></tr>\n",
                       kind, label, 100 * bytes / widest, llmc_byte_size(bytes).text);
}

static void write_saving(llmc_buffer *page, const llmc_json *memory, double total, double full) {
    const llmc_json *head = llmc_json_get(memory, "head");
    llmc_buffer_printf(page, "<p>");
    if (full > total) {
        llmc_buffer_printf(page, "The ");
        add_string(page, head);
        llmc_buffer_printf(page, " head saved <strong>%s</strong>, %.0f%% of the memory. ",
                           llmc_byte_size(full - total).text, 100 * (full - total) / full);
    } else if (llmc_json_equals(head, "full")) {
        llmc_buffer_printf(page, "The head holds all the logits. ");
    } else {
        llmc_buffer_printf(page, "At this size the head saves no memory. ");
    }
    llmc_buffer_printf(page, "It works in %s of the scratch, and whole logits take %s.</p>",
                       llmc_byte_size(bytes_in(memory, "head_workspace_bytes")).text,
                       llmc_byte_size(bytes_in(memory, "whole_logits_bytes")).text);
}

static void write_memory(llmc_buffer *page, const llmc_json *memory) {
    static const char *const PARTS[][2] = {
        {"weights_bytes", "Weights"},         {"master_weights_bytes", "Master weights"},
        {"gradients_bytes", "Gradients"},     {"moments_bytes", "Optimizer moments"},
        {"activations_bytes", "Activations"}, {"scratch_bytes", "Scratch"}};
    double total = bytes_in(memory, "total_bytes");
    double full = bytes_in(memory, "total_with_full_head_bytes"), widest = fmax(total, full);
    if (total <= 0) return;
    llmc_buffer_printf(page, "<section id=\"memory\"><h2>Memory</h2><table>\n");
    for (size_t i = 0; i < LLMC_COUNT(PARTS); i++) {
        write_bar(page, "curve", PARTS[i][1], bytes_in(memory, PARTS[i][0]), widest);
    }
    write_bar(page, "curve total", "Total", total, widest);
    if (full > total) write_bar(page, "unspent", "With whole logits", full, widest);
    llmc_buffer_printf(page, "</table>");
    write_saving(page, memory, total, full);
    llmc_buffer_printf(page, "</section>\n");
}

// ---- Settings and samples

static void write_settings(llmc_buffer *page, const llmc_json *run) {
    const llmc_json *settings = llmc_json_get(run, "settings");
    const llmc_json *flag = llmc_json_first(llmc_json_get(run, "flags"));
    if (!llmc_json_is(settings, LLMC_JSON_OBJECT)) return;
    llmc_buffer_printf(page, "<section id=\"settings\"><h2>Settings</h2><table>\n");
    for (const llmc_json *row = llmc_json_first(settings); row; row = llmc_json_next(row)) {
        llmc_buffer_printf(page, "<tr><th>");
        llmc_html_text(page, row->key, row->key_length);
        llmc_buffer_printf(page, "</th><td>");
        add_string(page, row);
        llmc_buffer_printf(page, "</td></tr>\n");
    }
    llmc_buffer_printf(page, "</table>");
    if (flag) {
        llmc_buffer_printf(page, "<details><summary>Every flag</summary><pre>");
        for (; flag; flag = llmc_json_next(flag)) {
            llmc_buffer_printf(page, "\n");
            add_string(page, flag);
        }
        llmc_buffer_printf(page, "</pre></details>");
    }
    llmc_buffer_printf(page, "</section>\n");
}

static void write_samples(llmc_buffer *page, const llmc_history *history) {
    int64_t count = history->sample_count, shown = llmc_min(count, LLMC_KEPT_SAMPLES);
    if (count == 0) return;
    llmc_buffer_printf(page, "<section id=\"samples\"><h2>Samples</h2>\n");
    for (int64_t age = 0; age < shown; age++) {
        const llmc_sample_text *sample = &history->samples[(count - 1 - age) % LLMC_KEPT_SAMPLES];
        // A browser drops the first line break in a <pre>.
        llmc_buffer_printf(page, "<details%s><summary>Step %s</summary><pre>\n",
                           age < OPEN_SAMPLES ? " open" : "",
                           llmc_grouped((double)sample->step).text);
        if (sample->text.size) llmc_html_text(page, sample->text.bytes, sample->text.size);
        llmc_buffer_printf(page, "</pre></details>\n");
    }
    if (count > shown) {
        llmc_buffer_printf(page, "<p>samples.jsonl has all %s.</p>",
                           llmc_grouped((double)count).text);
    }
    llmc_buffer_printf(page, "</section>\n");
}

// ---- The page

void llmc_begin_page(llmc_buffer *page, const char *title) {
    llmc_buffer_printf(page, "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
                             "<meta name=\"viewport\" content=\"width=device-width, "
                             "initial-scale=1\">\n" LLMC_PAGE_POLICY "\n<title>");
    llmc_html_text(page, title, strlen(title));
    llmc_buffer_printf(page, "</title>\n<style>%s</style></head>\n<body><h1>", llmc_page_style);
    llmc_html_text(page, title, strlen(title));
    llmc_buffer_printf(page, "</h1>\n");
}

void llmc_end_page(llmc_buffer *page, const char *note) {
    llmc_buffer_printf(page, "<footer>%s Made by llmc " LLMC_VERSION ".</footer></body></html>\n",
                       note);
}

void llmc_write_page(llmc_buffer *page, const llmc_history *history, const char *title) {
    llmc_begin_page(page, title);
    write_status(page, history);
    write_figures(page, history);
    write_charts(page, history);
    write_memory(page, llmc_json_get(history->run.root, "memory"));
    write_samples(page, history);
    write_settings(page, history->run.root);
    llmc_end_page(page, "Curves run over the steps. In a long run, a line is the mean of nearby "
                        "steps, and its band is their range.");
}
