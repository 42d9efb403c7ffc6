// Opens a GPU, and chooses the table of operations for its architecture.
#include <cstdio>
#include <cstdlib>

#include "llmc/cuda/memory.cuh"
#include "llmc/cuda/operations.cuh"
#include "llmc/cuda/softmax.cuh"
#include "llmc/cuda/tile_counters.cuh"
#include "llmc/parallel/transport.h"

namespace llmc {

llmc_status check(cudaError_t result, const char *what, llmc_error *error) {
    if (result == cudaSuccess) return LLMC_OK;
    cudaGetLastError();
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "%s: %s", what, cudaGetErrorString(result));
}

// With what only this file needs to see.
struct OpenDevice : Device {
    TileCounters tile_counters;
};

uint32_t *tile_counter(const llmc_context *context) {
    auto &device = static_cast<OpenDevice &>(device_of(context));
    return device.tile_counters.of_stream(stream_of(context));
}

namespace {

llmc_status report_fault(llmc_device *device, llmc_error *error) {
    volatile LabelFault *fault = reinterpret_cast<Device *>(device)->fault;
    LabelFault::Kind kind = fault->kind;
    if (kind == LabelFault::NONE) return LLMC_OK;
    long long row = fault->row, value = fault->value, limit = fault->limit;
    fault->kind = LabelFault::NONE;
    if (kind == LabelFault::TOO_MANY_ROWS) {
        return LLMC_FAIL(error, LLMC_ERROR_ARGUMENT,
                         "%lld rows are counted, but counted_rows_bound is %lld", value, limit);
    }
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "labels[%lld] is %lld: a label must be in [0, %lld) or the ignore index", row,
                     value, limit);
}

llmc_status fork_stream(const llmc_context *context, void **stream, llmc_error *error) {
    Device &device = device_of(context);
    *stream = device.side_stream;
    return check(order_streams(stream_of(context), device.side_event, device.side_stream),
                 "forking a stream", error);
}

llmc_status join_stream(const llmc_context *context, llmc_error *error) {
    Device &device = device_of(context);
    return check(order_streams(device.side_stream, device.side_event, stream_of(context)),
                 "joining a stream", error);
}

void close_device(llmc_device *base) {
    auto *device = reinterpret_cast<OpenDevice *>(base);
    {
        Current current(base);
        device->tile_counters.close();
        for (cudaEvent_t event : device->staging.copied) {
            if (event) cudaEventDestroy(event);
        }
        if (device->side_event) cudaEventDestroy(device->side_event);
        if (device->side_stream) cudaStreamDestroy(device->side_stream);
        free_host(&device->base, device->staging.memory);
        free_host(&device->base, device->fault);
        if (device->cublas) cublasLtDestroy(device->cublas);
    }
    free(device);
}

// The operation, run with its own GPU current whichever the caller's thread had.
template <auto operation, typename... Arguments>
llmc_status on_device(const llmc_context *context, Arguments... arguments) {
    Current current(context->device);
    return operation(context, arguments...);
}

// For compute capability 8.0 and up.
constexpr llmc_backend portable_backend() {
    llmc_backend table = {};
    table.close = close_device;
    table.free_bytes = free_bytes;
    table.check = report_fault;
    table.allocate = allocate;
    table.free = free_memory;
    table.allocate_host = allocate_host;
    table.free_host = free_host;
    table.upload = on_device<upload>;
    table.download = on_device<download>;
    table.set_bytes = on_device<set_bytes>;
    table.synchronize = on_device<synchronize>;
    table.fill = on_device<fill>;
    table.convert = on_device<convert>;
    table.nf4_quantize = on_device<nf4_quantize>;
    table.nf4_dequantize = on_device<nf4_dequantize>;
    table.copy_rows = on_device<copy_rows>;
    table.sum = on_device<sum>;
    table.adamw = on_device<adamw>;
    table.muon = on_device<muon>;
    table.embedding_forward = on_device<embedding_forward>;
    table.embedding_backward = on_device<embedding_backward>;
    table.norm_forward = on_device<norm_forward>;
    table.norm_backward = on_device<norm_backward>;
    table.linear_forward = on_device<linear_forward>;
    table.linear_backward = on_device<linear_backward>;
    table.fp8_cast = on_device<fp8_cast>;
    table.fp8_forward = on_device<fp8_forward>;
    table.fp8_backward = on_device<fp8_backward>;
    table.rope_forward = on_device<rope_forward>;
    table.rope_backward = on_device<rope_backward>;
    table.attention_forward = on_device<attention_forward>;
    table.attention_backward = on_device<attention_backward>;
    table.softmax_forward = on_device<softmax_forward>;
    table.softmax_backward = on_device<softmax_backward>;
    table.cross_entropy = on_device<cross_entropy>;
    table.linear_cross_entropy = on_device<linear_cross_entropy>;
    table.begin_capture = begin_capture;
    table.end_capture = on_device<end_capture>;
    table.launch_graph = on_device<launch_graph>;
    table.free_graph = free_graph;
    table.set_mark = on_device<set_mark>;
    table.seconds_between = on_device<seconds_between>;
    table.free_mark = free_mark;
    table.begin_range = begin_range;
    table.end_range = end_range;
    table.bytes_per_second = bytes_per_second;
    return table;
}

// With wgmma and the TMA. The LM head's kernels come with its workspace's plan: see loss/plan.c.
constexpr llmc_backend hopper_backend() {
    llmc_backend table = portable_backend();
    table.fork = on_device<fork_stream>;
    table.join = on_device<join_stream>;
    table.muon = on_device<hopper_muon>;
    table.linear_forward = on_device<hopper_linear_forward>;
    table.linear_backward = on_device<hopper_linear_backward>;
    table.fp8_forward = on_device<hopper_fp8_forward>;
    table.fp8_backward = on_device<hopper_fp8_backward>;
    table.fp8_linear_cross_entropy = on_device<hopper_fp8_linear_cross_entropy>;
    table.attention_forward = on_device<hopper_attention_forward>;
    table.attention_backward = on_device<hopper_attention_backward>;
    table.attention_rope_backward = on_device<hopper_attention_rope_backward>;
    return table;
}

constexpr llmc_backend PORTABLE = portable_backend(), HOPPER = hopper_backend();

__global__ void probe_kernel() {}

llmc_status find_gpu(int index, llmc_error *error) {
    int count = 0, driver = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    cudaDriverGetVersion(&driver);
    if (driver == 0 || result == cudaErrorNoDevice) {
        return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "no NVIDIA GPU was found");
    }
    if (result == cudaErrorInsufficientDriver) {
        return LLMC_FAIL(
            error, LLMC_ERROR_DEVICE,
            "the NVIDIA driver serves CUDA %d, and llmc was built with CUDA %d: update "
            "the driver, or build with an older toolkit",
            driver / 1000, CUDART_VERSION / 1000);
    }
    LLMC_TRY(check(result, "looking for a GPU", error));
    if (index >= 0 && index < count) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "there is no GPU %d: this machine shows %d", index,
                     count);
}

llmc_status describe(Device *device, bool portable, llmc_error *error) {
    cudaDeviceProp properties;
    LLMC_TRY(check(cudaGetDeviceProperties(&properties, device->index), "opening the GPU", error));
    llmc_device_info &info = device->base.info;
    info.size = sizeof info;
    info.kind = LLMC_DEVICE_CUDA;
    info.compute_capability = 10 * properties.major + properties.minor;
    info.processors = properties.multiProcessorCount;
    info.hopper_kernels = LLMC_HAS_HOPPER && info.compute_capability == 90 && !portable;
    device->integrated = properties.integrated;
    info.total_bytes = properties.totalGlobalMem;
    snprintf(info.name, sizeof info.name, "%.127s", properties.name);

    if (info.compute_capability < 80) {
        return LLMC_FAIL(error, LLMC_ERROR_DEVICE,
                         "%s has compute capability %d.%d, and llmc needs 8.0 or more", info.name,
                         properties.major, properties.minor);
    }
    cudaFuncAttributes attributes;
    cudaError_t result = cudaFuncGetAttributes(&attributes, probe_kernel);
    if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorInvalidDeviceFunction ||
        result == cudaErrorUnsupportedPtxVersion) {
        cudaGetLastError();
        return LLMC_FAIL(error, LLMC_ERROR_DEVICE,
                         "this build has no code for %s: run make GPU_COMPUTE_CAPABILITY=%d",
                         info.name, info.compute_capability);
    }
    return check(result, "opening the GPU", error);
}

// By name, so that nothing links against the driver's library, and no context is made yet.
llmc_status load_driver(Device *device, llmc_error *error) {
    const char *const names[] = {"libcuda.so.1", nullptr};
    const llmc_symbol symbols[] = {{"cuCtxGetCurrent", &device->get_context},
                                   {"cuCtxSetCurrent", &device->set_context},
                                   {"cuTensorMapEncodeTiled", &device->encode_tensor_map},
                                   {}};
    return llmc_load_library("LLMC_CUDA_DRIVER", names, symbols, error);
}

llmc_status prepare(OpenDevice *device, bool portable, llmc_error *error) {
    Current current(&device->base);
    LLMC_TRY(describe(device, portable, error));
    if (device->base.info.hopper_kernels) {
        device->base.backend = &HOPPER;
        LLMC_TRY(device->tile_counters.open(error));
        LLMC_TRY(check(cudaStreamCreateWithFlags(&device->side_stream, cudaStreamNonBlocking),
                       "opening the GPU", error));
        LLMC_TRY(check(cudaEventCreateWithFlags(&device->side_event, cudaEventDisableTiming),
                       "opening the GPU", error));
    }
    if (cublasLtCreate(&device->cublas) != CUBLAS_STATUS_SUCCESS) {
        return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "cuBLASLt failed to start");
    }
    void *fault, *staging;
    LLMC_TRY(allocate_host(&device->base, sizeof(LabelFault), &fault, error));
    device->fault = static_cast<LabelFault *>(fault);
    *device->fault = {};
    LLMC_TRY(allocate_host(&device->base, Staging::SLOTS * Staging::SLOT_BYTES, &staging, error));
    device->staging.memory = static_cast<char *>(staging);
    for (cudaEvent_t &event : device->staging.copied) {
        LLMC_TRY(check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "opening the GPU",
                       error));
    }
    return free_bytes(&device->base, &device->base.info.free_bytes, error);
}

} // namespace
} // namespace llmc

llmc_status llmc_cuda_open(const llmc_device_options *options, llmc_device **opened,
                           llmc_error *error) {
    LLMC_REQUIRE(opened, error, "device is NULL");
    *opened = nullptr;
    llmc_device_options own;
    LLMC_TRY(LLMC_IMPORT(&own, options, error));
    LLMC_TRY(llmc::find_gpu(own.index, error));

    llmc::OpenDevice found = {};
    LLMC_TRY(llmc::load_driver(&found, error));

    auto *device = static_cast<llmc::OpenDevice *>(malloc(sizeof found));
    if (!device) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory for a device");
    *device = found;
    device->base.backend = &llmc::PORTABLE;
    device->index = own.index;
    device->tf32 = own.tf32;
    llmc_status status = llmc::prepare(device, own.portable, error);
    if (status == LLMC_OK) {
        *opened = &device->base;
    } else {
        llmc::close_device(&device->base);
    }
    return status;
}
