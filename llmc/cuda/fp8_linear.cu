// Linear layers whose matmuls are in FP8 (Micikevicius et al., 2022): E4M3 for weights and
// activations, E5M2 for gradients, and one scale for each matrix.
//
//     forward     cast in and weight                      out = in * weight^T
//     backward    cast dout; transpose it, in and weight  dweight = dout^T * in, din = dout *
//     weight
//
// The transposes are needed because the tensor cores take FP8 only with both operands' inner
// dimension dense. The activation and the bias's column sums are fused into the casts.
//
// A scale is guessed from a sample, and the cast notes the true amax as it goes. In the rare case
// that this overflows, a second launch casts again. So nothing saturates, no pass only looks for a
// maximum, and no history of scales has to be kept or saved.
#include <cuda_fp8.h>

#include "llmc/base/random.h"
#include "llmc/cuda/activation.cuh"
#include "llmc/cuda/column_sums.cuh"
#include "llmc/cuda/matmul.cuh"
#include "llmc/cuda/operations.cuh"
#include "llmc/cuda/sizing.h"

namespace llmc {
namespace {

// What is cast, from the matrix x and, for the last three, its gradient d.
enum class CastSource {
    PLAIN,
    GELU,
    SWIGLU,
    GEGLU,
    GELU_GRADIENT,
    SWIGLU_GRADIENT,
    GEGLU_GRADIENT
};

struct Cast {
    CastSource source;
    bool is_gradient;      // E5M2, for its range; otherwise E4M3
    int64_t rows, columns; // of the result; `columns` is a multiple of 16
    const void *x, *d = nullptr;
    uint8_t *out = nullptr;        // optional
    uint8_t *transposed = nullptr; // optional: [columns, rows padded to 16 with zeros]
    float *unscale;                // receives 1 / scale
    float *column_sums = nullptr;  // optional: [tiles of rows, columns], before scaling
};

// A thread takes 4 rows by N columns at a time; 16 threads span a tile.
constexpr int TILE = LLMC_CAST_TILE, N = 8, ACROSS = TILE / N, THREADS = 256,
              DOWN = THREADS / ACROSS;
constexpr int SAMPLES = 4;
// The sample's mean magnitude goes near this. E4M3 then reaches 900 times higher, and keeps all its
// bits down to 30 times lower.
constexpr float SCALED_MEAN = 0.5f;

struct Casts {
    Cast at[LLMC_MAX_CASTS];
};

struct Shared {
    uint32_t columns[TILE][TILE / 4]; // a word is four rows
    float sums[DOWN][TILE];
};

__device__ float largest_of(const Cast &cast) { return cast.is_gradient ? 57344 : 448; }

// A power of two, so that scaling rounds nothing.
__device__ float scale_below(float bound) {
    return __uint_as_float(__float_as_uint(fminf(fmaxf(bound, 0x1p-100f), 0x1p100f)) & 0x7f800000);
}

// N columns of a row. A gated gradient has two outputs: the gates', and the values' `width`
// further on.
template <CastSource SOURCE>
struct Reading {
    static constexpr bool SILU =
        SOURCE == CastSource::SWIGLU || SOURCE == CastSource::SWIGLU_GRADIENT;
    static constexpr bool GATED =
        SILU || SOURCE == CastSource::GEGLU || SOURCE == CastSource::GEGLU_GRADIENT;
    static constexpr bool IS_GRADIENT = SOURCE >= CastSource::GELU_GRADIENT;
    static constexpr int OUTPUTS = GATED && IS_GRADIENT ? 2 : 1;
    Vector<bf16, N> x = {}, value = {}, d = {};

    __device__ static int width_of(const Cast &cast) { return int(cast.columns) / OUTPUTS; }

    __device__ void read(const Cast &cast, int64_t row, int column) {
        int width = width_of(cast);
        if (row >= cast.rows || column >= width) return;
        const bf16 *first =
            static_cast<const bf16 *>(cast.x) + row * (GATED ? 2 * width : width) + column;
        x = load<N>(first);
        if (GATED) value = load<N>(first + width);
        if (IS_GRADIENT) d = load<N>(static_cast<const bf16 *>(cast.d) + row * width + column);
    }

    __device__ float at(int output, int i) const {
        if (SOURCE == CastSource::PLAIN) return x[i];
        Activated y = SILU ? silu<bf16>(x[i]) : gelu<bf16>(x[i]);
        if (!IS_GRADIENT) return GATED ? y.value * value[i] : y.value;
        if (!GATED) return d[i] * y.slope;
        return output == 0 ? d[i] * value[i] * y.slope : d[i] * y.value;
    }
};

// Every block draws the same sample.
template <CastSource SOURCE>
__device__ float guess_scale(const Cast &cast) {
    using R = Reading<SOURCE>;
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
    return scale_below(SCALED_MEAN * (THREADS * SAMPLES * N) / block_sum(sum));
}

__device__ uint32_t to_fp8(const float *four, bool is_gradient) {
    auto pair = [&](float2 values) {
        return uint32_t(is_gradient ? __nv_cvt_float2_to_fp8x2(values, __NV_SATFINITE, __NV_E5M2)
                                    : __nv_cvt_float2_to_fp8x2(values, __NV_SATFINITE, __NV_E4M3));
    };
    return pair({four[0], four[1]}) | pair({four[2], four[3]}) << 16;
}

// Word `group` of a column's 32, moved so that a warp's writes spread over the banks.
__device__ int word_at(int column, int group) { return group ^ column / N % 8 * 4; }

// Four rows of four bytes become four columns.
__device__ void stage_transposed(Shared &shared, int column, int group, const uint32_t (&rows)[4]) {
    uint32_t upper[] = {__byte_perm(rows[0], rows[1], 0x5140),
                        __byte_perm(rows[0], rows[1], 0x7362)};
    uint32_t lower[] = {__byte_perm(rows[2], rows[3], 0x5140),
                        __byte_perm(rows[2], rows[3], 0x7362)};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        shared.columns[column + i][word_at(column, group)] =
            __byte_perm(upper[i / 2], lower[i / 2], i % 2 ? 0x7632 : 0x5410);
    }
}

__device__ void write_staged(const Cast &cast, const Shared &shared, int64_t first_row,
                             int first_column, int columns) {
    int64_t pitch = llmc_round_up(cast.rows, 16), row = first_row + threadIdx.x % 8 * 16;
    for (int column = threadIdx.x / 8; cast.transposed && row < pitch && column < columns;
         column += THREADS / 8) {
        copy_words<16>(cast.transposed + (first_column + column) * pitch + row,
                       &shared.columns[column][word_at(column, threadIdx.x % 8 * 4)]);
    }
    if (!cast.column_sums || int(threadIdx.x) >= columns) return;
    float sum = 0;
    for (int i = 0; i < DOWN; i++) sum += shared.sums[i][threadIdx.x];
    cast.column_sums[first_row / TILE * cast.columns + first_column + threadIdx.x] = sum;
}

// Returns this thread's largest magnitude as bits, which order like numbers and put NaN on top.
template <CastSource SOURCE>
__device__ uint32_t cast_tile(const Cast &cast, float scale, int64_t first_row, int first_column,
                              Shared *shared) {
    using R = Reading<SOURCE>;
    int width = R::width_of(cast), own = threadIdx.x % ACROSS * N, column = first_column + own;
    float sums[R::OUTPUTS][N] = {};
    uint32_t amax = 0;
#pragma unroll(SOURCE == CastSource::PLAIN || SOURCE == CastSource::GELU ? 2 : 1)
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
            float scaled[N];
#pragma unroll
            for (int i = 0; i < N; i++) {
                float value = readings[r].at(output, i);
                sums[output][i] += value;
                amax = max(amax, __float_as_uint(value) & 0x7fffffff);
                scaled[i] = value * scale;
            }
            uint2 bytes = {to_fp8(scaled, cast.is_gradient), to_fp8(scaled + 4, cast.is_gradient)};
            words[output][0][r] = bytes.x, words[output][1][r] = bytes.y;
            if (cast.out && row + r < cast.rows && column < width) {
                copy_words<N>(cast.out + (row + r) * cast.columns + output * width + column,
                              &bytes);
            }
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

__device__ uint32_t block_amax(uint32_t own) {
    return block_reduce(own, 0u, [](uint32_t bits) { return __reduce_max_sync(ALL_LANES, bits); });
}

// amaxes: [gridDim.x + 1], each block's largest magnitude, then the guessed scale.
template <CastSource SOURCE>
__device__ void run_cast(const Cast &cast, float *amaxes, bool second_try, Shared *shared) {
    int across = (Reading<SOURCE>::width_of(cast) + TILE - 1) / TILE;
    int64_t tiles = across * llmc_ceil_div(cast.rows, TILE);
    if (blockIdx.x >= tiles) return;
    bool reports = blockIdx.x == 0 && threadIdx.x == 0;
    uint32_t amax = 0;
    float scale;
    if (second_try) {
        for (int i = threadIdx.x; i < llmc_min(tiles, gridDim.x); i += THREADS)
            amax = max(amax, __float_as_uint(amaxes[i]));
        float largest = __uint_as_float(block_amax(amax)), guess = amaxes[gridDim.x];
        bool overflowed = largest * guess > largest_of(cast);
        scale = overflowed ? scale_below(largest_of(cast) / largest) : guess;
        // A cast saturates an infinity, and the step's check for non-finite values must still see
        // it.
        if (reports) *cast.unscale = isfinite(largest) ? 1 / scale : NAN;
        if (!overflowed) return;
    } else {
        scale = guess_scale<SOURCE>(cast);
        if (reports) amaxes[gridDim.x] = scale;
    }

    // From the last rows back: the kernel before has just left those in L2, and the product that
    // comes next starts with the first.
    for (int64_t tile = tiles - 1 - blockIdx.x; tile >= 0; tile -= gridDim.x) {
        amax = max(amax, cast_tile<SOURCE>(cast, scale, tile / across * TILE,
                                           int(tile % across) * TILE, shared));
    }
    amax = block_amax(amax);
    if (!second_try && threadIdx.x == 0) amaxes[blockIdx.x] = __uint_as_float(amax);
}

// Cast blockIdx.y. At most one of a launch's casts is not plain.
template <CastSource SOURCE>
__global__ void __launch_bounds__(THREADS, 2)
    cast_kernel(const __grid_constant__ Casts casts, float *amaxes, bool second_try) {
    extern __shared__ __align__(16) char memory[];
    const Cast &cast = casts.at[blockIdx.y];
    amaxes += blockIdx.y * (LLMC_CAST_BLOCKS + 1);
    if (SOURCE == CastSource::PLAIN || cast.source == CastSource::PLAIN) {
        run_cast<CastSource::PLAIN>(cast, amaxes, second_try, reinterpret_cast<Shared *>(memory));
    } else {
        run_cast<SOURCE>(cast, amaxes, second_try, reinterpret_cast<Shared *>(memory));
    }
}

// Up to LLMC_MAX_CASTS, side by side.
llmc_status cast_to_fp8(const llmc_context *context, std::initializer_list<Cast> list,
                        float *amaxes, llmc_error *error) {
    Casts casts = {};
    unsigned count = 0;
    CastSource source = CastSource::PLAIN;
    for (const Cast &cast : list) {
        if (!cast.out && !cast.transposed) continue;
        casts.at[count++] = cast;
        if (cast.source != CastSource::PLAIN) source = cast.source;
    }
    decltype(&cast_kernel<CastSource::PLAIN>) kernels[] = {
        cast_kernel<CastSource::PLAIN>,         cast_kernel<CastSource::GELU>,
        cast_kernel<CastSource::SWIGLU>,        cast_kernel<CastSource::GEGLU>,
        cast_kernel<CastSource::GELU_GRADIENT>, cast_kernel<CastSource::SWIGLU_GRADIENT>,
        cast_kernel<CastSource::GEGLU_GRADIENT>};
    Grid grid = {dim3(unsigned(llmc_min(LLMC_CAST_BLOCKS, 2 * processors_of(context))), count),
                 THREADS, sizeof(Shared) * (source >= CastSource::SWIGLU_GRADIENT ? 2 : 1)};
    for (bool second_try : {false, true}) {
        LLMC_TRY(launch(context, error, "casting to FP8", kernels[int(source)], grid, casts, amaxes,
                        second_try));
    }
    return LLMC_OK;
}

// A call's casts, with no destinations yet.
struct Operands {
    llmc_fp8_space space;
    Cast in, weight, dout;
    int64_t padded_rows;

    Operands(const llmc_context *context, const llmc_fp8_linear *op)
        : padded_rows(llmc_round_up(op->rows, 16)) {
        llmc_carver carver = {static_cast<char *>(context->workspace), 0};
        space = llmc_fp8_space_in(&carver, op);
        const CastSource ACTIVATED[] = {CastSource::PLAIN, CastSource::GELU, CastSource::SWIGLU,
                                        CastSource::GEGLU};
        const CastSource BACKWARD[] = {CastSource::PLAIN, CastSource::GELU_GRADIENT,
                                       CastSource::SWIGLU_GRADIENT, CastSource::GEGLU_GRADIENT};
        in = {.source = ACTIVATED[op->before],
              .is_gradient = false,
              .rows = op->rows,
              .columns = op->inputs,
              .x = op->in,
              .unscale = space.scales};
        weight = {.source = CastSource::PLAIN,
                  .is_gradient = false,
                  .rows = op->outputs,
                  .columns = op->inputs,
                  .x = op->weight,
                  .unscale = space.scales + 4};
        dout = {.source = BACKWARD[op->after],
                .is_gradient = true,
                .rows = op->rows,
                .columns = op->outputs,
                .x = op->after ? op->out : op->dout,
                .d = op->dout,
                .unscale = space.scales + 8};
        if (op->kept)
            in.unscale = reinterpret_cast<float *>(static_cast<uint8_t *>(op->kept) +
                                                   op->inputs * padded_rows);
    }
};

// out[m, n] (+)= a[m, k] * b[n, k]^T
Matmul product_of(int64_t m, int64_t n, int64_t k, const Cast &of_a, const void *a,
                  const Cast &of_b, const void *b, void *out) {
    Matmul op = {LLMC_BF16, m, n, k, {a, k}, {b, k, true}, out, n, LLMC_BF16};
    op.fp8 = {of_a.unscale, of_b.unscale, of_a.is_gradient};
    return op;
}

} // namespace

llmc_status fp8_forward(const llmc_context *context, const llmc_fp8_linear *op, llmc_error *error) {
    if (context->device->info.compute_capability == 89 && cublasLtGetVersion() < 120103) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "FP8 on this GPU needs cuBLASLt 12.1.3 (CUDA 12.1 Update 1) or later");
    }
    Operands of(context, op);
    of.in.out = of.space.in;
    of.in.transposed = static_cast<uint8_t *>(op->kept);
    of.weight.out = of.space.weight;
    LLMC_TRY(cast_to_fp8(context, {of.weight, of.in}, of.space.amaxes, error));
    Matmul product = product_of(op->rows, op->outputs, op->inputs, of.in, of.in.out, of.weight,
                                of.weight.out, op->out);
    product.bias = op->bias;
    return matmul(context, product, error);
}

llmc_status fp8_backward(const llmc_context *context, const llmc_fp8_linear *op,
                         llmc_error *error) {
    LLMC_REQUIRE(!op->before || !op->after, error,
                 "an FP8 linear layer takes one activation at most");
    Operands of(context, op);
    if (op->dweight && !op->kept) of.in.transposed = of.space.in;
    of.weight.transposed = of.space.weight;
    of.dout.out = of.space.dout;
    if (op->dweight) of.dout.transposed = of.space.dout_transposed;
    if (op->dbias) of.dout.column_sums = of.space.bias_sums;
    LLMC_TRY(cast_to_fp8(context, {of.dout, of.in, of.weight}, of.space.amaxes, error));
    if (op->dbias) {
        LLMC_TRY(short_column_sums(context,
                                   {LLMC_F32, of.space.bias_sums,
                                    llmc_ceil_div(op->rows, LLMC_CAST_TILE), op->outputs,
                                    op->outputs, op->dbias, op->accumulate},
                                   error));
    }

    Matmul dweight =
        product_of(op->outputs, op->inputs, of.padded_rows, of.dout, of.dout.transposed, of.in,
                   op->kept ? op->kept : of.space.in, op->dweight);
    dweight.out_dtype = LLMC_F32;
    dweight.accumulate = op->accumulate;
    if (op->dweight) LLMC_TRY(matmul(context, dweight, error));
    return matmul(context,
                  product_of(op->rows, op->inputs, op->outputs, of.dout, of.dout.out, of.weight,
                             of.weight.transposed, op->din),
                  error);
}

} // namespace llmc
