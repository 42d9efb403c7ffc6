// dx = G * weight and dweight = G^T * x, in one launch: dx has few, long tiles, and dweight's many
// short ones fill the processors that those leave idle.
#include "llmc/cuda/sm90/head.cuh"

namespace llmc::sm90 {
namespace {

// Into the chunk's fp32 sums, or scaled and rounded straight into the caller's rows. The second
// follows a product over the whole vocabulary, beside which its narrow stores cost nothing.
struct StoreDx : Epilogue {
    StoreSums sums;
    void *dx; // null: use `sums`
    bool is_f32;
    int width;
    int64_t stride;
    Chunk chunk;
    llmc_row_space list;
    const llmc_exponent_row *exponents; // of a kept tile of exponents; otherwise null
    const bf16 *weight;
    int64_t weight_stride;
    int first_class;

    // The label's entry is by far a row's largest, so its rounding would scale all of the row's dx
    // by one error. What it lost is added here.
    template <int COUNT>
    __device__ void unscale(float (&d)[COUNT], WarpTile tile, int half, int listed) const {
        float scale = exponents[listed].scale, lost = exponents[listed].label;
        int64_t label = lost != 0 ? list.label[listed] - first_class : 0;
        auto *pairs = reinterpret_cast<const uint32_t *>(weight + label * weight_stride);
#pragma unroll
        for (int j = 0; j < COUNT / 4; j++) {
            int column = min(tile.own_column() + 8 * j, width - 2);
            float2 own = unpack_pair<bf16>(__ldg(pairs + column / 2));
            d[4 * j + 2 * half] = fmaf(d[4 * j + 2 * half], scale, lost * own.x);
            d[4 * j + 2 * half + 1] = fmaf(d[4 * j + 2 * half + 1], scale, lost * own.y);
        }
    }

    template <int COUNT>
    __device__ void finish(float (&d)[COUNT], WarpTile tile, Nothing, Held &held,
                           StoreBuffer &store_buffer) const {
        if (!dx) return sums.finish(d, tile, {}, held, store_buffer);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int listed = chunk.first + tile.own_row(half);
            if (tile.own_row(half) >= chunk.rows || listed >= list.totals->counted) continue;
            if (exponents) unscale(d, tile, half, listed);
            int64_t first = list.source[listed] * stride + tile.own_column();
#pragma unroll
            for (int j = 0; j < COUNT / 4; j++) {
                if (tile.column + 8 * j >= width) continue;
                float2 pair = {d[4 * j + 2 * half], d[4 * j + 2 * half + 1]};
                if (is_f32) {
                    static_cast<float2 *>(dx)[first / 2 + 4 * j] = pair;
                } else {
                    static_cast<uint32_t *>(dx)[first / 2 + 4 * j] =
                        pack_pair<bf16>(pair.x, pair.y);
                }
            }
        }
        __syncwarp();
    }
};

// A filtered product leaves some tiles out, so it can only add.
llmc_status set_sums(const Head &head, StoreSums &sums, float *data, int64_t rows, int64_t stride,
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

template <int COLUMNS>
llmc_status run(const Head &head, Chunk chunk, Columns columns, const GradientTargets &targets,
                llmc_error *error) {
    const llmc_linear_logits &in = head.in;
    const llmc_head_plan &plan = head.plan;
    LiveBlocks live = live_blocks_of(plan);
    // Zeroed, a product has no tiles.
    Gemm<Major::K, Major::MN, COLUMNS, StoreDx> dx = {};
    Gemm<Major::MN, Major::MN, COLUMNS, StoreSums> dweight = {};

    auto read_panels = [&](auto &product) {
        if (plan.path != LLMC_PATH_EXPONENT) return LLMC_OK;
        return product.set_a_panels(&head.context, plan.tile, plan.chunk_rows, plan.tile_columns,
                                    error);
    };

    if (targets.dx) {
        LLMC_TRY(dx.set_inputs(&head.context, head.gradient(), head.weight(columns),
                               counted_rows(head, chunk), in.width, {columns.count}, error));
        LLMC_TRY(read_panels(dx));
        dx.in.live = live.dx;
        dx.in.live_words = live.dx_words;
        dx.out = {{},
                  {},
                  plan.dx ? nullptr : in.dx,
                  in.dx_dtype == LLMC_F32,
                  int(in.width),
                  in.dx_stride,
                  chunk,
                  plan.list,
                  plan.keeps_tile ? head.rows.exponents : nullptr,
                  static_cast<const bf16 *>(in.weight),
                  in.weight_stride,
                  int(plan.range.first)};
        if (plan.dx) {
            LLMC_TRY(set_sums(head, dx.out.sums, plan.dx, chunk.rows, plan.x_pitch,
                              targets.add_to_dx, error));
        }
    }
    if (targets.dweight) {
        LLMC_TRY(dweight.set_inputs(&head.context, head.gradient(), head.x(), {columns.count},
                                    in.width, counted_rows(head, chunk), error));
        LLMC_TRY(read_panels(dweight));
        dweight.in.live = live.dweight;
        dweight.in.live_words = live.dweight_words;
        LLMC_TRY(set_sums(head, dweight.out, targets.dweight, columns.count, targets.dweight_stride,
                          targets.add_to_dweight, error));
    }
    return launch_gemms(&head.context, error, "the head's gradients", nullptr, dx, dweight);
}

} // namespace

llmc_status head_gradients(const Head &head, Chunk chunk, Columns columns,
                           const GradientTargets &targets, llmc_error *error) {
    bool narrow = llmc_round_up(head.in.width, 224) < llmc_round_up(head.in.width, 256);
    return (narrow ? run<224> : run<256>)(head, chunk, columns, targets, error);
}

} // namespace llmc::sm90
