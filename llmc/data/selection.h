// Which files are trained on and which are scored: all that the user names, each once, and no
// validation data among the training data.
#ifndef LLMC_DATA_SELECTION_H
#define LLMC_DATA_SELECTION_H

#include "llmc/data/paths.h"

// What one flag names, however often it is given.
typedef struct llmc_selection {
    const char *const *patterns; // files, folders and globs
    int count;
    void (*note)(const char *message); // told of each file that is left out, or may be read twice
} llmc_selection;

// For -j and `llmc eval`. Of a folder or a glob that holds several splits, the training split is
// left out.
llmc_status llmc_select_scored_files(const llmc_selection *selection, llmc_paths *files,
                                     llmc_error *error);
// For -i. It leaves out the files in `validation`, and the validation and test splits of a folder
// or a glob. If `validation` is empty, it gets the validation split. If it has just the same files,
// it is emptied instead.
llmc_status llmc_select_training_files(const llmc_selection *selection, llmc_paths *validation,
                                       llmc_paths *files, llmc_error *error);
// For shards, which would mix them: drops the held-out splits of text that has a training split.
llmc_status llmc_drop_held_out_files(const llmc_selection *selection, llmc_paths *files,
                                     llmc_error *error);

#endif
