// The tensor memory accelerator. Every box here has rows of 128 bytes, swizzled in shared memory,
// and starts on a multiple of 1024 there. Loads read zeros outside the tensor, and stores clip.
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "llmc/base/dtype.h"
#include "llmc/cuda/sm90/barrier.cuh"

namespace llmc::sm90 {

constexpr int BOX_ROW_BYTES = 128;

// A tensor's outer dimension, and how much of it a box spans.
struct Dimension {
    int64_t size, stride;
    int box;
};

// `outer` goes from the fastest dimension to the slowest; the columns are dense. With
// `plain_columns`, a box has only that many, and no swizzle.
inline llmc_status make_tensor_map(const llmc_context *context, CUtensorMap *map, llmc_dtype dtype,
                                   const void *data, int64_t columns,
                                   std::initializer_list<Dimension> outer, llmc_error *error,
                                   int plain_columns = 0) {
    size_t bytes = llmc_dtype_bytes(dtype);
    cuuint64_t sizes[5] = {cuuint64_t(columns)}, strides[5];
    cuuint32_t box[5] = {cuuint32_t(BOX_ROW_BYTES / bytes)}, steps[5] = {1, 1, 1, 1, 1}, rank = 1;
    if (plain_columns) box[0] = plain_columns;
    for (const Dimension &dimension : outer) {
        strides[rank - 1] = dimension.stride * bytes;
        sizes[rank] = dimension.size;
        box[rank++] = dimension.box;
    }
    auto encode =
        reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(device_of(context).encode_tensor_map);
    CUresult result = encode(
        map, dtype == LLMC_F32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
        rank, const_cast<void *>(data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
        plain_columns ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result == CUDA_SUCCESS) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "the driver refused a tensor map (error %d)",
                     int(result));
}

// Where 16-byte chunk `chunk` of a box's row lies, from the box's start.
__device__ inline uint32_t swizzled(int row, int chunk) {
    return row * BOX_ROW_BYTES + ((chunk ^ row % 8) << 4);
}

__device__ inline void tma_load(uint32_t to, const CUtensorMap &map, int column, int row,
                                Barrier done) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(&map), "r"(column), "r"(row), "r"(done.address)
                 : "memory");
}

// To the same address, and the same barrier, in both blocks of a cluster.
__device__ inline void tma_load_to_pair(uint32_t to, const CUtensorMap &map, int column, int row,
                                        Barrier done) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(column), "r"(row), "r"(done.address), "h"(uint16_t(3))
                 : "memory");
}

// `at` goes from the fastest dimension to the slowest.
__device__ inline void tma_load(uint32_t to, const CUtensorMap &map, int4 at, Barrier done) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.address)
                 : "memory");
}

// Plain bytes, a multiple of 16.
__device__ inline void bulk_load(uint32_t to, const void *from, int bytes, Barrier done) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(to),
        "l"(from), "r"(bytes), "r"(done.address)
        : "memory");
}

__device__ inline void tma_store(const CUtensorMap &map, int column, int row, uint32_t from) {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
        "r"(column), "r"(row), "r"(from)
        : "memory");
}

__device__ inline void tma_store(const CUtensorMap &map, int4 at, uint32_t from) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
            &map),
        "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from)
        : "memory");
}

// For output that is too large for L2, and should not push the inputs out of it.
__device__ inline void tma_store_evict_first(const CUtensorMap &map, int column, int row,
                                             uint32_t from) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
                 "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint"
                 " [%0, {%1, %2}], [%3], policy; }" ::"l"(&map),
                 "r"(column), "r"(row), "r"(from)
                 : "memory");
}

// Adds the box to what is there, in the L2 cache.
__device__ inline void tma_add(const CUtensorMap &map, int column, int row, uint32_t from) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::
            "l"(&map),
        "r"(column), "r"(row), "r"(from)
        : "memory");
}

__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but the last PENDING groups that this thread committed have left shared memory.
template <int PENDING>
__device__ inline void wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Orders this thread's accesses to shared memory before those of the TMA and the tensor cores.
__device__ inline void fence_shared() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

} // namespace llmc::sm90
