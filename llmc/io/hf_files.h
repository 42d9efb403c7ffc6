// The tensors in a folder's model.safetensors, or in the files that its index names.
#ifndef LLMC_IO_HF_FILES_H
#define LLMC_IO_HF_FILES_H

#include "llmc/io/safetensors.h"

typedef struct llmc_hf_entry {
    char *name; // without wrappers, and without "model." or "transformer.", which only some files
                // have
    const llmc_stored_tensor *tensor;
    bool used;
} llmc_hf_entry;

typedef struct llmc_hf_files {
    llmc_safetensors *files;
    int file_count;
    llmc_hf_entry *entries; // sorted by name
    size_t entry_count;
} llmc_hf_files;

// Starts from zeros. Close it after a failure too.
llmc_status llmc_hf_files_open(llmc_hf_files *files, const char *folder, llmc_error *error);
void llmc_hf_files_close(llmc_hf_files *files);
// Marks the tensor as used. NULL if it is absent.
const llmc_stored_tensor *llmc_hf_files_use(llmc_hf_files *files, const char *name);

#endif
