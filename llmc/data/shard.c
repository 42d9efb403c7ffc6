#include "llmc/data/shard.h"

#include <inttypes.h>
#include <string.h>

#include "llmc/base/error.h"
#include "llmc/io/magic.h"

static const llmc_shard_format FORMATS[] = {
    [LLMC_SHARD_16] = {LLMC_SHARD_16_MAGIC, 1, 2},
    [LLMC_SHARD_32] = {LLMC_SHARD_32_MAGIC, 7, 4},
    [LLMC_SHARD_EXAMPLES] = {LLMC_SHARD_EXAMPLES_MAGIC, 1, 4},
};

llmc_shard_format llmc_shard_format_of(llmc_shard_kind kind) { return FORMATS[kind]; }

static llmc_status check_header(const llmc_file *file, const int32_t *header, llmc_shard_kind kind,
                                llmc_error *error) {
    if (file->size < LLMC_SHARD_HEADER_BYTES) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: is cut short: it has %" PRIu64 " bytes, and a shard's header has %d",
                         file->path, file->size, LLMC_SHARD_HEADER_BYTES);
    }
    if (header[1] != FORMATS[kind].version) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: is a shard of version %d; expected %d",
                         file->path, header[1], FORMATS[kind].version);
    }
    int64_t expected = LLMC_SHARD_HEADER_BYTES + header[2] * FORMATS[kind].token_bytes;
    if (expected == (int64_t)file->size) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s: %s: its header counts %d tokens, which take %" PRId64
                     " bytes, but it has %" PRIu64,
                     file->path, expected > (int64_t)file->size ? "is cut short" : "is damaged",
                     header[2], expected, file->size);
}

static llmc_status inspect_file(const llmc_file *file, llmc_shard_kind *kind, int64_t *tokens,
                                llmc_error *error) {
    llmc_file_start start;
    LLMC_TRY(llmc_read_start(file, &start, error));
    const int32_t *header = start.words;
    for (llmc_shard_kind known = LLMC_SHARD_16; known <= LLMC_SHARD_EXAMPLES; known++) {
        if (header[0] != FORMATS[known].magic) continue;
        *kind = known;
        *tokens = header[2];
        return check_header(file, header, known, error);
    }
    if (!llmc_ends_with(file->path, ".bin")) return LLMC_OK;
    return llmc_refuse_foreign_file(file, "a token shard, as llmc tokenize writes", error);
}

llmc_status llmc_shard_inspect(const char *path, llmc_shard_kind *kind, int64_t *tokens,
                               llmc_error *error) {
    *kind = LLMC_NOT_A_SHARD;
    *tokens = 0;
    if (!llmc_is_file(path) && !llmc_ends_with(path, ".bin")) return LLMC_OK;
    llmc_file file = {0};
    LLMC_TRY(llmc_file_open(&file, path, error));
    llmc_status status = inspect_file(&file, kind, tokens, error);
    llmc_file_close(&file);
    return status;
}

llmc_status llmc_shard_read(const char *path, llmc_shard_kind kind, int64_t first, int64_t count,
                            uint32_t *words, llmc_error *error) {
    int64_t width = FORMATS[kind].token_bytes;
    llmc_file file = {0};
    LLMC_TRY(llmc_file_open(&file, path, error));
    llmc_status status = llmc_file_read(&file, (uint64_t)(LLMC_SHARD_HEADER_BYTES + first * width),
                                        words, (size_t)(count * width), error);
    llmc_file_close(&file);
    // From the end, so that no token is overwritten before it is widened.
    for (int64_t i = count - 1; i >= 0 && width == 2 && status == LLMC_OK; i--) {
        uint16_t narrow;
        memcpy(&narrow, (const char *)words + 2 * i, sizeof narrow);
        words[i] = narrow;
    }
    return status;
}
