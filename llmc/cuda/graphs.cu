// Capturing and launching CUDA graphs.
#include "llmc/cuda/operations.cuh"

namespace llmc {

static const char CAPTURING[] = "capturing a CUDA graph";

// Other threads, such as the one that saves a checkpoint, may go on using the GPU meanwhile.
llmc_status begin_capture(llmc_device *device, void **stream, llmc_error *error) {
    Current current(device);
    cudaStream_t own;
    LLMC_TRY(check(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking), CAPTURING, error));
    cudaError_t result = cudaStreamBeginCapture(own, cudaStreamCaptureModeRelaxed);
    if (result == cudaSuccess) {
        *stream = own;
    } else {
        cudaStreamDestroy(own);
    }
    return check(result, CAPTURING, error);
}

llmc_status end_capture(const llmc_context *context, void **graph, llmc_error *error) {
    cudaGraph_t nodes = nullptr;
    cudaError_t result = cudaStreamEndCapture(stream_of(context), &nodes);
    if (result == cudaSuccess && graph)
        result = cudaGraphInstantiate(reinterpret_cast<cudaGraphExec_t *>(graph), nodes);
    if (nodes) cudaGraphDestroy(nodes);
    cudaStreamDestroy(stream_of(context));
    return graph ? check(result, CAPTURING, error) : LLMC_OK;
}

llmc_status launch_graph(const llmc_context *context, void *graph, llmc_error *error) {
    return check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), stream_of(context)),
                 "launching a CUDA graph", error);
}

void free_graph(llmc_device *device, void *graph) {
    Current current(device);
    cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph));
}

} // namespace llmc
