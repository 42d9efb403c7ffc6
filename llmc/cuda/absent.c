// Stands in for the CUDA back end where it is not built.
#include "llmc/base/error.h"
#include "llmc/parallel/transport.h"

llmc_status llmc_cuda_open(const llmc_device_options *options, llmc_device **device,
                           llmc_error *error) {
    (void)options;
    if (device) *device = NULL;
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "this build of llmc has no CUDA back end");
}

llmc_status llmc_nccl_open(llmc_device *device, llmc_transport *host, llmc_transport **opened,
                           llmc_error *error) {
    (void)device, (void)host, (void)opened;
    return llmc_cuda_open(NULL, NULL, error);
}
