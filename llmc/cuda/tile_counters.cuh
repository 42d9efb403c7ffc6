// The counters from which persistent kernels draw their tiles. A kernel finds its counter at 0 and
// leaves it so, which spares each launch a memset. Launches that could overlap must not share one,
// so each stream has its own, and so has each stream of each captured graph.
#pragma once

#include <pthread.h>

#include "llmc/cuda/runtime.cuh"

namespace llmc {

class TileCounters {
  public:
    llmc_status open(llmc_error *error);
    void close();
    uint32_t *of_stream(cudaStream_t stream);

  private:
    struct Owner {
        unsigned long long capture, stream;
    };
    static constexpr int COUNT = 1024;
    uint32_t *counters = nullptr; // on the device
    Owner owners[COUNT] = {};
    int owned = 0;
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
};

// For the context's stream, on Hopper. Null once other streams and graphs have taken them all.
uint32_t *tile_counter(const llmc_context *context);

// Hands out the numbers of a launch's tiles to clusters of two blocks. With no counter, the
// clusters take turns.
struct TileDealer {
    int turn;

    __device__ TileDealer() : turn(blockIdx.x / 2) {}

    // Each cluster draws one number too many, and the last draw of all sets the counter back to 0.
    __device__ int draw(uint32_t *counter, int tiles) {
        int clusters = gridDim.x / 2;
        return counter ? atomicInc(counter, tiles + clusters - 1) : (turn += clusters) - clusters;
    }
};

} // namespace llmc
