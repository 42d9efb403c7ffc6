// A model's files, open. The trainer fills a bundle part by part, since a resumed run's model comes
// from its own folder, and its tokenizer may depend on its data.
#ifndef LLMC_API_BUNDLE_H
#define LLMC_API_BUNDLE_H

#include "llmc/checkpoint/run_folder.h"
#include "llmc/text/tokenizer.h"

#define LLMC_DEMO_MODEL "demo"

// Zeroed, nothing is open. It must not move while it is open.
struct llmc_bundle {
    llmc_checkpoint checkpoint;           // of a model that is not being resumed, the source alone
    llmc_tokenizer *tokenizer;            // optional
    char tokenizer_path[LLMC_PATH_BYTES]; // empty for none, and for the built-in one

    llmc_special_tokens tokens; // these two are saved with the model
    llmc_companions companions;
};

// `name` is whatever llmc_source_open takes, a run folder, or LLMC_DEMO_MODEL.
llmc_status llmc_open_model(llmc_checkpoint *checkpoint, const char *name, llmc_notice *notice,
                            llmc_error *error);
// `name` is a path or a hub name. NULL stands for the model's own tokenizer, if it has one. A
// model with no weights yet takes the tokenizer's vocabulary, if that is larger.
llmc_status llmc_bundle_open_tokenizer(llmc_bundle *bundle, const char *name, llmc_error *error);
// Both of those. Clear the bundle after a failure too.
llmc_status llmc_bundle_fill(llmc_bundle *bundle, const char *name,
                             const llmc_bundle_options *options, llmc_error *error);
// Sets `tokens` and `companions`, once the tokenizer is settled.
llmc_status llmc_bundle_gather(llmc_bundle *bundle, llmc_error *error);
void llmc_bundle_clear(llmc_bundle *bundle);

// After llmc_bundle_gather, for an adapter: it has no config.json, so its end tokens need a
// generation config.
llmc_status llmc_bundle_keep_end_tokens(llmc_bundle *bundle, llmc_error *error);
// After llmc_bundle_gather: makes `id` end generation, here and in the model that is saved.
llmc_status llmc_bundle_add_end_token(llmc_bundle *bundle, int32_t id, llmc_error *error);

// The files to save with a model: those of `tokenizer`, a path or a hub name, or with none, the
// source's own. A lone tokenizer.json gets the tokenizer_config.json that transformers needs.
llmc_status llmc_companions_gather(llmc_companions *companions, const llmc_model_source *source,
                                   const char *tokenizer, llmc_error *error);

// The token that a sample with no prompt follows.
int32_t llmc_start_token(const llmc_bundle *bundle);

void llmc_ignore_notice(const char *message);

#endif
