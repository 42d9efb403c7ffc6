#include "llmc/text/queue.h"

enum { TASK_BYTES = 64 << 10 };

typedef struct piece {
    llmc_token_run run;
    size_t length; // in the task's text
    int32_t token; // instead of text, or -1
    llmc_place place;
    bool is_plain;
} piece;

static size_t task_bytes(const llmc_queue_task *task) {
    return task->text.size + task->pieces.size;
}

static void encode_task(const llmc_tokenizer *tokenizer, llmc_queue_task *task) {
    llmc_encoder encoder = {0};
    piece *pieces = (piece *)task->pieces.bytes;
    const char *text = task->text.bytes;
    for (size_t i = 0; i < task->pieces.size / sizeof *pieces; i++) {
        size_t before = task->ids.size;
        if (pieces[i].token >= 0) {
            llmc_buffer_append(&task->ids, &pieces[i].token, sizeof(int32_t));
        } else if (pieces[i].is_plain) {
            llmc_encode_plain(tokenizer, &encoder, text, text + pieces[i].length, pieces[i].place,
                              &task->ids);
        } else {
            llmc_encode_piece(tokenizer, &encoder, text, text + pieces[i].length,
                              pieces[i].place == LLMC_CONTINUES_TEXT, &task->ids);
        }
        if (pieces[i].length > 0) text += pieces[i].length;
        pieces[i].run.count = (int64_t)((task->ids.size - before) / sizeof(int32_t));
    }
    llmc_encoder_free(&encoder);
}

static llmc_status deliver(llmc_queue *queue, const llmc_queue_task *task, llmc_error *error) {
    if (task->text.failed || task->pieces.failed || task->ids.failed) return LLMC_NO_MEMORY(error);
    const piece *pieces = (const piece *)task->pieces.bytes;
    const int32_t *ids = (const int32_t *)task->ids.bytes;
    for (size_t i = 0; i < task->pieces.size / sizeof *pieces; i++) {
        llmc_token_run run = pieces[i].run;
        run.ids = ids;
        run.starts_document |= queue->owes_start;
        queue->owes_start = run.starts_document && run.count == 0;
        if (run.count == 0) continue;
        LLMC_TRY(queue->job->sink(queue->job->sink_user, &run, error));
        ids += run.count;
        queue->tokens += run.count;
    }
    return LLMC_OK;
}

static void free_task(llmc_queue_task *task) {
    llmc_buffer_free(&task->text);
    llmc_buffer_free(&task->pieces);
    llmc_buffer_free(&task->ids);
}

// Keeps the memory, unless a long word made it large.
static void empty_task(llmc_queue_task *task) {
    if (task_bytes(task) > 4 * TASK_BYTES) free_task(task);
    task->text.size = task->pieces.size = task->ids.size = 0;
}

llmc_status llmc_queue_flush(llmc_queue *queue, llmc_error *error) {
    const llmc_text_job *job = queue->job;
    int count = (int)llmc_min(queue->filling + 1, LLMC_QUEUE_TASKS);
#pragma omp parallel for schedule(dynamic) if (count > 1)
    for (int i = 0; i < count; i++) encode_task(job->tokenizer, &queue->tasks[i]);
    for (int i = 0; i < count; i++) {
        LLMC_TRY(deliver(queue, &queue->tasks[i], error));
        empty_task(&queue->tasks[i]);
    }
    queue->filling = 0;
    queue->queued_bytes = 0;
    if (job->progress && queue->done_bytes != queue->total_bytes) {
        job->progress(job->progress_user, queue->done_bytes, queue->total_bytes, queue->tokens);
    }
    return LLMC_OK;
}

void llmc_queue_begin(llmc_queue *queue, bool is_example) {
    queue->next.starts_document = true;
    queue->next.is_example = queue->next.is_prompt = is_example;
    queue->place = LLMC_STARTS_TEXT;
    queue->is_plain = false;
}

static void add_piece(llmc_queue *queue, size_t length, int32_t token) {
    piece added = {queue->next, length, token, queue->place, queue->is_plain};
    llmc_buffer_append(&queue->tasks[queue->filling].pieces, &added, sizeof added);
    queue->next.starts_document = false;
}

void llmc_queue_token(llmc_queue *queue, int32_t id) {
    if (id >= 0 && !queue->job->bare) add_piece(queue, 0, id);
}

void llmc_queue_id(llmc_queue *queue, int32_t id) { add_piece(queue, 0, id); }

static llmc_status add_text(llmc_queue *queue, const char *text, size_t length, llmc_error *error) {
    llmc_queue_task *task = &queue->tasks[queue->filling];
    llmc_buffer_append(&task->text, text, length);
    if (task->text.failed) return LLMC_NO_MEMORY(error);
    add_piece(queue, length, -1);
    queue->place = LLMC_CONTINUES_TEXT;
    if (task_bytes(task) < TASK_BYTES) return LLMC_OK;
    queue->filling++;
    queue->queued_bytes += task_bytes(task);
    bool is_full = queue->queued_bytes >= (size_t)LLMC_QUEUE_TASKS * TASK_BYTES;
    return is_full ? llmc_queue_flush(queue, error) : LLMC_OK;
}

llmc_status llmc_queue_text(llmc_queue *queue, const char *text, size_t length, size_t *taken,
                            llmc_error *error) {
    size_t done = 0;
    while (done < length) {
        const char *at = text + done, *end = text + length, *cut = end;
        if (end - at > TASK_BYTES) {
            cut = llmc_find_cut(queue->job->tokenizer, at, at + TASK_BYTES, end);
        }
        if ((size_t)(cut - at) > LLMC_MAX_UNCUT_BYTES) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA,
                             "%s: has over %zu MiB of text with no break between words",
                             queue->name, LLMC_MAX_UNCUT_BYTES / LLMC_MIB);
        }
        if (cut == end && taken) break;
        LLMC_TRY(add_text(queue, at, (size_t)(cut - at), error));
        done = (size_t)(cut - text);
    }
    if (taken) *taken = done;
    return LLMC_OK;
}

void llmc_queue_free(llmc_queue *queue) {
    for (int i = 0; i < LLMC_QUEUE_TASKS; i++) free_task(&queue->tasks[i]);
}
