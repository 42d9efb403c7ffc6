#include <math.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/cli/profile/profile.h"

#define COPIED_BYTES (128 * LLMC_MIB) // more than most caches hold

enum { COPIES = 3 };

// `memory` has twice COPIED_BYTES, and `marks` two marks.
static llmc_status time_copies(llmc_device *device, char *memory, llmc_mark *marks, double *fastest,
                               llmc_error *error) {
    const llmc_backend *backend = device->backend;
    llmc_context context = {.size = sizeof context, .device = device};
    llmc_convert copy = {COPIED_BYTES / sizeof(float), LLMC_F32, LLMC_F32, memory,
                         memory + COPIED_BYTES,        NULL};
    LLMC_TRY(backend->set_bytes(&context, memory, 0, 2 * COPIED_BYTES, error));
    for (int i = 0; i < COPIES; i++) {
        double seconds;
        LLMC_TRY(backend->set_mark(&context, &marks[0], error));
        LLMC_TRY(backend->convert(&context, &copy, error));
        LLMC_TRY(backend->set_mark(&context, &marks[1], error));
        LLMC_TRY(backend->seconds_between(&context, &marks[0], &marks[1], &seconds, error));
        *fastest = fmax(*fastest, 2 * COPIED_BYTES / seconds);
    }
    return LLMC_OK;
}

llmc_status llmc_memory_speed(llmc_device *device, double *bytes_per_second, bool *is_measured,
                              llmc_error *error) {
    const llmc_backend *backend = device->backend;
    *bytes_per_second = backend->bytes_per_second ? backend->bytes_per_second(device) : 0;
    *is_measured = *bytes_per_second == 0;
    if (!*is_measured) return LLMC_OK;
    void *memory;
    llmc_mark marks[2] = {{0}};
    LLMC_TRY(backend->allocate(device, 2 * COPIED_BYTES, &memory, error));
    llmc_status status = time_copies(device, memory, marks, bytes_per_second, error);
    for (int i = 0; backend->free_mark && i < 2; i++) backend->free_mark(device, &marks[i]);
    backend->free(device, memory);
    return status;
}
