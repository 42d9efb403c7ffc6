// Opening what the flags name: a model, its tokenizer, and data for it.
#ifndef LLMC_CLI_INPUTS_H
#define LLMC_CLI_INPUTS_H

#include "llmc/api/bundle.h"
#include "llmc/cli/compute.h"
#include "llmc/data/corpus.h"

// Zeroed, nothing is open. It must not move while it is open.
typedef struct llmc_inputs {
    llmc_bundle bundle;
    llmc_device *device;
    llmc_device_info device_info;
    llmc_model *model;
} llmc_inputs;

void llmc_close_inputs(llmc_inputs *inputs);

// The length that -t asks for; 0 asks for the default.
llmc_status llmc_choose_length(const llmc_config *config, int64_t asked, int64_t *length,
                               llmc_error *error);

// For a GPT-2 that has no tokenizer, takes llm.c's file from the current folder, if it is there.
llmc_status llmc_open_default_tokenizer(llmc_inputs *inputs, llmc_error *error);
// Text for a model with no tokenizer is read as bytes, and the model then has that tokenizer.
llmc_status llmc_open_data(llmc_inputs *inputs, const char *pattern, llmc_corpus **corpus,
                           llmc_error *error);

// The flags of the commands that use a trained model.
typedef struct llmc_use_flags {
    const char *model, *tokenizer;
    llmc_compute_flags compute;
} llmc_use_flags;

extern const llmc_option llmc_use_options[];

// Opens the model's files, its tokenizer and the device, and starts options for inference.
llmc_status llmc_open_trained(llmc_inputs *inputs, const llmc_use_flags *flags,
                              llmc_model_options *options, llmc_error *error);
// Makes that model, and loads its weights.
llmc_status llmc_load_trained(llmc_inputs *inputs, const llmc_model_options *options,
                              llmc_error *error);

#endif
