#include "llmc/io/magic.h"

#include <inttypes.h>
#include <string.h>

#include "llmc/base/error.h"

llmc_file_start llmc_start_of(const void *bytes, size_t size) {
    llmc_file_start start = {{0}};
    memcpy(&start, bytes, size < sizeof start ? size : sizeof start);
    return start;
}

llmc_status llmc_read_start(const llmc_file *file, llmc_file_start *start, llmc_error *error) {
    *start = (llmc_file_start){{0}};
    size_t bytes = file->size < sizeof *start ? file->size : sizeof *start;
    return llmc_file_read(file, 0, start, bytes, error);
}

static const char *known_by_magic(int32_t magic) {
    switch (magic) {
    case LLMC_LEGACY_MODEL_MAGIC: return "an llm.c model";
    case LLMC_LEGACY_DEBUG_MAGIC: return "an llm.c debug state";
    case LLMC_LEGACY_STATE_MAGIC: return "an llm.c optimizer state";
    case LLMC_LEGACY_TOKENIZER_MAGIC: return "an llm.c tokenizer";
    case LLMC_SHARD_16_MAGIC:
    case LLMC_SHARD_32_MAGIC:
    case LLMC_SHARD_EXAMPLES_MAGIC: return "a token shard";
    case LLMC_HELLASWAG_MAGIC: return "a HellaSwag file";
    case LLMC_LEGACY_LLAMA3_MAGIC:
        return "an llm.c Llama 3 file, which several layouts share; use the model's Hugging Face "
               "folder instead";
    default: return NULL;
    }
}

llmc_status llmc_refuse_start(const char *path, const llmc_file_start *start, uint64_t size,
                              const char *expected, llmc_error *error) {
    const char *found = size == 0 ? "empty" : known_by_magic(start->words[0]);
    if (found) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: is not %s: it is %s", path, expected, found);
    }
    // As a hex dump shows them, which is enough to know a web page or a Git LFS pointer.
    char shown[sizeof *start + 1] = "";
    for (size_t i = 0; i < sizeof *start && i < size; i++) {
        shown[i] = start->bytes[i] >= ' ' && start->bytes[i] <= '~' ? start->bytes[i] : '.';
    }
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s: is not %s: its %" PRIu64 " bytes start with \"%s\" (magic %d)", path,
                     expected, size, shown, (int)start->words[0]);
}

llmc_status llmc_refuse_foreign_file(const llmc_file *file, const char *expected,
                                     llmc_error *error) {
    llmc_file_start start;
    LLMC_TRY(llmc_read_start(file, &start, error));
    return llmc_refuse_start(file->path, &start, file->size, expected, error);
}
