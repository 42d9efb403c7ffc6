// The entry points for text, on the caller's own buffers.
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/text/tokenizer.h"

llmc_status llmc_tokenize(const llmc_tokenizer *tokenizer, const char *text, size_t length,
                          int32_t *ids, int64_t capacity, int64_t *count, llmc_error *error) {
    LLMC_REQUIRE(tokenizer && count, error, "%s is NULL", tokenizer ? "count" : "tokenizer");
    LLMC_REQUIRE(text || length == 0, error, "text is NULL");
    LLMC_REQUIRE(capacity == 0 || (ids && capacity > 0), error,
                 "ids is NULL, or capacity is negative");
    llmc_ids all = {0};
    llmc_status status = llmc_tokenizer_encode(tokenizer, text ? text : "", length, &all, error);
    *count = status == LLMC_OK ? all.count : 0;
    size_t fitting = (size_t)llmc_min(*count, capacity);
    if (fitting) memcpy(ids, all.ids, fitting * sizeof *ids);
    free(all.ids);
    return status;
}

llmc_status llmc_detokenize(const llmc_tokenizer *tokenizer, const int32_t *ids, int64_t count,
                            char *text, size_t capacity, size_t *length, llmc_error *error) {
    LLMC_REQUIRE(tokenizer && length, error, "%s is NULL", tokenizer ? "length" : "tokenizer");
    LLMC_REQUIRE(count == 0 || (ids && count > 0), error, "ids is NULL, or count is negative");
    LLMC_REQUIRE(text || capacity == 0, error, "text is NULL");
    llmc_decoder decoder = {0};
    size_t written = *length = 0;
    for (int64_t i = 0; i <= count; i++) {
        size_t size = i < count ? llmc_tokenizer_decode(tokenizer, &decoder, ids[i])
                                : llmc_decoder_finish(&decoder);
        for (size_t at = 0; at < size && written + 1 < capacity; at++) {
            text[written++] = decoder.text[at];
        }
        *length += size;
    }
    if (capacity > 0) text[written] = '\0';
    return LLMC_OK;
}
