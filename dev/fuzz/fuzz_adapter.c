// The input is a line of adapter_config.json, then adapter_model.safetensors. Their base is a small
// Llama in the same folder.
#include "dev/fuzz/read_source.h"
#include "llmc/io/peft.h"

static llmc_status read_zeros(void *user, int64_t tensor, int64_t first, int64_t count,
                              float *values, llmc_error *error) {
    (void)user, (void)tensor, (void)first, (void)error;
    memset(values, 0, (size_t)count * sizeof *values);
    return LLMC_OK;
}

static void write_base(void) {
    llmc_config config = {sizeof config, LLMC_FAMILY_LLAMA, 4, 4, 1, 2, .heads = 1, .mlp_width = 2};
    llmc_export base = {&config, {read_zeros, NULL}, .dtype = LLMC_F32};
    FUZZ_REQUIRE(llmc_config_complete(&config, NULL) == LLMC_OK);
    FUZZ_REQUIRE(llmc_write_model_folder(fuzz_folder(), &base, NULL) == LLMC_OK);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const uint8_t *config_end = memchr(data, '\n', size);
    if (!config_end) return 0;
    if (!llmc_has_file(fuzz_folder(), "config.json")) write_base();
    size_t config_size = (size_t)(config_end - data);
    fuzz_file(LLMC_ADAPTER_CONFIG, data, config_size);
    fuzz_file(LLMC_ADAPTER_WEIGHTS, config_end + 1, size - config_size - 1);
    read_source(fuzz_folder());
    return 0;
}
