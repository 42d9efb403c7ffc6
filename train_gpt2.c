// The trainer for the CPU: train_gpt2.cu, compiled as C. It needs no CUDA.
#define DEFAULT_DEVICE LLMC_USE_CPU
#include "train_gpt2.cu"
