// The forward pass: scores, mask, online softmax and the weighted sum of values, all on chip.
#include "llmc/cuda/sm90/attention_kernel.cuh"
#include "llmc/cuda/sm90/attention_mask.cuh"
#include "llmc/cuda/sm90/attention_queries.cuh"

namespace llmc::sm90 {
namespace {

// For a lane's two rows, in base 2.
struct OnlineSoftmax {
    float peak[2] = {-1e30f, -1e30f}; // finite, so that a wholly hidden block gives zeros
    float sum[2] = {};                // over this lane's columns
    float decay[2];                   // of the earlier blocks' terms

    template <int COUNT>
    __device__ void exponentiate(float (&scores)[COUNT], float scale) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
            for (int i = 4 + 2 * half; i < COUNT; i += 4) {
                even = fmaxf(even, scores[i]);
                odd = fmaxf(odd, scores[i + 1]);
            }
            float raised = fmaxf(peak[half], warp_max<4>(fmaxf(even, odd)) * scale);
            decay[half] = fast_exp2(peak[half] - raised);
            peak[half] = raised;
            sum[half] *= decay[half];
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            scores[i] = fast_exp2(fmaf(scores[i], scale, -peak[i / 2 % 2]));
            sum[i / 2 % 2] += scores[i];
        }
    }
};

template <typename Tiles>
struct Forward : QueryPipeline<Tiles, 1> {
    using Base = QueryPipeline<Tiles, 1>;
    using Base::BLOCK, Base::HEAD, Base::in, Base::streams;

    // Block j's scores and block j - 1's sums are issued together, so that the softmax of the first
    // runs beside the second. Returns the first block not taken.
    __device__ int attend(const Work &work, int end, const typename Base::Resident &q,
                          OnlineSoftmax &softmax, float (&out)[HEAD / 2]) {
        llmc_span spans[2] = {this->keys_seen(work, 0), this->keys_seen(work, 1)};
        float scores[BLOCK / 2];
        Fragment weights[BLOCK / 16];
        auto weigh = [&](int key, uint32_t allowed) {
            fence_operand(scores);
            this->release_block(KEYS);
            mask_scores(scores, spans, key, allowed);
            softmax.exponentiate(scores, in.scale_log2);
        };
        auto issue_sums = [&] {
            streams[VALUES].wait_until_full();
            this->issue_sums(out, weights, VALUES);
        };
        auto await_sums = [&] {
            wgmma_wait<0>();
            fence_operand(out);
            fence_operand(weights);
            this->release_block(VALUES);
        };

        int key = work.begin;
        uint32_t allowed = this->allowed_keys(work, key);
        this->issue_scores(scores, q, KEYS);
        wgmma_wait<0>();
        weigh(key, allowed);
        this->pack(weights, scores);
        while ((key = this->next_block(work, key + BLOCK)) < end) {
            allowed = this->allowed_keys(work, key);
            this->issue_scores(scores, q, KEYS);
            issue_sums();
            wgmma_wait<1>();
            weigh(key, allowed);
            fence_operand(scores);
            this->hold_order(VALUES);
            await_sums();
#pragma unroll
            for (int i = 0; i < HEAD / 2; i++) out[i] *= softmax.decay[i / 2 % 2];
            this->pack(weights, scores);
        }
        issue_sums();
        await_sums();
        return key;
    }

    __device__ void consume(const Work &work) {
        typename Base::Resident q(*this, 0);
        this->resident_copied();
        OnlineSoftmax softmax;
        float out[HEAD / 2] = {};
        int end = this->group_end(work);
        int key = work.begin < end ? attend(work, end, q, softmax, out) : work.begin;
        this->resident_used();

        float scale[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float sum = warp_sum<4>(softmax.sum[half]);
            scale[half] = sum == 0 ? 0 : __fdividef(1, sum);
            int row = this->own_row(work, half);
            if (in.op.log_sum_exp && this->is_query(row) && lane_index() % 4 == 0) {
                in.log_sum_exp(work.batch, work.head)[row] =
                    (softmax.peak[half] + __log2f(sum)) * LN_2;
            }
        }
        this->write_result(0, work, out, scale[0], scale[1]);
        this->skip_from(work, key);
    }
};

template <typename Tiles>
llmc_status run(const llmc_context *context, const llmc_attention *op, llmc_error *error) {
    return launch_attention<Forward<Tiles>>(context, op, "attention", {{op->q, false}},
                                            {{op->k, true}, {op->v, true}}, {{op->out, false}},
                                            error);
}

template <typename T>
llmc_status run_type(const llmc_context *context, const llmc_attention *op, llmc_error *error) {
    if (op->head_size == 64) return run<Tiling<T, 64, 3, 128, 3, 2, false>>(context, op, error);
    return run<Tiling<T, 128, 2, 128, 2, 2, true>>(context, op, error);
}

} // namespace

llmc_status attention_out(const llmc_context *context, const llmc_attention *op,
                          llmc_error *error) {
    return (op->dtype == LLMC_BF16 ? run_type<bf16> : run_type<f16>)(context, op, error);
}

} // namespace llmc::sm90
