// The cache that huggingface_hub and data/download_model.sh fill.
#ifndef LLMC_IO_HUB_H
#define LLMC_IO_HUB_H

#include "llmc/base/file.h"

// Whether `name` could be a model's name on the hub: NAME or OWNER/NAME.
bool llmc_is_hub_name(const char *name);
// Sets `folder` to the cached snapshot of the model's main branch, or to "" if there is none.
llmc_status llmc_find_in_hub_cache(char *folder, const char *name, llmc_error *error);

#endif
