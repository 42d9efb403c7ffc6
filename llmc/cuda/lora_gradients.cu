// dhidden = dout * b and db = dout^T * hidden, in one pass over dout. At a low rank both products
// take only the time to read it.
//
// A block takes a strip of dout's columns and a band of its rows, in square tiles. Each product
// sums along one side, so a block has only a term of either. A second kernel adds those in order.
#include "llmc/base/dtype.h"
#include "llmc/cuda/attention/ptx.cuh"
#include "llmc/cuda/lora.cuh"
#include "llmc/cuda/operations.cuh"
#include "llmc/cuda/sizing.h"

namespace llmc::lora {
namespace {

constexpr int TILE = 128, STRIP_TILES = 4, STRIP = STRIP_TILES * TILE;
constexpr int THREADS = TILE / 16 * WARP; // a warp has 16 of a tile's rows, and 16 of its columns
constexpr int GROUP = 16, MAX_GROUPS = 2; // of ranks
constexpr int TILE_BYTES = TILE * TILE * 2, THIN_BYTES = TILE * GROUP * 2;

struct Pass {
    llmc_lora lora;
    const bf16 *dout;
    int rows, outputs, band_rows, bands;
    int first_strip[LLMC_MAX_LORA_PARTS + 1];
    float *dhidden_terms; // [strips, rows, rank]
    float *db_terms;      // [bands, strips * STRIP, rank]
    bool accumulate;

    __host__ __device__ int strips() const { return first_strip[LLMC_MAX_LORA_PARTS]; }
    __device__ int part_of(int strip) const {
        return (strip >= first_strip[1]) + (strip >= first_strip[2]);
    }
};

// Where 8 elements lie in shared memory, so that 8 rows of them are in different banks.
__device__ uint32_t in_tile(int row, int chunk) { return row * TILE * 2 + (chunk ^ row % 8) * 16; }
__device__ uint32_t in_thin(int row, int chunk) { return row * 32 + (chunk ^ row / 4 % 2) * 16; }

// A tile of dout, then for each group of ranks the tile's rows of b and of hidden.
template <int GROUPS>
struct Stage {
    static constexpr int BYTES = TILE_BYTES + 2 * GROUPS * THIN_BYTES;
    uint32_t dout;
    __device__ explicit Stage(int tile) : dout(mma::dynamic_shared_address() + tile % 2 * BYTES) {}
    __device__ uint32_t b(int group) const { return dout + TILE_BYTES + group * THIN_BYTES; }
    __device__ uint32_t hidden(int group) const { return b(GROUPS + group); }
};

// `column` is within the part. What lies past an edge comes as zeros.
template <int GROUPS>
__device__ void request(const Pass &pass, Stage<GROUPS> stage, int part, int row, int column) {
    const llmc_lora &lora = pass.lora;
    int columns = int(lora.part[part].outputs), rank = int(lora.rank);
    const bf16 *dout = pass.dout + lora.part[part].first_output + column;
#pragma unroll
    for (int first = 0; first < TILE; first += THREADS / 16) {
        int i = first + threadIdx.x / 16, chunk = threadIdx.x % 16;
        mma::copy_async<16>(stage.dout + in_tile(i, chunk),
                            dout + int64_t(row + i) * pass.outputs + 8 * chunk,
                            row + i < pass.rows && column + 8 * chunk < columns);
    }
    const bf16 *b = static_cast<const bf16 *>(lora.part[part].b);
    const bf16 *hidden = static_cast<const bf16 *>(lora.hidden) + part * rank;
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        int i = threadIdx.x / 2, chunk = threadIdx.x % 2, k = group * GROUP + 8 * chunk;
        mma::copy_async<16>(stage.b(group) + in_thin(i, chunk), b + (column + i) * rank + k,
                            column + i < columns && k < rank);
        mma::copy_async<16>(stage.hidden(group) + in_thin(i, chunk),
                            hidden + int64_t(row + i) * lora.parts * rank + k,
                            row + i < pass.rows && k < rank);
    }
}

// A warp's [16, GROUPS * 16] of a product.
template <int GROUPS>
struct Sums {
    float at[2 * GROUPS][4] = {};

    // += a * rows [k, k + 16) of a thin matrix
    __device__ void add(uint4 a, uint32_t thin, int k) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            uint4 b = mma::load_matrices<true>(thin + group * THIN_BYTES +
                                               in_thin(k + lane_index() % 16, lane_index() / 16));
            mma::multiply_add<bf16>(at[2 * group], a, b.x, b.y);
            mma::multiply_add<bf16>(at[2 * group + 1], a, b.z, b.w);
        }
    }

    __device__ void store(float *to, int rows, int rank) const {
#pragma unroll
        for (int i = 0; i < 4 * GROUPS; i++) {
            int row = lane_index() / 4 + i % 2 * 8, k = i / 2 * 8 + lane_index() % 4 * 2;
            if (row >= rows || k >= rank) continue;
            *reinterpret_cast<float2 *>(to + row * rank + k) = {at[i / 2][i % 2 * 2],
                                                                at[i / 2][i % 2 * 2 + 1]};
        }
    }
};

template <int GROUPS>
__global__ __launch_bounds__(THREADS, 2) void terms_kernel(const __grid_constant__ Pass pass) {
    int strip = blockIdx.x, part = pass.part_of(strip), rank = int(pass.lora.rank);
    int first_column = (strip - pass.first_strip[part]) * STRIP;
    int first_row = blockIdx.y * pass.band_rows,
        stop_row = min(first_row + pass.band_rows, pass.rows);
    int lane = lane_index(), own = 16 * warp_index();

    Sums<GROUPS> db[STRIP_TILES];
    request(pass, Stage<GROUPS>(0), part, first_row, first_column);
    mma::commit_copies();
    for (int row = first_row; row < stop_row; row += TILE) {
        Sums<GROUPS> dhidden;
#pragma unroll
        for (int tile = 0; tile < STRIP_TILES; tile++) {
            int next = (tile + 1) % STRIP_TILES, next_row = next ? row : row + TILE;
            __syncthreads(); // all have read the other stage
            if (next_row < stop_row) {
                request(pass, Stage<GROUPS>(next), part, next_row, first_column + next * TILE);
            }
            mma::commit_copies();
            mma::await_copies<1>();
            __syncthreads();

            Stage<GROUPS> stage(tile);
#pragma unroll
            for (int k = 0; k < TILE; k += 16) {
                uint32_t rows = in_tile(own + lane % 16, k / 8 + lane / 16);
                uint32_t columns = in_tile(k + lane % 8 + lane / 16 * 8, own / 8 + lane / 8 % 2);
                dhidden.add(mma::load_matrices(stage.dout + rows), stage.b(0), k);
                db[tile].add(mma::load_matrices<true>(stage.dout + columns), stage.hidden(0), k);
            }
        }
        dhidden.store(pass.dhidden_terms + (strip * pass.rows + row + own) * rank,
                      pass.rows - row - own, rank);
    }
#pragma unroll
    for (int tile = 0; tile < STRIP_TILES; tile++) {
        int column = (blockIdx.y * pass.strips() + strip) * STRIP + tile * TILE + own;
        db[tile].store(pass.db_terms + column * rank, 16, rank);
    }
}

__device__ Vector<float, 2> sum_of(const float *terms, int count, int stride) {
    Vector<float, 2> sum = {};
#pragma unroll 8
    for (int term = 0; term < count; term++) {
        auto pair = load<2>(terms + term * stride);
        sum = {sum[0] + pair[0], sum[1] + pair[1]};
    }
    return sum;
}

// A thread has two elements of a part's dhidden, or with blockIdx.z of its db.
__global__ void sums_kernel(const __grid_constant__ Pass pass) {
    const llmc_lora &lora = pass.lora;
    int part = blockIdx.y, rank = int(lora.rank), at = 2 * int(thread_index());
    int first = pass.first_strip[part], strips = pass.first_strip[part + 1] - first;
    if (blockIdx.z == 0 && at < pass.rows * rank) {
        int stride = pass.rows * rank;
        auto sum = sum_of(pass.dhidden_terms + first * stride + at, strips, stride);
        store(static_cast<bf16 *>(lora.dhidden) + (at / rank * lora.parts + part) * rank +
                  at % rank,
              vector_of<bf16, 2>([&](int i) { return lora.scale * sum[i]; }));
    } else if (blockIdx.z == 1 && at < lora.part[part].outputs * rank) {
        int stride = STRIP * rank;
        auto sum = sum_of(pass.db_terms + first * stride + at, pass.bands, pass.strips() * stride);
        auto before = pass.accumulate ? load<2>(lora.part[part].db + at) : Vector<float, 2>{};
        store(lora.part[part].db + at, Vector<float, 2>{before[0] + sum[0], before[1] + sum[1]});
    }
}

// The pass over as many of the rows from `first_row` on as the workspace has room for, if any.
Pass plan_pass(const llmc_context *context, const llmc_linear_backward *op, int64_t first_row) {
    Pass pass = {};
    pass.lora = op->lora, pass.outputs = int(op->outputs);
    int64_t rank = op->lora.rank, R = llmc_lora_width(&op->lora);
    for (int i = 0; i < LLMC_MAX_LORA_PARTS; i++) {
        int64_t outputs = i < op->lora.parts ? op->lora.part[i].outputs : 0;
        pass.first_strip[i + 1] = pass.first_strip[i] + int(llmc_ceil_div(outputs, STRIP));
    }
    int64_t bands = llmc_max(1, 2 * processors_of(context) / pass.strips()); // one wave of blocks
    int64_t room = LLMC_MATMUL_WORKSPACE / sizeof(float) / (pass.strips() * rank) - bands * STRIP;
    if (room < TILE) return pass;
    int64_t left = op->rows - first_row;
    pass.rows = int(llmc_ceil_div(left, llmc_ceil_div(left, room)));
    pass.band_rows = int(llmc_round_up(llmc_ceil_div(pass.rows, bands), TILE));
    pass.bands = int(llmc_ceil_div(pass.rows, pass.band_rows));
    pass.db_terms = static_cast<float *>(context->workspace);
    pass.dhidden_terms = pass.db_terms + bands * pass.strips() * STRIP * rank;
    pass.dout = static_cast<const bf16 *>(op->dout) + first_row * op->outputs;
    pass.lora.hidden = llmc_element(op->lora.hidden, LLMC_BF16, first_row * R);
    pass.lora.dhidden = llmc_element(op->lora.dhidden, LLMC_BF16, first_row * R);
    pass.accumulate = op->accumulate || first_row > 0;
    return pass;
}

} // namespace

bool one_pass_serves(const llmc_context *context, const llmc_linear_backward *op) {
    const llmc_lora &lora = op->lora;
    if (op->dtype != LLMC_BF16 || lora.parts == 0 || lora.rank > MAX_GROUPS * GROUP) return false;
    int64_t sizes = lora.rank | op->outputs;
    bool aligned = is_aligned(op->dout, 16) && is_aligned(lora.hidden, 16);
    for (const llmc_lora_part *part = lora.part; part < lora.part + lora.parts; part++) {
        sizes |= part->first_output | part->outputs;
        aligned &= is_aligned(part->b, 16) && is_aligned(part->db, 8);
    }
    return sizes % 8 == 0 && aligned && is_aligned(lora.dhidden, 4) &&
           context->workspace_bytes >= LLMC_MATMUL_WORKSPACE && plan_pass(context, op, 0).rows > 0;
}

llmc_status gradients_in_one_pass(const llmc_context *context, const llmc_linear_backward *op,
                                  llmc_error *error) {
    const llmc_lora &lora = op->lora;
    bool is_narrow = lora.rank <= GROUP;
    for (int64_t done = 0; done < op->rows;) {
        Pass pass = plan_pass(context, op, done);
        Grid terms = {dim3(pass.strips(), pass.bands), THREADS,
                      2 * size_t(is_narrow ? Stage<1>::BYTES : Stage<2>::BYTES)};
        LLMC_TRY(launch(context, error, "LoRA's gradients",
                        is_narrow ? terms_kernel<1> : terms_kernel<2>, terms, pass));
        int64_t longest = pass.rows;
        for (int i = 0; i < lora.parts; i++) longest = llmc_max(longest, lora.part[i].outputs);
        Grid sums = thread_each(longest * lora.rank / 2);
        sums.blocks.y = lora.parts, sums.blocks.z = 2;
        LLMC_TRY(launch(context, error, "LoRA's gradients", sums_kernel, sums, pass));
        done += pass.rows;
    }
    return LLMC_OK;
}

} // namespace llmc::lora
