// One head of one sequence, in global memory.
#pragma once

#include "llmc/cuda/vector.cuh"

namespace llmc {

// [count, head_size]
template <typename T>
struct Rows {
    T *data;
    int64_t stride;
    int count;

    __device__ Rows(const llmc_heads &heads, int64_t batch, int64_t head, int length)
        : data(static_cast<T *>(heads.data) + batch * heads.batch_stride +
               head * heads.head_stride),
          stride(heads.token_stride), count(length) {}

    __device__ T *operator[](int row) const { return data + row * stride; }

    // Past the end, the count is 0 or less.
    __device__ Rows from(int row) const {
        Rows rest = *this;
        rest.data += row * stride;
        rest.count -= row;
        return rest;
    }
};

constexpr int CHUNK = 8; // 16-bit elements in 16 bytes

// The dot product of two rows, whose chunks four neighbouring lanes take in turn.
template <int MAX_SIZE, typename T>
__device__ inline float row_dot(const T *left, const T *right, int head_size) {
    float sum = 0;
#pragma unroll
    for (int done = 0; done < MAX_SIZE; done += 4 * CHUNK) {
        // Past the end, a lane reads the last chunk again, so that no branch separates the loads.
        int first = done + lane_index() % 4 * CHUNK, read = min(first, head_size - CHUNK);
        auto a = load<CHUNK>(left + read), b = load<CHUNK>(right + read);
        float with_chunk = sum;
#pragma unroll
        for (int i = 0; i < CHUNK; i++) with_chunk = fmaf(a[i], b[i], with_chunk);
        if (first < head_size) sum = with_chunk;
    }
    return warp_sum<4>(sum);
}

// Where a head starts in log_sum_exp and delta.
__device__ inline int64_t statistics_offset(const llmc_attention &attention, int64_t batch,
                                            int64_t head) {
    return (batch * attention.heads + head) * attention.query_length;
}

} // namespace llmc
