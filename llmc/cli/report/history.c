#include "llmc/cli/report/history.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/checkpoint/log.h"

#define LARGEST_STEP 1e15

typedef struct reader {
    llmc_history *history;
    llmc_json_document row;
} reader;

llmc_point llmc_last_point(const llmc_history *history, llmc_series series) {
    llmc_points points = llmc_points_of(history, series);
    return points.count ? points.at[points.count - 1] : (llmc_point){0, NAN};
}

double llmc_sum_of(llmc_points points, int64_t most, double *count) {
    double sum = *count = 0;
    for (int64_t i = llmc_max(0, points.count - most); i < points.count; i++) {
        if (!isnan(points.at[i].value)) sum += points.at[i].value, ++*count;
    }
    return sum;
}

static void drop_from(llmc_history *history, llmc_series series, double step) {
    while (history->series[series].size && llmc_last_point(history, series).step >= step) {
        history->series[series].size -= sizeof(llmc_point);
    }
}

// The logs hold fp32 values, so anything larger has overflowed.
static void add(llmc_history *history, llmc_series series, double step, double value) {
    drop_from(history, series, step);
    llmc_point point = {step, fabs(value) < 1e39 ? value : NAN};
    llmc_buffer_append(&history->series[series], &point, sizeof point);
}

// A step that is logged again ends all that followed it the first time.
static void add_step(llmc_history *history, double step, double loss) {
    for (int series = 0; series < LLMC_SERIES_COUNT; series++) drop_from(history, series, step);
    add(history, LLMC_SERIES_LOSS, step, loss);
}

// ---- Lines. Each reader says whether it understood.

static bool find_field(const char *line, const char *label, double *value) {
    const char *found = strstr(line, label);
    if (!found) return false;
    char *end;
    *value = strtod(found + strlen(label), &end);
    return end != found + strlen(label);
}

static bool read_main_line(llmc_history *history, const char *line) {
    double step, value;
    if (!find_field(line, "s:", &step) || !(step >= 0 && step < LARGEST_STEP)) return false;
    step = floor(step);
    if (find_field(line, " tel:", &value)) {
        add(history, LLMC_SERIES_VALIDATION, step, value);
    } else if (find_field(line, " eval:", &value)) {
        add(history, LLMC_SERIES_HELLASWAG, step, value);
    } else if (find_field(line, " trl:", &value)) {
        add_step(history, ++step, value); // this log counts from 0
        if (find_field(line, " lr:", &value)) add(history, LLMC_SERIES_LEARNING_RATE, step, value);
        if (find_field(line, " norm:", &value)) {
            add(history, LLMC_SERIES_GRADIENT_NORM, step, value);
        }
    } else {
        return false;
    }
    return true;
}

static double number_in(const llmc_json *row, const char *key) {
    return llmc_json_number(llmc_json_get(row, key), NAN);
}

static void read_train_row(llmc_history *history, const llmc_json *row, double step) {
    add_step(history, step, number_in(row, "loss"));
    double tokens = number_in(row, "tokens"), seconds = number_in(row, "seconds");
    double tokens_before = step == 1 ? 0 : llmc_last_point(history, LLMC_SERIES_TOKENS).value;
    add(history, LLMC_SERIES_LEARNING_RATE, step, number_in(row, "learning_rate"));
    add(history, LLMC_SERIES_GRADIENT_NORM, step, number_in(row, "gradient_norm"));
    add(history, LLMC_SERIES_TOKENS, step, tokens);
    add(history, LLMC_SERIES_SECONDS, step, seconds);
    add(history, LLMC_SERIES_THROUGHPUT, step,
        seconds > 0 ? (tokens - tokens_before) / seconds : NAN);
    if (llmc_json_get(row, "skipped")) add(history, LLMC_SERIES_SKIPPED, step, 1);
}

static bool read_row(llmc_history *history, const llmc_json *row) {
    double step = floor(number_in(row, "step"));
    if (!(step >= 0 && step < LARGEST_STEP)) return false;
    const llmc_json *event = llmc_json_get(row, "event"), *text = llmc_json_get(row, "text");
    if (llmc_json_equals(event, "train")) {
        read_train_row(history, row, step);
    } else if (llmc_json_equals(event, "validation")) {
        add(history, LLMC_SERIES_VALIDATION, step, number_in(row, "loss"));
    } else if (llmc_json_equals(event, "hellaswag")) {
        add(history, LLMC_SERIES_HELLASWAG, step, number_in(row, "accuracy"));
    } else if (llmc_json_is(text, LLMC_JSON_STRING)) {
        llmc_sample_text *sample = &history->samples[history->sample_count++ % LLMC_KEPT_SAMPLES];
        sample->step = (int64_t)step;
        sample->text.size = 0;
        llmc_buffer_append(&sample->text, text->string, text->length);
    } else {
        return event != NULL; // a later release may log more
    }
    return true;
}

static bool read_line(reader *from, const char *line, size_t length) {
    if (line[0] == 's') return read_main_line(from->history, line);
    if (line[0] != '{') return length == 0;
    return llmc_json_parse(&from->row, line, length, "", 1, NULL) == LLMC_OK &&
           read_row(from->history, from->row.root);
}

// ---- Files

// A resume may cut the file short meanwhile, which ends the reading.
static llmc_status read_lines(reader *from, const llmc_file *file, llmc_error *error) {
    char piece[LLMC_LONGEST_LOG_LINE];
    bool in_long_line = false;
    for (uint64_t start = 0; start < file->size;) {
        size_t size = (size_t)llmc_min(sizeof piece, (int64_t)(file->size - start));
        llmc_status status = llmc_file_read(file, start, piece, size, error);
        if (status != LLMC_OK) return status == LLMC_ERROR_DATA ? LLMC_OK : status;
        char *line = piece;
        for (char *end; (end = memchr(line, '\n', (size_t)(piece + size - line))); line = end + 1) {
            *end = '\0';
            from->history->unread_lines +=
                in_long_line || !read_line(from, line, (size_t)(end - line));
            in_long_line = false;
        }
        in_long_line = line == piece;
        start += in_long_line ? size : (size_t)(line - piece);
    }
    return LLMC_OK;
}

static llmc_status read_log(llmc_history *history, const char *path, llmc_error *error) {
    llmc_file file = {0};
    reader from = {.history = history};
    LLMC_TRY(llmc_file_open(&file, path, error));
    llmc_status status = read_lines(&from, &file, error);
    llmc_file_close(&file);
    llmc_json_free(&from.row);
    for (int i = 0; i < LLMC_SERIES_COUNT; i++) {
        LLMC_TRY(llmc_buffer_status(&history->series[i], error));
    }
    return status;
}

// metrics.jsonl replaces the steps that main.log has too, which are all but those that llm.c took.
static llmc_status read_folder(llmc_history *history, const char *folder, llmc_error *error) {
    static const char *const LOGS[] = {LLMC_MAIN_LOG, LLMC_METRICS_LOG, LLMC_SAMPLES_LOG};
    char path[LLMC_PATH_BYTES];
    bool found = false;
    for (size_t i = 0; i < LLMC_COUNT(LOGS); i++) {
        LLMC_TRY(llmc_path_join(path, folder, LOGS[i], error));
        if (!llmc_is_file(path)) continue;
        LLMC_TRY(read_log(history, path, error));
        found = true;
    }
    if (!found) {
        return LLMC_FAIL(
            error, LLMC_ERROR_FILE,
            "%s: is not a run folder: it has no " LLMC_METRICS_LOG " or " LLMC_MAIN_LOG, folder);
    }
    LLMC_TRY(llmc_path_join(path, folder, LLMC_RUN_FILE, error));
    return llmc_is_file(path) ? llmc_json_load(&history->run, path, LLMC_MIB, error) : LLMC_OK;
}

llmc_status llmc_history_read(llmc_history *history, const char *path, llmc_error *error) {
    if (llmc_is_folder(path)) return read_folder(history, path, error);
    LLMC_TRY(read_log(history, path, error));
    if (history->series[LLMC_SERIES_LOSS].size || history->series[LLMC_SERIES_VALIDATION].size) {
        return LLMC_OK;
    }
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s: has no line of a " LLMC_MAIN_LOG " or a " LLMC_METRICS_LOG, path);
}

void llmc_history_free(llmc_history *history) {
    for (int i = 0; i < LLMC_SERIES_COUNT; i++) llmc_buffer_free(&history->series[i]);
    for (int i = 0; i < LLMC_KEPT_SAMPLES; i++) llmc_buffer_free(&history->samples[i].text);
    llmc_json_free(&history->run);
}
