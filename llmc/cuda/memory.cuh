// Allocation and copies.
#pragma once

#include "llmc/cuda/runtime.cuh"

namespace llmc {

llmc_status free_bytes(llmc_device *, uint64_t *bytes, llmc_error *);
llmc_status allocate(llmc_device *, size_t bytes, void **memory, llmc_error *);
void free_memory(llmc_device *, void *memory);
llmc_status allocate_host(llmc_device *, size_t bytes, void **memory, llmc_error *);
void free_host(llmc_device *, void *memory);

llmc_status upload(const llmc_context *, void *to, const void *from, size_t bytes, llmc_error *);
llmc_status download(const llmc_context *, void *to, const void *from, size_t bytes, llmc_error *);
llmc_status set_bytes(const llmc_context *, void *to, int value, size_t bytes, llmc_error *);
llmc_status copy_rows(const llmc_context *, const llmc_copy_rows *, llmc_error *);
llmc_status synchronize(const llmc_context *, llmc_error *);

} // namespace llmc
