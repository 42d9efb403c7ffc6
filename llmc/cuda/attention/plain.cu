// Attention and its gradients in fp32 arithmetic, for any type, head size and alignment: the tiling
// and online softmax of FlashAttention (Dao et al., 2022), without tensor cores.
//
// A block owns 64 rows by 64 elements of a result, and takes the other side 64 rows at a time.
// Heads wider than 64 take several blocks, each of which computes the whole scores.
#include <cfloat>

#include "llmc/cuda/attention/portable.cuh"
#include "llmc/cuda/attention/rows.cuh"
#include "llmc/cuda/attention/visibility.h"
#include "llmc/cuda/vector.cuh"

namespace llmc {
namespace {

constexpr int TILE = 64;
constexpr int SIDE = 16; // the block's threads form a square
constexpr int THREADS = SIDE * SIDE;
constexpr int OWN = TILE / SIDE;

__device__ inline int own_row(int r) { return r * SIDE + threadIdx.x / SIDE; }
__device__ inline int own_column(int c) { return c * SIDE + threadIdx.x % SIDE; }

// One thread's part of a [TILE, TILE] matrix.
struct Fragment {
    float at[OWN][OWN] = {};

    template <typename Visit>
    __device__ void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < OWN * OWN; i++) visit(at[i / OWN][i % OWN], i / OWN, i % OWN);
    }
};

// The square of `rows` from element `first` on, with zeros past their ends.
template <typename T>
__device__ inline Fragment read(const Rows<T> &rows, int64_t first, int64_t head_size) {
    Fragment fragment;
    fragment.each([&](float &value, int r, int c) {
        int64_t element = first + own_column(c);
        if (own_row(r) < rows.count && element < head_size) value = rows[own_row(r)][element];
    });
    return fragment;
}

template <typename T>
__device__ inline void write(const Rows<T> &rows, int64_t first, int64_t head_size,
                             Fragment fragment) {
    fragment.each([&](float value, int r, int c) {
        int64_t element = first + own_column(c);
        if (own_row(r) < rows.count && element < head_size) rows[own_row(r)][element] = T(value);
    });
}

// sums += left * right, or left * right^T. The whole block calls it.
__device__ inline void add_product(Fragment &sums, Fragment left, Fragment right,
                                   bool transpose_right) {
    __shared__ float a[TILE][TILE + 1], b[TILE][TILE + 1];
    left.each([&](float value, int r, int c) { a[own_row(r)][own_column(c)] = value; });
    right.each([&](float value, int r, int c) {
        (transpose_right ? b[own_column(c)][own_row(r)] : b[own_row(r)][own_column(c)]) = value;
    });
    __syncthreads();
    Fragment product; // summed apart, so that rounding errors grow slowly with the length
#pragma unroll 4
    for (int k = 0; k < TILE; k++) {
        product.each([&](float &sum, int r, int c) {
            sum = fmaf(a[own_row(r)][k], b[k][own_column(c)], sum);
        });
    }
    sums.each([&](float &sum, int r, int c) { sum += product.at[r][c]; });
    __syncthreads();
}

// left * right^T over the whole head
template <typename T>
__device__ inline Fragment dots(const Rows<T> &left, const Rows<T> &right, int64_t head_size) {
    Fragment sums;
    for (int64_t first = 0; first < head_size; first += TILE) {
        add_product(sums, read(left, first, head_size), read(right, first, head_size), true);
    }
    return sums;
}

// A block's part of a result [batch, length, heads, head_size].
struct Place {
    int64_t batch, head, element;
    int row;

    __host__ __device__ static int64_t count(const llmc_attention &a, int64_t heads,
                                             int64_t length) {
        return a.batch * heads * llmc_ceil_div(length, TILE) * llmc_ceil_div(a.head_size, TILE);
    }

    __device__ Place(const llmc_attention &a, int64_t heads, int64_t length, int64_t index) {
        int64_t slices = llmc_ceil_div(a.head_size, TILE), tiles = llmc_ceil_div(length, TILE);
        element = index % slices * TILE;
        row = int(index / slices % tiles * TILE);
        head = index / slices / tiles % heads;
        batch = index / slices / tiles / heads;
    }
};

// TILE queries of one head against TILE keys.
template <typename T>
struct ScoreTile {
    const llmc_attention &a;
    llmc_sequence sequence;
    int64_t batch, head, kv_head;
    int query, key;

    __device__ ScoreTile(const llmc_attention &attention, int64_t of_batch, int64_t of_head,
                         int first_query, int first_key)
        : a(attention), sequence(llmc_sequence_of(&a, of_batch)), batch(of_batch), head(of_head),
          kv_head(head / (a.heads / a.kv_heads)), query(first_query), key(first_key) {}

    __device__ Rows<T> queries(const llmc_heads &heads) const {
        return Rows<T>(heads, batch, head, sequence.queries).from(query);
    }
    __device__ Rows<T> keys(const llmc_heads &heads) const {
        return Rows<T>(heads, batch, kv_head, sequence.keys).from(key);
    }
    __device__ int64_t statistic(int i) const {
        return statistics_offset(a, batch, head) + query + i;
    }
    __device__ bool has_query(int i) const { return query + i < sequence.queries; }

    __device__ bool sees(int i, int j) const {
        llmc_span seen = llmc_keys_seen(&sequence, query + i, 1);
        return seen.begin <= key + j && key + j < seen.end &&
               !llmc_key_is_hidden(&sequence, key + j);
    }

    // Calls visit() with `key` at each tile of keys that the queries see.
    template <typename Visit>
    __device__ void each_key_tile(Visit visit) {
        llmc_span seen = llmc_keys_seen(&sequence, query, TILE);
        for (key = seen.begin; key < seen.end; key += TILE) visit();
    }

    // Rounded by itself, so that both passes get the same bits.
    __device__ float scaled(float dot) const { return __fmul_rn(dot, a.scale); }

    // Turns q . k into p, and dout . v into the gradient of q . k.
    __device__ void differentiate(int i, int j, float delta, float &dot, float &gradient) const {
        bool seen = sees(i, j);
        dot = seen ? expf(scaled(dot) - a.log_sum_exp[statistic(i)]) : 0;
        gradient = seen ? dot * (gradient - delta) * a.scale : 0;
    }
};

template <typename T>
__device__ inline void compute_out(const llmc_attention &a, Place place) {
    ScoreTile<T> m(a, place.batch, place.head, place.row, 0);
    Fragment out;
    float row_max[OWN], sum[OWN];
#pragma unroll
    for (int r = 0; r < OWN; r++) row_max[r] = -FLT_MAX, sum[r] = 0;
    m.each_key_tile([&] {
        Fragment p = dots(m.queries(a.q), m.keys(a.k), a.head_size);
        float new_max[OWN] = {}, rescale[OWN];
        p.each([&](float &score, int r, int c) {
            score = m.sees(own_row(r), own_column(c)) ? m.scaled(score) : -INFINITY;
            new_max[r] = fmaxf(c == 0 ? row_max[r] : new_max[r], score);
        });
#pragma unroll
        for (int r = 0; r < OWN; r++) {
            new_max[r] = warp_max<SIDE>(new_max[r]);
            rescale[r] = expf(row_max[r] - new_max[r]);
            row_max[r] = new_max[r];
            sum[r] *= rescale[r];
        }
        p.each([&](float &score, int r, int) { sum[r] += score = expf(score - row_max[r]); });
        out.each([&](float &value, int r, int) { value *= rescale[r]; });
        add_product(out, p, read(m.keys(a.v), place.element, a.head_size), false);
    });
#pragma unroll
    for (int r = 0; r < OWN; r++) {
        sum[r] = warp_sum<SIDE>(sum[r]);
        if (a.log_sum_exp && place.element + own_column(0) == 0 && m.has_query(own_row(r))) {
            a.log_sum_exp[m.statistic(own_row(r))] = row_max[r] + logf(sum[r]);
        }
    }
    out.each([&](float &value, int r, int) { value = sum[r] == 0 ? 0 : value / sum[r]; });
    write(m.queries(a.out), place.element, a.head_size, out);
}

template <typename T>
__device__ inline void compute_dq(const llmc_attention &a, Place place, float *deltas) {
    ScoreTile<T> m(a, place.batch, place.head, place.row, 0);
    // The diagonal of dout * out^T, summed just as dout * v^T is: where one key has all the weight,
    // the two cancel exactly.
    Fragment squares = dots(m.queries(a.dout), m.queries(a.out), a.head_size);
    float delta[OWN];
#pragma unroll
    for (int r = 0; r < OWN; r++) {
        bool on_diagonal = own_row(r) == own_column(r);
        delta[r] = warp_sum<SIDE>(on_diagonal ? squares.at[r][r] : 0);
        if (on_diagonal && place.element == 0 && m.has_query(own_row(r))) {
            deltas[m.statistic(own_row(r))] = delta[r];
        }
    }
    Fragment dq;
    m.each_key_tile([&] {
        Fragment p = dots(m.queries(a.q), m.keys(a.k), a.head_size);
        Fragment ds = dots(m.queries(a.dout), m.keys(a.v), a.head_size);
        ds.each([&](float &gradient, int r, int c) {
            m.differentiate(own_row(r), own_column(c), delta[r], p.at[r][c], gradient);
        });
        add_product(dq, ds, read(m.keys(a.k), place.element, a.head_size), false);
    });
    write(m.queries(a.dq), place.element, a.head_size, dq);
}

// Here the scores are transposed: rows are keys.
template <typename T>
__device__ inline void compute_dkdv(const llmc_attention &a, Place place, const float *deltas) {
    int64_t group = a.heads / a.kv_heads;
    ScoreTile<T> m(a, place.batch, place.head * group, 0, place.row);
    llmc_span seen_by = llmc_queries_seeing(&m.sequence, m.key, TILE);
    Fragment dk, dv;
    for (; m.head < (place.head + 1) * group; m.head++) {
        for (m.query = seen_by.begin; m.query < seen_by.end; m.query += TILE) {
            Fragment p = dots(m.keys(a.k), m.queries(a.q), a.head_size);
            Fragment ds = dots(m.keys(a.v), m.queries(a.dout), a.head_size);
            ds.each([&](float &gradient, int r, int c) {
                float delta = m.has_query(own_column(c)) ? deltas[m.statistic(own_column(c))] : 0;
                m.differentiate(own_column(c), own_row(r), delta, p.at[r][c], gradient);
            });
            add_product(dv, p, read(m.queries(a.dout), place.element, a.head_size), false);
            add_product(dk, ds, read(m.queries(a.q), place.element, a.head_size), false);
        }
    }
    write(m.keys(a.dk), place.element, a.head_size, dk);
    write(m.keys(a.dv), place.element, a.head_size, dv);
}

enum class Result { OUT, DQ, DKDV };

template <typename T, Result RESULT>
__global__ void __launch_bounds__(THREADS)
    plain_attention_kernel(const __grid_constant__ llmc_attention a, int64_t heads, int64_t length,
                           float *deltas) {
    for (int64_t index = blockIdx.x; index < Place::count(a, heads, length); index += gridDim.x) {
        Place place(a, heads, length, index);
        if constexpr (RESULT == Result::OUT) compute_out<T>(a, place);
        if constexpr (RESULT == Result::DQ) compute_dq<T>(a, place, deltas);
        if constexpr (RESULT == Result::DKDV) compute_dkdv<T>(a, place, deltas);
    }
}

template <Result RESULT>
llmc_status compute(const llmc_context *context, const llmc_attention &a, llmc_error *error) {
    if (a.key_length > LLMC_LONGEST_SEQUENCE) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "attention: key_length is %lld, and a GPU takes at most %d",
                         (long long)a.key_length, LLMC_LONGEST_SEQUENCE);
    }
    int64_t heads = RESULT == Result::DKDV ? a.kv_heads : a.heads;
    int64_t length = RESULT == Result::DKDV ? a.key_length : a.query_length;
    Grid grid = {unsigned(llmc_min(Place::count(a, heads, length), INT32_MAX)), THREADS};
    return with_dtype(a.dtype, [&](auto zero) {
        return launch(context, error, "attention", plain_attention_kernel<decltype(zero), RESULT>,
                      grid, a, heads, length, static_cast<float *>(context->workspace));
    });
}

} // namespace

llmc_status plain_attention_forward(const llmc_context *context, const llmc_attention *attention,
                                    llmc_error *error) {
    return compute<Result::OUT>(context, *attention, error);
}

llmc_status plain_attention_backward(const llmc_context *context, const llmc_attention *attention,
                                     llmc_error *error) {
    LLMC_TRY(compute<Result::DQ>(context, *attention, error));
    return compute<Result::DKDV>(context, *attention, error);
}

} // namespace llmc
