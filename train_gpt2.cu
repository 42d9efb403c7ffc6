// Trains on a GPU. The flags are those of `llmc train`; the loop is in llmc/cli/loop.c, and the
// kernels are in llmc/cuda/.
#include "llmc/cli/commands.h"

int main(int argc, char **argv) { return llmc_train_on(LLMC_DEVICE_CUDA, argc, argv); }
