// The text that the demo learns. The Makefile embeds it.
#ifndef LLMC_CLI_DEMO_H
#define LLMC_CLI_DEMO_H

#include <stddef.h>

extern const unsigned char llmc_demo_text[];
extern const size_t llmc_demo_text_bytes;

#endif
