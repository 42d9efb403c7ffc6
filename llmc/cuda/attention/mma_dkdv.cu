// dv = p^T * dout and dk = scale * ds^T * q by mma.sync. As in FlashAttention-2 (Dao, 2023), a
// block owns its keys. It streams the queries of every head in their GQA group, so the sums have
// one order.
//
// Sums of both dk and dv for 32 keys would not fit one warp's registers, so two warps share them:
//     the first:   p^T from k * q^T, which it hands over;   dv += p^T * dout
//     the second:  ds^T from v * dout^T and p^T;            dk += ds^T * q
// The second also starts the copies, while the first makes p^T.
#include "llmc/cuda/attention/fragments.cuh"
#include "llmc/cuda/attention/mma_launch.cuh"

namespace llmc::mma {
namespace {

// Tiles of k and v are resident, p^T is scratch, and a stage is q, dout, log_sum_exp and delta.
template <typename Base>
struct KeyShape : Base {
    static constexpr int PAIRS = Base::WARPS / 2;
    static constexpr int BLOCK_M = PAIRS * Base::WARP_ROWS;
    static constexpr int STATISTICS_OFFSET = 2 * Base::STEP_TILE_BYTES; // in a stage
    static constexpr int STAGE_BYTES = STATISTICS_OFFSET + 2 * Base::BLOCK_N * sizeof(float);
    using Memory = typename Base::template Layout<STAGE_BYTES, BLOCK_M * Base::BLOCK_N * 2,
                                                  2 * BLOCK_M * Base::PITCH>;
    static constexpr int COPYING_THREADS = PAIRS * WARP;
    static_assert(Base::BLOCK_N <= COPYING_THREADS);
};

template <typename T, typename Tiles>
using DkdvShape = KeyShape<Shape<T, Tiles>>;

// Steps go through the group's heads, then back to earlier queries. Every block starts at the end
// of the sequence, so those that run together read the same queries at about the same time.
template <typename S>
struct Cursor {
    int first_query, head;

    __device__ void advance(int group) {
        if (++head < group) return;
        head = 0;
        first_query -= S::BLOCK_N;
    }
};

// Copies the next step's queries at each call.
template <typename S>
struct QueryCopier {
    using Share = Source<S, S::COPYING_THREADS>;
    const llmc_attention &attention;
    const float *deltas;
    Share q, dout;      // of the group's first head
    int64_t statistics; // likewise
    int group;
    bool copies;
    Cursor<S> next;

    __device__ void operator()(uint32_t stage) {
        if (!copies) return;
        copy_head(stage, q, attention.q.head_stride);
        copy_head(stage + S::STEP_TILE_BYTES, dout, attention.dout.head_stride);
        int column = threadIdx.x % S::COPYING_THREADS, query = next.first_query + column;
        if (column < S::BLOCK_N) {
            int64_t index = statistics + next.head * attention.query_length + query;
            uint32_t to = stage + S::STATISTICS_OFFSET + column * 4;
            bool present = query < int(attention.query_length);
            copy_async<4>(to, attention.log_sum_exp + index, present);
            copy_async<4>(to + S::BLOCK_N * 4, deltas + index, present);
        }
        next.advance(group);
    }

    __device__ void copy_head(uint32_t tile, Share share, int64_t head_stride) const {
        share.own = share.own.from(next.first_query);
        share.own.data += next.head * head_stride;
        share.template copy_to<S::BLOCK_N>(tile);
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
__device__ inline uint4 &handover_slot(uint32_t handover, int block) {
    return shared_at<uint4>(handover + (block * WARP + lane_index()) * 16);
}

template <typename S>
__device__ inline Weights<S> probabilities(Scores<S> &scores, float scale_log2, uint32_t log_sums,
                                           const Mask<S> &mask, uint32_t handover) {
    with_column_statistics<S>(scores, log_sums, [&](float &score, float log_sum) {
        score = fmaf(score, scale_log2, -(log_sum * LOG2_E));
    });
    mask.apply(scores); // after the subtraction, where a query with no keys gives inf or NaN
    scores.each([](float &score, int, int) { score = fast_exp2(score); });
    Weights<S> p = round_to_weights<S>(scores);
    p.each([&](uint4 block, int index, int, int) { handover_slot(handover, index) = block; });
    named_sync(1, S::THREADS);
    return p;
}

template <typename S>
__device__ inline Weights<S> score_gradients(Scores<S> &dp, uint32_t deltas, uint32_t handover) {
    with_column_statistics<S>(dp, deltas, [](float &value, float delta) { value -= delta; });
    named_sync(1, S::THREADS);
    auto times_dp = [&](uint32_t p_bits, int r, int c) {
        float2 p = unpack_pair<typename S::T>(p_bits);
        return pack_pair<typename S::T>(p.x * dp.at(r, c), p.y * dp.at(r, c + 1));
    };
    Weights<S> ds;
    ds.each([&](uint4 &block, int index, int r, int c) {
        uint4 p = handover_slot(handover, index);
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
    llmc_tile_id id = llmc_tile_at(order, blockIdx.x);
    uint32_t batch = id.head / uint32_t(attention.kv_heads);
    uint32_t kv_head = id.head % uint32_t(attention.kv_heads), first_head = kv_head * group;
    llmc_sequence sequence = llmc_sequence_of(&attention, batch);
    int first_key = id.rank * S::BLOCK_M;
    auto key_rows = [&](const llmc_heads &heads) {
        return HeadRows(heads, batch, kv_head, sequence.keys).from(first_key);
    };
    uint32_t shared = dynamic_shared_address(), resident = shared + S::Memory::RESIDENT_AT;
    int head_size = int(attention.head_size);
    copy_resident_rows<S>(resident, key_rows(attention.k), head_size);
    copy_resident_rows<S>(resident + S::BLOCK_M * S::PITCH, key_rows(attention.v), head_size);

    // Which queries see this lane's key, and which the block must visit.
    int warp = warp_index();
    bool makes_dv = warp < S::PAIRS;
    int warp_row = warp % S::PAIRS * S::WARP_ROWS;
    int key = first_key + warp_row + lane_index() % S::WARP_ROWS;
    llmc_span seen_by = {0, 0};
    if (!llmc_key_is_hidden(&sequence, key)) seen_by = llmc_queries_seeing(&sequence, key, 1);
    llmc_blocks queries =
        llmc_blocks_over(llmc_queries_seeing(&sequence, first_key, S::BLOCK_M), S::BLOCK_N);
    if (!__syncthreads_or(seen_by.begin < seen_by.end)) queries.count = 0;
    queries = {uniform(queries.first), uniform(queries.count)};

    Cursor<S> cursor = {queries.first + (queries.count - 1) * S::BLOCK_N, 0};
    auto query_share = [&](const llmc_heads &heads) {
        return typename QueryCopier<S>::Share(HeadRows(heads, batch, first_head, sequence.queries),
                                              head_size);
    };
    auto pipeline = start_pipeline<S>(
        shared, queries.count * group,
        QueryCopier<S>{attention, deltas, query_share(attention.q), query_share(attention.dout),
                       statistics_offset(attention, batch, first_head), group, !makes_dv, cursor});
    pipeline.await_resident_rows();

    uint32_t warp_tile = resident + warp * S::WARP_ROWS * S::PITCH; // of k, or of v
    uint32_t handover = shared + S::Memory::SCRATCH_AT + warp_row * S::BLOCK_N * 2;
    ResidentRows<S> own(warp_tile);
    HeadSums<S> sums;
    pipeline.run([&](int, uint32_t stage, auto refill) {
        uint32_t q = stage, dout = stage + S::STEP_TILE_BYTES;
        uint32_t log_sums = stage + S::STATISTICS_OFFSET;
        if (makes_dv) {
            Mask<S> mask(seen_by, cursor.first_query);
            cursor.advance(group);
            Scores<S> scores = own.dot(q);
            float scale_log2 = attention.scale * LOG2_E;
            add_product<S>(sums, probabilities<S>(scores, scale_log2, log_sums, mask, handover),
                           dout);
        } else {
            Scores<S> dp = own.dot(dout);
            refill();
            add_product<S>(sums, score_gradients<S>(dp, log_sums + S::BLOCK_N * 4, handover), q);
        }
    });

    float factor = makes_dv ? 1 : attention.scale;
    sums.each([&](float &sum, int, int) { sum *= factor; });
    write_sums<S>(key_rows(makes_dv ? attention.dv : attention.dk).from(warp_row), head_size, sums,
                  warp_tile);
}

} // namespace

llmc_status compute_dkdv(const llmc_context *context, const llmc_attention *attention,
                         llmc_error *error) {
    return with_shape<DkdvShape>(DkdvTilings{}, context, attention, [&](auto shape) {
        using S = decltype(shape);
        return launch_tiles<S>(context, error, "attention's dk and dv", attention_dkdv_kernel<S>,
                               attention, attention->kv_heads, attention->key_length,
                               static_cast<const float *>(context->workspace),
                               int(attention->heads / attention->kv_heads));
    });
}

} // namespace llmc::mma
