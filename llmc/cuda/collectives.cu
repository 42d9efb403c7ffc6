// Collectives by NCCL. All run in order on one stream of their own, tied to the caller's by events.
#include <atomic>
#include <new>

#include "llmc/cuda/memory.cuh"
#include "llmc/parallel/transport.h"

#if defined(LLMC_NO_NCCL) || !__has_include(<nccl.h>)

llmc_status llmc_nccl_open(llmc_device *, llmc_transport *, llmc_transport **, llmc_error *error) {
    return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                     "this build of llmc has no NCCL, which many GPUs need: install its library "
                     "and its header, and build again");
}

#else

#include <nccl.h>

namespace llmc {
namespace {

// clang-format off
#define FUNCTIONS(X) X(GetUniqueId) X(CommInitRank) X(CommDestroy) X(CommAbort) \
    X(CommGetAsyncError) X(GetErrorString) X(AllReduce) X(Reduce) X(Broadcast) X(ReduceScatter) \
    X(AllGather)
// clang-format on
#define DECLARE(name) decltype(&nccl##name) name;
#define LOOK_UP(name) {"nccl" #name, &nccl.name},

struct Nccl {
    llmc_transport base;
    FUNCTIONS(DECLARE)
    llmc_device *device;
    ncclComm_t communicator;
    cudaStream_t stream;
    cudaEvent_t ready, done;
    std::atomic<int64_t> started;
    int64_t *finished; // host memory that the device writes, so that a look needs no CUDA call
};

Nccl &nccl_of(llmc_transport *transport) { return *reinterpret_cast<Nccl *>(transport); }

llmc_status check_nccl(const Nccl &nccl, ncclResult_t result, llmc_error *error) {
    if (result == ncclSuccess) return LLMC_OK;
    bool shares_gpu = result == ncclInvalidUsage && !nccl.started;
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "NCCL: %s%s", nccl.GetErrorString(result),
                     shares_gpu ? "; each rank needs a GPU of its own" : "");
}

llmc_status check_cuda(cudaError_t result, llmc_error *error) {
    return check(result, "exchanging with other ranks", error);
}

ncclResult_t enqueue(const Nccl &nccl, const llmc_collective &op) {
    ncclDataType_t type = op.element_bytes == 4   ? ncclFloat32
                          : op.element_bytes == 2 ? ncclBfloat16
                                                  : ncclUint8;
    size_t count = size_t(op.count);
    void *data = op.data;
    auto own = [&] {
        return static_cast<char *>(data) + nccl.base.rank * count * op.element_bytes;
    };
    ncclComm_t all = nccl.communicator;
    switch (op.kind) {
    case LLMC_ALL_REDUCE: return nccl.AllReduce(data, data, count, type, ncclSum, all, nccl.stream);
    case LLMC_REDUCE:
        return nccl.Reduce(data, data, count, type, ncclSum, op.root, all, nccl.stream);
    case LLMC_BROADCAST: return nccl.Broadcast(data, data, count, type, op.root, all, nccl.stream);
    case LLMC_REDUCE_SCATTER:
        return nccl.ReduceScatter(data, own(), count, type, ncclSum, all, nccl.stream);
    default: return nccl.AllGather(own(), data, count, type, all, nccl.stream);
    }
}

llmc_status start(llmc_transport *transport, const llmc_collective *op, void *stream,
                  llmc_error *error) {
    Nccl &nccl = nccl_of(transport);
    Current current(nccl.device);
    LLMC_TRY(check_cuda(order_streams(static_cast<cudaStream_t>(stream), nccl.ready, nccl.stream),
                        error));
    nccl.started++;
    return check_nccl(nccl, enqueue(nccl, *op), error);
}

__global__ void report_kernel(volatile int64_t *finished, int64_t count) { *finished = count; }

llmc_status join(llmc_transport *transport, void *stream, llmc_error *error) {
    Nccl &nccl = nccl_of(transport);
    Current current(nccl.device);
    LLMC_TRY(check_cuda(order_streams(nccl.stream, nccl.done, static_cast<cudaStream_t>(stream)),
                        error));
    llmc_context own = {sizeof own, nccl.device, nccl.stream, nullptr, 0};
    return launch(&own, error, "exchanging with other ranks", report_kernel, {1, 1}, nccl.finished,
                  nccl.started.load());
}

llmc_backlog backlog(llmc_transport *transport) {
    Nccl &nccl = nccl_of(transport);
    ncclResult_t state = ncclSuccess;
    nccl.CommGetAsyncError(nccl.communicator, &state);
    bool failed = state != ncclSuccess && state != ncclInProgress;
    return {nccl.started, *static_cast<volatile int64_t *>(nccl.finished),
            failed ? nccl.GetErrorString(state) : nullptr};
}

void close_nccl(llmc_transport *transport, bool together) {
    Nccl &nccl = nccl_of(transport);
    Current current(nccl.device);
    if (together) cudaStreamSynchronize(nccl.stream);
    if (nccl.communicator) (together ? nccl.CommDestroy : nccl.CommAbort)(nccl.communicator);
    if (nccl.ready) cudaEventDestroy(nccl.ready);
    if (nccl.done) cudaEventDestroy(nccl.done);
    if (nccl.stream) cudaStreamDestroy(nccl.stream);
    free_host(nccl.device, nccl.finished);
    delete &nccl;
}

// The stream has the highest priority, so that a collective gets the next free multiprocessors.
llmc_status prepare(Nccl &nccl, llmc_error *error) {
    const char *const names[] = {LLMC_NCCL_FOLDER "libnccl.so.2", "libnccl.so.2", nullptr};
    const llmc_symbol symbols[] = {FUNCTIONS(LOOK_UP){}};
    LLMC_TRY(llmc_load_library("LLMC_NCCL_LIBRARY", names, symbols, error));
    int lowest, highest;
    LLMC_TRY(check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest), error));
    LLMC_TRY(check_cuda(cudaStreamCreateWithPriority(&nccl.stream, cudaStreamNonBlocking, highest),
                        error));
    LLMC_TRY(check_cuda(cudaEventCreateWithFlags(&nccl.ready, cudaEventDisableTiming), error));
    LLMC_TRY(check_cuda(cudaEventCreateWithFlags(&nccl.done, cudaEventDisableTiming), error));
    void *finished;
    LLMC_TRY(allocate_host(nccl.device, sizeof *nccl.finished, &finished, error));
    nccl.finished = static_cast<int64_t *>(finished);
    *nccl.finished = 0;
    return LLMC_OK;
}

llmc_status connect_ranks(Nccl &nccl, llmc_transport *host, llmc_error *error) {
    ncclUniqueId id = {};
    if (host->rank == 0) LLMC_TRY(check_nccl(nccl, nccl.GetUniqueId(&id), error));
    llmc_collective share = {LLMC_BROADCAST, &id, sizeof id, 1, 0};
    LLMC_TRY(host->start(host, &share, nullptr, error));
    ncclComm_t made;
    LLMC_TRY(check_nccl(nccl, nccl.CommInitRank(&made, host->ranks, id, host->rank), error));
    nccl.communicator = made;
    return LLMC_OK;
}

} // namespace
} // namespace llmc

llmc_status llmc_nccl_open(llmc_device *device, llmc_transport *host, llmc_transport **opened,
                           llmc_error *error) {
    using namespace llmc;
    Nccl *nccl = new (std::nothrow) Nccl();
    if (!nccl) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory for a group");
    nccl->base = {host->rank, host->ranks, start, join, backlog, close_nccl};
    nccl->device = device;
    *opened = &nccl->base;
    Current current(device);
    LLMC_TRY(prepare(*nccl, error));
    return connect_ranks(*nccl, host, error);
}

#endif
