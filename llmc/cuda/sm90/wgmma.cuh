// Warpgroup matrix products: d[64, N] (+)= a[64, 16] * b[16, N], with d in registers.
//
// Lane l of warp w holds rows 16 * w + l / 4 and that + 8, which we call its halves 0 and 1:
// d[4 * j + 2 * half + i] is in column 8 * j + 2 * (l % 4) + i.
#pragma once

#include "llmc/cuda/sm90/tma.cuh"

namespace llmc::sm90 {

// Which dimension runs along a box's rows: the inner one of the product, or the outer.
enum class Major { K = 0, MN = 1 };

// An operand in swizzled boxes of 64 columns. It holds the low half of the hardware's descriptor.
template <Major MAJOR>
struct SharedOperand {
    uint32_t bits;
    int box_bytes; // from one box to the next along the columns

    __device__ SharedOperand(uint32_t address, int bytes)
        : bits((address & 0x3ffff) >> 4 | (MAJOR == Major::MN ? bytes >> 4 : 1) << 16),
          box_bytes(bytes) {}

    // The descriptor of inner elements [16 * step, 16 * step + 16).
    __device__ uint64_t at(int step) const {
        constexpr uint64_t GROUPS_OF_8_ROWS = 8 * BOX_ROW_BYTES >> 4, SWIZZLE_128 = 1;
        int offset =
            MAJOR == Major::K ? step / 4 * box_bytes + step % 4 * 32 : step * 16 * BOX_ROW_BYTES;
        return SWIZZLE_128 << 62 | GROUPS_OF_8_ROWS << 32 | (bits + (offset >> 4));
    }
};

// 16 x 16 elements of 16 bits across a warp: eight accumulators d[8 * s ...], packed in pairs.
struct Fragment {
    uint32_t at[4];
};

template <typename T>
__device__ inline Fragment fragment_of(const float *d) {
    return {pack_pair<T>(d[0], d[1]), pack_pair<T>(d[2], d[3]), pack_pair<T>(d[4], d[5]),
            pack_pair<T>(d[6], d[7])};
}

// Four matrices of 8 x 8; each lane gives the address of one row.
__device__ inline void store_matrices(uint32_t row, const Fragment &f) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(f.at[0]), "r"(f.at[1]), "r"(f.at[2]), "r"(f.at[3])
                 : "memory");
}

__device__ inline Fragment load_matrices(uint32_t row) {
    Fragment f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
                 : "r"(row)
                 : "memory");
    return f;
}

// This lane's row for a fragment: columns [16 * step, 16 * step + 16) of 16 swizzled rows.
__device__ inline uint32_t fragment_offset(int step) {
    return swizzled(lane_index() % 16, 2 * step + lane_index() / 16);
}

// Products are issued between wgmma_fence and wgmma_commit, and run while the warps go on.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING>
__device__ inline void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across this point.
template <int COUNT>
__device__ inline void fence_operand(float (&d)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i])::"memory");
}
template <int COUNT>
__device__ inline void fence_operand(Fragment (&f)[COUNT]) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; i++) asm volatile("" : "+r"(f[i / 4].at[i % 4])::"memory");
}

// PTX wants every accumulator spelled out, once by number and once as an operand.
#define LLMC_NAMES_64                                                                              \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"                         \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LLMC_NAMES_128                                                                             \
    LLMC_NAMES_64                                                                                  \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"             \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LLMC_NAMES_192                                                                             \
    LLMC_NAMES_128                                                                                 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define LLMC_NAMES_224                                                                             \
    LLMC_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, "        \
                   "%108, %109, %110, %111"
#define LLMC_NAMES_256                                                                             \
    LLMC_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, "    \
                   "%124, %125, %126, %127"
#define LLMC_D4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define LLMC_D16(i) LLMC_D4(i), LLMC_D4((i) + 4), LLMC_D4((i) + 8), LLMC_D4((i) + 12)
#define LLMC_D_64 LLMC_D16(0), LLMC_D16(16)
#define LLMC_D_128 LLMC_D_64, LLMC_D16(32), LLMC_D16(48)
#define LLMC_D_192 LLMC_D_128, LLMC_D16(64), LLMC_D16(80)
#define LLMC_D_224 LLMC_D_192, LLMC_D16(96)
#define LLMC_D_256 LLMC_D_224, LLMC_D16(112)

#define LLMC_WGMMA_OF(TYPES, N, ADD, OPERANDS, ...)                                                \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADD ", 0;\n"                                \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32" TYPES " {" LLMC_NAMES_##N        \
                 "}, " OPERANDS "; }"                                                              \
                 : LLMC_D_##N                                                                      \
                 : "r"(int(add)), __VA_ARGS__)
#define LLMC_WGMMA(N, ...)                                                                         \
    if constexpr (2 * COUNT == (N) && std::is_same_v<T, bf16>)                                     \
        LLMC_WGMMA_OF(".bf16.bf16", N, __VA_ARGS__);                                               \
    if constexpr (2 * COUNT == (N) && std::is_same_v<T, f16>)                                      \
    LLMC_WGMMA_OF(".f16.f16", N, __VA_ARGS__)

// One step of 16 along the inner dimension. Without `add`, d's old values do not matter.
template <typename T, int COUNT, Major A, Major B>
__device__ inline void multiply(float (&d)[COUNT], SharedOperand<A> a, SharedOperand<B> b, int step,
                                bool add) {
    static_assert(COUNT == 32 || COUNT == 64 || COUNT == 96 || COUNT == 112 || COUNT == 128);
#define LLMC_INPUTS "l"(a.at(step)), "l"(b.at(step)), "n"(int(A)), "n"(int(B))
    LLMC_WGMMA(64, "%32", "%33, %34, add, 1, 1, %35, %36", LLMC_INPUTS);
    LLMC_WGMMA(128, "%64", "%65, %66, add, 1, 1, %67, %68", LLMC_INPUTS);
    LLMC_WGMMA(192, "%96", "%97, %98, add, 1, 1, %99, %100", LLMC_INPUTS);
    LLMC_WGMMA(224, "%112", "%113, %114, add, 1, 1, %115, %116", LLMC_INPUTS);
    LLMC_WGMMA(256, "%128", "%129, %130, add, 1, 1, %131, %132", LLMC_INPUTS);
#undef LLMC_INPUTS
}

// The same with `a` in registers, which must stay as they are until the product is done.
template <typename T, int COUNT, int STEPS, Major B>
__device__ inline void multiply(float (&d)[COUNT], const Fragment (&a)[STEPS], SharedOperand<B> b,
                                int step, bool add) {
    static_assert(COUNT == 32 || COUNT == 64 || COUNT == 128);
#define LLMC_INPUTS                                                                                \
    "r"(a[step].at[0]), "r"(a[step].at[1]), "r"(a[step].at[2]), "r"(a[step].at[3]),                \
        "l"(b.at(step)), "n"(int(B))
    LLMC_WGMMA(64, "%32", "{%33, %34, %35, %36}, %37, add, 1, 1, %38", LLMC_INPUTS);
    LLMC_WGMMA(128, "%64", "{%65, %66, %67, %68}, %69, add, 1, 1, %70", LLMC_INPUTS);
    LLMC_WGMMA(256, "%128", "{%129, %130, %131, %132}, %133, add, 1, 1, %134", LLMC_INPUTS);
#undef LLMC_INPUTS
}

// Issues d (+)= a * b over STEPS steps as one group.
template <typename T, int STEPS, int COUNT, typename A, Major B>
__device__ inline void issue_product(float (&d)[COUNT], const A &a, SharedOperand<B> b, bool add) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; step++) multiply<T>(d, a, b, step, add || step > 0);
    wgmma_commit();
}

} // namespace llmc::sm90
