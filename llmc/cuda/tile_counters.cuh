// The counters from which persistent kernels draw their tiles. A kernel finds its counter at 0 and
// leaves it so, which spares each launch a memset. Launches that could overlap must not share one,
// so each stream has its own, and so has each stream of each captured graph.
#pragma once

#include "llmc/cuda/runtime.cuh"

namespace llmc {

// Sets device->tile_counters, for the current GPU.
llmc_status find_tile_counters(Device *device, llmc_error *error);

// For the context's stream, on Hopper. Null once other streams and graphs have taken them all.
uint32_t *tile_counter(const llmc_context *context);

} // namespace llmc
