// A call on a GPU leaves the thread's CUDA context as it was, so that a rank takes no memory on
// other ranks' GPUs.
#include <dlfcn.h>

#include "dev/tests/check.h"
#include "llmc/backend.h"

static llmc_error error;
static llmc_device *device;

static bool calls_leave_the_context_alone(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *primary, *current, *memory;
    CHECK(driver);
    int (*get)(void **), (*set)(void *), (*retain_primary)(void **, int);
    *(void **)&get = dlsym(driver, "cuCtxGetCurrent");
    *(void **)&set = dlsym(driver, "cuCtxSetCurrent");
    *(void **)&retain_primary = dlsym(driver, "cuDevicePrimaryCtxRetain");
    CHECK(get(&current) == 0 && !current);
    CHECK(retain_primary(&primary, 0) == 0);

    llmc_context context = {.size = sizeof context, .device = device};
    void *const callers[] = {NULL, primary};
    for (int i = 0; i < 2; i++) {
        char byte = 0;
        CHECK(set(callers[i]) == 0);
        CHECK_OK(device->backend->allocate(device, 1, &memory, &error));
        CHECK_OK(device->backend->set_bytes(&context, memory, 7, 1, &error));
        CHECK_OK(device->backend->download(&context, &byte, memory, 1, &error));
        device->backend->free(device, memory);
        CHECK(byte == 7 && get(&current) == 0 && current == callers[i]);
    }
    return true;
}

int main(void) {
    if (llmc_cuda_open(NULL, &device, &error) != LLMC_OK) {
        report_skip("calls_leave_the_context_alone", error.message);
        return 0;
    }
    int failed = RUN(calls_leave_the_context_alone);
    llmc_device_close(device);
    return failed;
}
