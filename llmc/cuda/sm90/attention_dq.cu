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
    static constexpr int HEAD_DIM = 64, WARPGROUPS = 3, BLOCK_M = 192, STAGES = 4, RESIDENTS = 3;
    static constexpr bool IN_REGISTERS = true;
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

    __device__ void consume(const Work &work) {
        llmc_span spans[2] = {this->keys_seen(work, 0), this->keys_seen(work, 1)};
        RowTerms terms = MAKES_TERMS ? make_terms(work) : read_terms(work);
        typename Base::Resident q(*this, Q), dout(*this, DOUT);
        this->resident_copied();

        float dq[HEAD_DIM / 2] = {};
        int key = this->skip_to_window(work);
        for (int end = this->group_end(work); key < end;
             key = this->next_block(work, key + BLOCK_N)) {
            float p[BLOCK_N / 2], dp[BLOCK_N / 2];
            uint32_t allowed = this->allowed_keys(work, key);
            this->issue_scores(p, q, KEYS);       // S = q * k^T
            this->issue_scores(dp, dout, VALUES); // dP = dout * v^T
            wgmma_wait<1>();
            fence_operand(p);
            mask_scores(p, spans, key, allowed);
#pragma unroll
            for (int i = 0; i < BLOCK_N / 2; i++)
                p[i] = fast_exp2(fmaf(p[i], in.scale_log2, -terms.log2_sum[i / 2 % 2]));
            fence_operand(p);
            this->scheduling_fence(VALUES);

            wgmma_wait<0>();
            fence_operand(dp);
            this->release_block(VALUES);
#pragma unroll
            for (int i = 0; i < BLOCK_N / 2; i++) p[i] *= dp[i] - terms.delta[i / 2 % 2];
            Fragment ds[BLOCK_N / 16];
            this->pack(ds, p);
            this->issue_sums(dq, ds, KEYS); // dq += dS * k
            q.renew(in.zero);
            dout.renew(in.zero);
            this->scheduling_fence(KEYS);
            wgmma_wait<0>();
            fence_operand(dq);
            this->release_block(KEYS);
        }
        constexpr bool LEAVES_THROUGH_Q = Tiles::WARP_BUFFER_BYTES == 0;
        if (LEAVES_THROUGH_Q) named_sync(1 + this->group(), WARPGROUP);
        this->write_result(0, work, dq, {in.op.scale, in.op.scale});
        if (LEAVES_THROUGH_Q) this->store_buffer.drain();
        this->resident_used();
        this->skip_from(work, key);
    }
};

} // namespace

llmc_status attention_dq(const llmc_context *context, const llmc_attention *op, llmc_error *error) {
    return with_tiling<Tiling64, Tiling128, Tiling256>(op, [&](auto zero, auto tiles) {
        return launch_attention<QueryGradient<decltype(zero), decltype(tiles)>>(
            context, op, "attention's dq", {by_query(op->q), by_query(op->dout), by_query(op->out)},
            {by_key(op->k), by_key(op->v)}, {by_query(op->dq)}, error);
    });
}

} // namespace llmc::sm90
