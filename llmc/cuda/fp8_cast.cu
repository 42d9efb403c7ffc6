#include "llmc/cuda/fp8_cast.cuh"

#include <cuda_fp8.h>

#include "llmc/base/random.h"
#include "llmc/cuda/activation.cuh"

namespace llmc {
namespace {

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

// N columns of a row. SwiGLU's gradient has two outputs: the gates', and the values' `width`
// further on.
template <CastSource SOURCE>
struct Reading {
    static constexpr bool GATED =
        SOURCE == CastSource::SWIGLU || SOURCE == CastSource::SWIGLU_GRADIENT;
    static constexpr bool CARRIES =
        SOURCE == CastSource::GELU_GRADIENT || SOURCE == CastSource::SWIGLU_GRADIENT;
    static constexpr int OUTPUTS = GATED && CARRIES ? 2 : 1;
    Vector<bf16, N> x = {}, value = {}, d = {};

    __device__ static int width_of(const Cast &cast) { return int(cast.columns) / OUTPUTS; }

    __device__ void read(const Cast &cast, int64_t row, int column) {
        int width = width_of(cast);
        if (row >= cast.rows || column >= width) return;
        const bf16 *first =
            static_cast<const bf16 *>(cast.x) + row * (GATED ? 2 * width : width) + column;
        x = load<N>(first);
        if (GATED) value = load<N>(first + width);
        if (CARRIES) d = load<N>(static_cast<const bf16 *>(cast.d) + row * width + column);
    }

    __device__ float at(int output, int i) const {
        if (SOURCE == CastSource::PLAIN) return x[i];
        Activated y = GATED ? silu<bf16>(x[i]) : gelu<bf16>(x[i]);
        if (!CARRIES) return GATED ? y.value * value[i] : y.value;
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
    uint32_t peak = 0;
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
                peak = max(peak, __float_as_uint(value) & 0x7fffffff);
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
    if (!cast.transposed && !cast.column_sums) return peak;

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
    return peak;
}

__device__ uint32_t block_peak(uint32_t own) {
    return block_reduce(own, 0u, [](uint32_t bits) { return __reduce_max_sync(ALL_LANES, bits); });
}

// peaks: [gridDim.x + 1], each block's largest magnitude, then the guessed scale.
template <CastSource SOURCE>
__device__ void run_cast(const Cast &cast, float *peaks, bool second_try, Shared *shared) {
    int across = (Reading<SOURCE>::width_of(cast) + TILE - 1) / TILE;
    int64_t tiles = across * llmc_ceil_div(cast.rows, TILE);
    if (blockIdx.x >= tiles) return;
    bool reports = blockIdx.x == 0 && threadIdx.x == 0;
    uint32_t peak = 0;
    float scale;
    if (second_try) {
        for (int i = threadIdx.x; i < llmc_min(tiles, gridDim.x); i += THREADS)
            peak = max(peak, __float_as_uint(peaks[i]));
        float largest = __uint_as_float(block_peak(peak)), guess = peaks[gridDim.x];
        bool overflowed = largest * guess > largest_of(cast);
        scale = overflowed ? scale_below(largest_of(cast) / largest) : guess;
        // A cast saturates an infinity, and the step's check for non-finite values must still see
        // it.
        if (reports) *cast.unscale = isfinite(largest) ? 1 / scale : NAN;
        if (!overflowed) return;
    } else {
        scale = guess_scale<SOURCE>(cast);
        if (reports) peaks[gridDim.x] = scale;
    }

    // From the last rows back: the kernel before has just left those in L2, and the product that
    // comes next starts with the first.
    for (int64_t tile = tiles - 1 - blockIdx.x; tile >= 0; tile -= gridDim.x) {
        peak = max(peak, cast_tile<SOURCE>(cast, scale, tile / across * TILE,
                                           int(tile % across) * TILE, shared));
    }
    peak = block_peak(peak);
    if (!second_try && threadIdx.x == 0) peaks[blockIdx.x] = __uint_as_float(peak);
}

// Cast blockIdx.y. At most one of a launch's casts is not plain.
template <CastSource SOURCE>
__global__ void __launch_bounds__(THREADS, 2)
    cast_kernel(const __grid_constant__ Casts casts, float *peaks, bool second_try) {
    extern __shared__ __align__(16) char memory[];
    const Cast &cast = casts.at[blockIdx.y];
    peaks += blockIdx.y * (LLMC_CAST_BLOCKS + 1);
    if (SOURCE == CastSource::PLAIN || cast.source == CastSource::PLAIN) {
        run_cast<CastSource::PLAIN>(cast, peaks, second_try, reinterpret_cast<Shared *>(memory));
    } else {
        run_cast<SOURCE>(cast, peaks, second_try, reinterpret_cast<Shared *>(memory));
    }
}

} // namespace

llmc_status cast_to_fp8(const llmc_context *context, std::initializer_list<Cast> list, float *peaks,
                        llmc_error *error) {
    Casts casts = {};
    unsigned count = 0;
    CastSource source = CastSource::PLAIN;
    for (const Cast &cast : list) {
        if (!cast.out && !cast.transposed) continue;
        casts.at[count++] = cast;
        if (cast.source != CastSource::PLAIN) source = cast.source;
    }
    decltype(&cast_kernel<CastSource::PLAIN>) kernels[] = {
        cast_kernel<CastSource::PLAIN>, cast_kernel<CastSource::GELU>,
        cast_kernel<CastSource::SWIGLU>, cast_kernel<CastSource::GELU_GRADIENT>,
        cast_kernel<CastSource::SWIGLU_GRADIENT>};
    Grid grid = {dim3(unsigned(llmc_min(LLMC_CAST_BLOCKS, 2 * processors_of(context))), count),
                 THREADS, sizeof(Shared) * (source == CastSource::SWIGLU_GRADIENT ? 2 : 1)};
    for (bool second_try : {false, true}) {
        LLMC_TRY(launch(context, error, "casting to FP8", kernels[int(source)], grid, casts, peaks,
                        second_try));
    }
    return LLMC_OK;
}

} // namespace llmc
