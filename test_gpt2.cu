// Checks the model on the GPU against reference checkpoints and the CPU. See docs/testing.md.
#include "dev/parity/parity.h"

int main(int argc, char **argv) { return parity_main(LLMC_DEVICE_CUDA, argc, argv); }
