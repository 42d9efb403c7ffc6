// One head of one sequence, in global memory.
#pragma once

#include "llmc/cuda/runtime.cuh"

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

// Where a head starts in log_sum_exp and delta.
__device__ inline int64_t statistics_offset(const llmc_attention &attention, int64_t batch,
                                            int64_t head) {
    return (batch * attention.heads + head) * attention.query_length;
}

} // namespace llmc
