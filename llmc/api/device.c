// The entry points for the library's version, and for a device's memory and streams.
#include "llmc/api/checks.h"
#include "llmc/llmc.h"

const char *llmc_version(void) { return LLMC_VERSION; }

void llmc_device_close(llmc_device *device) {
    if (device) device->backend->close(device);
}

llmc_status llmc_device_describe(llmc_device *device, llmc_device_info *info, llmc_error *error) {
    LLMC_REQUIRE(device, error, "device is NULL");
    LLMC_REQUIRE(info, error, "info is NULL");
    LLMC_TRY(LLMC_CHECK_SIZE(info, error));
    *info = device->info;
    return device->backend->free_bytes(device, &info->free_bytes, error);
}

llmc_status llmc_device_allocate(llmc_device *device, size_t bytes, void **memory,
                                 llmc_error *error) {
    LLMC_REQUIRE(memory, error, "memory is NULL");
    *memory = NULL;
    LLMC_REQUIRE(device, error, "device is NULL");
    return device->backend->allocate(device, bytes ? bytes : 1, memory, error);
}

void llmc_device_free(llmc_device *device, void *memory) {
    if (device && memory) device->backend->free(device, memory);
}

llmc_status llmc_upload(const llmc_context *context, void *to, const void *host_from, size_t bytes,
                        llmc_error *error) {
    llmc_context where;
    LLMC_TRY(llmc_import_context(&where, context, error));
    if (bytes == 0) return LLMC_OK;
    LLMC_REQUIRE(to && host_from, error, "%s is NULL", to ? "host_from" : "to");
    return where.device->backend->upload(&where, to, host_from, bytes, error);
}

llmc_status llmc_download(const llmc_context *context, void *host_to, const void *from,
                          size_t bytes, llmc_error *error) {
    llmc_context where;
    LLMC_TRY(llmc_import_context(&where, context, error));
    if (bytes == 0) return LLMC_OK;
    LLMC_REQUIRE(host_to && from, error, "%s is NULL", from ? "host_to" : "from");
    return where.device->backend->download(&where, host_to, from, bytes, error);
}

llmc_status llmc_synchronize(const llmc_context *context, llmc_error *error) {
    llmc_context where;
    LLMC_TRY(llmc_import_context(&where, context, error));
    LLMC_TRY(where.device->backend->synchronize(&where, error));
    return llmc_device_check(where.device, error);
}

llmc_status llmc_device_check(llmc_device *device, llmc_error *error) {
    LLMC_REQUIRE(device, error, "device is NULL");
    return device->backend->check(device, error);
}
