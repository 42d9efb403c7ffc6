// Reporting failures, and checking the `size` of public structs.
#ifndef LLMC_BASE_ERROR_H
#define LLMC_BASE_ERROR_H

#include "llmc/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

// Escapes control codes, as llmc_utf8_escape does, so that any caller can print the message.
// Arguments may point into the message that is being replaced.
void llmc_set_message(llmc_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

// For wrapping one message in another, where `error` may be NULL.
static inline const char *llmc_message(const llmc_error *error) {
    return error ? error->message : "";
}

#define LLMC_FAIL(error, status, ...) (llmc_set_message((error), __VA_ARGS__), (status))
#define LLMC_NO_MEMORY(error) LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory")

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

// Refuses a struct from another version's header. NULL passes, and so does a `size` left at 0.
llmc_status llmc_check_size(const size_t *stated, size_t size, const char *name, llmc_error *error);
#define LLMC_CHECK_SIZE(theirs, error)                                                             \
    llmc_check_size((const size_t *)(theirs), sizeof *(theirs), #theirs, (error))

// The same check, then a copy in which defaults can be filled in. NULL gives all zeros.
llmc_status llmc_import(void *ours, const void *theirs, size_t size, const char *name,
                        llmc_error *error);
#define LLMC_IMPORT(ours, theirs, error)                                                           \
    llmc_import((ours), (theirs), sizeof *(ours), #theirs, (error))

#ifdef __cplusplus
}
#endif
#endif
