// llm.c's tokenizer file: a header, then each token as a length byte and its bytes.
#include "llmc/io/magic.h"
#include "llmc/io/presets.h"
#include "llmc/text/parts.h"

enum { HEADER_BYTES = 1024 };

llmc_status llmc_read_legacy_vocabulary(llmc_tokenizer *tokenizer, const llmc_named_bytes *file,
                                        llmc_error *error) {
    llmc_file_start start = llmc_start_of(file->bytes, file->length);
    int32_t version = start.words[1], count = start.words[2];
    int32_t end = version == 1 ? LLMC_GPT2_VOCABULARY - 1 : start.words[3];
    if ((version != 2 && (version != 1 || count != LLMC_GPT2_VOCABULARY)) || end < 0 ||
        end >= count || count > LLMC_MAX_TOKENS) {
        return LLMC_BAD_TOKENIZER(tokenizer, LLMC_ERROR_DATA, error,
                                  "has version %d, %d tokens and end token %d; expected version 2 "
                                  "with the end among its tokens, or version 1 with 50257",
                                  version, count, end);
    }
    llmc_token *tokens = tokenizer->bpe.tokens = calloc((size_t)count, sizeof *tokens);
    llmc_buffer_append(&tokenizer->bpe.spellings, file->bytes, file->length);
    if (!tokens || tokenizer->bpe.spellings.failed) return LLMC_NO_MEMORY(error);
    size_t at = HEADER_BYTES;
    for (int32_t id = 0; id < count; id++) {
        uint8_t length = at < file->length ? (uint8_t)file->bytes[at] : 0;
        tokens[id] = (llmc_token){.offset = (uint32_t)at + 1, .length = length};
        at += 1u + length;
        if (at <= file->length) continue;
        return LLMC_BAD_TOKENIZER(tokenizer, LLMC_ERROR_DATA, error,
                                  "is cut short in token %d of %d", id, count);
    }
    tokenizer->info.vocabulary = count;
    tokenizer->info.eos = tokenizer->info.delimiter = end;
    return LLMC_OK;
}
