// Tiles of keys, past which the queries of every head in their GQA group stream: what the dkdv and
// fused kernels share. Scores are transposed here: a row is a key, and a column a query.
#pragma once

#include "llmc/cuda/sm90/attention_pipeline.cuh"

namespace llmc::sm90 {

enum { K, V };           // the resident tensors
enum { QUERIES, DOUTS }; // the streams

struct KeyTiling : Tiling {
    static constexpr int RESIDENTS = 2;
    static constexpr bool WITH_TERMS = true;
};

template <typename T, typename Tiles>
struct KeyPipeline : Pipeline<T, Tiles> {
    using Base = Pipeline<T, Tiles>;
    using Base::BLOCK_M, Base::BLOCK_N, Base::HEAD_DIM, Base::in;
    using Resident = typename Base::Resident;
    static_assert(BLOCK_N == GROUP_ROWS);

    __device__ Work describe(llmc_tile_id tile) const {
        Work work = {};
        work.batch = tile.head / int(in.op.kv_heads);
        work.head = tile.head % int(in.op.kv_heads);
        work.first_row = tile.rank * BLOCK_M;
        llmc_sequence sequence = llmc_sequence_of(&in.op, work.batch);
        llmc_span queries = llmc_queries_seeing(&sequence, work.first_row, BLOCK_M);
        bool hidden = true;
        for (int key = work.first_row; key < min(sequence.keys, work.first_row + BLOCK_M);
             key += GROUP_ROWS) {
            hidden &= in.template hides_all<GROUP_ROWS>(work.batch, key);
        }
        work.begin = queries.begin / BLOCK_N * BLOCK_N;
        work.end = hidden ? 0 : queries.end;
        return work;
    }

    template <typename Hook>
    __device__ void stream(const Work &work, Hook after_each_block) {
        int first_head = work.head * in.heads_per_kv_head();
        for (int head = first_head; head < first_head + in.heads_per_kv_head(); head++) {
            for (int query = work.begin; query < work.end; query += BLOCK_N) {
                this->send_block(QUERIES, work.batch, head, query);
                this->send_block(DOUTS, work.batch, head, query);
                after_each_block();
            }
        }
    }

    // The queries that see a key, by the causal mask and the window alone. They may be negative.
    __device__ llmc_span queries_in_window(int key) const {
        llmc_sequence sequence = {int(in.op.query_length), int(in.op.key_length), in.window};
        return {key - in.earlier_keys(), llmc_window_end(&sequence, key)};
    }

    // The same with every mask, for one of this lane's two keys.
    __device__ llmc_span queries_seeing(const Work &work, int half) const {
        int key = this->own_row(work, half);
        if (key >= int(in.op.key_length)) return {0, 0};
        llmc_span queries = queries_in_window(key);
        if (in.op.key_mask || in.op.document_starts)
            queries.end = in.space.query_ends[work.batch * in.op.key_length + key];
        return queries;
    }

    // This lane's pairs of columns of the stage's terms, four pairs apart.
    __device__ const float2 *log2_sums() const {
        return reinterpret_cast<const float2 *>(this->memory + this->terms_offset()) +
               lane_index() % 4;
    }
    __device__ const float2 *deltas() const { return log2_sums() + BLOCK_N / 2; }

    // S^T -> P^T = exp(scale * S^T - log_sum_exp)
    __device__ void softmax(float (&p)[BLOCK_N / 2], const llmc_span (&spans)[2], int query) const {
        mask_scores(p, spans, query);
#pragma unroll
        for (int i = 0; i < BLOCK_N / 2; i++) {
            float2 log2_sum = log2_sums()[i / 4 * 4];
            p[i] = fast_exp2(fmaf(p[i], in.scale_log2, i % 2 ? -log2_sum.y : -log2_sum.x));
        }
    }

    // dP^T -> dS^T = P^T * (dP^T - delta)
    __device__ void softmax_backward(const float (&p)[BLOCK_N / 2],
                                     float (&dp)[BLOCK_N / 2]) const {
#pragma unroll
        for (int i = 0; i < BLOCK_N / 2; i++) {
            float2 delta = deltas()[i / 4 * 4];
            dp[i] = p[i] * (dp[i] - (i % 2 ? delta.y : delta.x));
        }
    }

    // Issues the four matmuls on a block of queries, of which the second runs beside the softmax
    // and the third beside its gradient. see_ds(ds) gets dS^T before the last.
    template <typename SeeDs>
    __device__ void issue_block(int query, const llmc_span (&spans)[2], Resident &k, Resident &v,
                                float (&dk)[HEAD_DIM / 2], float (&dv)[HEAD_DIM / 2],
                                SeeDs see_ds) {
        float p[BLOCK_N / 2], dp[BLOCK_N / 2];
        Fragment weights[BLOCK_N / 16], ds[BLOCK_N / 16];
        this->issue_scores(p, k, QUERIES); // S^T = k * q^T
        this->issue_scores(dp, v, DOUTS);  // dP^T = v * dout^T
        wgmma_wait<1>();
        fence_operand(p);
        softmax(p, spans, query);
        this->pack(weights, p);
        this->issue_sums(dv, weights, DOUTS); // dv += P^T * dout

        wgmma_wait<1>();
        fence_operand(dp);
        softmax_backward(p, dp);
        this->pack(ds, dp);
        see_ds(ds);
        this->issue_sums(dk, ds, QUERIES); // dk += dS^T * q
        k.renew(in.zero);
        v.renew(in.zero);
    }

    __device__ void finish_block() {
        this->scheduling_fence(QUERIES);
        wgmma_wait<0>();
        this->release_block(QUERIES);
        this->release_block(DOUTS);
    }
};

} // namespace llmc::sm90
