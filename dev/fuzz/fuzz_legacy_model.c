// llm.c's model file.
#include "dev/fuzz/read_source.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    read_source(fuzz_file("model.bin", data, size));
    return 0;
}
