// JSON rows: one to a line, spread over lines, or in an array.
#ifndef LLMC_TEXT_ROWS_H
#define LLMC_TEXT_ROWS_H

#include "llmc/text/input.h"
#include "llmc/text/queue.h"

// Reads the open input to its end, and queues each row.
llmc_status llmc_queue_rows(llmc_queue *queue, llmc_input *input, llmc_error *error);
// A row's text, prompt and completion, or messages. The row starts on `line`.
llmc_status llmc_queue_row(llmc_queue *queue, const llmc_json *json, int64_t line,
                           llmc_error *error);

#endif
