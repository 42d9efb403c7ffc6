// Any bytes as a tokenizer file; one that loads then encodes and decodes them.
#include "dev/fuzz/fuzz.h"
#include "llmc/text/tokenizer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    llmc_tokenizer *tokenizer;
    llmc_error error;
    if (llmc_tokenizer_load(fuzz_file("fuzzed.json", data, size), &tokenizer, &error) != LLMC_OK) {
        return 0;
    }
    int64_t vocabulary = llmc_tokenizer_describe(tokenizer)->vocabulary;
    llmc_ids list = {0};
    llmc_decoder decoder = {0};
    llmc_tokenizer_encode(tokenizer, (const char *)data, size, &list, &error);
    for (int64_t i = 0; i < list.count; i++) {
        FUZZ_REQUIRE(list.ids[i] >= 0 && list.ids[i] < vocabulary);
        llmc_tokenizer_decode(tokenizer, &decoder, list.ids[i]);
    }
    for (int32_t id = 0; id < 512; id++) llmc_tokenizer_decode(tokenizer, &decoder, id);
    free(list.ids);
    llmc_tokenizer_destroy(tokenizer);
    return 0;
}
