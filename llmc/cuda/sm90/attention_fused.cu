// dq, dk and dv in one kernel of five matmuls, with repeatable bits.
//
// A tile of 128 keys keeps its dk and dv in registers, as in attention_dkdv.cu. Each step also
// gives a term of dq = scale * dS * k for 64 queries, which has to join those of the other tiles.
// The tiles add to an fp32 sum in a fixed order, as in FlashAttention-3's deterministic mode:
//
//     both warpgroups   step n: S^T, dP^T, dv and dk for their keys; dS^T to buffer n % 2
//     warpgroup n % 2   after step n + 1: the term dS * k, to its warps' buffers
//     its writer warp   waits for the tile's turn, adds the term by TMA, and passes the turn on
//
// Taking the fifth matmul in turns, a step late, means that neither warpgroup waits for the other,
// and that one's softmax runs beside the other's matmuls.
//
// Every tile walks from the last queries down to its diagonal, and follows the tile before it,
// which started earlier. So waits are short and cannot deadlock, and the sums stay in the L2 cache.
// The first tile to reach a block stores its term, and the last reads the sum back and writes dq,
// so no pass clears the sums or converts them.
#include "llmc/cuda/sm90/attention_kernel.cuh"
#include "llmc/cuda/sm90/attention_keys.cuh"

namespace llmc::sm90 {
namespace {

// What a warpgroup tells its writer warp about a term of dq.
struct alignas(16) Term {
    int block; // of dq_sums; negative: there are no more
    int turn;  // the tile's rank
    bool first;
};

// The barriers and messages, by warpgroup. They lie in shared memory after the buffers of dS^T.
struct Mailboxes {
    uint64_t ds_full[2], ds_empty[2], term_full[2], term_empty[2];
    Term terms[2];
};

constexpr int DS_BYTES = Tiling::BLOCK_M * BOX_ROW_BYTES; // [128 keys, 64 queries]

struct Tiling128 : KeyTiling {
    static constexpr int HEAD_DIM = 128;
    static constexpr int WARP_BUFFER_BYTES = 16 * HEAD_DIM * sizeof(float); // its rows of a term
    static constexpr int SCRATCH_BYTES = 2 * DS_BYTES + sizeof(Mailboxes);
};

__device__ inline void wait_for_turn(const uint32_t *turn, uint32_t own) {
    for (uint32_t now = 0; now < own;)
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(turn) : "memory");
}

// A turn never goes back, so even invalid document_starts cannot leave a tile waiting for ever.
__device__ inline void pass_turn(uint32_t *turn, uint32_t next) {
    asm volatile("red.release.gpu.global.max.u32 [%0], %1;" ::"l"(turn), "r"(next) : "memory");
}

// Orders this thread's plain accesses to global memory and the TMA's.
__device__ inline void fence_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

__device__ inline void bulk_store(float *to, uint32_t from, int bytes, bool add) {
    if (add) {
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                     :
                     : "l"(to), "r"(from), "r"(bytes)
                     : "memory");
    } else {
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                     :
                     : "l"(to), "r"(from), "r"(bytes)
                     : "memory");
    }
    commit_stores();
}

// Until this thread's bulk stores have reached global memory.
__device__ inline void complete_stores() {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

template <typename T, typename Tiles>
struct FusedBackward : KeyPipeline<T, Tiles> {
    using Base = KeyPipeline<T, Tiles>;
    using Base::BLOCK_M, Base::BLOCK_N, Base::HEAD_DIM, Base::WARP_BUFFER_BYTES, Base::in,
        Base::shared, Base::warp;
    static_assert(!Base::PREFETCHES_TILE, "tiles must start in their order");
    static constexpr int MAILBOXES_AT = Base::SCRATCH_AT + 2 * DS_BYTES;
    static constexpr int TERM_FLOATS = BLOCK_N * HEAD_DIM;

    uint32_t steps = 0;       // of all this block's tiles so far
    uint32_t term_parity = 0; // of this warpgroup's next term

    __device__ Barrier barrier(size_t offset, int group) const {
        return {uint32_t(shared + MAILBOXES_AT + offset + 8 * group)};
    }
    __device__ Barrier ds_full(int g) const { return barrier(offsetof(Mailboxes, ds_full), g); }
    __device__ Barrier ds_empty(int g) const { return barrier(offsetof(Mailboxes, ds_empty), g); }
    __device__ Barrier term_full(int g) const { return barrier(offsetof(Mailboxes, term_full), g); }
    __device__ Barrier term_empty(int g) const {
        return barrier(offsetof(Mailboxes, term_empty), g);
    }
    __device__ Term &term_of(int group) const {
        return reinterpret_cast<Mailboxes *>(this->memory + MAILBOXES_AT)->terms[group];
    }
    __device__ uint32_t ds_at(int group) const {
        return shared + Base::SCRATCH_AT + group * DS_BYTES;
    }

    __device__ void init_barriers() const {
        for (int group = 0; group < 2; group++) {
            ds_full(group).init(8);
            ds_empty(group).init(4);
            term_full(group).init(4);
            term_empty(group).init(1);
        }
        Base::init_barriers();
    }

    // ---- The producer

    // A tile covers its own diagonal whatever the masks hide, so that every block of queries is
    // visited, by tiles of consecutive ranks.
    __device__ int end_of(const llmc_sequence &sequence, int first_key) const {
        int diagonal_end = min(first_key + BLOCK_M - in.earlier_keys(), sequence.queries);
        return max(llmc_queries_seeing(&sequence, first_key, BLOCK_M).end, diagonal_end);
    }

    __device__ Work describe(llmc_tile_id tile) const {
        Work work = {};
        work.batch = tile.head / int(in.op.kv_heads);
        work.head = tile.head % int(in.op.kv_heads);
        work.first_row = tile.rank * BLOCK_M;
        llmc_sequence sequence = llmc_sequence_of(&in.op, work.batch);
        work.begin = max(0, work.first_row - in.earlier_keys()) / BLOCK_N * BLOCK_N;
        work.end = end_of(sequence, work.first_row);
        work.previous_end = tile.rank > 0 ? end_of(sequence, work.first_row - BLOCK_M) : 0;
        return work;
    }

    // Calls visit(head, first query) for each step.
    template <typename Visit>
    __device__ void each_step(const Work &work, Visit visit) const {
        int heads = in.heads_per_kv_head(), first_head = work.head * heads, head = first_head;
        int query = (work.end + BLOCK_N - 1) / BLOCK_N * BLOCK_N - BLOCK_N;
        while (query >= work.begin) {
            visit(head, query);
            if (++head == first_head + heads) head = first_head, query -= BLOCK_N;
        }
    }

    template <typename Hook>
    __device__ void stream(const Work &work, Hook) {
        each_step(work, [&](int head, int query) {
            this->send_block(QUERIES, work.batch, head, query);
            this->send_block(DOUTS, work.batch, head, query);
        });
    }

    // ---- The writer warps

    __device__ void run_spare_warp(int group) {
        if (group >= 2 || !elect_one()) return;
        uint32_t buffers = shared + Base::WARP_BUFFERS_AT + group * 4 * WARP_BUFFER_BYTES;
        for (uint32_t parity = 0;; parity ^= 1) {
            term_full(group).wait(parity);
            Term term = term_of(group);
            if (term.block < 0) return;
            uint32_t *turn = in.space.dq_turns + term.block;
            if (!term.first) wait_for_turn(turn, term.turn);
            fence_global();
            bulk_store(in.space.dq_sums + int64_t(term.block) * TERM_FLOATS, buffers,
                       TERM_FLOATS * sizeof(float), !term.first);
            wait_for_stores<0>();
            term_empty(group).arrive();
            complete_stores();
            fence_global();
            pass_turn(turn, term.turn + 1);
        }
    }

    // ---- The consumers

    __device__ void store_ds(const Fragment (&ds)[BLOCK_N / 16]) const {
        int buffer = steps % 2;
        ds_empty(buffer).wait(steps / 2 % 2 ^ 1);
#pragma unroll
        for (int step = 0; step < BLOCK_N / 16; step++) {
            store_matrices(ds_at(buffer) + warp * 16 * BOX_ROW_BYTES + fragment_offset(step),
                           ds[step]);
        }
    }

    // Apart from store_ds, so that the matmul on dk runs during the fence.
    __device__ void publish_ds() const {
        fence_shared();
        __syncwarp();
        if (lane_index() == 0) ds_full(steps % 2).arrive();
    }

    // A warp's buffer holds either its part of a term, or results on their way out.
    __device__ void wait_for_writer() const { term_empty(this->group()).wait(term_parity ^ 1); }

    __device__ void post(Term term) {
        if (threadIdx.x % WARPGROUP == 0) term_of(this->group()) = term;
        fence_shared();
        __syncwarp();
        if (lane_index() == 0) term_full(this->group()).arrive();
        term_parity ^= 1;
    }

    // The fifth matmul of step `steps - 1`, which was on these queries.
    __device__ void add_to_dq(const Work &work, int head, int query) {
        int group = this->group(), next_tile = work.first_row + BLOCK_M;
        Term term = {in.query_block(work.batch, head, query), work.first_row / BLOCK_M,
                     query >= work.previous_end};
        bool last =
            next_tile >= int(in.op.key_length) || query + BLOCK_N <= next_tile - in.earlier_keys();

        // Sums lie as [warp, HEAD_DIM / 8, lane] groups of four accumulators.
        float dq[HEAD_DIM / 2] = {};
        if (last && !term.first) {
            wait_for_turn(in.space.dq_turns + term.block, term.turn);
            auto *sums = reinterpret_cast<const float4 *>(in.space.dq_sums +
                                                          int64_t(term.block) * TERM_FLOATS) +
                         warp % 4 * (HEAD_DIM / 8) * WARP + lane_index();
#pragma unroll
            for (int i = 0; i < HEAD_DIM / 2; i += 4) {
                float4 sum = __ldcg(sums + i / 4 * WARP);
                dq[i] = sum.x, dq[i + 1] = sum.y, dq[i + 2] = sum.z, dq[i + 3] = sum.w;
            }
        }
        ds_full(group).wait((steps - 1) / 2 % 2);
        fence_operand(dq);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < BLOCK_M / 16; step++) {
            int half = step / 4; // of the keys
            SharedOperand<Major::MN> ds(ds_at(group) + half * DS_BYTES / 2, DS_BYTES);
            SharedOperand<Major::MN> k(this->resident_at(K, half), Base::RESIDENT_BOX);
            multiply<T>(dq, ds, k, step % 4, true);
        }
        wgmma_commit();
        wait_for_writer();
        wgmma_wait<0>();
        fence_operand(dq);
        if (lane_index() == 0) ds_empty(group).arrive();

        if (last) {
            // No tile should come later, but with invalid document_starts one may: let it pass.
            if (threadIdx.x % WARPGROUP == 0) atomicMax(in.space.dq_turns + term.block, ~0u);
            this->turn_back(work.batch, query + warp % 4 * 16, dq);
            this->write_rows(2, work.batch, head, query + warp % 4 * 16, dq,
                             {in.op.scale, in.op.scale});
            return;
        }
        this->store_buffer.drain();
        auto *buffer = reinterpret_cast<float4 *>(this->memory + Base::WARP_BUFFERS_AT +
                                                  warp * WARP_BUFFER_BYTES);
#pragma unroll
        for (int i = 0; i < HEAD_DIM / 2; i += 4)
            buffer[i / 4 * WARP + lane_index()] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
        post(term);
    }

    __device__ void consume(const Work &work) {
        llmc_span spans[2] = {this->queries_seeing(work, 0), this->queries_seeing(work, 1)};
        typename Base::Resident k(*this, K), v(*this, V);
        float dk[HEAD_DIM / 2] = {}, dv[HEAD_DIM / 2] = {};
        int previous_head = -1, previous_query = 0;
        auto owes_term = [&] { return previous_head >= 0 && (steps - 1) % 2 == this->group(); };
        each_step(work, [&](int head, int query) {
            this->issue_block(query, spans, k, v, dk, dv, [&](auto &ds) { store_ds(ds); });
            publish_ds();
            this->finish_block();
            if (owes_term()) add_to_dq(work, previous_head, previous_query);
            steps++;
            previous_head = head, previous_query = query;
        });
        if (owes_term()) add_to_dq(work, previous_head, previous_query);
        fence_operand(dk);
        fence_operand(dv);
        this->release_slot();
        wait_for_writer();
        this->turn_back(work.batch, this->warp_row(work), dk);
        this->write_result(0, work, dk, {in.op.scale, in.op.scale});
        this->write_result(1, work, dv, {1, 1});
    }

    __device__ void finish() {
        wait_for_writer();
        post({-1});
        Base::finish();
    }
};

// A tile's term takes about a step to reach the L2 cache, so the next tile of its head should start
// a few steps later: any sooner and it waits, much later and the sums have left the cache. An SM
// comes free every steps / processors steps, which says how many heads must take turns. Narrow
// bands keep the order close to heaviest first.
llmc_tile_order order_for(const llmc_context *context, const llmc_attention *op) {
    constexpr int STEPS_APART = 4, BAND_TILES = 8;
    int64_t heads = op->batch * op->kv_heads,
            tiles = llmc_ceil_div(op->key_length, Tiling128::BLOCK_M);
    int64_t section_heads = STEPS_APART * processors_of(context) / llmc_attention_steps(op);
    llmc_tile_order order = {};
    order.heads = uint32_t(heads);
    order.tiles = uint32_t(tiles);
    order.section_heads = uint32_t(llmc_min(heads, llmc_max(section_heads, 1)));
    order.band_tiles = uint32_t(llmc_min(tiles, BAND_TILES));
    return order;
}

} // namespace

llmc_status attention_fused(const llmc_context *context, const llmc_attention *op,
                            const llmc_rope *rope, llmc_error *error) {
    llmc_tile_order order = order_for(context, op);
    return with_tiling<Tiling128>(op, [&](auto zero, auto tiles) {
        return launch_attention<FusedBackward<decltype(zero), decltype(tiles)>>(
            context, op, rope, "attention's gradients", {by_key(op->k), by_key(op->v)},
            {by_query(op->q), by_query(op->dout)},
            {by_key(op->dk), by_key(op->dv), by_query(op->dq)}, error, &order);
    });
}

} // namespace llmc::sm90
