// Every float tensor of a file that opens can be found and read.
#include "dev/fuzz/fuzz.h"
#include "llmc/io/safetensors.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    llmc_error error;
    llmc_safetensors file;
    if (llmc_safetensors_open(&file, fuzz_file("input", data, size), &error) != LLMC_OK) return 0;
    for (int64_t i = 0; i < file.count; i++) {
        const llmc_stored_tensor *tensor = &file.tensors[i];
        FUZZ_REQUIRE(llmc_safetensors_find(&file, tensor->name) == tensor);
        if (!tensor->is_float) continue;
        float *values = malloc(sizeof(float) * (size_t)tensor->count + 1);
        FUZZ_REQUIRE(llmc_safetensors_read(tensor, 0, tensor->count, values, &error) == LLMC_OK);
        free(values);
    }
    llmc_safetensors_close(&file);
    return 0;
}
