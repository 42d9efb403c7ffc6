// The table of operations that a back end fills. The model is written against this alone.
//
// Activations and weights have the operation's `dtype` (fp32 or bf16), gradients of weights are
// fp32, and matrices are dense and row-major. With `accumulate`, gradients of weights are added
// to; otherwise they are overwritten. Each of them is optional: with NULL, as for a frozen tensor,
// the work for it is skipped. The operations of ops.h arrive checked, with every default filled in,
// from llmc/api/ or from the model.
#ifndef LLMC_BACKEND_H
#define LLMC_BACKEND_H

#include "llmc/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

// Row r is token r % length of its sequence. Its position is that, plus `first`, less its
// document's start.
typedef struct llmc_positions {
    int64_t length;
    int64_t first;
    const int32_t *document_starts; // [rows], optional
} llmc_positions;

// out[r] = token_scale * token_table[tokens[r]] + position_table[position of r]
typedef struct llmc_embedding {
    llmc_dtype dtype;
    int64_t rows, width, vocabulary;
    const int32_t *tokens; // [rows], all in range
    llmc_positions positions;
    const void *token_table;    // [vocabulary, width]
    const void *position_table; // optional
    float token_scale;
    void *out; // [rows, width]

    const void *dout;
    float *dtoken_table, *dposition_table; // always added to
} llmc_embedding;

// A matrix in FP8 with one scale: E4M3, but E5M2 for a gradient. Its width is a multiple of 16.
typedef struct llmc_fp8_matrix {
    void *values;
    int64_t stride; // between rows
    float *unscale; // one value, aligned to 16 bytes: what undoes the scaling
} llmc_fp8_matrix;

// sum = x + branch, rounded to dtype; out = norm(sum) * (weight_offset + weight) + bias
typedef struct llmc_norm {
    llmc_dtype dtype;
    bool layer_norm; // subtract the mean first; otherwise RMSNorm
    int64_t rows, width;
    float epsilon;
    const void *x;      // backward: what was normalized, that is the forward pass's sum
    const void *branch; // optional; may be `out`
    void *sum;          // written with a branch; may be `x`
    const void *weight;
    float weight_offset; // added in fp32, since bf16 would lose a small weight beside 1
    const void *bias;    // optional
    void *out;
    float *statistics; // [rows, 2]: mean (0 for RMSNorm) and 1 / deviation; backward reads it

    const void *dout;
    const void *dresidual; // optional, added to dx
    void *dx;              // may be `dresidual` or `dout`
    float *dweight, *dbias;
    bool accumulate;

    // Optional, with bf16 on a back end that has FP8: for the linear layers around the norm.
    llmc_fp8_matrix out_fp8; // in place of `out`; a row may start where that of `branch` does
    llmc_fp8_matrix dx_fp8;  // beside dx, which must then not be `dout`
    float *dx_sums;          // with dx_fp8, [width]: the gradient of a bias that was added to x
} llmc_norm;

typedef enum llmc_activation {
    LLMC_ACTIVATION_NONE = 0,
    LLMC_ACTIVATION_GELU,   // the tanh form
    LLMC_ACTIVATION_SWIGLU, // a row holds all gates, then all values: silu(gate) * value
    LLMC_ACTIVATION_GEGLU,  // likewise: gelu(gate) * value
} llmc_activation;

static inline bool llmc_is_gated(llmc_activation activation) {
    return activation == LLMC_ACTIVATION_SWIGLU || activation == LLMC_ACTIVATION_GEGLU;
}

enum { LLMC_MAX_LORA_PARTS = 3 }; // q, k and v

typedef struct llmc_lora_part {
    int64_t first_output, outputs; // the layer's outputs that it adds to
    const void *b;                 // [outputs, rank]
    float *db;
} llmc_lora_part;

// A low-rank adapter on a linear layer, with a part for each of the matrices that the layer packs.
// Part i has rows [i * rank, (i + 1) * rank) of `a`, and those columns of `hidden` and `dhidden`.
//
//     hidden = scale * in * a^T       out += hidden * b^T
//     dhidden = scale * dout * b      din += dhidden * a
//     db = dout^T * hidden            da = dhidden^T * in
typedef struct llmc_lora {
    int32_t parts; // 0: no adapter
    int64_t rank;
    float scale;
    llmc_lora_part part[LLMC_MAX_LORA_PARTS];
    const void *a; // [parts * rank, inputs]
    float *da;     // backward needs it, and each db
    void *hidden;  // [rows, parts * rank]: forward writes, and backward reads
    void *dhidden; // likewise shaped: backward's scratch
} llmc_lora;

static inline int64_t llmc_lora_width(const llmc_lora *lora) { return lora->parts * lora->rank; }

// out = in * weight^T + bias, and then at most one of: activated = activation(out as stored);
// out += residual; or rope_forward on out.
typedef struct llmc_linear_forward {
    llmc_dtype dtype;
    int64_t rows, inputs, outputs;
    const void *in;     // [rows, inputs]
    const void *weight; // [outputs, inputs]
    const void *bias;   // optional
    void *out;          // [rows, outputs]
    bool out_is_f32;    // for logits; excludes a bias and those three
    llmc_activation activation;
    void *activated; // [rows, outputs], or half as wide with a gate
    llmc_lora lora;
    const void *residual;         // [rows, outputs], apart from `out`
    const struct llmc_rope *rope; // its qkv is `out`
} llmc_linear_forward;

// The gradients of a linear layer, carried on through the activation that made its input.
typedef struct llmc_linear_backward {
    llmc_dtype dtype;
    int64_t rows, inputs, outputs;
    const void *dout; // [rows, outputs]
    void *in;         // [rows, inputs]
    const void *weight;
    llmc_activation activation; // in = activation(preactivation)
    const void *preactivation;  // [rows, inputs], or twice as wide with a gate
    bool recompute_in;          // `in` was not kept: write it from `preactivation` first
    void *din;                  // with an activation, the gradient of `preactivation`
    float *dweight, *dbias;
    bool accumulate;
    llmc_lora lora;
} llmc_linear_backward;

// out = x, or activation(x), in FP8
typedef struct llmc_fp8_cast {
    int64_t rows, columns; // of `out`
    const void *x;         // bf16
    bool is_gradient;
    llmc_fp8_matrix out;
    // If set, this repeats what fp8_forward left in `activated`, and out.unscale is from then.
    llmc_activation activation;
    float *column_sums; // optional: the gradient of the bias, where x is a layer's dout
    bool accumulate;
} llmc_fp8_cast;

// A linear layer whose products are taken in FP8. It casts the weight, and its results are bf16
// except where they go through an activation to the next such layer. A bias's gradient is summed by
// whatever casts `dout`, before the rounding.
typedef struct llmc_fp8_linear {
    int64_t rows, inputs, outputs;
    llmc_fp8_matrix in;
    const void *weight;
    float *weight_unscale; // as in llmc_fp8_matrix
    void *kept_weight;     // optional, a byte for each weight: forward leaves backward its cast
    const void *bias;      // optional
    void *out;
    llmc_activation after; // forward also writes activated = after(out as stored)
    llmc_fp8_matrix activated;

    llmc_fp8_matrix dout;
    void *din;
    float *dweight;
    llmc_activation before; // in = before(preactivation); these three then replace `din`
    const void *preactivation;
    llmc_fp8_matrix dpreactivation;
    float *dpreactivation_sums; // optional: the gradient of the bias of the layer before
    bool accumulate;
} llmc_fp8_linear;

enum { LLMC_MAX_HEAD_SIZE = 512 }; // of a model; the GPU's q/k norm keeps a head in shared memory

// Rotary positions on the q and k heads of packed [rows, (heads + 2 * kv_heads) * head_size],
// after an optional RMSNorm of each head. Element i pairs with i + head_size / 2.
typedef struct llmc_rope {
    llmc_dtype dtype;
    int64_t rows, heads, kv_heads, head_size;
    llmc_positions positions;
    const float *rotations;          // [positions, head_size / 2, 2]: cosine and sine
    const void *q_weight, *k_weight; // [head_size]: both, or neither for no norm
    float weight_offset;             // as in llmc_norm
    float epsilon;
    void *qkv;      // in place; backward: its gradient, in place
    void *unnormed; // with a norm, [rows, (heads + kv_heads) * head_size]: forward writes
    float *dq_weight, *dk_weight;
    bool accumulate;
} llmc_rope;

// With g = gradient * gradient_scale: the moments move, then
// w -= learning_rate * (m / correction1 / (sqrt(v / correction2) + epsilon) + weight_decay * w)
typedef struct llmc_adamw {
    llmc_dtype dtype;
    int64_t count;
    void *weights;
    // Optional. With it, w is the master and `weights` its nearest value. Without it, bf16 weights
    // are rounded by llmc_round_stochastically with llmc_random(rounding_key, first_index + i).
    float *master;
    const float *gradients;
    float *first_moment, *second_moment;
    float learning_rate, beta1, beta2, correction1, correction2, epsilon, weight_decay;
    float gradient_scale;
    uint64_t rounding_key;
    int64_t first_index;
} llmc_adamw;

// One of Muon's matrices, with the fields of llmc_adamw.
typedef struct llmc_muon_matrix {
    void *weights;
    float *master;
    const float *gradients;
    float *momentum;
    int64_t first_index;
    bool tall; // it is [columns, rows]
} llmc_muon_matrix;

enum { LLMC_MAX_MUON_BATCH = 64 };

// For each matrix, with g = gradient * gradient_scale: m = beta * m + (1 - beta) * g, then
// w -= learning_rate * (update_scale * orthogonalize(beta * m + (1 - beta) * g) + weight_decay * w)
// newton_schulz.h has the iteration, and the workspace's size.
typedef struct llmc_muon {
    llmc_dtype dtype;
    int64_t rows, columns; // rows <= columns
    int64_t count;
    llmc_muon_matrix matrices[LLMC_MAX_MUON_BATCH];
    float learning_rate, beta, update_scale, weight_decay;
    float gradient_scale;
    uint64_t rounding_key;
} llmc_muon;

// out[i] = mean + deviation * llmc_random_normal(key, first_index + i), as one fused multiply-add
typedef struct llmc_fill {
    llmc_dtype dtype;
    int64_t count;
    void *out;
    float mean, deviation;
    uint64_t key;
    int64_t first_index;
} llmc_fill;

typedef struct llmc_convert {
    int64_t count;
    llmc_dtype from_dtype, to_dtype;
    const void *from;
    void *to;            // may be `from`, with the same type
    const float *factor; // optional, one value: applied in fp32
} llmc_convert;

// A matrix in QLoRA's format, as llmc/nf4.h lays it out.
typedef struct llmc_nf4 {
    llmc_dtype dtype;
    int64_t count;
    void *values;
    uint8_t *packed;
    // [blocks]. Quantizing writes these and the codes; the caller makes the rest of `packed`.
    float *absmax;
} llmc_nf4;

typedef struct llmc_copy_rows {
    int64_t rows;
    size_t row_bytes, from_pitch, to_pitch; // all in bytes
    const void *from;
    void *to;
} llmc_copy_rows;

// out[0] = sum of values, or of their squares, accumulated in double precision
typedef struct llmc_sum {
    int64_t count;
    const float *values;
    bool squares;
    bool accumulate;
    double *out;
} llmc_sum;

// The largest shapes that a model gives to the operations above.
typedef struct llmc_layer_shape {
    llmc_dtype dtype;
    int64_t rows, width, head_size;
} llmc_layer_shape;

// Workspace sizes. They are plain C in every build, so that memory is planned without a GPU.
typedef struct llmc_sizing {
    size_t (*layers)(const llmc_device_info *, const llmc_layer_shape *);
    // NULL where there is no FP8. It covers the casts of the layer's `in` and `dout` too.
    size_t (*fp8_linear)(const llmc_device_info *, const llmc_fp8_linear *);
    size_t (*attention)(const llmc_device_info *, const llmc_attention *);
    size_t (*cross_entropy)(const llmc_device_info *, const llmc_stored_logits *,
                            const llmc_loss *);
    // Above workspace_limit when even the smallest tiles do not fit in it.
    size_t (*linear_cross_entropy)(const llmc_device_info *, const llmc_linear_logits *,
                                   const llmc_loss *);
} llmc_sizing;

extern const llmc_sizing llmc_cpu_sizing, llmc_cuda_sizing;

static inline const llmc_sizing *llmc_sizing_for(const llmc_device_info *info) {
    return info->kind == LLMC_DEVICE_CUDA ? &llmc_cuda_sizing : &llmc_cpu_sizing;
}

// llmc_linear_logits.workspace_limit, with its default in place of 0.
static inline size_t llmc_head_workspace_limit(size_t given, llmc_head_mode mode, bool gradients) {
    return given ? given : (size_t)(mode == LLMC_HEAD_FUSED && gradients ? 1024 : 128) << 20;
}

// A moment in a stream's work. Zeroed, it is new; it may be set again and again.
typedef struct llmc_mark {
    void *event;    // a GPU's
    double seconds; // a CPU's
} llmc_mark;

typedef struct llmc_backend {
    void (*close)(llmc_device *);
    llmc_status (*free_bytes)(llmc_device *, uint64_t *bytes, llmc_error *);
    llmc_status (*check)(llmc_device *, llmc_error *);
    llmc_status (*allocate)(llmc_device *, size_t bytes, void **memory, llmc_error *);
    void (*free)(llmc_device *, void *memory);
    // Host memory that the device copies to and from at full speed. An operation may also take it
    // in place of the device's own, and then reads and writes it across the bus.
    llmc_status (*allocate_host)(llmc_device *, size_t bytes, void **memory, llmc_error *);
    void (*free_host)(llmc_device *, void *memory);
    llmc_status (*upload)(const llmc_context *, void *to, const void *from, size_t bytes,
                          llmc_error *);
    llmc_status (*download)(const llmc_context *, void *to, const void *from, size_t bytes,
                            llmc_error *);
    llmc_status (*set_bytes)(const llmc_context *, void *to, int value, size_t bytes, llmc_error *);
    llmc_status (*synchronize)(const llmc_context *, llmc_error *);

    llmc_status (*fill)(const llmc_context *, const llmc_fill *, llmc_error *);
    llmc_status (*convert)(const llmc_context *, const llmc_convert *, llmc_error *);
    llmc_status (*nf4_quantize)(const llmc_context *, const llmc_nf4 *, llmc_error *);
    llmc_status (*nf4_dequantize)(const llmc_context *, const llmc_nf4 *, llmc_error *);
    llmc_status (*copy_rows)(const llmc_context *, const llmc_copy_rows *, llmc_error *);
    llmc_status (*sum)(const llmc_context *, const llmc_sum *, llmc_error *);
    llmc_status (*adamw)(const llmc_context *, const llmc_adamw *, llmc_error *);
    llmc_status (*muon)(const llmc_context *, const llmc_muon *, llmc_error *);

    llmc_status (*embedding_forward)(const llmc_context *, const llmc_embedding *, llmc_error *);
    llmc_status (*embedding_backward)(const llmc_context *, const llmc_embedding *, llmc_error *);
    llmc_status (*norm_forward)(const llmc_context *, const llmc_norm *, llmc_error *);
    llmc_status (*norm_backward)(const llmc_context *, const llmc_norm *, llmc_error *);
    llmc_status (*linear_forward)(const llmc_context *, const llmc_linear_forward *, llmc_error *);
    llmc_status (*linear_backward)(const llmc_context *, const llmc_linear_backward *,
                                   llmc_error *);
    llmc_status (*fp8_cast)(const llmc_context *, const llmc_fp8_cast *, llmc_error *);
    llmc_status (*fp8_forward)(const llmc_context *, const llmc_fp8_linear *, llmc_error *);
    llmc_status (*fp8_backward)(const llmc_context *, const llmc_fp8_linear *, llmc_error *);
    llmc_status (*rope_forward)(const llmc_context *, const llmc_rope *, llmc_error *);
    llmc_status (*rope_backward)(const llmc_context *, const llmc_rope *, llmc_error *);

    llmc_status (*attention_forward)(const llmc_context *, const llmc_attention *, llmc_error *);
    llmc_status (*attention_backward)(const llmc_context *, const llmc_attention *, llmc_error *);
    // Optional: attention_backward on a packed qkv, then rope_backward on its gradient.
    llmc_status (*attention_rope_backward)(const llmc_context *, const llmc_attention *,
                                           const llmc_rope *, llmc_error *);
    llmc_status (*softmax_forward)(const llmc_context *, const llmc_softmax *, llmc_error *);
    llmc_status (*softmax_backward)(const llmc_context *, const llmc_softmax *, llmc_error *);
    llmc_status (*cross_entropy)(const llmc_context *, const llmc_stored_logits *,
                                 const llmc_loss *, llmc_error *);
    llmc_status (*linear_cross_entropy)(const llmc_context *, const llmc_linear_logits *,
                                        const llmc_loss *, llmc_error *);
    // Optional: the same with the gradients' two matmuls in FP8, where that fits in the workspace
    // that was planned for the one above. The loss is as exact.
    llmc_status (*fp8_linear_cross_entropy)(const llmc_context *, const llmc_linear_logits *,
                                            const llmc_loss *, llmc_error *);

    // Optional, all four. What is queued on the stream that begin_capture makes does not run, but
    // becomes a graph. end_capture destroys that stream; with a NULL `graph`, it drops the work.
    llmc_status (*begin_capture)(llmc_device *, void **stream, llmc_error *);
    llmc_status (*end_capture)(const llmc_context *, void **graph, llmc_error *);
    llmc_status (*launch_graph)(const llmc_context *, void *graph, llmc_error *);
    void (*free_graph)(llmc_device *, void *graph);

    // Optional, both. `fork` gives a second stream, which starts where the context's has got to and
    // then runs beside it. After `join`, the context's stream waits for all that was queued there.
    llmc_status (*fork)(const llmc_context *, void **stream, llmc_error *);
    llmc_status (*join)(const llmc_context *, llmc_error *);

    // For profiles. Setting a mark does not wait; measuring waits for the stream to reach `to`.
    llmc_status (*set_mark)(const llmc_context *, llmc_mark *, llmc_error *);
    llmc_status (*seconds_between)(const llmc_context *, const llmc_mark *from, const llmc_mark *to,
                                   double *seconds, llmc_error *);
    // These four are optional.
    void (*free_mark)(llmc_device *, llmc_mark *);
    void (*begin_range)(const char *name); // of the calling thread, for the vendor's profiler
    void (*end_range)(void);
    double (*bytes_per_second)(llmc_device *); // the memory's rating; 0 if it is not known
} llmc_backend;

// A back end's own device struct starts with this one.
struct llmc_device {
    const llmc_backend *backend;
    llmc_device_info info;
};

// What the host can still allocate, counting the page cache as free.
uint64_t llmc_host_available_bytes(void);

#ifdef __cplusplus
}
#endif
#endif
