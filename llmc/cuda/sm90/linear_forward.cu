// in * weight^T + bias, and then the activation, the residual addition or RoPE.
#include "llmc/cuda/activation.cuh"
#include "llmc/cuda/lora.cuh"
#include "llmc/cuda/rope.cuh"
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
        for_share<64, PIECE, PIECES>([&](auto i) {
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
        for_share<32, PIECE, PIECES>([&](auto i) {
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

// The residual comes by TMA into the store buffer's two boxes, where the sum replaces it and
// leaves. The tile's third and fourth boxes get a few steps to arrive.
struct AddResidual : StoreRounded {
    static constexpr int PIECES = 8, SECOND_PAIR = 5;
    CUtensorMap residual;

    // Once all but the last PENDING stores have left their boxes.
    template <int PENDING>
    __device__ void request(const StoreBuffer &store_buffer, WarpTile tile, int box) const {
        if (lane_index() == 0) {
            wait_for_stores<PENDING>();
            Barrier arrival = store_buffer.arrival(box % 2);
            arrival.arrive_expecting(StoreBuffer::BOX_BYTES);
            tma_load(store_buffer.boxes + box % 2 * StoreBuffer::BOX_BYTES, residual,
                     tile.column + 64 * box, tile.row, arrival);
        }
        __syncwarp();
    }

    __device__ void add(const Held &held, StoreBuffer &store_buffer, WarpTile tile, int box) const {
        uint32_t at = store_buffer.boxes + box % 2 * StoreBuffer::BOX_BYTES;
        store_buffer.arrival(box % 2).wait(box / 2);
#pragma unroll
        for (int step = 0; step < 4; step++) {
            Fragment sums = load_matrices(at + fragment_offset(step)), own = held.box(box)[step];
#pragma unroll
            for (int i = 0; i < 4; i++)
                asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(sums.at[i]) : "r"(own.at[i]));
            store_matrices(at + fragment_offset(step), sums);
        }
        store_buffer.send([&](uint32_t) { tma_store(map, tile.column + 64 * box, tile.row, at); });
    }

    __device__ Fragment prepare(WarpTile tile, StoreBuffer &store_buffer) const {
        request<1>(store_buffer, tile, 0);
        request<0>(store_buffer, tile, 1);
        return StoreRounded::prepare(tile, store_buffer);
    }

    template <int PIECE>
    __device__ void piece(Held &held, WarpTile tile, StoreBuffer &store_buffer) const {
        if (PIECE < 2) add(held, store_buffer, tile, PIECE % 2);
        if (PIECE == 1) request<1>(store_buffer, tile, 2);
        if (PIECE == 2) request<0>(store_buffer, tile, 3);
        if (PIECE == SECOND_PAIR) add(held, store_buffer, tile, 2);
        if (PIECE == SECOND_PAIR + 1) add(held, store_buffer, tile, 3);
    }
};

// A lane holds both halves of each pair that RoPE turns, and one angle serves all the tile's heads.
// The first pieces turn the pairs, and the last four store the boxes.
template <int HEAD_SIZE>
struct Rotate : StoreRounded {
    static constexpr int TURNING_PIECES = 6, PIECES = TURNING_PIECES + StoreRounded::PIECES;
    static constexpr int GROUPS = HEAD_SIZE / 16; // of 8 columns, in half a head
    struct Prepared {
        Fragment bias;
        int positions[2];
    };
    struct Held : Rounded {
        int positions[2];
    };
    llmc_positions positions;
    const float4 *rotations; // [positions, HEAD_SIZE / 4]: two pairs' cosines and sines
    int rows, turned_columns;

    __device__ Prepared prepare(WarpTile tile, StoreBuffer &store_buffer) const {
        auto position = [&](int half) {
            return position_of(positions, min(tile.own_row(half), rows - 1));
        };
        return {StoreRounded::prepare(tile, store_buffer), {position(0), position(1)}};
    }

    template <int COUNT>
    __device__ void finish(float (&d)[COUNT], WarpTile tile, const Prepared &prepared, Held &held,
                           StoreBuffer &store_buffer) const {
        StoreRounded::finish(d, tile, prepared.bias, held, store_buffer);
        held.positions[0] = prepared.positions[0], held.positions[1] = prepared.positions[1];
    }

    __device__ void turn(Held &held, WarpTile tile, int group, int half, float4 rotation) const {
#pragma unroll
        for (int head = 0; head < COLUMNS / HEAD_SIZE; head++) {
            if (tile.column + head * HEAD_SIZE >= turned_columns) break;
            int first = 2 * (2 * GROUPS * head + group) + half;
            rotate_pairs<bf16>(held.pair(first), held.pair(first + 2 * GROUPS), rotation);
        }
    }

    template <int PIECE>
    __device__ void piece(Held &held, WarpTile tile, StoreBuffer &store_buffer) const {
        if constexpr (PIECE >= TURNING_PIECES) {
            StoreRounded::piece<PIECE - TURNING_PIECES>(held, tile, store_buffer);
        } else if (tile.column < turned_columns) {
            constexpr int FIRST = 2 * GROUPS * PIECE / TURNING_PIECES;
            constexpr int STOP = 2 * GROUPS * (PIECE + 1) / TURNING_PIECES;
            float4 loaded[STOP - FIRST];
#pragma unroll
            for (int i = FIRST; i < STOP; i++) {
                const float4 *row = rotations + int64_t(held.positions[i % 2]) * (HEAD_SIZE / 4);
                loaded[i - FIRST] = __ldg(row + i / 2 * 4 + lane_index() % 4);
            }
#pragma unroll
            for (int i = FIRST; i < STOP; i++) turn(held, tile, i / 2, i % 2, loaded[i - FIRST]);
        }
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

llmc_status with_residual(const llmc_context *context, const llmc_linear_forward *op,
                          llmc_error *error) {
    AddResidual out;
    LLMC_TRY(out.set(context, op->out, op->rows, op->outputs, op->bias, error));
    LLMC_TRY(make_tensor_map(context, &out.residual, LLMC_BF16, op->residual, op->outputs,
                             {{op->rows, op->outputs, StoreBuffer::ROWS}}, error));
    return run(context, op, out, error);
}

template <int HEAD_SIZE>
llmc_status with_rope(const llmc_context *context, const llmc_linear_forward *op,
                      llmc_error *error) {
    Rotate<HEAD_SIZE> out;
    LLMC_TRY(out.set(context, op->out, op->rows, op->outputs, op->bias, error));
    out.positions = op->rope->positions;
    out.rotations = reinterpret_cast<const float4 *>(op->rope->rotations);
    out.rows = int(op->rows);
    out.turned_columns = int(op->rope->heads + op->rope->kv_heads) * HEAD_SIZE;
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
                     op->out, op->activated, op->residual) &&
           fills_tiles(op->rows, op->inputs) && !op->out_is_f32 && !(gated && op->bias) &&
           (op->activation != LLMC_ACTIVATION_NONE || op->lora.parts ||
            wasted_share(context, op->rows, op->outputs) < TOLERATED_WASTE);
}

llmc_status linear_forward(const llmc_context *context, const llmc_linear_forward *op,
                           llmc_error *error) {
    if (op->residual) return with_residual(context, op, error);
    if (op->rope)
        return (op->rope->head_size == 64 ? with_rope<64> : with_rope<128>)(context, op, error);
    switch (op->activation) {
    case LLMC_ACTIVATION_GELU: return with_gelu(context, op, error);
    case LLMC_ACTIVATION_SWIGLU: return with_glu<LLMC_ACTIVATION_SWIGLU>(context, op, error);
    case LLMC_ACTIVATION_GEGLU: return with_glu<LLMC_ACTIVATION_GEGLU>(context, op, error);
    default: return plain(context, op, error);
    }
}

} // namespace llmc::sm90
