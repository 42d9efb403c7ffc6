// What a run's flags ask of a device: the model's shape and options, and their memory.
#ifndef LLMC_CLI_BUDGET_H
#define LLMC_CLI_BUDGET_H

#include "llmc/api/bundle.h"
#include "llmc/cli/train_flags.h"

typedef struct llmc_budget {
    llmc_device_info device;
    llmc_config config;
    llmc_model_options options;
    int64_t micro_batches; // of each rank in a step
    llmc_memory_plan plan;
    llmc_memory_plan full_head_plan; // the same run with --head full
} llmc_budget;

static inline int64_t llmc_step_sequences(const llmc_budget *budget) {
    return budget->micro_batches * budget->options.batch * budget->options.ranks;
}

static inline int64_t llmc_step_tokens(const llmc_budget *budget) {
    return llmc_step_sequences(budget) * budget->options.length;
}

// Opens -e. For a model with no weights yet, it opens the tokenizer too, and settles the
// vocabulary.
llmc_status llmc_open_model_to_train(const llmc_train_flags *flags, llmc_bundle *bundle,
                                     llmc_error *error);
// Gives `config` the adapter that the flags ask for. If it has one already, they must agree with
// it.
llmc_status llmc_choose_adapter(const llmc_train_flags *flags, llmc_config *config,
                                llmc_error *error);
llmc_status llmc_make_budget(const llmc_train_flags *flags, const llmc_config *config,
                             const llmc_device_info *device, llmc_budget *budget,
                             llmc_error *error);
// LLMC_ERROR_MEMORY, with flags that would fit, unless the run fits the device's free memory.
llmc_status llmc_check_fit(const llmc_budget *budget, llmc_error *error);

void llmc_print_budget(const llmc_budget *budget);
void llmc_write_budget_json(llmc_buffer *json, const llmc_budget *budget);

#endif
