// Checks the model on the CPU against reference checkpoints. See docs/testing.md.
#include "dev/parity/parity.h"

int main(int argc, char **argv) { return parity_main(LLMC_DEVICE_CPU, argc, argv); }
