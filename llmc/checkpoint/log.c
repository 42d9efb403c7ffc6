#include "llmc/checkpoint/log.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/checkpoint/events.h"
#include "llmc/checkpoint/run_folder.h"
#include "llmc/io/json.h"

#define MAIN_START "s:"
#define METRICS_START "{\"step\": "
#define TRAIN_EVENT ", \"event\": \"train\""

// Escaped, a byte may take six.
enum { LONGEST_SAMPLE = LLMC_LONGEST_LOG_LINE / 8 };

// ---- Whose files they are

// How each log's lines start, for sscanf. A match gets as far as the %n.
static const struct {
    const char *name, *start;
} TEXT_LOGS[] = {
    {LLMC_MAIN_LOG, MAIN_START "%*[0-9] %*[a-z]:%n"},
    {LLMC_METRICS_LOG, METRICS_START "%*[0-9], \"event\": \"%n"},
    {LLMC_SAMPLES_LOG, METRICS_START "%*[0-9], \"text\": \"%n"},
};

static bool has_bytes(const char *folder, const char *name) {
    char path[LLMC_PATH_BYTES];
    struct stat facts;
    return llmc_path_join(path, folder, name, NULL) == LLMC_OK && stat(path, &facts) == 0 &&
           facts.st_size > 0;
}

bool llmc_log_exists(const char *folder) {
    for (size_t i = 0; i < LLMC_COUNT(TEXT_LOGS); i++) {
        if (has_bytes(folder, TEXT_LOGS[i].name)) return true;
    }
    return false;
}

// `start` is a row's of TEXT_LOGS. A full disk may have cut the first line, and a power failure may
// have left it as zeros: then the text ends while it still matches, which sscanf gives as EOF.
static bool starts_as_log(const char *text, const char *start) {
    int matched = 0;
    return sscanf(text, start, &matched) == EOF ? !strchr(text, '\n') : matched > 0;
}

static bool is_run_file(const char *path) {
    llmc_json_document run = {0};
    bool is_ours = llmc_json_load(&run, path, LLMC_JSON_MAX_BYTES, NULL) == LLMC_OK &&
                   llmc_json_get(llmc_json_get(run.root, "settings"), "llmc");
    llmc_json_free(&run);
    return is_ours;
}

llmc_status llmc_log_check_owner(const char *folder, llmc_error *error) {
    // A run makes main.log first. Without it or a checkpoint, a likeness to our rows is chance.
    bool had_run = llmc_has_file(folder, LLMC_MAIN_LOG) || llmc_is_run_folder(folder);
    char path[LLMC_PATH_BYTES], text[64];
    for (size_t i = 0, size; i < LLMC_COUNT(TEXT_LOGS); i++) {
        LLMC_TRY(llmc_path_join(path, folder, TEXT_LOGS[i].name, error));
        if (!llmc_exists(path)) continue;
        LLMC_TRY(llmc_read_head(path, text, sizeof text, &size, error));
        if (size == 0 || (had_run && starts_as_log(text, TEXT_LOGS[i].start))) continue;
        return LLMC_FAIL(error, LLMC_ERROR_FILE, LLMC_FOREIGN_FILE_MESSAGE, folder,
                         TEXT_LOGS[i].name);
    }
    LLMC_TRY(llmc_path_join(path, folder, LLMC_RUN_FILE, error));
    if (!has_bytes(folder, LLMC_RUN_FILE) || is_run_file(path)) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, LLMC_FOREIGN_FILE_MESSAGE, folder, LLMC_RUN_FILE);
}

// ---- Going back

// The steps that were done before a line's event, or -1 for a line that is not ours.
static int64_t steps_before(const char *line) {
    const char *start = line[0] == '{' ? METRICS_START : MAIN_START;
    if (strncmp(line, start, strlen(start)) != 0) return -1;
    char *rest;
    int64_t step = strtoll(line + strlen(start), &rest, 10);
    return step > 0 && strncmp(rest, TRAIN_EVENT, strlen(TRAIN_EVENT)) == 0 ? step - 1 : step;
}

// Finds the end of the last whole line before the first from `step` on.
static llmc_status measure_kept(const llmc_file *file, int64_t step, uint64_t *kept,
                                llmc_error *error) {
    char piece[LLMC_LONGEST_LOG_LINE];
    for (*kept = 0;;) {
        size_t size = (size_t)llmc_min(sizeof piece, (int64_t)(file->size - *kept));
        LLMC_TRY(llmc_file_read(file, *kept, piece, size, error));
        char *line = piece;
        for (char *end; (end = memchr(line, '\n', (size_t)(piece + size - line))); line = end + 1) {
            *end = '\0';
            if (steps_before(line) >= step) return LLMC_OK;
            *kept += (uint64_t)(end + 1 - line);
        }
        if (line == piece) return LLMC_OK;
    }
}

static llmc_status open_from(llmc_file *file, const char *folder, const char *name, int64_t step,
                             llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, name, error));
    LLMC_TRY(llmc_file_open_to_append(file, path, error));
    if (file->size == 0) return LLMC_OK;
    llmc_file old = {0};
    LLMC_TRY(llmc_file_open(&old, path, error));
    uint64_t kept;
    llmc_status status = measure_kept(&old, step, &kept, error);
    llmc_file_close(&old);
    if (status != LLMC_OK || ftruncate(file->descriptor, (off_t)kept) == 0) return status;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: cannot cut it back to step %" PRId64, path, step);
}

llmc_status llmc_log_open(llmc_log *log, const char *folder, int64_t step, llmc_error *error) {
    LLMC_TRY(open_from(&log->main, folder, LLMC_MAIN_LOG, step, error));
    LLMC_TRY(open_from(&log->metrics, folder, LLMC_METRICS_LOG, step, error));
    LLMC_TRY(open_from(&log->samples, folder, LLMC_SAMPLES_LOG, step, error));
    return llmc_events_open(&log->events, folder, step, error);
}

llmc_status llmc_log_sync(llmc_log *log, llmc_error *error) {
    if (!log->main.is_open) return LLMC_OK;
    LLMC_TRY(llmc_file_sync(&log->main, error));
    LLMC_TRY(llmc_file_sync(&log->metrics, error));
    LLMC_TRY(llmc_file_sync(&log->samples, error));
    return llmc_file_sync(&log->events, error);
}

void llmc_log_close(llmc_log *log) {
    llmc_file_close(&log->main);
    llmc_file_close(&log->metrics);
    llmc_file_close(&log->samples);
    llmc_file_close(&log->events);
}

// ---- Writing

static void add_number(llmc_buffer *row, const char *key, double number) {
    llmc_buffer_printf(row, ", \"%s\": ", key);
    llmc_json_write_number(row, number);
}

static llmc_status put(llmc_file *file, const llmc_buffer *line, llmc_error *error) {
    LLMC_TRY(llmc_buffer_status(line, error));
    return file->is_open ? llmc_file_write(file, line->bytes, line->size, error) : LLMC_OK;
}

// Ends, writes and frees a line for main.log and one for metrics.jsonl.
static llmc_status put_both(llmc_log *log, llmc_buffer *line, llmc_buffer *row, llmc_error *error) {
    llmc_buffer_printf(line, "\n");
    llmc_buffer_printf(row, "}\n");
    llmc_status status = put(&log->main, line, error);
    if (status == LLMC_OK) status = put(&log->metrics, row, error);
    llmc_buffer_free(line);
    llmc_buffer_free(row);
    return status;
}

llmc_status llmc_log_step(llmc_log *log, const llmc_step_record *record, llmc_error *error) {
    static const char *const REASONS[] = {[LLMC_SKIPPED_NON_FINITE] = "non_finite",
                                          [LLMC_SKIPPED_LOSS_OUTLIER] = "loss_outlier",
                                          [LLMC_SKIPPED_GRADIENT_OUTLIER] = "gradient_outlier"};
    llmc_buffer line = {0}, row = {0};
    llmc_buffer_printf(&line, MAIN_START "%" PRId64 " trl:%.4f lr:%.6f norm:%.2f", record->step - 1,
                       record->loss, record->learning_rate, record->gradient_norm);
    llmc_buffer_printf(&row, METRICS_START "%" PRId64 TRAIN_EVENT ", \"tokens\": %" PRId64,
                       record->step, record->tokens);
    add_number(&row, "loss", record->loss);
    add_number(&row, "gradient_norm", record->gradient_norm);
    add_number(&row, "learning_rate", record->learning_rate);
    if (record->skipped) {
        llmc_buffer_printf(&row, ", \"skipped\": \"%s\"", REASONS[record->skipped]);
    }
    add_number(&row, "seconds", record->seconds);
    LLMC_TRY(put_both(log, &line, &row, error));
    const llmc_scalar scalars[] = {{LLMC_TRAIN_TAG "loss", record->loss},
                                   {LLMC_TRAIN_TAG "gradient_norm", record->gradient_norm},
                                   {LLMC_TRAIN_TAG "learning_rate", record->learning_rate},
                                   {LLMC_TRAIN_TAG "tokens", (double)record->tokens},
                                   {LLMC_TRAIN_TAG "seconds", record->seconds}};
    return llmc_events_write(&log->events, record->step, scalars, LLMC_COUNT(scalars), error);
}

static llmc_status log_evaluation(llmc_log *log, int64_t step, const char *label, const char *event,
                                  const char *key, double value, llmc_error *error) {
    llmc_buffer line = {0}, row = {0};
    llmc_buffer_printf(&line, MAIN_START "%" PRId64 " %s:%.4f", step, label, value);
    llmc_buffer_printf(&row, METRICS_START "%" PRId64 ", \"event\": \"%s\"", step, event);
    add_number(&row, key, value);
    LLMC_TRY(put_both(log, &line, &row, error));
    char tag[32];
    snprintf(tag, sizeof tag, "%s/%s", event, key);
    return llmc_events_write(&log->events, step, &(llmc_scalar){tag, value}, 1, error);
}

llmc_status llmc_log_validation(llmc_log *log, int64_t step, double loss, llmc_error *error) {
    return log_evaluation(log, step, "tel", "validation", "loss", loss, error);
}

llmc_status llmc_log_hellaswag(llmc_log *log, int64_t step, double accuracy, llmc_error *error) {
    return log_evaluation(log, step, "eval", "hellaswag", "accuracy", accuracy, error);
}

llmc_status llmc_log_sample(llmc_log *log, int64_t step, const char *text, size_t size,
                            llmc_error *error) {
    llmc_buffer row = {0};
    llmc_buffer_printf(&row, METRICS_START "%" PRId64 ", \"text\": ", step);
    llmc_json_write_string(&row, size ? text : "", (size_t)llmc_min((int64_t)size, LONGEST_SAMPLE));
    llmc_buffer_printf(&row, "}\n");
    llmc_status status = put(&log->samples, &row, error);
    llmc_buffer_free(&row);
    return status;
}
