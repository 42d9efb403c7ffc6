// dout * weight, carried through the activation, with the bias's gradient summed on the way. The
// weight's gradient shares the launch where it can.
#include "llmc/cuda/activation.cuh"
#include "llmc/cuda/column_sums.cuh"
#include "llmc/cuda/sm90/linear_weight_gradient.cuh"

namespace llmc::sm90 {
namespace {

// A warp goes through its rows in strips of 8 rows by 64 columns. A strip's preactivations come by
// TMA into a slot of the store_buffer, where their gradients replace them and leave by TMA.
template <llmc_activation ACTIVATION>
struct ActivationGradient : Epilogue {
    static constexpr bool GATED = ACTIVATION != LLMC_ACTIVATION_GELU;
    static constexpr int PIECES = ACTIVATION_PIECES, STRIPS = 8, ROWS = 8, HALVES = GATED ? 2 : 1;
    static constexpr int HALF_BYTES = ROWS * BOX_ROW_BYTES,
                         SLOTS = StoreBuffer::BYTES / (HALVES * HALF_BYTES);
    struct Held : Rounded {
        Fragment x[HALVES]; // half a strip, on its way from the slot and back
    };
    CUtensorMap preactivation[HALVES], din[HALVES]; // if GATED, the gates' and the values'
    uint2 *recomputed;                              // optional
    int rows, width;

    __device__ static uint32_t slot_of(const StoreBuffer &store_buffer, int strip, int half) {
        return store_buffer.boxes + (strip % SLOTS * HALVES + half) * HALF_BYTES;
    }

    __device__ void request(const StoreBuffer &store_buffer, WarpTile tile, int strip) const {
        Barrier arrival = store_buffer.arrival(strip % SLOTS);
        arrival.arrive_expecting(HALVES * HALF_BYTES);
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            tma_load(slot_of(store_buffer, strip, half), preactivation[half],
                     tile.column + strip / 2 * 64, tile.row + strip % 2 * ROWS, arrival);
        }
    }

    __device__ Nothing prepare(WarpTile tile, StoreBuffer &store_buffer) const {
        if (lane_index() == 0) {
            wait_for_stores<1>();
#pragma unroll
            for (int strip = 0; strip < SLOTS - 1; strip++) request(store_buffer, tile, strip);
        }
        __syncwarp();
        return {};
    }

    __device__ void finish(float (&d)[COLUMNS / 2], WarpTile, Nothing, Held &held,
                           StoreBuffer &) const {
        held.set(d);
    }

    // Replaces preactivations by their gradients, and `d` by the activation.
    __device__ static void carry(uint32_t &d, uint32_t &first, uint32_t &second) {
        float2 upstream = unpack_pair<bf16>(d), x = unpack_pair<bf16>(first);
        float2 value = GATED ? unpack_pair<bf16>(second) : float2{1, 1};
        Activated low = nonlinearity<ACTIVATION, bf16>(x.x),
                  high = nonlinearity<ACTIVATION, bf16>(x.y);
        first =
            pack_pair<bf16>(upstream.x * value.x * low.slope, upstream.y * value.y * high.slope);
        if (GATED) second = pack_pair<bf16>(upstream.x * low.value, upstream.y * high.value);
        d = pack_pair<bf16>(low.value * value.x, high.value * value.y);
    }

    // Neighbours swap a pair, so that four lanes fill a 32-byte sector.
    __device__ void store_recomputed(Held &held, WarpTile tile, int strip) const {
        bool odd = lane_index() % 2;
        int row = tile.own_row(strip % 2);
#pragma unroll
        for (int j = strip / 2 * 8; j < strip / 2 * 8 + 8; j += 2) {
            uint32_t left = held.pair(2 * j + strip % 2), right = held.pair(2 * j + 2 + strip % 2);
            uint32_t swapped = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
            int column = tile.own_column() + 8 * j + (odd ? 6 : 0);
            if (row < rows && column < width) {
                recomputed[(int64_t(row) * width + column) / 4] =
                    odd ? uint2{swapped, right} : uint2{left, swapped};
            }
        }
    }

    __device__ void open_strip(StoreBuffer &store_buffer, WarpTile tile, int strip) const {
        if (strip + SLOTS - 1 < STRIPS && lane_index() == 0) {
            wait_for_stores<0>();
            request(store_buffer, tile, strip + SLOTS - 1);
        }
        __syncwarp();
        store_buffer.arrival(strip % SLOTS).wait(strip / SLOTS % 2);
    }

    __device__ void close_strip(Held &held, StoreBuffer &store_buffer, WarpTile tile,
                                int strip) const {
        store_buffer.send([&](uint32_t) {
#pragma unroll
            for (int half = 0; half < HALVES; half++) {
                tma_store(din[half], tile.column + strip / 2 * 64, tile.row + strip % 2 * ROWS,
                          slot_of(store_buffer, strip, half));
            }
        });
        if (recomputed) store_recomputed(held, tile, strip);
    }

    template <int PIECE>
    __device__ void piece(Held &held, WarpTile tile, StoreBuffer &store_buffer) const {
        for_share<8 * STRIPS, PIECE, PIECES>([&](auto item) {
            int strip = item() / 8, i = item() % 8;
            uint32_t offset = swizzled(lane_index() % 8, i / 4 * 4 + lane_index() / 8);
            if (i == 0) open_strip(store_buffer, tile, strip);
#pragma unroll
            for (int half = 0; i % 4 == 0 && half < HALVES; half++)
                held.x[half] = load_matrices(slot_of(store_buffer, strip, half) + offset);
            carry(held.pair(strip / 2 * 16 + 2 * i + strip % 2), held.x[0].at[i % 4],
                  held.x[HALVES - 1].at[i % 4]);
#pragma unroll
            for (int half = 0; i % 4 == 3 && half < HALVES; half++)
                store_matrices(slot_of(store_buffer, strip, half) + offset, held.x[half]);
            if (i == 7) close_strip(held, store_buffer, tile, strip);
        });
    }
};

template <typename Out>
llmc_status run(const llmc_context *context, const llmc_linear_backward *op, const Out &out,
                llmc_error *error) {
    Gemm<Major::K, Major::MN, COLUMNS, Out> din = {{}, out};
    LLMC_TRY(din.set_inputs(context, {op->dout, op->outputs}, {op->weight, op->inputs},
                            {int(op->rows)}, op->inputs, {int(op->outputs)}, error));
    if (int64_t R = llmc_lora_width(&op->lora))
        LLMC_TRY(din.set_tail(context, {op->lora.dhidden, R}, {op->lora.a, op->inputs}, R, error));

    // The workspace has the bias's partial sums, and then the weight's.
    int64_t parts = llmc_round_up(op->rows, TILE_ROWS) / 64;
    bool sums_fit = size_t(parts * op->outputs) * sizeof(float) <= context->workspace_bytes;
    llmc_carver carver = {static_cast<char *>(context->workspace), 0};
    if (op->dbias && sums_fit)
        din.in.a_sums =
            static_cast<float *>(llmc_carve(&carver, parts * op->outputs, sizeof(float)));
    WeightGradient dweight;
    if (makes_weight_gradient(op)) LLMC_TRY(dweight.set(context, op, carver, error));

    // The weight's few long tiles go first, and the input's fill the time beside them; but a
    // recomputed input must be written before it is read. A zeroed product has no tiles.
    auto launch_both = [&](const auto &first, const auto &second) {
        return launch_gemms(context, error, "linear backward", nullptr, first, second);
    };
    if (op->recompute_in) {
        LLMC_TRY(launch_both(WeightGradient::Product{}, din));
        if (makes_weight_gradient(op)) LLMC_TRY(launch_both(dweight.product, decltype(din){}));
    } else {
        LLMC_TRY(launch_both(dweight.product, din));
    }
    LLMC_TRY(dweight.add_parts(context, op, error));

    if (!op->dbias) return LLMC_OK;
    ColumnSums sums = {LLMC_BF16,   op->dout,  op->rows,      op->outputs,
                       op->outputs, op->dbias, op->accumulate};
    if (!sums_fit) return column_sums(context, sums, error);
    sums.dtype = LLMC_F32, sums.values = din.in.a_sums, sums.rows = parts;
    return short_column_sums(context, sums, error);
}

llmc_status plain(const llmc_context *context, const llmc_linear_backward *op, llmc_error *error) {
    StoreRounded out;
    LLMC_TRY(out.set(context, op->din, op->rows, op->inputs, nullptr, error));
    return run(context, op, out, error);
}

template <llmc_activation ACTIVATION>
llmc_status with_activation(const llmc_context *context, const llmc_linear_backward *op,
                            llmc_error *error) {
    ActivationGradient<ACTIVATION> out;
    for (int half = 0; half < out.HALVES; half++) {
        auto map = [&](CUtensorMap *made, const void *data) {
            return make_tensor_map(context, made, LLMC_BF16,
                                   static_cast<const bf16 *>(data) + half * op->inputs, op->inputs,
                                   {{op->rows, out.HALVES * op->inputs, out.ROWS}}, error);
        };
        LLMC_TRY(map(&out.preactivation[half], op->preactivation));
        LLMC_TRY(map(&out.din[half], op->din));
    }
    out.recomputed = op->recompute_in ? static_cast<uint2 *>(op->in) : nullptr;
    out.rows = int(op->rows), out.width = int(op->inputs);
    return run(context, op, out, error);
}

} // namespace

bool makes_weight_gradient(const llmc_linear_backward *op) {
    return op->dweight && is_aligned(op->dweight, 16) && WeightGradient::pays(op);
}

bool input_gradient_serves(const llmc_context *context, const llmc_linear_backward *op) {
    double tolerated = op->dbias ? TOLERATED_WASTE_WITH_SUMS : TOLERATED_WASTE;
    return suits_tma(op->dtype, op->inputs | op->outputs, op->dout, op->in, op->weight,
                     op->preactivation, op->din) &&
           suits_tma(op->lora) && fills_tiles(op->rows, op->outputs) &&
           (op->activation != LLMC_ACTIVATION_NONE || op->lora.parts || makes_weight_gradient(op) ||
            wasted_share(context, op->rows, op->inputs) < tolerated);
}

llmc_status input_gradient(const llmc_context *context, const llmc_linear_backward *op,
                           llmc_error *error) {
    switch (op->activation) {
    case LLMC_ACTIVATION_GELU: return with_activation<LLMC_ACTIVATION_GELU>(context, op, error);
    case LLMC_ACTIVATION_SWIGLU: return with_activation<LLMC_ACTIVATION_SWIGLU>(context, op, error);
    case LLMC_ACTIVATION_GEGLU: return with_activation<LLMC_ACTIVATION_GEGLU>(context, op, error);
    default: return plain(context, op, error);
    }
}

} // namespace llmc::sm90
