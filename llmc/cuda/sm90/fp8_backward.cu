// dout * weight in FP8, carried through the activation and stored in FP8, with its column sums.
#include "llmc/cuda/sm90/fp8_rounded.cuh"

namespace llmc::sm90 {
namespace fp8_gemm {
namespace {

// A warp's preactivations come by TMA in boxes of 64 columns, two at a time; with a gate, the
// gates' box and then the values'. Each box gives 64 columns of gradients, which are put in order
// in the same bytes before they are stored.
template <llmc_activation ACTIVATION>
struct ActivationGradient {
    static constexpr bool GATED = ACTIVATION != LLMC_ACTIVATION_GELU, HALVES_EDGE = false;
    static constexpr int HALVES = GATED ? 2 : 1, BOXES = 4 * HALVES, SLOTS = 2;
    static constexpr int PIECES = 6;
    struct State : Held {
        float unscale, scale, amax; // the last two are for values as the tensor cores made them
        float2 sums[3];             // see sum_columns
    };
    CUtensorMap preactivation[HALVES];
    llmc_fp8_matrix out;
    SampledNotes notes;
    bool second_try;
    float2 *sums; // optional, without a gate
    int rows, width;

    __device__ fp8::Verdict verdict() const { return {*notes.guess, *notes.amaxes, true}; }

    __device__ bool is_needed() const {
        if (!second_try) return true;
        if (blockIdx.x == 0 && threadIdx.x == 0) *out.unscale = verdict().unscale;
        return verdict().overflowed;
    }

    __device__ static uint32_t slot_of(const State &state, int box) {
        return state.store_buffer.boxes + box % SLOTS * StoreBuffer::BOX_BYTES;
    }

    // Boxes are counted on into the next tile.
    __device__ void request(const State &state, WarpTile tile, WarpTile next, int box) const {
        WarpTile own = box < BOXES ? tile : next;
        __syncwarp();
        if (lane_index() == 0 && own.row >= 0) {
            Barrier arrival = state.store_buffer.arrival(box % SLOTS);
            arrival.arrive_expecting(StoreBuffer::BOX_BYTES);
            tma_load(slot_of(state, box), preactivation[box % HALVES],
                     own.column + box % BOXES / HALVES * 64, own.row, arrival);
        }
        __syncwarp();
    }

    __device__ State start(float unscale, StoreBuffer store_buffer, WarpTile first) const {
        float scale = second_try ? verdict().scale : notes.guess_scale();
        State state = {{{}, store_buffer}, unscale, scale * unscale, 0, {}};
#pragma unroll
        for (int box = 0; box < SLOTS; box++) request(state, first, {-1, 0}, box);
        return state;
    }

    __device__ void take(State &, WarpTile) const {}

    // The gates give the values' gradients, and leave in `pair` what the values then multiply.
    __device__ static float2 carry(uint32_t &pair, uint32_t x_pair, bool are_values) {
        float2 d = unpack_pair<bf16>(pair), x = unpack_pair<bf16>(x_pair);
        if (are_values) return {d.x * x.x, d.y * x.y};
        Activated low = nonlinearity<ACTIVATION, bf16>(x.x),
                  high = nonlinearity<ACTIVATION, bf16>(x.y);
        if (!GATED) return {d.x * low.slope, d.y * high.slope};
        pair = pack_pair<bf16>(d.x * low.slope, d.y * high.slope);
        return {d.x * low.value, d.y * high.value};
    }

    // `own` is a lane's part of the sums of a box's j-th 8 columns. Groups are merged two at a
    // time, and each lane keeps one of the two, so in the end lane l has columns 2 * l and the
    // next.
    __device__ static void sum_columns(State &state, float2 own, int j) {
#pragma unroll
        for (int level = 0; level < 3; level++) {
            if ((j >> level & 1) == 0) {
                state.sums[level] = own;
                return;
            }
            int gap = 4 << level;
            bool upper = lane_index() & gap;
            float2 kept = upper ? own : state.sums[level], given = upper ? state.sums[level] : own;
            own = {kept.x + __shfl_xor_sync(ALL_LANES, given.x, gap),
                   kept.y + __shfl_xor_sync(ALL_LANES, given.y, gap)};
        }
        state.sums[0] = own;
    }

    // 16 columns of a box. Their gradients take the first half of their place.
    __device__ void carry_fragment(State &state, int box, int step) const {
        Fragment x = load_matrices(slot_of(state, box) + fragment_offset(step));
        __syncwarp();
        float2 gradients[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 own = gradients[i] =
                carry(state.at[box / HALVES * 4 + step].at[i], x.at[i], box % HALVES);
            state.amax = fmaxf(state.amax, fmaxf(fabsf(own.x), fabsf(own.y)));
            store_byte_pair(slot_of(state, box), 2 * step, i,
                            fp8::cast_pair(own.x * state.scale, own.y * state.scale, true));
            if (GATED || i % 2 == 0) continue;
            float2 both = {gradients[i - 1].x + own.x, gradients[i - 1].y + own.y};
            sum_columns(state, both, 2 * step + i / 2);
        }
    }

    // Each lane takes 16 columns of its two rows. The stores follow the fence, which would wait for
    // them.
    __device__ void finish_box(State &state, int box, WarpTile tile, WarpTile next) const {
        __syncwarp();
        uint4 bytes[2];
#pragma unroll
        for (int half = 0; half < 2; half++)
            bytes[half] = load_shared(slot_of(state, box) +
                                      swizzled(lane_index() / 4 + 8 * half, lane_index() % 4 * 2));
        fence_shared();
        request(state, tile, next, box + SLOTS);

        int column = tile.column + box / HALVES * 64 + lane_index() % 4 * 16;
        auto *first =
            static_cast<uint8_t *>(out.values) + column + (GATED && box % 2 == 0 ? width : 0);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int row = tile.own_row(half);
            if (row < rows && column < width)
                *reinterpret_cast<uint4 *>(first + row * out.stride) = bytes[half];
        }
        column = tile.column + 64 * box + 2 * lane_index();
        if (!GATED && sums && column < width) {
            sums[(int64_t(tile.row / StoreBuffer::ROWS) * width + column) / 2] = {
                state.sums[0].x * state.unscale, state.sums[0].y * state.unscale};
        }
        __syncwarp();
    }

    template <int PIECE>
    __device__ void piece(State &state, WarpTile tile, WarpTile next) const {
        for_share<4 * BOXES, PIECE, PIECES>([&](auto i) {
            int box = i() / 4, step = i() % 4;
            if (step == 0) state.store_buffer.arrival(box % SLOTS).wait(box / SLOTS % 2);
            carry_fragment(state, box, step);
            if (step == 3) finish_box(state, box, tile, next);
        });
    }

    __device__ void end(State &state) const {
        if (!second_try) notes.note_amax(state.amax * state.unscale);
    }
};

template <llmc_activation ACTIVATION>
struct GradientSample {
    Fp8Product product;
    const bf16 *preactivation;

    __device__ float magnitude(int row, int column) const {
        constexpr bool GATED = ACTIVATION != LLMC_ACTIVATION_GELU;
        const bf16 *x = preactivation + row * product.n * (GATED ? 2 : 1) + column;
        Activated y = nonlinearity<ACTIVATION, bf16>(float(x[0]));
        float slope = GATED ? (fabsf(float(x[product.n]) * y.slope) + fabsf(y.value)) / 2 : y.slope;
        return fabsf(element_of<true>(product, row, column) * slope);
    }
};

template <llmc_activation ACTIVATION>
llmc_status run(const llmc_context *context, const Fp8Product &product, const llmc_fp8_linear *op,
                fp8::Notes notes, void *sums, llmc_error *error) {
    Rounding<Gradient::A, ActivationGradient<ACTIVATION>> kernel = {};
    auto &out = kernel.out;
    auto *preactivation = static_cast<const bf16 *>(op->preactivation);
    int64_t width = op->inputs;
    LLMC_TRY(kernel.set(context, product, error));
    for (int half = 0; half < out.HALVES; half++) {
        LLMC_TRY(make_tensor_map(context, &out.preactivation[half], LLMC_BF16,
                                 preactivation + half * width, width,
                                 {{op->rows, out.HALVES * width, StoreBuffer::ROWS}}, error));
    }
    out.notes = {notes};
    out.out = op->dpreactivation;
    out.sums = static_cast<float2 *>(sums);
    out.rows = int(op->rows);
    out.width = int(width);

    const char *name = "an FP8 product and its activation's gradient";
    LLMC_TRY(draw_sample(context, GradientSample<ACTIVATION>{product, preactivation}, width, notes,
                         error));
    LLMC_TRY(launch_product(context, name, kernel, error));
    out.second_try = true;
    kernel.in.beside = {};
    return launch_product(context, name, kernel, error);
}

} // namespace
} // namespace fp8_gemm

llmc_status fp8_activation_gradient(const llmc_context *context, const Fp8Product &product,
                                    const llmc_fp8_linear *op, fp8::Notes notes, void *sums,
                                    llmc_error *error) {
    return fp8::with_activation(op->before, [&](auto activation) {
        return fp8_gemm::run<activation()>(context, product, op, notes, sums, error);
    });
}

} // namespace llmc::sm90
