// What the model's files share. N = sequences * length rows; C = width.
#ifndef LLMC_MODEL_MODEL_H
#define LLMC_MODEL_MODEL_H

#include "llmc/backend.h"
#include "llmc/base/arena.h"
#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/model/tensors.h"

// One block's activations. Those that are recomputed are one buffer for all blocks.
typedef struct llmc_block {
    void *input;                // [N, C], the residual stream
    void *attention_norm;       // [N, C]
    void *attention_statistics; // fp32 [N, 2]
    void *qkv;                  // [N, qkv width]
    void *unnormed;             // [N, q and k widths], with a q/k norm
    void *attention;            // [N, q width]
    void *log_sum_exp;          // fp32 [N * heads]
    void *mlp_input;            // [N, C], the residual stream
    void *mlp_norm;             // [N, C]
    void *mlp_statistics;       // fp32 [N, 2]
    void *up;                   // [N, up width]
    void *activated;            // [N, MLP width]
} llmc_block;

enum { LLMC_TOTAL_LOSS, LLMC_TOTAL_SQUARED_GRADIENT, LLMC_TOTAL_EVALUATED, LLMC_TOTALS };

// The rows in the activation buffers.
typedef struct llmc_pass {
    int64_t sequences, length, rows;
    int64_t counted; // targets that are not ignored
    bool has_documents;
    bool decoding, fp8;
    int64_t first_position;
} llmc_pass;

struct llmc_model {
    llmc_config config;
    llmc_model_options options;
    llmc_tensor_layout layout;
    llmc_dtype dtype;
    const llmc_backend *backend;
    llmc_context layers, head; // the same device and stream, each with its own workspace
    void *arena;

    // Flat, in `layout`; all but the first in fp32. `master` is NULL when `weights` is the only
    // copy.
    void *weights, *master, *gradients, *first_moment, *second_moment;
    void *rotations; // see llmc_rope

    void *tokens, *labels, *document_starts; // [N]: int32, int64, int32
    int64_t *host_labels;
    // [layers + 1]. The last has only an input, and the final norm as its attention_norm.
    llmc_block *blocks;
    void *losses; // fp32 [N]
    void *totals; // double [LLMC_TOTALS]

    void *dresidual; // [N, C]
    void *dnarrow;   // the gradient of a norm's or the attention's output
    void *dwide;     // the gradient of qkv or up

    void *cache;  // [layers, decode_length, 2 * kv width]: keys, then values
    void *logits; // fp32 [vocabulary]
    int64_t cached_tokens;

    llmc_pass pass;
    int64_t micro_batches; // in the step under way
    bool summarized;       // `summary` covers them all
    llmc_step_summary summary;
};

static inline void *llmc_weight(const llmc_model *model, llmc_tensor_role role, int64_t layer) {
    if (!model->layout.of[role].columns || !model->weights) return NULL;
    return llmc_element(model->weights, model->dtype,
                        llmc_tensor_offset(&model->layout, role, layer));
}

static inline float *llmc_gradient(const llmc_model *model, llmc_tensor_role role, int64_t layer) {
    if (!model->layout.of[role].columns || !model->gradients) return NULL;
    return (float *)model->gradients + llmc_tensor_offset(&model->layout, role, layer);
}

static inline llmc_tensor_role llmc_head_role(const llmc_model *model) {
    return model->config.untied_head ? LLMC_TENSOR_HEAD : LLMC_TENSOR_TOKEN_EMBEDDING;
}

// plan.c: completes the config and options in `model`, and lists its buffers with their offsets.
// The caller frees `buffers`, and model->blocks, also after a failure.
typedef struct llmc_model_plan {
    llmc_arena_buffer *buffers;
    int64_t count;
    llmc_memory_plan memory;
} llmc_model_plan;
llmc_status llmc_model_make_plan(llmc_model *model, const llmc_device_info *target,
                                 const llmc_config *config, const llmc_model_options *options,
                                 llmc_model_plan *plan, llmc_error *error);
// Gives the blocks that share a buffer its address, once the first block has it.
void llmc_model_share_buffers(llmc_model *model);

// rotations.c
int64_t llmc_rotated_positions(const llmc_model *model);
llmc_status llmc_model_upload_rotations(llmc_model *model, llmc_error *error);

// batch.c: checks a batch, uploads it and makes it the pass.
llmc_status llmc_model_take_batch(llmc_model *model, const llmc_batch *batch, llmc_error *error);
llmc_status llmc_model_upload_tokens(llmc_model *model, const int32_t *tokens, int64_t count,
                                     llmc_error *error);

// forward.c: from the pass's tokens to the final norm's output.
llmc_status llmc_model_forward(llmc_model *model, llmc_error *error);
// A block again, from its kept input up to the MLP's activation.
llmc_status llmc_block_recompute(llmc_model *model, int64_t layer, llmc_error *error);

// head.c: training leaves the loss in losses[0] and the gradient in dresidual; scoring leaves each
// row's loss in `losses`.
llmc_status llmc_head_train(llmc_model *model, int64_t step_tokens, llmc_error *error);
llmc_status llmc_head_score(llmc_model *model, llmc_error *error);
llmc_status llmc_head_workspace(const llmc_model *model, llmc_device *device, size_t *bytes,
                                llmc_error *error);
// Logits of some of the pass's rows, by way of `staging`: fp32 [rows, vocabulary] on the device.
llmc_status llmc_head_logits(llmc_model *model, int64_t first_row, int64_t rows, void *staging,
                             float *logits, llmc_error *error);

// backward.c: from dresidual to every gradient but the head's.
llmc_status llmc_model_backward(llmc_model *model, llmc_error *error);

// state.c: device values of any type as host floats.
llmc_status llmc_model_download(llmc_model *model, const void *from, llmc_dtype dtype,
                                int64_t count, float *values, llmc_error *error);

#endif
