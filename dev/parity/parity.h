// test_gpt2 and test_gpt2cu: whole models against references, on the CPU or on a GPU.
#ifndef LLMC_PARITY_PARITY_H
#define LLMC_PARITY_PARITY_H

#include "llmc/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

// Either program's main. Returns 0 if everything matched, 1 if not, and 2 for a wrong call.
int parity_main(llmc_device_kind kind, int argc, char **argv);

#ifdef __cplusplus
}
#endif
#endif
