// A config.json that is accepted can be written, and then reads as the same model.
#include "dev/fuzz/fuzz.h"
#include "llmc/checkpoint/shape.h"
#include "llmc/io/huggingface.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    llmc_error error;
    llmc_model_source first, second;
    const char *path = fuzz_file("config.json", data, size);
    if (llmc_source_open(&first, path, &error) != LLMC_OK) return 0;
    llmc_export model = {.config = &first.config, .tokens = &first.tokens};
    FUZZ_REQUIRE(llmc_hf_write_config(path, &model, &error) == LLMC_OK);
    FUZZ_REQUIRE(llmc_source_open(&second, path, &error) == LLMC_OK);
    FUZZ_REQUIRE(llmc_check_same_shape(&first.config, &second.config, path, &error) == LLMC_OK);
    const llmc_special_tokens *was = &first.tokens, *is = &second.tokens;
    FUZZ_REQUIRE(was->bos == is->bos && was->has_pad == is->has_pad && was->pad == is->pad);
    FUZZ_REQUIRE(was->eos_count == is->eos_count);
    FUZZ_REQUIRE(memcmp(was->eos, is->eos, sizeof was->eos) == 0);
    return 0;
}
