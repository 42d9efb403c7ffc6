// AdamW (Loshchilov and Hutter, 2019) in one pass over memory: a thread clips its gradients, moves
// the moments and the fp32 master weights, and rounds those to bf16. The formula is in backend.h.
#include "llmc/base/dtype.h"
#include "llmc/base/random.h"
#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

template <typename T, int N>
__global__ void adamw_kernel(llmc_adamw op) {
    int64_t at = thread_index() * N;
    if (at >= op.count) return;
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

} // namespace

llmc_status adamw(const llmc_context *context, const llmc_adamw *op, llmc_error *error) {
    return with_model_dtype(op->dtype, [&](auto zero) {
        return with_vector_width(
            op->count,
            [&](auto width) {
                constexpr int N = width() > 1 ? 4 : 1; // 16 bytes of each fp32 array
                return launch(context, error, "adamw", adamw_kernel<decltype(zero), N>,
                              thread_each(op->count / N), *op);
            },
            op->weights, op->master, op->gradients, op->first_moment, op->second_moment);
    });
}

} // namespace llmc
