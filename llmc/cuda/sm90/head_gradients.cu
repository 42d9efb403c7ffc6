// dx = G * weight and dweight = G^T * x on Hopper, in one launch: dx has few, long tiles, and
// dweight's many short ones fill the processors that those leave idle.
#include "llmc/cuda/sm90/head.cuh"

namespace llmc::sm90 {
namespace {

// fp32 sums leave by the TMA, which stores them or adds them to what is there.
struct Sums {
    CUtensorMap map;
    bool add;

    template <int COUNT>
    __device__ void store(float (&d)[COUNT], WarpTile tile, StoreBuffer &store_buffer) const {
#pragma unroll
        for (int i = 0; i < COUNT; i += 16) {
            store_buffer.fill(d + i);
            store_buffer.send([&](uint32_t box) {
                if (add) {
                    tma_add(map, tile.column + 2 * i, tile.row, box);
                } else {
                    tma_store(map, tile.column + 2 * i, tile.row, box);
                }
            });
        }
    }
};

// A whole sum goes straight from the registers into the caller's matrix. It follows a long
// product, beside which its narrow stores cost nothing.
struct Result {
    void *data;
    int64_t stride;
    bool is_f32;

    template <int COUNT>
    __device__ void store_row(const float (&d)[COUNT], WarpTile tile, int half, int64_t row,
                              int width) const {
        int64_t first_pair = (row * stride + tile.own_column()) / 2;
#pragma unroll
        for (int j = 0; j < COUNT / 4; j++) {
            if (tile.column + 8 * j >= width) continue;
            float2 pair = {d[4 * j + 2 * half], d[4 * j + 2 * half + 1]};
            if (is_f32) {
                static_cast<float2 *>(data)[first_pair + 4 * j] = pair;
            } else {
                static_cast<uint32_t *>(data)[first_pair + 4 * j] = pack_pair<bf16>(pair.x, pair.y);
            }
        }
    }
};

// The index of this lane's j-th pair of columns, held within the row.
__device__ int own_pair(WarpTile tile, int j, int width) {
    return min(tile.own_column() + 8 * j, width - 2) / 2;
}

// Adds factors[half] * vector to each of a lane's two rows.
template <int COUNT>
__device__ void add_rank_one(float (&d)[COUNT], WarpTile tile, const float (&factors)[2],
                             const float *vector, int width) {
#pragma unroll
    for (int j = 0; j < COUNT / 4; j++) {
        float2 pair = __ldg(reinterpret_cast<const float2 *>(vector) + own_pair(tile, j, width));
#pragma unroll
        for (int i = 0; i < 4; i++) d[4 * j + i] += factors[i / 2] * (i % 2 ? pair.y : pair.x);
    }
}

struct StoreDx : Epilogue {
    Sums sums;
    Result result; // with no data, `sums` serves
    DxTerms terms;
    Chunk chunk;
    int width;

    template <int COUNT>
    __device__ void finish(float (&d)[COUNT], WarpTile tile, Nothing, Held &,
                           StoreBuffer &store_buffer) const {
        if (!result.data) return sums.store(d, tile, store_buffer);
        int counted = min(chunk.rows, terms.list.totals->counted - chunk.first);
        float smoothing[2] = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (tile.own_row(half) >= counted) continue;
            DxTerms::Row row = terms.of(chunk.first + tile.own_row(half));
            smoothing[half] = row.smoothing;
            auto *pairs = reinterpret_cast<const uint32_t *>(row.label_weight);
#pragma unroll
            for (int j = 0; j < COUNT / 4; j++) {
                float2 weight = unpack_pair<bf16>(__ldg(pairs + own_pair(tile, j, width)));
                float *pair = d + 4 * j + 2 * half;
                pair[0] = fmaf(pair[0], row.scale, row.label * weight.x);
                pair[1] = fmaf(pair[1], row.scale, row.label * weight.y);
            }
        }
        if (terms.smoothing.weight_sum) {
            add_rank_one(d, tile, smoothing, terms.smoothing.weight_sum, width);
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (tile.own_row(half) >= counted) continue;
            int row = terms.list.source[chunk.first + tile.own_row(half)];
            result.store_row(d, tile, half, row, width);
        }
        __syncwarp();
    }
};

struct StoreDweight : Epilogue {
    Sums sums;
    Result result; // with no data, `sums` serves
    const float *smoothing;
    int classes, width;

    template <int COUNT>
    __device__ void finish(float (&d)[COUNT], WarpTile tile, Nothing, Held &,
                           StoreBuffer &store_buffer) const {
        if (smoothing) add_rank_one(d, tile, {1, 1}, smoothing, width);
        if (!result.data) return sums.store(d, tile, store_buffer);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int row = tile.own_row(half);
            if (row < classes) result.store_row(d, tile, half, row, width);
        }
        __syncwarp();
    }
};

// A filtered product leaves some tiles out, so it can only add.
llmc_status set_sums(const Head &head, Sums &sums, void *data, int64_t rows, int64_t stride,
                     bool add, llmc_error *error) {
    sums.add = add || head.plan.filtered;
    if (sums.add && !add) {
        LLMC_TRY(
            check(cudaMemset2DAsync(data, stride * sizeof(float), 0, head.in.width * sizeof(float),
                                    rows, stream_of(&head.context)),
                  "clearing the head's sums", error));
    }
    return make_store_map(&head.context, &sums.map, LLMC_F32, data, rows, head.in.width, stride,
                          error);
}

template <typename G>
llmc_status read_tile(G &product, const Head &head, llmc_error *error) {
    return product.set_a_panels(&head.context, head.sweep.tile, head.sweep.chunk_rows,
                                head.sweep.tile_columns, error);
}

template <typename G>
llmc_status set_dx(G &dx, const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    const llmc_linear_logits &in = head.in;
    LLMC_TRY(dx.set_inputs(&head.context, head.gradient(), head.weight(columns),
                           counted_rows(head, chunk), in.width, {columns.count}, error));
    LLMC_TRY(read_tile(dx, head, error));
    LiveBlocks live = live_blocks_of(head.sweep);
    dx.in.live = live.dx;
    dx.in.live_words = live.dx_words;
    if (head.sweep.dx_sums) {
        return set_sums(head, dx.out.sums, head.sweep.dx_sums, chunk.rows, head.plan.x_pitch,
                        columns.first > 0, error);
    }
    dx.out.result = {in.dx, in.dx_stride, in.dx_dtype == LLMC_F32};
    dx.out.terms = DxTerms(head);
    dx.out.chunk = chunk;
    dx.out.width = int(in.width);
    return LLMC_OK;
}

template <typename G>
llmc_status set_dweight(G &dweight, const Head &head, Chunk chunk, Columns columns,
                        const WeightTarget &target, llmc_error *error) {
    LLMC_TRY(dweight.set_inputs(&head.context, head.gradient(), head.x(), {columns.count},
                                head.in.width, counted_rows(head, chunk), error));
    LLMC_TRY(read_tile(dweight, head, error));
    LiveBlocks live = live_blocks_of(head.sweep);
    dweight.in.live = live.dweight;
    dweight.in.live_words = live.dweight_words;
    dweight.out.smoothing = target.smoothing;
    dweight.out.classes = columns.count;
    dweight.out.width = int(head.in.width);
    if (target.dtype == LLMC_F32) {
        return set_sums(head, dweight.out.sums, target.data, columns.count, target.stride,
                        target.add, error);
    }
    dweight.out.result = {target.data, target.stride, false};
    return LLMC_OK;
}

template <int COLUMNS>
llmc_status run(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    // Zeroed, a product has no tiles.
    Gemm<Major::K, Major::MN, COLUMNS, StoreDx> dx = {};
    Gemm<Major::MN, Major::MN, COLUMNS, StoreDweight> dweight = {};
    WeightTarget target = weight_target(head, chunk, columns);
    if (head.sweep.dx) LLMC_TRY(set_dx(dx, head, chunk, columns, error));
    if (target.data) LLMC_TRY(set_dweight(dweight, head, chunk, columns, target, error));
    return launch_gemms(&head.context, error, "the head's gradients", nullptr, dx, dweight);
}

} // namespace

// The width is padded to whole tiles. Clusters share G through L2 only while they keep in step, and
// with a half tile at the edge, or with other narrow tiles, they drift apart and lose more.
llmc_status head_gradients(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    bool narrow = llmc_round_up(head.in.width, 224) < llmc_round_up(head.in.width, 256);
    return narrow ? run<224>(head, chunk, columns, error) : run<256>(head, chunk, columns, error);
}

} // namespace llmc::sm90
