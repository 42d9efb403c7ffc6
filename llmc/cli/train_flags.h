// The flags of `llmc train` and `llmc plan`.
#ifndef LLMC_CLI_TRAIN_FLAGS_H
#define LLMC_CLI_TRAIN_FLAGS_H

#include "llmc/checkpoint/run_folder.h"
#include "llmc/cli/compute.h"
#include "llmc/cli/launch.h"
#include "llmc/optim/schedule.h"

enum { LLMC_USE_ADAMW, LLMC_USE_MUON }; // --optimizer

// Grouped as in --help, whose texts in train_flags.c say what each means.
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding)
typedef struct llmc_train_flags {
    const char *model, *tokenizer, *encoding, *chat_date; // NULL when not given
    llmc_texts train_data, validation_data;
    int64_t vocabulary, length; // 0 when not given
    int64_t batch, step_tokens, length_warmup, seed;
    bool document_mask, overfit;

    int64_t lora_rank; // these three are 0 or NULL when not given
    double lora_alpha;
    const char *lora_targets;

    int recipe, optimizer, schedule_kind; // places in their lists of choices
    llmc_schedule schedule;               // but for its kind
    double epochs;                        // 0 when not given
    double weight_decay, beta1, beta2, muon_momentum, gradient_clip;
    double loss_z_limit, gradient_z_limit, label_smoothing, z_loss;

    const char *folder;
    llmc_retention retention;
    bool resume, restart_data;

    int64_t validate_every, validation_batches, sample_every, sample_length;
    bool samples_answer; // not a flag: the data has examples, whose prompts the samples answer
    bool hellaswag;
    const char *hellaswag_data;
    int64_t print_every, memory_every;
    double peak_tflops;
    bool profile;

    int64_t recompute, head_workspace;
    int head, offload;
    bool master_weights;
    llmc_compute_flags compute;
    llmc_launch_flags launch;
    int64_t gelu_fusion; // taken for llm.c's sake

    bool json; // these two are of `plan` alone
    double gpu_memory;
    bool is_demo;       // no model or data was named, and llm.c's default files are absent
    bool starts_recipe; // --recipe is new to this run, so it sets the flags that were not given
    llmc_given given;
} llmc_train_flags;

// Whether the command line set a field, rather than a default or the run's stored settings.
#define LLMC_IS_GIVEN(flags, field)                                                                \
    (llmc_given_place(&(flags)->given, offsetof(llmc_train_flags, field)) > 0)

typedef enum llmc_train_use { LLMC_FOR_TRAINING, LLMC_FOR_PLANNING } llmc_train_use;

// The table of settings.
llmc_syntax llmc_train_syntax(llmc_train_use use);

// Parses and checks. `device` is the default of --device.
llmc_arguments llmc_parse_train_flags(llmc_train_use use, int device, int argc, char **argv,
                                      llmc_train_flags *flags);
// Sets the flags that were not given from a run's stored words, which must outlive them.
llmc_status llmc_recall_train_flags(llmc_train_flags *flags, const llmc_buffer *stored,
                                    llmc_error *error);
// The same; or with no words, takes llm.c's default files or the demo's settings.
llmc_status llmc_complete_train_flags(llmc_train_flags *flags, const llmc_buffer *stored,
                                      llmc_error *error);

// llm.c's default files.
#define LLMC_DEFAULT_TRAIN_DATA "dev/data/tinyshakespeare/tiny_shakespeare_train.bin"
#define LLMC_DEFAULT_VALIDATION_DATA "dev/data/tinyshakespeare/tiny_shakespeare_val.bin"

#endif
