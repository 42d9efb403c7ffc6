// For the targets that open models.
#ifndef LLMC_FUZZ_READ_SOURCE_H
#define LLMC_FUZZ_READ_SOURCE_H

#include "dev/fuzz/fuzz.h"
#include "llmc/io/model_source.h"

static inline llmc_status ignore_values(void *user, const float *values, int64_t first,
                                        int64_t count, llmc_error *error) {
    (void)user, (void)values, (void)first, (void)count, (void)error;
    return LLMC_OK;
}

// A model is refused with its path, or else all of its tensors can be read.
static inline void read_source(const char *path) {
    llmc_error error;
    llmc_model_source source;
    llmc_status status = llmc_source_open(&source, path, &error);
    FUZZ_REQUIRE(status == LLMC_OK || strstr(error.message, path));
    for (int64_t i = 0; status == LLMC_OK && i < llmc_tensor_count(&source.config); i++) {
        llmc_tensor_info info = {0};
        llmc_tensor_describe(&source.config, i, &info, NULL);
        status = llmc_stream_tensor(source.weights, i, 0, info.rows * info.columns, ignore_values,
                                    NULL, &error);
        FUZZ_REQUIRE(status == LLMC_OK || strstr(error.message, "differs from the embedding"));
    }
    llmc_source_close(&source);
}

#endif
