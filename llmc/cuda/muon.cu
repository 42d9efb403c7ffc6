// Muon on a batch of matrices of one shape. The formula is in backend.h.
//
//     momentum_kernel    gradient, momentum -> X, transposed if tall; each tile's sum of squares
//     normalize_kernel   X / its norm
//     the products of newton_schulz.h, by cuBLASLt or sm90/newton_schulz.cu
//     weights_kernel     X, weights -> weights
#include "llmc/base/random.h"
#include "llmc/cuda/matmul.cuh"
#include "llmc/cuda/operations.cuh"
#include "llmc/cuda/sm90/newton_schulz.cuh"

namespace llmc {
namespace {

// The products' type, beside weights of type T.
template <typename T>
using Iterate = std::conditional_t<std::is_same_v<T, bf16>, f16, float>;

constexpr int THREADS = 256, TILE = LLMC_MUON_TILE, NORMALIZED_BY_BLOCK = 32768;

// A block takes a tile of matrix blockIdx.y, and a thread takes N x N patches of it, which it can
// transpose in its registers. Calls body(where the patch is in the matrix, and where in X).
template <int N, typename Body>
__device__ void for_patches(const llmc_muon &op, bool tall, Body body) {
    int64_t rows = tall ? op.columns : op.rows, columns = tall ? op.rows : op.columns;
    unsigned across = unsigned(llmc_ceil_div(columns, TILE));
    for (int patch = threadIdx.x; patch < TILE * TILE / (N * N); patch += THREADS) {
        // A warp is 8 patches wide and 4 high, so that it fills whole sectors either way round.
        constexpr int WARPS_ACROSS = TILE / N / 8;
        int warp = patch / WARP, lane = patch % WARP;
        int64_t row = blockIdx.x / across * TILE + (warp / WARPS_ACROSS * 4 + lane / 8) * N;
        int64_t column = blockIdx.x % across * TILE + (warp % WARPS_ACROSS * 8 + lane % 8) * N;
        if (row >= rows || column >= columns) continue;
        int64_t at = row * columns + column;
        body(at, columns, blockIdx.y * rows * columns + (tall ? column * rows + row : at));
    }
}

// X is left in T, since fp16 lacks the range for it until it is normalized.
template <typename T, int N>
__global__ void momentum_kernel(const __grid_constant__ llmc_muon op, T *x, float *squares) {
    const llmc_muon_matrix &matrix = op.matrices[blockIdx.y];
    float sum = 0;
    for_patches<N>(op, matrix.tall, [&](int64_t at, int64_t stride, int64_t in_x) {
        Vector<float, N> gradient[N], momentum[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            gradient[i] = load<N>(matrix.gradients + at + i * stride);
            momentum[i] = load<N>(matrix.momentum + at + i * stride);
        }
        float nesterov[N][N];
#pragma unroll
        for (int i = 0; i < N; i++) {
#pragma unroll
            for (int j = 0; j < N; j++) {
                float fresh = (1 - op.beta) * (gradient[i][j] * op.gradient_scale);
                momentum[i].set(j, op.beta * momentum[i][j] + fresh);
                nesterov[i][j] = op.beta * momentum[i][j] + fresh;
                sum += nesterov[i][j] * nesterov[i][j];
            }
            store(matrix.momentum + at + i * stride, momentum[i]);
        }
#pragma unroll
        for (int i = 0; i < N; i++) {
            auto value = [&](int j) { return matrix.tall ? nesterov[j][i] : nesterov[i][j]; };
            store(x + in_x + i * op.columns, vector_of<T, N>(value));
        }
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0) squares[int64_t(blockIdx.y) * gridDim.x + blockIdx.x] = sum;
}

// In place, from T to the products' type.
template <typename T, int N>
__global__ void normalize_kernel(T *x, int64_t elements, const float *squares, int64_t tiles) {
    float sum = 0;
    for (int64_t i = threadIdx.x; i < tiles; i += THREADS) sum += squares[blockIdx.y * tiles + i];
    float scale = 1 / fmaxf(sqrtf(block_sum(sum)), LLMC_MUON_LEAST_NORM);
    x += blockIdx.y * elements;
    int64_t first = int64_t(blockIdx.x) * NORMALIZED_BY_BLOCK;
    int64_t stop = llmc_min(first + NORMALIZED_BY_BLOCK, elements);
    for (int64_t at = first + threadIdx.x * N; at < stop; at += THREADS * N) {
        auto values = load<N>(x + at);
        store(reinterpret_cast<Iterate<T> *>(x + at),
              vector_of<Iterate<T>, N>([&](int i) { return values[i] * scale; }));
    }
}

template <typename T, int N>
__global__ void weights_kernel(const __grid_constant__ llmc_muon op, const Iterate<T> *x) {
    const llmc_muon_matrix &matrix = op.matrices[blockIdx.y];
    T *weights = static_cast<T *>(matrix.weights);
    for_patches<N>(op, matrix.tall, [&](int64_t at, int64_t stride, int64_t in_x) {
        Vector<Iterate<T>, N> update[N];
        Vector<float, N> precise[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            update[i] = load<N>(x + in_x + i * op.columns);
            if (matrix.master) {
                precise[i] = load<N>(matrix.master + at + i * stride);
            } else {
                auto rounded = load<N>(weights + at + i * stride);
                precise[i] = vector_of<float, N>([&](int j) { return rounded[j]; });
            }
        }
#pragma unroll
        for (int i = 0; i < N; i++, at += stride) {
            Vector<T, N> rounded;
#pragma unroll
            for (int j = 0; j < N; j++) {
                float direction = op.update_scale * (matrix.tall ? update[j][i] : update[i][j]);
                float weight = precise[i][j];
                weight -= op.learning_rate * (direction + op.weight_decay * weight);
                precise[i].set(j, weight);
                if (std::is_same_v<T, bf16> && !matrix.master) {
                    uint64_t random = llmc_random(op.rounding_key, matrix.first_index + at + j);
                    weight = llmc_from_bf16(llmc_round_stochastically(weight, random));
                }
                rounded.set(j, weight);
            }
            if (matrix.master) store(matrix.master + at, precise[i]);
            store(weights + at, rounded);
        }
    });
}

template <typename T>
__global__ void add_to_diagonals_kernel(T *matrices, int64_t batch, int64_t n, float added) {
    int64_t row = thread_index();
    if (row >= batch * n) return;
    T &element = matrices[row * n + row % n];
    element = T(float(element) + added);
}

// cuBLASLt has no batched product of one triangle, so this computes both.
llmc_status portable_product(const llmc_context *context, const llmc_newton_schulz &plan,
                             const llmc_muon_product &product, llmc_error *error) {
    int64_t n = plan.n, m = product.m;
    int64_t columns = product.symmetric ? n : m, depth = product.symmetric ? m : n;
    Operand a = {product.a, depth}, b = {product.b, m, product.symmetric};
    Matmul op = {plan.dtype, n, columns, depth, a, b, product.out, columns, plan.dtype};
    op.batch = int(plan.batch);
    op.alpha = product.alpha;
    op.beta = product.beta;
    if (product.beta != 0) op.addend = product.a;
    llmc_context without_workspace = *context; // the matrices are in it
    without_workspace.workspace = nullptr;
    without_workspace.workspace_bytes = 0;
    LLMC_TRY(matmul(&without_workspace, op, error));
    if (product.gamma == 0) return LLMC_OK;
    return with_dtype(plan.dtype, [&](auto zero) {
        using T = decltype(zero);
        return launch(context, error, "muon's diagonal", add_to_diagonals_kernel<T>,
                      thread_each(plan.batch * n), static_cast<T *>(product.out), plan.batch, n,
                      product.gamma);
    });
}

template <typename T, int N>
llmc_status update(const llmc_context *context, const llmc_muon &op, bool hopper,
                   llmc_error *error) {
    llmc_newton_schulz plan =
        llmc_plan_newton_schulz(op.dtype, op.count, op.rows, op.columns, context->workspace);
    int64_t elements = op.rows * op.columns, tiles = llmc_muon_tiles(op.rows, op.columns);
    Grid by_tiles = {dim3(unsigned(tiles), unsigned(op.count)), THREADS}, by_runs = by_tiles;
    by_runs.blocks.x = unsigned(llmc_ceil_div(elements, NORMALIZED_BY_BLOCK));
    T *x = static_cast<T *>(plan.first);
    LLMC_TRY(launch(context, error, "muon's momentum", momentum_kernel<T, N>, by_tiles, op, x,
                    plan.squares));
    LLMC_TRY(launch(context, error, "muon's norm", normalize_kernel < T, N == 1 ? 1 : 8 >, by_runs,
                    x, elements, plan.squares, tiles));
    auto multiply = hopper && sm90::muon_serves(plan) ? sm90::muon_product : portable_product;
    for (int i = 0; i < plan.product_count; i++) {
        LLMC_TRY(multiply(context, plan, plan.products[i], error));
    }
    return launch(context, error, "muon's weights", weights_kernel<T, N>, by_tiles, op,
                  static_cast<const Iterate<T> *>(plan.last));
}

llmc_status dispatch(const llmc_context *context, const llmc_muon &op, bool hopper,
                     llmc_error *error) {
    bool wide = (op.rows | op.columns) % 4 == 0;
    for (int64_t i = 0; i < op.count; i++) {
        const llmc_muon_matrix &matrix = op.matrices[i];
        wide &= is_aligned(matrix.weights, 16) && is_aligned(matrix.master, 16) &&
                is_aligned(matrix.gradients, 16) && is_aligned(matrix.momentum, 16);
    }
    return with_model_dtype(op.dtype, [&](auto zero) {
        using T = decltype(zero);
        return (wide ? update<T, 4> : update<T, 1>)(context, op, hopper, error);
    });
}

} // namespace

llmc_status muon(const llmc_context *context, const llmc_muon *op, llmc_error *error) {
    return dispatch(context, *op, false, error);
}

llmc_status hopper_muon(const llmc_context *context, const llmc_muon *op, llmc_error *error) {
    return dispatch(context, *op, true, error);
}

} // namespace llmc
