// Gathers the pieces of documents, encodes them on all cores, and passes the ids on in order.
#ifndef LLMC_TEXT_QUEUE_H
#define LLMC_TEXT_QUEUE_H

#include "llmc/text/documents.h"
#include "llmc/text/parts.h"

enum { LLMC_QUEUE_TASKS = 128 };

// What one thread encodes at a time.
typedef struct llmc_queue_task {
    llmc_buffer text, pieces, ids;
} llmc_queue_task;

// Set `job`, and zero the rest.
typedef struct llmc_queue {
    const llmc_text_job *job;
    const char *name;                // of the input, for messages
    int64_t done_bytes, total_bytes; // kept up by the reader, for progress
    llmc_token_run next;             // the file and the flags of what is added next
    llmc_place place;                // of the next text in its document
    bool is_plain;                   // that text is matched against no added token

    llmc_queue_task tasks[LLMC_QUEUE_TASKS];
    int filling;
    size_t queued_bytes;
    int64_t tokens;
    bool owes_start; // a document began with pieces that gave no tokens
} llmc_queue;

void llmc_queue_begin(llmc_queue *queue, bool is_example);
// A delimiter, BOS or EOS. Does nothing for -1 or in a bare job.
void llmc_queue_token(llmc_queue *queue, int32_t id);
// A token of the document itself, which a bare job keeps.
void llmc_queue_id(llmc_queue *queue, int32_t id);
// With `taken`, more of this text will follow: the end, after the last cut, is left to the caller.
llmc_status llmc_queue_text(llmc_queue *queue, const char *text, size_t length, size_t *taken,
                            llmc_error *error);
llmc_status llmc_queue_flush(llmc_queue *queue, llmc_error *error);
void llmc_queue_free(llmc_queue *queue);

#endif
