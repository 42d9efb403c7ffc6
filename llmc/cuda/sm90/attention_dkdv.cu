// dv = P^T * dout and dk = scale * dS^T * q. A tile of keys stays put while the queries of every
// head in its group stream past, so the sums need no atomics. Scores are transposed here: a row is
// a key, and a column a query.
#include "llmc/cuda/sm90/attention_kernel.cuh"
#include "llmc/cuda/sm90/attention_mask.cuh"

namespace llmc::sm90 {
namespace {

enum { K, V };
enum { QUERIES, DOUTS };

template <typename Tiles>
struct KeyPipeline : Pipeline<Tiles, 2, true> {
    using Base = Pipeline<Tiles, 2, true>;
    using Base::BLOCK, Base::in;
    static_assert(BLOCK == GROUP_ROWS);

    __device__ int heads_in_group() const { return int(in.op.heads) / int(in.op.kv_heads); }

    __device__ Work describe(llmc_tile_turn turn) const {
        int batch = turn.head / int(in.op.kv_heads), kv_head = turn.head % int(in.op.kv_heads);
        int first_key = turn.rank * Tiles::ROWS;
        llmc_sequence sequence = llmc_sequence_of(&in.op, batch);
        llmc_span queries = llmc_queries_seeing(&sequence, first_key, Tiles::ROWS);
        bool hidden = true;
        for (int key = first_key; key < min(sequence.keys, first_key + Tiles::ROWS);
             key += GROUP_ROWS) {
            hidden &= in.template hides_all<GROUP_ROWS>(batch, key);
        }
        return {batch, kv_head, first_key, queries.begin / BLOCK * BLOCK, hidden ? 0 : queries.end};
    }

    template <typename Hook>
    __device__ void stream(const Work &work, Hook after_each_block) {
        for (int head = work.head * heads_in_group(), stop = head + heads_in_group(); head < stop;
             head++) {
            for (int query = work.begin; query < work.end; query += BLOCK) {
                this->send_block(QUERIES, work.batch, head, query,
                                 in.row_terms(work.batch, head, query));
                this->send_block(DOUTS, work.batch, head, query);
                after_each_block();
            }
        }
    }

    __device__ int first_query_seeing(int key) const {
        return key - int(in.op.key_length - in.op.query_length);
    }

    __device__ llmc_span queries_seeing(const Work &work, int half) const {
        int key = this->own_row(work, half);
        if (key >= int(in.op.key_length)) return {0, 0};
        bool masked = in.op.key_mask || in.op.document_starts;
        return {first_query_seeing(key),
                masked ? in.space.query_ends[work.batch * in.op.key_length + key]
                       : int(in.op.query_length)};
    }
};

template <typename Tiles>
struct KeyGradients : KeyPipeline<Tiles> {
    using Base = KeyPipeline<Tiles>;
    using Base::BLOCK, Base::HEAD, Base::in;
    using Resident = typename Base::Resident;

    __device__ void add_block(int query, const llmc_span (&spans)[2], Resident &k, Resident &v,
                              float (&dk)[HEAD / 2], float (&dv)[HEAD / 2]) {
        float p[BLOCK / 2], dp[BLOCK / 2];
        this->issue_scores(p, k, QUERIES);
        this->issue_scores(dp, v, DOUTS);
        const float2 *log_sums =
            reinterpret_cast<const float2 *>(this->memory + this->terms_offset()) +
            lane_index() % 4;
        const float2 *deltas = log_sums + BLOCK / 2;

        wgmma_wait<1>();
        fence_operand(p);
        mask_scores(p, spans, query);
#pragma unroll
        for (int i = 0; i < BLOCK / 2; i++) {
            float2 log_sum = log_sums[i / 4 * 4];
            p[i] = fast_exp2(fmaf(p[i], in.scale_log2, i % 2 ? -log_sum.y : -log_sum.x));
        }
        Fragment weights[BLOCK / 16], ds[BLOCK / 16];
        this->pack(weights, p);
        this->issue_sums(dv, weights, DOUTS);

        wgmma_wait<1>();
        fence_operand(dp);
#pragma unroll
        for (int i = 0; i < BLOCK / 2; i++) {
            float2 delta = deltas[i / 4 * 4];
            p[i] *= dp[i] - (i % 2 ? delta.y : delta.x);
        }
        this->pack(ds, p);
        this->issue_sums(dk, ds, QUERIES);
        k.renew(in.zero);
        v.renew(in.zero);
        this->hold_order(QUERIES);
        wgmma_wait<0>();
        fence_operand(dk);
        fence_operand(dv);
        fence_operand(weights);
        this->release_block(QUERIES);
        this->release_block(DOUTS);
    }

    __device__ void consume(const Work &work) {
        llmc_span spans[2] = {this->queries_seeing(work, 0), this->queries_seeing(work, 1)};
        Resident k(*this, K), v(*this, V);
        this->resident_copied();

        float dk[HEAD / 2] = {}, dv[HEAD / 2] = {};
        int group_begin = this->first_query_seeing(work.first_row + this->group() * GROUP_ROWS);
        for (int head = this->heads_in_group(); head > 0; head--) {
            int query = work.begin;
            for (; query < work.end && query + BLOCK <= group_begin; query += BLOCK)
                this->skip_block();
            for (; query < work.end; query += BLOCK) add_block(query, spans, k, v, dk, dv);
        }
        this->resident_used();
        this->write_result(0, work, dk, in.op.scale, in.op.scale);
        this->write_result(1, work, dv, 1, 1);
    }
};

template <typename Tiles>
llmc_status run(const llmc_context *context, const llmc_attention *op, llmc_error *error) {
    return launch_attention<KeyGradients<Tiles>>(
        context, op, "attention's dk and dv", {{op->k, true}, {op->v, true}},
        {{op->q, false}, {op->dout, false}}, {{op->dk, true}, {op->dv, true}}, error);
}

template <typename T>
llmc_status run_type(const llmc_context *context, const llmc_attention *op, llmc_error *error) {
    if (op->head_size == 64) return run<Tiling<T, 64, 2, 64, 6, 2, true>>(context, op, error);
    return run<Tiling<T, 128, 2, 64, 4, 1, false>>(context, op, error);
}

} // namespace

llmc_status attention_dkdv(const llmc_context *context, const llmc_attention *op,
                           llmc_error *error) {
    return (op->dtype == LLMC_BF16 ? run_type<bf16> : run_type<f16>)(context, op, error);
}

} // namespace llmc::sm90
