// in * weight^T + bias, and the activation.
#include "llmc/cuda/activation.cuh"
#include "llmc/cuda/lora.cuh"
#include "llmc/cuda/sm90/linear_product.cuh"

namespace llmc::sm90 {
namespace {

// Each box is stored, replaced by its activation a pair at a time, and stored again.
struct Gelu : StoreRounded {
    static constexpr int PIECES = ACTIVATION_PIECES;
    static constexpr bool HALVES_EDGE = false;
    CUtensorMap activated;

    template <int PIECE>
    __device__ void piece(Held &held, WarpTile tile, StoreBuffer &store_buffer) const {
        for_share<64, PIECE>([&](auto i) {
            int box = i() / 16, column = tile.column + 64 * box;
            if (i() % 16 == 0) store_buffer.store(map, column, tile.row, held.box(box));
            float2 x = unpack_pair<bf16>(held.pair(i()));
            held.pair(i()) = pack_pair<bf16>(gelu<bf16>(x.x).value, gelu<bf16>(x.y).value);
            if (i() % 16 == 15) store_buffer.store(activated, column, tile.row, held.box(box));
        });
    }
};

// Likewise. A tile holds 128 gates, then their 128 values.
template <llmc_activation ACTIVATION>
struct Glu : Epilogue {
    static constexpr int PIECES = ACTIVATION_PIECES;
    using Held = Rounded;
    CUtensorMap gates, values, activated;

    __device__ void finish(float (&d)[COLUMNS / 2], WarpTile, Nothing, Held &held,
                           StoreBuffer &) const {
        held.set(d);
    }

    template <int PIECE>
    __device__ void piece(Held &held, WarpTile tile, StoreBuffer &store_buffer) const {
        for_share<32, PIECE>([&](auto i) {
            int box = i() / 16, column = tile.column / 2 + 64 * box;
            if (i() % 16 == 0) store_buffer.store(gates, column, tile.row, held.box(box));
            if (i() % 16 == 8) store_buffer.store(values, column, tile.row, held.box(2 + box));
            float2 gate = unpack_pair<bf16>(held.pair(i())),
                   value = unpack_pair<bf16>(held.pair(32 + i()));
            held.pair(i()) =
                pack_pair<bf16>(nonlinearity<ACTIVATION, bf16>(gate.x).value * value.x,
                                nonlinearity<ACTIVATION, bf16>(gate.y).value * value.y);
            if (i() % 16 == 15) store_buffer.store(activated, column, tile.row, held.box(box));
        });
    }
};

template <typename Out>
llmc_status run(const llmc_context *context, const llmc_linear_forward *op, const Out &out,
                llmc_error *error) {
    Gemm<Major::K, Major::K, COLUMNS, Out> product = {{}, out};
    LLMC_TRY(product.set_inputs(context, {op->in, op->inputs}, {op->weight, op->inputs},
                                {int(op->rows)}, op->outputs, {int(op->inputs)}, error));
    if (llmc_is_gated(op->activation)) product.in.second_half = int(op->outputs / 2);
    if (int64_t R = llmc_lora_width(&op->lora)) {
        const void *b = op->lora.part[0].b;
        if (op->lora.part[0].outputs < op->outputs) {
            b = context->workspace;
            LLMC_TRY(lora::spread_b(context, op, context->workspace, error));
        }
        LLMC_TRY(product.set_tail(context, {op->lora.hidden, R}, {b, R}, R, error));
    }
    return launch_gemms(context, error, "linear", nullptr, product);
}

llmc_status plain(const llmc_context *context, const llmc_linear_forward *op, llmc_error *error) {
    StoreRounded out;
    LLMC_TRY(out.set(context, op->out, op->rows, op->outputs, op->bias, error));
    return run(context, op, out, error);
}

llmc_status with_gelu(const llmc_context *context, const llmc_linear_forward *op,
                      llmc_error *error) {
    Gelu out;
    LLMC_TRY(out.set(context, op->out, op->rows, op->outputs, op->bias, error));
    LLMC_TRY(make_store_map(context, &out.activated, LLMC_BF16, op->activated, op->rows,
                            op->outputs, op->outputs, error));
    return run(context, op, out, error);
}

template <llmc_activation ACTIVATION>
llmc_status with_glu(const llmc_context *context, const llmc_linear_forward *op,
                     llmc_error *error) {
    Glu<ACTIVATION> out;
    int64_t width = op->outputs / 2;
    auto map = [&](CUtensorMap *made, void *data, int64_t stride) {
        return make_store_map(context, made, LLMC_BF16, data, op->rows, width, stride, error);
    };
    LLMC_TRY(map(&out.gates, op->out, op->outputs));
    LLMC_TRY(map(&out.values, static_cast<bf16 *>(op->out) + width, op->outputs));
    LLMC_TRY(map(&out.activated, op->activated, width));
    return run(context, op, out, error);
}

} // namespace

bool linear_serves(const llmc_context *context, const llmc_linear_forward *op) {
    bool gated = llmc_is_gated(op->activation);
    size_t spread_bytes = size_t(op->outputs * llmc_lora_width(&op->lora)) * sizeof(bf16);
    if (!suits_tma(op->lora) || spread_bytes > context->workspace_bytes) return false;
    return suits_tma(op->dtype, op->inputs | op->outputs >> gated, op->in, op->weight, op->bias,
                     op->out, op->activated) &&
           fills_tiles(op->rows, op->inputs) && !op->out_is_f32 && !(gated && op->bias) &&
           (op->activation != LLMC_ACTIVATION_NONE || op->lora.parts ||
            wasted_share(context, op->rows, op->outputs) < TOLERATED_WASTE);
}

llmc_status linear_forward(const llmc_context *context, const llmc_linear_forward *op,
                           llmc_error *error) {
    switch (op->activation) {
    case LLMC_ACTIVATION_GELU: return with_gelu(context, op, error);
    case LLMC_ACTIVATION_SWIGLU: return with_glu<LLMC_ACTIVATION_SWIGLU>(context, op, error);
    case LLMC_ACTIVATION_GEGLU: return with_glu<LLMC_ACTIVATION_GEGLU>(context, op, error);
    default: return plain(context, op, error);
    }
}

} // namespace llmc::sm90
