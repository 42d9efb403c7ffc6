#include "llmc/cuda/activation.cuh"
#include "llmc/cuda/sm90/gemm.cuh"
#include "llmc/cuda/sm90/linear.cuh"

namespace llmc::sm90 {
namespace {

constexpr int COLUMNS = 256;
using Box = Fragment[4];

// A tile's bias, spread over a warp: lane l holds columns 64 * box + 2 * l and the next.
struct Bias {
    uint32_t pairs[COLUMNS / 64];

    // A box of the accumulators, with the bias added, rounded.
    __device__ void add(Box &out, const float *d, int box) const {
#pragma unroll
        for (int j = 0; j < 8; j++) {
            float2 bias =
                unpack_pair<bf16>(__shfl_sync(ALL_LANES, pairs[box], 4 * j + lane_index() % 4));
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float *pair = d + 32 * box + 4 * j + 2 * half;
                out[j / 2].at[j % 2 * 2 + half] =
                    pack_pair<bf16>(pair[0] + bias.x, pair[1] + bias.y);
            }
        }
    }
};

template <bool ACTIVATED>
struct Gelu {
    CUtensorMap out, activated;
    const uint32_t *bias; // optional
    int columns;

    __device__ Bias prepare(WarpTile tile) const {
        Bias own;
#pragma unroll
        for (int box = 0; box < COLUMNS / 64; box++) {
            int column = tile.column + 64 * box + 2 * lane_index();
            own.pairs[box] = bias && column < columns ? bias[column / 2] : 0;
        }
        return own;
    }

    __device__ void finish(float (&d)[COLUMNS / 2], WarpTile tile, const Bias &own,
                           gemm::Consumer &consumer) const {
#pragma unroll
        for (int box = 0; box < COLUMNS / 64; box++) {
            Box values;
            own.add(values, d, box);
            consumer.outbox.store(out, tile.column + 64 * box, tile.row, values);
            if (ACTIVATED) {
#pragma unroll
                for (int i = 0; i < 16; i++) {
                    float2 x = unpack_pair<bf16>(values[i / 4].at[i % 4]);
                    values[i / 4].at[i % 4] =
                        pack_pair<bf16>(gelu<bf16>(x.x).value, gelu<bf16>(x.y).value);
                }
                consumer.outbox.store(activated, tile.column + 64 * box, tile.row, values);
            }
        }
    }
};

// A tile holds 128 gates, then their 128 values.
struct SwiGlu {
    CUtensorMap gates, values, activated;

    __device__ int prepare(WarpTile) const { return 0; }

    __device__ void finish(float (&d)[COLUMNS / 2], WarpTile tile, int,
                           gemm::Consumer &consumer) const {
#pragma unroll
        for (int box = 0; box < COLUMNS / 128; box++) {
            int column = tile.column / 2 + 64 * box;
            Box gate, value, product;
#pragma unroll
            for (int step = 0; step < 4; step++) {
                gate[step] = fragment_of<bf16>(d + 32 * box + 8 * step);
                value[step] = fragment_of<bf16>(d + COLUMNS / 4 + 32 * box + 8 * step);
            }
            consumer.outbox.store(gates, column, tile.row, gate);
            consumer.outbox.store(values, column, tile.row, value);
#pragma unroll
            for (int i = 0; i < 16; i++) {
                float2 g = unpack_pair<bf16>(gate[i / 4].at[i % 4]),
                       v = unpack_pair<bf16>(value[i / 4].at[i % 4]);
                product[i / 4].at[i % 4] =
                    pack_pair<bf16>(silu<bf16>(g.x).value * v.x, silu<bf16>(g.y).value * v.y);
            }
            consumer.outbox.store(activated, column, tile.row, product);
        }
    }
};

template <typename Epilogue>
using Product = Gemm<Major::K, Major::K, COLUMNS, Epilogue>;

template <typename Epilogue>
llmc_status set_inputs(Product<Epilogue> &product, const llmc_context *context,
                       const llmc_linear_forward *op, llmc_error *error) {
    return product.set_inputs(context, {op->in, op->inputs}, {op->weight, op->inputs},
                              {int(op->rows)}, op->outputs, {int(op->inputs)}, error);
}

template <bool ACTIVATED>
llmc_status with_gelu(const llmc_context *context, const llmc_linear_forward *op,
                      llmc_error *error) {
    Product<Gelu<ACTIVATED>> product;
    LLMC_TRY(set_inputs(product, context, op, error));
    auto map = [&](CUtensorMap *made, void *data) {
        return make_outbox_map(context, made, LLMC_BF16, data, op->rows, op->outputs, op->outputs,
                               error);
    };
    LLMC_TRY(map(&product.out.out, op->out));
    if (ACTIVATED) LLMC_TRY(map(&product.out.activated, op->activated));
    product.out.bias = static_cast<const uint32_t *>(op->bias);
    product.out.columns = int(op->outputs);
    return launch_gemms(context, error, "linear with GELU", nullptr, product);
}

llmc_status with_swiglu(const llmc_context *context, const llmc_linear_forward *op,
                        llmc_error *error) {
    Product<SwiGlu> product;
    int64_t width = op->outputs / 2;
    LLMC_TRY(set_inputs(product, context, op, error));
    product.in.second_half = int(width);
    auto map = [&](CUtensorMap *made, void *data, int64_t stride) {
        return make_outbox_map(context, made, LLMC_BF16, data, op->rows, width, stride, error);
    };
    LLMC_TRY(map(&product.out.gates, op->out, op->outputs));
    LLMC_TRY(map(&product.out.values, static_cast<bf16 *>(op->out) + width, op->outputs));
    LLMC_TRY(map(&product.out.activated, op->activated, width));
    return launch_gemms(context, error, "linear with SwiGLU", nullptr, product);
}

} // namespace

bool linear_serves(const llmc_context *context, const llmc_linear_forward *op) {
    bool gated = op->activation == LLMC_ACTIVATION_SWIGLU;
    int own = getenv("X_OWN") ? atoi(getenv("X_OWN")) : 1;
    if (!own || op->out_is_f32 || (own == 1 && op->activation == LLMC_ACTIVATION_NONE))
        return false;
    return op->rows >= TILE_ROWS && !(gated && op->bias) &&
           suits_tma(context, op->dtype, op->inputs | op->outputs >> gated, op->in, op->weight,
                     op->bias, op->out, op->activated);
}

llmc_status linear_forward(const llmc_context *context, const llmc_linear_forward *op,
                           llmc_error *error) {
    if (op->activation == LLMC_ACTIVATION_NONE) return with_gelu<false>(context, op, error);
    return (op->activation == LLMC_ACTIVATION_GELU ? with_gelu<true> : with_swiglu)(context, op,
                                                                                    error);
}

} // namespace llmc::sm90
