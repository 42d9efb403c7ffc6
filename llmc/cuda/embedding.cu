// The embedding: out[r] = token_scale * token_table[tokens[r]] + position_table[position of r].
//
// Backward is a scatter-add with no atomics, so that it repeats bit for bit: radix-sort the rows
// by table row, sum each run of equal keys in pieces, then add a long run's pieces in order.
#include <cub/device/device_radix_sort.cuh>

#include "llmc/cuda/operations.cuh"
#include "llmc/cuda/sizing.h"

namespace llmc {
namespace {

template <typename T, int N>
__global__ void forward_kernel(llmc_embedding op) {
    int64_t at = thread_index() * N;
    if (at >= op.rows * op.width) return;
    int row = int(at / op.width), column = int(at - row * op.width);
    auto values =
        load<N>(static_cast<const T *>(op.token_table) + op.tokens[row] * op.width + column);
    Vector<T, N> place = {};
    if (op.position_table) {
        place = load<N>(static_cast<const T *>(op.position_table) +
                        position_of(op.positions, row) * op.width + column);
    }
    store(static_cast<T *>(op.out) + at,
          vector_of<T, N>([&](int i) { return op.token_scale * values[i] + place[i]; }));
}

__global__ void keys_kernel(llmc_embedding op, bool by_position, int32_t *keys, int32_t *rows) {
    int64_t row = thread_index();
    if (row >= op.rows) return;
    keys[row] = by_position ? position_of(op.positions, int(row)) : op.tokens[row];
    rows[row] = int(row);
}

// The rows sorted by key. A run of equal keys is cut into pieces at multiples of LLMC_RUN_PIECE, so
// that the commonest token does not set the time.
struct Runs {
    const int32_t *keys, *rows;
    int count;
    int64_t width;
    float scale;
    float *dtable;
    float *later_pieces; // [count / LLMC_RUN_PIECE, width]: the sums of those that continue a run

    __device__ bool continues(int64_t at) const {
        return at > 0 && at < count && keys[at - 1] == keys[at];
    }
};

// A warp for each sorted row and slice of columns; only the first row of a piece works.
template <typename T, int N>
__global__ void add_pieces_kernel(const T *dout, Runs runs) {
    constexpr int IN_FLIGHT = 4;
    int64_t first = thread_index() / WARP;
    int lane = threadIdx.x % WARP, column = (blockIdx.y * WARP + lane) * N;
    bool continues = runs.continues(first), inside = column < runs.width;
    if (first >= runs.count || (continues && first % LLMC_RUN_PIECE != 0)) return;
    int key = runs.keys[first];
    float *target = column + (continues ? runs.later_pieces + first / LLMC_RUN_PIECE * runs.width
                                        : runs.dtable + key * runs.width);
    Vector<float, N> total = inside && !continues ? load<N>(target) : Vector<float, N>{};

    int64_t end = llmc_min(runs.count, llmc_round_up(first + 1, LLMC_RUN_PIECE));
    for (int run = WARP; run == WARP; first += WARP) {
        bool same = first + lane < end && runs.keys[first + lane] == key;
        int own_row = same ? runs.rows[first + lane] : 0;
        run = __popc(__ballot_sync(ALL_LANES, same));
        for (int done = 0; done < run; done += IN_FLIGHT) {
            Vector<T, N> values[IN_FLIGHT] = {};
#pragma unroll
            for (int j = 0; j < IN_FLIGHT; j++) {
                int row = __shfl_sync(ALL_LANES, own_row, done + j);
                if (inside && done + j < run) values[j] = load<N>(dout + row * runs.width + column);
            }
#pragma unroll
            for (int j = 0; j < IN_FLIGHT * N; j++) {
                total.at[j % N] += runs.scale * values[j / N][j % N];
            }
        }
    }
    if (inside) store(target, total);
}

// A thread for each piece and column; only a run's second piece works.
__global__ void add_later_pieces_kernel(Runs runs) {
    int64_t first = int64_t(blockIdx.x) * LLMC_RUN_PIECE,
            column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= runs.width || !runs.continues(first)) return;
    int key = runs.keys[first];
    if (first > LLMC_RUN_PIECE && runs.keys[first - LLMC_RUN_PIECE - 1] == key) return;
    float total = 0;
    for (int64_t at = first; at < runs.count && runs.keys[at] == key; at += LLMC_RUN_PIECE) {
        total += runs.later_pieces[at / LLMC_RUN_PIECE * runs.width + column];
    }
    runs.dtable[key * runs.width + column] += total;
}

llmc_status add_to_table(const llmc_context *context, const llmc_embedding *op, bool by_position,
                         llmc_error *error) {
    const char *name = "embedding backward";
    llmc_carver carver = {static_cast<char *>(context->workspace), 0};
    llmc_sort_space space = llmc_sort_space_in(&carver, op->rows, op->width);
    LLMC_TRY(launch(context, error, name, keys_kernel, thread_each(op->rows), *op, by_position,
                    space.keys[0], space.rows[0]));

    int64_t key_bound = by_position ? op->positions.first + op->positions.length : op->vocabulary;
    int key_bits = 64 - __builtin_clzll(uint64_t(key_bound));
    cub::DoubleBuffer<int32_t> keys(space.keys[0], space.keys[1]),
        rows(space.rows[0], space.rows[1]);
    LLMC_TRY(
        check(cub::DeviceRadixSort::SortPairs(space.temporary, space.temporary_bytes, keys, rows,
                                              int(op->rows), 0, key_bits, stream_of(context)),
              name, error));

    float *dtable = by_position ? op->dposition_table : op->dtoken_table;
    Runs runs = {.keys = keys.Current(),
                 .rows = rows.Current(),
                 .count = int(op->rows),
                 .width = op->width,
                 .scale = by_position ? 1 : op->token_scale,
                 .dtable = dtable,
                 .later_pieces = space.later_pieces};
    LLMC_TRY(with_model_dtype(op->dtype, [&](auto zero) {
        using T = decltype(zero);
        return with_vector_width(
            op->width,
            [&](auto n) {
                Grid grid = thread_each(op->rows * WARP);
                grid.blocks.y = unsigned(llmc_ceil_div(op->width, WARP * n()));
                return launch(context, error, name, add_pieces_kernel<T, n()>, grid,
                              static_cast<const T *>(op->dout), runs);
            },
            op->dout, dtable);
    }));
    Grid grid = thread_each(op->width);
    grid.blocks = dim3(unsigned(llmc_ceil_div(op->rows, LLMC_RUN_PIECE)), grid.blocks.x);
    return launch(context, error, name, add_later_pieces_kernel, grid, runs);
}

} // namespace

llmc_status embedding_forward(const llmc_context *context, const llmc_embedding *op,
                              llmc_error *error) {
    return with_model_dtype(op->dtype, [&](auto zero) {
        return with_vector_width(
            op->width,
            [&](auto n) {
                return launch(context, error, "embedding", forward_kernel<decltype(zero), n()>,
                              thread_each(op->rows * op->width / n()), *op);
            },
            op->token_table, op->position_table, op->out);
    });
}

llmc_status embedding_backward(const llmc_context *context, const llmc_embedding *op,
                               llmc_error *error) {
    if (op->dtoken_table) LLMC_TRY(add_to_table(context, op, false, error));
    return op->dposition_table ? add_to_table(context, op, true, error) : LLMC_OK;
}

} // namespace llmc
