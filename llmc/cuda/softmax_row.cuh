// One row of the softmax, moved in 16-byte chunks whatever its length and alignment.
//
// Chunks follow the output's alignment, so the first may start before the row. A chunk that is not
// wholly visible, or that an input holds misaligned, moves an element at a time.
#pragma once

#include "llmc/cuda/vector.cuh"

namespace llmc::softmax {

// A row that its threads hold in registers.
struct Held {
    using Position = int;
    static constexpr int CHUNKS_PER_THREAD = 4;
    static constexpr bool ONE_SEGMENT = true;
};

// A longer row, read twice.
struct Streamed {
    using Position = int64_t;
    static constexpr int CHUNKS_PER_THREAD = 2;
    static constexpr bool ONE_SEGMENT = false;
};

// Sets of its elements are bits, the first element's lowest.
template <typename T>
struct Chunk {
    static constexpr int SIZE = 16 / sizeof(T), PER_WORD = SIZE / 4;
    static constexpr uint32_t ALL = (1u << SIZE) - 1;
    using Bits = Word<sizeof(T)>;
    uint32_t words[4] = {};

    __device__ static uint32_t word_of(float first, float second) {
        if constexpr (PER_WORD == 1) {
            return __float_as_uint(first);
        } else {
            return pack_pair<T>(first, second);
        }
    }

    __device__ float operator[](int i) const {
        if constexpr (PER_WORD == 1) {
            return __uint_as_float(words[i]);
        } else {
            float2 pair = unpack_pair<T>(words[i / 2]);
            return i % 2 == 0 ? pair.x : pair.y;
        }
    }

    __device__ void read_whole(const T *from) {
        uint4 whole = *reinterpret_cast<const uint4 *>(from);
        words[0] = whole.x, words[1] = whole.y, words[2] = whole.z, words[3] = whole.w;
    }

    __device__ void read_some(const T *from, uint32_t which) {
#pragma unroll
        for (int i = 0; i < SIZE; i++) {
            uint32_t bits = which >> i & 1 ? reinterpret_cast<const Bits *>(from)[i] : 0;
            words[i / PER_WORD] = i % PER_WORD == 0 ? bits : words[i / PER_WORD] | bits << 16;
        }
    }

    __device__ void write(T *to, uint32_t which) const {
        if (which == ALL) {
            *reinterpret_cast<uint4 *>(to) = {words[0], words[1], words[2], words[3]};
        } else if (which != 0) {
#pragma unroll
            for (int i = 0; i < SIZE; i++) {
                Bits bits = Bits(words[i / PER_WORD] >> i % PER_WORD * 16);
                if (which >> i & 1) reinterpret_cast<Bits *>(to)[i] = bits;
            }
        }
    }

    __device__ void keep_only(uint32_t which, float otherwise) {
        uint32_t filler = word_of(otherwise, otherwise);
#pragma unroll
        for (int i = 0; i < SIZE; i++) {
            uint32_t field = uint32_t(Bits(~0u)) << i % PER_WORD * 16;
            uint32_t &word = words[i / PER_WORD];
            if (!(which >> i & 1)) word = (word & ~field) | (filler & field);
        }
    }

    // The elements that lie before position `end`, in a chunk that starts at `first`.
    __device__ static uint32_t before(int end, int first) {
        return (1u << min(max(end - first, 0), SIZE)) - 1;
    }

    // Those of `which` whose byte in the mask is 0.
    __device__ static uint32_t unmasked(const uint8_t *mask, uint32_t which) {
        if (which == ALL && reinterpret_cast<uintptr_t>(mask) % SIZE == 0) {
            Vector<uint8_t, SIZE> bytes = load<SIZE>(mask);
#pragma unroll
            for (int i = 0; i < SIZE; i++) which &= ~(uint32_t(bytes.at[i] != 0) << i);
            return which;
        }
        uint32_t hidden = 0;
#pragma unroll
        for (int i = 0; i < SIZE; i++) hidden |= uint32_t(which >> i & 1 && mask[i]) << i;
        return which & ~hidden;
    }
};

template <typename T, int INPUTS>
struct Tensors {
    const T *inputs[INPUTS];
    T *output;
    bool inputs_align_with_output;
};

// Positions count from the start of the row's first chunk.
template <typename Position>
struct Row {
    int64_t offset;      // of position 0 in the tensors
    const uint8_t *mask; // at position 0; optional
    int begin;
    Position causal_end, end;

    template <typename T>
    __device__ Row(const llmc_softmax &softmax, int64_t row, bool exists, const T *output) {
        begin = int(reinterpret_cast<uintptr_t>(output + row * softmax.keys) % 16 / sizeof(T));
        offset = row * softmax.keys - begin;
        end = exists ? begin + Position(softmax.keys) : 0;
        int64_t matrix = row / softmax.queries, query = row % softmax.queries;
        int64_t later_queries = softmax.causal ? softmax.queries - 1 - query : 0;
        causal_end = later_queries < end ? end - Position(later_queries) : 0;
        mask = softmax.mask;
        if (!mask) return;
        mask += matrix / softmax.heads * softmax.mask_batch_stride +
                matrix % softmax.heads * softmax.mask_head_stride +
                query * softmax.mask_query_stride - begin;
    }
};

// One thread's share of the part of a row that `lanes` threads hold in registers at once.
template <typename T, int INPUTS, typename Kind>
class Segment {
  public:
    using C = Chunk<T>;
    using Position = typename Kind::Position;
    static constexpr int CHUNKS_PER_THREAD = Kind::CHUNKS_PER_THREAD;
    C chunks[CHUNKS_PER_THREAD][INPUTS];
    uint32_t visible[CHUNKS_PER_THREAD];

    __device__ Segment(const Tensors<T, INPUTS> &tensors, const Row<Position> &row, int lane,
                       int lanes)
        : tensors_(tensors), row_(row), own_(lane * C::SIZE), stride_(lanes * C::SIZE) {}

    __device__ int length() const { return CHUNKS_PER_THREAD * stride_; }

    // Reads the segment at `start`, and puts `neutral` in place of the hidden elements.
    __device__ void read(Position start, float neutral) {
        // All whole chunks first, so that no wait for a load comes between two others.
        each_chunk(start, row_.causal_end, [&](int c, Position position, uint32_t which) {
            visible[c] = which;
#pragma unroll
            for (int i = 0; i < INPUTS; i++) {
                if (reads_whole(which)) {
                    chunks[c][i].read_whole(input(i, position));
                } else if (which & 1) { // the diagonal's chunk, which is read later
                    prefetch_to_l2(input(i, position));
                }
            }
        });
        each_chunk(start, row_.causal_end, [&](int c, Position position, uint32_t which) {
            if (which == 0) return;
            if (row_.mask) visible[c] = C::unmasked(row_.mask + position, which);
            if (!reads_whole(which)) {
#pragma unroll
                for (int i = 0; i < INPUTS; i++) chunks[c][i].read_some(input(i, position), which);
            }
            if (visible[c] == C::ALL) return;
#pragma unroll
            for (int i = 0; i < INPUTS; i++) chunks[c][i].keep_only(visible[c], neutral);
        });
    }

    // Writes result(input chunks, element) for the visible elements, and 0 for the others.
    template <typename Result>
    __device__ void write(Position start, Result result) const {
        each_chunk(start, row_.end, [&](int c, Position position, uint32_t which) {
            C out;
            if (visible[c] != 0) {
#pragma unroll
                for (int i = 0; i < C::SIZE; i += C::PER_WORD) {
                    out.words[i / C::PER_WORD] =
                        C::word_of(result(chunks[c], i), result(chunks[c], i + C::PER_WORD - 1));
                }
                if (visible[c] != C::ALL) out.keep_only(visible[c], 0);
            }
            out.write(tensors_.output + row_.offset + position, which);
        });
    }

  private:
    // Calls visit(chunk, its position, its elements that are in the row and before `end`).
    template <typename Visit>
    __device__ void each_chunk(Position start, Position end, Visit visit) const {
        int near_end = int(min(max(end - start, Position(0)), Position(length())));
#pragma unroll
        for (int c = 0; c < CHUNKS_PER_THREAD; c++) {
            int first = own_ + c * stride_;
            uint32_t which = C::before(near_end, first);
            if (c == 0 && start == 0) which &= ~C::before(row_.begin, first);
            visit(c, start + first, which);
        }
    }

    __device__ bool reads_whole(uint32_t which) const {
        return which == C::ALL && tensors_.inputs_align_with_output;
    }

    __device__ const T *input(int i, Position position) const {
        return tensors_.inputs[i] + row_.offset + position;
    }

    const Tensors<T, INPUTS> &tensors_;
    const Row<Position> &row_;
    int own_, stride_;
};

} // namespace llmc::softmax
