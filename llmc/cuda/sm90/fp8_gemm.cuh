// The pipeline of Hopper's FP8 products. A cluster of two blocks computes tiles of 256 x COLUMNS.
// In each block one warp feeds a ring of stages by TMA, sharing B with the other block by
// multicast, and two warpgroups multiply 64 rows each.
//
// A Product (see fp8_rounded.cuh and fp8_sums.cuh) has the member `Inputs in`, and these:
//     COLUMNS, STAGES
//     WARP_BYTES                  of shared memory, for each consumer warp
//     TRANSPOSES, HAS_FACTORS     whether it takes in.beside, and in.factors
//     bool is_needed() const      the same in every thread; if false, the launch is empty
//     void consume(Feed) const    what a consumer warp does
#pragma once

#include "llmc/cuda/sm90/fp8.cuh"
#include "llmc/cuda/sm90/fp8_schedule.h"
#include "llmc/cuda/sm90/gemm.cuh"
#include "llmc/cuda/sm90/gemm_schedule.h"
#include "llmc/cuda/tile_counters.cuh"

namespace llmc::sm90::fp8_gemm {

constexpr int DEPTH = 128, BLOCK_ROWS = TILE_ROWS / 2, A_BYTES = BLOCK_ROWS * DEPTH;
constexpr int CONSUMER_WARPS = 8, SPARE_WARPS = 3, TRANSPOSING_WARPS = 2, THREADS = 3 * WARPGROUP;
constexpr int FACTOR_BYTES = BLOCK_ROWS * sizeof(__half), WARP_BARRIERS = 2;

__device__ inline uint4 load_shared(uint32_t address) {
    uint4 words;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
    return words;
}

// As load_matrices, but transposed by pairs of bytes: of each matrix, lane l gets pair l / 4 of
// rows 2 * (l % 4) and the next.
__device__ inline Fragment load_transposed(uint32_t row) {
    Fragment f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
                 : "r"(row)
                 : "memory");
    return f;
}

// The two bytes that a lane made of pair `i` of a fragment, into 16 bytes of each of a box's rows.
__device__ inline void store_byte_pair(uint32_t box, int chunk, int i, uint32_t pair) {
    uint32_t own = box + swizzled(lane_index() / 4, 0) + lane_index() % 4 * 2;
    uint32_t address = (own ^ chunk << 4) + i % 2 * 8 * BOX_ROW_BYTES + i / 2 * 8;
    asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(uint16_t(pair)) : "memory");
}

// Fills a warp's box of 16 rows by 128 bytes. pair(i) gives the two bytes of accumulators 2 * i and
// 2 * i + 1.
template <typename Pair>
__device__ inline void fill_with_bytes(uint32_t box, Pair pair) {
#pragma unroll
    for (int i = 0; i < 32; i++) store_byte_pair(box, i / 4, i % 4, pair(i));
}

// ---- The tensor cores

enum class Gradient { NEITHER, A, B }; // which operand is in E5M2

#define LLMC_NAMES_200                                                                             \
    LLMC_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75"                  \
                   ", %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87"                  \
                   ", %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99"
#define LLMC_D_200 LLMC_D_128, LLMC_D16(64), LLMC_D16(80), LLMC_D4(96)

#define LLMC_QGMMA_OF(TYPES, N, ADD, OPERANDS, ...)                                                \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADD ", 0;\n"                                \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32" TYPES " {" LLMC_NAMES_##N        \
                 "}, " OPERANDS ", add, 1, 1; }"                                                   \
                 : LLMC_D_##N                                                                      \
                 : "r"(int(add)), __VA_ARGS__)
#define LLMC_QGMMA(N, ...)                                                                         \
    if constexpr (2 * COUNT == (N) && GRADIENT == Gradient::NEITHER)                               \
        LLMC_QGMMA_OF(".e4m3.e4m3", N, __VA_ARGS__);                                               \
    if constexpr (2 * COUNT == (N) && GRADIENT == Gradient::A)                                     \
        LLMC_QGMMA_OF(".e5m2.e4m3", N, __VA_ARGS__);                                               \
    if constexpr (2 * COUNT == (N) && GRADIENT == Gradient::B)                                     \
    LLMC_QGMMA_OF(".e4m3.e5m2", N, __VA_ARGS__)

// One step of 32 along the inner dimension; a and b are descriptors.
template <Gradient GRADIENT, int COUNT>
__device__ inline void multiply(float (&d)[COUNT], uint64_t a, uint64_t b, bool add) {
    static_assert(COUNT == 64 || COUNT == 128);
    LLMC_QGMMA(128, "%64", "%65, %66", "l"(a), "l"(b));
    LLMC_QGMMA(256, "%128", "%129, %130", "l"(a), "l"(b));
}

// With `a` in registers: lane l has bytes 4 * (l % 4) on of row l / 4, the same of that row + 8,
// and then both again from 16 further along k.
template <Gradient GRADIENT, int COUNT>
__device__ inline void multiply(float (&d)[COUNT], const Fragment &a, uint64_t b, bool add) {
    static_assert(COUNT == 100 || COUNT == 112 || COUNT == 128);
#define LLMC_INPUTS "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b)
    LLMC_QGMMA(200, "%100", "{%101, %102, %103, %104}, %105", LLMC_INPUTS);
    LLMC_QGMMA(224, "%112", "{%113, %114, %115, %116}, %117", LLMC_INPUTS);
    LLMC_QGMMA(256, "%128", "{%129, %130, %131, %132}, %133", LLMC_INPUTS);
#undef LLMC_INPUTS
}

// With FP8 operands the tensor cores keep about 14 bits of a sum and truncate, so each 1,024 terms
// of one sign shrink it by 0.5%. A second set of fp32 sums would not fit in the registers. Instead,
// each sum's top 16 bits move out now and then, and only the small rest stays in the accumulator.
template <int COUNT, int STEPS_>
struct Carries {
    static constexpr int STEPS = STEPS_; // between two moves
    static constexpr int EARLIEST = 6;   // until then, an epilogue may need the registers
    uint32_t pairs[COUNT / 2] = {};

    // The warpgroups take turns, so that the tensor cores always have work.
    __device__ static int first_stop(int warp) {
        return max(EARLIEST, STEPS / 2) + warp / 4 * STEPS / 2;
    }

    // A pair as it stands serves as its second number. The low bits do no harm, since what is taken
    // from the accumulator is what is given back.
    __device__ void add_to(float (&d)[COUNT], float sign = 1) const {
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            d[2 * i] += sign * __uint_as_float(pairs[i] << 16);
            d[2 * i + 1] += sign * __uint_as_float(pairs[i]);
        }
    }

    __device__ void take_from(float (&d)[COUNT]) {
        wgmma_wait<0>();
        fence_operand(d);
        add_to(d);
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++)
            pairs[i] =
                __byte_perm(__float_as_uint(d[2 * i]), __float_as_uint(d[2 * i + 1]), 0x7632);
        add_to(d, -1);
        fence_operand(d);
    }
};

// ---- The ring

struct Inputs {
    CUtensorMap a, b;
    const float *a_unscale, *b_unscale; // the first is optional
    uint32_t *counter;                  // see Producer::draw
    llmc_split split;
    llmc_tile_grid grid;
    int steps;
    bool a_is_transposed; // stored as [k, m]
    // Above 0, B is two matrices, the second from this row on, and a tile takes half from each.
    int second_half;
    // Above 0, A is stored in panels of 128 columns and this many rows, and a row of a panel has a
    // factor, which comes along with it.
    int panel_rows;
    const __half *factors;
    fp8::Transposition beside;
    bool beside_is_a;

    __device__ bool transposes_a() const { return beside.to && beside_is_a; }
    __device__ float unscale() const { return (a_unscale ? *a_unscale : 1) * *b_unscale; }
};

// What the producer tells the consumers with a tile's first stage.
struct Item {
    int row, column; // of the cluster's tile
    int steps;       // 0 after the last item
    int slot;        // for partial sums, or -1
};

// Each block loads half of B, in whole groups of 8 rows.
__host__ __device__ constexpr int b_box_rows(int columns) { return (columns + 15) / 16 * 8; }

template <typename Product>
struct Pipe {
    static constexpr int STAGES = Product::STAGES,
                         B_BOX_BYTES = b_box_rows(Product::COLUMNS) * DEPTH;
    static constexpr int STAGE_BYTES = A_BYTES + 2 * B_BOX_BYTES;
    static constexpr int WARPS_AT = STAGES * STAGE_BYTES;
    static constexpr int FACTORS_AT = WARPS_AT + CONSUMER_WARPS * Product::WARP_BYTES;
    static constexpr int ITEMS_AT = FACTORS_AT + STAGES * FACTOR_BYTES;
    static constexpr int MAIL_AT = ITEMS_AT + STAGES * sizeof(Item); // a barrier and a number each
    static constexpr int RING_AT = MAIL_AT + STAGES * 16;
    static constexpr int WARP_BARRIERS_AT = RING_AT + Ring<STAGES>::BYTES;
    static constexpr int BYTES = WARP_BARRIERS_AT + CONSUMER_WARPS * WARP_BARRIERS * 8;

    uint32_t shared;
    Ring<STAGES> ring;
    int block; // within the cluster

    __device__ uint32_t a() const { return shared + ring.stage * STAGE_BYTES; }
    __device__ uint32_t b() const { return a() + A_BYTES; }
    __device__ uint32_t factors() const { return shared + FACTORS_AT + ring.stage * FACTOR_BYTES; }
    __device__ uint32_t item() const { return shared + ITEMS_AT + ring.stage * sizeof(Item); }
};

template <typename Product>
struct Producer : Pipe<Product> {
    using Pipe<Product>::ring;
    using Pipe<Product>::block;

    TileDealer dealer = {};
    uint32_t mail_parities = 0;

    // The first block draws the cluster's items.
    __device__ int draw(const Inputs &in) {
        return block == 1 ? 0 : dealer.draw(in.counter, in.split.items);
    }

    // The second block gets the number by the mailbox of the item's first stage, once that is free.
    __device__ int share(int index) {
        Barrier arrival = {this->shared + this->MAIL_AT + 16 * ring.stage};
        ring.wait_until_empty();
        if (block == 0) {
            asm volatile("{ .reg .b32 mail; mapa.shared::cluster.u32 mail, %0, 1;\n"
                         "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32"
                         " [mail + 8], %1, [mail]; }" ::"r"(arrival.address),
                         "r"(index)
                         : "memory");
            return index;
        }
        arrival.arrive_expecting(sizeof index);
        arrival.wait(mail_parities >> ring.stage & 1);
        mail_parities ^= 1 << ring.stage;
        asm volatile("ld.shared.u32 %0, [%1 + 8];" : "=r"(index) : "r"(arrival.address) : "memory");
        return index;
    }

    __device__ void announce(Item item) {
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(this->item()), "r"(item.row),
                     "r"(item.column), "r"(item.steps), "r"(item.slot)
                     : "memory");
    }

    // The maps count in pairs of bytes.
    __device__ void load(const Inputs &in, Item item, int step) {
        int m = item.row + block * BLOCK_ROWS, k = step * DEPTH;
        int column = in.a_is_transposed ? m : k, row = in.a_is_transposed ? k : m;
        if (in.panel_rows) row += column / DEPTH * in.panel_rows, column = 0;
        int n = in.second_half ? item.column / 2 + block * in.second_half
                               : item.column + block * b_box_rows(Product::COLUMNS);
        ring.wait_until_empty();
        ring.full().arrive_expecting(this->STAGE_BYTES + Product::HAS_FACTORS * FACTOR_BYTES);
        tma_load(this->a(), in.a, column / 2, row, ring.full());
        tma_load_to_pair(this->b() + block * this->B_BOX_BYTES, in.b, k / 2, n, ring.full());
        if (Product::HAS_FACTORS)
            bulk_load(this->factors(), in.factors + row, FACTOR_BYTES, ring.full());
        ring.advance();
    }

    __device__ void run(const Inputs &in) {
        for (int index = draw(in); (index = share(index)) < in.split.items;) {
            llmc_split_item own = llmc_split_item_at(&in.split, index);
            llmc_tile_place place = llmc_place_tile(in.grid, own.tile);
            Item item = {place.row * TILE_ROWS, place.column * Product::COLUMNS, own.steps,
                         own.slot};
            announce(item);
            int last = own.first_step + own.steps - 1;
            for (int step = own.first_step; step <= last; step++) {
                if (step == last) index = draw(in); // late, but with time to arrive
                load(in, item, step);
            }
        }
        announce({});
        ring.full().arrive();
    }
};

// A consumer warp's end of the ring.
template <typename Product>
struct Feed : Pipe<Product> {
    using Pipe<Product>::ring;
    using Pipe<Product>::block;
    int warp;
    Barrier in_use = {};

    __device__ StoreBuffer store_buffer() const {
        return {this->shared + this->WARPS_AT + warp * Product::WARP_BYTES,
                this->shared + this->WARP_BARRIERS_AT + warp * WARP_BARRIERS * 8};
    }

    // The lane that reads it is the one that frees the stage in this block.
    __device__ Item next_item() const {
        ring.wait_until_full();
        uint4 words = lane_index() == block ? load_shared(this->item()) : uint4{};
        auto shared = [&](uint32_t word) { return __shfl_sync(ALL_LANES, int(word), block); };
        return {shared(words.x), shared(words.y), shared(words.z), shared(words.w)};
    }

    __device__ WarpTile tile_of(Item item) const {
        return {item.row + block * BLOCK_ROWS + 16 * warp, item.column};
    }

    // Frees the stage before this one, once the products that read it are done.
    __device__ void release() const {
        if (Product::HAS_FACTORS) { // every lane has loaded one, and so arrives, for racecheck
            in_use.arrive();
            if (lane_index() == 0) in_use.arrive_in(block ^ 1);
        } else if (lane_index() < 2) {
            in_use.arrive_in(lane_index());
        }
    }
    __device__ void advance() {
        in_use = ring.empty();
        ring.advance();
    }
};

// A spare warp writes the transpose of 64 rows of A as they pass through shared memory. The tiles
// of a row share out its steps.
template <typename Product>
struct Transposer : Feed<Product> {
    // Lane l gets 16 rows, from 16 * (l % 4) on, of two columns in each chunk. Each of the four
    // takes its pairs of rows in another order, so that a matrix's eight rows lie in different
    // banks.
    __device__ void write(const fp8::Transposition &job, int first_row, int first_column) const {
        int reader = lane_index() % 8 / 2, own = lane_index() % 4;
        int read_row =
            64 * this->warp + 16 * reader + 2 * (lane_index() / 8 ^ reader) + lane_index() % 2;
        int row = first_row + 64 * this->warp + 16 * own,
            column = first_column + lane_index() / 4 * 2;
        int64_t stride = fp8::transposed_stride(job.rows);
        uint8_t *to = job.to + column * stride + row;
#pragma unroll 1
        for (int chunk = 0; chunk < 8 && column < job.columns;
             chunk++, column += 16, to += 16 * stride) {
            Fragment low = load_transposed(this->a() + swizzled(read_row, chunk));
            Fragment high = load_transposed(this->a() + swizzled(read_row + 8, chunk));
#pragma unroll
            for (int odd = 0; odd < 2; odd++) {
                uint32_t order = (own % 2 ? 0x2064 : 0x6420) + odd * 0x1111;
                auto word = [&](const Fragment &f, int i) {
                    return __byte_perm(f.at[i], f.at[i + 1], order);
                };
                uint4 bytes = {word(low, 0), word(low, 2), word(high, 0), word(high, 2)};
                if (own >= 2) bytes = {bytes.y, bytes.x, bytes.w, bytes.z};
                if (row < job.rows) *reinterpret_cast<uint4 *>(to + odd * stride) = bytes;
            }
        }
        __syncwarp();
    }

    __device__ void run(const Inputs &in) {
        for (Item item = this->next_item(); item.steps > 0; item = this->next_item()) {
            for (int step = 0, own_step = item.column / Product::COLUMNS; step < item.steps;
                 step++) {
                this->ring.wait_until_full();
                if (step == own_step) {
                    write(in.beside, item.row + this->block * BLOCK_ROWS, step * DEPTH);
                    own_step += in.grid.columns;
                }
                this->advance();
                this->release();
            }
        }
    }
};

template <typename Product>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    kernel(const __grid_constant__ Product product) {
    extern __shared__ __align__(1024) char memory[];
    using P = Pipe<Product>;
    uint32_t shared = shared_address(memory);
    P pipe = {shared, {shared + P::RING_AT}, int(blockIdx.x % 2)};
    if (threadIdx.x < CONSUMER_WARPS * WARP_BARRIERS)
        Barrier{shared + P::WARP_BARRIERS_AT + 8 * threadIdx.x}.init(1);
    if (threadIdx.x < P::STAGES) Barrier{shared + P::MAIL_AT + 16 * threadIdx.x}.init(1);
    __syncwarp();
    bool transposes_a = Product::TRANSPOSES && product.in.transposes_a();
    int feeds = CONSUMER_WARPS + (transposes_a ? TRANSPOSING_WARPS : 0);
    if (threadIdx.x == 0) pipe.ring.init(feeds * (Product::HAS_FACTORS ? WARP + 1 : 2));
    fence_shared();
    cluster_sync();
    grid_dependency_sync();
    if (!product.is_needed()) return;

    int warp = warp_index(), spare = warp - CONSUMER_WARPS - 1;
    if (warp >= CONSUMER_WARPS) {
        shrink_registers<40>();
        if (spare < 0 && elect_one()) Producer<Product>{pipe}.run(product.in);
        if (transposes_a) {
            if (spare >= 0 && spare < TRANSPOSING_WARPS)
                Transposer<Product>{{pipe, spare}}.run(product.in);
        } else if (spare >= 0 && Product::TRANSPOSES) {
            product.in.beside.run(blockIdx.x * SPARE_WARPS + spare, gridDim.x * SPARE_WARPS);
        }
        __syncwarp();
        cluster_sync(); // neither block may leave while the other still signals its barriers
    } else {
        grow_registers<232>();
        product.consume(Feed<Product>{pipe, warp});
        cluster_sync();
    }
}

// ---- The host's side

inline int clusters_of(const llmc_context *context) { return processors_of(context) / 2; }

// The TMA moves FP8 as 16-bit pairs. An odd width ends in padding, which must be zeros.
inline llmc_status map_bytes(const llmc_context *context, CUtensorMap *map, llmc_fp8_matrix matrix,
                             int64_t rows, int64_t columns, int box_rows, llmc_error *error) {
    return make_tensor_map(context, map, LLMC_BF16, matrix.values, llmc_ceil_div(columns, 2),
                           {{rows, matrix.stride / 2, box_rows}}, error);
}

// All but the map of A, and the split.
inline llmc_status set_inputs(const llmc_context *context, Inputs &in, const Fp8Product &product,
                              int columns, int band, llmc_error *error) {
    in.a_unscale = product.a.unscale;
    in.b_unscale = product.b.unscale;
    in.grid = llmc_tile_grid_of(int(llmc_ceil_div(product.m, TILE_ROWS)),
                                int(llmc_ceil_div(product.n, columns)), band);
    in.steps = int(llmc_ceil_div(product.k, DEPTH));
    in.counter = tile_counter(context);
    in.beside = product.beside;
    in.beside_is_a = product.beside.from.values == product.a.values;
    return map_bytes(context, &in.b, product.b, product.n, product.k, b_box_rows(columns), error);
}

template <typename Product>
llmc_status launch_product(const llmc_context *context, const char *name, const Product &product,
                           llmc_error *error) {
    Grid grid = {unsigned(2 * clusters_of(context)), THREADS, Pipe<Product>::BYTES, true};
    return launch(context, error, name, kernel<Product>, grid, product);
}

} // namespace llmc::sm90::fp8_gemm
