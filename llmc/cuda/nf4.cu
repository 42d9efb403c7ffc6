// To NF4 and back. The format is in llmc/nf4.h.
#include "llmc/cuda/operations.cuh"
#include "llmc/nf4.h"

namespace llmc {
namespace {

// A warp takes a block, and each lane the two weights of a byte.
template <typename T>
__global__ void quantize_kernel(llmc_nf4 op) {
    int64_t at = 2 * thread_index(), block = at / LLMC_NF4_BLOCK;
    if (block * LLMC_NF4_BLOCK >= op.count) return;
    const T *values = static_cast<const T *>(op.values);
    float first = at < op.count ? float(values[at]) : 0;
    float second = at + 1 < op.count ? float(values[at + 1]) : 0;
    float absmax = warp_max(fmaxf(fabsf(first), fabsf(second)));
    op.packed[at / 2] = llmc_nf4_pack(first, second, absmax);
    if (lane_index() == 0) op.absmax[block] = absmax;
}

// A thread turns four bytes of codes into eight weights, several times over so that its loads
// overlap.
constexpr int THREADS = 256, WORD_WEIGHTS = 8, WORDS_PER_THREAD = 4;

template <typename T, bool WIDE>
__global__ void __launch_bounds__(THREADS) dequantize_kernel(llmc_nf4 op, llmc_nf4_layout layout) {
    __shared__ float table[LLMC_NF4_CODES];
    if (threadIdx.x == 0) {
#pragma unroll
        for (int code = 0; code < LLMC_NF4_CODES; code++) table[code] = llmc_nf4_value(code);
    }
    int64_t first_word = int64_t(blockIdx.x) * THREADS * WORDS_PER_THREAD + threadIdx.x;
    int64_t words = llmc_ceil_div(op.count, WORD_WEIGHTS);
    uint32_t codes[WORDS_PER_THREAD];
    float absmax[WORDS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < WORDS_PER_THREAD; i++) {
        uint64_t word = llmc_min(first_word + i * THREADS, words - 1);
        codes[i] = reinterpret_cast<const uint32_t *>(op.packed)[word];
        absmax[i] = llmc_nf4_absmax(op.packed, layout, word * WORD_WEIGHTS / LLMC_NF4_BLOCK);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WORDS_PER_THREAD; i++) {
        int64_t at = (first_word + i * THREADS) * WORD_WEIGHTS;
        T *out = static_cast<T *>(op.values) + at;
        auto weight = [&](int j) { return table[codes[i] >> 4 * (j ^ 1) & 15] * absmax[i]; };
        if constexpr (WIDE) {
            if (at < op.count) store(out, vector_of<T, WORD_WEIGHTS>(weight));
        } else {
            for (int j = 0; j < WORD_WEIGHTS && at + j < op.count; j++) out[j] = T(weight(j));
        }
    }
}

} // namespace

llmc_status nf4_quantize(const llmc_context *context, const llmc_nf4 *op, llmc_error *error) {
    return with_model_dtype(op->dtype, [&](auto zero) {
        return launch(context, error, "quantize", quantize_kernel<decltype(zero)>,
                      thread_each(llmc_nf4_layout_of(op->count).blocks * WARP), *op);
    });
}

llmc_status nf4_dequantize(const llmc_context *context, const llmc_nf4 *op, llmc_error *error) {
    Grid grid = {unsigned(llmc_ceil_div(op->count, THREADS * WORDS_PER_THREAD * WORD_WEIGHTS)),
                 THREADS};
    return with_model_dtype(op->dtype, [&](auto zero) {
        return with_vector_width(
            op->count,
            [&](auto width) {
                constexpr bool WIDE = width() > 1;
                return launch(context, error, "dequantize", dequantize_kernel<decltype(zero), WIDE>,
                              grid, *op, llmc_nf4_layout_of(op->count));
            },
            op->values);
    });
}

} // namespace llmc
