// The kernels that cast or transpose a matrix in a pass of its own.
#include "llmc/cuda/fp8/cast.cuh"

#include "llmc/base/random.h"
#include "llmc/cuda/activation.cuh"
#include "llmc/cuda/operations.cuh"
#include "llmc/cuda/sizing.h"

namespace llmc::fp8 {
namespace {

// A thread takes 4 rows by N columns at a time; 16 threads span a tile.
constexpr int TILE = LLMC_CAST_TILE, N = 8, ACROSS = TILE / N, THREADS = 256,
              DOWN = THREADS / ACROSS;
constexpr int SAMPLES = 4;

enum class Try { FIRST, SECOND, WITH_KNOWN_SCALE };

struct Shared {
    uint32_t columns[TILE][TILE / 4]; // a word is four rows
    float sums[DOWN][TILE];
};

// N columns of a row. A gated gradient has two outputs: the gates', and the values' `width`
// further on.
template <llmc_activation ACTIVATION, bool BACKWARD>
struct Reading {
    static constexpr bool GATED = ACTIVATION > LLMC_ACTIVATION_GELU;
    static constexpr int OUTPUTS = GATED && BACKWARD ? 2 : 1, UNROLLED = GATED || BACKWARD ? 1 : 2;
    Vector<bf16, N> x = {}, value = {}, d = {};

    __host__ __device__ static int width_of(const Cast &cast) {
        return int(cast.columns) / OUTPUTS;
    }

    __device__ void read(const Cast &cast, int64_t row, int column) {
        int width = width_of(cast);
        if (row >= cast.rows || column >= width) return;
        const bf16 *first =
            static_cast<const bf16 *>(cast.x) + row * (GATED ? 2 * width : width) + column;
        x = load<N>(first);
        if (GATED) value = load<N>(first + width);
        if (BACKWARD) d = load<N>(static_cast<const bf16 *>(cast.d) + row * width + column);
    }

    __device__ float at(int output, int i) const {
        if (ACTIVATION == LLMC_ACTIVATION_NONE) return x[i];
        Activated y = nonlinearity<ACTIVATION, bf16>(x[i]);
        if (!BACKWARD) return GATED ? y.value * value[i] : y.value;
        if (!GATED) return d[i] * y.slope;
        return output == 0 ? d[i] * value[i] * y.slope : d[i] * y.value;
    }
};

// Every block draws the same sample.
template <typename R>
__device__ float sample_mean(const Cast &cast) {
    R samples[SAMPLES];
#pragma unroll
    for (int s = 0; s < SAMPLES; s++) {
        uint64_t bits = llmc_scramble(1 + s * THREADS + threadIdx.x);
        samples[s].read(cast, __umulhi(uint32_t(bits), uint32_t(cast.rows)),
                        N * __umulhi(uint32_t(bits >> 32), R::width_of(cast) / N));
    }
    float sum = 0;
#pragma unroll
    for (int i = 0; i < SAMPLES * N; i++) sum += fabsf(samples[i / N].at(i % R::OUTPUTS, i % N));
    return block_sum(sum) / (THREADS * SAMPLES * N);
}

// Word `group` of a column's 32, moved so that a warp's writes spread over the banks.
__device__ int word_at(int column, int group) { return group ^ column / N % 8 * 4; }

__device__ void stage_transposed(Shared &shared, int column, int group, uint32_t (&rows)[4]) {
    transpose_bytes(rows);
#pragma unroll
    for (int i = 0; i < 4; i++) shared.columns[column + i][word_at(column, group)] = rows[i];
}

__device__ void write_staged(const Cast &cast, const Shared &shared, int64_t first_row,
                             int first_column, int columns) {
    int64_t stride = transposed_stride(cast.rows), row = first_row + threadIdx.x % 8 * 16;
    for (int column = threadIdx.x / 8; cast.transposed && row < stride && column < columns;
         column += THREADS / 8) {
        copy_words<16>(cast.transposed + (first_column + column) * stride + row,
                       &shared.columns[column][word_at(column, threadIdx.x % 8 * 4)]);
    }
    if (!cast.column_sums || int(threadIdx.x) >= columns) return;
    float sum = 0;
    for (int i = 0; i < DOWN; i++) sum += shared.sums[i][threadIdx.x];
    cast.column_sums[first_row / TILE * cast.columns + first_column + threadIdx.x] = sum;
}

// Returns this thread's amax, as bits.
template <typename R>
__device__ uint32_t cast_tile(const Cast &cast, float scale, int64_t first_row, int first_column,
                              Shared *shared) {
    int width = R::width_of(cast), own = threadIdx.x % ACROSS * N, column = first_column + own;
    auto *out = static_cast<uint8_t *>(cast.out.values);
    float sums[R::OUTPUTS][N] = {};
    uint32_t amax = 0;
#pragma unroll(R::UNROLLED)
    for (int pass = 0; pass < TILE / 4 / DOWN; pass++) {
        int group = pass * DOWN + threadIdx.x / ACROSS;
        int64_t row = first_row + 4 * group;
        R readings[4];
#pragma unroll
        for (int r = 0; r < 4; r++) readings[r].read(cast, row + r, column);
        uint32_t words[R::OUTPUTS][2][4];
#pragma unroll
        for (int at = 0; at < 4 * R::OUTPUTS; at++) {
            int r = at / R::OUTPUTS, output = at % R::OUTPUTS;
            uint2 bytes = cast_eight(cast.is_gradient, [&](int i) {
                float value = readings[r].at(output, i);
                sums[output][i] += value;
                amax = max(amax, magnitude_bits(value));
                return value * scale;
            });
            words[output][0][r] = bytes.x, words[output][1][r] = bytes.y;
            if (out && row + r < cast.rows && column < width)
                copy_words<N>(out + (row + r) * cast.out.stride + output * width + column, &bytes);
        }
#pragma unroll
        for (int at = 0; cast.transposed && at < 2 * R::OUTPUTS; at++) {
            stage_transposed(shared[at / 2], own + at % 2 * 4, group, words[at / 2][at % 2]);
        }
    }
    if (!cast.transposed && !cast.column_sums) return amax;

#pragma unroll
    for (int at = 0; cast.column_sums && at < R::OUTPUTS * N; at++) {
        shared[at / N].sums[threadIdx.x / ACROSS][own + at % N] = sums[at / N][at % N];
    }
    __syncthreads();
    for (int output = 0; output < R::OUTPUTS; output++) {
        write_staged(cast, shared[output], first_row, output * width + first_column,
                     min(TILE, width - first_column));
    }
    __syncthreads();
    return amax;
}

template <typename R>
__global__ void __launch_bounds__(THREADS, 2)
    cast_kernel(const __grid_constant__ Cast cast, Notes notes, Try which) {
    extern __shared__ __align__(16) char memory[];
#if __CUDA_ARCH__ >= 900 // these launches are many and short, so Hopper starts them early
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
    bool reports = blockIdx.x == 0 && threadIdx.x == 0;
    uint32_t amax = 0;
    float scale;
    if (which == Try::FIRST) {
        scale = guess_scale(sample_mean<R>(cast));
        if (reports) *notes.guess = scale;
    } else if (which == Try::SECOND) {
        float guess = *notes.guess;
        for (int i = threadIdx.x; i < notes.count; i += THREADS) amax = max(amax, notes.amaxes[i]);
        Verdict verdict(guess, block_amax(amax), cast.is_gradient);
        if (reports) *cast.out.unscale = verdict.unscale;
        if (!verdict.overflowed) return;
        scale = verdict.scale;
    } else {
        scale = 1 / *cast.out.unscale;
    }

    // From the last rows back: the kernel before has just left those in L2, and the product that
    // comes next starts with the first.
    int across = (R::width_of(cast) + TILE - 1) / TILE;
    int64_t tiles = across * llmc_ceil_div(cast.rows, TILE);
    for (int64_t tile = tiles - 1 - blockIdx.x; tile >= 0; tile -= gridDim.x) {
        amax = max(amax, cast_tile<R>(cast, scale, tile / across * TILE, int(tile % across) * TILE,
                                      reinterpret_cast<Shared *>(memory)));
    }
    if (which != Try::FIRST) return;
    amax = block_amax(amax);
    if (threadIdx.x == 0) notes.amaxes[blockIdx.x] = amax;
}

// A first try sets the count of its notes.
llmc_status launch_cast(const llmc_context *context, const Cast &op, Notes &notes, Try which,
                        llmc_error *error) {
    auto run = [&](auto reading) {
        using R = decltype(reading);
        int64_t tiles = llmc_ceil_div(R::width_of(op), TILE) * llmc_ceil_div(op.rows, TILE);
        int64_t blocks = llmc_min(tiles, llmc_min(LLMC_CAST_NOTES - 1, 2 * processors_of(context)));
        if (which == Try::FIRST) notes.count = int(blocks);
        Grid grid = {unsigned(blocks), THREADS, sizeof(Shared) * R::OUTPUTS,
                     context->device->info.hopper_kernels};
        return launch(context, error, "casting to FP8", cast_kernel<R>, grid, op, notes, which);
    };
    auto run_either_way = [&](auto activation) {
        return op.d ? run(Reading<activation(), true>{}) : run(Reading<activation(), false>{});
    };
    if (op.activation) return with_activation(op.activation, run_either_way);
    return run(Reading<LLMC_ACTIVATION_NONE, false>{});
}

__global__ void transpose_kernel(Transposition op) {
    op.run(int(thread_index() / WARP), int(gridDim.x * blockDim.x / WARP));
}

} // namespace

llmc_status cast(const llmc_context *context, const Cast &op, void *memory, llmc_error *error) {
    Notes notes = notes_in(memory);
    LLMC_TRY(launch_cast(context, op, notes, Try::FIRST, error));
    return confirm(context, op, notes, error);
}

llmc_status confirm(const llmc_context *context, const Cast &op, Notes notes, llmc_error *error) {
    return launch_cast(context, op, notes, Try::SECOND, error);
}

llmc_status cast_again(const llmc_context *context, const Cast &op, llmc_error *error) {
    Notes none = {};
    return launch_cast(context, op, none, Try::WITH_KNOWN_SCALE, error);
}

llmc_status transpose(const llmc_context *context, const Transposition &op, llmc_error *error) {
    int64_t warps = llmc_ceil_div(op.rows, 64) * llmc_ceil_div(op.columns, 32);
    return launch(context, error, "transposing FP8", transpose_kernel, thread_each(warps * WARP),
                  op);
}

} // namespace llmc::fp8
