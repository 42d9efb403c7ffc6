// RoPE (Su et al., 2021), in place on the q and k heads: each pair (a, b) of a head's two halves
// becomes (a cos - b sin, b cos + a sin), by an angle that grows with the token's position.
//
// Alone, a thread rotates a few pairs. With an RMSNorm of each head first, a warp takes a head.
#include "llmc/cuda/column_sums.cuh"
#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

constexpr int NORM_WARPS = 8;

__host__ __device__ int64_t row_width(const llmc_rope &op) {
    return (op.heads + 2 * op.kv_heads) * op.head_size;
}

__device__ float2 rotate_pair(float a, float b, float cosine, float sine) {
    return {a * cosine - b * sine, b * cosine + a * sine};
}

// A thread rotates N pairs. The gradient rotates the other way.
template <typename T, int N>
__global__ void rotate_kernel(llmc_rope op, float direction) {
    int pairs = int(op.head_size / 2), row = blockIdx.x;
    int at = (blockIdx.y * blockDim.x + threadIdx.x) * N, head = at / pairs, pair = at % pairs;
    if (head >= op.heads + op.kv_heads) return;
    T *first = static_cast<T *>(op.qkv) + row * row_width(op) + head * op.head_size + pair;
    auto low = load<N>(first), high = load<N>(first + pairs);
    auto rotations =
        load<2 * N>(op.rotations + position_of(op.positions, row) * op.head_size + 2 * pair);
#pragma unroll
    for (int i = 0; i < N; i++) {
        float2 rotated =
            rotate_pair(low[i], high[i], rotations[2 * i], direction * rotations[2 * i + 1]);
        low.set(i, rotated.x);
        high.set(i, rotated.y);
    }
    store(first, low);
    store(first + pairs, high);
}

// The q heads or the k heads, which a warp takes one at a time.
template <typename T>
struct Heads {
    llmc_rope op;
    int64_t first, count;
    const T *weight;

    __device__ T *packed(int64_t index) const {
        return static_cast<T *>(op.qkv) + index / count * row_width(op) +
               (first + index % count) * op.head_size;
    }
    __device__ T *unnormed(int64_t index) const {
        int64_t head = index / count * (op.heads + op.kv_heads) + first + index % count;
        return static_cast<T *>(op.unnormed) + head * op.head_size;
    }
    __device__ const float *rotations(int64_t index) const {
        return op.rotations + position_of(op.positions, int(index / count)) * op.head_size;
    }
    __device__ float gain(int i) const { return op.weight_offset + float(weight[i]); }
    __device__ float scale_of(const T *head) const {
        float squares = 0;
        for (int i = threadIdx.x % WARP; i < op.head_size; i += WARP) {
            squares += float(head[i]) * float(head[i]);
        }
        return rsqrtf(warp_sum(squares) / float(op.head_size) + op.epsilon);
    }
};

// With a norm, the rotation is done here too, so that nothing is rounded between the two.
template <typename T>
__global__ void norm_forward_kernel(Heads<T> heads) {
    int64_t index = thread_index() / WARP;
    if (index >= heads.op.rows * heads.count) return;
    T *head = heads.packed(index), *kept = heads.unnormed(index);
    const float *rotations = heads.rotations(index);
    int pairs = int(heads.op.head_size / 2);
    float scale = heads.scale_of(head);
    __syncwarp();
    for (int i = threadIdx.x % WARP; i < pairs; i += WARP) {
        kept[i] = head[i], kept[i + pairs] = head[i + pairs];
        float2 rotated = rotate_pair(float(head[i]) * scale * heads.gain(i),
                                     float(head[i + pairs]) * scale * heads.gain(i + pairs),
                                     rotations[2 * i], rotations[2 * i + 1]);
        head[i] = T(rotated.x), head[i + pairs] = T(rotated.y);
    }
}

// partial: [warps, head_size], each warp's share of the weight's gradient.
template <typename T>
__global__ void norm_backward_kernel(Heads<T> heads, float *partial) {
    __shared__ float of_warp[NORM_WARPS][2][LLMC_MAX_HEAD_SIZE];
    int lane = threadIdx.x % WARP, size = int(heads.op.head_size), pairs = size / 2;
    float *dweight = of_warp[threadIdx.x / WARP][0], *dnormed = of_warp[threadIdx.x / WARP][1];
    for (int i = lane; i < size; i += WARP) dweight[i] = 0;

    int64_t warp = thread_index() / WARP;
    for (int64_t index = warp; index < heads.op.rows * heads.count;
         index += gridDim.x * NORM_WARPS) {
        T *gradient = heads.packed(index);
        const T *x = heads.unnormed(index);
        const float *rotations = heads.rotations(index);
        for (int i = lane; i < pairs; i += WARP) {
            float2 rotated = rotate_pair(float(gradient[i]), float(gradient[i + pairs]),
                                         rotations[2 * i], -rotations[2 * i + 1]);
            dnormed[i] = rotated.x, dnormed[i + pairs] = rotated.y;
        }
        __syncwarp();
        float scale = heads.scale_of(x), along = 0;
        for (int i = lane; i < size; i += WARP) {
            float term = dnormed[i] * float(x[i]) * scale;
            dweight[i] += term;
            along += term * heads.gain(i);
        }
        float slope = warp_sum(along) / float(size) * scale;
        for (int i = lane; i < size; i += WARP) {
            gradient[i] = T((dnormed[i] * heads.gain(i) - float(x[i]) * slope) * scale);
        }
        __syncwarp();
    }
    for (int i = lane; i < size; i += WARP) partial[warp * size + i] = dweight[i];
}

llmc_status rotate(const llmc_context *context, const llmc_rope *op, float direction,
                   llmc_error *error) {
    return with_model_dtype(op->dtype, [&](auto zero) {
        return with_vector_width(
            op->head_size / 2,
            [&](auto n) {
                int64_t items = (op->heads + op->kv_heads) * op->head_size / 2 / n();
                int64_t threads = llmc_min(512, llmc_round_up(items, WARP));
                dim3 blocks(unsigned(op->rows), unsigned(llmc_ceil_div(items, threads)));
                return launch(context, error, "rope", rotate_kernel<decltype(zero), n()>,
                              {blocks, unsigned(threads)}, *op, direction);
            },
            op->qkv, op->rotations);
    });
}

// Calls body(heads, the gradient of their weight) for the q heads, then the k heads.
template <typename Body>
llmc_status for_normed_heads(const llmc_rope *op, Body body) {
    return with_model_dtype(op->dtype, [&](auto zero) {
        using T = decltype(zero);
        LLMC_TRY(
            body(Heads<T>{*op, 0, op->heads, static_cast<const T *>(op->q_weight)}, op->dq_weight));
        return body(Heads<T>{*op, op->heads, op->kv_heads, static_cast<const T *>(op->k_weight)},
                    op->dk_weight);
    });
}

template <typename T>
llmc_status norm_heads(const llmc_context *context, const Heads<T> &heads, llmc_error *error) {
    return launch(context, error, "q/k norm", norm_forward_kernel<T>,
                  thread_each(heads.op.rows * heads.count * WARP), heads);
}

template <typename T>
llmc_status norm_heads_backward(const llmc_context *context, const Heads<T> &heads, float *dweight,
                                llmc_error *error) {
    const llmc_rope &op = heads.op;
    auto *partial = static_cast<float *>(context->workspace);
    int64_t blocks =
        llmc_min(6 * processors_of(context), llmc_ceil_div(op.rows * heads.count, NORM_WARPS));
    LLMC_TRY(launch(context, error, "q/k norm backward", norm_backward_kernel<T>,
                    {unsigned(blocks), NORM_WARPS * WARP}, heads, partial));
    if (!dweight) return LLMC_OK;
    return short_column_sums(context,
                             {LLMC_F32, partial, blocks * NORM_WARPS, op.head_size, op.head_size,
                              dweight, op.accumulate},
                             error);
}

} // namespace

llmc_status rope_forward(const llmc_context *context, const llmc_rope *op, llmc_error *error) {
    if (!op->q_weight) return rotate(context, op, 1, error);
    return for_normed_heads(op,
                            [&](auto heads, float *) { return norm_heads(context, heads, error); });
}

llmc_status rope_backward(const llmc_context *context, const llmc_rope *op, llmc_error *error) {
    if (!op->q_weight) return rotate(context, op, -1, error);
    return for_normed_heads(op, [&](auto heads, float *dweight) {
        return norm_heads_backward(context, heads, dweight, error);
    });
}

} // namespace llmc
