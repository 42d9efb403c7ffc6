// dv = p^T * dout and dk = scale * ds^T * q on tensor cores. A block owns its keys and streams the
// queries of every head in their group, so the sums have one order.
//
// Sums of both dk and dv for 32 keys would not fit one warp's registers, so two warps share them:
//     the first:   p^T from k * q^T, which it hands over;   dv += p^T * dout
//     the second:  ds^T from v * dout^T and p^T;            dk += ds^T * q
#include "llmc/cuda/attention/fragments.cuh"
#include "llmc/cuda/attention/mma_launch.cuh"

namespace llmc::mma {
namespace {

// Shared memory: the key tile, the value tile, p^T, then stages of q, dout, log_sum_exp and delta.
template <typename Base>
struct KeyShape : Base {
    static constexpr int PAIRS = Base::WARPS / 2;
    static constexpr int ROWS = PAIRS * Base::WARP_ROWS;
    static constexpr int HANDOVER_OFFSET = 2 * ROWS * Base::PITCH;
    static constexpr int RING_OFFSET = HANDOVER_OFFSET + ROWS * Base::COLUMNS * 2;
    static constexpr int STATISTICS_OFFSET = 2 * Base::STEP_TILE_BYTES; // in a stage
    static constexpr int STAGE_BYTES = STATISTICS_OFFSET + 2 * Base::COLUMNS * sizeof(float);
    static constexpr int SHARED_BYTES = RING_OFFSET + Base::STAGES * STAGE_BYTES;
    static_assert(2 * Base::COLUMNS <= Base::THREADS);
};

template <typename T, int HEAD_SIZE>
using DkdvShape = KeyShape<Shape<T, HEAD_SIZE, dkdv_tiling>>;

// Steps go through the group's heads, then back to earlier queries. Every block starts at the end
// of the sequence, so those that run together read the same queries at about the same time.
template <typename S>
struct Cursor {
    int first_query, head;

    __device__ void advance(int group) {
        if (++head < group) return;
        head = 0;
        first_query -= S::COLUMNS;
    }
};

// Copies the next step's queries at each call.
template <typename S>
struct QueryCopier {
    const llmc_attention &attention;
    Rows<typename S::T> q, dout; // of the group's first head
    const float *statistics;     // likewise: log_sum_exp in the first COLUMNS threads, else delta
    int group;
    Cursor<S> next;

    __device__ void operator()(uint32_t stage) {
        copy_head(stage, q, attention.q.head_stride);
        copy_head(stage + S::STEP_TILE_BYTES, dout, attention.dout.head_stride);
        if (threadIdx.x < 2 * S::COLUMNS) {
            int query = next.first_query + threadIdx.x % S::COLUMNS;
            copy_async<4>(stage + S::STATISTICS_OFFSET + threadIdx.x * 4,
                          statistics + int64_t(next.head) * q.count + query, query < q.count);
        }
        next.advance(group);
    }

    __device__ void copy_head(uint32_t tile, Rows<typename S::T> rows, int64_t head_stride) const {
        rows.data += next.head * head_stride;
        copy_tile<S, S::COLUMNS>(tile, rows.from(next.first_query));
    }
};

// Calls visit(score, the statistic of its column).
template <typename S, typename Visit>
__device__ inline void with_column_statistics(Scores<S> &scores, uint32_t statistics, Visit visit) {
    float2 pair;
    scores.each([&](float &score, int r, int c) {
        if (r == 0 && c % 2 == 0) pair = shared_at<float2>(statistics + scores.column(c) * 4);
        visit(score, c % 2 == 0 ? pair.x : pair.y);
    });
}

// Both warps of a pair lay their scores out alike, so each lane hands over to its twin.
template <typename S>
__device__ inline uint4 &handover_slot(int block) {
    uint32_t of_pair = warp_index() % S::PAIRS * S::WARP_ROWS * S::COLUMNS * 2;
    return shared_at<uint4>(dynamic_shared_address() + S::HANDOVER_OFFSET + of_pair +
                            (block * WARP + lane_index()) * 16);
}

template <typename S>
__device__ inline Weights<S> probabilities(Scores<S> &scores, float scale2, uint32_t log_sums,
                                           const Mask<S> &mask) {
    with_column_statistics<S>(scores, log_sums, [&](float &score, float log_sum) {
        score = fmaf(score, scale2, -(log_sum * LOG2_E));
    });
    mask.apply(scores); // only now: a query that sees no key has just made infinities
    scores.each([](float &score, int, int) { score = fast_exp2(score); });
    Weights<S> p = round_to_weights<S>(scores);
    p.each([](uint4 block, int index, int, int) { handover_slot<S>(index) = block; });
    announce_handover<S::THREADS>();
    return p;
}

template <typename S>
__device__ inline Weights<S> score_gradients(Scores<S> &dp, uint32_t deltas) {
    with_column_statistics<S>(dp, deltas, [](float &value, float delta) { value -= delta; });
    await_handover<S::THREADS>();
    auto times_dp = [&](uint32_t p_bits, int r, int c) {
        float2 p = unpack_pair<typename S::T>(p_bits);
        return pack_pair<typename S::T>(p.x * dp.at(r, c), p.y * dp.at(r, c + 1));
    };
    Weights<S> ds;
    ds.each([&](uint4 &block, int index, int r, int c) {
        uint4 p = handover_slot<S>(index);
        block = {times_dp(p.x, r, c), times_dp(p.y, r + 1, c), times_dp(p.z, r, c + 2),
                 times_dp(p.w, r + 1, c + 2)};
    });
    return ds;
}

template <typename S>
__global__ void __launch_bounds__(S::THREADS, S::BLOCKS_PER_PROCESSOR)
    attention_dkdv_kernel(const __grid_constant__ llmc_attention attention, llmc_tile_order order,
                          const float *deltas, int group) {
    using HeadRows = Rows<typename S::T>;
    llmc_tile_turn turn = llmc_tile_at(order, blockIdx.x);
    uint32_t batch = turn.head / uint32_t(attention.kv_heads);
    uint32_t kv_head = turn.head % uint32_t(attention.kv_heads), first_head = kv_head * group;
    llmc_sequence sequence = llmc_sequence_of(&attention, batch);
    int first_key = turn.rank * S::ROWS;
    auto key_rows = [&](const llmc_heads &heads) {
        return HeadRows(heads, batch, kv_head, sequence.keys).from(first_key);
    };
    uint32_t shared = dynamic_shared_address();
    copy_tile<S, S::ROWS>(shared, key_rows(attention.k));
    copy_tile<S, S::ROWS>(shared + S::ROWS * S::PITCH, key_rows(attention.v));

    // Which queries see this lane's key, and which the block must visit.
    bool makes_dv = warp_index() < S::PAIRS;
    int warp_row = warp_index() % S::PAIRS * S::WARP_ROWS;
    int key = first_key + warp_row + lane_index() % S::WARP_ROWS;
    llmc_span seen_by = {0, 0};
    if (!llmc_key_is_hidden(&sequence, key)) seen_by = llmc_queries_seeing(&sequence, key, 1);
    llmc_blocks queries =
        llmc_blocks_over(llmc_queries_seeing(&sequence, first_key, S::ROWS), S::COLUMNS);
    if (!__syncthreads_or(seen_by.begin < seen_by.end)) queries.count = 0;

    Cursor<S> cursor = {queries.first + (queries.count - 1) * S::COLUMNS, 0};
    const float *statistics = threadIdx.x < S::COLUMNS ? attention.log_sum_exp : deltas;
    auto pipeline = start_pipeline<S>(
        shared + S::RING_OFFSET, queries.count * group,
        QueryCopier<S>{attention, HeadRows(attention.q, batch, first_head, sequence.queries),
                       HeadRows(attention.dout, batch, first_head, sequence.queries),
                       statistics + statistics_offset(attention, batch, first_head), group,
                       cursor});
    pipeline.await_resident_rows();

    uint32_t warp_tile = shared + warp_index() * S::WARP_ROWS * S::PITCH; // of k, or of v
    uint32_t scored = makes_dv ? 0 : S::STEP_TILE_BYTES, summed = S::STEP_TILE_BYTES - scored;
    ResidentRows<S> own(warp_tile);
    HeadSums<S> sums;
    pipeline.run([&](int, uint32_t stage) {
        Scores<S> scores = own.dot(stage + scored);
        uint32_t log_sums = stage + S::STATISTICS_OFFSET;
        Weights<S> weights = makes_dv ? probabilities<S>(scores, attention.scale * LOG2_E, log_sums,
                                                         Mask<S>(seen_by, cursor.first_query))
                                      : score_gradients<S>(scores, log_sums + S::COLUMNS * 4);
        add_product<S>(sums, weights, stage + summed);
        cursor.advance(group);
    });

    float factor = makes_dv ? 1 : attention.scale;
    sums.each([&](float &sum, int, int) { sum *= factor; });
    write_sums<S>(key_rows(makes_dv ? attention.dv : attention.dk).from(warp_row), sums, warp_tile);
}

} // namespace

llmc_status compute_dkdv(const llmc_context *context, const llmc_attention *attention,
                         llmc_error *error) {
    return with_shape<DkdvShape>(attention, [&](auto shape) {
        using S = decltype(shape);
        return launch_tiles<S>(context, error, "attention's dk and dv", attention_dkdv_kernel<S>,
                               attention, attention->kv_heads, attention->key_length,
                               static_cast<const float *>(context->workspace),
                               int(attention->heads / attention->kv_heads));
    });
}

} // namespace llmc::mma
