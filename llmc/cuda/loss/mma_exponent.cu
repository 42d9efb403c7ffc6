// The head's first matmul for compute capability 8.0 and up, on mma.sync, with exponent.cuh as its
// epilogue, so that the logits never reach memory.
//
//     x, weight --cp.async--> a ring of stages --ldmatrix--> two sets of fragments --mma--> logits
//
// A block makes 128 x 128 logits, and each of its four warps 64 x 64. Two blocks share an SM, so
// that one's epilogue runs beside the other's products. The weight's rows are read out of order,
// which leaves each lane with runs of 8 adjacent columns: it stores 16 bytes at a time, straight
// from its registers.
#include "llmc/cuda/attention/ptx.cuh"
#include "llmc/cuda/loss/exponent.cuh"

namespace llmc {
namespace {

using namespace mma;

constexpr int SIDE = LLMC_PORTABLE_BLOCK, WARP_SIDE = 64, THREADS = 4 * WARP, BLOCKS_PER_SM = 2;
// A stage holds DEPTH elements of each of the block's rows of x, and then of the weight.
constexpr int DEPTH = 32, ROW_BYTES = 2 * DEPTH, CHUNKS = ROW_BYTES / 16;
constexpr int STAGE_BYTES = 2 * SIDE * ROW_BYTES;
// Two blocks' rings fit in the 100 KiB of an RTX card's SM, and in the 164 KiB of an A100's.
constexpr int SHORT_RING = 3, LONG_RING = 4;

template <bool GRADIENT_, Terms TERMS>
struct Kind {
    static constexpr bool GRADIENT = GRADIENT_, ENTROPY = TERMS != Terms::PLAIN;
    static constexpr bool CAPPED = TERMS == Terms::ENTROPY_AND_SOFTCAP;
    static constexpr int RUN = 8;
};

struct Operands {
    const bf16 *x, *weight;
    int64_t x_stride, weight_stride;
    int width;
    int band;          // blocks go down this many before they go right, so that x stays in L2
    ExponentTile tile; // with no data, only the sums are wanted
};

// Where a row's 16-byte chunk lies in a stage. Each swizzle spreads the 8 rows of one of that
// operand's matrices over all banks: x's are adjacent, and the weight's are 0, 1, 8, 9, ... 24, 25.
__device__ uint32_t x_at(int row, int chunk) {
    return row * ROW_BYTES + ((chunk ^ row / 2 % CHUNKS) << 4);
}
__device__ uint32_t weight_at(int row, int chunk) {
    return (SIDE + row) * ROW_BYTES + ((chunk ^ row / 8 % CHUNKS) << 4);
}

// A thread's share of the copies into a stage: one chunk of every 32nd row. Rows past an operand's
// end repeat its last one, and the epilogue hides them; so a step's copies share one predicate.
struct Loader {
    static constexpr int ROWS = THREADS / CHUNKS; // which is also the swizzles' period
    static constexpr int COPIES = SIDE / ROWS;
    const bf16 *x[COPIES], *weight[COPIES];
    int depth_left; // from this thread's chunk
    uint32_t x_to, weight_to;

    __device__ Loader(const Operands &op, Strip block, int rows, int columns) {
        int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
#pragma unroll
        for (int i = 0; i < COPIES; i++) {
            int own = row + i * ROWS;
            x[i] = op.x + min(block.row + own, rows - 1) * op.x_stride + 8 * chunk;
            weight[i] =
                op.weight + min(block.column + own, columns - 1) * op.weight_stride + 8 * chunk;
        }
        depth_left = op.width - 8 * chunk;
        x_to = dynamic_shared_address() + x_at(row, chunk);
        weight_to = dynamic_shared_address() + weight_at(row, chunk);
    }

    // Whatever lies past the width becomes zeros.
    __device__ void fill(int stage, int depth) const {
#pragma unroll
        for (int i = 0; i < COPIES; i++) {
            int offset = stage * STAGE_BYTES + i * ROWS * ROW_BYTES;
            copy_async<16>(x_to + offset, x[i] + depth, depth < depth_left);
            copy_async<16>(weight_to + offset, weight[i] + depth, depth < depth_left);
        }
        commit_copies();
    }

    __device__ void advance(int depth) {
#pragma unroll
        for (int i = 0; i < COPIES; i++) x[i] += depth, weight[i] += depth;
        depth_left -= depth;
    }
};

using Logits = float[WARP_SIDE / 16][WARP_SIDE / 8][4];

// A warp's operands for 16 elements of the width: half a stage.
struct Fragments {
    uint4 x[4];      // 16 rows each
    uint4 weight[4]; // two products' 8 columns each

    __device__ void load(uint32_t stage, Strip warp, int half) {
        int lane = lane_index();
        int weight_row = warp.column + lane % 8 / 2 * 8 + lane / 16 * 2 + lane % 2;
        uint32_t x_from = stage + x_at(warp.row + lane % 16, 2 * half + lane / 16);
        uint32_t weight_from = stage + weight_at(weight_row, 2 * half + lane / 8 % 2);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            x[i] = load_matrices(x_from + 16 * i * ROW_BYTES);
            weight[i] = load_matrices(weight_from + (i / 2 * 32 + i % 2 * 4) * ROW_BYTES);
        }
    }

    // Back and forth along the rows, so that each product shares an operand with the last.
    __device__ void multiply(Logits &logits) const {
#pragma unroll
        for (int n = 0; n < 8; n++) {
            uint4 b = weight[n / 2];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int m = n % 2 ? 3 - i : i;
                multiply_add<bf16>(logits[m][n], x[m], n % 2 ? b.z : b.x, n % 2 ? b.w : b.y);
            }
        }
    }
};

// Every other instruction delays the products. So the loop is unrolled once round the ring, which
// makes all of its offsets constants.
template <int STAGES>
__device__ void multiply_block(Logits &logits, int width, Loader loader, Strip warp) {
    auto address_of = [](int stage) { return dynamic_shared_address() + stage * STAGE_BYTES; };
#pragma unroll
    for (int stage = 0; stage < STAGES - 1; stage++) loader.fill(stage, stage * DEPTH);
    await_copies<STAGES - 2>();
    __syncthreads();

    Fragments even, odd;
    even.load(address_of(0), warp, 0);
#pragma unroll 1
    for (int left = width; left > 0; left -= STAGES * DEPTH) {
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++) {
            if (stage * DEPTH >= left) break;
            int ahead = stage + STAGES - 1;
            odd.load(address_of(stage), warp, 1);
            loader.fill(ahead % STAGES, ahead * DEPTH);
            even.multiply(logits);

            await_copies<STAGES - 2>();
            __syncthreads(); // the next stage is in, and this one is in every warp's registers
            even.load(address_of((stage + 1) % STAGES), warp, 0);
            odd.multiply(logits);
        }
        loader.advance(STAGES * DEPTH);
    }
    await_copies<0>();
    __syncthreads();
}

// One strip's terms go to the tile, and its 16 rows' sums and moments to `totals`.
template <typename K>
__device__ void finish_strip(const Exponents<K> &exponents, float (&z)[WARP_SIDE / 2], Strip strip,
                             const LoadedRows &own, ExponentTile tile, float2 *totals) {
    exponents.apply_options(z, strip, own);
    LaneRows rows = exponents.start_rows(own, strip);
#pragma unroll
    for (int i = 0; i < WARP_SIDE / 2; i++) z[i] = exponents.scaled(z[i], rows.shift[i / 2 % 2]);
    uint32_t pairs[2][8];
    exponents.template exponentiate<0, WARP_SIDE>(
        z, rows, strip, [&](int step, const float *terms) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                pairs[i % 2][2 * step + i / 2] = pack_pair<bf16>(terms[2 * i], terms[2 * i + 1]);
            }
        });
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if (tile.data) {
            bf16 *row = tile.at(strip.own_row(half), 0) + strip.column;
            uint4 *runs = reinterpret_cast<uint4 *>(row + exponents.own_column());
            const uint32_t *p = pairs[half];
            runs[0] = {p[0], p[1], p[2], p[3]};
            runs[4] = {p[4], p[5], p[6], p[7]};
            // The lane that stored the label's 0 overwrites it, so the two stores are in order.
            unsigned label = rows.label[half];
            if (K::GRADIENT && label < WARP_SIDE && label / 8 % 4 == lane_index() % 4) {
                asm volatile("st.global.b16 [%0], %1;" ::"l"(row + label),
                             "h"(__bfloat16_as_ushort(bf16(rows.label_entry[half])))
                             : "memory");
            }
        }
        if (K::GRADIENT) continue;
        float2 total = {warp_sum<4>(rows.sum[half]),
                        K::ENTROPY ? warp_sum<4>(rows.moment[half]) : 0};
        if (lane_index() % 4 == 0) totals[lane_index() / 4 + 8 * half] = total;
    }
}

// `block` is the block's corner in the tile, and `warp` the warp's in the block.
template <typename K>
__device__ void finish_block(Logits &logits, const Exponents<K> &exponents, ExponentTile tile,
                             Strip block, Strip warp) {
    float2 *totals = &shared_at<float2>(dynamic_shared_address()); // [warps across, SIDE]
    auto strip = [&](int m) {
        return Strip{block.row + warp.row + 16 * m, block.column + warp.column};
    };
    LoadedRows own[WARP_SIDE / 16];
#pragma unroll
    for (int m = 0; m < WARP_SIDE / 16; m++) own[m] = exponents.load_rows(strip(m));
#pragma unroll
    for (int m = 0; m < WARP_SIDE / 16; m++) {
        float z[WARP_SIDE / 2];
#pragma unroll
        for (int i = 0; i < WARP_SIDE / 2; i++) z[i] = logits[m][i / 4][i % 4];
        finish_strip(exponents, z, strip(m), own[m], tile,
                     totals + warp.column / WARP_SIDE * SIDE + warp.row + 16 * m);
    }
    if (K::GRADIENT) return;
    __syncthreads();
    float2 left = totals[threadIdx.x], right = totals[SIDE + threadIdx.x];
    int64_t at = block.column / SIDE * int64_t(exponents.chunk_rows) + block.row + threadIdx.x;
    exponents.block_sums[at] = left.x + right.x;
    if (exponents.block_moments) exponents.block_moments[at] = left.y + right.y;
    __syncthreads();
}

template <int STAGES, typename K>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    exponent_kernel(const __grid_constant__ Operands op,
                    const __grid_constant__ Exponents<K> exponents) {
    const llmc_row_totals &totals = *exponents.list.totals;
    if (exponents.second_try && !totals.overflowed) return;
    Chunk chunk = exponents.chunk;
    int counted = min(chunk.rows, totals.counted - chunk.first), columns = exponents.columns.count;
    // cuBLASLt reads a chunk's ignored rows too, so they get zeros.
    int rows = op.tile.data ? chunk.rows : max(0, counted);
    int down = (rows + SIDE - 1) / SIDE, across = (columns + SIDE - 1) / SIDE;
    Strip warp = {warp_index() / 2 * WARP_SIDE, warp_index() % 2 * WARP_SIDE};
    for (int index = blockIdx.x; index < down * across; index += gridDim.x) {
        int top = index / (op.band * across) * op.band, within = index - top * across;
        int band = min(op.band, down - top);
        Strip block = {(top + within % band) * SIDE, within / band * SIDE};
        Logits logits = {};
        if (block.row < counted) {
            multiply_block<STAGES>(logits, op.width, Loader(op, block, counted, columns), warp);
        }
        finish_block(logits, exponents, op.tile, block, warp);
    }
}

template <int STAGES, typename K>
llmc_status run(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    constexpr int64_t CACHED_BYTES = 4 << 20, LEAST_BAND = 16;
    int64_t down = llmc_ceil_div(chunk.rows, SIDE), width = head.in.width;
    Operands op = {};
    op.x = static_cast<const bf16 *>(head.sweep.x);
    op.weight = static_cast<const bf16 *>(head.weight(columns).data);
    op.x_stride = head.plan.x_pitch;
    op.weight_stride = head.in.weight_stride;
    op.width = int(width);
    op.band = int(llmc_min(down, llmc_max(LEAST_BAND, CACHED_BYTES / (2 * SIDE * width))));
    op.tile = head.exponents();
    Exponents<K> exponents = {exponent_arguments(head, chunk, columns)};

    int64_t blocks = down * llmc_ceil_div(columns.count, SIDE);
    Grid grid = {unsigned(blocks), THREADS, STAGES * STAGE_BYTES};
    const char *name = "the head's exponents";
    LLMC_TRY(launch(&head.context, error, name, exponent_kernel<STAGES, K>, grid, op, exponents));
    if (K::GRADIENT) return LLMC_OK;
    // The second try is nearly always empty, so it starts few blocks.
    exponents.second_try = true;
    grid.blocks = unsigned(llmc_min(blocks, BLOCKS_PER_SM * processors_of(&head.context)));
    return launch(&head.context, error, name, exponent_kernel<STAGES, K>, grid, op, exponents);
}

template <int STAGES>
llmc_status run(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    return with_terms(head, [&](auto terms) {
        return head.sweep.statistics
                   ? run<STAGES, Kind<false, terms()>>(head, chunk, columns, error)
                   : run<STAGES, Kind<true, terms()>>(head, chunk, columns, error);
    });
}

} // namespace

llmc_status mma_exponents(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    int shared_bytes;
    LLMC_TRY(
        check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                                     device_of(&head.context).index),
              "reading the size of shared memory", error));
    bool is_long = shared_bytes > BLOCKS_PER_SM * LONG_RING * STAGE_BYTES &&
                   head.in.width >= LONG_RING * DEPTH;
    return is_long ? run<LONG_RING>(head, chunk, columns, error)
                   : run<SHORT_RING>(head, chunk, columns, error);
}

} // namespace llmc
