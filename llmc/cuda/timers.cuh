// What a profile needs of a GPU: events, NVTX ranges and the memory's rating.
#pragma once

#include "llmc/cuda/runtime.cuh"

namespace llmc {

llmc_status set_mark(const llmc_context *, llmc_mark *, llmc_error *);
llmc_status seconds_between(const llmc_context *, const llmc_mark *from, const llmc_mark *to,
                            double *seconds, llmc_error *);
void free_mark(llmc_device *, llmc_mark *);
void begin_range(const char *name);
void end_range();
double bytes_per_second(llmc_device *);

} // namespace llmc
