// Wide loads and stores, with fp32 arithmetic.
#pragma once

#include <type_traits>

#include "llmc/cuda/runtime.cuh"
#include "llmc/cuda/threads.cuh"

namespace llmc {

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;

// N elements that move in one access, or in 16-byte ones when they are larger.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T at[N];

    __device__ float operator[](int i) const {
        if constexpr (std::is_same_v<T, bf16> && N % 2 == 0) { // one instruction, not two
            uint32_t pair;
            memcpy(&pair, at + i / 2 * 2, sizeof pair);
            return __uint_as_float(i % 2 ? pair & 0xffff0000u : pair << 16);
        } else {
            return float(at[i]);
        }
    }
    __device__ void set(int i, float value) { at[i] = T(value); }
};

template <int BYTES>
using Word = std::conditional_t<
    BYTES >= 16, uint4,
    std::conditional_t<BYTES == 8, uint2,
                       std::conditional_t<BYTES == 4, uint32_t,
                                          std::conditional_t<BYTES == 2, uint16_t, uint8_t>>>>;

// Copies by words: the 16-bit types' own copy would go an element at a time.
template <int BYTES>
__device__ inline void copy_words(void *to, const void *from) {
#pragma unroll
    for (int i = 0; i < int(BYTES / sizeof(Word<BYTES>)); i++) {
        static_cast<Word<BYTES> *>(to)[i] = static_cast<const Word<BYTES> *>(from)[i];
    }
}

template <int N, typename T>
__device__ inline Vector<T, N> load(const T *from) {
    Vector<T, N> values;
    copy_words<sizeof(T) * N>(&values, from);
    return values;
}

template <int N, typename T>
__device__ inline void store(T *to, const Vector<T, N> &values) {
    copy_words<sizeof(T) * N>(to, &values);
}

__device__ inline void prefetch_to_l2(const void *line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// Two values as one register of a 16-bit type, `low` at the lower address.
template <typename T>
__device__ inline uint32_t pack_pair(float low, float high) {
    uint32_t bits;
    if constexpr (std::is_same_v<T, bf16>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    }
    return bits;
}

template <typename T>
__device__ inline float2 unpack_pair(uint32_t bits) {
    if constexpr (std::is_same_v<T, bf16>) {
        return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
    } else {
        return __half22float2(*reinterpret_cast<const __half2 *>(&bits));
    }
}

// Rounds value(i) for each element, a pair at a time where it can.
template <typename T, int N, typename Value>
__device__ inline Vector<T, N> vector_of(Value value) {
    Vector<T, N> values;
    if constexpr (sizeof(T) == 2 && N % 2 == 0) {
        uint32_t pairs[N / 2];
#pragma unroll
        for (int i = 0; i < N; i += 2) pairs[i / 2] = pack_pair<T>(value(i), value(i + 1));
        memcpy(static_cast<void *>(&values), pairs, sizeof pairs);
    } else {
#pragma unroll
        for (int i = 0; i < N; i++) values.set(i, value(i));
    }
    return values;
}

// One instruction, good to 2 ulp; results below 2^-126 become 0.
__device__ inline float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

} // namespace llmc
