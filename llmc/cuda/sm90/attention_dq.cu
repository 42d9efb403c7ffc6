// dq = scale * dS * k, where dS = P * (dout * v^T - delta) and delta is a row's sum of dout * out.
//
// A tile of queries keeps its dq in registers, and recomputes P and dP for each block of keys. That
// is two matmuls more than attention_fused.cu takes, but needs no sum across blocks. Where `out`
// fits in shared memory, the kernel also makes each row's terms, which the dkdv kernel then reads.
#include "llmc/cuda/sm90/attention_kernel.cuh"
#include "llmc/cuda/sm90/attention_queries.cuh"

namespace llmc::sm90 {
namespace {

enum { Q, DOUT, OUT }; // the resident tensors

struct Tiling64 : Tiling {
    static constexpr int HEAD_DIM = 64, WARPGROUPS = 3, BLOCK_M = 192, RESIDENTS = 3, SLOTS = 2;
    static constexpr int STAGES = 4, SECOND_STAGES = 3, WARP_BUFFER_BYTES = StoreBuffer::BOX_BYTES;
    static constexpr bool PING_PONG = true;
};
struct Tiling128 : Tiling {
    static constexpr int HEAD_DIM = 128, STAGES = 3, RESIDENTS = 3;
    static constexpr bool IN_REGISTERS = true;
};
// q and dout fill 128 KiB. One stage is enough for v, which only the second matmul reads.
struct Tiling256 : Tiling {
    static constexpr int HEAD_DIM = 256, SECOND_STAGES = 1, RESIDENTS = 2, WARP_BUFFER_BYTES = 0;
};

template <typename T, typename Tiles>
struct QueryGradient : QueryPipeline<T, Tiles> {
    using Base = QueryPipeline<T, Tiles>;
    using Base::BLOCK_N, Base::HEAD_DIM, Base::in;
    static constexpr bool MAKES_TERMS = Tiles::RESIDENTS > OUT;

    struct RowTerms {
        float log2_sum[2], delta[2];
    };

    // The consumers would otherwise wait for memory at the start of each tile.
    __device__ Work describe(llmc_tile_id tile) const {
        Work work = Base::describe(tile);
        for (int row = work.first_row; row < work.first_row + Tiles::BLOCK_M; row += 32) {
            if (MAKES_TERMS && this->is_query(row))
                prefetch_to_l2(in.log_sum_exp(work.batch, work.head) + row);
        }
        return work;
    }

    __device__ RowTerms make_terms(const Work &work) const {
        RowTerms terms = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int row = this->own_row(work, half);
            if (this->is_query(row))
                terms.log2_sum[half] = in.log_sum_exp(work.batch, work.head)[row];
        }
#pragma unroll
        for (int step = 0; step < HEAD_DIM / 16; step++) {
            Fragment dout = this->resident_fragment(DOUT, step),
                     out = this->resident_fragment(OUT, step);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float2 a = unpack_pair<T>(dout.at[i]), b = unpack_pair<T>(out.at[i]);
                terms.delta[i % 2] = fmaf(a.x, b.x, fmaf(a.y, b.y, terms.delta[i % 2]));
            }
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            terms.delta[half] = warp_sum<4>(terms.delta[half]);
            terms.log2_sum[half] = log2_sum_of(terms.log2_sum[half]);
            int row = this->own_row(work, half);
            if (row < 0 || lane_index() % 4 != 0) continue;
            float *block = in.row_terms(work.batch, work.head, row);
            block[row % GROUP_ROWS] = terms.log2_sum[half];
            block[GROUP_ROWS + row % GROUP_ROWS] = terms.delta[half];
        }
        __syncwarp();
        return terms;
    }

    __device__ RowTerms read_terms(const Work &work) const {
        RowTerms terms = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int row = this->own_row(work, half);
            if (row < 0) continue;
            const float *block = in.row_terms(work.batch, work.head, row);
            terms.log2_sum[half] = block[row % GROUP_ROWS];
            terms.delta[half] = block[GROUP_ROWS + row % GROUP_ROWS];
        }
        return terms;
    }

    // What a tile's steps work on.
    struct State {
        const Work &work;
        llmc_span spans[2];
        RowTerms terms;
        typename Base::Resident q, dout;
    };

    // S -> P = exp(scale * S - log_sum_exp)
    __device__ void softmax(const State &tile, float (&p)[BLOCK_N / 2], int key,
                            uint32_t allowed) const {
        fence_operand(p);
        mask_scores(p, tile.spans, key, allowed);
#pragma unroll
        for (int i = 0; i < BLOCK_N / 2; i++)
            p[i] = fast_exp2(fmaf(p[i], in.scale_log2, -tile.terms.log2_sum[i / 2 % 2]));
    }

    // dS = P * (dP - delta)
    __device__ void softmax_backward(const State &tile, float (&p)[BLOCK_N / 2],
                                     float (&dp)[BLOCK_N / 2], Fragment (&ds)[BLOCK_N / 16]) const {
        fence_operand(dp);
#pragma unroll
        for (int i = 0; i < BLOCK_N / 2; i++) p[i] *= dp[i] - tile.terms.delta[i / 2 % 2];
        this->pack(ds, p);
    }

    // Takes the blocks in [key, end), and returns the next. dP's matmul runs beside the softmax.
    __device__ int take_blocks(State &tile, int key, int end, float (&dq)[HEAD_DIM / 2]) {
        for (; key < end; key = this->next_block(tile.work, key + BLOCK_N)) {
            float p[BLOCK_N / 2], dp[BLOCK_N / 2];
            Fragment ds[BLOCK_N / 16];
            uint32_t allowed = this->allowed_keys(tile.work, key);
            this->issue_scores(p, tile.q, KEYS);       // S = q * k^T
            this->issue_scores(dp, tile.dout, VALUES); // dP = dout * v^T
            wgmma_wait<1>();
            softmax(tile, p, key, allowed);
            fence_operand(p);
            this->scheduling_fence(VALUES);

            wgmma_wait<0>();
            this->release_block(VALUES);
            softmax_backward(tile, p, dp, ds);
            this->issue_sums(dq, ds, KEYS); // dq += dS * k
            tile.q.renew(in.zero);
            tile.dout.renew(in.zero);
            this->scheduling_fence(KEYS);
            wgmma_wait<0>();
            fence_operand(dq);
            this->release_block(KEYS);
        }
        return key;
    }

    // The same in turns, of which each has a block's last matmul and the next block's first two.
    __device__ int take_blocks_in_turns(State &tile, int key, int end, float (&dq)[HEAD_DIM / 2]) {
        if (key >= end) return key;
        float p[BLOCK_N / 2], dp[BLOCK_N / 2];
        Fragment ds[BLOCK_N / 16];
        auto make_ds = [&](uint32_t allowed) {
            this->release_kept(VALUES, this->keep_block(VALUES));
            softmax(tile, p, key, allowed);
            softmax_backward(tile, p, dp, ds);
            fence_operand(ds);
        };
        auto issue_dq = [&] {
            this->take_turn();
            this->issue_sums(dq, ds, KEYS);
            return this->keep_block(KEYS);
        };
        auto wait_for_all = [&](auto keys) {
            wgmma_wait<0>();
            fence_operand(ds);
            fence_operand(dq);
            this->release_kept(KEYS, keys);
        };

        uint32_t allowed = this->allowed_keys(tile.work, key);
        this->issue_scores(p, tile.q, KEYS);
        this->issue_scores(dp, tile.dout, VALUES);
        wgmma_wait<0>();
        make_ds(allowed);
        while ((key = this->next_block(tile.work, key + BLOCK_N)) < end) {
            allowed = this->allowed_keys(tile.work, key);
            auto keys = issue_dq();
            this->issue_scores(p, tile.q, KEYS);
            this->pass_turn(); // early, to cover the barrier's latency
            this->issue_scores(dp, tile.dout, VALUES);
            wait_for_all(keys);
            make_ds(allowed);
        }
        auto keys = issue_dq();
        this->pass_turn();
        wait_for_all(keys);
        return key;
    }

    __device__ void consume(const Work &work) {
        State tile = {work,
                      {this->keys_seen(work, 0), this->keys_seen(work, 1)},
                      MAKES_TERMS ? make_terms(work) : read_terms(work),
                      {*this, Q},
                      {*this, DOUT}};
        this->resident_copied();

        float dq[HEAD_DIM / 2] = {};
        int key = this->skip_to_window(work), end = this->group_end(work);
        if constexpr (Tiles::PING_PONG) {
            key = take_blocks_in_turns(tile, key, end, dq);
            this->skip_from(work, key); // first, since the others wait for these turns
        } else {
            key = take_blocks(tile, key, end, dq);
        }
        constexpr bool LEAVES_THROUGH_Q = Tiles::WARP_BUFFER_BYTES == 0;
        if (LEAVES_THROUGH_Q) named_sync(1 + this->group(), WARPGROUP);
        this->turn_back(work.batch, this->warp_row(work), dq);
        this->write_result(0, work, dq, {in.op.scale, in.op.scale});
        if (LEAVES_THROUGH_Q) this->store_buffer.drain();
        this->resident_used();
        if (!Tiles::PING_PONG) this->skip_from(work, key);
    }
};

} // namespace

llmc_status attention_dq(const llmc_context *context, const llmc_attention *op,
                         const llmc_rope *rope, llmc_error *error) {
    return with_tiling<Tiling64, Tiling128, Tiling256>(op, [&](auto zero, auto tiles) {
        return launch_attention<QueryGradient<decltype(zero), decltype(tiles)>>(
            context, op, rope, "attention's dq",
            {by_query(op->q), by_query(op->dout), by_query(op->out)},
            {by_key(op->k), by_key(op->v)}, {by_query(op->dq)}, error);
    });
}

} // namespace llmc::sm90
