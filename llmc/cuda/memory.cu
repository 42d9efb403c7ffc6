#include "llmc/cuda/memory.cuh"

#include <pthread.h>
#include <sys/mman.h>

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

// ---- Pinned host memory. cudaHostAlloc takes small pages one by one, at 2 GB/s. Huge pages that
// many threads touch, and CUDA then pins, come six times as fast.

namespace {

constexpr size_t PAGE_BYTES = 4096, LEAST_MAPPED_BYTES = 64 * LLMC_MIB;

// It fills the page before the caller's bytes.
struct HostHeader {
    size_t mapped_bytes; // 0: from cudaHostAlloc
};

struct Pages {
    char *first, *stop;
};

void *touch(void *pages) {
    auto [first, stop] = *static_cast<Pages *>(pages);
    for (volatile char *page = first; page < stop; page += PAGE_BYTES) *page = 0;
    return nullptr;
}

// Only for speed: pinning takes any pages that a thread could not.
void touch_in_parallel(char *memory, size_t bytes) {
    constexpr int THREADS = 16;
    Pages shares[THREADS];
    pthread_t threads[THREADS];
    int started = 0;
    for (int i = 0; i < THREADS; i++) {
        shares[i] = {memory + bytes / THREADS * i, memory + bytes / THREADS * (i + 1)};
        started += pthread_create(&threads[started], nullptr, touch, &shares[i]) == 0;
    }
    while (started > 0) pthread_join(threads[--started], nullptr);
}

// Null where kernels could not use such memory by its host address.
void *map_and_pin(const Device &device, size_t bytes) {
    int is_usable = 0;
    cudaDeviceGetAttribute(&is_usable, cudaDevAttrCanUseHostPointerForRegisteredMem, device.index);
    if (!is_usable) return nullptr;
    void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
    madvise(memory, bytes, MADV_HUGEPAGE);
    touch_in_parallel(static_cast<char *>(memory), bytes);
    if (cudaHostRegister(memory, bytes, cudaHostRegisterMapped) == cudaSuccess) return memory;
    cudaGetLastError();
    munmap(memory, bytes);
    return nullptr;
}

} // namespace

llmc_status allocate_host(llmc_device *device, size_t bytes, void **memory, llmc_error *error) {
    Current current(device);
    size_t whole = PAGE_BYTES + bytes;
    void *start = nullptr;
    if (bytes >= LEAST_MAPPED_BYTES)
        start = map_and_pin(*reinterpret_cast<Device *>(device), whole);
    HostHeader header = {start ? whole : 0};
    if (!start) {
        LLMC_TRY(check_allocation(cudaHostAlloc(&start, whole, cudaHostAllocMapped), bytes,
                                  "pinned host", error));
    }
    *static_cast<HostHeader *>(start) = header;
    *memory = static_cast<char *>(start) + PAGE_BYTES;
    return LLMC_OK;
}

void free_host(llmc_device *device, void *memory) {
    if (!memory) return;
    Current current(device);
    void *start = static_cast<char *>(memory) - PAGE_BYTES;
    size_t mapped_bytes = static_cast<HostHeader *>(start)->mapped_bytes;
    if (mapped_bytes == 0) {
        cudaFreeHost(start);
        return;
    }
    cudaDeviceSynchronize(); // as cudaFreeHost does
    cudaHostUnregister(start);
    munmap(start, mapped_bytes);
}

// ---- Copies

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
