// Trains on the CPU. The flags are those of `llmc train`; the loop is in llmc/cli/loop.c.
#include "llmc/cli/commands.h"

int main(int argc, char **argv) { return llmc_train_on(LLMC_DEVICE_CPU, argc, argv); }
