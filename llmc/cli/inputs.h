// Opening what the flags name: a model, its tokenizer, and data for it.
#ifndef LLMC_CLI_INPUTS_H
#define LLMC_CLI_INPUTS_H

#include "llmc/api/bundle.h"
#include "llmc/cli/compute.h"
#include "llmc/data/stream.h"

// Zeroed, nothing is open. It must not move while it is open.
typedef struct llmc_inputs {
    llmc_bundle bundle;
    llmc_device *device;
    llmc_device_info device_info;
    llmc_model *model;
} llmc_inputs;

void llmc_close_inputs(llmc_inputs *inputs);

enum { LLMC_LENGTH_MULTIPLE = 64 }; // of a default -t that is fitted to the examples

// The length that -t asks for; 0 asks for the default.
llmc_status llmc_choose_length(const llmc_config *config, int64_t asked, int64_t *length,
                               llmc_error *error);

// For a GPT-2 that has no tokenizer, takes llm.c's file from the current folder, if it is there.
llmc_status llmc_open_default_tokenizer(llmc_inputs *inputs, llmc_error *error);
// Takes over the `files` that `patterns` gave, if any did. It fills in the model's part of
// `options`. Text for a model with no tokenizer is read as bytes, and the model then has that
// tokenizer.
llmc_status llmc_open_data(llmc_inputs *inputs, const llmc_texts *patterns, llmc_paths *files,
                           llmc_corpus_options options, llmc_corpus **corpus, llmc_error *error);
// After llmc_bundle_gather: lets a model with no tokenizer refuse shards of another than this
// data's.
llmc_status llmc_keep_tokenizer_record(llmc_inputs *inputs, const llmc_corpus *corpus,
                                       llmc_error *error);
// The default `length`, grown to hold an example of `longest` tokens as far as the model's context
// allows. It divides `must_divide`, unless that is 0.
int64_t llmc_grow_length(const llmc_config *config, int64_t length, int64_t longest,
                         int64_t must_divide);
// Says how many of the stream's examples do not fit a sequence, if any.
void llmc_note_cut_examples(const llmc_stream *stream, const char *name, int64_t length);

// --chat-date, which may be NULL, as the tokenizer may.
#define LLMC_CHAT_DATE_HELP "for a chat template that writes today's date (default: today)"
llmc_status llmc_use_chat_date(llmc_tokenizer *tokenizer, const char *date, llmc_error *error);
// Adds --prompt to `text`; or without it, standard input, less its last line end.
llmc_status llmc_read_prompt(const char *flag, llmc_buffer *text, llmc_error *error);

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
