// Tiles of queries, past which keys and values stream: what the forward and dq kernels share.
#pragma once

#include "llmc/cuda/sm90/attention_pipeline.cuh"

namespace llmc::sm90 {

enum { KEYS, VALUES }; // the streams

template <typename T, typename Tiles>
struct QueryPipeline : Pipeline<T, Tiles> {
    using Base = Pipeline<T, Tiles>;
    using Base::BLOCK_N, Base::in;

    // The first block from `key` on that the key mask does not hide whole.
    __device__ int next_block(const Work &work, int key) const {
        while (in.op.key_mask && key < work.end && in.template hides_all<BLOCK_N>(work.batch, key))
            key += BLOCK_N;
        return key;
    }

    // Tiles are counted back from the last query, so that the one that sticks out is the lightest.
    __device__ Work describe(llmc_tile_id tile) const {
        int heads = int(in.op.heads), batch = tile.head / heads, head = tile.head % heads;
        llmc_sequence sequence = llmc_sequence_of(&in.op, batch);
        int stop = (sequence.queries + GROUP_ROWS - 1) / GROUP_ROWS * GROUP_ROWS -
                   tile.rank * Tiles::BLOCK_M;
        int first = max(0, stop - Tiles::BLOCK_M);
        llmc_span keys = llmc_keys_seen(&sequence, first, stop - first);
        Work work = {};
        work.batch = batch;
        work.head = head;
        work.first_row = stop - Tiles::BLOCK_M;
        work.end = keys.end;
        work.begin = next_block(work, keys.begin / BLOCK_N * BLOCK_N);
        return work;
    }

    template <typename Hook>
    __device__ void stream(const Work &work, Hook after_each_block) {
        int kv_head = work.head / in.heads_per_kv_head();
        for (int key = work.begin; key < work.end; key = next_block(work, key + BLOCK_N)) {
            this->send_block(KEYS, work.batch, kv_head, key);
            this->send_block(VALUES, work.batch, kv_head, key);
            after_each_block();
        }
    }

    // Where this warpgroup's own keys end; the blocks from there to work.end are for later ones.
    __device__ int group_end(const Work &work) const {
        int stop = this->group_row(work) + GROUP_ROWS;
        return stop > 0 ? min(work.end, stop + in.earlier_keys()) : 0;
    }

    // Skips the blocks before this warpgroup's window, and returns the next.
    __device__ int skip_to_window(const Work &work) {
        int begin = min(work.end, this->group_row(work) + in.earlier_keys() + 1 - in.window);
        int key = work.begin;
        for (; key + BLOCK_N <= begin; key = next_block(work, key + BLOCK_N)) this->skip_block();
        return key;
    }

    __device__ void skip_from(const Work &work, int key) {
        for (; key < work.end; key = next_block(work, key + BLOCK_N)) this->skip_block();
    }

    __device__ bool is_query(int row) const { return row >= 0 && row < int(in.op.query_length); }

    __device__ llmc_span keys_seen(const Work &work, int half) const {
        llmc_sequence sequence = llmc_sequence_of(&in.op, work.batch);
        int row = this->own_row(work, half);
        return is_query(row) ? llmc_keys_seen(&sequence, row, 1) : llmc_span{0, 0};
    }

    // The key mask's bits for this lane's columns of a block.
    __device__ uint32_t allowed_keys(const Work &work, int key) const {
        if (!in.op.key_mask) return ~0u;
        uint32_t word = __ldg(in.key_words(work.batch, key) + lane_index() % 4);
        return BLOCK_N == 128 ? word : word >> key % 128 / 4 | 0xffff0000u;
    }
};

} // namespace llmc::sm90
