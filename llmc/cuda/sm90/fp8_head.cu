// The three matmuls of fp8/head.cu. The first is head_exponent.cu's, in bf16, but it stores E5M2.
#include "llmc/cuda/loss/exponent.cuh"
#include "llmc/cuda/sm90/fp8_sums.cuh"
#include "llmc/cuda/sm90/head.cuh"

namespace llmc::sm90 {
namespace {

static_assert(FP8_RUN == fp8_gemm::DEPTH && LLMC_HEAD_BLOCK == 2 * FP8_RUN);

template <bool SOFTCAP>
struct Kind {
    static constexpr bool GRADIENT = false, ENTROPY = false, CAPPED = SOFTCAP;
    static constexpr int RUN = 2;
};

// A tile is two runs of classes. The second waits in registers for the next tile's first steps.
template <bool SOFTCAP>
struct ByteEpilogue : Epilogue {
    static constexpr int PIECES = 5, PIECE_COLUMNS = FP8_RUN / (PIECES - 1);
    static constexpr bool STAGGERED = true;
    CUtensorMap map;
    Exponents<Kind<SOFTCAP>> exponents;

    struct Held {
        float terms[FP8_RUN / 2];
        LaneRows rows;
    };

    __device__ LoadedRows prepare(WarpTile tile, StoreBuffer &) const {
        return exponents.load_rows({tile.row, tile.column});
    }

    // Columns [FIRST, FIRST + WIDTH) of the tile, in place.
    template <int FIRST, int WIDTH>
    __device__ void exponentiate(float *x, LaneRows &rows, WarpTile tile) const {
        exponents.template exponentiate<FIRST, WIDTH>(x, rows, {tile.row, tile.column},
                                                      [&](int step, const float *terms) {
#pragma unroll
                                                          for (int i = 0; i < 8; i++)
                                                              x[8 * step + i] = terms[i];
                                                      });
    }

    __device__ void store_run(const float *terms, LaneRows &rows, WarpTile tile, int run,
                              StoreBuffer &store_buffer) const {
        int first = (tile.column / FP8_RUN + run) * exponents.chunk_rows;
        float scale[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float sum = warp_sum<4>(rows.sum[half]);
            if (lane_index() % 4 == 0) exponents.block_sums[first + tile.own_row(half)] = sum;
            scale[half] = __int_as_float((127 + run_shift(sum)) << 23);
            rows.sum[half] = 0;
        }
        fp8_gemm::fill_with_bytes(store_buffer.open(), [&](int i) {
            return fp8::cast_pair(terms[2 * i] * scale[i % 2], terms[2 * i + 1] * scale[i % 2],
                                  true);
        });
        store_buffer.send(
            [&](uint32_t from) { tma_store_evict_first(map, 0, first + tile.row, from); });
    }

    __device__ void finish(float (&d)[FP8_RUN], WarpTile tile, const LoadedRows &own, Held &held,
                           StoreBuffer &store_buffer) const {
        held.rows = exponents.start_rows(own, {tile.row, tile.column});
        auto scaled = [&](int i) { return exponents.scaled(d[i], held.rows.shift[i / 2 % 2]); };
        float terms[FP8_RUN / 2];
#pragma unroll
        for (int i = 0; i < FP8_RUN / 2; i++) terms[i] = scaled(i);
        exponentiate<0, 64>(terms, held.rows, tile);
        exponentiate<64, 64>(terms + 32, held.rows, tile);
        store_run(terms, held.rows, tile, 0, store_buffer);
#pragma unroll
        for (int i = 0; i < FP8_RUN / 2; i++) held.terms[i] = scaled(FP8_RUN / 2 + i);
    }

    template <int PIECE>
    __device__ void piece(Held &held, WarpTile tile, StoreBuffer &store_buffer) const {
        if constexpr (PIECE < PIECES - 1) {
            exponentiate<FP8_RUN + PIECE * PIECE_COLUMNS, PIECE_COLUMNS>(
                held.terms + PIECE * PIECE_COLUMNS / 2, held.rows, tile);
        } else {
            store_run(held.terms, held.rows, tile, 1, store_buffer);
        }
    }
};

llmc_status map_tile(const Head &head, CUtensorMap *map, int box_rows, llmc_error *error) {
    int64_t rows = head.sweep.tile_columns / FP8_RUN * head.sweep.chunk_rows;
    return fp8_gemm::map_bytes(&head.context, map, {head.sweep.tile, FP8_RUN, nullptr}, rows,
                               FP8_RUN, box_rows, error);
}

// Rows that are not counted are written too, as zeros, since the next products read them.
template <bool SOFTCAP>
llmc_status take_exponents(const Head &head, Chunk chunk, llmc_error *error) {
    Columns all = {0, head.rows.columns};
    Gemm<Major::K, Major::K, LLMC_HEAD_BLOCK, ByteEpilogue<SOFTCAP>> product = {};
    LLMC_TRY(product.set_inputs(&head.context, head.x(), head.weight(all), {chunk.rows}, all.count,
                                {int(head.in.width)}, error));
    product.out.exponents = {exponent_arguments(head, chunk, all)};
    // The tile streams out through L2, which leaves room there for half the usual band of x.
    if (product.in.band >= 16) product.in.band /= 2;
    LLMC_TRY(map_tile(head, &product.out.map, StoreBuffer::ROWS, error));
    const char *name = "the head's exponents";
    LLMC_TRY(launch_gemms(&head.context, error, name, nullptr, product));
    product.out.exponents.second_try = true;
    return launch_gemms(&head.context, error, name, &head.plan.list.totals->overflowed, product);
}

} // namespace

llmc_status fp8_head_exponents(const Head &head, Chunk chunk, llmc_error *error) {
    return head.rows.loss.softcap > 0 ? take_exponents<true>(head, chunk, error)
                                      : take_exponents<false>(head, chunk, error);
}

llmc_status fp8_head_gradients(const Head &head, Chunk chunk, const Fp8HeadSpace &space,
                               llmc_error *error) {
    using namespace fp8_gemm;
    const llmc_context *context = &head.context;
    int64_t classes = head.rows.columns, width = head.in.width;
    Inputs in = {};
    in.panel_rows = int(head.sweep.chunk_rows);
    in.factors = space.factors;
    LLMC_TRY(map_tile(head, &in.a, BLOCK_ROWS, error));

    Fp8Product dx = {chunk.rows, width, classes, {}, space.weight, true};
    LLMC_TRY((sum<Gradient::A, ScalingPositive>(
        context, dx, in, {head.sweep.dx_sums, head.plan.x_pitch, false}, error)));
    WeightTarget target = weight_target(head, chunk, {0, int(classes)});
    Fp8Product dweight = {classes, width, chunk.rows, {}, space.x, true};
    LLMC_TRY((sum<Gradient::A, Transposing<true>>(
        context, dweight, in, {static_cast<float *>(target.data), target.stride, target.add},
        error)));
    return target.smoothing ? add_smoothing(head, target, {0, int(classes)}, error) : LLMC_OK;
}

} // namespace llmc::sm90
