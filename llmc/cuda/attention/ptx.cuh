// The instructions of compute capability 8.0 that the tensor-core attention kernels use.
#pragma once

#include "llmc/cuda/vector.cuh"

namespace llmc::mma {

__device__ inline uint32_t dynamic_shared_address() {
    extern __shared__ __align__(128) char dynamic_shared[];
    return uint32_t(__cvta_generic_to_shared(dynamic_shared));
}

template <typename V>
__device__ inline V &shared_at(uint32_t address) {
    return *static_cast<V *>(__cvta_shared_to_generic(address));
}

// Global to shared memory. Unless `present`, it reads nothing and writes zeros.
template <int BYTES>
__device__ inline void copy_async(uint32_t to, const void *from, bool present) {
    static_assert(BYTES == 4 || BYTES == 16);
    int read = present ? BYTES : 0;
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     :
                     : "r"(to), "l"(from), "r"(read)
                     : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                     :
                     : "r"(to), "l"(from), "r"(read)
                     : "memory");
    }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
__device__ inline void await_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// Four 8 x 8 matrices. Lane l names row l % 8 of matrix l / 8, and gets from each matrix the two
// elements at row l / 4, column l % 4 * 2.
template <bool TRANSPOSED = false>
__device__ inline uint4 load_matrices(uint32_t row) {
    uint4 m;
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(row)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(row)
                     : "memory");
    }
    return m;
}

// c[16, 8] += a[16, 16] * b[16, 8]. The 8 x 8 matrices of `a` go down, then across; those of `b`
// are transposed. Lane l holds c[l / 4 + i / 2 * 8][l % 4 * 2 + i % 2] in c[i].
template <typename T>
__device__ inline void multiply_add(float (&c)[4], uint4 a, uint32_t b_top, uint32_t b_bottom) {
    if constexpr (std::is_same_v<T, bf16>) {
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_top), "r"(b_bottom));
    } else {
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_top), "r"(b_bottom));
    }
}

} // namespace llmc::mma
