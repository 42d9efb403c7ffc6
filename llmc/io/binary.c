#include "llmc/io/binary.h"

#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/io/legacy.h"

enum { NARROW_BLOCK = 16384 };

llmc_status llmc_read_floats(const llmc_file *file, uint64_t offset, llmc_dtype dtype,
                             int64_t count, float *values, llmc_error *error) {
    if (dtype == LLMC_F32) return llmc_file_read(file, offset, values, (size_t)count * 4, error);
    uint16_t narrow[NARROW_BLOCK];
    for (int64_t done = 0; done < count; done += NARROW_BLOCK) {
        int64_t block = llmc_min(NARROW_BLOCK, count - done);
        LLMC_TRY(llmc_file_read(file, offset + 2 * done, narrow, (size_t)block * 2, error));
        for (int64_t i = 0; i < block; i++) values[done + i] = llmc_load(narrow, dtype, i);
    }
    return LLMC_OK;
}

llmc_status llmc_write_floats(llmc_file *file, llmc_dtype dtype, int64_t count, const float *values,
                              llmc_error *error) {
    if (dtype == LLMC_F32) return llmc_file_write(file, values, (size_t)count * 4, error);
    uint16_t narrow[NARROW_BLOCK];
    for (int64_t done = 0; done < count; done += NARROW_BLOCK) {
        int64_t block = llmc_min(NARROW_BLOCK, count - done);
        for (int64_t i = 0; i < block; i++) llmc_store(narrow, dtype, i, values[done + i]);
        LLMC_TRY(llmc_file_write(file, narrow, (size_t)block * 2, error));
    }
    return LLMC_OK;
}

static const char *known_by_magic(uint32_t magic) {
    switch (magic) {
    case LLMC_LEGACY_MODEL_MAGIC: return "an llm.c model";
    case LLMC_LEGACY_DEBUG_MAGIC: return "an llm.c debug state";
    case LLMC_LEGACY_STATE_MAGIC: return "an llm.c optimizer state";
    case 20240328: return "an llm.c tokenizer";
    case 20240520:
    case 20240801: return "a token shard";
    case 20240522: return "a HellaSwag file";
    case 20240803:
        return "an llm.c Llama 3 file, which several layouts share; use the model's Hugging Face "
               "folder instead";
    default: return NULL;
    }
}

static const char *known_by_start(const char *start) {
    static const char *const kinds[][2] = {
        {"version https://git-lfs", "a Git LFS pointer; fetch the file itself with git lfs pull"},
        {"PK\3\4", "a zip archive or a PyTorch pickle"},
        {"\x80\2", "a PyTorch pickle"},
        {"GGUF", "a GGUF file"},
        {"<", "an HTML page, as a failed download leaves"},
        {"{\"", "JSON text"},
        {"{\n", "JSON text"},
    };
    for (size_t i = 0; i < LLMC_COUNT(kinds); i++) {
        if (strncmp(start, kinds[i][0], strlen(kinds[i][0])) == 0) return kinds[i][1];
    }
    return NULL;
}

llmc_status llmc_refuse_foreign_file(const llmc_file *file, const char *expected,
                                     llmc_error *error) {
    char start[32] = {0};
    LLMC_TRY(llmc_file_read(file, 0, start, llmc_min((int64_t)file->size, 31), error));
    uint32_t magic;
    memcpy(&magic, start, sizeof magic);
    const char *found = file->size == 0 ? "empty" : known_by_magic(magic);
    if (!found) found = known_by_start(start);
    if (found) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: is not %s: it is %s", file->path, expected,
                         found);
    }
    return LLMC_FAIL(
        error, LLMC_ERROR_DATA, "%s: is not %s: it starts with the bytes %08x, and has %llu in all",
        file->path, expected, __builtin_bswap32(magic), (unsigned long long)file->size);
}
