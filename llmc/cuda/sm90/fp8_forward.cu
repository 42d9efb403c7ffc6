// An FP8 product with a bias, stored in bf16; and its activation, stored in FP8.
#include "llmc/cuda/sm90/fp8_rounded.cuh"

namespace llmc::sm90 {
namespace fp8_gemm {
namespace {

struct Store {
    static constexpr int PIECES = 4;
    static constexpr bool HALVES_EDGE = true;
    struct State : Held {
        uint32_t unscale; // twice, in bf16
        Fragment bias;    // spread over the warp: lane l has columns 64 * box + 2 * l and the next
        float scale, amax;
    };
    CUtensorMap map;
    const uint32_t *bias; // optional
    int columns;

    llmc_status set(const llmc_context *context, const Fp8Product &product, void *out,
                    const void *added, llmc_error *error) {
        bias = static_cast<const uint32_t *>(added);
        columns = int(product.n);
        return make_store_map(context, &map, LLMC_BF16, out, product.m, columns, columns, error);
    }

    __device__ bool is_needed() const { return true; }

    __device__ State start(float unscale, StoreBuffer store_buffer, WarpTile) const {
        return {{{}, store_buffer}, pack_pair<bf16>(unscale, unscale), {}, 0, 0};
    }

    __device__ void take(State &state, WarpTile tile) const {
#pragma unroll
        for (int box = 0; box < 4; box++) {
            int column = tile.column + 64 * box + 2 * lane_index();
            state.bias.at[box] = bias && column < columns ? bias[column / 2] : 0;
        }
    }

    // Unscales 64 columns and adds their bias, in place, and stores them.
    template <bool HAS_BIAS = true>
    __device__ void store_box(State &state, int box, const CUtensorMap &to, int column,
                              int row) const {
#pragma unroll
        for (int j = 0; j < 8; j++) {
            uint32_t added =
                HAS_BIAS ? __shfl_sync(ALL_LANES, state.bias.at[box], 4 * j + lane_index() % 4) : 0;
#pragma unroll
            for (int half = 0; half < 2; half++) {
                asm("fma.rn.bf16x2 %0, %0, %1, %2;"
                    : "+r"(state.at[4 * box + j / 2].at[j % 2 * 2 + half])
                    : "r"(state.unscale), "r"(added));
            }
        }
        state.store_buffer.store(to, column, row, state.at + 4 * box);
    }

    template <int BOX>
    __device__ void piece(State &state, WarpTile tile, WarpTile) const {
        int column = tile.column + 64 * BOX;
        if (column >= columns) return;
        if (bias) {
            store_box<true>(state, BOX, map, column, tile.row);
        } else {
            store_box<false>(state, BOX, map, column, tile.row);
        }
    }

    __device__ void end(State &) const {}
};

// Each box is stored, then replaced by its activation in FP8. With a gate, a tile holds 128 gates
// and then their 128 values, and `map` is of the gates.
template <llmc_activation ACTIVATION>
struct Activate : Store {
    static constexpr bool GATED = ACTIVATION != LLMC_ACTIVATION_GELU, HALVES_EDGE = false;
    static constexpr int PIECES = 6, HALVES = GATED ? 2 : 1;
    CUtensorMap values, activated;
    SampledNotes notes;

    __device__ State start(float unscale, StoreBuffer store_buffer, WarpTile first) const {
        State state = Store::start(unscale, store_buffer, first);
        state.scale = notes.guess_scale();
        return state;
    }

    __device__ void take(State &state, WarpTile tile) const {
        if (!GATED) Store::take(state, tile);
    }

    // The cast kernel, which repeats this for a second try or a recomputation, gives the same bits.
    __device__ static void activate(State &state, uint32_t &pair, uint32_t value_pair) {
        float2 x = unpack_pair<bf16>(pair), value = unpack_pair<bf16>(value_pair);
        float low = nonlinearity<ACTIVATION, bf16>(x.x).value;
        float high = nonlinearity<ACTIVATION, bf16>(x.y).value;
        if (GATED) low *= value.x, high *= value.y;
        state.amax = fmaxf(state.amax, fmaxf(fabsf(low), fabsf(high)));
        pair = fp8::cast_pair(low * state.scale, high * state.scale, false);
    }

    template <int PIECE>
    __device__ void piece(State &state, WarpTile tile, WarpTile) const {
        for_share<4 * FRAGMENTS / HALVES, PIECE, PIECES>([&](auto i) {
            int fragment = i() / 4, box = i() / 16, column = tile.column / HALVES + 64 * box;
            if (i() % 16 == 0) store_box<!GATED>(state, box, map, column, tile.row);
            if (i() % 16 == 0 && GATED) store_box<false>(state, 2 + box, values, column, tile.row);
            activate(state, state.at[fragment].at[i() % 4],
                     state.at[fragment + (GATED ? FRAGMENTS / 2 : 0)].at[i() % 4]);
            if (i() % 32 < 31) return;
            const Fragment *bytes = state.at + i() / 32 * 8;
            fill_with_bytes(state.store_buffer.open(),
                            [&](int j) { return bytes[j / 4].at[j % 4]; });
            state.store_buffer.send(
                [&](uint32_t from) { tma_store(activated, (column - 64) / 2, tile.row, from); });
        });
    }

    __device__ void end(State &state) const { notes.note_amax(state.amax); }
};

template <llmc_activation ACTIVATION>
struct ActivationSample {
    Fp8Product product;
    const bf16 *bias;

    __device__ float magnitude(int row, int column) const {
        float x = element_of<false>(product, row, column) + (bias ? float(bias[column]) : 0);
        float value = ACTIVATION == LLMC_ACTIVATION_GELU
                          ? 1
                          : element_of<false>(product, row, column + int(product.n / 2));
        return fabsf(nonlinearity<ACTIVATION, bf16>(x).value * value);
    }
};

template <Gradient GRADIENT>
llmc_status run_store(const llmc_context *context, const Fp8Product &product, void *out,
                      const void *bias, llmc_error *error) {
    Rounding<GRADIENT, Store> kernel = {};
    LLMC_TRY(kernel.set(context, product, error));
    LLMC_TRY(kernel.out.set(context, product, out, bias, error));
    return launch_product(context, "an FP8 product", kernel, error);
}

template <llmc_activation ACTIVATION>
llmc_status run_activation(const llmc_context *context, const Fp8Product &product,
                           const llmc_fp8_linear *op, fp8::Notes notes, llmc_error *error) {
    Rounding<Gradient::NEITHER, Activate<ACTIVATION>> kernel = {};
    auto &out = kernel.out;
    int64_t width = op->outputs / out.HALVES;
    LLMC_TRY(kernel.set(context, product, error));
    LLMC_TRY(out.set(context, product, op->out, op->bias, error));
    if (out.GATED) {
        kernel.in.second_half = int(width);
        auto map = [&](CUtensorMap *made, void *data) {
            return make_store_map(context, made, LLMC_BF16, data, op->rows, width, 2 * width,
                                  error);
        };
        LLMC_TRY(map(&out.map, op->out));
        LLMC_TRY(map(&out.values, static_cast<bf16 *>(op->out) + width));
    }
    LLMC_TRY(map_bytes(context, &out.activated, op->activated, op->rows, width, StoreBuffer::ROWS,
                       error));
    out.notes = {notes};
    ActivationSample<ACTIVATION> sample = {product, static_cast<const bf16 *>(op->bias)};
    LLMC_TRY(draw_sample(context, sample, width, notes, error));
    return launch_product(context, "an FP8 product and its activation", kernel, error);
}

} // namespace
} // namespace fp8_gemm

llmc_status fp8_output(const llmc_context *context, const Fp8Product &product, void *out,
                       const void *bias, llmc_error *error) {
    using namespace fp8_gemm;
    return product.a_is_gradient ? run_store<Gradient::A>(context, product, out, bias, error)
                                 : run_store<Gradient::NEITHER>(context, product, out, bias, error);
}

llmc_status fp8_activation(const llmc_context *context, const Fp8Product &product,
                           const llmc_fp8_linear *op, fp8::Notes notes, llmc_error *error) {
    return fp8::with_activation(op->after, [&](auto activation) {
        return fp8_gemm::run_activation<activation()>(context, product, op, notes, error);
    });
}

} // namespace llmc::sm90
