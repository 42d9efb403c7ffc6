// The checks for the CPU: test_gpt2.cu, compiled as C. It needs no CUDA.
#define IS_GPU false
#include "test_gpt2.cu"
