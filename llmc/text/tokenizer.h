// Text to token ids and back: what the library needs beyond llmc.h.
#ifndef LLMC_TEXT_TOKENIZER_H
#define LLMC_TEXT_TOKENIZER_H

#include "llmc/llmc.h"

// Sets `path`, of LLMC_PATH_BYTES, to a hub name's folder in the cache, or else to `name` itself.
llmc_status llmc_resolve_tokenizer(char *path, const char *name, llmc_error *error);

// The built-in tokenizer: id n is byte n, and id 256 is <|endoftext|>.
enum { LLMC_BYTE_VOCABULARY = 257 };
llmc_status llmc_tokenizer_create_bytes(llmc_tokenizer **tokenizer, llmc_error *error);

typedef struct llmc_named_bytes {
    const char *name;
    char *bytes;
    size_t length;
} llmc_named_bytes;

enum { LLMC_TOKENIZER_MAX_FILES = 5 };

// An id of -1 means that the tokenizer has no such token.
typedef struct llmc_tokenizer_info {
    char *name;         // for messages
    int64_t vocabulary; // one past the largest id
    int32_t bos;        // goes before a prompt; -1 for GPT-2, SmolLM2 and Qwen, which add none
    int32_t eos, pad;
    int32_t delimiter; // goes before each document, and starts a sample that has no prompt
    bool can_encode;
    // Written into a model's folder, these let llmc and transformers load the same tokenizer.
    llmc_named_bytes files[LLMC_TOKENIZER_MAX_FILES];
    int file_count;
} llmc_tokenizer_info;

// Lives as long as the tokenizer.
const llmc_tokenizer_info *llmc_tokenizer_describe(const llmc_tokenizer *tokenizer);
// Whether generation stops at `id`: the EOS, the delimiter, or the end of a chat turn.
bool llmc_tokenizer_is_end(const llmc_tokenizer *tokenizer, int32_t id);

// A growing list. Start from zeros, and free(list.ids) at the end.
typedef struct llmc_ids {
    int32_t *ids;
    int64_t count, capacity;
} llmc_ids;

// False when memory runs out.
bool llmc_ids_append(llmc_ids *list, const int32_t *ids, int64_t count);

// Appends the text's ids, with no BOS or EOS. Bytes that are not UTF-8 survive a round trip.
llmc_status llmc_tokenizer_encode(const llmc_tokenizer *tokenizer, const char *text, size_t length,
                                  llmc_ids *list, llmc_error *error);

enum { LLMC_LONGEST_TOKEN_BYTES = 4096 };

// The state of one text that is being decoded. Start from zeros. To continue a prompt, pass its
// ids through first.
typedef struct llmc_decoder {
    char text[LLMC_LONGEST_TOKEN_BYTES + 4];
    size_t length, held; // text[length, length + held) begins a character that is not yet whole
    bool started;
} llmc_decoder;

// Leaves in decoder->text, with no terminator, the bytes that `id` completes, and returns their
// number. An id that the tokenizer lacks gives none.
size_t llmc_tokenizer_decode(const llmc_tokenizer *tokenizer, llmc_decoder *decoder, int32_t id);
// Likewise for what is still held back when the text ends.
size_t llmc_decoder_finish(llmc_decoder *decoder);

#endif
