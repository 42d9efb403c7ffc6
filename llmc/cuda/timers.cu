// What a profile needs of a GPU: events, NVTX ranges and the memory's rating.
#include "llmc/cuda/operations.cuh"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
static void nvtxRangePushA(const char *) {}
static void nvtxRangePop() {}
#endif

namespace llmc {

static cudaEvent_t event_of(const llmc_mark *mark) { return static_cast<cudaEvent_t>(mark->event); }

llmc_status set_mark(const llmc_context *context, llmc_mark *mark, llmc_error *error) {
    if (!mark->event) {
        cudaEvent_t event;
        LLMC_TRY(check(cudaEventCreate(&event), "making a timer", error));
        mark->event = event;
    }
    return check(cudaEventRecord(event_of(mark), stream_of(context)), "setting a timer", error);
}

llmc_status seconds_between(const llmc_context *, const llmc_mark *from, const llmc_mark *to,
                            double *seconds, llmc_error *error) {
    float milliseconds;
    LLMC_TRY(check(cudaEventSynchronize(event_of(to)), "waiting for a timer", error));
    LLMC_TRY(check(cudaEventElapsedTime(&milliseconds, event_of(from), event_of(to)),
                   "reading a timer", error));
    *seconds = milliseconds * 1e-3;
    return LLMC_OK;
}

void free_mark(llmc_device *device, llmc_mark *mark) {
    Current current(device);
    if (mark->event) cudaEventDestroy(event_of(mark));
    mark->event = nullptr;
}

void begin_range(const char *name) { nvtxRangePushA(name); }

void end_range() { nvtxRangePop(); }

double bytes_per_second(llmc_device *device) {
    int index = reinterpret_cast<Device *>(device)->index, kilohertz = 0, bits = 0;
    if (cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, index) != cudaSuccess ||
        cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, index) != cudaSuccess) {
        cudaGetLastError();
    }
    return 2 * 1e3 * kilohertz * bits / 8; // two transfers a cycle
}

} // namespace llmc
