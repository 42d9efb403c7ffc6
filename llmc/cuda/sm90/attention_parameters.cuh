// What Hopper's attention kernels are told: about the call, and about each tile.
#pragma once

#include "llmc/cuda/attention/visibility.h"
#include "llmc/cuda/sizing.h"
#include "llmc/cuda/sm90/tma.cuh"

namespace llmc::sm90 {

constexpr int GROUP_ROWS = 64; // of a consumer warpgroup, and of a block of row_terms

struct AttentionParameters {
    CUtensorMap resident[3], streamed[2], results[2];
    llmc_attention op;
    llmc_attention_space space;
    llmc_tile_order order;
    uint32_t *tiles_taken;
    float scale_log2;
    uint32_t zero; // which the compiler cannot know

    __device__ float *row_terms(int batch, int head, int first_query) const {
        int64_t padded = llmc_round_up(op.query_length, GROUP_ROWS);
        return space.row_terms + 2 * ((batch * op.heads + head) * padded + first_query);
    }
    __device__ float *log_sum_exp(int batch, int head) const {
        return op.log_sum_exp + (batch * op.heads + head) * op.query_length;
    }
    // The four words of the 128 keys around `key`; see masks_kernel.
    __device__ const uint32_t *key_words(int batch, int key) const {
        return space.visible_keys + 4 * (batch * llmc_ceil_div(op.key_length, 128) + key / 128);
    }
    template <int KEYS>
    __device__ bool hides_all(int batch, int first_key) const {
        if (!op.key_mask) return false;
        uint4 words = __ldg(reinterpret_cast<const uint4 *>(key_words(batch, first_key)));
        return ((words.x | words.y | words.z | words.w) >> first_key % 128 / 4
                                                               << (32 - KEYS / 4)) == 0;
    }
};

// A tile, as the producer hands it over.
struct alignas(16) Work {
    int batch; // negative: there are no more
    int head, first_row;
    int begin, end; // the streamed rows; `begin` starts a block
};

} // namespace llmc::sm90
