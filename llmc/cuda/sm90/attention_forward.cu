// out = softmax(scale * q * k^T + mask) * v, with the scores never leaving registers.
//
// A tile of queries walks the blocks of keys with an online softmax. As in FlashAttention-3 (Shah
// et al., 2024), one block's softmax overlaps the matmul on the values of the block before:
//
//     tensor cores   S(j) = q * k(j)^T | out += P(j - 1) * v(j - 1) |
//     CUDA cores                       | P(j) = exp(S(j) - row max) | rescale out
//
// With three warpgroups, one's softmax runs beside the others' matmuls instead.
#include "llmc/cuda/sm90/attention_kernel.cuh"
#include "llmc/cuda/sm90/attention_queries.cuh"

namespace llmc::sm90 {
namespace {

struct Tiling64 : Tiling {
    static constexpr int HEAD_DIM = 64, WARPGROUPS = 3, BLOCK_M = 192, BLOCK_N = 128;
    static constexpr int STAGES = 3, SLOTS = 2;
};
struct Tiling128 : Tiling {
    static constexpr int HEAD_DIM = 128, BLOCK_N = 128, SLOTS = 2;
    static constexpr bool IN_REGISTERS = true;
};
struct Tiling256 : Tiling {
    static constexpr int HEAD_DIM = 256;
};

// For a lane's two rows, in base 2.
struct OnlineSoftmax {
    float row_max[2] = {-1e30f, -1e30f}; // finite, so that a wholly hidden block gives zeros
    float sum[2] = {};                   // over this lane's columns
    float rescale[2];                    // for the earlier blocks' terms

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
            float new_max = fmaxf(row_max[half], warp_max<4>(fmaxf(even, odd)) * scale);
            rescale[half] = fast_exp2(row_max[half] - new_max);
            row_max[half] = new_max;
            sum[half] *= rescale[half];
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            scores[i] = fast_exp2(fmaf(scores[i], scale, -row_max[i / 2 % 2]));
            sum[i / 2 % 2] += scores[i];
        }
    }
};

template <typename T, typename Tiles>
struct Forward : QueryPipeline<T, Tiles> {
    using Base = QueryPipeline<T, Tiles>;
    using Base::BLOCK_N, Base::HEAD_DIM, Base::in, Base::streams;

    // Takes the blocks in [key, end), of which there is at least one. Returns the next.
    __device__ int attend(const Work &work, int key, int end, const typename Base::Resident &q,
                          OnlineSoftmax &softmax, float (&out)[HEAD_DIM / 2]) {
        llmc_span spans[2] = {this->keys_seen(work, 0), this->keys_seen(work, 1)};
        float scores[BLOCK_N / 2];
        Fragment p[BLOCK_N / 16];
        auto take_softmax = [&](int key, uint32_t allowed) {
            fence_operand(scores);
            this->release_block(KEYS);
            mask_scores(scores, spans, key, allowed);
            softmax.exponentiate(scores, in.scale_log2);
        };
        auto issue_out = [&] {
            streams[VALUES].wait_until_full();
            this->issue_sums(out, p, VALUES);
        };
        auto wait_for_out = [&] {
            wgmma_wait<0>();
            fence_operand(out);
            fence_operand(p);
            this->release_block(VALUES);
        };

        uint32_t allowed = this->allowed_keys(work, key);
        this->issue_scores(scores, q, KEYS);
        wgmma_wait<0>();
        take_softmax(key, allowed);
        this->pack(p, scores);
        while ((key = this->next_block(work, key + BLOCK_N)) < end) {
            allowed = this->allowed_keys(work, key);
            if constexpr (Tiles::WARPGROUPS == 3) { // the other two keep the tensor cores busy
                issue_out();
                this->issue_scores(scores, q, KEYS);
                wait_for_out();
                take_softmax(key, allowed);
                __syncwarp();
            } else {
                this->issue_scores(scores, q, KEYS);
                issue_out();
                wgmma_wait<1>();
                take_softmax(key, allowed);
                fence_operand(scores);
                this->scheduling_fence(VALUES);
                wait_for_out();
            }
#pragma unroll
            for (int i = 0; i < HEAD_DIM / 2; i++) out[i] *= softmax.rescale[i / 2 % 2];
            this->pack(p, scores);
        }
        issue_out();
        wait_for_out();
        return key;
    }

    __device__ void consume(const Work &work) {
        typename Base::Resident q(*this, 0);
        this->resident_copied();
        OnlineSoftmax softmax;
        float out[HEAD_DIM / 2] = {};
        int key = this->skip_to_window(work), end = this->group_end(work);
        if (key < end) key = attend(work, key, end, q, softmax, out);
        this->resident_used();

        float scale[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float sum = warp_sum<4>(softmax.sum[half]);
            scale[half] = sum == 0 ? 0 : __fdividef(1, sum);
            int row = this->own_row(work, half);
            if (in.op.log_sum_exp && this->is_query(row) && lane_index() % 4 == 0) {
                in.log_sum_exp(work.batch, work.head)[row] =
                    (softmax.row_max[half] + __log2f(sum)) * LN_2;
            }
        }
        this->write_result(0, work, out, {scale[0], scale[1]});
        this->skip_from(work, key);
    }
};

} // namespace

llmc_status attention_out(const llmc_context *context, const llmc_attention *op,
                          llmc_error *error) {
    return with_tiling<Tiling64, Tiling128, Tiling256>(op, [&](auto zero, auto tiles) {
        return launch_attention<Forward<decltype(zero), decltype(tiles)>>(
            context, op, nullptr, "attention", {by_query(op->q)}, {by_key(op->k), by_key(op->v)},
            {by_query(op->out)}, error);
    });
}

} // namespace llmc::sm90
