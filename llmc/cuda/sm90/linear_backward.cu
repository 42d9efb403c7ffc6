// dout * weight, carried through the activation. The preactivation comes in as the side matrix.
#include "llmc/cuda/activation.cuh"
#include "llmc/cuda/sm90/gemm.cuh"
#include "llmc/cuda/sm90/linear.cuh"

namespace llmc::sm90 {
namespace {

constexpr int COLUMNS = 256;
using Box = Fragment[4];

template <bool GATED>
struct ActivationGradient {
    CUtensorMap din[2]; // with SwiGLU, the gates' and the values'
    CUtensorMap in;
    bool recompute_in;

    __device__ int prepare(WarpTile) const { return 0; }

    // Each replaces the preactivations by their gradients.
    __device__ static void through_gelu(const float *d, Box &x, Box &activated) {
#pragma unroll
        for (int i = 0; i < 16; i++) {
            uint32_t &pair = x[i / 4].at[i % 4];
            Activated low = gelu<bf16>(unpack_pair<bf16>(pair).x),
                      high = gelu<bf16>(unpack_pair<bf16>(pair).y);
            activated[i / 4].at[i % 4] = pack_pair<bf16>(low.value, high.value);
            pair = pack_pair<bf16>(d[2 * i] * low.slope, d[2 * i + 1] * high.slope);
        }
    }

    __device__ static void through_swiglu(const float *d, Box &gates, Box &values, Box &activated) {
#pragma unroll
        for (int i = 0; i < 16; i++) {
            uint32_t &gate = gates[i / 4].at[i % 4], &value = values[i / 4].at[i % 4];
            float2 v = unpack_pair<bf16>(value);
            Activated low = silu<bf16>(unpack_pair<bf16>(gate).x),
                      high = silu<bf16>(unpack_pair<bf16>(gate).y);
            activated[i / 4].at[i % 4] = pack_pair<bf16>(low.value * v.x, high.value * v.y);
            gate = pack_pair<bf16>(d[2 * i] * v.x * low.slope, d[2 * i + 1] * v.y * high.slope);
            value = pack_pair<bf16>(d[2 * i] * low.value, d[2 * i + 1] * high.value);
        }
    }

    __device__ void finish(float (&d)[COLUMNS / 2], WarpTile tile, int,
                           gemm::Consumer &consumer) const {
        Box side[2], activated;
#pragma unroll
        for (int box = 0; box < COLUMNS / 64; box++) {
            int column = tile.column + 64 * box;
            if (GATED || box % 2 == 0) consumer.take_side(side);
            if (GATED) {
                through_swiglu(d + 32 * box, side[0], side[1], activated);
                consumer.outbox.store(din[1], column, tile.row, side[1]);
            } else {
                through_gelu(d + 32 * box, side[box % 2], activated);
            }
            consumer.outbox.store(din[0], column, tile.row, side[GATED ? 0 : box % 2]);
            if (recompute_in) consumer.outbox.store(in, column, tile.row, activated);
        }
    }
};

template <bool GATED>
llmc_status run(const llmc_context *context, const llmc_linear_backward *op, llmc_error *error) {
    Gemm<Major::K, Major::MN, COLUMNS, ActivationGradient<GATED>, GATED ? 4 : 2> product = {};
    int64_t width = op->inputs, stride = GATED ? 2 * width : width;
    LLMC_TRY(product.set_inputs(context, {op->dout, op->outputs}, {op->weight, width},
                                {int(op->rows)}, width, {int(op->outputs)}, error));
    product.in.side_gap = GATED ? int(width) : 64;
    LLMC_TRY(make_tensor_map(context, &product.in.side, LLMC_BF16, op->preactivation, stride,
                             {{op->rows, stride, 64}}, error));
    for (int half = 0; half <= GATED; half++) {
        LLMC_TRY(make_outbox_map(context, &product.out.din[half], LLMC_BF16,
                                 static_cast<bf16 *>(op->din) + half * width, op->rows, width,
                                 stride, error));
    }
    product.out.recompute_in = op->recompute_in;
    LLMC_TRY(make_outbox_map(context, &product.out.in, LLMC_BF16, op->in, op->rows, width, width,
                             error));
    return launch_gemms(context, error, "linear backward with an activation", nullptr, product);
}

} // namespace

bool input_gradient_serves(const llmc_context *context, const llmc_linear_backward *op) {
    if (getenv("X_OWN") && !atoi(getenv("X_OWN"))) return false;
    return op->activation != LLMC_ACTIVATION_NONE && op->rows >= TILE_ROWS &&
           suits_tma(context, op->dtype, op->inputs | op->outputs, op->dout, op->in, op->weight,
                     op->preactivation, op->din);
}

llmc_status input_gradient(const llmc_context *context, const llmc_linear_backward *op,
                           llmc_error *error) {
    return (op->activation == LLMC_ACTIVATION_SWIGLU ? run<true> : run<false>)(context, op, error);
}

} // namespace llmc::sm90
