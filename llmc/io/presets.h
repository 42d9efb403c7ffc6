// Shapes that have a name: llm.c's descriptors, and the presets.
#ifndef LLMC_IO_PRESETS_H
#define LLMC_IO_PRESETS_H

#include "llmc/io/model_source.h"

#define LLMC_GPT2_VOCABULARY 50257
#define LLMC_GPT2_TOKENS                                                                           \
    ((llmc_special_tokens){                                                                        \
        .bos = LLMC_GPT2_VOCABULARY - 1, .eos = {LLMC_GPT2_VOCABULARY - 1}, .eos_count = 1})

// Sets the source's config (not yet completed) and tokens if it knows the name.
bool llmc_find_shape(llmc_model_source *source, const char *name);
// Adds all the names, for a message.
void llmc_list_shape_names(llmc_buffer *out);

#endif
