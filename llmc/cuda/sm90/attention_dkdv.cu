// dv = P^T * dout and dk = scale * dS^T * q, where dS = P * (dout * v^T - delta).
//
// As in FlashAttention-2 (Dao, 2023), a tile of keys keeps its dk and dv in registers and
// recomputes P for each block of queries. It visits every head of its GQA group, so the sums need
// no atomics.
#include "llmc/cuda/sm90/attention_kernel.cuh"
#include "llmc/cuda/sm90/attention_keys.cuh"

namespace llmc::sm90 {
namespace {

struct Tiling64 : KeyTiling {
    static constexpr int HEAD_DIM = 64, STAGES = 6, SLOTS = 2;
    static constexpr bool IN_REGISTERS = true, PING_PONG = true;
};
struct Tiling128 : KeyTiling {
    static constexpr int HEAD_DIM = 128, STAGES = 4;
};
struct Tiling256 : KeyTiling {
    static constexpr int HEAD_DIM = 256, BLOCK_M = 64;
};

// Each warpgroup has 64 keys of its own.
template <typename T, typename Tiles>
struct KeyGradients : KeyPipeline<T, Tiles> {
    using Base = KeyPipeline<T, Tiles>;
    using Base::BLOCK_N, Base::HEAD_DIM, Base::in;
    using Resident = typename Base::Resident;

    // Takes the blocks in [query, end), and returns the next. A turn has a block's first two
    // matmuls and the last two of the block before, which then run beside the softmax.
    __device__ int take_blocks_in_turns(int query, int end, const llmc_span (&spans)[2],
                                        Resident &k, Resident &v, float (&dk)[HEAD_DIM / 2],
                                        float (&dv)[HEAD_DIM / 2]) {
        if (query >= end) return query;
        float p[BLOCK_N / 2], dp[BLOCK_N / 2];
        Fragment weights[BLOCK_N / 16], ds[BLOCK_N / 16];
        typename Base::KeptBlock queries, douts;
        auto fence_sums = [&] {
            fence_operand(weights), fence_operand(ds), fence_operand(dk), fence_operand(dv);
        };
        auto issue_scores = [&] {
            this->take_turn();
            this->issue_scores(p, k, QUERIES); // S^T = k * q^T
            this->issue_scores(dp, v, DOUTS);  // dP^T = v * dout^T
        };
        auto issue_sums = [&] {
            fence_sums();
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < BLOCK_N / 16; step++) {
                multiply<T>(dv, weights, douts.rows(), step, true); // dv += P^T * dout
                multiply<T>(dk, ds, queries.rows(), step, true);    // dk += dS^T * q
            }
            wgmma_commit();
        };
        auto wait_for_sums = [&] {
            wgmma_wait<0>();
            fence_sums();
            this->release_kept(QUERIES, queries);
            this->release_kept(DOUTS, douts);
        };
        auto keep = [&] {
            this->pack(weights, p);
            this->pack(ds, dp);
            queries = this->keep_block(QUERIES), douts = this->keep_block(DOUTS);
        };

        issue_scores();
        this->pass_turn();
        wgmma_wait<0>();
        fence_operand(p), fence_operand(dp);
        this->softmax(p, spans, query);
        this->softmax_backward(p, dp);
        keep();
        while ((query += BLOCK_N) < end) {
            issue_scores();
            issue_sums();
            this->pass_turn();
            wgmma_wait<2>();
            fence_operand(p);
            this->softmax(p, spans, query);
            fence_operand(p);
            this->scheduling_fence(QUERIES);
            wgmma_wait<1>();
            fence_operand(dp);
            this->softmax_backward(p, dp);
            fence_operand(dp);
            k.renew(in.zero);
            v.renew(in.zero);
            this->scheduling_fence(QUERIES);
            wait_for_sums();
            keep();
        }
        issue_sums();
        wait_for_sums();
        return query;
    }

    __device__ void consume(const Work &work) {
        llmc_span spans[2] = {this->queries_seeing(work, 0), this->queries_seeing(work, 1)};
        Resident k(*this, K), v(*this, V);
        this->resident_copied();

        float dk[HEAD_DIM / 2] = {}, dv[HEAD_DIM / 2] = {};
        int first_key = this->group_row(work);
        int begin = this->queries_in_window(first_key).begin;
        int end = min(work.end, this->queries_in_window(first_key + GROUP_ROWS - 1).end);
        for (int head = in.heads_per_kv_head(); head > 0; head--) {
            int query = work.begin;
            for (; query < end && query + BLOCK_N <= begin; query += BLOCK_N) this->skip_block();
            if constexpr (Tiles::PING_PONG) {
                query = take_blocks_in_turns(query, end, spans, k, v, dk, dv);
            } else {
                for (; query < end; query += BLOCK_N) {
                    this->issue_block(query, spans, k, v, dk, dv, [](auto &) {});
                    this->finish_block();
                }
            }
            for (; query < work.end; query += BLOCK_N) this->skip_block();
        }
        fence_operand(dk);
        fence_operand(dv);
        this->resident_used();
        this->turn_back(work.batch, this->warp_row(work), dk);
        this->write_result(0, work, dk, {in.op.scale, in.op.scale});
        this->write_result(1, work, dv, {1, 1});
    }
};

// At head size 256, dk and dv of 64 keys would each fill half of a warpgroup's registers, so two
// warpgroups share the keys:
//     the first:   P^T from k * q^T, which it hands over;   dv += P^T * dout
//     the second:  dS^T from v * dout^T and P^T;            dk += dS^T * q
// Both lay their scores out alike, so each lane hands over to its twin, through the two boxes of
// the twin's store buffer in turn.
template <typename T, typename Tiles>
struct SplitKeyGradients : KeyPipeline<T, Tiles> {
    using Base = KeyPipeline<T, Tiles>;
    using Base::BLOCK_N, Base::HEAD_DIM, Base::in, Base::streams, Base::warp;
    using Resident = typename Base::Resident;

    __device__ void sync_with_twin() const { named_sync(1 + warp % 4, 2 * WARP); }

    // The ring has two stages, so its stage also says whose turn it is among the boxes.
    __device__ uint4 &handover(int step) const {
        static_assert(Base::STAGES == 2);
        char *box = this->memory + Base::WARP_BUFFERS_AT + (4 + warp % 4) * StoreBuffer::BYTES +
                    streams[DOUTS].stage * StoreBuffer::BOX_BYTES;
        return reinterpret_cast<uint4 *>(box)[step * WARP + lane_index()];
    }

    __device__ void add_to_dv(int query, const llmc_span (&spans)[2], const Resident &k,
                              float (&dv)[HEAD_DIM / 2]) {
        float p[BLOCK_N / 2];
        Fragment weights[BLOCK_N / 16];
        this->issue_scores(p, k, QUERIES);
        wgmma_wait<0>();
        fence_operand(p);
        this->softmax(p, spans, query);
        this->pack(weights, p);
        this->release_block(QUERIES);
#pragma unroll
        for (int step = 0; step < BLOCK_N / 16; step++) {
            const uint32_t *pairs = weights[step].at;
            handover(step) = {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
        streams[DOUTS].wait_until_full();
        this->issue_sums(dv, weights, DOUTS);
        sync_with_twin();
        wgmma_wait<0>();
        fence_operand(dv);
        fence_operand(weights);
        this->release_block(DOUTS);
    }

    __device__ void add_to_dk(const Resident &v, float (&dk)[HEAD_DIM / 2]) {
        float p[BLOCK_N / 2], dp[BLOCK_N / 2];
        Fragment ds[BLOCK_N / 16];
        this->issue_scores(dp, v, DOUTS);
        streams[QUERIES].wait_until_full();
        sync_with_twin();
#pragma unroll
        for (int step = 0; step < BLOCK_N / 16; step++) {
            uint4 received = handover(step);
            uint32_t pairs[] = {received.x, received.y, received.z, received.w};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float2 pair = unpack_pair<T>(pairs[i]);
                p[8 * step + 2 * i] = pair.x, p[8 * step + 2 * i + 1] = pair.y;
            }
        }
        wgmma_wait<0>();
        fence_operand(dp);
        this->release_block(DOUTS);
        this->softmax_backward(p, dp);
        this->pack(ds, dp);
        this->issue_sums(dk, ds, QUERIES);
        wgmma_wait<0>();
        fence_operand(dk);
        fence_operand(ds);
        this->release_block(QUERIES);
    }

    // Calls visit(first query) for each block that streams past.
    template <typename Visit>
    __device__ void each_block(const Work &work, Visit visit) const {
        for (int head = in.heads_per_kv_head(); head > 0; head--) {
#pragma unroll 1
            for (int query = work.begin; query < work.end; query += BLOCK_N) visit(query);
        }
    }

    __device__ void consume(const Work &work) {
        bool makes_dv = warp < 4;
        Resident own(*this, makes_dv ? K : V);
        float sums[HEAD_DIM / 2] = {};
        this->store_buffer.drain(); // the last tile's dk has left the boxes
        sync_with_twin();
        if (makes_dv) {
            llmc_span spans[2] = {this->queries_seeing(work, 0), this->queries_seeing(work, 1)};
            each_block(work, [&](int query) { add_to_dv(query, spans, own, sums); });
        } else {
            each_block(work, [&](int) { add_to_dk(own, sums); });
        }
        this->resident_used();
        float scale = makes_dv ? 1 : in.op.scale;
        this->write_result(makes_dv, work, sums, {scale, scale});
    }
};

} // namespace

llmc_status attention_dkdv(const llmc_context *context, const llmc_attention *op,
                           const llmc_rope *rope, llmc_error *error) {
    return with_tiling<Tiling64, Tiling128, Tiling256>(op, [&](auto zero, auto tiles) {
        using T = decltype(zero);
        using Tiles = decltype(tiles);
        using Kernel = std::conditional_t<Tiles::BLOCK_M == GROUP_ROWS, SplitKeyGradients<T, Tiles>,
                                          KeyGradients<T, Tiles>>;
        return launch_attention<Kernel>(
            context, op, rope, "attention's dk and dv", {by_key(op->k), by_key(op->v)},
            {by_query(op->q), by_query(op->dout)}, {by_key(op->dk), by_key(op->dv)}, error);
    });
}

} // namespace llmc::sm90
