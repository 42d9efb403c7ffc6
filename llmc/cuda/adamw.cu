// AdamW (Loshchilov and Hutter, 2019) in one pass over memory: a thread clips its gradients, moves
// the moments and the fp32 master weights, and rounds those to bf16. The formula is in backend.h.
#include "llmc/base/dtype.h"
#include "llmc/base/random.h"
#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

template <typename T, int N>
__device__ void update(const llmc_adamw &op, int64_t at) {
    T *weights = static_cast<T *>(op.weights) + at;
    auto gradient = load<N>(op.gradients + at);
    auto first = load<N>(op.first_moment + at), second = load<N>(op.second_moment + at);
    Vector<float, N> master;
    Vector<T, N> rounded;
    if (op.master) {
        master = load<N>(op.master + at);
    } else {
        rounded = load<N>(weights);
    }

#pragma unroll
    for (int i = 0; i < N; i++) {
        float g = gradient[i] * op.gradient_scale, weight = op.master ? master[i] : rounded[i];
        first.set(i, op.beta1 * first[i] + (1 - op.beta1) * g);
        second.set(i, op.beta2 * second[i] + (1 - op.beta2) * g * g);
        float direction =
            first[i] / (op.correction1 * (sqrtf(second[i] / op.correction2) + op.epsilon));
        weight -= op.learning_rate * (direction + op.weight_decay * weight);
        master.set(i, weight);
        if (std::is_same_v<T, bf16> && !op.master) {
            uint64_t random = llmc_random(op.rounding_key, op.first_index + at + i);
            weight = llmc_from_bf16(llmc_round_stochastically(weight, random));
        }
        rounded.set(i, weight);
    }

    store(op.first_moment + at, first);
    store(op.second_moment + at, second);
    if (op.master) store(op.master + at, master);
    store(weights, rounded);
}

template <typename T, int N>
__global__ void adamw_kernel(llmc_adamw op) {
    int64_t stride = int64_t(gridDim.x) * blockDim.x * N;
    for (int64_t at = thread_index() * N; at < op.count; at += stride) update<T, N>(op, at);
}

// Offloaded state comes over the bus, which a few blocks fill. More only queue up, and then reads
// and writes overlap less well.
Grid grid_of(const llmc_adamw *op, int per_thread) {
    constexpr int OFFLOADED_BLOCKS = 48;
    Grid grid = thread_each(op->count / per_thread);
    cudaPointerAttributes state = {};
    cudaPointerGetAttributes(&state, op->first_moment);
    if (state.type == cudaMemoryTypeHost && grid.blocks.x > OFFLOADED_BLOCKS) {
        grid.blocks.x = OFFLOADED_BLOCKS;
    }
    return grid;
}

} // namespace

llmc_status adamw(const llmc_context *context, const llmc_adamw *op, llmc_error *error) {
    return with_model_dtype(op->dtype, [&](auto zero) {
        return with_vector_width(
            op->count,
            [&](auto width) {
                constexpr int N = width() > 1 ? 4 : 1; // 16 bytes of each fp32 array
                return launch(context, error, "adamw", adamw_kernel<decltype(zero), N>,
                              grid_of(op, N), *op);
            },
            op->weights, op->master, op->gradients, op->first_moment, op->second_moment);
    });
}

} // namespace llmc
