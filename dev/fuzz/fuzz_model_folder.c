// The input is a line of config.json, a line of the index, then a safetensors file. With an empty
// index, that file is the folder's only one.
#include "dev/fuzz/read_source.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const uint8_t *end = data + size;
    const uint8_t *config_end = memchr(data, '\n', size);
    if (!config_end) return 0;
    const uint8_t *index = config_end + 1;
    const uint8_t *index_end = memchr(index, '\n', (size_t)(end - index));
    if (!index_end) return 0;
    fuzz_file("config.json", data, (size_t)(config_end - data));
    fuzz_file("model.safetensors.index.json", index, (size_t)(index_end - index));
    const char *name = index == index_end ? "model.safetensors" : "a.safetensors";
    const char *weights = fuzz_file(name, index_end + 1, (size_t)(end - index_end - 1));
    read_source(fuzz_folder());
    llmc_remove(weights, NULL);
    return 0;
}
