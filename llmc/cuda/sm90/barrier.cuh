// Hopper's barriers, clusters and register budgets. Shared memory is named by 32-bit addresses.
#pragma once

#include "llmc/cuda/vector.cuh"

namespace llmc::sm90 {

constexpr int WARPGROUP = 128;

__device__ inline uint32_t shared_address(const void *pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

// True in one lane of a converged warp.
__device__ inline bool elect_one() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

// An mbarrier: a phase ends once its arrivals and its expected bytes are all in.
struct Barrier {
    uint32_t address;

    __device__ void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
    }
    __device__ void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }
    __device__ void arrive_expecting(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address),
                     "r"(bytes)
                     : "memory");
    }
    // On the same barrier of another block of the cluster.
    __device__ void arrive_in(int block) const {
        asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
                     "r"(block)
                     : "memory");
    }
    // Until the phase with this parity has ended. A new barrier counts as having ended phase 1.
    __device__ void wait(uint32_t parity) const {
        asm volatile("{ .reg .pred done;\n"
                     "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra retry; }" ::"r"(address),
                     "r"(parity)
                     : "memory");
    }
};

// A place in a ring of stages that a producer fills and consumers empty. Each side keeps its own.
template <int STAGES>
struct Ring {
    static constexpr int BYTES = 16 * STAGES;
    uint32_t barriers;
    uint32_t stage = 0, parity = 0;

    __device__ Barrier full() const { return {barriers + 16 * stage}; }
    __device__ Barrier empty() const { return {barriers + 16 * stage + 8}; }
    __device__ void wait_until_full() const { full().wait(parity); }
    __device__ void wait_until_empty() const { empty().wait(parity ^ 1); }
    __device__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
    __device__ void init(int consumers) const {
        for (int i = 0; i < STAGES; i++) {
            Barrier{barriers + 16 * i}.init(1);
            Barrier{barriers + 16 * i + 8}.init(consumers);
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
};

__device__ inline void cluster_sync() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// For a kernel that starts early: waits for the stream's earlier work, and lets the next such
// kernel's blocks start as this one's end.
__device__ inline void grid_dependency_sync() {
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

// A producer warpgroup hands its registers to the consumers.
template <int REGISTERS>
__device__ inline void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
__device__ inline void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

} // namespace llmc::sm90
