// llm.c's optimizer state, for a tiny model. The input serves for both of two ranks.
#include "dev/fuzz/fuzz.h"
#include "llmc/io/model_source.h"

enum { RANK_BYTE = 12 };

static llmc_model *tiny_model(void) {
    static llmc_device *device;
    static llmc_model *model;
    if (model) return model;
    llmc_config config = {.vocabulary = 3, .max_length = 2, .layers = 1, .width = 2, .heads = 1};
    FUZZ_REQUIRE(llmc_cpu_open(NULL, &device, NULL) == LLMC_OK);
    FUZZ_REQUIRE(llmc_model_create(device, &config, NULL, &model, NULL) == LLMC_OK);
    llmc_export weights = {.config = llmc_model_config(model),
                           .weights = llmc_model_weights(model)};
    const char *path = fuzz_file("model_00000001.bin", "", 0);
    FUZZ_REQUIRE(llmc_write_legacy_model(path, &weights, NULL) == LLMC_OK);
    return model;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_file("state_00000001_00000.bin", data, size);
    uint8_t *second = malloc(size + RANK_BYTE + 1);
    FUZZ_REQUIRE(second);
    memcpy(second, data, size);
    second[RANK_BYTE] = 1;
    fuzz_file("state_00000001_00001.bin", second, size);
    free(second);
    llmc_error error;
    llmc_status status = llmc_legacy_load_state(fuzz_folder(), 1, tiny_model(), &error);
    FUZZ_REQUIRE(status == LLMC_OK || strstr(error.message, "state_00000001_"));
    return 0;
}
