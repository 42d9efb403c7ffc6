#include "llmc/llmc.h"

const char *llmc_version(void) { return LLMC_VERSION; }
