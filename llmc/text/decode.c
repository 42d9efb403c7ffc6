// Ids to text, a token at a time.
#include "llmc/text/parts.h"
#include "llmc/text/unicode.h"

bool llmc_tokenizer_is_end(const llmc_tokenizer *tokenizer, int32_t id) {
    bool found = id == tokenizer->info.eos || id == tokenizer->info.delimiter;
    for (int i = 0; i < tokenizer->end_count; i++) found |= id == tokenizer->end_ids[i];
    return found && id >= 0;
}

// How many of the last bytes begin a character that needs more.
static size_t unfinished_bytes(const char *text, size_t length) {
    for (size_t back = 1; back <= 3 && back <= length; back++) {
        uint8_t lead = (uint8_t)text[length - back];
        if (llmc_is_continuation((char)lead)) continue;
        size_t needed = lead > 0xf4 ? 1 : 1u + (lead >= 0xc2) + (lead >= 0xe0) + (lead >= 0xf0);
        return needed > back ? back : 0;
    }
    return 0;
}

size_t llmc_decoder_finish(llmc_decoder *decoder) {
    memmove(decoder->text, decoder->text + decoder->length, decoder->held);
    decoder->length = decoder->held;
    decoder->held = 0;
    return decoder->length;
}

size_t llmc_tokenizer_decode(const llmc_tokenizer *tokenizer, llmc_decoder *decoder, int32_t id) {
    size_t length = llmc_decoder_finish(decoder);
    if (id >= 0 && id < tokenizer->info.vocabulary) {
        llmc_token token = tokenizer->bpe.tokens[id];
        const char *bytes = tokenizer->bpe.spellings.bytes + token.offset;
        // Encoding put this space in front of the text.
        size_t skipped = !decoder->started && tokenizer->bpe.by_characters && tokenizer->prefix &&
                         token.length > 0 && *bytes == ' ';
        memcpy(decoder->text + length, bytes + skipped, token.length - skipped);
        length += token.length - skipped;
        decoder->started |= !token.is_added;
    }
    decoder->held = unfinished_bytes(decoder->text, length);
    decoder->length = length - decoder->held;
    return decoder->length;
}
