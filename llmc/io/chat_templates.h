// transformers stores a tokenizer's named chat templates in either of two ways: as a list in
// tokenizer_config.json, or as chat_template.jinja and additional_chat_templates/NAME.jinja. llmc
// turns the second into the first as it reads, so that the folders that it writes stay flat.
#ifndef LLMC_IO_CHAT_TEMPLATES_H
#define LLMC_IO_CHAT_TEMPLATES_H

#include "llmc/base/buffer.h"

// `config` and `template` hold the folder's tokenizer_config.json and chat_template.jinja, or are
// empty. If the folder has additional templates, all go into `config`, and `template` is freed.
llmc_status llmc_fold_chat_templates(const char *folder, llmc_buffer *config, llmc_buffer *template,
                                     llmc_error *error);

#endif
