// Reads a text file or a pipe a block at a time, as UTF-8. Nothing is guessed from its bytes: the
// name says whether it is compressed, and the user whether it has another encoding.
#ifndef LLMC_TEXT_INPUT_H
#define LLMC_TEXT_INPUT_H

#include <iconv.h>
#include <stdio.h>

#include "llmc/base/buffer.h"

// ---- What a file's name says

// By the extension, in any case, before that of any compression.
typedef enum llmc_file_type {
    LLMC_TYPE_OTHER = 0,
    LLMC_TYPE_NONE, // no extension, as with a pipe
    LLMC_TYPE_TXT,
    LLMC_TYPE_ROWS,
    LLMC_TYPE_CSV,
    LLMC_TYPE_TSV,
    LLMC_TYPE_PARQUET,
} llmc_file_type;

llmc_file_type llmc_type_of(const char *path);
// Fails, with a command that converts it to JSONL, for a table among the files that `pattern` gave:
// any Parquet file, or a CSV or TSV file if the pattern names that type. In a folder, those are
// text.
llmc_status llmc_refuse_tables(const char *pattern, char *const *paths, int64_t count,
                               llmc_error *error);

// ---- Reading

// Set the first two fields, and zero the rest. One input can read many files in turn.
typedef struct llmc_input {
    const char *encoding; // as iconv names it; NULL for UTF-8
    bool takes_any_bytes; // see llmc/data/format1.h

    const char *name;
    llmc_buffer text;   // read, and not yet dropped
    int64_t line;       // of the first byte of `text`, from 1
    bool at_end;        // `text` reaches the end of the file
    int64_t bytes_read; // from all files, as they lie on the disk

    FILE *file;
    struct llmc_decompressor *decompressor; // NULL for a plain file
    iconv_t converter;                      // NULL without an encoding
    llmc_buffer unconverted;
    size_t unchecked; // the last bytes of `text`, which may start a character that goes on
} llmc_input;

// Closes the file before, and reads the first block, less any byte-order mark.
llmc_status llmc_input_open(llmc_input *input, const char *path, llmc_error *error);
// Reads at least half as much again as `text` holds, so that scanning it anew stays linear.
// What is not text is an error that gives its line.
llmc_status llmc_input_read_more(llmc_input *input, llmc_error *error);
void llmc_input_drop(llmc_input *input, size_t bytes);
int64_t llmc_count_lines(const char *text, size_t length);
void llmc_input_free(llmc_input *input);

#endif
