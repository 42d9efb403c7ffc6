// Reads a text file or a pipe a block at a time, as UTF-8, whichever Unicode form it was saved in.
#ifndef LLMC_TEXT_INPUT_H
#define LLMC_TEXT_INPUT_H

#include <stdio.h>

#include "llmc/base/buffer.h"

// Start from zeros. One input can read many files in turn.
typedef struct llmc_input {
    const char *name;
    llmc_buffer text;   // read, and not yet dropped
    int64_t line;       // of the first byte of `text`, from 1
    bool at_end;        // `text` reaches the end of the file
    int64_t bytes_read; // from all files

    FILE *file;
    llmc_buffer wide; // UTF-16 or UTF-32 that is not yet converted
    int unit_bytes;
    bool big_endian;
} llmc_input;

// Closes the file before, and reads the first block. Refuses what is plainly not text.
llmc_status llmc_input_open(llmc_input *input, const char *path, llmc_error *error);
// Reads at least half as much again as `text` holds, so that scanning it anew stays linear.
llmc_status llmc_input_read_more(llmc_input *input, llmc_error *error);
void llmc_input_drop(llmc_input *input, size_t bytes);
int64_t llmc_count_lines(const char *text, size_t length);
void llmc_input_free(llmc_input *input);

#endif
