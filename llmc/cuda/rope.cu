// RoPE (Su et al., 2021), in place on the q and k heads: each pair (a, b) of a head's two halves
// becomes (a cos - b sin, b cos + a sin), by an angle that grows with the token's position.
//
// A thread rotates a few pairs. With an RMSNorm of each head first, a few neighbouring lanes hold a
// head in registers, so that nothing is rounded between the norm and the rotation.
#include "llmc/cuda/rope.cuh"

#include "llmc/cuda/column_sums.cuh"

namespace llmc {
namespace {

constexpr int NORM_THREADS = 256;

__host__ __device__ int64_t row_width(const llmc_rope &op) {
    return (op.heads + 2 * op.kv_heads) * op.head_size;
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

// A lane's share of a head: ITEMS vectors of N pairs. The head has `lanes` of them, a power of two.
template <typename T, int N>
struct HeadShare {
    static constexpr int ITEMS = LLMC_MAX_HEAD_SIZE / 2 / WARP / N, PAIRS = ITEMS * N;
    struct Values {
        float low[PAIRS], high[PAIRS];
    };
    const llmc_rope &op;
    int lanes;

    __device__ int pairs() const { return int(op.head_size) / 2; }
    __device__ int heads() const { return int(op.heads + op.kv_heads); }
    __device__ int first_pair(int item) const { return (item * lanes + threadIdx.x % lanes) * N; }

    __device__ T *packed(int row, int head) const {
        return static_cast<T *>(op.qkv) + row * row_width(op) + head * op.head_size;
    }
    __device__ T *unnormed(int row, int head) const {
        return static_cast<T *>(op.unnormed) + (int64_t(row) * heads() + head) * op.head_size;
    }

    // Zeros past the head's end, and for a null one.
    __device__ Values read(const T *head) const {
        Values values;
#pragma unroll
        for (int item = 0; item < ITEMS; item++) {
            Vector<T, N> low = {}, high = {};
            int at = first_pair(item);
            if (head && at < pairs()) low = load<N>(head + at), high = load<N>(head + pairs() + at);
#pragma unroll
            for (int i = 0; i < N; i++)
                values.low[item * N + i] = low[i], values.high[item * N + i] = high[i];
        }
        return values;
    }

    template <typename To>
    __device__ void write(To *head, const Values &values) const {
#pragma unroll
        for (int item = 0; item < ITEMS; item++) {
            int at = first_pair(item);
            if (at >= pairs()) break;
            store(head + at, vector_of<To, N>([&](int i) { return values.low[item * N + i]; }));
            store(head + pairs() + at,
                  vector_of<To, N>([&](int i) { return values.high[item * N + i]; }));
        }
    }

    __device__ Values gains(int head) const {
        Values gains = read(static_cast<const T *>(head < op.heads ? op.q_weight : op.k_weight));
#pragma unroll
        for (int i = 0; i < PAIRS; i++)
            gains.low[i] += op.weight_offset, gains.high[i] += op.weight_offset;
        return gains;
    }

    __device__ void rotate(Values &values, int row, float direction) const {
        const float *table = op.rotations + position_of(op.positions, row) * op.head_size;
#pragma unroll
        for (int item = 0; item < ITEMS; item++) {
            if (first_pair(item) >= pairs()) break;
            auto rotations = load<2 * N>(table + 2 * first_pair(item));
#pragma unroll
            for (int i = 0; i < N; i++) {
                float &low = values.low[item * N + i], &high = values.high[item * N + i];
                float2 rotated =
                    rotate_pair(low, high, rotations[2 * i], direction * rotations[2 * i + 1]);
                low = rotated.x, high = rotated.y;
            }
        }
    }

    // The mean over the head of a * b. The whole warp calls it.
    __device__ float mean_product(const Values &a, const Values &b) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < PAIRS; i++) sum += a.low[i] * b.low[i] + a.high[i] * b.high[i];
        for (int gap = lanes / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, gap);
        return __fdividef(sum, float(op.head_size));
    }
    __device__ float scale_of(const Values &x) const {
        return rsqrtf(mean_product(x, x) + op.epsilon);
    }
};

template <typename T, int N>
__global__ void __launch_bounds__(NORM_THREADS)
    norm_forward_kernel(const __grid_constant__ llmc_rope op, int lanes) {
    HeadShare<T, N> share = {op, lanes};
    unsigned index = blockIdx.x * (NORM_THREADS / lanes) + threadIdx.x / lanes;
    int row = index / share.heads(), head = index % share.heads();
    auto x = share.read(row < op.rows ? share.packed(row, head) : nullptr);
    auto gains = share.gains(head);
    float scale = share.scale_of(x);
    if (row >= op.rows) return;
    share.write(share.unnormed(row, head), x);
#pragma unroll
    for (int i = 0; i < share.PAIRS; i++) {
        x.low[i] = x.low[i] * scale * gains.low[i];
        x.high[i] = x.high[i] * scale * gains.high[i];
    }
    share.rotate(x, row, 1);
    share.write(share.packed(row, head), x);
}

// The grid takes `stride` rows at a time, from the last, which are still in L2. A lane stays with
// one head, and so sums its part of one weight's gradient in registers.
// partial: [blocks, 2, head_size], each block's share of dq_weight and dk_weight.
template <typename T, int N>
__global__ void __launch_bounds__(NORM_THREADS)
    norm_backward_kernel(const __grid_constant__ llmc_rope op, int lanes, int stride,
                         float *partial) {
    using Share = HeadShare<T, N>;
    __shared__ __align__(16) float of_head[NORM_THREADS * 2 * Share::PAIRS];
    Share share = {op, lanes};
    int block_heads = NORM_THREADS / lanes, size = int(op.head_size);
    int index = blockIdx.x * block_heads + threadIdx.x / lanes;
    int own_row = index / share.heads(), head = index % share.heads();
    typename Share::Values gains = share.gains(head), dweight = {};
    for (int last = int(op.rows) - 1; last >= 0; last -= stride) {
        int row = last - own_row;
        bool inside = row >= 0 && own_row < stride;
        auto x = share.read(inside ? share.unnormed(row, head) : nullptr);
        auto d = share.read(inside ? share.packed(row, head) : nullptr);
        if (inside) share.rotate(d, row, -1);
        float scale = share.scale_of(x);
#pragma unroll
        for (int i = 0; i < Share::PAIRS; i++) {
            x.low[i] *= scale, x.high[i] *= scale;
            dweight.low[i] += d.low[i] * x.low[i], dweight.high[i] += d.high[i] * x.high[i];
            d.low[i] *= gains.low[i], d.high[i] *= gains.high[i];
        }
        float slope = share.mean_product(d, x);
#pragma unroll
        for (int i = 0; i < Share::PAIRS; i++) {
            d.low[i] = (d.low[i] - x.low[i] * slope) * scale;
            d.high[i] = (d.high[i] - x.high[i] * slope) * scale;
        }
        if (inside) share.write(share.packed(row, head), d);
    }

    share.write(of_head + threadIdx.x / lanes * size, dweight);
    __syncthreads();
    for (int column = threadIdx.x; column < size; column += NORM_THREADS) {
        float q = 0, k = 0;
        for (int i = 0, at = blockIdx.x * block_heads % share.heads(); i < block_heads; i++) {
            (at < op.heads ? q : k) += of_head[i * size + column];
            if (++at == share.heads()) at = 0;
        }
        partial[2 * blockIdx.x * size + column] = q;
        partial[(2 * blockIdx.x + 1) * size + column] = k;
    }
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

// Calls body(T{}, the vector width, the lanes of a head).
template <typename Body>
llmc_status with_head_share(const llmc_rope *op, Body body) {
    return with_model_dtype(op->dtype, [&](auto zero) {
        return with_vector_width(
            op->head_size / 2,
            [&](auto n) {
                int lanes = 1;
                while (lanes < WARP && lanes * n() < op->head_size / 2) lanes *= 2;
                return body(zero, n, lanes);
            },
            op->qkv, op->unnormed, op->rotations, op->q_weight, op->k_weight);
    });
}

} // namespace

llmc_status rope_forward(const llmc_context *context, const llmc_rope *op, llmc_error *error) {
    if (!op->q_weight) return rotate(context, op, 1, error);
    return with_head_share(op, [&](auto zero, auto n, int lanes) {
        int64_t blocks = llmc_ceil_div(op->rows * (op->heads + op->kv_heads) * lanes, NORM_THREADS);
        return launch(context, error, "q/k norm", norm_forward_kernel<decltype(zero), n()>,
                      {unsigned(blocks), NORM_THREADS}, *op, lanes);
    });
}

llmc_status rope_backward(const llmc_context *context, const llmc_rope *op, llmc_error *error) {
    if (!op->q_weight) return rotate(context, op, -1, error);
    const char *name = "q/k norm backward";
    auto *partial = static_cast<float *>(context->workspace);
    int64_t blocks = 0;
    LLMC_TRY(with_head_share(op, [&](auto zero, auto n, int lanes) {
        auto kernel = norm_backward_kernel<decltype(zero), n()>;
        int resident;
        LLMC_TRY(
            check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, NORM_THREADS, 0),
                  name, error));
        int64_t row_threads = (op->heads + op->kv_heads) * lanes;
        int64_t rows = int64_t(resident) * processors_of(context) * NORM_THREADS / row_threads;
        rows = llmc_max(1, llmc_min(rows, op->rows));
        blocks = llmc_ceil_div(rows * row_threads, NORM_THREADS);
        return launch(context, error, name, kernel, {unsigned(blocks), NORM_THREADS}, *op, lanes,
                      int(rows), partial);
    }));

    ColumnSums sums = {LLMC_F32,          partial,       blocks,        op->head_size,
                       2 * op->head_size, op->dq_weight, op->accumulate};
    if (op->dq_weight) {
        sums.next_out = op->dk_weight;
    } else {
        sums.values = partial + op->head_size;
        sums.out = op->dk_weight;
    }
    return sums.out ? short_column_sums(context, sums, error) : LLMC_OK;
}

} // namespace llmc
