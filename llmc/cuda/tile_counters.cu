#include "llmc/cuda/tile_counters.cuh"

namespace llmc {

// The caller's streams need not wait for the default one, so this waits for it.
llmc_status TileCounters::open(llmc_error *error) {
    const char *what = "opening the GPU";
    LLMC_TRY(check(cudaMalloc(&counters, COUNT * sizeof *counters), what, error));
    LLMC_TRY(check(cudaMemsetAsync(counters, 0, COUNT * sizeof *counters, cudaStreamPerThread),
                   what, error));
    return check(cudaStreamSynchronize(cudaStreamPerThread), what, error);
}

void TileCounters::close() { cudaFree(counters); }

uint32_t *TileCounters::of_stream(cudaStream_t stream) {
    // An id is never used again, as a handle may be; but a capturing stream does not give its id.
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
    return at < COUNT ? counters + at : nullptr;
}

} // namespace llmc
