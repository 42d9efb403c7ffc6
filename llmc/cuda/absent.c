// Stands in for the CUDA back end where it is not built.
#include "llmc/base/error.h"

llmc_status llmc_cuda_open(const llmc_device_options *options, llmc_device **device,
                           llmc_error *error) {
    (void)options;
    if (device) *device = NULL;
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "this build of llmc has no CUDA back end");
}
