// What the forward and dq kernels share: a block holds queries and streams keys and values.
#pragma once

#include "llmc/cuda/attention/fragments.cuh"

namespace llmc::mma {

// There are RESIDENT_TILES tiles [BLOCK_M, HEAD_DIM], and a stage is a key and a value tile.
template <typename Base, int RESIDENT_TILES>
struct QueryShape : Base {
    static constexpr int BLOCK_M = Base::WARPS * Base::WARP_ROWS;
    static constexpr int RESIDENT_TILE_BYTES = BLOCK_M * Base::PITCH;
    static constexpr int STAGE_BYTES = 2 * Base::STEP_TILE_BYTES;
    using Memory =
        typename Base::template Layout<STAGE_BYTES, 0, RESIDENT_TILES * RESIDENT_TILE_BYTES>;
};

template <typename S>
class QueryTile {
  public:
    using T = typename S::T;

    __device__ QueryTile(const llmc_attention &attention, llmc_tile_order order)
        : attention_(attention), warp_(warp_index()) {
        llmc_tile_id id = llmc_tile_at(order, blockIdx.x);
        batch_ = id.head / uint32_t(attention.heads);
        head_ = id.head % uint32_t(attention.heads);
        first_ = (order.tiles - 1 - id.rank) * S::BLOCK_M;
        sequence_ = llmc_sequence_of(&attention, batch_);
        keys_ = llmc_blocks_over(llmc_keys_seen(&sequence_, first_, S::BLOCK_M), S::BLOCK_N);
    }

    __device__ int head_size() const { return int(attention_.head_size); }

    // Starts to copy the block's rows of `heads` into resident tile `index`.
    __device__ void copy_resident(int index, const llmc_heads &heads) const {
        copy_resident_rows<S>(resident_tile(index), head_rows(heads).from(first_), head_size());
    }

    __device__ uint32_t warp_tile(int index) const {
        return resident_tile(index) + warp_ * S::WARP_ROWS * S::PITCH;
    }

    __device__ Rows<T> warp_rows(const llmc_heads &heads) const {
        return head_rows(heads).from(warp_first());
    }

    __device__ float *warp_statistics(float *all) const {
        return all + statistics_offset(attention_, batch_, head_) + warp_first();
    }

    __device__ auto start_keys() const {
        uint32_t kv_head = head_ / (uint32_t(attention_.heads) / uint32_t(attention_.kv_heads));
        Source<S> k(Rows<T>(attention_.k, batch_, kv_head, sequence_.keys).from(keys_.first),
                    head_size());
        Source<S> v(Rows<T>(attention_.v, batch_, kv_head, sequence_.keys).from(keys_.first),
                    head_size());
        auto copy_next = [k, v](uint32_t stage) mutable {
            k.template copy_to<S::BLOCK_N>(stage);
            v.template copy_to<S::BLOCK_N>(stage + S::STEP_TILE_BYTES);
            k.own = k.own.from(S::BLOCK_N);
            v.own = v.own.from(S::BLOCK_N);
        };
        return start_pipeline<S>(dynamic_shared_address(), keys_.count, copy_next);
    }

    // Calls use(key tile, value tile, mask) for the steps in which this warp sees a key.
    template <typename Keys, typename Use>
    __device__ void each_visible_step(Keys &pipeline, Use use) const {
        llmc_span row_sees =
            llmc_keys_seen(&sequence_, warp_first() + lane_index() % S::WARP_ROWS, 1);
        pipeline.run([&](int step, uint32_t stage, auto refill) {
            refill();
            int first_key = keys_.first + step * S::BLOCK_N;
            Mask<S> mask(row_sees, first_key);
            if (attention_.key_mask) hide_masked_keys(mask, first_key);
            if (!mask.hides_all()) use(stage, stage + S::STEP_TILE_BYTES, mask);
        });
    }

  private:
    __device__ static uint32_t resident_tile(int index) {
        return dynamic_shared_address() + S::Memory::RESIDENT_AT + index * S::RESIDENT_TILE_BYTES;
    }

    __device__ int warp_first() const { return first_ + warp_ * S::WARP_ROWS; }

    __device__ Rows<T> head_rows(const llmc_heads &heads) const {
        return {heads, batch_, head_, sequence_.queries};
    }

    __device__ void hide_masked_keys(Mask<S> &mask, int first_key) const {
#pragma unroll
        for (int w = 0; w < Mask<S>::WORDS; w++) {
            bool hidden = llmc_key_is_hidden(&sequence_, first_key + w * 32 + lane_index());
            mask.visible[w] &= ~__ballot_sync(ALL_LANES, hidden);
        }
    }

    const llmc_attention &attention_;
    uint32_t batch_, head_;
    int warp_, first_;
    llmc_sequence sequence_;
    llmc_blocks keys_;
};

} // namespace llmc::mma
