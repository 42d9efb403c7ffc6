// A thread's place in its warp and block, their barriers, and their reductions in a fixed order.
#pragma once

#include <cmath>

namespace llmc {

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ inline int lane_index() { return threadIdx.x % WARP; }

// For a value that all lanes agree on: tells the compiler so, which then spares their registers.
__device__ inline int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
__device__ inline int warp_index() { return uniform(threadIdx.x / WARP); }

// Barriers 1 to 15, for some of a block's warps, or for warps in different branches.
__device__ inline void named_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ inline void named_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Over each aligned group of LANES lanes; every lane gets the result.
template <int LANES = WARP, typename T>
__device__ inline T warp_sum(T value) {
#pragma unroll
    for (int gap = LANES / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(ALL_LANES, value, gap);
    return value;
}

template <int LANES = WARP>
__device__ inline float warp_max(float value) {
#pragma unroll
    for (int gap = LANES / 2; gap > 0; gap /= 2) {
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, gap));
    }
    return value;
}

// Over a one-dimensional block of whole warps; every thread calls it and gets the result.
template <typename T, typename WarpReduce>
__device__ inline T block_reduce(T value, T neutral, WarpReduce over_warp) {
    __shared__ T of_warp[WARP];
    int lane = threadIdx.x % WARP;
    value = over_warp(value);
    if (lane == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = lane < int(blockDim.x / WARP) ? of_warp[lane] : neutral;
    __syncthreads();
    return over_warp(value);
}

template <typename T>
__device__ inline T block_sum(T value) {
    return block_reduce(value, T(0), [](T own) { return warp_sum(own); });
}

__device__ inline float block_max(float value) {
    return block_reduce(value, -INFINITY, [](float own) { return warp_max(own); });
}

} // namespace llmc
