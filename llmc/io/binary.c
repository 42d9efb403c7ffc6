#include "llmc/io/binary.h"

#include "llmc/base/dtype.h"
#include "llmc/base/error.h"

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
