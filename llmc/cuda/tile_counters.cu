#include "llmc/cuda/tile_counters.cuh"

#include <pthread.h>

namespace llmc {
namespace {

// Static, since the smallest allocation takes 2 MiB. So all of a process's devices share them.
constexpr int COUNT = 1024;
__device__ uint32_t counters[COUNT];

struct Owner {
    unsigned long long capture, stream;
} owners[COUNT];
int owned;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

} // namespace

llmc_status find_tile_counters(Device *device, llmc_error *error) {
    return check(cudaGetSymbolAddress(reinterpret_cast<void **>(&device->tile_counters), counters),
                 "opening the GPU", error);
}

uint32_t *tile_counter(const llmc_context *context) {
    // An id is never used again, as a handle may be; but a capturing stream does not give its id.
    cudaStream_t stream = stream_of(context);
    Owner owner = {0, reinterpret_cast<uintptr_t>(stream)};
    cudaStreamCaptureStatus status;
    unsigned long long capture;
    if (cudaStreamGetCaptureInfo(stream, &status, &capture) != cudaSuccess) return nullptr;
    if (status != cudaStreamCaptureStatusNone) {
        owner.capture = capture + 1;
    } else if (cudaStreamGetId(stream, &owner.stream) != cudaSuccess) {
        return nullptr;
    }

    pthread_mutex_lock(&lock);
    int at = 0;
    while (at < owned && (owners[at].capture != owner.capture || owners[at].stream != owner.stream))
        at++;
    if (at == owned && owned < COUNT) owners[owned++] = owner;
    pthread_mutex_unlock(&lock);
    return at < COUNT ? device_of(context).tile_counters + at : nullptr;
}

} // namespace llmc
