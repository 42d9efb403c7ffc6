// p = softmax(scale * scores + mask) on stored scores, and its gradient: Megatron-LM's fused scaled
// masked softmax, for rows of any length.
//
// A team of threads reduces a row by online softmax (Milakov and Gimelshein, 2018), then writes it:
// from registers, or after a second read where the row is longer than a block can hold.
#include "llmc/cuda/softmax.cuh"

#include <cfloat>

#include "llmc/cuda/softmax_row.cuh"

namespace llmc::softmax {
namespace {

constexpr int MAX_LANE_BITS = 10;
constexpr int MAX_THREADS = 1 << MAX_LANE_BITS;
constexpr int THREADS_FOR_SHORT_ROWS = 128;

// The threads of one row: a power of two up to a warp, or a whole block of more.
struct Team {
    int lanes;
    int rows_per_block;
    int lane_bits; // of threadIdx.x; those above choose the row

    template <typename Combine>
    __device__ float over_lanes(float value, Combine combine) const {
#pragma unroll
        for (int gap = WARP / 2; gap > 0; gap /= 2) {
            float other = __shfl_xor_sync(ALL_LANES, value, gap);
            if (gap < lanes) value = combine(value, other);
        }
        return value;
    }

    __device__ float sum(float value) const {
        if (lanes > WARP) return block_sum(value);
        return over_lanes(value, [](float a, float b) { return a + b; });
    }

    __device__ float max(float value) const {
        if (lanes > WARP) return block_max(value);
        return over_lanes(value, [](float a, float b) { return fmaxf(a, b); });
    }
};

Team team_for(int64_t chunks) {
    int64_t needed = llmc_ceil_div(chunks, Held::CHUNKS_PER_THREAD);
    if (needed > WARP) {
        return {int(llmc_min(llmc_round_up(needed, WARP), MAX_THREADS)), 1, MAX_LANE_BITS};
    }
    int bits = 0;
    // Eight lanes make whole 128-byte lines.
    while (1 << bits < llmc_max(needed, llmc_min(chunks, 8))) bits++;
    return {1 << bits, THREADS_FOR_SHORT_ROWS >> bits, bits};
}

// p = softmax(scale * scores). The row max comes off before the scale rounds anything.
template <typename T>
struct Forward {
    static constexpr int INPUTS = 1;
    static constexpr bool BACKWARD = false;
    float sign, scale2;
    float row_max = -FLT_MAX; // of sign * score; finite, so that a hidden row makes no NaN
    float sum = 0, inverse_sum = 0;

    __device__ explicit Forward(float scale)
        : sign(copysignf(1, scale)), scale2(fabsf(scale) * LOG2_E) {}

    __device__ float neutral() const { return sign * -INFINITY; }

    __device__ float weight(float score) const {
        return fast_exp2(fmaf(score, sign, -row_max) * scale2);
    }

    __device__ void rescale_to(float to) {
        sum *= fast_exp2((row_max - to) * scale2);
        row_max = to;
    }

    __device__ void add(const Chunk<T> *scores) {
        float new_max = row_max, added = 0;
#pragma unroll
        for (int i = 0; i < Chunk<T>::SIZE; i++) new_max = fmaxf(new_max, scores[0][i] * sign);
        rescale_to(new_max);
#pragma unroll
        for (int i = 0; i < Chunk<T>::SIZE; i++) added += weight(scores[0][i]);
        sum += added;
    }

    __device__ void merge(Team team) {
        rescale_to(team.max(row_max));
        sum = team.sum(sum);
        inverse_sum = sum == 0 ? 0 : __fdividef(1, sum);
    }

    // Adds the offset's term to the sum, relative to the larger of it and the scaled row max.
    __device__ void add_offset(const llmc_softmax &softmax, int64_t row, bool writes) {
        if (!softmax.offset) return;
        float offset = softmax.offset[row / softmax.queries % softmax.heads];
        float excess = fmaf(-row_max, fabsf(softmax.scale), offset) * LOG2_E;
        float rescale = excess > 0 ? fast_exp2(-excess) : 1;
        float term = excess > 0 ? 1 : fast_exp2(excess), total = fmaf(sum, rescale, term);
        float inverse = total == 0 ? 0 : __fdividef(1, total);
        inverse_sum = rescale * inverse;
        if (writes && softmax.offset_probabilities)
            softmax.offset_probabilities[row] = term * inverse;
    }

    __device__ float operator()(const Chunk<T> *scores, int i) const {
        return weight(scores[0][i]) * inverse_sum;
    }
};

// dscores = scale * p * (dp - sum(p * dp)), from the inputs p and dp.
template <typename T>
struct Backward {
    static constexpr int INPUTS = 2;
    static constexpr bool BACKWARD = true;
    float scale, dot = 0;

    __device__ explicit Backward(float scale_of_scores) : scale(scale_of_scores) {}

    __device__ float neutral() const { return 0; }

    __device__ void add(const Chunk<T> *in) {
#pragma unroll
        for (int i = 0; i < Chunk<T>::SIZE; i++) dot = fmaf(in[0][i], in[1][i], dot);
    }

    __device__ void merge(Team team) { dot = team.sum(dot); }

    // The offset is an unscaled logit whose dp is 0.
    __device__ float doffset(float probability) const { return -probability * dot; }

    __device__ float operator()(const Chunk<T> *in, int i) const {
        return scale * in[0][i] * (in[1][i] - dot);
    }
};

template <typename T, typename Pass, typename Kind>
__global__ void __launch_bounds__(MAX_THREADS, 1)
    softmax_kernel(const __grid_constant__ llmc_softmax softmax,
                   const __grid_constant__ Tensors<T, Pass::INPUTS> tensors, Team team,
                   int64_t first_row, int64_t rows) {
    int own_row = threadIdx.x >> team.lane_bits, lane = threadIdx.x - (own_row << team.lane_bits);
    // The backward pass starts with the last rows, which the kernel before it has left in L2.
    int64_t block = Pass::BACKWARD ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    int64_t index = first_row + block * team.rows_per_block + own_row;
    Row<typename Kind::Position> row(softmax, index, index < rows, tensors.output);
    Segment<T, Pass::INPUTS, Kind> segment(tensors, row, lane, team.lanes);
    Pass pass(softmax.scale);

    typename Kind::Position start = 0;
    for (;; start += segment.length()) {
        segment.read(start, pass.neutral());
#pragma unroll
        for (int c = 0; c < Kind::CHUNKS_PER_THREAD; c++) {
            if (segment.visible[c] != 0) pass.add(segment.chunks[c]);
        }
        if (Kind::ONE_SEGMENT || start + segment.length() >= row.end) break;
    }
    pass.merge(team);
    if constexpr (!Pass::BACKWARD) pass.add_offset(softmax, index, lane == 0 && index < rows);

    // Backwards: the last segment is still in registers, and its neighbours in the cache.
    for (;;) {
        segment.write(start, pass);
        if (Kind::ONE_SEGMENT || start == 0) break;
        start -= segment.length();
        segment.read(start, pass.neutral());
    }
    if constexpr (Pass::BACKWARD) {
        if (softmax.doffset && lane == 0 && index < rows)
            softmax.doffset[index] = pass.doffset(softmax.offset_probabilities[index]);
    }
}

template <template <typename> class Pass, typename... Inputs>
llmc_status run(const llmc_context *context, const llmc_softmax &softmax, llmc_error *error,
                void *output, Inputs... inputs) {
    return with_dtype(softmax.dtype, [&](auto zero) {
        using T = decltype(zero);
        auto phase = [](const void *pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16; };
        Tensors<T, sizeof...(inputs)> tensors = {{static_cast<const T *>(inputs)...},
                                                 static_cast<T *>(output),
                                                 ((phase(inputs) == phase(output)) && ...)};
        constexpr int SIZE = Chunk<T>::SIZE;
        int64_t latest_begin = softmax.keys % SIZE == 0 ? phase(output) / sizeof(T) : SIZE - 1;
        int64_t chunks = llmc_ceil_div(latest_begin + softmax.keys, SIZE);
        Team team = team_for(chunks);
        auto kernel = chunks <= team.lanes * Held::CHUNKS_PER_THREAD
                          ? softmax_kernel<T, Pass<T>, Held>
                          : softmax_kernel<T, Pass<T>, Streamed>;

        int64_t rows = softmax.batch * softmax.heads * softmax.queries;
        int64_t rows_per_launch = int64_t(INT32_MAX) * team.rows_per_block;
        for (int64_t first = 0; first < rows; first += rows_per_launch) {
            int64_t blocks =
                llmc_ceil_div(llmc_min(rows - first, rows_per_launch), team.rows_per_block);
            Grid grid = {unsigned(blocks), unsigned(team.lanes * team.rows_per_block)};
            LLMC_TRY(launch(context, error, "softmax", kernel, grid, softmax, tensors, team, first,
                            rows));
        }
        return LLMC_OK;
    });
}

} // namespace
} // namespace llmc::softmax

namespace llmc {

llmc_status softmax_forward(const llmc_context *context, const llmc_softmax *arguments,
                            llmc_error *error) {
    return softmax::run<softmax::Forward>(context, *arguments, error, arguments->probabilities,
                                          arguments->scores);
}

llmc_status softmax_backward(const llmc_context *context, const llmc_softmax *arguments,
                             llmc_error *error) {
    return softmax::run<softmax::Backward>(context, *arguments, error, arguments->dscores,
                                           arguments->probabilities, arguments->dprobabilities);
}

} // namespace llmc
