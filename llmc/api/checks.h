// Checks that the public entry points share. Each message names the field at fault.
#ifndef LLMC_API_CHECKS_H
#define LLMC_API_CHECKS_H

#include "llmc/backend.h"
#include "llmc/base/dtype.h"
#include "llmc/base/error.h"

typedef struct llmc_axis {
    int64_t length, stride;
} llmc_axis;

typedef struct llmc_pointer {
    const char *name;
    const void *address;
    size_t alignment;
    bool required;
} llmc_pointer;

llmc_status llmc_import_context(llmc_context *ours, const llmc_context *context, llmc_error *error);
llmc_status llmc_check_workspace(const llmc_context *context, size_t needed, llmc_error *error);
// Checks the device and the result of a *_workspace function, and sets the result to 0.
llmc_status llmc_check_sizing_call(const llmc_device *device, size_t *bytes, llmc_error *error);

llmc_status llmc_check_dtype(llmc_dtype dtype, const char *name, llmc_error *error);
// In [least, INT32_MAX].
llmc_status llmc_check_count(int64_t count, int64_t least, const char *name, llmc_error *error);
// Finite and not negative.
llmc_status llmc_check_amount(float amount, const char *name, llmc_error *error);
// The lengths, none negative, multiply to at most 2^56.
llmc_status llmc_check_volume(const int64_t *lengths, size_t count, const char *name,
                              llmc_error *error);
// No stride is negative, and the last element lies within 2^56 elements of the first.
llmc_status llmc_check_axes(const llmc_axis *axes, size_t count, const char *name,
                            llmc_error *error);
llmc_status llmc_check_pointers(const llmc_pointer *pointers, size_t count, llmc_error *error);

#endif
