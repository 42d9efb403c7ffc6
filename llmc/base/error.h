// Reporting failures, and reading the public structs that carry their size.
#ifndef LLMC_BASE_ERROR_H
#define LLMC_BASE_ERROR_H

#include "llmc/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

// Arguments may point into the message that is being replaced.
void llmc_set_message(llmc_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

// For wrapping one message in another, where `error` may be NULL.
static inline const char *llmc_message(const llmc_error *error) {
    return error ? error->message : "";
}

// return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: ...", path);
#define LLMC_FAIL(error, status, ...) (llmc_set_message((error), __VA_ARGS__), (status))

#define LLMC_TRY(call)                                                                             \
    do {                                                                                           \
        llmc_status tried_status = (call);                                                         \
        if (tried_status != LLMC_OK) return tried_status;                                          \
    } while (0)

// Returns LLMC_ERROR_ARGUMENT with the message unless the condition holds.
#define LLMC_REQUIRE(condition, error, ...)                                                        \
    do {                                                                                           \
        if (!(condition)) return LLMC_FAIL(error, LLMC_ERROR_ARGUMENT, __VA_ARGS__);               \
    } while (0)

// Copies a caller's struct into ours, with zeros for the fields that the caller's header lacks;
// NULL gives all zeros. A `size` of 0 stands for `first_size`, the struct's size when it was first
// released. A struct from a newer header passes if the fields unknown here are zero.
llmc_status llmc_import_sized(void *ours, size_t our_size, size_t first_size, const void *theirs,
                              const char *name, llmc_error *error);
// The other way: fills as much of the caller's struct as both sides know, and keeps its `size`.
void llmc_export_sized(void *theirs, const void *ours, size_t our_size, size_t first_size);

// For structs that have not grown yet. dev/tests/test_abi.c fails when one does.
#define LLMC_IMPORT(ours, theirs, error)                                                           \
    llmc_import_sized((ours), sizeof *(ours), sizeof *(ours), (theirs), #theirs, (error))
#define LLMC_EXPORT(theirs, ours)                                                                  \
    llmc_export_sized((theirs), (ours), sizeof *(ours), sizeof *(ours))

#ifdef __cplusplus
}
#endif
#endif
