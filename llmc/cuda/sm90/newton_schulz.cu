// The products of newton_schulz.h in fp16, a launch for a whole batch. The pipeline is
// gemm_kernel.cuh's: clusters of two blocks take turns at tiles of 256 x 256, and a tile's stores
// run beside the next one's first steps.
//
// A symmetric product computes boxes of 64 x 64 on and below the diagonal alone, and also stores
// those below it transposed. The tiles, and the boxes of a tile on the diagonal:
//
//     0 . .        x . . .   block 0
//     1 2 .        x x . .   block 1
//     3 4 5        x x x .   block 1
//                  x x x x   block 0
#include "llmc/cuda/sm90/newton_schulz.cuh"

#include "llmc/cuda/sm90/gemm_kernel.cuh"

namespace llmc::sm90 {
namespace {

using namespace gemm;

constexpr int TILE = TILE_ROWS, BOXES = TILE / 64;

// Which of a tile's rows of boxes a warpgroup takes. On the diagonal, the blocks get equal work.
__device__ int box_row_of(int block, int warpgroup) {
    return warpgroup ? BOXES - 1 - block : block;
}

// A tile, or a warp's 16 rows of it.
struct Place : WarpTile {
    int matrix;
};

// A warp's values in fp16: pair 2 * j + half is at column 8 * j + 2 * (lane % 4).
struct Halves {
    Fragment at[TILE / 16];

    __device__ uint32_t &pair(int index) { return at[index / 4].at[index % 4]; }
};

template <bool SYMMETRIC>
struct Product {
    static constexpr Major A = Major::K, B = SYMMETRIC ? Major::K : Major::MN;
    static constexpr int PIECES = SYMMETRIC ? 2 * BOXES : BOXES;
    using Element = f16;
    CUtensorMap a, b, out, mirror;
    int n, columns;
    float alpha, beta, gamma;
    int steps, tile_rows, tiles_each, tiles;
    bool backwards;

    __device__ bool is_polynomial() const { return SYMMETRIC && beta != 0; }

    // The corner of a turn's tile. Each matrix starts a tile further on, lest some clusters get all
    // the short ones on the diagonal.
    __device__ Place tile_of(int turn) const {
        int tile = backwards ? tiles - 1 - turn : turn, matrix = tile / tiles_each;
        int row = 0, column = (tile + matrix) % tiles_each;
        if (SYMMETRIC) {
            while (column > row) column -= ++row;
        } else {
            row = column % tile_rows, column /= tile_rows;
        }
        return {{row * TILE, column * TILE}, matrix};
    }

    // 16 x 64 elements become a box of 64 rows of 32 bytes.
    __device__ static void fill_transposed(uint32_t box, const Fragment *fragments) {
        int lane = lane_index();
        uint32_t own = box + (lane / 16 * 8 + lane % 8) * 32 + lane / 8 % 2 * 16;
#pragma unroll
        for (int step = 0; step < 4; step++) {
            const uint32_t *at = fragments[step].at;
            asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                         :
                         : "r"(own + 512 * step), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
                         : "memory");
        }
    }

    // Stores 64 columns, or their mirror image.
    template <int PIECE>
    __device__ void store_piece(const Halves &held, Place tile, StoreBuffer &store_buffer) const {
        constexpr int BOX = SYMMETRIC ? PIECE / 2 : PIECE;
        int row = tile.row, column = tile.column + 64 * BOX, matrix = tile.matrix;
        if (row >= n || column >= columns || (SYMMETRIC && column > row)) return;
        if constexpr (!SYMMETRIC || PIECE % 2 == 0) {
            store_buffer.fill(held.at + 4 * BOX);
            store_buffer.send([&](uint32_t box) { tma_store(out, {column, row, matrix, 0}, box); });
        } else if (column + 64 <= row) {
            fill_transposed(store_buffer.open(), held.at + 4 * BOX);
            store_buffer.send([&](uint32_t box) {
                tma_store(mirror, {row, column, matrix, 0}, box);
            });
        }
    }

    // `held` comes with the tile's elements of A.
    template <int COUNT>
    __device__ void finish_polynomial(const float (&d)[COUNT], Place tile, Halves &held) const {
        int diagonal = tile.own_row(0) - tile.own_column();
#pragma unroll
        for (int pair = 0; pair < COUNT / 2; pair++) {
            float2 own = unpack_pair<f16>(held.pair(pair));
            int at = pair / 2 * 8 - pair % 2 * 8;
            float low = fmaf(beta, own.x, at == diagonal ? gamma : 0);
            float high = fmaf(beta, own.y, at + 1 == diagonal ? gamma : 0);
            held.pair(pair) =
                pack_pair<f16>(fmaf(alpha, d[2 * pair], low), fmaf(alpha, d[2 * pair + 1], high));
        }
    }
};

// To the same address, and the same barrier, in both blocks of the cluster.
__device__ void load_to_pair(uint32_t to, const CUtensorMap &map, int4 at, Barrier done) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.address),
                 "h"(uint16_t(3))
                 : "memory");
}

// Each block loads its own half of A, and half of B for both. The polynomial adds A to its product,
// so its sum goes round to end on the tile's own columns, when the consumers have room for them.
template <bool SYMMETRIC>
__device__ void produce(Worker worker, const Product<SYMMETRIC> &product) {
    for (int turn = blockIdx.x / 2; turn < product.tiles; turn += gridDim.x / 2) {
        Place tile = product.tile_of(turn);
        int matrix = tile.matrix, row = tile.row, column = tile.column;
        int depth = product.steps * TILE_DEPTH, k = product.is_polynomial() ? column + TILE : 0;
        for (int step = 0; step < product.steps; step++, k += TILE_DEPTH, worker.ring.advance()) {
            if (k == depth) k = 0;
            worker.ring.wait_until_empty();
            Barrier full = worker.ring.full();
            full.arrive_expecting(STAGE_BYTES);
#pragma unroll
            for (int box = 0; box < 2; box++) {
                int share = 2 * worker.block + box, n = column + 64 * share;
                tma_load(worker.stage() + box * BOX_BYTES, product.a,
                         {k, row + 64 * box_row_of(worker.block, box), matrix, 0}, full);
                load_to_pair(worker.stage() + (2 + share) * BOX_BYTES, product.b,
                             SYMMETRIC ? int4{k, n, matrix, 0} : int4{n, k, matrix, 0}, full);
            }
        }
    }
}

// The first WIDTH boxes of a warp's rows, into `held`, while it stores the `last` tile's from
// there.
template <int WIDTH, typename P>
__device__ __forceinline__ void compute(Consumer &consumer, const P &product, Place tile,
                                        Place last, Halves &held) {
    float d[WIDTH * 32];
    unroll<0, P::PIECES>([&](auto piece) {
        consumer.multiply_step<P>(d, piece() == 0);
        product.template store_piece<piece()>(held, last, consumer.store_buffer);
    });
    for (int step = P::PIECES; step < product.steps - BOXES; step++)
        consumer.multiply_step<P>(d, false);
    // In the polynomial's last steps, A is the tile's own elements: see `produce`.
    unroll<0, BOXES>([&](auto box) {
        uint32_t rows = consumer.stage() + consumer.warp * 16 * BOX_ROW_BYTES;
        consumer.multiply_step<P>(d, false);
        if (!product.is_polynomial()) return;
#pragma unroll
        for (int step = 0; step < 4; step++)
            held.at[4 * box() + step] = load_matrices(rows + fragment_offset(step));
    });
    wgmma_wait<0>();
    fence_operand(d);
    Consumer::release(consumer.in_use);

    if (product.is_polynomial()) return product.finish_polynomial(d, tile, held);
#pragma unroll
    for (int step = 0; step < 4 * WIDTH; step++) held.at[step] = fragment_of<f16>(d + 8 * step);
}

template <bool SYMMETRIC>
__device__ __forceinline__ void consume(Consumer consumer, const Product<SYMMETRIC> &product) {
    Halves held = {};
    Place last = {{product.n, 0}, 0}; // has nothing to store
    int box_row = box_row_of(consumer.block, consumer.warp / 4);
    for (int turn = blockIdx.x / 2; turn < product.tiles; turn += gridDim.x / 2) {
        Place tile = product.tile_of(turn);
        int width = SYMMETRIC && tile.row == tile.column ? box_row + 1 : BOXES;
        tile.row += 64 * box_row + consumer.warp % 4 * 16;
        switch (width) {
        case 1: compute<1>(consumer, product, tile, last, held); break;
        case 2: compute<2>(consumer, product, tile, last, held); break;
        case 3: compute<3>(consumer, product, tile, last, held); break;
        default: compute<BOXES>(consumer, product, tile, last, held);
        }
        last = tile;
    }
    unroll<0, Product<SYMMETRIC>::PIECES>([&](auto piece) {
        product.template store_piece<piece()>(held, last, consumer.store_buffer);
    });
    consumer.store_buffer.drain();
}

template <bool SYMMETRIC>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    product_kernel(const __grid_constant__ Product<SYMMETRIC> product) {
    extern __shared__ __align__(1024) char memory[];
    uint32_t shared = shared_address(memory);
    Worker worker = {shared, {shared + BARRIERS_AT}, int(blockIdx.x % 2)};
    if (threadIdx.x == 0) worker.ring.init(2 * CONSUMER_WARPS);
    fence_shared();
    cluster_sync();
    grid_dependency_sync();

    int warp = warp_index();
    if (warp >= CONSUMER_WARPS) {
        shrink_registers<40>();
        if (warp == CONSUMER_WARPS && elect_one()) produce(worker, product);
        __syncwarp();
        cluster_sync(); // neither block may leave while the other still signals its barriers
    } else {
        grow_registers<232>();
        StoreBuffer store_buffer = {shared + STORE_BUFFERS_AT + warp * StoreBuffer::BYTES};
        consume(Consumer{worker, warp, store_buffer}, product);
        cluster_sync();
    }
}

template <bool SYMMETRIC>
llmc_status run(const llmc_context *context, const llmc_newton_schulz &plan,
                const llmc_muon_product &op, llmc_error *error) {
    int64_t n = plan.n, columns = SYMMETRIC ? n : op.m, depth = SYMMETRIC ? op.m : n;
    auto map = [&](CUtensorMap *made, const void *data, int64_t width, int box_rows) {
        return make_tensor_map(
            context, made, LLMC_F16, data, width,
            {{n, width, box_rows}, {plan.batch, n * width, 1}, {1, n * width, 1}}, error);
    };
    Product<SYMMETRIC> product;
    LLMC_TRY(map(&product.a, op.a, depth, 64));
    LLMC_TRY(map(&product.b, op.b, op.m, 64));
    LLMC_TRY(map(&product.out, op.out, columns, StoreBuffer::ROWS));
    if (SYMMETRIC) {
        LLMC_TRY(make_tensor_map(context, &product.mirror, LLMC_F16, op.out, n,
                                 {{n, n, 64}, {plan.batch, n * n, 1}, {1, n * n, 1}}, error,
                                 StoreBuffer::ROWS));
    }
    product.n = int(n), product.columns = int(columns);
    product.alpha = op.alpha, product.beta = op.beta, product.gamma = op.gamma;
    // Steps past the matrix read zeros.
    product.steps = int(llmc_max(llmc_ceil_div(depth, TILE) * BOXES, product.PIECES + BOXES));
    int rows = product.tile_rows = int(llmc_ceil_div(n, TILE));
    product.tiles_each =
        SYMMETRIC ? rows * (rows + 1) / 2 : rows * int(llmc_ceil_div(columns, TILE));
    product.tiles = int(plan.batch) * product.tiles_each;
    // Each product starts where the last one ended, on matrices that are still in L2.
    product.backwards = (&op - plan.products) % 2 == 0;

    Grid grid = {unsigned(processors_of(context) / 2 * 2), THREADS, SHARED_BYTES, true};
    return launch(context, error, "muon's product", product_kernel<SYMMETRIC>, grid, product);
}

} // namespace

llmc_status muon_product(const llmc_context *context, const llmc_newton_schulz &plan,
                         const llmc_muon_product &product, llmc_error *error) {
    return (product.symmetric ? run<true> : run<false>)(context, plan, product, error);
}

} // namespace llmc::sm90
