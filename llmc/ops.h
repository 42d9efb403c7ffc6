// llmc's kernels on the caller's own buffers: cross-entropy, masked softmax and causal attention.
//
// Conventions, shared with llmc.h:
// - A call returns a status and, when it fails, fills `error` (which may be NULL).
// - A struct that starts with `size` may grow. Zero it, set `size = sizeof(the struct)`, then set
//   what you need: every other field has a useful meaning at zero.
// - Strides count elements. Pointers are in the device's memory unless marked "host".
// - Operations never allocate, and repeat bit for bit. They do not wait for the device, but see
//   counted_rows_bound.
#ifndef LLMC_OPS_H
#define LLMC_OPS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LLMC_API __attribute__((visibility("default")))

typedef enum llmc_status {
    LLMC_OK = 0,
    LLMC_ERROR_ARGUMENT = 1,    // the call itself is wrong
    LLMC_ERROR_FILE = 2,        // the system refused to open, read or write
    LLMC_ERROR_DATA = 3,        // a file or a tensor holds something that it must not
    LLMC_ERROR_MEMORY = 4,      // not enough host or device memory
    LLMC_ERROR_DEVICE = 5,      // no device, or it reported a failure
    LLMC_ERROR_UNSUPPORTED = 6, // valid, but not something that llmc computes
    LLMC_ERROR_NUMERIC = 7,     // a loss or a gradient is not finite
} llmc_status;

typedef struct llmc_error {
    char message[1024];
} llmc_error;

typedef enum llmc_dtype { LLMC_F32 = 0, LLMC_BF16 = 1, LLMC_F16 = 2 } llmc_dtype;

// ---------------------------------------------------------------------------------------------
// Devices

typedef struct llmc_device llmc_device; // one thread at a time

typedef enum llmc_device_kind { LLMC_DEVICE_CPU = 0, LLMC_DEVICE_CUDA = 1 } llmc_device_kind;

typedef struct llmc_device_options {
    size_t size;
    int32_t index; // which GPU
    bool portable; // use the kernels for compute capability 8.0 even where Hopper's would run
    bool tf32;     // let fp32 matmuls round their inputs to TF32
} llmc_device_options;

typedef struct llmc_device_info {
    size_t size;
    llmc_device_kind kind;
    int32_t compute_capability; // 90 for an H100; 0 for a CPU
    int32_t processors;         // multiprocessors, or OpenMP threads
    bool hopper_kernels;
    char name[128];
    uint64_t total_bytes, free_bytes;
} llmc_device_info;

// Open the host's processors, or a GPU. `options` may be NULL. Without a GPU, or in a build
// without CUDA, llmc_cuda_open returns LLMC_ERROR_DEVICE.
LLMC_API llmc_status llmc_cpu_open(const llmc_device_options *options, llmc_device **device,
                                   llmc_error *error);
LLMC_API llmc_status llmc_cuda_open(const llmc_device_options *options, llmc_device **device,
                                    llmc_error *error);
// Accepts NULL. Destroy the device's models first.
LLMC_API void llmc_device_close(llmc_device *device);
// Fills `info`, with the memory that is free now.
LLMC_API llmc_status llmc_device_describe(llmc_device *device, llmc_device_info *info,
                                          llmc_error *error);

// Memory aligned to 256 bytes, for callers with no CUDA code of their own.
LLMC_API llmc_status llmc_device_allocate(llmc_device *device, size_t bytes, void **memory,
                                          llmc_error *error);
// Releases what llmc_device_allocate gave.
LLMC_API void llmc_device_free(llmc_device *device, void *memory);

// Where an operation runs.
typedef struct llmc_context {
    size_t size;
    llmc_device *device;
    void *stream;    // a cudaStream_t; NULL is the default stream
    void *workspace; // aligned to 256 bytes; its contents never matter
    size_t workspace_bytes;
} llmc_context;

// Copy in stream order. The host's buffer is free for reuse, or filled, on return.
LLMC_API llmc_status llmc_upload(const llmc_context *context, void *to, const void *host_from,
                                 size_t bytes, llmc_error *error);
LLMC_API llmc_status llmc_download(const llmc_context *context, void *host_to, const void *from,
                                   size_t bytes, llmc_error *error);
// Wait for the stream, then report as llmc_device_check does.
LLMC_API llmc_status llmc_synchronize(const llmc_context *context, llmc_error *error);
// Report, once and without waiting, a label out of range that a finished GPU kernel met.
LLMC_API llmc_status llmc_device_check(llmc_device *device, llmc_error *error);

// ---------------------------------------------------------------------------------------------
// Cross-entropy
//
// From logits z, u = softcap * tanh(z / softcap) / temperature, p = softmax(u), L = logsumexp(u).
// With class weights w, smoothing e and V classes, a row with label y loses
//     (1 - e) * w[y] * (L - u[y])  +  e / V * sum_j w[j] * (L - u[j])  +  z_loss * L * L.
// One call gives the outputs asked for and the gradients asked for.

#define LLMC_IGNORE_INDEX (-100)
#define LLMC_SAVED_ROW_BYTES 32

typedef enum llmc_reduction {
    // Over the sum of w[y] of the counted rows; the z-loss term and soft labels over their number.
    // A mean over nothing is 0, with zero gradients.
    LLMC_REDUCTION_MEAN = 0,
    LLMC_REDUCTION_SUM = 1,
    LLMC_REDUCTION_NONE = 2,
} llmc_reduction;

// The gradient that arrives at an output: row i takes values[i * stride].
typedef struct llmc_upstream {
    const float *values;
    int64_t stride;
} llmc_upstream;

// A vocabulary split over ranks. Every rank makes the same call on its own columns and gets the
// whole vocabulary's outputs. `dx` holds this rank's share: the caller sums it over the ranks.
typedef struct llmc_vocabulary_shards {
    size_t size;
    int32_t rank, ranks;
    const int64_t *bounds; // host [ranks + 1]: rank r holds classes [bounds[r], bounds[r + 1])
    // Puts every rank's `bytes` from `send` into `receive`, by rank and in stream order, and
    // returns 0. Both buffers lie in the workspace. Every rank calls it equally often.
    int (*all_gather)(void *user, const void *send, void *receive, size_t bytes, void *stream);
    void *user;
} llmc_vocabulary_shards;

typedef struct llmc_loss {
    size_t size;
    int64_t rows;
    // [rows]. A label out of range is an error: at once on a CPU; on a GPU the row's loss is NaN,
    // it adds no gradient, and llmc_synchronize or llmc_device_check names it.
    const int64_t *labels;
    // Row i takes labels[i + shift], and the last `shift` rows of each sequence are ignored.
    int64_t shift;
    int64_t sequence_length; // 0: all rows are one sequence
    int64_t ignore_index;    // replaces LLMC_IGNORE_INDEX when has_ignore_index is set
    bool has_ignore_index;
    llmc_reduction reduction;
    float denominator;          // above 0, a mean divides by this: for a step of several calls
    float label_smoothing;      // in [0, 1]
    float z_loss;               // at least 0
    float softcap;              // 0: none
    float temperature;          // 0: 1
    const float *class_weights; // [whole vocabulary]
    const llmc_vocabulary_shards *shards; // host

    // Outputs, each optional. An ignored row gets 0, and -1 in `predicted`.
    float *loss;            // [1], or [rows] with LLMC_REDUCTION_NONE
    float *log_probability; // [rows]: u[y] - L
    float *entropy;         // [rows]
    float *log_sum_exp;     // [rows]
    int64_t *predicted;     // [rows]: the first class with the largest logit
    float *accuracy;        // [1]: the share of counted rows whose label is predicted

    // Gradients are of the sum of each output times its upstream. With none of the four given,
    // the loss's is 1. A reduced loss reads loss_upstream.values[0] alone.
    llmc_upstream loss_upstream;
    llmc_upstream log_probability_upstream;
    llmc_upstream entropy_upstream;
    llmc_upstream log_sum_exp_upstream;

    // Optional, rows * LLMC_SAVED_ROW_BYTES, aligned to 16: what a later call needs of this one.
    // With `reuse_saved`, that call, on the same inputs and options, skips the pass over the logits
    // that finds L, and every all_gather. For entropy_upstream, ask the first call for `entropy`.
    void *saved;
    bool reuse_saved;

    // Constant factors on a row's whole loss, and so on its gradient. They change no other output,
    // nor a mean's denominator, and cost no further matmul.
    const float *token_weights; // [rows], optional; any sign; shifted with the labels
    bool token_scaling;         // multiply by p[y], through which no gradient flows
} llmc_loss;

typedef enum llmc_head_mode {
    // Three matmuls on chunks of rows. Runs as LEAN where the workspace limit leaves too few rows.
    LLMC_HEAD_FUSED = 0,
    // Four matmuls on tiles, in a workspace that does not grow with the vocabulary.
    LLMC_HEAD_LEAN = 1,
    // All logits at once, with no limit and on a GPU in the inputs' type: the baseline.
    LLMC_HEAD_FULL = 2,
} llmc_head_mode;

// Logits z = x * weight^T + bias that are never held whole.
typedef struct llmc_linear_logits {
    size_t size;
    llmc_dtype dtype; // of x, weight and bias
    llmc_head_mode mode;
    int64_t vocabulary; // this rank's rows of weight
    int64_t width;
    const void *x;      // [rows, width]
    const void *weight; // [vocabulary, width]
    const void *bias;   // [vocabulary], optional

    // Gradients, each optional. Sums are kept in fp32 and rounded once.
    void *dx;      // [rows, width]; zero in ignored rows
    void *dweight; // [vocabulary, width]; fp32 is fastest and needs the least workspace
    float *dbias;  // [vocabulary]
    llmc_dtype dx_dtype, dweight_dtype;                         // LLMC_F32 or `dtype`
    int64_t x_stride, weight_stride, dx_stride, dweight_stride; // between rows; 0: width
    bool accumulate; // add to dweight, which must then be fp32, and to dbias

    // Above 0, blocks in which no row has its label or a probability this large may be left out
    // of the gradients. Hopper's lean kernels do so; other paths stay exact.
    float filter_eps;
    // 0: 1 GiB for FUSED with gradients, else 128 MiB. Ranks must agree on it.
    size_t workspace_limit;
    // If the host knows it, a bound on the rows that are not ignored; 0: unknown. Hopper's kernels
    // and the CPU skip ignored rows without it. cuBLASLt needs their number, so without a bound a
    // large call on other kernels waits to read it, unless it has shards or is being captured.
    int64_t counted_rows_bound;
} llmc_linear_logits;

// Logits that the caller holds.
typedef struct llmc_stored_logits {
    size_t size;
    llmc_dtype dtype;   // of logits and dlogits
    int64_t vocabulary; // this rank's columns
    const void *logits; // [rows, vocabulary]
    void *dlogits;      // optional; may be `logits`
    // [rows, vocabulary]: a target distribution for each row, in place of llmc_loss.labels.
    const float *soft_labels;
    int64_t logits_stride, dlogits_stride, soft_labels_stride; // between rows; 0: vocabulary
    // `logits` holds p itself, taken as it is: u = log p and L = 0. Excludes softcap, temperature,
    // z_loss, entropy and log_sum_exp.
    bool probabilities;
} llmc_stored_logits;

// Each *_workspace function gives the bytes that the call with the same arguments needs. It looks
// at which pointers are set, never through them.
LLMC_API llmc_status llmc_linear_cross_entropy_workspace(llmc_device *device,
                                                         const llmc_linear_logits *logits,
                                                         const llmc_loss *loss, size_t *bytes,
                                                         llmc_error *error);
// The outputs that `loss` asks for, and the gradients that `logits` asks for.
LLMC_API llmc_status llmc_linear_cross_entropy(const llmc_context *context,
                                               const llmc_linear_logits *logits,
                                               const llmc_loss *loss, llmc_error *error);

// The same two, for logits that the caller holds.
LLMC_API llmc_status llmc_cross_entropy_workspace(llmc_device *device,
                                                  const llmc_stored_logits *logits,
                                                  const llmc_loss *loss, size_t *bytes,
                                                  llmc_error *error);
LLMC_API llmc_status llmc_cross_entropy(const llmc_context *context,
                                        const llmc_stored_logits *logits, const llmc_loss *loss,
                                        llmc_error *error);

// A dense gradient that was made before its upstream, one number, was known.
typedef struct llmc_scaling {
    size_t size;
    int64_t count;
    llmc_dtype gradient_dtype, out_dtype;
    const void *gradient;
    const float *upstream; // [1]
    void *out; // may be `gradient`, with the same type; an upstream of 1 then costs a GPU nothing
} llmc_scaling;

// out = gradient * upstream, in fp32 and rounded once.
LLMC_API llmc_status llmc_scale_gradient(const llmc_context *context, const llmc_scaling *scaling,
                                         llmc_error *error);

// ---------------------------------------------------------------------------------------------
// Scaled masked softmax: any length and alignment, no workspace

// Tensors are dense [batch, heads, queries, keys]. A hidden entry is exactly 0 in both outputs,
// whatever the inputs hold there, and so is a wholly hidden row.
typedef struct llmc_softmax {
    size_t size;
    llmc_dtype dtype;
    int64_t batch, heads, queries, keys;
    float scale; // 0: 1
    bool causal; // query i sees keys up to i + keys - queries
    // Optional; nonzero hides. Keys are dense, and a stride of 0 broadcasts.
    const uint8_t *mask;
    int64_t mask_batch_stride, mask_head_stride, mask_query_stride;

    const void *scores;  // forward reads
    void *probabilities; // forward writes, and backward reads; may be `scores`
    const void *dprobabilities;
    void *dscores; // may be `dprobabilities`

    // [heads], optional: Megatron's softmax_offset, or attention sink. It is one more logit in each
    // row, which is neither scaled nor hidden, and has no place in `probabilities`.
    const float *offset;
    // [batch, heads, queries], optional: its probability. Forward writes, and backward reads.
    float *offset_probabilities;
    // [batch, heads, queries], optional: each row's term of its gradient, for the caller to sum.
    float *doffset;
} llmc_softmax;

// probabilities = softmax(scale * scores), over the keys that are not hidden.
LLMC_API llmc_status llmc_softmax_forward(const llmc_context *context, const llmc_softmax *softmax,
                                          llmc_error *error);
// dscores, from probabilities and dprobabilities; doffset also needs offset_probabilities.
LLMC_API llmc_status llmc_softmax_backward(const llmc_context *context, const llmc_softmax *softmax,
                                           llmc_error *error);

// ---------------------------------------------------------------------------------------------
// Causal attention, in memory linear in the length

// [batch, length, heads, head_size], dense in the last. All three strides 0: dense throughout.
typedef struct llmc_heads {
    void *data;
    int64_t batch_stride, token_stride, head_stride;
} llmc_heads;

// Query i sees keys up to i + key_length - query_length. One that sees none gives zeros.
typedef struct llmc_attention {
    size_t size;
    llmc_dtype dtype;
    int64_t batch, query_length;
    int64_t key_length; // 0: query_length; never less
    int64_t heads;
    int64_t kv_heads; // 0: heads. Query head h reads KV head h / (heads / kv_heads)
    int64_t head_size;
    float scale; // 0: 1 / sqrt(head_size); never negative
    // [batch, key_length], optional; nonzero hides a key. Hidden keys and values must be finite.
    const uint8_t *key_mask;
    // [batch, query_length], optional: the first key that each query sees, which is where its
    // document starts. It never falls along a sequence.
    const int32_t *document_starts;

    llmc_heads q, k, v;
    llmc_heads out;     // forward writes, and backward reads
    float *log_sum_exp; // [batch, heads, query_length], likewise; -inf where no key is seen
    llmc_heads dout, dq, dk, dv;

    // A sliding window: a query sees at most this many keys, its own included. 0: no limit.
    int64_t window;
    bool forward_only; // the workspace will serve no backward pass, so it may be smaller
} llmc_attention;

// Unless forward_only, the workspace serves both directions. Nothing in it passes from one to the
// other.
LLMC_API llmc_status llmc_attention_workspace(llmc_device *device, const llmc_attention *attention,
                                              size_t *bytes, llmc_error *error);
// out and, unless it is NULL, log_sum_exp, from q, k and v.
LLMC_API llmc_status llmc_attention_forward(const llmc_context *context,
                                            const llmc_attention *attention, llmc_error *error);
// dq, dk and dv, from dout and the forward pass's inputs and outputs. With no queries, dk and dv
// become zeros.
LLMC_API llmc_status llmc_attention_backward(const llmc_context *context,
                                             const llmc_attention *attention, llmc_error *error);

#ifdef __cplusplus
}
#endif
#endif
