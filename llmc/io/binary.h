// Arrays of floats in files.
#ifndef LLMC_IO_BINARY_H
#define LLMC_IO_BINARY_H

#include "llmc/base/file.h"

// Reads `count` values of `dtype` from any offset, widened to fp32.
llmc_status llmc_read_floats(const llmc_file *file, uint64_t offset, llmc_dtype dtype,
                             int64_t count, float *values, llmc_error *error);
llmc_status llmc_write_floats(llmc_file *file, llmc_dtype dtype, int64_t count, const float *values,
                              llmc_error *error);

#endif
