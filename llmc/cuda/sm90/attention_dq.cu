// dq = scale * dS * k, where dS = P * (dout * v^T - delta) and delta is a row's sum of dout * out.
// It also leaves each row's terms for the dk and dv kernel.
#include "llmc/cuda/sm90/attention_kernel.cuh"
#include "llmc/cuda/sm90/attention_mask.cuh"
#include "llmc/cuda/sm90/attention_queries.cuh"

namespace llmc::sm90 {
namespace {

enum { Q, DOUT, OUT };

template <typename Tiles>
struct QueryGradient : QueryPipeline<Tiles, 3> {
    using Base = QueryPipeline<Tiles, 3>;
    using Base::BLOCK, Base::HEAD, Base::in;
    using T = typename Tiles::T;

    struct RowTerms {
        float log_sum[2], delta[2];
    };

    // The consumers would otherwise wait for memory at the start of each tile.
    __device__ Work describe(llmc_tile_turn turn) const {
        Work work = Base::describe(turn);
        for (int row = work.first_row; row < work.first_row + Tiles::ROWS; row += 32) {
            if (this->is_query(row)) prefetch_to_l2(in.log_sum_exp(work.batch, work.head) + row);
        }
        return work;
    }

    __device__ RowTerms make_terms(const Work &work) const {
        RowTerms terms = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int row = this->own_row(work, half);
            if (this->is_query(row))
                terms.log_sum[half] = in.log_sum_exp(work.batch, work.head)[row];
        }
#pragma unroll
        for (int step = 0; step < HEAD / 16; step++) {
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
            // Finite for a row that sees no key, so that its masked scores give zeros.
            terms.log_sum[half] = fmaxf(terms.log_sum[half] * LOG2_E, -1e30f);
            int row = this->own_row(work, half);
            if (row < 0 || lane_index() % 4 != 0) continue;
            float *block = in.row_terms(work.batch, work.head, row / GROUP_ROWS * GROUP_ROWS);
            block[row % GROUP_ROWS] = terms.log_sum[half];
            block[GROUP_ROWS + row % GROUP_ROWS] = terms.delta[half];
        }
        __syncwarp();
        return terms;
    }

    __device__ void consume(const Work &work) {
        llmc_span spans[2] = {this->keys_seen(work, 0), this->keys_seen(work, 1)};
        RowTerms terms = make_terms(work);
        typename Base::Resident q(*this, Q), dout(*this, DOUT);
        this->resident_copied();

        float dq[HEAD / 2] = {};
        int key = work.begin;
        for (int end = this->group_end(work); key < end;
             key = this->next_block(work, key + BLOCK)) {
            float p[BLOCK / 2], dp[BLOCK / 2];
            uint32_t allowed = this->allowed_keys(work, key);
            this->issue_scores(p, q, KEYS);
            this->issue_scores(dp, dout, VALUES);
            wgmma_wait<1>();
            fence_operand(p);
            mask_scores(p, spans, key, allowed);
#pragma unroll
            for (int i = 0; i < BLOCK / 2; i++)
                p[i] = fast_exp2(fmaf(p[i], in.scale_log2, -terms.log_sum[i / 2 % 2]));
            fence_operand(p);
            this->hold_order(VALUES);

            wgmma_wait<0>();
            fence_operand(dp);
            this->release_block(VALUES);
#pragma unroll
            for (int i = 0; i < BLOCK / 2; i++) p[i] *= dp[i] - terms.delta[i / 2 % 2];
            Fragment ds[BLOCK / 16];
            this->pack(ds, p);
            this->issue_sums(dq, ds, KEYS);
            q.renew(in.zero);
            dout.renew(in.zero);
            this->hold_order(KEYS);
            wgmma_wait<0>();
            fence_operand(dq);
            this->release_block(KEYS);
        }
        this->resident_used();
        this->write_result(0, work, dq, in.op.scale, in.op.scale);
        this->skip_from(work, key);
    }
};

template <typename Tiles>
llmc_status run(const llmc_context *context, const llmc_attention *op, llmc_error *error) {
    return launch_attention<QueryGradient<Tiles>>(
        context, op, "attention's dq", {{op->q, false}, {op->dout, false}, {op->out, false}},
        {{op->k, true}, {op->v, true}}, {{op->dq, false}}, error);
}

template <typename T>
llmc_status run_type(const llmc_context *context, const llmc_attention *op, llmc_error *error) {
    if (op->head_size == 64) return run<Tiling<T, 64, 3, 64, 4, 1, true>>(context, op, error);
    return run<Tiling<T, 128, 2, 64, 3, 1, true>>(context, op, error);
}

} // namespace

llmc_status attention_dq(const llmc_context *context, const llmc_attention *op, llmc_error *error) {
    return (op->dtype == LLMC_BF16 ? run_type<bf16> : run_type<f16>)(context, op, error);
}

} // namespace llmc::sm90
