#include "llmc/data/shard.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/xxh64.h"
#include "llmc/io/magic.h"

// ---- The header

static const llmc_shard_format FORMATS[] = {
    [LLMC_SHARD_16] = {LLMC_SHARD_16_MAGIC, 1, 2},
    [LLMC_SHARD_32] = {LLMC_SHARD_32_MAGIC, 7, 4},
    [LLMC_SHARD_EXAMPLES] = {LLMC_SHARD_EXAMPLES_MAGIC, 1, 4},
};

llmc_shard_format llmc_shard_format_of(llmc_shard_kind kind) { return FORMATS[kind]; }

uint64_t llmc_tokenizer_hash(const llmc_tokenizer *tokenizer, int64_t vocabulary) {
    llmc_decoder decoder = {.started = true};
    uint64_t hash = 0;
    for (int32_t id = 0; id < vocabulary; id++) {
        // With the bytes that the decoder holds back, and would put before the next token.
        size_t length = llmc_tokenizer_decode(tokenizer, &decoder, id);
        length += decoder.held;
        decoder.held = 0;
        hash = llmc_hash_word(hash, length);
        for (size_t i = 0; i < length; i++) hash = llmc_hash_word(hash, (uint8_t)decoder.text[i]);
    }
    return hash;
}

uint64_t llmc_source_hash(const char *path) {
    struct stat facts;
    if (strcmp(path, "-") == 0 || stat(path, &facts) != 0 || !S_ISREG(facts.st_mode)) return 0;
    uint64_t hash, start = (uint64_t)llmc_max(0, facts.st_size - (int64_t)LLMC_MIB);
    if (llmc_xxh64_file(path, start, &hash, NULL) != LLMC_OK) return 0;
    return llmc_hash_word(hash, (uint64_t)facts.st_size);
}

static llmc_status read_header(const llmc_file *file, llmc_shard_format format,
                               llmc_shard_header *header, llmc_error *error) {
    if (file->size < sizeof *header) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: is cut short: it has %" PRIu64 " bytes, and a shard's header has %d",
                         file->path, file->size, LLMC_SHARD_HEADER_BYTES);
    }
    LLMC_TRY(llmc_file_read(file, 0, header, sizeof *header, error));
    if (header->mark != LLMC_SHARD_RECORD_MARK) {
        *header = (llmc_shard_header){
            .magic = header->magic, .version = header->version, .tokens = header->tokens};
    }
    if (header->version != format.version) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: is a shard of version %d; expected %d",
                         file->path, header->version, format.version);
    }
    int64_t expected = LLMC_SHARD_HEADER_BYTES + header->tokens * format.token_bytes;
    if (expected == (int64_t)file->size) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s: %s: its header counts %d tokens, which take %" PRId64
                     " bytes, but it has %" PRIu64,
                     file->path, expected > (int64_t)file->size ? "is cut short" : "is damaged",
                     header->tokens, expected, file->size);
}

// ---- Reading

static struct timespec modified_at(const llmc_file *file) {
    struct stat facts = {0};
    fstat(file->descriptor, &facts);
    return facts.st_mtim;
}

static llmc_status inspect_file(const llmc_file *file, llmc_shard *shard, llmc_shard_header *header,
                                llmc_error *error) {
    llmc_file_start start;
    LLMC_TRY(llmc_read_start(file, &start, error));
    for (llmc_shard_kind kind = LLMC_SHARD_16; kind <= LLMC_SHARD_EXAMPLES; kind++) {
        if (start.words[0] != FORMATS[kind].magic) continue;
        shard->kind = kind;
        shard->size = file->size;
        shard->modified = modified_at(file);
        LLMC_TRY(read_header(file, FORMATS[kind], header, error));
        shard->checksum = header->checksum;
        return LLMC_OK;
    }
    if (!llmc_ends_with(file->path, ".bin")) return LLMC_OK;
    return llmc_refuse_foreign_file(file, "a token shard, as llmc tokenize writes", error);
}

llmc_status llmc_shard_inspect(const char *path, llmc_shard *shard, llmc_shard_header *header,
                               llmc_error *error) {
    *shard = (llmc_shard){.path = path};
    *header = (llmc_shard_header){0};
    if (!llmc_is_file(path) && !llmc_ends_with(path, ".bin")) return LLMC_OK;
    llmc_file file = {0};
    LLMC_TRY(llmc_file_open(&file, path, error));
    llmc_status status = inspect_file(&file, shard, header, error);
    llmc_file_close(&file);
    return status;
}

llmc_status llmc_shard_verify(llmc_shard *shard, llmc_error *error) {
    uint64_t checksum;
    LLMC_TRY(llmc_xxh64_file(shard->path, LLMC_SHARD_HEADER_BYTES, &checksum, error));
    if (shard->checksum && shard->checksum != checksum) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: is damaged: its tokens do not match the checksum in its header",
                         shard->path);
    }
    shard->checksum = checksum;
    return LLMC_OK;
}

// A shard that was only touched, or written again with the same tokens, passes by its checksum.
static llmc_status check_unchanged(llmc_shard *shard, const llmc_file *file, llmc_error *error) {
    struct timespec now = modified_at(file);
    bool is_touched =
        now.tv_sec != shard->modified.tv_sec || now.tv_nsec != shard->modified.tv_nsec;
    if (file->size != shard->size ||
        (is_touched && (!shard->checksum || llmc_shard_verify(shard, NULL) != LLMC_OK))) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: has changed since this command began",
                         shard->path);
    }
    shard->modified = now;
    return LLMC_OK;
}

llmc_status llmc_shard_read(llmc_shard *shard, int64_t first, int64_t count, uint32_t *words,
                            llmc_error *error) {
    int64_t width = FORMATS[shard->kind].token_bytes;
    llmc_file file = {0};
    LLMC_TRY(llmc_file_open(&file, shard->path, error));
    llmc_status status = llmc_file_read(&file, (uint64_t)(LLMC_SHARD_HEADER_BYTES + first * width),
                                        words, (size_t)(count * width), error);
    // After the read, so that a write in the midst of it shows.
    if (check_unchanged(shard, &file, error) != LLMC_OK) status = LLMC_ERROR_DATA;
    llmc_file_close(&file);
    // From the end, so that no token is overwritten before it is widened.
    for (int64_t i = count - 1; i >= 0 && width == 2 && status == LLMC_OK; i--) {
        uint16_t narrow;
        memcpy(&narrow, (const char *)words + 2 * i, sizeof narrow);
        words[i] = narrow;
    }
    return status;
}

int64_t llmc_shard_number(const char *path, size_t *prefix_bytes) {
    const char *mark = strrchr(path, '_');
    size_t digits = mark ? strspn(mark + 1, "0123456789") : 0;
    bool is_padded = digits == 6 || (digits > 6 && digits < 10 && mark[1] != '0');
    if (!is_padded || strcmp(mark + 1 + digits, ".bin") != 0) return -1;
    *prefix_bytes = (size_t)(mark - path);
    return strtoll(mark + 1, NULL, 10);
}
