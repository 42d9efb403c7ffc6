// The embedding. Its backward pass sorts the rows by table row, so that one warp sums each table
// row's share in a fixed order, with no atomics.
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
    auto values = load<N>(static_cast<const T *>(op.token_table) + op.tokens[row] * op.width + column);
    if (op.position_table) {
        auto place = load<N>(static_cast<const T *>(op.position_table) +
                             position_of(op.positions, row) * op.width + column);
#pragma unroll
        for (int i = 0; i < N; i++) values.set(i, values[i] + place[i]);
    }
    store(static_cast<T *>(op.out) + at, values);
}

__global__ void keys_kernel(llmc_embedding op, bool by_position, int32_t *keys, int32_t *rows) {
    int64_t row = thread_index();
    if (row >= op.rows) return;
    keys[row] = by_position ? position_of(op.positions, int(row)) : op.tokens[row];
    rows[row] = int(row);
}

// A warp for each sorted row and slice of columns; only the first of a run of equal keys works.
template <typename T, int N>
__global__ void add_runs_kernel(const T *dout, int64_t width, int count, const int32_t *keys,
                                const int32_t *rows, float *dtable) {
    constexpr int IN_FLIGHT = 8;
    int64_t first = thread_index() / WARP;
    int lane = threadIdx.x % WARP, column = (blockIdx.y * WARP + lane) * N;
    if (first >= count || (first > 0 && keys[first - 1] == keys[first])) return;
    int key = keys[first];
    bool inside = column < width;
    float *target = dtable + key * width + column;
    Vector<float, N> total = inside ? load<N>(target) : Vector<float, N>{};

    for (int run = WARP; run == WARP; first += WARP) {
        bool same = first + lane < count && keys[first + lane] == key;
        int own_row = same ? rows[first + lane] : 0;
        run = __popc(__ballot_sync(ALL_LANES, same));
        for (int done = 0; done < run; done += IN_FLIGHT) {
            Vector<T, N> values[IN_FLIGHT] = {};
#pragma unroll
            for (int j = 0; j < IN_FLIGHT; j++) {
                int row = __shfl_sync(ALL_LANES, own_row, done + j);
                if (inside && done + j < run) values[j] = load<N>(dout + row * width + column);
            }
#pragma unroll
            for (int j = 0; j < IN_FLIGHT * N; j++) total.at[j % N] += values[j / N][j % N];
        }
    }
    if (inside) store(target, total);
}

llmc_status add_to_table(const llmc_context *context, const llmc_embedding *op, bool by_position,
                         llmc_error *error) {
    const char *name = "embedding backward";
    llmc_carver carver = {static_cast<char *>(context->workspace), 0};
    llmc_sort_space space = llmc_sort_space_in(&carver, op->rows);
    LLMC_TRY(launch(context, error, name, keys_kernel, thread_each(op->rows), *op, by_position,
                    space.keys[0], space.rows[0]));

    int64_t key_bound = by_position ? op->positions.first + op->positions.length : op->vocabulary;
    int key_bits = 64 - __builtin_clzll(uint64_t(key_bound));
    cub::DoubleBuffer<int32_t> keys(space.keys[0], space.keys[1]), rows(space.rows[0], space.rows[1]);
    LLMC_TRY(check(cub::DeviceRadixSort::SortPairs(space.temporary, space.temporary_bytes, keys, rows,
                                                   int(op->rows), 0, key_bits, stream_of(context)),
                   name, error));

    float *dtable = by_position ? op->dposition_table : op->dtoken_table;
    return with_model_dtype(op->dtype, [&](auto zero) {
        using T = decltype(zero);
        return with_vector_width(
            op->width,
            [&](auto n) {
                Grid grid = thread_each(op->rows * WARP);
                grid.blocks.y = unsigned(llmc_ceil_div(op->width, WARP * n()));
                return launch(context, error, name, add_runs_kernel<T, n()>, grid,
                              static_cast<const T *>(op->dout), op->width, int(op->rows),
                              keys.Current(), rows.Current(), dtable);
            },
            op->dout, dtable);
    });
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
    LLMC_TRY(add_to_table(context, op, false, error));
    return op->dposition_table ? add_to_table(context, op, true, error) : LLMC_OK;
}

} // namespace llmc
