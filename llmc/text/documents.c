#include "llmc/text/documents.h"

#include <sys/stat.h>

#include "llmc/text/rows.h"
#include "llmc/text/unicode.h"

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
        if (input->at_end) return LLMC_OK;
        llmc_input_drop(input, taken);
        LLMC_TRY(llmc_input_read_more(input, error));
        queue->done_bytes = input->bytes_read;
    }
}

// Whether the text starts with {" or [{", apart from white space.
static bool starts_like_rows(const llmc_buffer *head) {
    const char *end = head->bytes + head->size, *at = llmc_skip_space(head->bytes, end);
    if (at < end && *at == '[') at = llmc_skip_space(at + 1, end);
    if (at == end || *at != '{') return false;
    at = llmc_skip_space(at + 1, end);
    return at < end && *at == '"';
}

// 0 if any input is a pipe, whose size is not known.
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
    llmc_file_type type = llmc_type_of(path);
    bool looks_like_rows = starts_like_rows(&input->text);
    llmc_error *warning = queue->job->warning;
    bool may_warn = warning && !warning->message[0];
    if (may_warn && type == LLMC_TYPE_ROWS && input->text.size == 0) {
        llmc_set_message(warning, "%s: is empty", path);
    }
    if (type == LLMC_TYPE_ROWS || (type == LLMC_TYPE_NONE && looks_like_rows)) {
        return llmc_queue_rows(queue, input, error);
    }
    if (may_warn && looks_like_rows) {
        llmc_set_message(warning,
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
    llmc_input input = {.encoding = job->encoding, .takes_any_bytes = job->takes_any_bytes};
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
