#include "llmc/text/documents.h"

#include <inttypes.h>
#include <strings.h>
#include <sys/stat.h>

#include "llmc/base/file.h"
#include "llmc/text/rows.h"
#include "llmc/text/unicode.h"

static bool may_warn(const llmc_error *warning) { return warning && !warning->message[0]; }

static void warn_of_stray_bytes(const llmc_input *input, size_t length, llmc_error *warning) {
    if (!may_warn(warning)) return;
    const char *text = input->text.bytes, *stray = llmc_find_stray_byte(text, text + length);
    if (stray == text + length) return;
    llmc_set_message(warning,
                     "%s:%" PRId64 ": byte 0x%02X is not UTF-8, and is kept as it is; if the file "
                     "has another encoding, convert it with iconv",
                     input->name, input->line + llmc_count_lines(text, (size_t)(stray - text)),
                     (uint8_t)*stray);
}

static void begin_plain_text(llmc_queue *queue) {
    llmc_queue_begin(queue, false);
    llmc_queue_token(queue, queue->job->tokenizer->info.delimiter);
}

static llmc_status queue_plain_file(llmc_queue *queue, llmc_input *input, llmc_error *error) {
    if (input->text.size > 0) begin_plain_text(queue);
    for (;;) {
        size_t taken = input->text.size;
        LLMC_TRY(
            llmc_queue_text(queue, input->text.bytes, taken, input->at_end ? NULL : &taken, error));
        warn_of_stray_bytes(input, taken, queue->job->warning);
        if (input->at_end) return LLMC_OK;
        llmc_input_drop(input, taken);
        LLMC_TRY(llmc_input_read_more(input, error));
        queue->done_bytes = input->bytes_read;
    }
}

// As {" or [{" does.
static bool starts_like_rows(const llmc_buffer *head) {
    const char *end = head->bytes + head->size, *at = llmc_skip_space(head->bytes, end);
    if (at < end && *at == '[') at = llmc_skip_space(at + 1, end);
    if (at == end || *at != '{') return false;
    at = llmc_skip_space(at + 1, end);
    return at < end && *at == '"';
}

static bool names_rows(const char *extension) {
    return !strcasecmp(extension, ".jsonl") || !strcasecmp(extension, ".ndjson") ||
           !strcasecmp(extension, ".json") || !strcasecmp(extension, ".jsonlines");
}

// 0 if a pipe hides it.
static int64_t total_bytes(char *const *paths, int64_t count) {
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++) {
        struct stat facts;
        if (stat(paths[i], &facts) != 0 || !S_ISREG(facts.st_mode)) return 0;
        total += facts.st_size;
    }
    return total;
}

static llmc_status queue_file(llmc_queue *queue, llmc_input *input, const char *path,
                              llmc_error *error) {
    LLMC_TRY(llmc_input_open(input, path, error));
    queue->name = input->name;
    queue->done_bytes = input->bytes_read;
    const char *extension = strrchr(llmc_path_name(path), '.');
    bool looks_like_rows = starts_like_rows(&input->text);
    if (extension ? names_rows(extension) : looks_like_rows) {
        return llmc_queue_rows(queue, input, error);
    }
    if (looks_like_rows && may_warn(queue->job->warning)) {
        llmc_set_message(queue->job->warning,
                         "%s: is read as plain text; if it holds JSON rows, name it .jsonl", path);
    }
    return queue_plain_file(queue, input, error);
}

// Frees the queue whatever happens, and passes on a failed `status`.
static llmc_status finish(llmc_queue *queue, llmc_status status, llmc_error *error) {
    const llmc_text_job *job = queue->job;
    queue->total_bytes = queue->done_bytes;
    if (status == LLMC_OK) status = llmc_queue_flush(queue, error);
    if (status == LLMC_OK && job->progress) {
        job->progress(job->progress_user, queue->done_bytes, queue->total_bytes, queue->tokens);
    }
    llmc_queue_free(queue);
    return status;
}

llmc_status llmc_tokenize_files(const llmc_text_job *job, char *const *paths, int64_t count,
                                llmc_error *error) {
    LLMC_TRY(llmc_require_encoding(job->tokenizer, error));
    llmc_queue queue = {.job = job, .total_bytes = total_bytes(paths, count)};
    llmc_input input = {0};
    llmc_status status = LLMC_OK;
    for (; queue.next.file < count && status == LLMC_OK; queue.next.file++) {
        status = queue_file(&queue, &input, paths[queue.next.file], error);
    }
    llmc_input_free(&input);
    return finish(&queue, status, error);
}

llmc_status llmc_tokenize_text(const llmc_text_job *job, const char *name, const char *text,
                               size_t length, llmc_error *error) {
    LLMC_TRY(llmc_require_encoding(job->tokenizer, error));
    llmc_queue queue = {.job = job, .name = name};
    queue.done_bytes = queue.total_bytes = (int64_t)length;
    if (length > 0) begin_plain_text(&queue);
    return finish(&queue, llmc_queue_text(&queue, text, length, NULL, error), error);
}
