// PEFT's folder: adapter_config.json, which names a base model, and adapter_model.safetensors.
#ifndef LLMC_IO_PEFT_H
#define LLMC_IO_PEFT_H

#include "llmc/io/model_source.h"

#define LLMC_ADAPTER_CONFIG "adapter_config.json"
#define LLMC_ADAPTER_WEIGHTS "adapter_model.safetensors"

// What the folder's config calls its base. `name` has LLMC_PATH_BYTES.
llmc_status llmc_peft_base_name(char *name, const char *folder, llmc_error *error);
// Puts the folder's adapter on the base that `source` has open.
llmc_status llmc_peft_open(llmc_model_source *source, const char *folder, llmc_error *error);
// Makes a source with an adapter one of a plain model, whose matrices have the adapter added.
llmc_status llmc_peft_merge(llmc_model_source *source, llmc_error *error);

// Writes adapter_config.json, and gives the members that the weights' __metadata__ needs.
llmc_status llmc_peft_write_config(const char *folder, const llmc_export *model,
                                   llmc_buffer *metadata, llmc_error *error);

#endif
