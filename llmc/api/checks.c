#include "llmc/api/checks.h"

#include <inttypes.h>

// No tensor spans more elements than this, so that sums of a few byte counts cannot overflow.
#define LARGEST_SPAN ((int64_t)1 << 56)

llmc_status llmc_import_context(llmc_context *ours, const llmc_context *context,
                                llmc_error *error) {
    LLMC_REQUIRE(context, error, "context is NULL");
    LLMC_TRY(LLMC_IMPORT(ours, context, error));
    LLMC_REQUIRE(ours->device, error, "context->device is NULL");
    return LLMC_OK;
}

llmc_status llmc_check_workspace(const llmc_context *context, size_t needed, llmc_error *error) {
    if (needed == 0) return LLMC_OK;
    LLMC_REQUIRE(context->workspace_bytes >= needed, error,
                 "context->workspace_bytes is %zu, but this call needs a workspace of %zu bytes",
                 context->workspace_bytes, needed);
    llmc_pointer workspace = {"context->workspace", context->workspace, LLMC_ALIGNMENT, true};
    return llmc_check_pointers(&workspace, 1, error);
}

llmc_status llmc_check_sizing_call(const llmc_device *device, size_t *bytes, llmc_error *error) {
    LLMC_REQUIRE(bytes, error, "bytes is NULL");
    *bytes = 0;
    LLMC_REQUIRE(device, error, "device is NULL");
    return LLMC_OK;
}

llmc_status llmc_check_dtype(llmc_dtype dtype, const char *name, llmc_error *error) {
    LLMC_REQUIRE(dtype == LLMC_F32 || dtype == LLMC_BF16 || dtype == LLMC_F16, error,
                 "%s is %d: use LLMC_F32, LLMC_BF16 or LLMC_F16", name, (int)dtype);
    return LLMC_OK;
}

llmc_status llmc_check_count(int64_t count, int64_t least, const char *name, llmc_error *error) {
    LLMC_REQUIRE(count >= least && count <= INT32_MAX, error,
                 "%s is %" PRId64 ": it must be from %" PRId64 " to %d", name, count, least,
                 INT32_MAX);
    return LLMC_OK;
}

llmc_status llmc_check_amount(float amount, const char *name, llmc_error *error) {
    LLMC_REQUIRE(isfinite(amount) && amount >= 0, error,
                 "%s is %g: it must be finite and not negative", name, amount);
    return LLMC_OK;
}

llmc_status llmc_check_volume(const int64_t *lengths, size_t count, const char *name,
                              llmc_error *error) {
    int64_t room = LARGEST_SPAN;
    for (size_t i = 0; i < count; i++) room /= llmc_max(lengths[i], 1);
    LLMC_REQUIRE(room > 0, error, "%s is too large: more than 2^56 elements", name);
    return LLMC_OK;
}

llmc_status llmc_check_axes(const llmc_axis *axes, size_t count, const char *name,
                            llmc_error *error) {
    int64_t room = LARGEST_SPAN;
    for (size_t i = 0; i < count; i++) {
        int64_t stride = axes[i].stride, steps = llmc_max(axes[i].length - 1, 1);
        LLMC_REQUIRE(stride >= 0, error, "%s: a stride of %" PRId64 " is negative", name, stride);
        LLMC_REQUIRE(stride <= room / steps, error,
                     "%s: a stride of %" PRId64 " is too large: it spans more than 2^56 elements",
                     name, stride);
        room -= stride * steps;
    }
    return LLMC_OK;
}

llmc_status llmc_check_pointers(const llmc_pointer *pointers, size_t count, llmc_error *error) {
    for (const llmc_pointer *pointer = pointers; pointer < pointers + count; pointer++) {
        LLMC_REQUIRE(pointer->address || !pointer->required, error, "%s is NULL", pointer->name);
        LLMC_REQUIRE((uintptr_t)pointer->address % pointer->alignment == 0, error,
                     "%s must be aligned to %zu bytes", pointer->name, pointer->alignment);
    }
    return LLMC_OK;
}
