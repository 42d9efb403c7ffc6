// The CUDA device, and the host's side of launching a kernel.
#pragma once

#include <cublasLt.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "llmc/backend.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"

namespace llmc {

using bf16 = __nv_bfloat16;
using f16 = __half;

// Host memory that kernels write, so that a fault is reported with no wait for the device.
struct LabelFault {
    enum Kind : int32_t { NONE, OUT_OF_RANGE, TOO_MANY_ROWS } kind;
    int64_t row, value, limit;
};

// Uploads pass through a ring of pinned buffers, so that the host never waits for running kernels.
struct Staging {
    static constexpr int SLOTS = 8;
    static constexpr size_t SLOT_BYTES = LLMC_MIB;
    char *memory;
    cudaEvent_t copied[SLOTS];
    int next;
};

struct Device {
    llmc_device base;
    int index;
    bool tf32;
    bool integrated; // it shares the host's memory, as DGX Spark's and Jetson's GPUs do
    cublasLtHandle_t cublas;
    LabelFault *fault;
    Staging staging;
    cudaStream_t side_stream;    // see `fork` in backend.h
    cudaEvent_t side_event;      // orders it with the caller's
    void *encode_tensor_map;     // the driver's cuTensorMapEncodeTiled, with Hopper's kernels
    int (*get_context)(void **); // cuCtxGetCurrent
    int (*set_context)(void *);  // cuCtxSetCurrent
};

inline Device &device_of(const llmc_context *context) {
    return *reinterpret_cast<Device *>(context->device);
}
inline cudaStream_t stream_of(const llmc_context *context) {
    return static_cast<cudaStream_t>(context->stream);
}
inline int processors_of(const llmc_context *context) { return context->device->info.processors; }

inline bool is_aligned(const void *pointer, size_t bytes) {
    return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// LLMC_OK, or a message that names `what`, the cause and, where there is one, the fix.
llmc_status check(cudaError_t result, const char *what, llmc_error *error);

// What is queued on `then` from now on waits for what `first` has so far. A wait is for the event
// as last recorded, so one event serves every time.
inline cudaError_t order_streams(cudaStream_t first, cudaEvent_t event, cudaStream_t then) {
    cudaError_t result = cudaEventRecord(event, first);
    return result == cudaSuccess ? cudaStreamWaitEvent(then, event) : result;
}

// Makes the device the calling thread's current one for a scope, then gives the thread back the
// context that it had, or none. Going back by cudaSetDevice would not do: a new thread's device
// reads as 0, so every rank would make a context of half a GiB on GPU 0.
class Current {
  public:
    explicit Current(const llmc_device *base) : device(*reinterpret_cast<const Device *>(base)) {
        device.get_context(&previous);
        cudaSetDevice(device.index);
    }
    ~Current() { device.set_context(previous); }
    Current(const Current &) = delete;
    Current &operator=(const Current &) = delete;

  private:
    const Device &device;
    void *previous = nullptr;
};

struct Grid {
    dim3 blocks, threads;
    size_t shared_bytes = 0;
    // Hopper: the kernel calls grid_dependency_sync before any access.
    bool dependent_launch = false;
};

template <typename... Parameters, typename... Arguments>
llmc_status launch(const llmc_context *context, llmc_error *error, const char *name,
                   void (*kernel)(Parameters...), Grid grid, Arguments &&...arguments) {
    if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return LLMC_OK;
    if (grid.shared_bytes > 32 * 1024) {
        LLMC_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            int(grid.shared_bytes)),
                       name, error));
    }
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {grid.blocks,        grid.threads, grid.shared_bytes,
                                 stream_of(context), &early,       grid.dependent_launch};
    return check(cudaLaunchKernelEx(&config, kernel, arguments...), name, error);
}

// Calls `body` with a value of the element type: [&](auto zero) { using T = decltype(zero); ... }
template <typename Body>
llmc_status with_dtype(llmc_dtype dtype, Body body) {
    if (dtype == LLMC_BF16) return body(bf16{});
    if (dtype == LLMC_F16) return body(f16{});
    return body(float{});
}

// The same for the two types that a model computes in.
template <typename Body>
llmc_status with_model_dtype(llmc_dtype dtype, Body body) {
    return dtype == LLMC_BF16 ? body(bf16{}) : body(float{});
}

} // namespace llmc
