// llm.c's GPT-2 files: a header of 256 words, then each kind of tensor for all layers in turn.
#ifndef LLMC_IO_LEGACY_H
#define LLMC_IO_LEGACY_H

#include "llmc/io/magic.h"
#include "llmc/io/model_source.h"

enum { LLMC_LEGACY_VOCABULARY_MULTIPLE = 128 };

typedef struct llmc_legacy_header {
    int32_t words[256];
} llmc_legacy_header;

// Opens a file that starts with `magic`; `kind` names such a file. Close it after a failure too.
llmc_status llmc_legacy_open(llmc_file *file, const char *path, int32_t magic, const char *kind,
                             llmc_legacy_header *header, llmc_error *error);

// A run of all of a model's tensors: weights, gradients or moments.
typedef struct llmc_legacy_tensors {
    llmc_config config;
    int64_t padded_vocabulary;
    llmc_dtype dtype;
    // Each of `parts` files holds, from `start`, its share of every layer of every tensor.
    const llmc_file *files;
    int64_t parts;
    uint64_t start;
} llmc_legacy_tensors;

// With the padding, over all parts.
int64_t llmc_legacy_element_count(const llmc_legacy_tensors *tensors);
llmc_tensor_reader llmc_legacy_reader(llmc_legacy_tensors *tensors);

// Opens a model file and describes its weights. Close the file after a failure too.
llmc_status llmc_legacy_open_model(llmc_file *file, const char *path, llmc_legacy_tensors *weights,
                                   llmc_error *error);
// Sets the source's config, tokens, weights and dtype, from the file at its path.
llmc_status llmc_legacy_open_source(llmc_model_source *source, llmc_error *error);

#endif
