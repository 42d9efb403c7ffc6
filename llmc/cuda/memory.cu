#include "llmc/cuda/memory.cuh"

#include <cstring>

namespace llmc {

llmc_status free_bytes(llmc_device *device, uint64_t *bytes, llmc_error *error) {
    // cudaMemGetInfo counts the page cache as taken, though an allocation reclaims it.
    if (reinterpret_cast<Device *>(device)->integrated) {
        *bytes = llmc_host_available_bytes();
        return LLMC_OK;
    }
    Current current(device);
    size_t unused, total;
    LLMC_TRY(check(cudaMemGetInfo(&unused, &total), "reading the GPU's free memory", error));
    *bytes = unused;
    return LLMC_OK;
}

static llmc_status check_allocation(cudaError_t result, size_t bytes, const char *where,
                                    llmc_error *error) {
    if (result != cudaErrorMemoryAllocation) return check(result, "allocating memory", error);
    cudaGetLastError();
    return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "cannot allocate %zu MiB of %s memory",
                     (bytes + LLMC_MIB - 1) / LLMC_MIB, where);
}

llmc_status allocate(llmc_device *device, size_t bytes, void **memory, llmc_error *error) {
    Current current(device);
    return check_allocation(cudaMalloc(memory, bytes), bytes, "GPU", error);
}

void free_memory(llmc_device *device, void *memory) {
    Current current(device);
    cudaFree(memory);
}

llmc_status allocate_host(llmc_device *device, size_t bytes, void **memory, llmc_error *error) {
    Current current(device);
    return check_allocation(cudaHostAlloc(memory, bytes, cudaHostAllocMapped), bytes, "pinned host",
                            error);
}

void free_host(llmc_device *device, void *memory) {
    Current current(device);
    cudaFreeHost(memory);
}

llmc_status upload(const llmc_context *context, void *to, const void *from, size_t bytes,
                   llmc_error *error) {
    const char *what = "copying to the GPU";
    Staging &staging = device_of(context).staging;
    for (size_t done = 0; done < bytes; done += Staging::SLOT_BYTES) {
        size_t piece = size_t(llmc_min(Staging::SLOT_BYTES, int64_t(bytes - done)));
        char *slot = staging.memory + staging.next * Staging::SLOT_BYTES;
        cudaEvent_t copied = staging.copied[staging.next];
        staging.next = (staging.next + 1) % Staging::SLOTS;
        LLMC_TRY(check(cudaEventSynchronize(copied), what, error));
        memcpy(slot, static_cast<const char *>(from) + done, piece);
        LLMC_TRY(check(cudaMemcpyAsync(static_cast<char *>(to) + done, slot, piece,
                                       cudaMemcpyDefault, stream_of(context)),
                       what, error));
        LLMC_TRY(check(cudaEventRecord(copied, stream_of(context)), what, error));
    }
    return LLMC_OK;
}

llmc_status download(const llmc_context *context, void *to, const void *from, size_t bytes,
                     llmc_error *error) {
    LLMC_TRY(check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(context)),
                   "copying from the GPU", error));
    return synchronize(context, error);
}

llmc_status set_bytes(const llmc_context *context, void *to, int value, size_t bytes,
                      llmc_error *error) {
    return check(cudaMemsetAsync(to, value, bytes, stream_of(context)), "filling memory", error);
}

llmc_status copy_rows(const llmc_context *context, const llmc_copy_rows *op, llmc_error *error) {
    return check(cudaMemcpy2DAsync(op->to, op->to_pitch, op->from, op->from_pitch, op->row_bytes,
                                   size_t(op->rows), cudaMemcpyDeviceToDevice, stream_of(context)),
                 "copying rows", error);
}

llmc_status synchronize(const llmc_context *context, llmc_error *error) {
    return check(cudaStreamSynchronize(stream_of(context)), "waiting for the GPU", error);
}

} // namespace llmc
